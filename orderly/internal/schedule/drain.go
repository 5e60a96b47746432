package schedule

import (
	"math"

	"golang.org/x/time/rate"
)

// Drain admits nothing more, and lets only those messages start that progress cannot be saved without. It reports whether
// work is left. Each handler that finishes changes the gaps, so call it again at WantsDrain, and now and then.
func (s *Scheduler) Drain(q *Queue) (busy bool) {
	s.StopFetching(q)
	below := int64(math.MinInt64)
	switch {
	case s.flushesHolds(q):
		below = math.MaxInt64
	case q.extras.Fits != nil:
		if p := s.fitProgress(q, Never); len(p.Done) > 0 && !q.extras.Fits(p) {
			below = p.Done[len(p.Done)-1].From
		}
	case q.extras.Window == nil:
		below = s.reachableOffset(q)
	}
	s.setDrainLimit(q, below)
	_, _, reading := s.NextReread(q)
	return q.ready > 0 || q.running > 0 || reading
}

// reachableOffset returns how far a drain can bring a queue of which only one offset is saved. Nothing is gained beyond a
// message that cannot finish. Nor does a key catch up from the log under a rate limit, which a drain does not wait for.
func (s *Scheduler) reachableOffset(q *Queue) int64 {
	below := q.highestDone + 1
	for it := range q.items() {
		if f := it.key.failure; f != nil && it.key.first == it && it.key.state == keyParked && f.retryAt > s.now {
			below = min(below, it.offset())
		}
	}
	if limiter := s.cfg.Limiter; limiter != nil && limiter.Limit() != rate.Inf {
		for _, a := range q.asides {
			from, _ := a.from(&q.ledger)
			below = min(below, from)
		}
	}
	return below
}

// Freeze lets no more of the queue's messages start, and reports whether some still run.
func (s *Scheduler) Freeze(q *Queue) (busy bool) {
	s.StopFetching(q)
	s.setDrainLimit(q, math.MinInt64)
	return q.running > 0
}

// Draining reports whether the queue's end has begun.
func (q *Queue) Draining() bool { return q.draining }

// StopFetching begins the end of the queue: nothing more is admitted or starts, and a failure is no attempt.
func (s *Scheduler) StopFetching(q *Queue) {
	if !q.draining {
		q.draining, q.drainBegan, q.drainBelow = true, s.now, math.MinInt64
		s.dropInput(q)
		s.placeAll(q)
	}
}

func (s *Scheduler) setDrainLimit(q *Queue, below int64) {
	if below != q.drainBelow {
		q.drainBelow = below
		s.placeAll(q)
		s.signalReread(q)
	}
	s.refill()
}

// drainNeeds reports whether a drain handles the item. A key that is set aside is saved as it is, where that can be done.
func (q *Queue) drainNeeds(it *item) bool {
	return it.offset() < q.drainBelow && (it.aside == nil || q.extras.Fits == nil)
}
