package dedup

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"time"

	"github.com/evenkeel/evenkeel/internal/flap"
)

// ErrClosed is returned by [Queue.Add] after [Queue.Close]. The value was not accepted.
var ErrClosed = errors.New("dedup: queue is closed")

// Queue holds at most one pending value per key. Make one with [New], [NewMerging] or [NewDistinct].
// Its methods may be called from any goroutine, including from a handler.
type Queue[K comparable, V any] struct {
	cfg       Config
	merge     func(older, newer V) V // nil keeps the newer
	distinct  *distinct[K, V]        // nil counts every value as a change
	plainKeys bool                   // every K is fit to be a map key
	epoch     time.Time

	mu           burstMutex
	keys         schedule[K, V]
	blocked      blockedAdds[K, V] // empty unless the queue is full
	streaks      map[K]*streak     // keys whose last delivery failed
	stats        Stats
	closed       bool
	onlyReplaces bool // open, with no merge or equal function and no timing: a repeat changes nothing but the value
	run          *run // nil outside Run
}

// New returns a Queue in which a key's newer value replaces its pending one.
func New[K comparable, V any](cfg Config) (*Queue[K, V], error) {
	if err := cfg.complete(); err != nil {
		return nil, err
	}
	timing := flap.Timing{Pace: cfg.Pace, Quiet: cfg.Quiet, MaxDelay: cfg.MaxDelay, Damping: (*flap.Damping)(cfg.Damping)}
	policy, err := flap.NewPolicy[K](timing, cfg.Capacity)
	if err != nil {
		return nil, fmt.Errorf("dedup: Config.%w", err)
	}
	kind := reflect.TypeFor[K]().Kind()
	return &Queue[K, V]{
		cfg:          cfg,
		plainKeys:    kind == reflect.String || kind <= reflect.Uintptr,
		onlyReplaces: !policy.Holds(),
		epoch:        time.Now(),
		keys:         newSchedule[K, V](policy),
	}, nil
}

// NewMerging returns a Queue that combines a key's values with merge. A value whose delivery failed is merged with what
// was added meanwhile, so every value is part of exactly one successful delivery.
// merge runs under the queue's lock: it must be quick, and must not panic or call the Queue.
func NewMerging[K comparable, V any](cfg Config, merge func(older, newer V) V) (*Queue[K, V], error) {
	if merge == nil {
		return nil, errors.New("dedup: the merge function is nil; use New to keep the newest value")
	}
	q, err := New[K, V](cfg)
	if err == nil {
		q.merge, q.onlyReplaces = merge, false
	}
	return q, err
}

// Add records a change of key. It works before Run, and returns [ErrClosed] after Close.
//
// Add waits only when the queue is at Capacity and key is neither pending nor being handled. Waiting calls are served in
// order, and ctx ends the wait. After an error, value has not been accepted.
func (q *Queue[K, V]) Add(ctx context.Context, key K, value V) error {
	if !q.plainKeys && !equalsItself(key) {
		return fmt.Errorf("dedup: key %v holds a NaN or a value that cannot be compared", key)
	}
	q.mu.Lock()
	r := q.keys.index[key]
	if r != 0 && q.onlyReplaces {
		if e := q.keys.at(r); e.pending { // the commonest case, kept free of calls
			e.value = value
			q.stats.Added++
			q.stats.Merged++
			q.mu.Unlock()
			return nil
		}
	}
	blocked, err := q.addAndUnlock(r, key, value)
	if blocked != nil {
		return q.await(ctx, blocked)
	}
	return err
}

// equalsItself is false for the keys that a map would leak or panic on.
func equalsItself[K comparable](key K) (equal bool) {
	defer func() { _ = recover() }()
	same := key
	return key == same
}

func (q *Queue[K, V]) addAndUnlock(r ref, key K, value V) (*blockedAdd[K, V], error) {
	defer q.mu.Unlock()
	if q.closed {
		return nil, ErrClosed
	}
	// Behind a waiting call for the same key, even an unchanged value must wait, or the older value would win.
	if r == 0 && q.blocked.byKey[key] != nil || !q.accept(r, key, value) {
		return q.blocked.push(key, value), nil
	}
	return nil, nil
}

// accept takes a value for the key whose entry is r, or zero. It reports false if that needs room and there is none.
func (q *Queue[K, V]) accept(r ref, key K, value V) bool {
	var latest, delivered bool
	if q.distinct != nil {
		latest, delivered = q.compare(r, key, value)
	}
	if latest {
		q.stats.Added++
		q.stats.Merged++
		q.stats.Unchanged++
		return true
	}
	if r == 0 {
		if q.full() {
			return false
		}
		r = q.keys.insert(key)
	}
	q.change(r, value)
	q.keys.at(r).reverted = delivered
	return true
}

func (q *Queue[K, V]) full() bool { return len(q.keys.index) >= q.cfg.Capacity }

// change gives an entry a new value.
func (q *Queue[K, V]) change(r ref, value V) {
	e, holds := q.keys.at(r), q.keys.policy.Holds()
	var now time.Duration
	if holds {
		now = q.now()
	}
	if e.pending {
		e.value = q.combine(e.value, value)
	} else {
		e.value, e.wait, e.pending = value, flap.Begin(now), true
		q.stats.Pending++
		q.keys.join(r)
		if q.keys.head == r { // behind another key, this one changes nothing for a sleeping worker
			q.run.wakeOne()
		}
	}
	q.stats.Added++
	if holds && q.keys.policy.Change(e.key, &e.wait, now) {
		q.stats.Suppressed++
	}
	q.scheduleTrim()
}

func (q *Queue[K, V]) combine(older, newer V) V {
	if q.merge != nil {
		newer = q.merge(older, newer)
	}
	q.stats.Merged++
	return newer
}

// Close ends adding; calls of Add that wait for room return [ErrClosed]. Run then delivers what is pending without
// pauses, and returns nil. A delivery that fails after Close still backs off. Close does not wait, and may be repeated.
func (q *Queue[K, V]) Close() {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return
	}
	q.closed, q.onlyReplaces = true, false
	q.keys.flush()
	q.blocked.refuseAll(ErrClosed)
	if q.run != nil {
		q.run.wake.Broadcast()
	}
}

// Stats returns the counters.
func (q *Queue[K, V]) Stats() Stats {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.stats
}

func (q *Queue[K, V]) now() time.Duration { return time.Since(q.epoch) }
