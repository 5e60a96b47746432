package conformance

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/orderly"
)

var errOnPurpose = errors.New("failing on purpose")

func failuresAreRetriedInPlace(t *trial) {
	m := t.join(role{
		cfg: orderly.ConsumerConfig{HandlerTimeout: 20 * time.Millisecond},
		work: func(ctx context.Context, _ *member, msg orderly.Message) error {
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
	const workers, flood = 8, 3000
	stuck, others := keyRange(0, 2, 100), keyRange(1, 2, 10)
	var mended atomic.Bool
	t.send(stuck, flood/len(stuck))
	m := t.join(role{
		cfg: orderly.ConsumerConfig{Workers: workers, Buffer: 64},
		work: func(_ context.Context, _ *member, msg orderly.Message) error {
			if even := msg.Key[len(msg.Key)-1]%2 == 0; even && !mended.Load() {
				return errOnPurpose
			}
			return nil
		},
	})
	t.await("the buffer to fill", func() bool { return m.buffered() >= workers })
	for range 5 {
		t.send(others, 10)
		t.await("the other queue to go on", func() bool {
			handled, sent := t.check.Progress()
			return sent-handled == flood
		})
		for _, q := range m.monitor.Snapshot() {
			if held := q.Buffered + q.InFlight; held > q.Window+workers || held >= flood {
				t.fatalf("queue %v holds %d messages, with a window of %d", q.Queue, held, q.Window)
			}
		}
	}
	mended.Store(true)
	t.awaitAll()
	m.stop()
	t.verify()
}

func keyGoesOnAfterDeadLetter(t *trial) {
	deadTopic, deadGroup := t.topic+"-dead", t.group+"-dead"
	t.createTopic(deadTopic, t.queues, deadGroup)
	keys := someKeys(3)
	store := t.producer().DeadLetter(deadTopic)
	m := t.join(role{
		cfg: orderly.ConsumerConfig{
			MaxAttempts: 3,
			DeadLetter: func(ctx context.Context, msg orderly.Message, cause error) error {
				call := t.check.Begin(0, msg.Key, ordercheck.Seq(msg.Value))
				err := store(ctx, msg, cause)
				call.End(err == nil)
				return err
			},
		},
		work: func(_ context.Context, _ *member, msg orderly.Message) error {
			if ordercheck.Seq(msg.Value) == 2 {
				return errOnPurpose
			}
			return nil
		},
	})
	t.send(keys, 4)
	t.awaitAll()
	m.stop()
	t.verify()
	t.verifyCaughtUp(keys)

	var in inbox
	reader := t.join(role{topic: deadTopic, group: deadGroup, work: in.keep, unchecked: true})
	t.await("the dead letters", func() bool { return len(in.all()) >= len(keys) })
	reader.stop()
	for _, key := range keys {
		if !slices.ContainsFunc(in.all(), func(msg orderly.Message) bool {
			return bytes.Equal(msg.Key, key) && ordercheck.Seq(msg.Value) == 2
		}) {
			t.errorf("message 2 of key %s is not among the dead letters", key)
		}
	}
}
