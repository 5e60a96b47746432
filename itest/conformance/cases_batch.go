package conformance

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/orderly"
)

// inBatches runs a case with members that use ConsumeBatches.
func inBatches(run func(*trial)) func(*trial) {
	return func(t *trial) {
		t.inBatches = true
		run(t)
	}
}

func batchesHoldManyKeysInOrder(t *trial) {
	const size = 50
	keys := someKeys(100)
	var full, mixed atomic.Bool
	backlogBuffered, proceed := t.gate()
	t.send(keys, 20)
	m := t.join(role{
		cfg: orderly.ConsumerConfig{BatchSize: size, Workers: 2},
		batch: func(_ context.Context, msgs []orderly.Message) error {
			if len(msgs) > size {
				t.errorf("a batch has %d messages, with a BatchSize of %d", len(msgs), size)
			}
			full.CompareAndSwap(false, len(msgs) == size)
			mixed.CompareAndSwap(false, string(msgs[0].Key) != string(msgs[len(msgs)-1].Key))
			<-backlogBuffered
			time.Sleep(20 * time.Millisecond)
			return nil
		},
	})
	t.await("a backlog in the buffer", func() bool { return m.buffered() >= 4*size })
	proceed()
	t.awaitAll()
	m.stop()
	t.verify()
	if !full.Load() || !mixed.Load() {
		t.errorf("with a backlog, some batch was full: %v; some had several keys: %v", full.Load(), mixed.Load())
	}
	t.verifyCaughtUp(keys)
}

func batchErrorSettlesWhatCameBefore(t *trial) {
	keys := someKeys(8)
	type messageID struct {
		key string
		seq uint64
	}
	var failed sync.Map // by messageID
	var partial atomic.Bool
	t.send(keys, 20)
	m := t.join(role{
		cfg: orderly.ConsumerConfig{BatchWait: 100 * time.Millisecond},
		batch: func(_ context.Context, msgs []orderly.Message) error {
			for i, msg := range msgs {
				if seq := ordercheck.Seq(msg.Value); seq%5 == 0 {
					if _, again := failed.LoadOrStore(messageID{string(msg.Key), seq}, true); !again {
						partial.CompareAndSwap(false, i > 0)
						return &orderly.BatchError{Index: i, Err: errOnPurpose}
					}
				}
			}
			return nil
		},
	})
	t.awaitAll()
	m.stop()
	t.verify()
	if !partial.Load() {
		t.errorf("no batch failed in its middle")
	}
}

// batchLosesOnlyItsCulprit has three culprits, which fail their batches by an error, a panic and a permanent error.
func batchLosesOnlyItsCulprit(t *trial) {
	const bad = 7
	keys, dead := someKeys(10), t.deadTopic("dead")
	culprits := keys[:3]
	var sharedBatch atomic.Bool
	t.send(keys, 12)
	m := t.join(role{
		cfg: orderly.ConsumerConfig{BatchWait: 100 * time.Millisecond, MaxAttempts: 2, DeadLetter: dead.store},
		batch: func(_ context.Context, msgs []orderly.Message) error {
			culprit := slices.IndexFunc(culprits, func(key []byte) bool {
				return slices.ContainsFunc(msgs, func(msg orderly.Message) bool { return is(msg, key, bad) })
			})
			sharedBatch.CompareAndSwap(false, culprit >= 0 && len(msgs) > 1)
			switch culprit {
			case 0:
				return errOnPurpose
			case 1:
				panic(errOnPurpose)
			case 2:
				return orderly.Permanent(errOnPurpose)
			}
			return nil
		},
	})
	t.awaitAll()
	m.stop()
	t.verify()
	if !sharedBatch.Load() {
		t.errorf("no culprit shared a batch")
	}
	dead.expect(culprits, bad)
}

func batchIsRetriedWholeAfterRetryAfter(t *trial) {
	const times = 3
	var sizes []int // There is one worker.
	t.send(someKeys(5), 4)
	m := t.join(role{
		cfg: orderly.ConsumerConfig{Workers: 1, BatchSize: 20, BatchWait: time.Second, MaxAttempts: 1, DeadLetter: t.refuseDeadLetters},
		batch: func(_ context.Context, msgs []orderly.Message) error {
			if len(sizes) > times || len(sizes) == 0 && len(msgs) == 1 {
				return nil
			}
			if sizes = append(sizes, len(msgs)); len(sizes) <= times {
				return orderly.RetryAfter(errOnPurpose, 20*time.Millisecond)
			}
			return nil
		},
	})
	t.awaitAll()
	m.stop()
	t.verify()
	if len(sizes) <= times || sizes[0] == 20 && slices.Min(sizes) < 20 {
		t.errorf("the batches had the sizes %v", sizes)
	}
}
