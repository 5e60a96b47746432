package flow

import (
	"slices"
	"time"

	"github.com/evenkeel/evenkeel/core/prefetch"
)

const (
	// maxWait is how long a delivery may wait behind busy workers while it might be better off in the queue.
	maxWait = 500 * time.Millisecond
	// A consumer that is never still is cancelled after this long. With a backlog it is sure to fill, so it gets longer.
	cancelAfter, cancelAfterWithBacklog = 250 * time.Millisecond, 5 * time.Second
)

// resizer is the state of the decisions about consumers.
//
// basic.qos does not change a running consumer, so the window is the sum of several. It grows by a new one, and shrinks
// by cancelling the newest. The channel is never without one, and the first stays until another has had a delivery:
// until then the queue may have a single active consumer, whose cancel would let a standby overtake what is held here.
type resizer struct {
	base      int  // what the primary consumers add up to
	competing bool // a consumer other than the first has had a delivery
	peak      int  // the most that was held since the window last grew

	running int // calls of the handler
	// overdue says that a delivery has waited for maxWait behind busy workers. stalled says that the window has been
	// given up for that reason, until a handler returns.
	overdue, stalled bool

	sample  prefetch.Sample
	sampled time.Time
}

// Step is one change of consumers. At most one of its fields is set.
type Step struct {
	// Add is already counted as consuming.
	Add *Consumer
	// Cancel is to be followed by [Window.Cancelled].
	Cancel *Consumer
}

// Size returns the most that the channel can come to hold, or zero for no bound.
func (w *Window[T]) Size() int {
	size := 0
	for _, c := range w.consumers {
		if w.competing || c.Role == Primary {
			size += c.most()
		}
	}
	return size
}

// retiring reports whether a consumer waits to be cancelled.
func (w *Window[T]) retiring() bool { return slices.ContainsFunc(w.consumers, (*Consumer).retiring) }

// Cancelled records that the consumer's last delivery has been added.
func (w *Window[T]) Cancelled(c *Consumer) { c.cancelled = true }

func (w *Window[T]) noteArrival(c *Consumer, now time.Time) {
	w.competing = w.competing || c.Role != Primary
	if c.received == c.awaited {
		w.count.refills++
		w.count.refilling += now.Sub(c.ackedAt)
	}
}

// Resize returns the next change, or the zero Step. It may also give deliveries back, which [Window.Acks] then sends.
func (w *Window[T]) Resize(now time.Time) Step {
	if len(w.consumers) == 0 {
		return w.add(Primary, w.base)
	}
	if w.cfg.Controller == nil {
		return Step{}
	}
	w.consumers = slices.DeleteFunc(w.consumers, func(c *Consumer) bool { return c.cancelled && c.held() == 0 })
	want := w.target(now)
	w.giveBack(now)
	w.shrink(now, want)
	if step := w.grow(want); step.Add != nil {
		return step
	}
	for _, c := range w.consumers {
		if c.retiring() && w.mayCancel(c, now) {
			return Step{Cancel: c}
		}
	}
	return Step{}
}

func (w *Window[T]) add(role Role, size int) Step {
	c := &Consumer{Role: role, Prefetch: size}
	w.consumers, w.peak = append(w.consumers, c), len(w.entries)
	return Step{Add: c}
}

func (w *Window[T]) target(now time.Time) int {
	if w.sample.Finished > 0 {
		w.sample.Elapsed = now.Sub(w.sampled)
		w.cfg.Controller.Update(w.sample)
		w.sample, w.sampled = prefetch.Sample{}, now
	}
	w.cfg.Controller.SetRetrying(w.failing)
	return w.cfg.Controller.Window()
}

func (w *Window[T]) shrink(now time.Time, want int) {
	kept := 0
	for _, c := range w.consumers {
		if c.active() && c.Role == Primary {
			kept += c.Prefetch
		}
	}
	for _, c := range w.consumers {
		switch {
		case !c.active() || c.Role == Primary:
		case c.Role == Placeholder && !w.stalled, c.Role == Buffer && kept+c.Prefetch > want:
			c.retire(now)
		default:
			kept += c.Prefetch
		}
	}
}

// grow counts what cancelled consumers still hold against the window, so that resizes do not add up.
func (w *Window[T]) grow(want int) Step {
	var most, active, primary int
	for _, c := range w.consumers {
		most += c.most()
		if c.active() {
			active += c.Prefetch
		}
		if c.active() && c.Role == Primary {
			primary += c.Prefetch
		}
	}
	room := want - most
	switch {
	case w.stalled && active == 0:
		return w.add(Placeholder, 1)
	case w.stalled:
	case primary < w.base && (room > 0 || active == 0):
		return w.add(Primary, max(min(room, w.base-primary), 1))
	case room <= 0, !w.competing && most > primary:
	case most < w.base+w.failing:
		return w.add(Buffer, room)
	// A window that is not used needs no more. One that is draining grows in large steps, to keep consumers few.
	case w.peak > most/2 && (most == active || room >= most/2):
		return w.add(Buffer, room)
	}
	return Step{}
}

// mayCancel waits for a quorum queue's consumer to be still, because what is in transit would be delivered again.
func (w *Window[T]) mayCancel(c *Consumer, now time.Time) bool {
	timeout := cancelAfter
	if w.count.ready > 0 && w.competing {
		timeout = cancelAfterWithBacklog
	}
	return w.cfg.Classic || w.still(c, c.retiredAt) || now.Sub(c.retiredAt) > timeout+4*w.count.trip
}

// giveBack gives back the deliveries that wait behind busy workers. Their consumers are cancelled first, or the broker
// would send them straight back.
func (w *Window[T]) giveBack(now time.Time) {
	oldest := w.longestWaiting(now)
	if w.overdue = oldest != nil; !w.overdue {
		return
	}
	if !w.helpsToGiveBack(oldest) && now.Sub(oldest.arrived) < w.cfg.MaxWait {
		return
	}
	w.stalled = true
	inUse := map[*Consumer]int{}
	for _, e := range w.entries {
		if e.state == started {
			inUse[e.Consumer]++
		}
	}
	for _, c := range w.consumers {
		if c.Role != Placeholder && inUse[c] < c.Prefetch {
			c.retire(now)
		}
	}
	if w.retiring() {
		return
	}
	for i := range w.entries {
		// The placeholder is left full while others go back, so that it does not take one of them.
		if e := &w.entries[i]; e.state == waiting && !e.Keep && (e.Consumer.Role != Placeholder || e == oldest) {
			w.finish(e, NackRequeue)
			w.ackAt = now
		}
	}
}

func (w *Window[T]) helpsToGiveBack(e *entry[T]) bool {
	switch {
	case e.Consumer.Role != Placeholder:
		return w.stalled || !w.count.alone || w.cfg.Priorities
	case w.count.ready > 0: // so no consumer is free, and the placeholder would only get the next message
		return w.cfg.Priorities
	}
	return !w.count.alone
}

// longestWaiting returns a delivery that may be given back and has waited for maxWait, if all workers are busy.
func (w *Window[T]) longestWaiting(now time.Time) *entry[T] {
	if w.cfg.Workers == 0 || w.running < w.cfg.Workers || !w.competing {
		return nil
	}
	for i := 0; i < len(w.entries) && now.Sub(w.entries[i].arrived) >= maxWait; i++ {
		if e := &w.entries[i]; e.state == waiting && !e.Keep {
			return e
		}
	}
	return nil
}
