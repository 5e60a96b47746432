package dedup_test

import (
	"context"
	"errors"
	"log/slog"
	"math"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/evenkeel/evenkeel/core/dedup"
)

var errDown = errors.New("the router is down")

func TestARepeatKeepsItsPlace(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q, got := newQueue[string, int](t, dedup.Config{}), newTimeline()
		for i, key := range []string{"b", "a", "b", "c", "a"} {
			add(t, q, key, i)
		}
		equal(t, "stats", q.Stats(), dedup.Stats{Added: 5, Merged: 2, Pending: 3})
		q.Close()
		q.Close()
		equal(t, "Add after Close", q.Add(t.Context(), "a", 9), dedup.ErrClosed)
		equal(t, "Run", q.Run(t.Context(), got.handle), nil)
		equal(t, "calls", got.String(), "b=2@0s a=4@0s c=3@0s")
	})
}

func TestCloseEndsEveryWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := newQueue[string, int](t, dedup.Config{Pace: time.Hour, Quiet: math.MaxInt64, Damping: &dedup.Damping{}})
		got := newTimeline()
		wait := run(t, q, got.handle)
		for i, key := range []string{"a", "b", "a", "a", "a"} {
			add(t, q, key, i)
		}
		pass(sec)
		q.Close()
		equal(t, "Run", wait(), nil)
		equal(t, "calls", got.String(), "a=4@1s b=1@1s")
	})
}

func TestACalmKeyPassesAFlappingOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := newQueue[string, int](t, dedup.Config{Damping: &dedup.Damping{MaxHold: 10 * sec}})
		got := newTimeline()
		run(t, q, got.handle)
		for i := range 120 {
			add(t, q, "flap", i)
			if i == 50 {
				add(t, q, "calm", i)
			}
			pass(101 * ms)
		}
		pass(time.Minute)
		equal(t, "calls", got.String(), "flap=0@0s flap=1@101ms flap=2@202ms calm=50@5.05s flap=102@10.303s flap=119@20.403s")
		equal(t, "suppressed", q.Stats().Suppressed, 117)
	})
}

func TestFailuresBackOffAndAreLogged(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log strings.Builder
		q := newQueue[string, int](t, dedup.Config{Logger: slog.New(slog.NewTextHandler(&log, nil))})
		add(t, q, "größe", 1)
		q.Close()
		var pauses []time.Duration
		last := time.Now()
		equal(t, "Run", q.Run(t.Context(), func(context.Context, string, int) error {
			pauses, last = append(pauses, time.Since(last)), time.Now()
			if len(pauses) == 1 {
				panic("boom")
			}
			if len(pauses) == 3 {
				runtime.Goexit()
			}
			if len(pauses) < 12 {
				return errDown
			}
			return nil
		}), nil)
		for i, pause := range pauses[1:] {
			if want := min(100*ms<<i, 10*sec); pause < max(want*3/4, 100*ms) || pause > min(want*5/4, 10*sec) {
				t.Errorf("pause %d is %v, want about %v", i, pause, want)
			}
		}
		equal(t, "log lines for 11 failures", strings.Count(log.String(), "key=größe"), 4)
		mentions(t, errors.New(log.String()), "boom")
		mentions(t, errors.New(log.String()), errDown.Error())
	})
}

func TestAStoppedRunLosesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q, got := newQueue[string, int](t, dedup.Config{}), newTimeline()
		add(t, q, "a", 1)
		add(t, q, "b", 2)
		ctx, cancel := context.WithTimeout(t.Context(), sec)
		defer cancel()
		equal(t, "first Run", q.Run(ctx, func(ctx context.Context, _ string, _ int) error {
			mentions(t, q.Run(ctx, got.handle), "already")
			<-ctx.Done()
			return ctx.Err()
		}), context.DeadlineExceeded)
		equal(t, "stats", q.Stats(), dedup.Stats{Added: 2, Pending: 2})
		run(t, q, got.handle)
		pass(0)
		equal(t, "calls", got.String(), "a=1@1s b=2@1s")
	})
}

func TestCapacityPushesBackOnNewKeysOnly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q, got := newQueue[string, int](t, dedup.Config{Capacity: 1, Quiet: sec}), newTimeline()
		add(t, q, "a", 1)
		block := func(ctx context.Context, key string, value int) func() error {
			defer synctest.Wait()
			return background(t, func() error { return q.Add(ctx, key, value) })
		}
		soon, cancel := context.WithTimeout(t.Context(), ms)
		defer cancel()
		b1, gone, c := block(t.Context(), "b", 1), block(soon, "x", 1), block(t.Context(), "c", 1)
		b2, goneToo, d := block(t.Context(), "b", 2), block(soon, "b", 3), block(t.Context(), "d", 1)
		add(t, q, "a", 2)
		equal(t, "stats", q.Stats(), dedup.Stats{Added: 2, Merged: 1, Pending: 1})
		wait := run(t, q, got.handle)
		pass(2500 * ms)
		q.Close()
		equal(t, "admitted", errors.Join(b1(), b2(), c(), wait()), nil)
		equal(t, "timed out", errors.Is(gone(), context.DeadlineExceeded) && errors.Is(goneToo(), context.DeadlineExceeded), true)
		equal(t, "waiting at Close", d(), dedup.ErrClosed)
		equal(t, "calls", got.String(), "a=2@1s b=2@2s c=1@2.5s")
	})
}

func TestAHandlerMayAddItsOwnKeyToAFullQueue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q, got := newQueue[string, int](t, dedup.Config{Capacity: 1, Workers: 4}), newTimeline()
		add(t, q, "a", 1)
		run(t, q, func(ctx context.Context, key string, value int) error {
			if value < 3 {
				add(t, q, key, value+1)
			}
			time.Sleep(sec)
			return got.handle(ctx, key, value)
		})
		pass(time.Minute)
		equal(t, "calls", got.String(), "a=1@1s a=2@2s a=3@3s")
	})
}

// This one runs in real time, so that goroutines really contend.
func TestMergedValuesArriveExactlyOnce(t *testing.T) {
	const producers, each, keys = 4, 5000, 16
	cfg := dedup.Config{Workers: 3, Capacity: keys / 2, RetryMax: time.Microsecond, Logger: silent}
	q, err := dedup.NewMerging[int](cfg, func(older, newer []int) []int { return append(older, newer...) })
	equal(t, "NewMerging", err, nil)
	var calls atomic.Int64
	var last [keys][producers]int // unguarded: the race detector sees a key that is with two workers
	wait := run(t, q, func(_ context.Context, key int, values []int) error {
		if calls.Add(1)%50 == 0 {
			return errDown
		}
		for _, v := range values {
			last[key][v%producers]++
			equal(t, "next value", v/producers, last[key][v%producers])
		}
		return nil
	})
	var wg sync.WaitGroup
	for p := range producers {
		wg.Go(func() {
			for i := range each / keys * keys {
				add(t, q, (i+p)%keys, []int{(i/keys+1)*producers + p})
			}
		})
	}
	wg.Wait()
	q.Close()
	equal(t, "Run", wait(), nil)
	for key := range last {
		equal(t, "values", last[key], [producers]int{each / keys, each / keys, each / keys, each / keys})
	}
	s := q.Stats()
	equal(t, "added", s.Added, s.Merged+s.Delivered)
}

func TestBadInputIsNamed(t *testing.T) {
	for field, cfg := range map[string]dedup.Config{
		"Pace": {Pace: -1}, "Quiet": {Quiet: -1}, "MaxDelay": {MaxDelay: -1}, "Capacity": {Capacity: -1},
		"Workers is -1": {Workers: -1}, "Workers": {Workers: math.MaxInt},
		"RetryMin": {RetryMin: -1}, "RetryMax": {RetryMin: sec, RetryMax: ms},
		"Damping.HalfLife": {Damping: &dedup.Damping{HalfLife: -1}}, "Damping.MaxHold": {Damping: &dedup.Damping{MaxHold: -1}},
		"Damping.Suppress": {Damping: &dedup.Damping{Suppress: 1}}, "Damping.Suppress is NaN": {Damping: &dedup.Damping{Suppress: math.NaN()}},
		"Damping.Reuse": {Damping: &dedup.Damping{Reuse: 3}}, "Damping.Reuse is -1": {Damping: &dedup.Damping{Reuse: -1}},
	} {
		_, err := dedup.New[int, int](cfg)
		mentions(t, err, "dedup: Config."+field)
	}
	_, err := dedup.NewMerging[int, int](dedup.Config{}, nil)
	mentions(t, err, "merge")

	q := newQueue[any, int](t, dedup.Config{Capacity: math.MaxInt})
	mentions(t, q.Run(t.Context(), nil), "handler")
	mentions(t, q.Add(t.Context(), math.NaN(), 0), "NaN")
	mentions(t, q.Add(t.Context(), []int{1}, 0), "compared")
	add(t, q, nil, 0)
	equal(t, "stats", q.Stats(), dedup.Stats{Added: 1, Pending: 1})
}
