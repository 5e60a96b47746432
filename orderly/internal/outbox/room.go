package outbox

import "time"

// A queue whose broker has stopped answering can fill the buffer long before that shows as an error. So a quarter of
// the buffer is a reserve, which a queue may use only as far as its acknowledged writes show that it needs to.

// load is an amount of messages.
type load struct{ messages, bytes int }

func (l *load) add(size int)    { l.messages, l.bytes = l.messages+1, l.bytes+size }
func (l *load) remove(size int) { l.messages, l.bytes = l.messages-1, l.bytes-size }

func (l load) below(limit load) bool { return l.messages < limit.messages && l.bytes < limit.bytes }
func (l load) minus(m load) load     { return load{l.messages - m.messages, l.bytes - m.bytes} }
func (l load) over(n int) load       { return load{l.messages / n, l.bytes / n} }

// divide sets what all queues may use freely, and each one's share of the reserve. A lone queue may use everything.
func (b *Buffer[R]) divide() {
	queues := 0
	for _, t := range b.topics {
		queues += len(t.queues)
	}
	reserve := b.limit.over(4)
	b.share = reserve.over(queues)
	b.common = b.limit.minus(reserve.minus(b.share))
}

func (q *Queue[R]) hasRoom() bool {
	b := q.buffer
	switch {
	case b.held.below(b.common):
		return true
	case !b.held.below(b.limit) || q.lastErr != nil:
		return false
	case q.held.messages == 0 || q.held.below(b.share):
		return true
	}
	// As a congestion window does, this doubles with each write that is acknowledged.
	return q.held.over(2).below(q.lastStored) && q.held.below(b.limit.minus(b.held))
}

const (
	// retryAfter is when a queue that failed and then ran empty is given messages again that could go elsewhere.
	retryAfter = 5 * time.Second
	// slowAfter is how long a write may take before messages that can go elsewhere do.
	slowAfter = 2 * time.Second
)

// Advance brings the time while no write does.
func (b *Buffer[R]) Advance(now time.Time) { b.now = now }

// Failing reports whether the queue's last write failed and will be tried again.
func (q *Queue[R]) Failing() bool { return q.lastErr != nil }

// up reports whether nothing speaks against the queue, which is nil if it has never been used. One that has failed and
// then run empty gets another chance after a while.
func (q *Queue[R]) up() bool {
	switch {
	case q == nil:
		return true
	case q.trying.IsZero():
		return q.failed.IsZero() || q.buffer.now.Sub(q.failed) >= retryAfter
	default:
		return q.failed.IsZero() && q.buffer.now.Sub(q.trying) < slowAfter
	}
}
