package schedule

import "github.com/evenkeel/evenkeel/orderly/driver"

// Fetched gives the queue its next input, which it admits as room appears. The input must not change until the queue
// signals WantsFetch.
func (s *Scheduler) Fetched(q *Queue, in *Input) {
	if q.draining {
		return
	}
	q.input, q.admitted, q.inputAt = in, 0, s.now
	s.inputs++
	for _, offset := range in.copies {
		if q.copies == nil {
			q.copies = map[int64]struct{}{}
		}
		q.copies[offset] = struct{}{}
	}
	q.noteUnreadable(in)
	if q.backlogEnd < 0 {
		q.backlogEnd = 0
		if q.extras.Unread != nil {
			q.backlogEnd = int64(len(in.Messages)) + q.extras.Unread()
		}
	}
	s.admit(q)
}

func (q *Queue) noteUnreadable(in *Input) {
	for offset, err := range in.Unreadable {
		if q.unreadable == nil {
			q.unreadable = map[int64]error{}
		}
		q.unreadable[offset] = err
	}
}

func (q *Queue) isCopy(offset int64) bool {
	if len(q.copies) == 0 {
		return false
	}
	_, found := q.copies[offset]
	return found
}

func (s *Scheduler) dropInput(q *Queue) {
	if s.leaveLine(q); q.input != nil {
		q.input = nil
		s.inputs--
	}
}

func (s *Scheduler) leaveLine(q *Queue) {
	if q.blocked {
		q.blocked = false
		s.blocked.remove(&q.inputLink)
	} else if q.inputLink.linked() {
		s.deferred.remove(&q.inputLink)
	}
}

// admit takes in as much of the queue's input as is wanted and has room.
func (s *Scheduler) admit(q *Queue) {
	s.leaveLine(q)
	in := q.input
	if in == nil || q.paused {
		return
	}
	for ; q.admitted < len(in.Messages); q.admitted++ {
		if q.extras.Window == nil && s.hasEnough(2*s.lowWater) {
			s.deferred.push(&q.inputLink, q)
			break
		}
		if !s.admitOne(q, &in.Messages[q.admitted], in.hashes[q.admitted]) {
			break
		}
	}
	if q.admitted == len(in.Messages) {
		if in.Next > q.ledger.position {
			q.ledger.advance(in.Next)
			s.progressed(q)
		}
		s.dropInput(q)
		s.signal(q, WantsFetch)
	}
	if q.recent/2 > s.cfg.Buffer {
		q.recent, q.unhindered = q.recent/2, q.unhindered/2
	}
	s.detachStragglers(q)
	if len(q.asides) > 0 && q.ledger.passedInherited {
		q.ledger.passedInherited = false
		for _, a := range q.asides {
			s.retire(q, a)
		}
	}
}

// admitOne reports false if the message has to wait.
func (s *Scheduler) admitOne(q *Queue, msg *driver.Message, hash uint64) bool {
	offset, size := msg.Origin.Offset, driver.Size(msg)
	if offset < q.ledger.position {
		return true
	}
	if q.ledger.read-q.savedFloor >= q.maxAhead {
		s.saveEarly(q)
		return false
	}
	if q.ledger.read >= q.readBelow {
		return false
	}
	var a *aside
	if len(q.asides) > 0 {
		if s.cfg.Order == driver.ByQueue && q.missesAny() {
			return false
		}
		if a = q.asides[hash]; a != nil && offset < a.since {
			a = nil
		}
	}
	switch {
	case q.isCopy(offset), a == nil && q.ledger.finishedBefore(offset):
		s.progressed(q)
	case s.mustTakeTurns(q, msg):
		return false
	case a != nil:
		s.divert(q, a, msg, size)
	default:
		id := s.keyID(q, msg, hash, false)
		if !s.hasRoom(q, size) && !s.supersedes(q, id, msg) {
			q.blocked = true
			s.blocked.push(&q.inputLink, q)
			s.scheduleReview(q)
			return false
		}
		q.recent++
		s.add(q, nil, id, msg, size, q.ledger.read, q.inputAt)
	}
	q.ledger.pass(offset)
	q.bytesRead += int64(size)
	q.cursor.credit++
	if s.cfg.Latest.delays() {
		s.relieve(q)
	}
	return true
}

// keyID returns a number that is the same for messages that must not overlap.
func (s *Scheduler) keyID(q *Queue, msg *driver.Message, hash uint64, setAside bool) uint64 {
	switch {
	case !setAside && (s.cfg.Order == driver.Unordered || s.cfg.KeylessUnordered && len(msg.Key) == 0):
		return unordered
	case s.cfg.Order == driver.ByQueue:
		return q.salt | 1
	default:
		return max(q.salt^hash, 1)
	}
}

// isBarrier reports whether the message may have a key that we cannot see, and so keeps its place against all of its queue.
func (s *Scheduler) isBarrier(q *Queue, msg *driver.Message) bool {
	return len(msg.Key) == 0 && s.cfg.Order == driver.ByKey &&
		(q.extras.HiddenKeys && !s.cfg.KeylessUnordered || q.unreadable[msg.Origin.Offset] != nil)
}

// mustTakeTurns keeps the barriers: the queue holds those or other messages, but never both.
func (s *Scheduler) mustTakeTurns(q *Queue, msg *driver.Message) bool {
	if !q.extras.HiddenKeys && len(q.unreadable) == 0 {
		return false
	}
	if first := q.ledger.items.front(); first != nil {
		return s.isBarrier(q, msg) != s.isBarrier(q, &first.msg)
	}
	return len(q.asides) > 0 && s.isBarrier(q, msg)
}
