package dedup

import (
	"errors"

	"github.com/evenkeel/evenkeel/internal/recent"
)

// NewDistinct returns a Queue like that of [New], for states that are reported again and again.
//
// A value equal to its key's latest is no change: it is dropped, earns no damping penalty and restarts no quiet time.
// A key that returns to its last delivered value is not delivered again, unless a delivery has failed since, which may
// have had part of its effect.
//
// The queue remembers the delivered values of at least the Config.Capacity most recently added keys, and of at most twice
// as many. A forgotten key's next value counts as a change. Values must not be modified once added.
// equal runs under the queue's lock: it must be quick, and must not panic or call the Queue.
func NewDistinct[K comparable, V any](cfg Config, equal func(V, V) bool) (*Queue[K, V], error) {
	if equal == nil {
		return nil, errors.New("dedup: the equal function is nil; use New to count every value as a change")
	}
	q, err := New[K, V](cfg)
	if err == nil {
		q.distinct, q.onlyReplaces = &distinct[K, V]{equal, recent.Map[K, V]{Limit: q.cfg.Capacity}}, false
	}
	return q, err
}

type distinct[K comparable, V any] struct {
	equal func(V, V) bool
	// delivered is what each key's latest handler call was given, unless that call has failed.
	delivered recent.Map[K, V]
}

// compare reports whether value is the key's latest, and whether it is the one delivered. r may be zero.
func (q *Queue[K, V]) compare(r ref, key K, value V) (latest, delivered bool) {
	last, known := q.distinct.delivered.Get(key)
	if known {
		q.distinct.delivered.Set(key, last) // a key that is still reported must not be forgotten
	}
	delivered = known && q.distinct.equal(last, value)
	if r != 0 && q.keys.at(r).pending {
		return q.distinct.equal(q.keys.at(r).value, value), delivered
	}
	return delivered, delivered
}

// dropReverted ends the wait of a key that is back at its delivered value.
func (q *Queue[K, V]) dropReverted(r ref) {
	q.stats.Pending--
	q.stats.Merged++
	q.keys.remove(r)
	q.admitBlocked()
}
