package schedule

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"time"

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
	flowing  bool
	servedAt time.Duration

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
func (s *Scheduler) asideHasRoom(q *Queue, a *aside) bool {
	if a.items.len == 0 {
		return s.asides.bytes < s.cfg.BufferBytes || q.asideItems == 0 || q.draining
	}
	return a.flowing && (a.bytes < s.asidePart() || s.asides.bytes < s.asideBudget()/2)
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
		if len(q.asides) == 0 {
			q.asides, q.cursor.credit = map[uint64]*aside{}, 0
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
	q.cursor.credit = saved.Next - saved.Oldest()
	s.signalReread(q)
}

// setAside moves a key's messages, from its first in the queue on, out of the buffer, and lets go of those that its part has no room for.
func (s *Scheduler) setAside(q *Queue, first *item) {
	a := s.asideOf(q, driver.KeyHash(first.msg.Key))
	a.since, a.flowing, a.servedAt = math.MinInt64, first.key.failure == nil, s.now
	for it := first; it != nil; it = it.next {
		s.leaveList(it)
		s.enterAside(a, it)
	}
	s.trim(a)
	s.progressed(q)
}

// trimAll follows new asides, which shrink the parts of the others.
func (s *Scheduler) trimAll() {
	if s.asides.bytes <= s.asideBudget() {
		return
	}
	for q := range s.queues.all() {
		for _, a := range q.asides {
			s.trim(a)
		}
	}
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
	it.queue.asideItems++
	a.items.push(&it.link, it)
	a.bytes += it.size + itemOverhead
	s.asides.bytes += it.size + itemOverhead
}

func (s *Scheduler) leaveAside(it *item) {
	a := it.aside
	it.queue.asideItems--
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
	case s.asideHasRoom(q, a):
		s.add(q, a, s.keyID(q, msg, a.hash, true), msg, size, q.ledger.read, q.inputAt)
	default:
		a.next, a.last, a.nextSeq, a.missing, a.countedAhead = offset, offset, q.ledger.read, 1, false
		if s.isDue(a) {
			s.signal(q, WantsReread)
		}
	}
	s.progressed(q)
}

// asideServed acts on a message of the key that has finished.
func (s *Scheduler) asideServed(q *Queue, a *aside) {
	a.flowing, a.servedAt = true, s.now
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
