package orderly_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/evenkeel/evenkeel/core/route"
	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// clusterSink takes a millisecond per write and counts what each queue stores. Its keys are queue numbers.
type clusterSink struct {
	queues atomic.Int64
	stored []atomic.Int64
	// The queues below downBelow refuse connections, or never answer if silent is set.
	downBelow atomic.Int64
	silent    bool
}

func newClusterSink(queues int) *clusterSink {
	s := &clusterSink{stored: make([]atomic.Int64, queues)}
	s.queues.Store(int64(queues))
	return s
}

func (s *clusterSink) Traits() driver.Traits {
	return driver.Traits{Selector: route.Modulo, MessageBytes: 1 << 20, BatchMessages: 8192, BatchBytes: 1 << 20}
}

func (s *clusterSink) Queues(context.Context, string) (int, error) {
	if s.downBelow.Load() >= s.queues.Load() {
		return 0, &driver.SinkError{Err: errBoom, Remedy: driver.Retry}
	}
	return int(s.queues.Load()), nil
}

func (s *clusterSink) Writer(_ string, queue int) driver.Writer {
	return func(ctx context.Context, batch driver.Batch) []driver.SinkError {
		if int64(queue) >= s.downBelow.Load() && int64(queue) < s.queues.Load() {
			time.Sleep(time.Millisecond)
			s.stored[queue].Add(int64(len(batch.Messages)))
			return nil
		}
		if s.silent {
			select {
			case <-time.After(30 * time.Second):
			case <-ctx.Done():
			}
		}
		return []driver.SinkError{{Err: errBoom, Remedy: driver.Retry, MaybeStored: s.silent}}
	}
}

func (s *clusterSink) counts() (counts []int64) {
	for i := range s.stored {
		counts = append(counts, s.stored[i].Load())
	}
	return counts
}

func toQueue(queue int) orderly.Message {
	return orderly.Message{Topic: "t", Key: strconv.AppendInt(nil, int64(queue), 10), Value: make([]byte, 99)}
}

func TestSendsGoOnPastABrokerThatIsDown(t *testing.T) {
	for name, cfg := range map[string]orderly.ProducerConfig{"messages": {Buffer: 1000}, "bytes": {BufferBytes: 100_000}} {
		for _, silent := range []bool{false, true} {
			t.Run(fmt.Sprint(name, silent), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					sink := newClusterSink(6)
					sink.silent = silent
					sink.downBelow.Store(2)
					p := newProducer(t, sink, cfg)
					var accepted atomic.Int64
					var down sync.WaitGroup
					down.Go(func() {
						for i := range 4000 {
							equal(t, "send to a queue that is down", p.SendAsync(t.Context(), toQueue(i%2), nil), nil)
							accepted.Add(1)
						}
					})
					pass(time.Minute)
					// 8,000 messages pass through a reserve of some 200 in 40 round trips.
					began := time.Now()
					for i := range 8000 {
						equal(t, "send to a healthy queue", p.SendAsync(t.Context(), toQueue(2+i%4), nil), nil)
					}
					if took := time.Since(began); took > 150*time.Millisecond {
						t.Errorf("the healthy queues took %v", took)
					}
					if n := accepted.Load(); n < 500 || n > 1000 {
						t.Errorf("%d messages are held for the queues that are down", n)
					}
					sink.downBelow.Store(0)
					down.Wait()
					equal(t, "flush", p.Flush(t.Context()), nil)
					equal(t, "stored", fmt.Sprint(sink.counts()), "[2000 2000 2000 2000 2000 2000]")
				})
			})
		}
	}
}

func TestBlockingSendsToAQueueThatIsDownLeaveRoom(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sink := newClusterSink(3)
		sink.downBelow.Store(1)
		p := newProducer(t, sink, orderly.ProducerConfig{Buffer: 40})
		results := make(chan error)
		for range 100 {
			go func() { results <- p.Send(t.Context(), toQueue(0)) }()
		}
		time.Sleep(time.Minute)
		began := time.Now()
		equal(t, "send", p.Send(t.Context(), toQueue(1)), nil)
		equal(t, "time taken", time.Since(began), time.Millisecond)
		sink.downBelow.Store(0)
		for range 100 {
			equal(t, "late send", <-results, nil)
		}
	})
}

func TestSendAsyncWaitsWhileEverythingIsDown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sink := newClusterSink(6)
		p := newProducer(t, sink, orderly.ProducerConfig{Buffer: 100})
		equal(t, "send", p.Send(t.Context(), toQueue(0)), nil)
		sink.downBelow.Store(6)
		time.AfterFunc(time.Hour, func() { sink.downBelow.Store(0) })
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		var err error
		for i := 0; err == nil; i++ {
			err = p.SendAsync(ctx, toQueue(i%3), nil)
		}
		is(t, err, context.DeadlineExceeded)
		is(t, err, errBoom)
		for i := range 300 {
			equal(t, "send through the outage", p.SendAsync(t.Context(), toQueue(i%3), nil), nil)
		}
	})
}

func TestKeylessUnorderedGoInTurnToQueuesThatAreUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sink := newClusterSink(4)
		p := newProducer(t, sink, orderly.ProducerConfig{KeylessUnordered: true})
		sendAll := func() string {
			for range 120 {
				equal(t, "send", p.Send(t.Context(), orderly.Message{Topic: "t"}), nil)
			}
			return fmt.Sprint(sink.counts())
		}
		equal(t, "all up", sendAll(), "[30 30 30 30]")
		sink.downBelow.Store(1)
		equal(t, "one down", sendAll(), "[30 70 70 70]")
		sink.downBelow.Store(0)
		time.Sleep(time.Minute)
		equal(t, "up again", sendAll(), "[60 100 100 100]")
	})
}

func TestKeylessUnorderedFailAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sink := newFakeSink()
		sink.failWrites(driver.SinkError{Err: errBoom})
		p := newProducer(t, sink, orderly.ProducerConfig{KeylessUnordered: true})
		for _, value := range []string{"1", "2"} {
			equal(t, "accepted", p.SendAsync(t.Context(), orderly.Message{Topic: "t", Value: []byte(value)}, nil), nil)
			synctest.Wait()
		}
		is(t, p.Flush(t.Context()), errBoom)
		err := p.Send(t.Context(), orderly.Message{Topic: "t", Value: make([]byte, 2000)}, orderly.Message{Topic: "t", Value: []byte("3")})
		equal(t, "outcomes", outcomes(err), "not stored, stored")
		equal(t, "second flush", p.Flush(t.Context()), nil)
		equal(t, "stored", sink.stored.String(), "2 3")
	})
}

func TestDoneThatPanicsOrExitsHarmsNothing(t *testing.T) {
	for _, misbehave := range []func(){func() { panic("oops") }, runtime.Goexit} {
		synctest.Test(t, func(t *testing.T) {
			var log logBook
			var called trace
			p := newProducer(t, newFakeSink(), orderly.ProducerConfig{Logger: log.logger()})
			for _, m := range messages("a1", "a2", "a3", "a4") {
				equal(t, "accepted", p.SendAsync(t.Context(), m, func(error) { called.note(m); misbehave() }), nil)
			}
			equal(t, "flush", p.Flush(t.Context()), nil)
			equal(t, "called", called.String(), "a1 a2 a3 a4")
			equal(t, "later send", p.Send(t.Context(), messages("a5")...), nil)
			contains(t, log.String(), "done function", "TestDoneThatPanics")
		})
	}
}

func TestSlowDoneDoesNotHoldUpClose(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newProducer(t, newFakeSink(), orderly.ProducerConfig{})
		release := make(chan struct{})
		defer close(release)
		equal(t, "accepted", p.SendAsync(t.Context(), messages("a1")[0], func(error) { <-release }), nil)
		synctest.Wait()
		var queued error
		equal(t, "accepted", p.SendAsync(t.Context(), messages("a2")[0], func(err error) { queued = err }), nil)
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		began := time.Now()
		is(t, p.Close(ctx), context.DeadlineExceeded)
		equal(t, "time taken", time.Since(began), time.Minute+250*time.Millisecond)
		synctest.Wait()
		is(t, queued, orderly.ErrClosed)
	})
}

func TestTopicThatComesBackSmaller(t *testing.T) {
	for _, pinned := range []map[string]int{nil, {"t": 4}} {
		synctest.Test(t, func(t *testing.T) {
			sink := newClusterSink(4)
			var log logBook
			p := newProducer(t, sink, orderly.ProducerConfig{Queues: pinned, Logger: log.logger()})
			equal(t, "send", p.Send(t.Context(), toQueue(3)), nil)
			sink.queues.Store(2)
			ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
			defer cancel()
			equal(t, "send", p.Send(ctx, toQueue(3), toQueue(2), toQueue(3)), nil)
			equal(t, "stored", fmt.Sprint(sink.counts()), "[1 2 0 1]")
			contains(t, log.String(), "fewer queues", "queues=2 before=4")
		})
	}
}

func TestProducerTakesUntidyAndExtremeSettings(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sink := newClusterSink(4)
		var log logBook
		p := newProducer(t, sink, orderly.ProducerConfig{
			Queues: map[string]int{" t\n": 2, "U": 1}, Buffer: math.MaxInt, BufferBytes: math.MaxInt,
			RetryMin: math.MaxInt64, RetryMax: math.MaxInt64, Logger: log.logger(),
		})
		equal(t, "send", p.Send(t.Context(), toQueue(3), orderly.Message{Topic: "u", Key: []byte("2")}), nil)
		equal(t, "stored", fmt.Sprint(sink.counts()), "[0 1 1 0]")
		contains(t, log.String(), "letter case")

		sink.downBelow.Store(1)
		equal(t, "accepted", p.SendAsync(t.Context(), toQueue(0), nil), nil)
		time.Sleep(time.Hour)
		equal(t, "attempts", strings.Count(log.String(), "write failed"), 1)
	})
	_, err := orderly.NewProducer(newFakeSink(), orderly.ProducerConfig{Queues: map[string]int{"t": 2, "t ": 3}})
	contains(t, fmt.Sprint(err), `topic "t" both 2 and 3`)
	_, err = orderly.NewProducer((*fakeSink)(nil), orderly.ProducerConfig{})
	contains(t, fmt.Sprint(err), "needs a sink")
}

func TestSelectorThatPanicsFailsItsMessage(t *testing.T) {
	p := newProducer(t, newClusterSink(1), orderly.ProducerConfig{Selector: func([]byte, int) (int, error) { panic("oops") }})
	contains(t, fmt.Sprint(p.Send(t.Context(), toQueue(0))), "selector panicked: oops")
}

func TestIdleProducerKeepsLittle(t *testing.T) {
	const queues = 2000
	live := func() int64 {
		runtime.GC()
		runtime.GC() // a pool is emptied by the second
		var stats runtime.MemStats
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc)
	}
	p := newProducer(t, newClusterSink(queues), orderly.ProducerConfig{})
	before := live()
	var err error
	for i := range 10 * queues {
		err = errors.Join(err, p.SendAsync(t.Context(), toQueue(i), func(error) {}))
	}
	equal(t, "sends", errors.Join(err, p.Flush(t.Context())), nil)
	if each := (live() - before) / queues; each > 2<<10 {
		t.Errorf("%d bytes are kept for each queue", each)
	}
}
