package orderly_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"runtime"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/time/rate"

	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

var errBoom = errors.New("boom")

func sleeper(d time.Duration) orderly.Handler {
	return func(context.Context, orderly.Message) error {
		time.Sleep(d)
		return nil
	}
}

// failing fails every message of the key "stuck", and records the others.
func failing(handled *trace) orderly.Handler {
	return func(_ context.Context, m orderly.Message) error {
		if string(m.Key) == "stuck" {
			return errBoom
		}
		handled.note(m)
		return nil
	}
}

func TestOrderDecidesWhatRunsAtOnce(t *testing.T) {
	for _, tc := range []struct {
		name    string
		order   orderly.Order
		keys    []string
		seconds int
	}{
		{"by key", orderly.ByKey, []string{"a", "b", "a", "c", "a", "b"}, 3},
		{"no key", orderly.ByKey, []string{"", "", "a", ""}, 3},
		{"by queue", orderly.ByQueue, []string{"a", "b", "c", "d"}, 4},
		{"unordered", orderly.Unordered, []string{"a", "a", "a"}, 1},
	} {
		t.Run(tc.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				src := newFakeSource(2)
				src.put(0, tc.keys...)
				src.put(1, tc.keys...) // a key is scoped to its queue
				start(t, src, orderly.ConsumerConfig{Order: tc.order}, sleeper(time.Second))
				done := func() bool { return src.progress(0).Next+src.progress(1).Next == int64(2*len(tc.keys)) }
				pass(time.Duration(tc.seconds)*time.Second - 1)
				equal(t, "done too soon", done(), false)
				pass(1)
				equal(t, "done", done(), true)
			})
		})
	}
}

func TestOneBusyQueueAmongManyUsesEveryWorker(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		src := newFakeSource(1000)
		src.put(7, numbered("k", 1024)...)
		start(t, src, orderly.ConsumerConfig{Workers: 256}, sleeper(time.Second))
		pass(4*time.Second - 1)
		equal(t, "saved after three rounds", src.progress(7).Next, 768)
		pass(1)
		equal(t, "saved after four", src.progress(7).Next, 1024)
	})
}

func TestBusyKeyDoesNotStarveOthers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		src := newFakeSource(1)
		src.put(0, "a", "a", "b", "a", "a")
		var handled trace
		start(t, src, orderly.ConsumerConfig{Workers: 1}, failing(&handled))
		equal(t, "handled", handled.String(), "a0 a1 b2 a3 a4")
	})
}

func TestEveryKindOfFailureIsRetriedInPlace(t *testing.T) {
	for name, fail := range map[string]func() error{
		"error":             func() error { return errBoom },
		"panic":             func() error { panic("boom") },
		"goexit":            func() error { runtime.Goexit(); return nil },
		"typed nil":         func() error { return (*fs.PathError)(nil) },
		"wrapped typed nil": func() error { return fmt.Errorf("%w", (*fs.PathError)(nil)) },
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				src := newFakeSource(1)
				src.put(0, "a", "a", "b")
				var calls trace
				src.tune = func(l *driver.Lease) {
					l.Window = fakeWindow{failed: func(offset int64) { calls.add(fmt.Sprint("failed:", offset)) }}
				}
				var log logBook
				start(t, src, orderly.ConsumerConfig{Workers: 1, Logger: log.logger()}, func(_ context.Context, m orderly.Message) error {
					calls.add(fmt.Sprintf("%s%s#%d", m.Key, m.Value, m.Attempt))
					if m.Origin.Offset == 0 && m.Attempt < 3 {
						return fail()
					}
					return nil
				})
				pass(time.Second)
				equal(t, "calls", calls.String(), "a0#1 failed:0 b2#1 a0#2 failed:0 a0#3 a1#1")
				contains(t, log.String(), "handler failed", "message.key=a", "message.queue=t/0")
			})
		})
	}
}

func TestBackOffStaysWithinItsDefaults(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		src := newFakeSource(1)
		src.put(0, "a")
		var last time.Time
		var waits []time.Duration
		stop := start(t, src, orderly.ConsumerConfig{}, func(context.Context, orderly.Message) error {
			waits, last = append(waits, time.Since(last)), time.Now()
			return errBoom
		})
		pass(10 * time.Minute)
		equal(t, "stop", stop(), nil)
		waits = waits[1:]
		if lo, hi := slices.Min(waits), slices.Max(waits); lo < 100*time.Millisecond || lo > 121*time.Millisecond || hi != 10*time.Second {
			t.Errorf("waits run from %v to %v", lo, hi)
		}
	})
}

func TestFinishedMessagesFreeTheirSlotUpToMaxAhead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		src := newFakeSource(1)
		src.tune = func(l *driver.Lease) { l.SaveEvery = time.Hour }
		src.put(0, "stuck")
		src.put(0, numbered("k", 2000)...)
		var healed atomic.Bool
		var handled trace
		start(t, src, orderly.ConsumerConfig{Workers: 2, Buffer: 8, MaxAhead: 500}, func(ctx context.Context, m orderly.Message) error {
			if healed.Load() {
				return nil
			}
			return failing(&handled)(ctx, m)
		})
		pass(time.Minute)
		equal(t, "handled past the stuck one", len(handled.all()), 499)
		equal(t, "saved", src.progress(0).Next, 0)
		healed.Store(true)
		pass(time.Minute)
		src.locked(func() { equal(t, "fetched without waiting for SaveEvery", src.fetched, 2001) })
	})
}

func TestStuckKeyLeavesOtherQueuesTheirReserve(t *testing.T) {
	for name, cfg := range map[string]orderly.ConsumerConfig{
		"messages": {Workers: 4, Buffer: 40},
		"bytes":    {Workers: 4, BufferBytes: 40 * 100},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				src := newFakeSource(2)
				stuck := func(n int) {
					for range n {
						src.putMessage(0, orderly.Message{Key: []byte("stuck"), Value: make([]byte, 95)})
					}
				}
				var handled trace
				cfg.Monitor = new(orderly.Monitor)
				start(t, src, cfg, failing(&handled))
				stuck(19)
				src.put(0, numbered("early", 50)...)
				stuck(1000)
				src.put(1, numbered("other", 100)...)
				pass(time.Minute)
				equal(t, "handled", len(handled.all()), 150)
				state := cfg.Monitor.Snapshot()
				if held := state[0].Buffered; held < 30 || held > 31 {
					t.Errorf("the stuck queue holds %d messages, want its reserve of 10 and the pool of 20", held)
				}
				equal(t, "oldest key", string(state[0].Oldest.Key), "stuck")
				equal(t, "its age", state[0].Oldest.Age, time.Minute)
				equal(t, "its error", state[0].Oldest.Err, errBoom)
				equal(t, "the other queue's position", state[1].Saved, 100)
			})
		})
	}
}

func TestDeadLetterIsStoredBeforeTheKeyGoesOn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		src := newFakeSource(1)
		src.put(0, "a", "a")
		var calls trace
		var refusals atomic.Int32
		cfg := orderly.ConsumerConfig{MaxAttempts: 2, DeadLetter: func(_ context.Context, m orderly.Message, cause error) error {
			calls.add(fmt.Sprintf("dead:%s#%d:%v", m.Value, m.Attempt, cause))
			equal(t, "saved before the dead letter", src.progress(0).Next, 0)
			if refusals.Add(1) == 1 {
				return errors.New("down")
			}
			return nil
		}}
		start(t, src, cfg, func(_ context.Context, m orderly.Message) error {
			if calls.note(m); m.Origin.Offset == 0 {
				return errBoom
			}
			return nil
		})
		pass(time.Second)
		equal(t, "calls", calls.String(), "a0 a0 dead:0#2:boom dead:0#2:boom a1")
		equal(t, "saved", src.progress(0).Next, 2)
	})
}

func TestTimedOutHandlerKeepsItsKey(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		src := newFakeSource(1)
		src.put(0, "a")
		var calls trace
		var log logBook
		began := time.Now()
		start(t, src, orderly.ConsumerConfig{HandlerTimeout: time.Second, Logger: log.logger()}, func(ctx context.Context, m orderly.Message) error {
			if m.Attempt == 1 {
				<-ctx.Done()
				calls.add(fmt.Sprint("timeout@", time.Since(began)))
				time.Sleep(2 * time.Minute)
				calls.add("returned")
				return ctx.Err()
			}
			calls.add("again")
			return nil
		})
		pass(time.Hour)
		equal(t, "calls", calls.String(), "timeout@1s returned again")
		contains(t, log.String(), "stuck in a handler")
	})
}

func TestOnlyTheVerySameMessageIsDroppedAsACopy(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		src := newFakeSource(1)
		for _, m := range [][2]string{{"x", "1"}, {"y", "2"}, {"x", "1"}, {"z", "1"}, {"x", "3"}, {"", "4"}, {"", "4"}, {"y", "2"}} {
			src.putMessage(0, orderly.Message{ID: m[0], Key: []byte("a"), Value: []byte(m[1])})
		}
		var handled trace
		start(t, src, orderly.ConsumerConfig{}, failing(&handled))
		equal(t, "handled", handled.String(), "a1 a2 a1 a3 a4 a4")
		equal(t, "saved", src.progress(0).Next, 8)
	})
}

func TestReplayIsNotTakenForACopy(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		src := newFakeSource(1)
		src.putMessage(0, orderly.Message{ID: "x", Key: []byte("a")})
		src.putMessage(0, orderly.Message{ID: "y", Key: []byte("a")})
		var handled trace
		start(t, src, orderly.ConsumerConfig{}, func(_ context.Context, m orderly.Message) error {
			time.Sleep(time.Second)
			handled.note(m)
			return nil
		})
		src.lose()
		pass(time.Minute)
		equal(t, "handled", handled.String(), "a0 a0 a1")
	})
}

func TestBadConsumerConfigNamesTheField(t *testing.T) {
	for field, cfg := range map[string]orderly.ConsumerConfig{
		"Workers": {Workers: -1}, "Buffer": {Buffer: -1}, "BufferBytes": {BufferBytes: -1}, "MaxAhead": {MaxAhead: -1},
		"Order": {Order: 9}, "RetryMin": {RetryMin: 2, RetryMax: 1}, "RetryMax": {RetryMax: -1},
		"MaxAttempts": {MaxAttempts: 1}, "Limiter": {Limiter: rate.NewLimiter(10, 0)}, "BatchSize": {BatchSize: -1}, "BatchWait": {BatchWait: -1},
		"HandlerTimeout": {HandlerTimeout: -1}, "DrainTimeout": {DrainTimeout: -1},
	} {
		contains(t, fmt.Sprint(orderly.Consume(t.Context(), newFakeSource(1), sleeper(0), cfg)), "ConsumerConfig."+field)
	}
	contains(t, fmt.Sprint(orderly.Consume(t.Context(), nil, sleeper(0), orderly.ConsumerConfig{})), "source")
	contains(t, fmt.Sprint(orderly.Consume(t.Context(), newFakeSource(1), nil, orderly.ConsumerConfig{})), "handler")
}

func TestMessagesBelowThePositionOnlyTeachTheCopyFilter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		src := newFakeSource(1)
		for _, id := range []string{"1", "2", "1", "2", "3"} {
			src.putMessage(0, orderly.Message{ID: id, Key: []byte("a"), Value: []byte(id)})
		}
		src.tune = func(l *driver.Lease) { l.Saved.Next = 1 } // Fetch still starts at 0
		var handled trace
		start(t, src, orderly.ConsumerConfig{}, failing(&handled))
		equal(t, "handled", handled.String(), "a2 a3")
	})
}

func TestLoanThatAnotherQueueRepaysIsOffered(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		src := newFakeSource(3)
		var handled trace
		start(t, src, orderly.ConsumerConfig{Workers: 2, Buffer: 6}, func(_ context.Context, m orderly.Message) error {
			if time.Sleep(time.Second); string(m.Key) == "slow" {
				time.Sleep(time.Hour)
			}
			handled.note(m)
			return nil
		})
		src.put(0, "slow", "slow")
		pass(time.Millisecond)
		src.put(1, "a", "b", "c")
		src.put(2, "d", "e", "f")
		pass(2500 * time.Millisecond)
		src.put(0, "late")
		pass(time.Minute)
		contains(t, handled.String(), "late2")
	})
}

// This runs in real time, because only there can handlers be quick enough for workers to stand by.
func TestBlockedCallsAmongQuickOnesHoldNothingUp(t *testing.T) {
	const blockers, between = 5, 10_000
	src := newFakeSource(1)
	for i := range blockers {
		src.put(0, numbered("k", between)...)
		src.put(0, fmt.Sprint("blocker", i))
	}
	ctx, stop := context.WithTimeout(t.Context(), 2*time.Minute)
	defer stop()
	var blocked atomic.Int32
	err := orderly.Consume(ctx, src, func(_ context.Context, m orderly.Message) error {
		if m.Key[0] == 'b' {
			if blocked.Add(1) == blockers {
				stop()
			}
			<-ctx.Done()
		}
		return nil
	}, orderly.ConsumerConfig{})
	equal(t, "result", err, nil)
	equal(t, "calls that blocked at once", blocked.Load(), blockers)
}
