package schedule

import (
	"cmp"
	"math"
	"slices"
	"time"

	"github.com/evenkeel/evenkeel/orderly/driver"
)

// This file decides which keys to set aside. Doing so may cost a second read of the log, so it must gain something.

// review is when to look for keys that crowd out others. Reviews go on while the buffer is full.
type review struct {
	at    time.Duration
	every time.Duration // grows while they find nothing
	// sawIdle says that workers were free at the last one.
	sawIdle bool
}

// sample measures how fast a key is served.
type sample struct {
	since  time.Duration
	served int
	begun  bool
	// wasSlow is the verdict of the sample before. One alone may be a mere hiccup of the process.
	wasSlow bool
}

const (
	reviewMin, reviewMax = 2 * time.Millisecond, time.Second
	// slowBacklog is how long a key's backlog must take to be in the way.
	slowBacklog = 50 * time.Millisecond
	// loneSample is how long a key is watched that seems to be alone in its queue, and hungAfter when its handler counts
	// as stuck.
	loneSample, hungAfter = 100 * time.Millisecond, time.Second
	// maxAsides bounds the asides of a queue whose broker does not.
	maxAsides = 256
	// outageAsides bounds those of a queue in which nothing succeeds.
	outageAsides = 24
)

func (s *Scheduler) canSetAside(q *Queue) bool {
	return q.extras.Reread != nil && s.cfg.Order == driver.ByKey && s.cfg.Latest == nil
}

// scheduleReview is called when the queue finds the buffer full.
func (s *Scheduler) scheduleReview(q *Queue) {
	if s.review.at == Never && s.canSetAside(q) {
		s.review = review{at: s.now + reviewMin, every: reviewMin}
	}
}

// reviewEarly is called when a worker finds nothing to take.
func (s *Scheduler) reviewEarly() {
	if r := &s.review; r.at != Never && !r.sawIdle && s.full() && s.ready.keys == 0 {
		*r = review{at: min(r.at, s.now+reviewMin), every: reviewMin, sawIdle: true}
	}
}

func (s *Scheduler) reviewKeys() {
	r := &s.review
	if !s.full() {
		r.at = Never
		return
	}
	// A key that waits for its turn at a pace or a rate limit is not slow by itself.
	r.sawIdle = s.running+s.ready.keys < s.cfg.Workers && (s.ready.keys == 0 || s.Runnable())
	before := s.asides.count
	for q := range s.queues.all() {
		inTheWay := q.blocked || q.waiting.over(s.reserve) != amount{}
		if inTheWay && q.flows() && s.canSetAside(q) && (r.sawIdle || q.ready == 0) {
			s.reviewQueue(q)
		}
	}
	r.every = min(2*r.every, reviewMax)
	if s.asides.count > before {
		r.every = reviewMin
		s.trimAll()
		s.refillAll()
	}
	r.at = s.now + r.every
}

// backlogs returns the first message of each of the queue's keys that could be set aside and is wanted, longest backlog
// first. It also counts all keys.
func (s *Scheduler) backlogs(q *Queue, wanted func(*item) bool) (firsts []*item, keys int) {
	for it := range q.ledger.items.all() {
		if k := it.key; k.firstOf(q) == it {
			if keys++; k.id != unordered && !s.isBarrier(q, &it.msg) && wanted(it) {
				firsts = append(firsts, it)
			}
		}
	}
	slices.SortStableFunc(firsts, func(a, b *item) int { return cmp.Compare(b.key.count, a.key.count) })
	return firsts, keys
}

// reviewQueue sets aside the keys that hold up others by filling the buffer.
func (s *Scheduler) reviewQueue(q *Queue) {
	waiting := q.waiting.count
	// The broker stores well over a hundred asides, so that many equal backlogs are still worth it.
	firsts, keys := s.backlogs(q, func(it *item) bool {
		k := it.key
		return k.count*128 >= waiting && (k.count > 1 || waiting <= 8 && k.state != keyRunning)
	})
	// Where all keys are equally slow, a message finds its key idle about as often as there are keys for each message
	// that waits. Reading on would then only find more of the same.
	othersFlow := int64(q.unhindered)*int64(max(waiting, 1)) >= int64(q.recent)*int64(min(4*keys, max(waiting/4, 1)))
	for _, first := range firsts {
		if s.crowds(q, first, waiting, othersFlow) {
			s.trySetAside(q, first)
		}
	}
}

// crowds reports whether the key whose first message this is should be set aside.
func (s *Scheduler) crowds(q *Queue, first *item, waiting int, othersFlow bool) bool {
	k := first.key
	// In an outage nothing gets past a stuck key. A few are set aside all the same, to see what follows them.
	stuckAlone := len(q.asides) < outageAsides || q.highestDone > first.offset()/2+k.last.offset()/2
	if k.failure != nil {
		return stuckAlone
	}
	if !k.sample.begun {
		k.sample = sample{since: s.now, begun: true}
		return false
	}
	elapsed, served := s.now-k.sample.since, k.sample.served
	if elapsed >= hungAfter {
		k.sample = sample{since: s.now, begun: true}
		if served == 0 && k.state == keyRunning {
			return stuckAlone
		}
	}
	measured := served > 0 || elapsed >= slowBacklog
	slow := float64(elapsed)*float64(k.count) >= float64(slowBacklog)*float64(served+1)
	// One long run of a single key says nothing about what follows it.
	inTheWay := othersFlow || 8*k.count >= waiting && elapsed >= loneSample
	if !s.review.sawIdle || k.state != keyRunning || k.count < 4 || !measured || !slow || !inTheWay {
		k.sample.wasSlow = k.sample.wasSlow && (slow || !measured)
		return false
	}
	confirmed := k.sample.wasSlow || elapsed >= loneSample
	k.sample = sample{since: s.now, begun: true, wasSlow: true}
	return confirmed
}

// trySetAside sets the key aside if there is memory for it and the broker can store it.
func (s *Scheduler) trySetAside(q *Queue, first *item) bool {
	if s.asides.bytes > s.cfg.BufferBytes/2 {
		return false
	}
	if q.extras.Fits == nil {
		if len(q.asides) >= maxAsides {
			return false
		}
	} else {
		entries := append(q.asideEntries(), driver.SetAside{Hash: driver.KeyHash(first.msg.Key), From: first.offset()})
		slices.SortStableFunc(entries, func(a, b driver.SetAside) int { return cmp.Compare(a.From, b.From) })
		for i := range entries {
			entries[i].Count = math.MaxInt64 // leaves room for the numbers to grow
		}
		if !q.extras.Fits(driver.Progress{Next: q.ledger.position, SetAside: entries}) {
			return false
		}
	}
	s.setAside(q, first)
	return true
}

// fitProgress returns the queue's progress. If that has too many gaps to be stored, it first sets aside keys whose oldest
// message arrived by the given time: one entry stands for all the gaps of a key.
func (s *Scheduler) fitProgress(q *Queue, arrivedBy time.Duration) driver.Progress {
	p := q.progress()
	fits := q.extras.Fits
	if fits == nil || !s.canSetAside(q) || len(p.Done) == 0 || fits(p) {
		return p
	}
	// An entry takes the room of about four gaps.
	firsts, _ := s.backlogs(q, func(it *item) bool { return it.key.count > 4 && it.arrived <= arrivedBy })
	for _, first := range firsts {
		if !s.trySetAside(q, first) {
			break
		}
		if k := first.key; q.draining && k.state != keyRunning {
			s.place(k)
		}
		if p = q.progress(); fits(p) {
			break
		}
	}
	s.refill()
	s.topUp(q)
	return q.progress()
}
