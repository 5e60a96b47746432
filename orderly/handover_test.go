package orderly_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

func TestStopFinishesOnlyWhatSavingNeeds(t *testing.T) {
	for _, tc := range []struct {
		keepsDone      bool
		handled, saved string
	}{
		{true, "a0 b3", "1 [{3 4}]"},
		{false, "a0 a1 a2 b3", "4 []"},
	} {
		synctest.Test(t, func(t *testing.T) {
			src := newFakeSource(1)
			src.keepsDone = tc.keepsDone
			src.put(0, "a", "a", "a", "b", "a", "b")
			var handled trace
			stop := start(t, src, orderly.ConsumerConfig{}, func(ctx context.Context, m orderly.Message) error {
				time.Sleep(time.Second)
				handled.note(m)
				return ctx.Err()
			})
			equal(t, "stop", stop(), nil)
			equal(t, "handled", handled.sorted(), tc.handled)
			equal(t, "saved", fmt.Sprint(src.progress(0).Next, src.progress(0).Done), tc.saved)
		})
	}
}

func TestStopDoesNotWaitOutABackOff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		src := newFakeSource(1)
		src.put(0, "a", "stuck", "b")
		stop := start(t, src, orderly.ConsumerConfig{RetryMin: time.Hour}, failing(new(trace)))
		began := time.Now()
		equal(t, "stop", stop(), nil)
		equal(t, "time taken", time.Since(began), 0)
		equal(t, "saved", src.progress(0).Next, 1)
	})
}

func TestDrainTimeoutCancelsHandlersAndCostsNoAttempt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		src := newFakeSource(1)
		src.put(0, "a")
		var log logBook
		cfg := orderly.ConsumerConfig{Logger: log.logger(), MaxAttempts: 1}
		cfg.DeadLetter = func(context.Context, orderly.Message, error) error {
			t.Error("the stop sent a message to the dead letter")
			return nil
		}
		stop := start(t, src, cfg, func(ctx context.Context, _ orderly.Message) error {
			<-ctx.Done()
			return ctx.Err()
		})
		began := time.Now()
		equal(t, "is ErrDrainTimeout", errors.Is(stop(), orderly.ErrDrainTimeout), true)
		equal(t, "time taken", time.Since(began), 20*time.Second)
		equal(t, "saved", src.progress(0).Next, 0)
		contains(t, log.String(), "level=ERROR", "drain timeout")
	})
}

func TestHandlerThatOutlivesItsLeaseKeepsItsKey(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		src := newFakeSource(1)
		src.put(0, "a", "a")
		var calls trace
		start(t, src, orderly.ConsumerConfig{}, func(ctx context.Context, _ orderly.Message) error {
			calls.add("begin")
			time.Sleep(time.Minute)
			calls.add(fmt.Sprint("end:", context.Cause(ctx) != nil))
			return nil
		})
		src.revoke()
		pass(time.Hour)
		equal(t, "calls", calls.String(), "begin end:true begin end:false begin end:false")
	})
}

func TestLossCancelsAtOnceAndSavesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		src := newFakeSource(1)
		src.put(0, "a")
		var calls trace
		start(t, src, orderly.ConsumerConfig{}, func(ctx context.Context, m orderly.Message) error {
			calls.note(m)
			<-ctx.Done()
			return nil
		})
		src.lose()
		synctest.Wait()
		equal(t, "calls", calls.String(), "a0 a0")
		equal(t, "saved", src.progress(0).Next, 0)
	})
}

func TestFailedSavesAreRetriedAndReportedAtAStop(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		src := newFakeSource(1)
		src.saveErr = errBoom
		src.put(0, "a")
		stop := start(t, src, orderly.ConsumerConfig{}, sleeper(0))
		pass(2 * time.Minute)
		src.locked(func() { src.saveErr = nil })
		pass(10 * time.Second)
		equal(t, "saved after the outage", src.progress(0).Next, 1)

		src.locked(func() { src.saveErr = errBoom })
		src.put(0, "a")
		synctest.Wait()
		began := time.Now()
		equal(t, "names the cause", errors.Is(stop(), errBoom), true)
		equal(t, "time taken", time.Since(began), 20*time.Second+driver.SaveTimeout)
	})
}

// TestRandomHandovers runs seeded traffic through revokes, and in the rough runs through failures and losses too.
func TestRandomHandovers(t *testing.T) {
	for seed := range uint64(120) {
		t.Run(strconv.FormatUint(seed, 10), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { randomHandovers(t, seed) })
		})
	}
}

func randomHandovers(t *testing.T, seed uint64) {
	var mu sync.Mutex
	random := rand.New(rand.NewPCG(seed, 1))
	draw := func(n int) int {
		mu.Lock()
		defer mu.Unlock()
		return random.IntN(n)
	}
	const queues, messages = 3, 400
	rough := seed%3 == 0
	src := newFakeSource(queues)
	src.keepsDone = seed%2 == 0
	src.tune = func(l *driver.Lease) { l.SaveEvery = time.Duration(seed%5) * 10 * time.Millisecond }
	var checker ordercheck.Checker
	keys := 1 + draw(40)
	for range messages {
		n := draw(keys)
		key := []byte(strconv.Itoa(n))
		src.putMessage(n%queues, orderly.Message{Key: key, Value: ordercheck.Stamp(checker.Next(key), 20)})
	}
	cfg := orderly.ConsumerConfig{Workers: 1 + draw(16), Buffer: 1 + draw(64), MaxAhead: 1 + draw(200)}
	stop := start(t, src, cfg, func(_ context.Context, m orderly.Message) error {
		call := checker.Begin(0, m.Key, ordercheck.Seq(m.Value))
		time.Sleep(time.Duration(draw(10)) * time.Millisecond)
		failed := rough && draw(20) == 0
		if call.End(!failed); failed {
			return errBoom
		}
		return nil
	})
	for range 30 {
		pass(time.Duration(draw(40)) * time.Millisecond)
		if rough && draw(2) == 0 {
			src.lose()
		} else {
			src.revoke()
		}
	}
	pass(time.Hour)
	equal(t, "stop", stop(), nil)
	var allowed []ordercheck.Kind
	if rough {
		allowed = append(allowed, ordercheck.Repeated)
	}
	equal(t, "verdict", checker.Report().Err(allowed...), nil)
	equal(t, "saved", src.progress(0).Next+src.progress(1).Next+src.progress(2).Next, messages)
}
