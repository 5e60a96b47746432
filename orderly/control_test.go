package orderly_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/time/rate"

	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

func queue(id int) orderly.Queue { return orderly.Queue{Topic: "t", ID: id} }

func TestQueueThatFailingKeysHoldUpIsLogged(t *testing.T) {
	for name, c := range map[string]struct {
		cfg     orderly.ConsumerConfig
		tune    func(*driver.Lease)
		stalled bool
	}{
		"full buffer":    {orderly.ConsumerConfig{Buffer: 4, Workers: 2}, nil, true},
		"at MaxAhead":    {orderly.ConsumerConfig{MaxAhead: 10}, nil, true},
		"full window":    {orderly.ConsumerConfig{}, func(l *driver.Lease) { l.Window = fakeWindow{size: 20} }, true},
		"room in window": {orderly.ConsumerConfig{}, func(l *driver.Lease) { l.Window = fakeWindow{size: 21} }, false},
		"room in buffer": {orderly.ConsumerConfig{}, nil, false},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				source := newFakeSource(1)
				source.tune = c.tune
				source.put(0, slices.Repeat([]string{"stuck"}, 20)...)
				var log logBook
				c.cfg.Logger = log.logger()
				start(t, source, c.cfg, func(context.Context, orderly.Message) error { return orderly.Permanent(errors.New("bad row")) })
				pass(31 * time.Second)
				equal(t, "the warning", strings.Contains(log.String(), "hold up a whole queue"), c.stalled)
			})
		})
	}
}

func TestOutageDeadLettersNothingAndABadMessageGoesAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		src, letters, began := newFakeSource(1), new(trace), time.Now()
		src.put(0, "bad")
		src.put(0, numbered("k", 500)...)
		start(t, src, orderly.ConsumerConfig{DeadLetter: deadLetters(letters)}, func(_ context.Context, m orderly.Message) error {
			switch {
			case string(m.Key) == "bad":
				return fmt.Errorf("decoding: %w", orderly.Permanent(errBoom))
			case time.Since(began) < time.Minute:
				return errBoom
			}
			return nil
		})
		equal(t, "letters at once", letters.String(), "dead:0")
		pass(2 * time.Minute)
		equal(t, "letters in the end", letters.String(), "dead:0")
		equal(t, "saved", src.progress(0).Next, 501)
	})
}

func TestPermanentWithNoDeadLetterWaitsForASkip(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		src, calls, log := newFakeSource(1), new(trace), new(logBook)
		src.put(0, "a", "a")
		cfg := orderly.ConsumerConfig{Logger: log.logger(), Control: new(orderly.Control), Monitor: new(orderly.Monitor)}
		start(t, src, cfg, func(_ context.Context, m orderly.Message) error {
			if calls.note(m); m.Origin.Offset == 0 {
				return orderly.Permanent(errBoom)
			}
			return nil
		})
		pass(time.Hour)
		equal(t, "calls", calls.String(), "a0")
		contains(t, log.String(), "level=ERROR", "no DeadLetter", "boom")
		contains(t, fmt.Sprint(cfg.Control.Skip(queue(0), 1)), "has not failed")
		contains(t, fmt.Sprint(cfg.Control.Skip(queue(0), 9)), "offset 9 of t/0")
		contains(t, fmt.Sprint(cfg.Control.Skip(queue(1), 0)), "does not own")
		equal(t, "skip", cfg.Control.Skip(queue(0), 0), nil)
		pass(0)
		equal(t, "calls after the skip", calls.String(), "a0 a1")
		equal(t, "saved", src.progress(0).Next, 2)
		contains(t, log.String(), "skipped by an operator")
		equal(t, "totals", cfg.Monitor.Totals(), orderly.Totals{Failures: 1, Skipped: 1, Assigned: 1})
	})
}

func TestRetryAfterUsesNoAttemptAndCanBeSkipped(t *testing.T) {
	for name, takes := range map[string]time.Duration{"while it waits": 0, "while it runs": 4 * time.Second} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				src, calls, began := newFakeSource(1), new(trace), time.Now()
				src.put(0, "a")
				cfg := orderly.ConsumerConfig{MaxAttempts: 1, DeadLetter: deadLetters(calls), Control: new(orderly.Control), Monitor: new(orderly.Monitor)}
				start(t, src, cfg, func(ctx context.Context, _ orderly.Message) error {
					calls.add(fmt.Sprint("#", orderly.Attempt(ctx), "@", time.Since(began)))
					time.Sleep(takes)
					return orderly.RetryAfter(errBoom, 5*time.Second-takes)
				})
				pass(11 * time.Second)
				equal(t, "its error", errors.Is(cfg.Monitor.Snapshot()[0].Failing[0].Err, errBoom), true)
				equal(t, "skip", cfg.Control.Skip(queue(0), 0), nil)
				pass(time.Minute)
				equal(t, "calls", calls.String(), "#1@0s #1@5s #1@10s dead:0")
			})
		})
	}
}

func TestMarkingNoErrorGivesNone(t *testing.T) {
	equal(t, "Permanent", orderly.Permanent(nil), nil)
	equal(t, "RetryAfter", orderly.RetryAfter(nil, time.Second), nil)
}

func TestPause(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		src, handled, control := newFakeSource(2), new(trace), new(orderly.Control)
		round := func(want string) {
			t.Helper()
			src.put(0, "a")
			src.put(1, "b")
			pass(time.Hour)
			equal(t, "handled", handled.sorted(), want)
		}
		control.Pause()
		stop := start(t, src, orderly.ConsumerConfig{Control: control}, failing(handled))
		round("")
		src.revoke()
		pass(0)
		src.locked(func() { equal(t, "leases, with no time for the handover", src.leases, 2) })
		control.Resume(queue(1))
		round("b0 b1")
		control.Resume()
		round("a0 a1 a2 b0 b1 b2")
		control.Pause(queue(1))
		round("a0 a1 a2 a3 b0 b1 b2")
		equal(t, "stop", stop(), nil)
		equal(t, "saved", src.progress(1).Next, 3)
	})
}

func TestLimiter(t *testing.T) {
	for name, c := range map[string]struct{ perSecond, burst, batch int }{
		"slow": {10, 1, 0}, "fast with no burst": {10_000, 1, 0}, "batches": {1000, 100, 500},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				src := newFakeSource(1)
				src.keepsDone = true
				src.put(0, numbered("k", 4*c.perSecond)...)
				limiter := rate.NewLimiter(rate.Limit(c.perSecond), c.burst)
				cfg := orderly.ConsumerConfig{Limiter: limiter, HandlerTimeout: time.Millisecond, BatchSize: max(c.batch, 1)}
				var handled, calls atomic.Int64
				stop := startBatches(t, src, cfg, func(ctx context.Context, batch []orderly.Message) error {
					calls.Add(1)
					handled.Add(int64(len(batch)))
					return ctx.Err()
				})
				expect := func(seconds int) {
					t.Helper()
					if got, want := int(handled.Load()), seconds*c.perSecond; got < want-c.burst || got > want+c.burst+c.perSecond/100 {
						t.Errorf("handled %d, want about %d", got, want)
					}
				}
				pass(time.Second)
				expect(1)
				limiter.SetLimit(0)
				pass(time.Minute)
				expect(1)
				limiter.SetLimit(rate.Limit(2 * c.perSecond))
				pass(time.Second + 100*time.Millisecond/2)
				if got := int(handled.Load()); got < 28*c.perSecond/10 || got > 33*c.perSecond/10 {
					t.Errorf("handled %d after the rate was doubled", got)
				}
				if c.batch > 0 && handled.Load() < 50*calls.Load() {
					t.Errorf("%d messages took %d calls", handled.Load(), calls.Load())
				}
				began := time.Now()
				equal(t, "stop", stop(), nil)
				equal(t, "time to drain", time.Since(began), 0)
			})
		})
	}
}

func TestMessagesWithNoKey(t *testing.T) {
	hidden := func(l *driver.Lease) { l.HiddenKeys = true }
	for name, c := range map[string]struct {
		unordered bool
		tune      func(*driver.Lease)
		want      string
	}{
		"keep their own order":           {false, nil, "1@0s 2@1s a0@0s a3@1s b4@0s"},
		"or need none":                   {true, nil, "1@0s 2@0s a0@0s a3@1s b4@0s"},
		"may hide any key":               {false, hidden, "1@1s 2@2s a0@0s a3@3s b4@3s"},
		"unless the user says otherwise": {true, hidden, "1@0s 2@0s a0@0s a3@1s b4@0s"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				src, calls := newFakeSource(1), new(trace)
				src.tune = c.tune
				src.putTogether("a--ab")
				start(t, src, orderly.ConsumerConfig{KeylessUnordered: c.unordered}, timed(calls, time.Second))
				pass(time.Minute)
				equal(t, "calls", calls.sorted(), c.want)
			})
		})
	}
}

func TestLagAndFailingKeys(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		errLetter := errors.New("no such topic")
		src := newFakeSource(1)
		src.keepsDone = true
		src.put(0, "stuck1", "stuck2", "stuck3")
		src.put(0, numbered("k", 5000)...)
		cfg := orderly.ConsumerConfig{Monitor: new(orderly.Monitor), DeadLetter: func(context.Context, orderly.Message, error) error { return errLetter }}
		start(t, src, cfg, func(_ context.Context, m orderly.Message) error {
			if string(m.Key) == "stuck3" {
				return orderly.Permanent(errBoom)
			} else if strings.HasPrefix(string(m.Key), "stuck") {
				return errBoom
			}
			return nil
		})
		for range 2 {
			pass(time.Minute)
			state := cfg.Monitor.Snapshot()[0]
			equal(t, "lag", state.Lag, 3)
			var failing trace
			for _, f := range state.Failing {
				failing.add(fmt.Sprint(string(f.Key), ":", errors.Is(f.Err, errBoom), errors.Is(f.Err, errLetter)))
			}
			equal(t, "failing", failing.String(), "stuck1:true false stuck2:true false stuck3:true true")
			src.revoke()
		}
		src.put(0, numbered("stuck-", 300)...)
		pass(time.Second)
		equal(t, "failing keys that are listed", len(cfg.Monitor.Snapshot()[0].Failing), 100)
	})
}

// healthSource reports what it is told.
type healthSource chan error

func (s healthSource) Run(ctx context.Context, host driver.Host) error {
	for {
		select {
		case cause := <-s:
			host.Health(cause)
		case <-ctx.Done():
			return nil
		}
	}
}

func TestHealth(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		src, monitor := make(healthSource), new(orderly.Monitor)
		contains(t, fmt.Sprint(monitor.Health()), "no consumer")
		stop := start(t, src, orderly.ConsumerConfig{Monitor: monitor}, sleeper(0))
		contains(t, fmt.Sprint(monitor.Health()), "not joined")
		for _, cause := range []error{nil, errBoom, nil} {
			src <- cause
			synctest.Wait()
			equal(t, fmt.Sprint("health after ", cause), errors.Is(monitor.Health(), cause), true)
		}
		equal(t, "stop", stop(), nil)
		contains(t, fmt.Sprint(monitor.Health()), "no consumer")
	})
}

func TestLargestSettingsMeanNoLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const long, many = time.Duration(math.MaxInt64), math.MaxInt
		src, calls := newFakeSource(2), new(trace)
		src.put(0, "a", "stuck", "later")
		stop := startBatches(t, src, orderly.ConsumerConfig{
			Workers: many, BatchSize: many, Buffer: many, BufferBytes: many, MaxAhead: many, MaxAttempts: many,
			RetryMin: long, RetryMax: long, HandlerTimeout: long, DrainTimeout: long, DeadLetter: deadLetters(calls),
		}, func(ctx context.Context, batch []orderly.Message) error {
			switch calls.add(values(batch)); string(batch[len(batch)-1].Key) {
			case "a":
				time.Sleep(2 * time.Minute)
				return ctx.Err()
			case "later":
				if len(batch) == 1 {
					return orderly.RetryAfter(errBoom, long)
				}
			}
			return errBoom
		})
		pass(time.Minute)
		equal(t, "stop", stop(), nil)
		equal(t, "calls", calls.sorted(), "0 01 012 1 2")
		equal(t, "saved", src.progress(0).Next, 1)
	})
}

func TestDrainingIsClosedAtAStopWhileTheContextLives(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		src := newFakeSource(1)
		src.put(0, "a")
		stop := start(t, src, orderly.ConsumerConfig{}, func(ctx context.Context, _ orderly.Message) error {
			<-orderly.Draining(ctx)
			return ctx.Err()
		})
		pass(time.Second)
		equal(t, "saved before the stop", src.progress(0).Next, 0)
		equal(t, "stop", stop(), nil)
		equal(t, "saved", src.progress(0).Next, 1)
		equal(t, "outside a handler", orderly.Draining(t.Context()) == nil && orderly.Attempt(t.Context()) == 0, true)
	})
}

func TestDeadLetterTopicThatIsDownStopsNothingElse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		src, handled := newFakeSource(1), new(trace)
		src.put(0, numbered("bad", 20)...)
		cfg := orderly.ConsumerConfig{Workers: 4, DeadLetter: func(context.Context, orderly.Message, error) error {
			time.Sleep(time.Hour)
			return nil
		}}
		start(t, src, cfg, func(_ context.Context, m orderly.Message) error {
			if m.Key[0] == 'b' {
				return orderly.Permanent(errBoom)
			}
			handled.note(m)
			return nil
		})
		src.put(0, numbered("k", 100)...)
		pass(time.Second)
		equal(t, "handled", len(handled.all()), 100)
		pass(10 * time.Hour)
		equal(t, "saved", src.progress(0).Next, 120)
	})
}

func TestDrainLeavesNoDebtToTheLimiter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		src, calls, revoked := newFakeSource(2), new(trace), make(chan struct{})
		src.tune = func(l *driver.Lease) {
			if l.Queue.ID == 0 {
				l.Revoked = revoked
			}
		}
		src.putTogether("aaaaaaaab")
		start(t, src, orderly.ConsumerConfig{Limiter: rate.NewLimiter(0.1, 3)}, timed(calls, time.Second))
		close(revoked)
		pass(9 * time.Second)
		equal(t, "saved by the drain", src.progress(0).Next, 9)
		src.put(1, "c")
		pass(0)
		contains(t, calls.String(), "c0@9s")
	})
}
