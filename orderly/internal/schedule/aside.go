package schedule

import (
	"cmp"
	"maps"
	"math"
	"slices"

	"github.com/evenkeel/evenkeel/orderly/driver"
)

// aside is a key that has been set aside: its queue goes on without it. It holds a few of the key's messages outside the
// buffer. The main cursor passes over those that it has no room for, and a second cursor reads them again.
type aside struct {
	hash uint64
	// since is the offset from which the key's messages come here. Earlier ones are the ledger's.
	since int64
	items list[item]
	bytes int
	// flowing says that the key's last call succeeded. While it does not flow, one message is enough to hold.
	flowing bool

	// The messages that are missing lie from next up to and including last. None is missing if next is past last.
	next, last int64
	nextSeq    int64
	missing    int64 // about how many they are
	// countedAhead says that missing includes the key's messages in the ledger's inherited spans.
	countedAhead bool
	following    bool // within Reread: it takes messages from this stretch
}

// asideTotals sums up the asides of all queues.
type asideTotals struct{ count, bytes int }

// itemOverhead is about what an item costs beside its message's bytes. Asides are bounded by size alone.
const itemOverhead = 300

// asideBudget is what all asides may hold in equal parts.
func (s *Scheduler) asideBudget() int { return s.cfg.BufferBytes / 8 }

func (s *Scheduler) asidePart() int { return s.asideBudget() / max(s.asides.count, 1) }

// asideHasRoom lets a key go past its part while the others use little, so that it seldom leaves a stretch unfinished.
func (s *Scheduler) asideHasRoom(a *aside) bool {
	return a.items.len == 0 || a.flowing && (a.bytes < s.asidePart() || s.asides.bytes < s.asideBudget()/2)
}

// isDue reports whether the second cursor should read for the key.
func (s *Scheduler) isDue(a *aside) bool {
	return a.misses() && (a.items.len == 0 || a.flowing && a.bytes <= s.asidePart()/2)
}

func (a *aside) misses() bool { return a.next <= a.last }

func (q *Queue) missesAny() bool {
	for _, a := range q.asides {
		if a.misses() {
			return true
		}
	}
	return false
}

// from returns the offset and the seq at which the key resumes.
func (a *aside) from(l *ledger) (offset, seq int64) {
	if first := a.items.front(); first != nil {
		return first.offset(), first.seq
	}
	if a.misses() {
		return a.next, a.nextSeq
	}
	return max(l.position, a.since), l.read
}

func (q *Queue) sortedAsides() []*aside {
	if len(q.asides) == 0 {
		return nil
	}
	return slices.SortedFunc(maps.Values(q.asides), func(a, b *aside) int {
		fromA, _ := a.from(&q.ledger)
		fromB, _ := b.from(&q.ledger)
		return cmp.Or(cmp.Compare(fromA, fromB), cmp.Compare(a.hash, b.hash))
	})
}

func (q *Queue) asideEntries() []driver.SetAside {
	var entries []driver.SetAside
	for _, a := range q.sortedAsides() {
		from, _ := a.from(&q.ledger)
		entries = append(entries, driver.SetAside{Hash: a.hash, From: from, Count: int64(a.items.len) + a.missing})
	}
	return entries
}

func (s *Scheduler) asideOf(q *Queue, hash uint64) *aside {
	a := q.asides[hash]
	if a == nil {
		if q.asides == nil {
			q.asides = map[uint64]*aside{}
		}
		a = &aside{hash: hash, since: math.MaxInt64, last: -1}
		q.asides[hash] = a
		s.asides.count++
	}
	return a
}

// inheritAsides takes over the keys that an earlier owner set aside. They bind under any settings.
func (s *Scheduler) inheritAsides(q *Queue, saved driver.Progress) {
	for _, entry := range saved.SetAside {
		a := s.asideOf(q, entry.Hash)
		a.since = min(a.since, entry.From)
		a.next, a.last = a.since, saved.Next-1
		a.missing, a.countedAhead = a.missing+max(entry.Count, 0), true
	}
	for _, a := range q.asides {
		s.retire(q, a)
	}
	s.signalReread(q)
}

// setAside moves the key's messages out of the buffer, and lets go of those that its part has no room for.
func (s *Scheduler) setAside(q *Queue, k *key) {
	a := s.asideOf(q, driver.KeyHash(k.first.msg.Key))
	a.since, a.flowing = math.MinInt64, k.failure == nil
	for it := k.first; it != nil; it = it.next {
		s.leaveList(it)
		s.enterAside(a, it)
	}
	s.trim(a)
	if s.asides.bytes > s.asideBudget() {
		// Each new aside shrinks the parts of the others.
		for other := range s.queues.all() {
			for _, a := range other.asides {
				s.trim(a)
			}
		}
	}
	s.progressed(q)
}

// trim lets go of the messages beyond the key's part. They will be read again.
func (s *Scheduler) trim(a *aside) {
	kept := a.items.front()
	if kept == nil || a.bytes <= s.asidePart() {
		return
	}
	for bytes := 0; kept.next != nil; kept = kept.next {
		if bytes += kept.size + itemOverhead; bytes >= s.asidePart() && !kept.next.running {
			break
		}
	}
	if kept.next == nil {
		return
	}
	a.last = max(a.last, kept.key.last.offset())
	a.next, a.nextSeq = kept.next.offset(), kept.next.seq
	for kept.next != nil {
		a.missing++
		s.remove(kept.key, kept)
	}
}

func (s *Scheduler) enterAside(a *aside, it *item) {
	it.detach()
	it.aside = a
	a.items.push(&it.link, it)
	a.bytes += it.size + itemOverhead
	s.asides.bytes += it.size + itemOverhead
}

func (s *Scheduler) leaveAside(it *item) {
	a := it.aside
	a.items.remove(&it.link)
	a.bytes -= it.size + itemOverhead
	s.asides.bytes -= it.size + itemOverhead
}

// divert deals with a message of the main cursor whose key is set aside.
func (s *Scheduler) divert(q *Queue, a *aside, msg *driver.Message, size int) {
	offset := msg.Origin.Offset
	switch {
	case a.misses():
		a.last = offset
		if !a.countedAhead || !q.ledger.finishedBefore(offset) {
			a.missing++
		}
	case s.asideHasRoom(a):
		s.add(q, a, s.keyID(q, msg, a.hash, true), msg, size, q.ledger.read, q.inputAt)
	default:
		a.next, a.last, a.nextSeq, a.missing, a.countedAhead = offset, offset, q.ledger.read, 1, false
	}
	s.progressed(q)
}

// asideServed acts on a message of the key that has finished.
func (s *Scheduler) asideServed(q *Queue, a *aside) {
	a.flowing = true
	if s.isDue(a) {
		s.signal(q, WantsReread)
	}
	s.retire(q, a)
}

// retire hands a key that has caught up back to the main cursor. That must wait until the inherited spans are passed,
// since they cover the key's messages too.
func (s *Scheduler) retire(q *Queue, a *aside) {
	if a.misses() {
		return
	}
	a.missing = 0
	if a.items.len == 0 && len(q.ledger.inherited) == 0 {
		delete(q.asides, a.hash)
		s.asides.count--
	}
}

func (s *Scheduler) signalReread(q *Queue) {
	if _, _, ok := s.NextReread(q); ok {
		s.signal(q, WantsReread)
	}
}

// NextReread returns what the second cursor should read. It starts with the due key that is furthest behind, so that it
// picks up the others on its way.
func (s *Scheduler) NextReread(q *Queue) (from, to int64, ok bool) {
	if q.paused || q.extras.Reread == nil || q.draining && q.extras.Fits != nil {
		return 0, 0, false
	}
	from = math.MaxInt64
	for _, a := range q.asides {
		due := s.isDue(a) && (!q.draining || a.next < q.drainBelow)
		if !due && (!a.misses() || s.cfg.Order != driver.ByQueue) {
			continue
		}
		// In queue order, no key may pass one that is not due.
		if to = max(to, a.last+1); a.next < from || a.next == from && !due {
			from, ok = a.next, due
		}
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
		if s.asideHasRoom(a) {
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
