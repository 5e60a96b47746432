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
	// A queue is down once its writes have failed for failingFor, which outlasts a planned change of leader, or have
	// had no answer for silentFor, which outlasts a busy broker.
	failingFor = time.Second
	silentFor  = 5 * time.Second
	// outageAfter is the gap between answers that means that the whole cluster was out of reach.
	outageAfter = 4 * time.Second
	// slowAfter is how long a write may take before messages that can go elsewhere do.
	slowAfter = 2 * time.Second
)

// Answered notes that a broker has answered a request.
func (b *Buffer[R]) Answered(now time.Time) {
	if now.Sub(b.answered) > outageAfter {
		b.answering = now
	}
	b.now, b.answered = now, now
}

// Failing reports whether the queue's last write failed and will be tried again.
func (q *Queue[R]) Failing() bool { return q.lastErr != nil }

// DownAlone reports whether the queue is down while others may well be up, so that to wait for it would hold them up.
func (q *Queue[R]) DownAlone(now time.Time) bool {
	b := q.buffer
	b.now = now
	// Only the time in which the cluster answered counts against the queue.
	since := q.trying
	if b.answering.After(since) {
		since = b.answering
	}
	failing, silent := q.Failing() && q.failed.Sub(since) >= failingFor, q.inFlight && now.Sub(since) >= silentFor
	if q.trying.IsZero() || b.answered.Sub(since) < failingFor || !failing && !silent {
		return false
	}
	for _, t := range b.topics {
		for _, other := range t.queues {
			if other.up() {
				return true
			}
		}
	}
	return false
}

// up reports whether nothing speaks against the queue, which is nil if it has never been used. One that has failed and
// then run empty gets another chance after a while.
func (q *Queue[R]) up() bool {
	switch {
	case q == nil:
		return true
	case q.trying.IsZero():
		return q.failed.IsZero() || q.buffer.now.Sub(q.failed) >= silentFor
	default:
		return q.failed.IsZero() && q.buffer.now.Sub(q.trying) < slowAfter
	}
}
