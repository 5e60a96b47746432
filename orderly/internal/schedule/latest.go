package schedule

import (
	"bytes"
	"time"

	"github.com/evenkeel/evenkeel/internal/flap"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// Latest is the timing of latest-only mode. Its methods that report a time take a nil Latest as no timing.
type Latest struct {
	// Both go by the key's id: a collision can only shift a delay. A backlog is no sign of flapping, and is not damped.
	live, backlog flap.Policy[uint64]
	nextForget    time.Duration
}

// NewLatest checks the timing. It remembers the penalties of at least that many keys.
func NewLatest(timing flap.Timing, keys int) (*Latest, error) {
	live, err := flap.NewPolicy[uint64](timing, keys)
	if err != nil {
		return nil, err
	}
	timing.Damping = nil
	backlog, err := flap.NewPolicy[uint64](timing, keys)
	return &Latest{live: live, backlog: backlog}, err
}

func (l *Latest) delays() bool { return l != nil && (l.live.Holds() || l.live.Paces()) }

func (l *Latest) slot() time.Duration {
	if l == nil {
		return 0
	}
	return l.live.Slot()
}

func (l *Latest) delivering(now time.Duration) {
	if l != nil {
		l.live.Delivering(now)
	}
}

// forgetEvery is how often penalties that have decayed are released.
const forgetEvery = time.Minute

func (l *Latest) forgetAt() time.Duration {
	if l == nil || l.live.Remembered() == 0 {
		return Never
	}
	return l.nextForget
}

func (l *Latest) forget(now time.Duration) {
	if l != nil && now >= l.nextForget {
		l.live.Forget(now)
		l.nextForget = now + forgetEvery
	}
}

// hold is the timing of a key's newest message.
type hold struct {
	wait  flap.Wait
	cut   bool // quiet time and damping no longer apply
	bytes int  // what it counts in holds.bytes
}

// holds lists a queue's keys that wait for quiet time or damping, least recently changed first.
type holds struct {
	keys  list[key]
	bytes int
}

func (h *holds) add(k *key) {
	h.keys.push(&k.link, k)
	k.hold.bytes = k.first.size
	h.bytes += k.hold.bytes
}

func (h *holds) remove(k *key) {
	h.keys.remove(&k.link)
	h.bytes -= k.hold.bytes
}

// holdOf returns until when the key is held, and when the broker's patience ends that and the wait for the pace.
func (s *Scheduler) holdOf(k *key) (until, deadline time.Duration) {
	if !s.cfg.Latest.delays() {
		return 0, Never
	}
	deadline = Never
	if window := k.first.queue.extras.Window; window != nil && window.MaxHold() > 0 {
		deadline = k.first.arrived + min(window.MaxHold(), flap.Longest)
	}
	if k.hold.cut {
		return 0, deadline
	}
	return min(k.hold.wait.Due, deadline), deadline
}

func sameKey(older *item, q *Queue, msg *driver.Message) bool {
	return older.queue == q && !older.running && len(msg.Key) > 0 && bytes.Equal(older.msg.Key, msg.Key)
}

// supersedes reports whether the item, which may be nil, makes the one before it needless. Equal ids alone do not show that.
func (it *item) supersedes(older *item) bool {
	return it != nil && older != nil && sameKey(older, it.queue, &it.msg)
}

// supersedes reports whether msg may enter a full buffer, because it only replaces another message.
func (s *Scheduler) supersedes(q *Queue, id uint64, msg *driver.Message) bool {
	if s.cfg.Latest == nil {
		return false
	}
	k := s.keys.find(id)
	return k != nil && sameKey(k.last, q, msg) && q.waiting.bytes-k.last.size < max(s.reserve.bytes, 1)
}

// changed times a key that has a new last item, behind previous. A newer message takes the turn, the hold and the
// back-off of the one that it supersedes. At the end of the line, a key that never stops changing would never be handled.
func (s *Scheduler) changed(k *key, previous *item) {
	it := k.last
	replaces := it.supersedes(previous)
	if !replaces {
		k.hold.wait, k.hold.cut = flap.Begin(s.now), false
	}
	if policy := &s.cfg.Latest.live; policy.Holds() && len(it.msg.Key) > 0 {
		if it.seq < it.queue.backlogEnd {
			policy = &s.cfg.Latest.backlog
		}
		policy.Change(k.id, &k.hold.wait, s.now)
	}
	if replaces {
		var before *item
		for other := k.first; other != previous; other = other.next {
			before = other
		}
		s.dropSuperseded(k, before)
	}
	if k.state == keyRunning || k.first != it {
		return
	}
	if heldUntil, _ := s.holdOf(k); !k.isReady() || heldUntil > s.now {
		s.place(k)
	}
}

// dropSuperseded settles the item that follows previous, or the key's first. Its successor has its own attempts, but waits
// out its back-off, or a key that flaps would hammer whatever is failing.
func (s *Scheduler) dropSuperseded(k *key, previous *item) {
	it := k.first
	if previous != nil {
		it = previous.next
	} else if f := k.failure; f != nil {
		*f = failure{backoff: f.backoff, retryAt: f.retryAt}
		if f.retryAt == Never && !it.queue.draining {
			f.retryAt = 0
		}
	}
	q := it.queue
	q.superseded++
	q.highestDone = max(q.highestDone, it.offset())
	s.remove(k, previous)
	s.progressed(q)
}

// relieve cuts holds short that would soon keep the queue from reading on. A stalled queue would delay calm keys, and
// never see the messages that supersede the held ones.
func (s *Scheduler) relieve(q *Queue) {
	for k := q.holds.keys.front(); k != nil && s.crowded(q, k); k = q.holds.keys.front() {
		k.hold.cut = true
		s.place(k)
	}
}

// crowded always allows one held message, or a queue with a tiny reserve could merge nothing.
func (s *Scheduler) crowded(q *Queue, oldest *key) bool {
	held := q.holds.keys.len
	over := func(used, limit int) bool { return held > 1 && used > limit-max(limit/4, 1) }
	if q.extras.Window != nil {
		return over(held, q.extras.Window.Size())
	}
	return over(held, s.reserve.count) || over(q.holds.bytes, s.reserve.bytes) ||
		q.ledger.read-oldest.first.seq > max(q.maxAhead/2, 1)
}

// flushesHolds reports whether a drain handles all that is held, rather than have the next owner hold it anew. It does so
// only in its first half, so as not to run out of time, and not under a pace, which is there to prevent such a burst.
func (s *Scheduler) flushesHolds(q *Queue) bool {
	l := s.cfg.Latest
	return l.delays() && !l.live.Paces() && s.now < q.drainBegan+s.cfg.DrainTimeout/2
}
