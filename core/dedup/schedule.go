package dedup

import (
	"time"

	"github.com/evenkeel/evenkeel/internal/flap"
)

// schedule decides which key goes next: of those that are due and with no worker, the one that changed first.
// It has no clock or lock.
//
// Keys join a FIFO line. Only a key that reaches the head and cannot go yet moves to a heap, where a ticket keeps its
// place; so a repeat moves nothing, and the usual key costs constant time.
type schedule[K comparable, V any] struct {
	table[K, V]
	policy flap.Policy[K]

	head, tail ref
	// The line's places are odd: 2*left+1 for its head, 2*joined+1 for the next to join. A retry takes the even place
	// just behind the tail.
	joined, left uint64
	retries      uint32

	held     tickets        // not due when last looked at
	released tickets        // due when last looked at
	parked   map[ref]uint64 // the places of keys that reached the head while with a worker
}

func newSchedule[K comparable, V any](policy flap.Policy[K]) schedule[K, V] {
	return schedule[K, V]{
		table:  table[K, V]{index: map[K]ref{}},
		policy: policy,
		held:   tickets{byDue: true},
		parked: map[ref]uint64{},
	}
}

// empty reports whether there is nothing that take could return, now or later, without an add or a finished delivery.
func (s *schedule[K, V]) empty() bool {
	return s.head == 0 && s.held.Len()+s.released.Len() == 0
}

// join puts an entry at the end of the line.
func (s *schedule[K, V]) join(r ref) {
	if s.head == 0 {
		s.head = r
	} else {
		s.at(s.tail).next = r
	}
	s.tail = r
	s.joined++
}

// take returns the next entry to deliver. If there is none it returns the time at which to ask again.
func (s *schedule[K, V]) take(now time.Duration) (r ref, again time.Duration) {
	if s.empty() {
		return 0, flap.Never
	}
	if slot := s.policy.Slot(); slot > now {
		return 0, slot
	}
	for s.held.Len() > 0 && s.held.items[0].due <= now {
		s.released.push(s.held.pop())
	}
	for {
		t, ok := s.first(now)
		if !ok {
			return 0, s.nextDue()
		}
		switch e := s.at(t.entry); {
		case e.running:
			s.parked[t.entry] = t.place
		case e.wait.Due > now:
			t.due = e.wait.Due
			s.held.push(t)
		default:
			if !e.reverted {
				s.policy.Delivering(now)
			}
			return t.entry, 0
		}
	}
}

// first removes the entry with the earliest place among those that may be due.
func (s *schedule[K, V]) first(now time.Duration) (t ticket, ok bool) {
	t = ticket{place: 2*s.left + 1, entry: s.head}
	lineReady := s.headDue() <= now
	if s.released.Len() > 0 && (!lineReady || s.released.items[0].place < t.place) {
		return s.released.pop(), true
	}
	if lineReady {
		e := s.at(s.head)
		s.head, e.next = e.next, 0
		s.left++
	}
	return t, lineReady
}

// headDue is a time before which nothing in the line is due.
func (s *schedule[K, V]) headDue() time.Duration {
	if s.head == 0 {
		return flap.Never
	}
	return s.at(s.head).wait.First + s.policy.LeastWait()
}

func (s *schedule[K, V]) nextDue() time.Duration {
	if s.held.Len() == 0 {
		return s.headDue()
	}
	return min(s.headDue(), s.held.items[0].due)
}

// unpark lets a key that has left its worker compete again from its place.
func (s *schedule[K, V]) unpark(r ref) {
	if place, ok := s.parked[r]; ok {
		delete(s.parked, r)
		s.released.push(ticket{place: place, entry: r})
	}
}

// retry schedules an entry behind all that are pending. In its old place, a few failing keys could take every slot of
// the pace.
func (s *schedule[K, V]) retry(r ref) {
	s.retries++
	s.held.push(ticket{place: 2 * s.joined, retry: s.retries, due: s.at(r).wait.Due, entry: r})
}

// restore schedules an entry ahead of all others.
func (s *schedule[K, V]) restore(r ref) {
	s.retries++
	s.released.push(ticket{retry: s.retries, entry: r})
}

// flush ends every wait, and turns the timing off.
func (s *schedule[K, V]) flush() {
	s.policy = flap.Policy[K]{}
	for r := range s.last {
		s.at(r + 1).wait = flap.Wait{}
	}
	for _, t := range s.held.items {
		s.released.push(t)
	}
	s.held.items = nil
}

// trim returns memory if less than a quarter of it has been used since the last call. It invalidates every ref.
func (s *schedule[K, V]) trim() {
	if s.large() && s.peak < int(s.last)/4 {
		moved := s.compact()
		if s.head != 0 {
			s.head, s.tail = moved(s.head), moved(s.tail)
		}
		for _, h := range []*tickets{&s.held, &s.released} {
			h.items = append([]ticket(nil), h.items...)
			for i := range h.items {
				h.items[i].entry = moved(h.items[i].entry)
			}
		}
		parked := make(map[ref]uint64, len(s.parked))
		for r, place := range s.parked {
			parked[moved(r)] = place
		}
		s.parked = parked
	}
	s.peak = len(s.index)
}
