// Package schedule decides which messages a consumer handles next, what it holds meanwhile, and what it may save.
//
// A [Scheduler] is a state machine with no lock, clock, timer or goroutine. Its caller reports events, such as
// [Scheduler.Fetched] and [Scheduler.Settle], and the time, with [Scheduler.Advance]. After each event it asks what to
// do: [Scheduler.Take] gives work for a handler, [Scheduler.NextSignal] the I/O that a queue needs, and
// [Scheduler.Deadline] the time to call Advance again. Times are durations since Config.Epoch.
package schedule

import (
	"math"
	"time"

	"golang.org/x/time/rate"

	"github.com/evenkeel/evenkeel/internal/flap"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// Never is later than any deadline.
const Never = flap.Never

// Config is a consumer's settings, checked and with their defaults. orderly.ConsumerConfig describes them.
type Config struct {
	Epoch time.Time
	// Seed should be random, so that nobody can choose keys that are slow to look up. It changes no decision.
	Seed uint64

	Workers, BatchSize  int
	BatchWait           time.Duration
	Buffer, BufferBytes int
	// MaxAhead is zero unless the user has set it.
	MaxAhead int

	Order            driver.Order
	KeylessUnordered bool
	Latest           *Latest
	Limiter          *rate.Limiter

	RetryMin, RetryMax time.Duration
	MaxAttempts        int
	HasDeadLetter      bool
	DrainTimeout       time.Duration
}

// Scheduler holds the messages of all queues of one consumer.
type Scheduler struct {
	cfg   Config
	now   time.Duration
	timed bool

	queues    list[Queue]
	signalled []*Queue
	// keys holds each key that has messages. It spans queues, so a handler that outlives its queue still keeps its key
	// if the queue comes back.
	keys keyTable

	ready   readyKeys
	delayed keyHeap // by when to look at them again
	letters letters
	running int // jobs
	turns   uint64
	groups  uint32

	buffer
	asides asideTotals
	// rereadAt is when to look again at the queues whose second cursor is held back.
	rereadAt time.Duration
	review   review
	// limitedUntil is when to ask the Limiter again.
	limitedUntil time.Duration

	freeItems []*item
	freeKeys  []*key
}

// New returns a scheduler with no queues.
func New(cfg Config) *Scheduler {
	s := &Scheduler{cfg: cfg, keys: newKeyTable(cfg.Seed), review: review{at: Never, every: reviewMin}, rereadAt: Never}
	s.ready.others.slot, s.delayed.slot = readySlot, delayedSlot
	s.maxHeld = int(min(int64(cfg.Buffer)+int64(cfg.Workers)*int64(cfg.BatchSize), math.MaxInt))
	s.lowWater = max(min(refillChunk, cfg.Buffer/8), cfg.BatchSize)
	s.timed = cfg.Limiter != nil || cfg.BatchWait > 0 || cfg.Latest.delays()
	return s
}

// Timed reports whether every event needs the time. If not, Advance is needed only before Open, Fetched, Reread, Drain,
// Progress and the settling of a failure, and at the Deadline.
func (s *Scheduler) Timed() bool { return s.timed }

// Advance sets the time, and acts on all that is due by then.
func (s *Scheduler) Advance(now time.Duration) {
	s.now = max(s.now, now)
	for s.delayed.Len() > 0 && s.delayed.first().at <= s.now {
		s.place(s.delayed.first().key)
	}
	if s.review.at <= s.now {
		s.reviewKeys()
	}
	if s.rereadAt <= s.now {
		s.retryRereads()
	}
	s.cfg.Latest.forget(s.now)
}

// Deadline returns when Advance next has something to do, or Never.
func (s *Scheduler) Deadline() time.Duration {
	at := min(s.review.at, s.rereadAt, s.cfg.Latest.forgetAt())
	if s.delayed.Len() > 0 {
		at = min(at, s.delayed.first().at)
	}
	if s.ready.keys > 0 && s.Timed() {
		if opens := s.notBefore(); opens > s.now {
			at = min(at, opens)
		}
	}
	return at
}

// Signal is a set of things that a queue needs from its owner.
type Signal uint8

const (
	// WantsFetch says that the last input is used up.
	WantsFetch Signal = 1 << iota
	// WantsReread says that [Scheduler.NextReread] has a stretch to read.
	WantsReread
	// WantsSave says that there is new progress.
	WantsSave
	// WantsSaveNow says that the queue will stall unless that is saved ahead of time.
	WantsSaveNow
	// WantsDrain says that a draining queue has run out of work, so [Scheduler.Drain] may find it done.
	WantsDrain
)

func (s *Scheduler) signal(q *Queue, signal Signal) {
	if q.signals == 0 {
		s.signalled = append(s.signalled, q)
	}
	q.signals |= signal
}

// NextSignal returns a queue that needs something, or nil.
func (s *Scheduler) NextSignal() (*Queue, Signal) {
	q := pop(&s.signalled)
	if q == nil {
		return nil, 0
	}
	signals := q.signals
	q.signals = 0
	return q, signals
}

// nextTurn returns the place at the end of the line.
func (s *Scheduler) nextTurn() uint64 {
	s.turns++
	return s.turns
}

// pop removes the last element, and returns nil if there is none.
func pop[T any](stack *[]*T) *T {
	last := len(*stack) - 1
	if last < 0 {
		return nil
	}
	top := (*stack)[last]
	(*stack)[last], *stack = nil, (*stack)[:last]
	return top
}
