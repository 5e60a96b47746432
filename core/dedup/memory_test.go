package dedup_test

import (
	"context"
	"runtime"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/evenkeel/evenkeel/core/dedup"
)

func heapBytes() int64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

func ignore[K comparable](context.Context, K, int) error { return nil }

func TestIdleKeysAreReleased(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		before := heapBytes()
		q := newQueue[int, int](t, dedup.Config{Quiet: sec, Damping: &dedup.Damping{}})
		run(t, q, ignore)
		for key := range 50_000 {
			add(t, q, key, 0)
		}
		full := heapBytes() - before
		pass(3 * time.Minute)
		if left := heapBytes() - before; left > full/50 {
			t.Errorf("%d of %d bytes are still held", left, full)
		}
		equal(t, "delivered", q.Stats().Delivered, 50_000)
	})
}

func TestReleasingMemoryDisturbsNoKey(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := newQueue[string, int](t, dedup.Config{Workers: 2, RetryMin: time.Minute, RetryMax: time.Minute, Logger: silent})
		for i := range 5000 {
			add(t, q, strconv.Itoa(i), -1)
		}
		got := newTimeline()
		run(t, q, func(ctx context.Context, key string, seconds int) error {
			if seconds < 0 {
				return nil
			}
			_ = got.handle(ctx, key, seconds)
			time.Sleep(time.Duration(seconds) * sec)
			if key == "held" && time.Since(got.start) < time.Minute {
				return errDown
			}
			return nil
		})
		for _, step := range []struct {
			key     string
			seconds int
		}{{"held", 0}, {"parked", 40}, {"parked", 1}, {"running", 50}, {"first", 2}, {"second", 3}} {
			pass(0)
			add(t, q, step.key, step.seconds)
		}
		pass(2 * time.Minute)
		equal(t, "calls", got.String(), "held=0@0s parked=40@0s running=50@0s parked=1@40s first=2@41s second=3@43s held=0@1m0s")
	})
}

func TestSteadyStateDoesNotAllocate(t *testing.T) {
	q, handled := newQueue[int, int](t, dedup.Config{}), make(chan struct{}, 1)
	run(t, q, func(context.Context, int, int) error { handled <- struct{}{}; return nil })
	key := 0
	equal(t, "allocations", testing.AllocsPerRun(1000, func() {
		key++
		add(t, q, key, 0)
		<-handled
	}), 0)
}
