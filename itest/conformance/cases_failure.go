package conformance

import (
	"bytes"
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/orderly"
)

var errOnPurpose = errors.New("failing on purpose")

func failuresAreRetriedInPlace(t *trial) {
	var calls atomic.Int64
	m := t.join(role{
		cfg: orderly.ConsumerConfig{HandlerTimeout: 20 * time.Millisecond},
		work: func(ctx context.Context, _ *member, msg orderly.Message) error {
			calls.Add(1)
			switch seq := ordercheck.Seq(msg.Value); {
			case seq == 2 && msg.Attempt <= 3:
				return errOnPurpose
			case seq == 4 && msg.Attempt == 1:
				panic(errOnPurpose)
			case seq == 6 && msg.Attempt == 1:
				<-ctx.Done()
				time.Sleep(50 * time.Millisecond) // The key must wait for this too.
				return ctx.Err()
			}
			return nil
		},
	})
	t.send(someKeys(8), 8)
	t.awaitAll()
	m.stop()
	t.verify()
	if want := int64(8 * (8 + 3 + 1 + 1)); calls.Load() != want {
		t.errorf("the handler was called %d times, not %d", calls.Load(), want)
	}
}

func stuckKeyHoldsOnlyItself(t *trial) {
	keys := someKeys(11)
	stuck, others := keys[:1], keys[1:]
	var failures atomic.Int64
	failing := role{
		cfg: orderly.ConsumerConfig{RetryMin: time.Hour}, // A stop must not wait this out.
		work: func(_ context.Context, _ *member, msg orderly.Message) error {
			if bytes.Equal(msg.Key, stuck[0]) && ordercheck.Seq(msg.Value) == 2 {
				failures.Add(1)
				return errOnPurpose
			}
			return nil
		},
	}
	t.send(keys, 4)
	for range 2 {
		before := failures.Load()
		m := t.join(failing)
		t.send(others, 30)
		t.await("the stuck message to come, and every other key to finish", func() bool {
			handled, sent := t.check.Progress()
			return failures.Load() > before && sent-handled == 3
		})
		m.stop()
	}
	if !t.log.warned(errOnPurpose.Error()) {
		t.errorf("the stuck key was not logged with its cause")
	}
	m := t.join(role{})
	t.send(keys, 1)
	t.awaitAll()
	m.stop()
	t.verify(ordercheck.Repeated)
	t.verifyCaughtUp(keys)
}

func stuckQueueIsBounded(t *trial) {
	const workers, buffer, flood = 8, 64, 3000
	stuck, others := keyRange(0, 2, 100), keyRange(1, 2, 10)
	var fixed atomic.Bool
	t.send(stuck, flood/len(stuck))
	m := t.join(role{
		cfg: orderly.ConsumerConfig{Workers: workers, Buffer: buffer},
		work: func(_ context.Context, _ *member, msg orderly.Message) error {
			if even := msg.Key[len(msg.Key)-1]%2 == 0; even && !fixed.Load() {
				return errOnPurpose
			}
			return nil
		},
	})
	t.await("the buffer to fill", func() bool { return m.buffered() >= workers })
	for range 5 {
		t.send(others, 10)
		t.awaitAllBut(flood)
		for _, q := range m.monitor.Snapshot() {
			// The queue that is assigned first can fill the whole buffer before the next one makes its window smaller.
			if held := q.Buffered + q.InFlight; held > max(q.Window, buffer)+workers || held >= flood {
				t.fatalf("queue %v holds %d messages, with a window of %d", q.Queue, held, q.Window)
			}
		}
	}
	fixed.Store(true)
	t.awaitAll()
	m.stop()
	t.verify()
}

// stuckKeyOutgrowsTheBuffer has more messages behind a stuck one than the buffer holds, and a restart in the middle.
func stuckKeyOutgrowsTheBuffer(t *trial) {
	const workers = 8
	keys := someKeys(11)
	stuck, others := keys[:1], keys[1:]
	var fixed atomic.Bool
	failing := role{
		cfg: orderly.ConsumerConfig{Workers: workers, Buffer: 64},
		work: func(_ context.Context, _ *member, msg orderly.Message) error {
			if bytes.Equal(msg.Key, stuck[0]) && !fixed.Load() {
				return errOnPurpose
			}
			return nil
		},
	}
	var m *member
	backlog := 0
	for round := range 4 {
		if round%2 == 0 {
			m = t.join(failing)
			m.awaitQueues(1)
		}
		more := 500
		if m.prefetches.Load() {
			more = 5 // The promise ends at the prefetch.
		}
		t.send(stuck, more)
		t.send(others, 20)
		backlog += more
		t.awaitAllBut(backlog)
		if q := m.monitor.Snapshot()[0]; q.Buffered > 2*q.Window+workers*4 {
			t.fatalf("the queue holds %d messages, with a window of %d", q.Buffered, q.Window)
		}
		if round == 1 {
			m.stop()
		}
	}
	fixed.Store(true)
	t.send(keys, 5)
	t.awaitAll()
	m.stop()
	if t.SavesGaps {
		t.verify()
	}
	t.verify(ordercheck.Repeated)
	t.verifyCaughtUp(keys)
}
