package orderly_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// values joins a batch's values, which are its offsets.
func values(batch []orderly.Message) string {
	var text strings.Builder
	for _, m := range batch {
		text.Write(m.Value)
	}
	return text.String()
}

func TestFailedBatch(t *testing.T) {
	// whole fails each batch that has offset 5, and located says where it is.
	whole := func(err error) func([]orderly.Message) error {
		return func([]orderly.Message) error { return err }
	}
	located := func(err error) func([]orderly.Message) error {
		return func(batch []orderly.Message) error {
			return &orderly.BatchError{Index: strings.Index(values(batch), "5"), Err: err}
		}
	}
	for name, c := range map[string]struct {
		keys string
		fail func([]orderly.Message) error
		want string
	}{
		"is halved until the culprit is alone": {"abcdefgh", whole(errBoom), "01234567 0123 4567 45 67 4 5 5#2 dead:5"},
		"also within one key":                  {"aaaaaaaa", whole(errBoom), "01234567 0123 4567 45 4 5 5#2 dead:5 67"},
		"also after a panic":                   {"abcdefgh", func([]orderly.Message) error { panic("boom") }, "01234567 0123 4567 45 67 4 5 5#2 dead:5"},
		"dead-letters only the culprit":        {"abcdefgh", whole(orderly.Permanent(errBoom)), "01234567 0123 4567 45 67 4 5 dead:5"},
		"settles what is before the index":     {"abcdefgh", located(errBoom), "01234567 67 5#2 dead:5"},
		"keeps the culprit's key behind it":    {"abcdeffg", located(orderly.Permanent(errBoom)), "01234567 dead:5 67"},
		"with an index outside settles none": {
			"abcdefgh", whole(&orderly.BatchError{Index: 8, Err: errBoom}), "01234567 0123 4567 45 67 4 5 5#2 dead:5",
		},
		"with a nil BatchError settles none": {
			"abcdefgh", whole((*orderly.BatchError)(nil)), "01234567 0123 4567 45 67 4 5 5#2 dead:5",
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				src, calls := newFakeSource(1), new(trace)
				src.putTogether(c.keys)
				cfg := orderly.ConsumerConfig{Workers: 1, MaxAttempts: 2, DeadLetter: deadLetters(calls)}
				startBatches(t, src, cfg, func(ctx context.Context, batch []orderly.Message) error {
					call := values(batch)
					if attempt := orderly.Attempt(ctx); attempt > 1 {
						call += fmt.Sprint("#", attempt)
					}
					if calls.add(call); strings.Contains(values(batch), "5") {
						return c.fail(batch)
					}
					return nil
				})
				pass(time.Minute)
				equal(t, "calls", calls.String(), c.want)
				equal(t, "saved", src.progress(0).Next, 8)

				src.putTogether("abc")
				pass(time.Second)
				equal(t, "the next batch", calls.all()[len(calls.all())-1], "8910")
			})
		})
	}
}

func TestRetryAfterRetriesTheBatchWhole(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		src, calls, began := newFakeSource(1), new(trace), time.Now()
		src.putTogether("abacdb")
		cfg := orderly.ConsumerConfig{MaxAttempts: 1, DeadLetter: deadLetters(calls)}
		startBatches(t, src, cfg, func(_ context.Context, batch []orderly.Message) error {
			if calls.add(fmt.Sprint(values(batch), "@", time.Since(began))); time.Since(began) < 4*time.Second {
				return orderly.RetryAfter(errBoom, 2*time.Second)
			}
			return nil
		})
		pass(time.Minute)
		equal(t, "calls", calls.String(), "021534@0s 021534@2s 021534@4s")
	})
}

func TestBatchWaitEndsEarlyWhenNoMoreCanCome(t *testing.T) {
	for name, c := range map[string]struct {
		cfg  orderly.ConsumerConfig
		tune func(*driver.Lease)
		want string
	}{
		"not full":    {orderly.ConsumerConfig{BatchSize: 9}, nil, "0123@5s"},
		"full batch":  {orderly.ConsumerConfig{BatchSize: 3}, nil, "012@1s 3@6s"},
		"full buffer": {orderly.ConsumerConfig{BatchSize: 9, Buffer: 3}, nil, "012@1s 3@6s"},
		"full window": {orderly.ConsumerConfig{BatchSize: 9}, func(l *driver.Lease) { l.Window = fakeWindow{size: 4} }, "0123@1s"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				src, calls, began := newFakeSource(1), new(trace), time.Now()
				src.tune, c.cfg.BatchWait = c.tune, 5*time.Second
				startBatches(t, src, c.cfg, func(_ context.Context, batch []orderly.Message) error {
					calls.add(fmt.Sprint(values(batch), "@", time.Since(began)))
					return nil
				})
				src.putTogether("ab")
				pass(time.Second)
				src.putTogether("cd")
				pass(time.Minute)
				equal(t, "calls", calls.String(), c.want)
			})
		})
	}
}

func TestBatchesAreAsFullAsTheBacklogAllows(t *testing.T) {
	for name, c := range map[string]struct{ queues, keys, hotPercent int }{
		"uniform": {4, 10_000, 0}, "few keys": {4, 50, 0}, "a hot key": {4, 10_000, 10}, "many queues": {500, 10_000, 0},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				src, random := newFakeSource(c.queues), rand.New(rand.NewPCG(1, 2))
				src.perFetch = 5000
				for range 20_000 {
					key := random.IntN(c.keys)
					if random.IntN(100) < c.hotPercent {
						key = 0
					}
					src.put(key%c.queues, strconv.Itoa(key))
				}
				var calls, handled atomic.Int64
				startBatches(t, src, orderly.ConsumerConfig{}, func(_ context.Context, batch []orderly.Message) error {
					calls.Add(1)
					handled.Add(int64(len(batch)))
					time.Sleep(5 * time.Millisecond)
					return nil
				})
				pass(time.Minute)
				equal(t, "handled", handled.Load(), 20_000)
				if calls.Load() > 80 {
					t.Errorf("%d calls, want at most twice the least possible, 40", calls.Load())
				}
			})
		})
	}
}

func TestBatchOfSeveralQueuesEndsWithAnyOfThem(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		src, events, began := newFakeSource(2), new(trace), time.Now()
		revoked := make(chan struct{})
		src.tune = func(l *driver.Lease) {
			if l.Queue.ID == 1 {
				l.Revoked = revoked
			}
		}
		src.put(0, "a")
		src.put(1, "b")
		cfg := orderly.ConsumerConfig{BatchWait: time.Second, MaxAttempts: 1, DeadLetter: deadLetters(events)}
		startBatches(t, src, cfg, func(ctx context.Context, batch []orderly.Message) error {
			if len(batch) == 1 {
				events.add("alone:" + string(batch[0].Key))
				return nil
			}
			<-orderly.Draining(ctx)
			events.add(fmt.Sprint("draining@", time.Since(began)))
			<-ctx.Done()
			events.add(fmt.Sprint("cancelled@", time.Since(began), ":", errors.Is(context.Cause(ctx), orderly.ErrDrainTimeout)))
			return ctx.Err()
		})
		pass(5 * time.Second)
		close(revoked)
		pass(time.Minute)
		equal(t, "events", events.String(), "draining@5s cancelled@25s:true alone:a")
	})
}

func TestBatchHandlerMayKeepAndReorderItsSlice(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		src := newFakeSource(1)
		src.putTogether("abcdef")
		var kept [][]orderly.Message
		stop := startBatches(t, src, orderly.ConsumerConfig{Workers: 1, BatchSize: 3}, func(_ context.Context, batch []orderly.Message) error {
			slices.Reverse(batch)
			kept = append(kept, batch)
			return nil
		})
		equal(t, "stop", stop(), nil)
		equal(t, "kept", values(slices.Concat(kept...)), "210543")
	})
}

func TestBatchesInLatestOnlyMode(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		src, calls := newFakeSource(1), new(trace)
		src.putTogether("ababcc")
		startBatches(t, src, latest(orderly.LatestConfig{}), func(_ context.Context, batch []orderly.Message) error {
			calls.add(values(batch))
			return nil
		})
		equal(t, "calls", calls.String(), "235")
		equal(t, "saved", src.progress(0).Next, 6)
	})
}

func TestRevokeCostsNoAttemptInAnotherQueueOfTheBatch(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		src, letters, revoked := newFakeSource(2), new(trace), make(chan struct{})
		src.tune = func(l *driver.Lease) {
			if l.Queue.ID == 1 {
				l.Revoked = revoked
			}
		}
		cfg := orderly.ConsumerConfig{BatchWait: time.Second, MaxAttempts: 1, DeadLetter: deadLetters(letters)}
		startBatches(t, src, cfg, func(ctx context.Context, batch []orderly.Message) error {
			if len(batch) == 1 {
				return nil
			}
			<-orderly.Draining(ctx)
			return &orderly.BatchError{Index: 0, Err: errBoom}
		})
		src.put(0, "stays")
		pass(0)
		src.put(1, "goes")
		pass(2 * time.Second)
		close(revoked)
		pass(time.Minute)
		equal(t, "dead letters", letters.String(), "")
		equal(t, "saved", src.progress(0).Next, 1)
	})
}
