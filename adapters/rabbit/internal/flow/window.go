// Package flow keeps the account of one channel's unsettled deliveries, and decides when to ack them, when to add or
// cancel a consumer, and what to give back. It has no lock, clock or I/O.
package flow

import (
	"cmp"
	"iter"
	"slices"
	"time"

	"github.com/evenkeel/evenkeel/core/prefetch"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// Config describes a channel.
type Config struct {
	// Prefetch is a fixed window, with zero for no bound. Controller, if set, decides the window instead.
	Prefetch   int
	Controller *prefetch.Controller
	// Workers, if set, has deliveries given back that wait while this many handlers run. Each call must then be
	// announced by [Window.Claim].
	Workers int
	// MaxWait is how long a delivery may wait like that even if no other consumer could take it.
	MaxWait time.Duration
	// CountEvery is the time between counts of the queue.
	CountEvery time.Duration
	// Classic and Priorities describe the queue.
	Classic, Priorities bool
}

// Arrival is a delivery, which T stands for.
type Arrival[T any] struct {
	Tag      uint64
	Value    T
	Consumer *Consumer
	Size     int
	// Spooled says that the body is not in memory.
	Spooled bool
	// Keep says that the delivery must not be given back by choice. Move has it wait for [Window.Moved].
	Keep, Move bool
}

type state uint8

const (
	waiting  state = iota // to be fetched, or for a worker
	started               // a handler has had it
	moving                // it is being copied to the back of its queue
	finished              // only its ack is missing
)

type entry[T any] struct {
	Arrival[T]
	arrived time.Time
	state   state
	verdict Verdict
	failed  bool
}

// Window is the account of one channel. It is not safe for concurrent use.
type Window[T any] struct {
	cfg Config

	// entries are by rising tag, and hold every unsettled tag up to last, so that an ack of many can never cover a
	// delivery that has not been seen. One that overtook an earlier one, by another consumer, is kept in early.
	entries []entry[T]
	early   map[uint64]entry[T]
	last    uint64
	fetched uint64 // the last tag that Take has passed
	saved   uint64 // every tag below it has been looked at by Save

	finished, failing, spooled int // counts of entries
	// bytes adds up the unfinished bodies that are in memory, and fetchedBytes those of them that Take has returned.
	bytes, fetchedBytes int

	consumers []*Consumer // oldest first; a cancelled one stays while it holds deliveries
	acker
	resizer
	count count
}

// New returns the account of a channel, whose first request took trip. [Window.Resize] then asks for a consumer.
func New[T any](cfg Config, now time.Time, trip time.Duration) *Window[T] {
	w := &Window[T]{cfg: cfg, early: map[uint64]entry[T]{}, count: count{trip: trip, at: now, interval: firstCount}}
	w.base, w.sampled, w.sample.RoundTrip = cfg.Prefetch, now, trip
	if cfg.Controller != nil {
		w.base = cfg.Controller.Window()
	}
	return w
}

func (w *Window[T]) index(tag uint64) (int, bool) {
	return slices.BinarySearchFunc(w.entries, tag, func(e entry[T], tag uint64) int { return cmp.Compare(e.Tag, tag) })
}

// unfinished returns nil for a delivery that is finished or settled.
func (w *Window[T]) unfinished(tag uint64) *entry[T] {
	if i, ok := w.index(tag); ok && w.entries[i].state != finished {
		return &w.entries[i]
	}
	return nil
}

// Add records a delivery. It reports whether [Window.Unfinished] has gained one to move.
func (w *Window[T]) Add(a Arrival[T], now time.Time) (move bool) {
	a.Consumer.received++
	a.Consumer.lastArrival = now
	w.noteArrival(a.Consumer, now)
	e := entry[T]{Arrival: a, arrived: now}
	if a.Move {
		e.state = moving
	}
	if a.Spooled {
		w.spooled++
	} else {
		w.bytes += a.Size
	}
	if a.Tag != w.last+1 {
		w.early[a.Tag] = e
		return false
	}
	for ok := true; ok; e, ok = w.early[w.last+1] {
		delete(w.early, e.Tag)
		w.entries, w.last, move = append(w.entries, e), e.Tag, move || e.Move
	}
	w.peak = max(w.peak, len(w.entries))
	return move
}

// ShouldSpool reports whether a body that arrives now must stay out of memory, to keep within the budget.
func (w *Window[T]) ShouldSpool(size, budget int) bool {
	return w.spooled > 0 || w.bytes > 0 && w.bytes+size > budget
}

// Take appends the deliveries that are next to be handled, in order. It takes a spooled one only if those before it leave
// room in the budget, or are all finished. Later ones that could not be spooled do not count: waiting cannot free them.
func (w *Window[T]) Take(out []Arrival[T], budget int) []Arrival[T] {
	for i, _ := w.index(w.fetched + 1); i < len(w.entries) && !w.stalled; i++ {
		e := &w.entries[i]
		if e.state == moving || e.Spooled && w.fetchedBytes > 0 && w.fetchedBytes+e.Size > budget {
			break
		}
		if w.fetched = e.Tag; e.state == finished {
			continue
		}
		out = append(out, e.Arrival)
		if w.fetchedBytes += e.Size; e.Spooled {
			e.Spooled, w.spooled, w.bytes = false, w.spooled-1, w.bytes+e.Size
		}
	}
	return out
}

// HoldsBack reports whether Take may have more to give once a handler has returned or a delivery is finished.
func (w *Window[T]) HoldsBack() bool { return w.stalled || w.spooled > 0 }

// Claim announces a call of the handler. It reports false for a delivery that has been given back.
func (w *Window[T]) Claim(tag uint64) bool {
	e := w.unfinished(tag)
	if e != nil {
		e.state = started
		w.running++
	}
	return e != nil
}

// Returned announces the end of a call of the handler.
func (w *Window[T]) Returned(took time.Duration) {
	w.running = max(w.running-1, 0)
	w.sample.Busy += took
	w.stalled = false
}

// Fail notes that a delivery waits for a retry, and so takes up a place but no worker. It reports whether that is news.
func (w *Window[T]) Fail(tag uint64) bool {
	e := w.unfinished(tag)
	if e == nil || e.failed {
		return false
	}
	e.failed = true
	w.failing++
	return true
}

// Decide sets how a delivery is settled once it is finished.
func (w *Window[T]) Decide(tag uint64, verdict Verdict) {
	if e := w.unfinished(tag); e != nil {
		e.verdict = verdict
	}
}

// Save finishes the deliveries that the progress covers.
func (w *Window[T]) Save(p driver.Progress) {
	w.finishSpan(w.saved, uint64(p.Next))
	w.saved = max(w.saved, uint64(p.Next))
	for _, span := range p.Done {
		w.finishSpan(uint64(span.From), uint64(span.To))
	}
}

func (w *Window[T]) finishSpan(from, to uint64) {
	for i, _ := w.index(from); i < len(w.entries) && w.entries[i].Tag < to; i++ {
		if e := &w.entries[i]; e.state != finished {
			w.sample.Finished++
			w.sample.Bytes += e.Size
			w.finish(e, e.verdict)
		}
	}
}

func (w *Window[T]) finish(e *entry[T], verdict Verdict) {
	var none T
	e.state, e.verdict, e.Value = finished, verdict, none
	w.finished++
	w.bytes -= e.Size
	if e.Tag <= w.fetched {
		w.fetchedBytes -= e.Size
	}
	if e.failed {
		w.failing--
	}
}

// Moved tells of an attempt to copy a delivery. If that failed, the delivery is handled like any other.
func (w *Window[T]) Moved(tag uint64, copied bool) {
	e := w.unfinished(tag)
	if e == nil {
		return
	}
	if e.Move = false; copied {
		w.finish(e, Ack)
	} else if e.state == moving {
		e.state = waiting
	}
}

// Unfinished yields the deliveries that would go back to the queue if the channel closed now.
func (w *Window[T]) Unfinished() iter.Seq[Arrival[T]] {
	return func(yield func(Arrival[T]) bool) {
		for _, e := range w.entries {
			if e.state != finished && !yield(e.Arrival) {
				return
			}
		}
	}
}

// Unread returns about how many messages wait beyond those that Take has returned.
func (w *Window[T]) Unread() int64 { return int64(w.count.ready) + int64(w.last-w.fetched) }

// Age returns how long the oldest delivery has been held.
func (w *Window[T]) Age(now time.Time) time.Duration {
	if len(w.entries) == 0 {
		return 0
	}
	return now.Sub(w.entries[0].arrived)
}
