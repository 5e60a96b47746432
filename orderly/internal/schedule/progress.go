package schedule

import (
	"maps"
	"math"
	"time"

	"github.com/evenkeel/evenkeel/orderly/driver"
)

// Checkpoint is progress on its way to the broker.
type Checkpoint struct {
	driver.Progress
	floor int64
}

// Unsaved reports whether the queue has made progress since its last checkpoint.
func (q *Queue) Unsaved() bool { return q.unsaved }

// Checkpoint returns what to save. Report the result to [Scheduler.Saved].
func (s *Scheduler) Checkpoint(q *Queue) Checkpoint {
	p := s.fitProgress(q, s.now-lingering)
	q.unsaved = false
	_, floor := q.oldest()
	return Checkpoint{p, floor}
}

// lingering is how long a key may leave gaps that the broker cannot store before it is set aside.
const lingering = time.Second

// Saved reports whether the checkpoint was stored.
func (s *Scheduler) Saved(q *Queue, c Checkpoint, stored bool) {
	if !stored {
		s.progressed(q)
		return
	}
	q.saved, q.savedFloor = c.Oldest(), c.floor
	maps.DeleteFunc(q.copies, func(offset int64, _ struct{}) bool { return offset < q.saved })
	maps.DeleteFunc(q.unreadable, func(offset int64, _ error) bool { return offset < q.saved })
	s.hurrySave(q)
	if !q.blockedLink.linked() {
		s.admit(q)
	}
}

// SaveNow asks for a save ahead of time, even if the progress is unchanged.
func (s *Scheduler) SaveNow(q *Queue) {
	s.progressed(q)
	s.signal(q, WantsSaveNow)
}

func (s *Scheduler) progressed(q *Queue) {
	if !q.unsaved {
		q.unsaved = true
		s.signal(q, WantsSave)
	}
	if q.ledger.read-q.savedFloor >= q.maxAhead/2 {
		s.hurrySave(q)
	}
}

// hurrySave asks for a save ahead of time when the queue nears MaxAhead and a save would help.
func (s *Scheduler) hurrySave(q *Queue) {
	if !q.unsaved {
		return
	}
	_, floor := q.oldest()
	if gain := floor - q.savedFloor; gain > 0 && (gain >= q.maxAhead/2 || q.ledger.read-q.savedFloor >= q.maxAhead) {
		s.signal(q, WantsSaveNow)
	}
}

// oldest returns the offset of the oldest unfinished message, and how many messages lie below it.
func (q *Queue) oldest() (offset, floor int64) {
	offset, floor = q.ledger.next()
	if len(q.asides) == 0 {
		return offset, floor
	}
	for _, a := range q.asides {
		from, seq := a.from(&q.ledger)
		offset, floor = min(offset, from), min(floor, seq)
	}
	return offset, floor
}

// progress returns as much as the queue's broker can use.
func (q *Queue) progress() driver.Progress {
	if q.extras.Fits == nil && q.extras.Window == nil {
		offset, _ := q.oldest()
		return driver.Progress{Next: offset}
	}
	p := q.ledger.progress()
	p.SetAside = q.asideEntries()
	return p
}

// Drain admits nothing more, and lets only those messages start that progress cannot be saved without. It reports whether
// work is left. Each handler that finishes changes the gaps, so call it again at WantsDrain, and now and then.
func (s *Scheduler) Drain(q *Queue) (busy bool) {
	s.StopIntake(q)
	below := int64(math.MinInt64)
	switch {
	case s.flushesHolds(q):
		below = math.MaxInt64
	case q.extras.Fits != nil:
		if p := s.fitProgress(q, Never); len(p.Done) > 0 && !q.extras.Fits(p) {
			below = p.Done[len(p.Done)-1].From
		}
	case q.extras.Window == nil:
		// Only one offset is saved, so nothing is gained beyond a message that cannot finish.
		below = q.highestDone
		for it := range q.items() {
			if f := it.key.failure; f != nil && it.key.first == it && it.key.state == keyParked && f.retryAt > s.now {
				below = min(below, it.offset())
			}
		}
	}
	s.setDrainLimit(q, below)
	_, _, reading := s.NextReread(q)
	return q.ready > 0 || q.running > 0 || reading
}

// Freeze lets no more of the queue's messages start, and reports whether some still run.
func (s *Scheduler) Freeze(q *Queue) (busy bool) {
	s.StopIntake(q)
	s.setDrainLimit(q, math.MinInt64)
	return q.running > 0
}

// Draining reports whether the queue's end has begun.
func (q *Queue) Draining() bool { return q.draining }

// StopIntake begins the end of the queue: nothing more is admitted or starts, and a failure is no attempt.
func (s *Scheduler) StopIntake(q *Queue) {
	if !q.draining {
		q.draining, q.drainBegan, q.drainBelow, q.input = true, s.now, math.MinInt64, nil
		s.admit(q)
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
