package schedule

import (
	"cmp"
	"iter"
	"math"
	"time"

	"github.com/evenkeel/evenkeel/orderly/driver"
)

// Queue is the state of one lease.
type Queue struct {
	extras  driver.Extras // Fetch and Reread are never called here
	salt    uint64        // scopes keys to the queue
	link    link[Queue]   // in Scheduler.queues
	signals Signal

	paused, draining, closed bool
	// drainBelow is the offset from which a drain starts no handler.
	drainBelow int64
	drainBegan time.Duration

	input      *Input // fetched, and not yet admitted in full
	admitted   int    // how much of it
	inputAt    time.Duration
	inputLink  link[Queue] // in buffer.blocked if blocked is set, or else in buffer.deferred
	blocked    bool
	copies     map[int64]struct{}
	unreadable map[int64]error

	ledger     ledger
	asides     map[uint64]*aside // by driver.KeyHash
	asideItems int
	cursor     cursor

	waiting        amount // the ledger's items that are not running
	ready, running int    // keys, and items
	bytesRead      int64
	attached       *item // the first in the ledger that may share its bytes
	// recent counts the messages that were admitted lately, and unhindered those of them that found their key idle.
	recent, unhindered int
	// part is 1 + its index in the job that Take is building, or 0.
	part int

	holds      holds
	backlogEnd int64 // the seq of the first message that came after the queue was opened, or -1 until that is known
	superseded int64

	maxAhead   int64
	readBelow  int64 // the seq at which reading stops because the broker cannot store the progress
	unsaved    bool
	saved      int64 // Progress.Oldest at the last save
	savedFloor int64 // floor() then
	// highestDone is the highest offset that a new owner would repeat if only Progress.Next were saved.
	highestDone int64
}

// defaultMaxAhead bounds the replay after a crash, where the broker cannot store what is finished behind a stuck key.
const defaultMaxAhead = 100_000

// Open adds the lease's queue, which wants its first input.
func (s *Scheduler) Open(lease *driver.Lease) *Queue {
	saved := lease.Saved
	q := &Queue{
		extras: lease.Extras, salt: driver.KeyHash([]byte(lease.Queue.String())),
		ledger:     ledger{position: saved.Next, inherited: saved.Done},
		backlogEnd: -1, saved: saved.Oldest(), highestDone: math.MinInt64, readBelow: math.MaxInt64,
		maxAhead: int64(cmp.Or(s.cfg.MaxAhead, max(defaultMaxAhead, s.cfg.Buffer))),
	}
	if q.extras.Window != nil || q.extras.Fits != nil && s.cfg.MaxAhead == 0 {
		q.maxAhead = math.MaxInt64
	}
	s.queues.push(&q.link, q)
	s.inheritAsides(q, saved)
	s.divideBuffer()
	return q
}

// Close removes a queue that is draining. A handler that still runs keeps its key until it is settled.
func (s *Scheduler) Close(q *Queue) {
	q.closed = true
	for _, k := range q.keys() {
		if k.state != keyRunning {
			s.unplace(k)
		}
		if k.first.queue == q {
			k.failure = nil
		}
		var previous *item
		for it := k.first; it != nil; {
			next := it.next
			if it.queue == q && !it.running {
				s.remove(k, previous)
			} else {
				previous = it
			}
			it = next
		}
		if k.state != keyRunning {
			s.place(k)
		}
	}
	s.asides.count -= len(q.asides)
	q.asides = nil
	s.setWaiting(q, amount{})
	s.queues.remove(&q.link)
	s.divideBuffer()
}

// Pause lets no handler start for the queue, and reads no more of it, or undoes that.
func (s *Scheduler) Pause(q *Queue, paused bool) {
	if q.paused == paused {
		return
	}
	q.paused = paused
	s.placeAll(q)
	s.admit(q)
	s.refill()
	s.signalReread(q)
}

func (q *Queue) flows() bool { return !q.paused && !q.draining }

// items yields all that the queue holds: first the keys that are set aside, then the ledger in order.
func (q *Queue) items() iter.Seq[*item] {
	return func(yield func(*item) bool) {
		for _, a := range q.sortedAsides() {
			for it := range a.items.all() {
				if !yield(it) {
					return
				}
			}
		}
		q.ledger.items.all()(yield)
	}
}

// keys returns each key that has items of the queue.
func (q *Queue) keys() []*key {
	var keys []*key
	for it := range q.items() {
		if it.key.firstOf(q) == it {
			keys = append(keys, it.key)
		}
	}
	return keys
}

// firstOf passes over the items of a handler that has outlived an earlier lease.
func (k *key) firstOf(q *Queue) *item {
	it := k.first
	for it.queue != q {
		it = it.next
	}
	return it
}

// placeAll looks at the queue's keys again, after what may run has changed.
func (s *Scheduler) placeAll(q *Queue) {
	for _, k := range q.keys() {
		if k.state != keyRunning {
			s.place(k)
		}
	}
}
