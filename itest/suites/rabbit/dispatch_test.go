//go:build containers

package rabbit_test

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit"
	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/orderly"
)

// gatedWorker finishes nothing until its gate opens.
type gatedWorker struct {
	*consumer
	gate
	handled atomic.Int64
}

func startGated(t *testing.T, q *queue, prefetch rabbit.Prefetch) *gatedWorker {
	w := &gatedWorker{gate: newGate(t)}
	w.consumer = startWork(t, rabbit.WorkQueueConfig{Queue: q.name, Prefetch: prefetch}, orderly.ConsumerConfig{},
		func(context.Context, amqp.Delivery) error {
			w.pass()
			w.handled.Add(1)
			return nil
		})
	w.awaitLog("subscribed", 1)
	return w
}

// The slow worker is as slow as can be: it finishes its first message after the fast one has run out of work.
func TestTenMessagesForASlowAndAFastWorker(t *testing.T) {
	onBothTypes(t, func(t *testing.T, kind rabbit.QueueType) {
		for name, c := range map[string]struct {
			slow, fast           rabbit.Prefetch
			slowHolds, fastHolds int
		}{
			"round robin": {rabbit.RoundRobin, rabbit.RoundRobin, 5, 5},
			"fair":        {rabbit.Fair, rabbit.Fair, 1, 1},
			"2 and 4":     {2, 4, 2, 4},
			"adaptive":    {rabbit.Adaptive, rabbit.Adaptive, 1, 1},
		} {
			t.Run(name, func(t *testing.T) {
				q := newQueue(t, kind, nil)
				slow, fast := startGated(t, q, c.slow), startGated(t, q, c.fast)
				q.fill(10)
				q.awaitReady(10 - c.slowHolds - c.fastHolds)
				eventually(t, "each holds its first messages", func() bool { return slow.holds() == c.slowHolds && fast.holds() == c.fastHolds })
				fast.open()
				eventually(t, "the fast one has done the rest", func() bool { return int(fast.handled.Load()) == 10-c.slowHolds })
				slow.open()
				eventually(t, "the slow one is done", func() bool { return int(slow.handled.Load()) == c.slowHolds })
				check(t, slow.stop())
				check(t, fast.stop())
				if left := q.state().Messages; left != 0 {
					t.Fatalf("%d messages came back", left)
				}
			})
		}
	})
}

func TestAWorkerThatJoinsGetsLongJobsAtOnce(t *testing.T) {
	onBothTypes(t, func(t *testing.T, kind rabbit.QueueType) {
		q := newQueue(t, kind, nil)
		q.fill(5)
		var calls atomic.Int64
		third := newGate(t)
		// What counts as long depends on the round trip, and it takes several of those for the first job to come.
		began := time.Now()
		long := sync.OnceValue(func() time.Duration { return min(max(2*time.Second, 4*time.Since(began)), patience/4) })
		first := startWork(t, rabbit.WorkQueueConfig{Queue: q.name}, orderly.ConsumerConfig{}, func(context.Context, amqp.Delivery) error {
			if calls.Add(1) < 3 {
				time.Sleep(long())
			} else {
				third.pass()
			}
			return nil
		})
		eventually(t, "the third job runs", func() bool { return calls.Load() == 3 })
		joiner := startGated(t, q, rabbit.Adaptive)
		eventually(t, "the joiner has a job while the third still runs", func() bool { return joiner.holds() == 1 })
		if window := first.queueState().Window; window > 2 {
			t.Fatalf("the window for long jobs is %d", window)
		}
	})
}

// pacedWorker takes as long as it is told to, and counts redeliveries.
type pacedWorker struct {
	*consumer
	takes                atomic.Int64 // negative to stand still
	handled, redelivered atomic.Int64
}

func startPaced(t *testing.T, cfg rabbit.WorkQueueConfig, workers int, takes time.Duration) *pacedWorker {
	w := &pacedWorker{}
	w.takes.Store(int64(takes))
	w.consumer = startWork(t, cfg, orderly.ConsumerConfig{Workers: workers}, func(_ context.Context, d amqp.Delivery) error {
		for w.takes.Load() < 0 && retry.Sleep(t.Context(), 5*time.Millisecond) {
		}
		time.Sleep(time.Duration(w.takes.Load()))
		if d.Redelivered {
			w.redelivered.Add(1)
		}
		w.handled.Add(1)
		return nil
	})
	return w
}

// finish expects every message to have been handled once.
func (w *pacedWorker) finish(q *queue) {
	w.t.Helper()
	w.takes.Store(0)
	eventually(w.t, "all are handled", func() bool { return int(w.handled.Load()) >= q.sent })
	check(w.t, w.stop())
	if handled, left := w.handled.Load(), q.state().Messages; int(handled) != q.sent || left > 0 {
		w.t.Fatalf("of %d messages, %d were handled and %d left", q.sent, handled, left)
	}
}

func (w *pacedWorker) expectNoRedelivery() {
	w.t.Helper()
	if n := w.redelivered.Load(); n > 0 {
		w.t.Fatalf("%d messages were redelivered", n)
	}
}

func TestResizeUnderLoad(t *testing.T) {
	onBothTypes(t, func(t *testing.T, kind rabbit.QueueType) {
		q := newQueue(t, kind, nil)
		q.fill(3000)
		w := startPaced(t, rabbit.WorkQueueConfig{Queue: q.name, MaxPrefetch: 20}, 2, -1)
		awaitOutstanding := func(n int) {
			t.Helper()
			eventually(t, "the broker's count of outstanding messages follows", func() bool {
				handled := int(w.handled.Load())
				return w.queueState().Window == n && q.sent-q.state().Messages-handled == n && int(w.handled.Load()) == handled
			})
		}
		awaitOutstanding(2)
		w.takes.Store(0)
		eventually(t, "the window has grown", func() bool {
			if q.state().Messages < 1000 {
				q.fill(1000)
			}
			return w.queueState().Window == 20
		})
		w.takes.Store(-1)
		q.fill(200)
		awaitOutstanding(20)
		// What counts as slow depends on the round trip, which a busy machine makes long.
		began := time.Now()
		eventually(t, "the window has shrunk", func() bool {
			w.takes.Store(int64(max(time.Second, time.Since(began)/8)))
			return w.queueState().Window == 2
		})
		awaitOutstanding(2)
		w.finish(q)
		w.expectNoRedelivery()
	})
}

func TestRampUpRedeliversNothing(t *testing.T) {
	onBothTypes(t, func(t *testing.T, kind rabbit.QueueType) {
		q := newQueue(t, kind, nil)
		q.fill(10_000)
		w := startPaced(t, rabbit.WorkQueueConfig{Queue: q.name}, 1, 0)
		w.awaitLog("subscribed", 1)
		eventually(t, "the window is large", func() bool {
			if q.sent-int(w.handled.Load()) < 1000 {
				q.fill(1000)
			}
			return w.queueState().Window > 100
		})
		w.finish(q)
		w.expectNoRedelivery()
	})
}

func TestAWindowThatNeverFillsStillShrinks(t *testing.T) {
	onBothTypes(t, func(t *testing.T, kind rabbit.QueueType) {
		q := newQueue(t, kind, nil)
		q.fill(500)
		w := startPaced(t, rabbit.WorkQueueConfig{Queue: q.name}, 1, 0)
		eventually(t, "the window is large and the queue empty", func() bool {
			if int(w.handled.Load()) < q.sent {
				return false
			}
			if w.queueState().Window > 50 {
				return true
			}
			q.fill(500)
			return false
		})
		w.takes.Store(int64(time.Second))
		eventually(t, "the window is small", func() bool {
			if q.sent-int(w.handled.Load()) < 2 {
				q.fill(1)
			}
			return w.queueState().Window < 20
		})
		w.finish(q)
		// A quorum queue takes back, unhandled, a message that is published just as a consumer is cancelled.
		if kind == rabbit.Classic {
			w.expectNoRedelivery()
		}
	})
}

func TestFailingMessagesDoNotIdleTheWorker(t *testing.T) {
	onBothTypes(t, func(t *testing.T, kind rabbit.QueueType) {
		q := newQueue(t, kind, nil)
		q.fill(8)
		var handled atomic.Int64
		startWork(t, rabbit.WorkQueueConfig{Queue: q.name}, orderly.ConsumerConfig{}, func(_ context.Context, d amqp.Delivery) error {
			if string(d.Body) <= "3" {
				return errHandler
			}
			handled.Add(1)
			return nil
		})
		eventually(t, "the others are handled", func() bool { return handled.Load() == 5 })
	})
}

func TestAFailingHandlerHoldsNoMoreThanItsWindow(t *testing.T) {
	onBothTypes(t, func(t *testing.T, kind rabbit.QueueType) {
		q := newQueue(t, kind, nil)
		q.fill(300)
		c := startWork(t, rabbit.WorkQueueConfig{Queue: q.name}, defaults, fail)
		eventually(t, "the window is full grown", func() bool { return c.queueState().Window == 65 && c.holds() >= 65 })
		q.awaitReady(300 - 65)
		eventually(t, "the lag is the whole queue", func() bool { return c.queueState().Lag == 300 })
	})
}

// startStuck starts a consumer whose window grows on quick jobs, until one job lasts for as long as the gate is shut.
func startStuck(t *testing.T, q *queue, handled func(amqp.Delivery)) (*consumer, gate) {
	var stick atomic.Bool
	stuck, long := newGate(t), newGate(t)
	c := startWork(t, rabbit.WorkQueueConfig{Queue: q.name, MaxPrefetch: 40}, defaults, func(_ context.Context, d amqp.Delivery) error {
		if handled(d); stick.CompareAndSwap(true, false) {
			stuck.open()
			long.pass()
		}
		return nil
	})
	eventually(t, "the window has grown", func() bool { q.fill(100); return c.queueState().Window >= 20 })
	stick.Store(true)
	q.fill(100)
	stuck.pass()
	return c, long
}

func TestJobsDoNotWaitBehindALongOneWhileAnotherConsumerIsIdle(t *testing.T) {
	onBothTypes(t, func(t *testing.T, kind rabbit.QueueType) {
		q := newQueue(t, kind, nil)
		var seen bodies
		var calls atomic.Int64
		handled := func(d amqp.Delivery) { seen.add(d.Body); calls.Add(1) }
		first, long := startStuck(t, q, handled)
		eventually(t, "jobs wait behind the long one", func() bool { return first.holds() > 5 })
		other := startWork(t, rabbit.WorkQueueConfig{Queue: q.name, Prefetch: 100}, defaults, func(_ context.Context, d amqp.Delivery) error { handled(d); return nil })
		for range 2 {
			eventually(t, "every job has begun", func() bool { return seen.count() == q.sent })
			q.fill(300) // more than the other takes at once
		}
		eventually(t, "every job has begun", func() bool { return seen.count() == q.sent })
		check(t, other.stop())
		long.open()
		q.fill(100)
		eventually(t, "the first consumer works again", func() bool { return seen.count() == q.sent })
		if check(t, first.stop()); int(calls.Load()) != q.sent || q.state().Messages > 0 {
			t.Fatalf("%d calls for %d jobs", calls.Load(), q.sent)
		}
	})
}

func TestPrioritiesCountAgainBehindALongJob(t *testing.T) {
	t.Parallel()
	q := newQueue(t, rabbit.Classic, amqp.Table{"x-max-priority": 5})
	var calls, urgentCall atomic.Int64
	_, long := startStuck(t, q, func(d amqp.Delivery) {
		if call := calls.Add(1); d.Priority > 0 {
			urgentCall.Store(call)
		}
	})
	before := calls.Load()
	check(t, q.ch.Publish("", q.name, false, false, amqp.Publishing{Priority: 5}))
	// The remaining consumer holds one more job, unless the long one came through it.
	eventually(t, "the other jobs are back", func() bool { return q.state().Messages >= q.sent-int(before) })
	long.open()
	eventually(t, "the urgent job is handled", func() bool { return urgentCall.Load() > 0 })
	if place := urgentCall.Load() - before; place > 2 {
		t.Fatalf("it was handled in place %d", place)
	}
}

func TestBatchesOfAWorkQueueFill(t *testing.T) {
	t.Parallel()
	q := newQueue(t, rabbit.Quorum, nil)
	q.fill(3000)
	w, err := rabbit.NewWorkQueue(rabbit.WorkQueueConfig{Brokers: urls(), Client: steady, Queue: q.name})
	check(t, err)
	var handled, full atomic.Int64
	began := time.Now()
	start(t, orderly.ConsumerConfig{Order: orderly.Unordered, Workers: 2, BatchSize: 200}, func(ctx context.Context, cfg orderly.ConsumerConfig) error {
		return orderly.ConsumeBatches(ctx, w, func(_ context.Context, batch []orderly.Message) error {
			if full.Load() == 0 {
				// A batch must outlast the arrival of the next, which a busy machine makes slow.
				time.Sleep(max(100*time.Millisecond, time.Since(began)/8))
			}
			if handled.Add(int64(len(batch))); len(batch) == 200 {
				full.Add(1)
			}
			return nil
		}, cfg)
	})
	eventually(t, "a batch is full", func() bool {
		if q.sent-int(handled.Load()) < 1000 {
			q.fill(1000)
		}
		return full.Load() > 0
	})
	eventually(t, "all are handled", func() bool { return int(handled.Load()) == q.sent })
}
