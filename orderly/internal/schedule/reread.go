package schedule

import (
	"cmp"
	"math"
	"slices"
	"time"

	"github.com/evenkeel/evenkeel/orderly/driver"
)

// cursor is the state of a queue's second cursor.
//
// It sweeps the log at the pace of the key that is furthest behind, and picks up the others on its way. Keys that are
// further on must not wait for that, so it also jumps ahead for them. Were jumps free, each key would have the log read
// for itself. So they spend a credit of one pass over the log, and beyond that there are only a few a second.
type cursor struct {
	credit   int64 // in offsets
	freeJump bool
	heldBack bool // some key waits for a jump, or for memory
}

const (
	// rereadRetry is how often a cursor that is held back gets a free jump.
	rereadRetry = 250 * time.Millisecond
	// sweepIdle is how long a key may go unserved before the sweep stops waiting for it.
	sweepIdle = time.Second
)

func (s *Scheduler) signalReread(q *Queue) {
	if _, _, ok := s.NextReread(q); ok {
		s.signal(q, WantsReread)
	}
}

func (s *Scheduler) retryRereads() {
	s.rereadAt = Never
	for q := range s.queues.all() {
		if q.cursor.heldBack {
			q.cursor.freeJump = true
			s.signalReread(q)
		}
	}
}

// sweepAt returns the offset of the key that is furthest behind and on the move.
func (s *Scheduler) sweepAt(q *Queue) int64 {
	at := int64(math.MaxInt64)
	for _, a := range q.asides {
		if a.misses() && a.flowing && a.servedAt > s.now-sweepIdle {
			at = min(at, a.next)
		}
	}
	return at
}

// NextReread returns what the second cursor should read, starting with the due key that is furthest behind.
func (s *Scheduler) NextReread(q *Queue) (from, to int64, ok bool) {
	c := &q.cursor
	c.heldBack = false
	if q.paused || q.extras.Reread == nil || q.draining && q.extras.Fits != nil {
		return 0, 0, false
	}
	from = math.MaxInt64
	for _, a := range q.asides {
		due := s.isDue(a) && (!q.draining || a.next < q.drainBelow)
		if due && !s.asideHasRoom(q, a) {
			due, c.heldBack = false, true
		}
		// In queue order, no key may pass one that is not due.
		if due || a.misses() && s.cfg.Order == driver.ByQueue {
			if to = max(to, a.last+1); a.next < from || a.next == from && !due {
				from, ok = a.next, due
			}
		}
	}
	if ok && !q.draining && c.credit <= 0 && !c.freeJump && from > s.sweepAt(q) {
		ok, c.heldBack = false, true
	}
	if c.heldBack {
		s.rereadAt = min(s.rereadAt, s.now+rereadRetry)
	}
	return from, to, ok
}

// Reread takes the stretch that the second cursor has read from the offset on.
func (s *Scheduler) Reread(q *Queue, from int64, in *Input) {
	if q.closed {
		return
	}
	q.noteUnreadable(in)
	messages, end := in.Messages, in.Next
	if len(messages) > 0 {
		end = max(end, messages[len(messages)-1].Origin.Offset+1)
	}
	if sweep := s.sweepAt(q); from > sweep {
		q.cursor.credit, q.cursor.freeJump = max(min(q.cursor.credit, q.ledger.position-sweep)-(end-from), 0), false
	}
	index := func(offset int64) int64 {
		i, _ := slices.BinarySearchFunc(messages, offset, func(msg driver.Message, offset int64) int {
			return cmp.Compare(msg.Origin.Offset, offset)
		})
		return int64(i)
	}
	// While it follows, a key's nextSeq is that of the stretch's first message.
	for _, a := range q.asides {
		if a.following = a.misses() && from <= a.next && a.next < end; a.following {
			a.nextSeq -= index(a.next)
		}
	}
	for i := range messages {
		msg, a := &messages[i], q.asides[in.hashes[i]]
		offset := msg.Origin.Offset
		if a == nil || !a.following || offset < a.next || offset > a.last || q.isCopy(offset) {
			continue
		}
		if s.asideHasRoom(q, a) {
			a.missing = max(a.missing-1, 0)
			s.add(q, a, s.keyID(q, msg, a.hash, true), msg, driver.Size(msg), min(a.nextSeq+int64(i), q.ledger.read), s.now)
			continue
		}
		a.next, a.nextSeq, a.following = offset, min(a.nextSeq+int64(i), q.ledger.read), false
		if s.cfg.Order == driver.ByQueue {
			end = offset
			break
		}
	}
	for _, a := range q.asides {
		if a.following {
			a.next = max(a.next, min(end, a.last+1))
			a.nextSeq = min(a.nextSeq+index(a.next), q.ledger.read)
			s.retire(q, a)
		}
	}
	s.progressed(q)
	s.topUp(q)
	s.signalDrain(q)
}
