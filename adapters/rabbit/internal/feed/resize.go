package feed

import (
	"context"
	"time"

	"github.com/evenkeel/evenkeel/core/prefetch"
)

const (
	// The queue is probed soon after subscribing, and then ever less often. Acks wait meanwhile, so probes are also
	// tripsPerProbe round trips apart.
	firstProbe, lastProbe, tripsPerProbe = 50 * time.Millisecond, time.Second, 10
	// maxRefill bounds what the queue may add to a round trip. A broker that cannot keep up makes round trips grow with
	// the window, which would otherwise grow with them.
	maxRefill = 250 * time.Millisecond

	// fillPatience bounds how long acks are held while a window fills, beyond the round trips that this takes.
	fillPatience = 500 * time.Millisecond
	retryResize  = 250 * time.Millisecond
	// silentProbes is how often in a row the queue must be found empty, with nothing arriving, to count as still.
	silentProbes = 4
	// idleAfter is how long a queue must have been silent for a delivery in transit to be unlikely.
	idleAfter = time.Second
)

type tuning struct {
	sample  prefetch.Sample
	sampled time.Time

	trip      time.Duration // of the last request
	backlog   bool          // at the last probe
	interval  time.Duration
	nextProbe time.Time

	nextTry time.Time
}

func (t *tuning) begin(trip time.Duration) {
	now := time.Now()
	*t = tuning{sample: prefetch.Sample{RoundTrip: trip}, sampled: now, trip: trip, interval: firstProbe, nextProbe: now.Add(firstProbe)}
}

func (f *Feed) qos(window int) error {
	f.prefetch = window
	return f.ch.Qos(window, 0, false)
}

// waiting times a request, which asks how many messages the queue has ready if that is allowed.
func (f *Feed) waiting() (int, error) {
	defer func(began time.Time) { f.tuning.trip = time.Since(began) }(time.Now())
	if f.blind {
		return 0, f.qos(f.prefetch)
	}
	queue, err := f.ch.QueueDeclarePassive(f.spec.Name, false, false, false, false, nil)
	return queue.Messages, err
}

// probe adds a round trip to the sample. The timing of acks counts only if the queue had a backlog throughout; without
// one it shows how seldom messages are published.
func (f *Feed) probe() error {
	waiting, err := f.waiting()
	f.mu.Lock()
	refill := f.consumer.takeRefill()
	f.mu.Unlock()
	t, now := &f.tuning, time.Now()
	t.sample.RoundTrip = t.trip
	if t.backlog && waiting > 0 && refill > 0 {
		t.sample.RoundTrip = min(refill, t.trip+maxRefill)
	}
	t.backlog, t.interval = waiting > 0, min(2*t.interval, lastProbe)
	t.nextProbe = now.Add(max(t.interval, tripsPerProbe*min(t.trip, lastProbe)))
	return err
}

// tune tells the controller what has happened and applies its window. It reports whether a change is still due that
// must not wait for the next ack: a shrink has to come before the next burst, and a full window may hold only retries.
func (f *Feed) tune(ctx context.Context) (pending bool, err error) {
	t, have := &f.tuning, f.consumer.window
	if t.sample.Finished > 0 {
		if time.Now().After(t.nextProbe) {
			if err := f.probe(); err != nil {
				return false, err
			}
		}
		now := time.Now()
		t.sample.Elapsed, t.sample.Busy = now.Sub(t.sampled), time.Duration(f.busy.Swap(0))
		f.spec.Controller.Update(t.sample)
		t.sample, t.sampled = prefetch.Sample{}, now
	}
	f.mu.Lock()
	f.spec.Controller.SetRetrying(f.ledger.failing)
	f.mu.Unlock()
	want := f.spec.Controller.Window()
	if want != have && time.Now().After(t.nextTry) && f.worthResizing(want) {
		err = f.resize(ctx, want)
	}
	have = f.consumer.window
	return want < have || want > have && f.held() == have, err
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
	return c.unsettled() > want || time.Since(f.lastArrival) > idleAfter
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
	deadline := time.Now().Add(fillPatience + 4*silentProbes*f.tuning.trip)
	silent, seen := 0, -1
	for !f.fills(ctx, max(f.tuning.trip, gatherFor)) {
		if ctx.Err() != nil || time.Now().After(deadline) {
			return false, nil
		}
		waiting, err := f.waiting()
		if err != nil {
			return false, err
		}
		held := f.held()
		if waiting > 0 || held != seen {
			silent = 0
		}
		if seen, silent = held, silent+1; silent >= silentProbes {
			return shrinking, nil
		}
	}
	return true, nil
}

func (f *Feed) fills(ctx context.Context, within time.Duration) bool {
	ctx, cancel := context.WithTimeout(ctx, within)
	defer cancel()
	for f.held() < f.consumer.window {
		select {
		case <-f.filled:
		case <-ctx.Done():
			return false
		}
	}
	return true
}

func (f *Feed) held() int {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.consumer.unsettled()
}
