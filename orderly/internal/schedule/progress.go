package schedule

import (
	"maps"
	"math"
	"sort"
	"time"

	"github.com/evenkeel/evenkeel/orderly/driver"
)

// Checkpoint is progress on its way to the broker.
type Checkpoint struct {
	driver.Progress
	// Incomplete says that the broker cannot store all that is finished, so a new owner would repeat some of it.
	Incomplete bool
	floor      int64
}

// Unsaved reports whether the queue has made progress since its last checkpoint.
func (q *Queue) Unsaved() bool { return q.unsaved }

// Checkpoint returns what to save. Report the result to [Scheduler.Saved].
func (s *Scheduler) Checkpoint(q *Queue) Checkpoint {
	p := s.fitProgress(q, s.now-lingering)
	q.unsaved = false
	oldest, floor := q.oldest()
	c := Checkpoint{Progress: p, floor: floor}
	switch {
	case q.extras.Fits != nil:
		c.Incomplete, q.readBelow = !q.extras.Fits(p), math.MaxInt64
		if c.Incomplete {
			s.limitReplay(q, p)
		}
	case q.extras.Window == nil:
		c.Incomplete = q.highestDone >= oldest
	}
	return c
}

// limitReplay stops the queue some way past the first lasting gap that its broker has no room for. All that is finished
// beyond that gap would be handled again by the next owner.
func (s *Scheduler) limitReplay(q *Queue, p driver.Progress) {
	stored := sort.Search(len(p.Done), func(n int) bool {
		part := p
		part.Done = p.Done[:n+1]
		return !q.extras.Fits(part)
	})
	for it := range q.ledger.items.all() {
		if stored == 0 || it.offset() >= p.Done[stored-1].To {
			if it.arrived <= s.now-lingering {
				q.readBelow = it.seq + int64(max(defaultMaxAhead, s.cfg.Buffer, s.cfg.MaxAhead))
			}
			return
		}
	}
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
	neverRead := q.saved
	if q.extras.Reread == nil {
		neverRead = q.ledger.position
	}
	maps.DeleteFunc(q.copies, func(offset int64, _ struct{}) bool { return offset < neverRead })
	maps.DeleteFunc(q.unreadable, func(offset int64, _ error) bool { return offset < q.saved })
	s.saveEarly(q)
	if !q.inputLink.linked() {
		s.admit(q)
	}
}

// AskSave asks for a save even if the progress is unchanged, and with early for one ahead of time.
func (s *Scheduler) AskSave(q *Queue, early bool) {
	if s.progressed(q); early {
		s.signal(q, WantsSaveNow)
	}
}

func (s *Scheduler) progressed(q *Queue) {
	if !q.unsaved {
		q.unsaved = true
		s.signal(q, WantsSave)
	}
	if q.ledger.read-q.savedFloor >= q.maxAhead/2 {
		s.saveEarly(q)
	}
}

// saveEarly asks for a save ahead of time when the queue nears MaxAhead and a save would help.
func (s *Scheduler) saveEarly(q *Queue) {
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
