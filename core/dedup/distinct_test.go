package dedup_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"testing"
	"testing/synctest"
	"time"

	"github.com/evenkeel/evenkeel/core/dedup"
)

func ExampleNewDistinct() {
	health, err := dedup.NewDistinct[string](dedup.Config{Damping: &dedup.Damping{}}, func(a, b string) bool { return a == b })
	if err != nil {
		log.Fatal(err)
	}
	for range 100 {
		if err := health.Add(context.Background(), "shop", "ok"); err != nil {
			log.Fatal(err)
		}
	}
	fmt.Println(health.Stats().Unchanged, "unchanged,", health.Stats().Suppressed, "suppressed")
	// Output: 99 unchanged, 0 suppressed
}

func newDistinct(t *testing.T, cfg dedup.Config) *dedup.Queue[string, int] {
	t.Helper()
	cfg.Logger = silent
	q, err := dedup.NewDistinct[string](cfg, func(a, b int) bool { return a == b })
	if err != nil {
		t.Fatal(err)
	}
	return q
}

func TestDistinctTimelines(t *testing.T) {
	// A script has one character for each second: a value to add, or a pause.
	for name, c := range map[string]struct {
		cfg          dedup.Config
		script, want string
	}{
		"repeats earn no penalty":       {dedup.Config{Damping: &dedup.Damping{}}, "111111111111111111112", "k=1@0s k=2@20s"},
		"repeats restart no quiet time": {dedup.Config{Quiet: 2500 * ms}, "1111111", "k=1@2.5s"},
		"a return is not delivered":     {dedup.Config{Quiet: 1500 * ms}, "1..21...2", "k=1@1.5s k=2@9.5s"},
		"a return can be left again":    {dedup.Config{Quiet: 1500 * ms}, "1..212", "k=1@1.5s k=2@6.5s"},
		"a return takes no slot":        {dedup.Config{Pace: 4500 * ms}, "121..2", "k=1@0s k=2@5s"},
		"real flapping is still damped": {dedup.Config{Damping: &dedup.Damping{}}, "1212121212121", "k=1@0s k=2@1s k=1@2s"},
		"the zero value is a value":     {dedup.Config{}, "00", "k=0@0s"},
	} {
		synctest.Test(t, func(t *testing.T) {
			q, seen := newDistinct(t, c.cfg), newTimeline()
			run(t, q, seen.handle)
			for _, step := range c.script {
				if step != '.' {
					add(t, q, "k", int(step-'0'))
				}
				pass(sec)
			}
			pass(time.Minute)
			equal(t, name, seen.String(), c.want)
			equal(t, name+": pending", q.Stats().Pending, 0)
		})
	}
}

func TestDistinctDeliversAReturnAfterAFailure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q, seen := newDistinct(t, dedup.Config{}), newTimeline()
		run(t, q, func(ctx context.Context, key string, value int) error {
			if value == 2 {
				return errors.New("timed out, perhaps after it took effect")
			}
			return seen.handle(ctx, key, 0)
		})
		for _, value := range []int{1, 2, 1} {
			add(t, q, "k", value)
			pass(time.Minute)
		}
		equal(t, "deliveries", q.Stats().Delivered, 2)
	})
}

func TestDistinctAtCapacity(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q, seen := newDistinct(t, dedup.Config{Capacity: 1, Quiet: sec}), newTimeline()
		run(t, q, seen.handle)
		add(t, q, "a", 1)
		pass(sec)
		add(t, q, "b", 1)
		add(t, q, "a", 1)
		equal(t, "an unchanged value waited until", time.Since(seen.start), sec)

		// The return must not overtake the change that waits. Once that is withdrawn, it must take no room either.
		ctx, cancel := context.WithCancel(t.Context())
		change := background(t, func() error { return q.Add(ctx, "a", 2) })
		synctest.Wait()
		background(t, func() error { return q.Add(t.Context(), "a", 1) })
		synctest.Wait()
		equal(t, "added", q.Stats().Added, 3)
		cancel()
		mentions(t, change(), "no room")
		add(t, q, "c", 1)
		pass(time.Minute)
		equal(t, "deliveries", seen.String(), "a=1@1s b=1@2s c=1@3s")
	})
}

func TestDistinctForgetsOnlyKeysThatAreNoLongerReported(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const capacity, keys = 10, 1000
		q := newDistinct(t, dedup.Config{Capacity: capacity})
		run(t, q, func(context.Context, string, int) error { return nil })
		for key := range keys {
			add(t, q, "probe", 1)
			add(t, q, fmt.Sprint(key), 1)
			synctest.Wait()
		}
		equal(t, "deliveries", q.Stats().Delivered, keys+1)
		add(t, q, fmt.Sprint(keys-2*capacity-1), 1)
		synctest.Wait()
		equal(t, "deliveries with a forgotten key", q.Stats().Delivered, keys+2)
	})
}

// The receiver takes on each value that it is given, even in a call that fails.
func TestDistinctLeavesTheReceiverWithTheLastValues(t *testing.T) {
	for seed := range uint64(200) {
		synctest.Test(t, func(t *testing.T) {
			const keys = 4
			r := rand.New(rand.NewPCG(seed, 1))
			cfg := dedup.Config{Workers: 1 + r.IntN(3), Capacity: 1 + r.IntN(6), Quiet: time.Duration(r.IntN(2)) * 15 * ms, Pace: time.Duration(r.IntN(2)) * 5 * ms}
			if seed%3 == 0 {
				cfg.Damping = &dedup.Damping{HalfLife: 50 * ms}
			}
			q := newDistinct(t, cfg)
			var (
				want, got, calls [keys]int
				confirmed        [keys]bool
			)
			wait := run(t, q, func(_ context.Context, key string, value int) error {
				k := key[0] - '0'
				if confirmed[k] && got[k] == value && cfg.Capacity >= keys {
					t.Errorf("seed %d: %s=%d was delivered twice in a row", seed, key, value)
				}
				calls[k]++
				time.Sleep(time.Duration(calls[k]%3) * 11 * ms)
				if got[k], confirmed[k] = value, calls[k]%5 != 0; !confirmed[k] {
					return errors.New("failed")
				}
				return nil
			})
			for range 200 {
				k := r.IntN(keys)
				want[k] = 1 + r.IntN(2)
				add(t, q, fmt.Sprint(k), want[k])
				time.Sleep(time.Duration(r.IntN(10)) * ms)
				s := q.Stats()
				equal(t, "added", s.Added, s.Merged+s.Delivered+uint64(s.Pending+s.Running))
			}
			q.Close()
			equal(t, "Run", wait(), nil)
			equal(t, fmt.Sprint("values, seed ", seed), got, want)
		})
	}
}

func TestDistinctRefusesBadArguments(t *testing.T) {
	_, err := dedup.NewDistinct[string, int](dedup.Config{}, nil)
	mentions(t, err, "equal function is nil")
	_, err = dedup.NewDistinct[string](dedup.Config{Quiet: -1}, func(int, int) bool { return true })
	mentions(t, err, "Config.Quiet")
}
