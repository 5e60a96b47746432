package feed

import (
	"context"
	"time"

	"github.com/evenkeel/evenkeel/core/prefetch"
	"github.com/evenkeel/evenkeel/internal/retry"
)

const (
	// Acks wait while a round trip is timed, so that is done at most once a second, and for 1% of the time.
	timeEvery, tripsBetweenTimings = time.Second, 100

	// fillPatience bounds how long acks are held while a window fills, beyond the round trips that this takes.
	fillPatience = 500 * time.Millisecond
	retryResize  = 250 * time.Millisecond
	// idleAfter is how long a queue must have been silent for a delivery in transit to be unlikely.
	idleAfter = time.Second
)

type tuning struct {
	sample    prefetch.Sample
	sampled   time.Time
	nextTimed time.Time
	nextTry   time.Time
}

// qos sets the window of consumers yet to be started, and times the request.
func (f *Feed) qos(window int) error {
	began := time.Now()
	if err := f.ch.Qos(window, 0, false); err != nil {
		return err
	}
	took := time.Since(began)
	f.tuning.sample.RoundTrip = took
	f.tuning.nextTimed = began.Add(min(max(timeEvery, tripsBetweenTimings*took), 10*timeEvery))
	return nil
}

// tune tells the controller what has happened and applies its window. It reports whether a shrink is still due, which
// must not wait for the next message: that may be the first of a burst.
func (f *Feed) tune(ctx context.Context) (pending bool, err error) {
	t, have := &f.tuning, f.consumer.window
	if t.sample.Finished > 0 {
		if time.Now().After(t.nextTimed) {
			if err := f.qos(have); err != nil {
				return false, err
			}
		}
		now := time.Now()
		t.sample.Elapsed, t.sample.Busy = now.Sub(t.sampled), time.Duration(f.busy.Swap(0))
		f.spec.Controller.Update(t.sample)
		t.sample, t.sampled = prefetch.Sample{}, now
	}
	want := f.spec.Controller.Window()
	if want != have && time.Now().After(t.nextTry) && f.worthResizing(want) {
		err = f.resize(ctx, want)
	}
	return want < f.consumer.window, err
}

// worthResizing is false for a window that is wrong but harmless: one that neither holds deliveries back nor hoards
// them. An idle one is shrunk, ahead of the next burst.
func (f *Feed) worthResizing(want int) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	c := f.consumer
	if want > c.window {
		return c.peak > c.window/2
	}
	return c.unsettled > want || time.Since(f.lastArrival) > idleAfter
}

// resize replaces the consumer, since basic.qos does not change a running one. Cancelling makes a quorum queue
// redeliver whatever is in transit, so acks are held until the old window is full and nothing can be.
func (f *Feed) resize(ctx context.Context, want int) error {
	if err := f.qos(want); err != nil {
		return err
	}
	old := f.consumer
	still, err := f.awaitStillness(ctx, want < old.window)
	if err != nil || !still {
		f.mu.Lock()
		old.peak = 0
		f.mu.Unlock()
		f.tuning.nextTry = time.Now().Add(retryResize)
		return err
	}
	// In this order, so that an auto-delete queue is never without a consumer.
	if err := f.consume(want); err != nil {
		return err
	}
	return f.ch.Cancel(old.tag, false)
}

// awaitStillness reports whether the window has filled. If it must shrink, it is also enough that the queue is empty
// and nothing has come for a few round trips; then only a message published at that very moment can be in transit.
func (f *Feed) awaitStillness(ctx context.Context, shrinking bool) (bool, error) {
	trip := f.tuning.sample.RoundTrip
	deadline := time.Now().Add(fillPatience + 4*trip)
	silent, seen := 0, -1
	for time.Now().Before(deadline) {
		if f.held() >= f.consumer.window {
			return true, nil
		}
		// A round trip is the natural wait, and tells whether more is to come.
		queue, err := f.ch.QueueDeclarePassive(f.spec.Name, false, false, false, false, nil)
		if err != nil {
			return false, err
		}
		held := f.held()
		if held >= f.consumer.window {
			return true, nil
		}
		if queue.Messages > 0 || held != seen {
			silent = 0
		}
		if queue.Messages == 0 && !shrinking {
			return false, nil
		}
		if seen, silent = held, silent+1; silent > 3 {
			return true, nil
		}
		if !retry.Sleep(ctx, ackPause) {
			break
		}
	}
	return false, nil
}

func (f *Feed) held() int {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.consumer.unsettled
}
