package conformance

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/orderly"
)

// deadTopic is a topic for dead letters, with a group of the same name.
type deadTopic struct {
	t     *trial
	name  string
	send  func(context.Context, orderly.Message, error) error
	count atomic.Int64
}

func (t *trial) deadTopic(suffix string) *deadTopic {
	name := t.topic + "-" + suffix
	t.createTopic(name, t.queues, name)
	return &deadTopic{t: t, name: name, send: t.producer().DeadLetter(name)}
}

// store is a DeadLetter. To the checker, a message that it has stored is handled.
func (d *deadTopic) store(ctx context.Context, msg orderly.Message, cause error) error {
	call := d.t.check.Begin(0, msg.Key, ordercheck.Seq(msg.Value))
	err := d.send(ctx, msg, cause)
	if err == nil {
		d.count.Add(1)
	}
	call.End(err == nil)
	return err
}

// expect fails the case unless the dead letters are the message numbered seq of each key.
func (d *deadTopic) expect(keys [][]byte, seq uint64) {
	t := d.t
	if n := d.count.Load(); n != int64(len(keys)) {
		t.fatalf("there are %d dead letters, not %d", n, len(keys))
	}
	var in inbox
	reader := t.join(role{topic: d.name, group: d.name, work: in.keep, unchecked: true})
	t.await("the dead letters", func() bool { return len(in.all()) >= len(keys) })
	reader.stop()
	for _, key := range keys {
		if !slices.ContainsFunc(in.all(), func(msg orderly.Message) bool { return is(msg, key, seq) }) {
			t.errorf("message %d of key %s is not among the dead letters", seq, key)
		}
	}
}

func is(msg orderly.Message, key []byte, seq uint64) bool {
	return bytes.Equal(msg.Key, key) && ordercheck.Seq(msg.Value) == seq
}

func (t *trial) refuseDeadLetters(_ context.Context, msg orderly.Message, cause error) error {
	t.errorf("message %d of key %s was dead-lettered: %w", ordercheck.Seq(msg.Value), msg.Key, cause)
	return nil
}

func keyGoesOnAfterDeadLetter(t *trial) {
	keys, dead := someKeys(3), t.deadTopic("dead")
	m := t.join(role{
		cfg: orderly.ConsumerConfig{MaxAttempts: 3, DeadLetter: dead.store},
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
	dead.expect(keys, 2)
}

func onlyPermanentErrorsAreDeadLettered(t *trial) {
	keys, dead := someKeys(3), t.deadTopic("dead")
	m := t.join(role{
		cfg: orderly.ConsumerConfig{DeadLetter: dead.store, RetryMax: 5 * time.Millisecond},
		work: func(ctx context.Context, _ *member, msg orderly.Message) error {
			seq := ordercheck.Seq(msg.Value)
			if orderly.Attempt(ctx) != msg.Attempt || seq == 3 && msg.Attempt > 1 {
				t.errorf("message %d came with attempt %d, and %d in its context", seq, msg.Attempt, orderly.Attempt(ctx))
			}
			switch {
			case seq == 2 && msg.Attempt <= 20:
				return errOnPurpose
			case seq == 3:
				return fmt.Errorf("wrapped: %w", orderly.Permanent(errOnPurpose))
			}
			return nil
		},
	})
	t.send(keys, 4)
	t.awaitAll()
	m.stop()
	t.verify()
	dead.expect(keys, 3)
}

func permanentErrorWaitsWithNoDeadLetter(t *trial) {
	keys := someKeys(3)
	m := t.join(role{work: func(_ context.Context, _ *member, msg orderly.Message) error {
		if is(msg, keys[0], 2) {
			return orderly.Permanent(errOnPurpose)
		}
		return nil
	}})
	t.send(keys, 4)
	t.awaitAllBut(3)
	t.await("an error in the log", func() bool { return t.log.warned("level=ERROR", errOnPurpose.Error()) })
	t.holds("the key waits", moment, func() bool { return t.unhandled() == 3 })
	m.stop()
	successor := t.join(role{})
	t.awaitAll()
	successor.stop()
	t.verify(ordercheck.Repeated)
}

func retryAfterUsesNoAttempt(t *trial) {
	const wait, times = 100 * time.Millisecond, 3
	keys := someKeys(2)
	var calls []time.Time // of one key, so they come in turn
	m := t.join(role{
		cfg: orderly.ConsumerConfig{MaxAttempts: 1, DeadLetter: t.refuseDeadLetters},
		work: func(_ context.Context, _ *member, msg orderly.Message) error {
			if is(msg, keys[0], 1) {
				if calls = append(calls, time.Now()); len(calls) <= times {
					return orderly.RetryAfter(errOnPurpose, wait)
				}
			}
			return nil
		},
	})
	t.send(keys, 3)
	t.awaitAll()
	m.stop()
	t.verify()
	if len(calls) != times+1 || calls[times].Sub(calls[0]) < times*wait {
		t.errorf("the message came at %v, not %d times with %v between", calls, times+1, wait)
	}
}

func redriveGivesTheMessageAsItWas(t *trial) {
	dead, deadAgain := t.deadTopic("dead"), t.deadTopic("dead-again")
	key := []byte("1")
	t.send([][]byte{key}, 3) // so that the offsets of the message and of its letters differ
	sent := t.message(key, t.check.Next(key))
	sent.Time = time.Now().Add(-time.Minute).Truncate(time.Second)
	sent.Headers = []orderly.Header{{Key: "tenant", Value: []byte("Zoë")}}
	t.sendMessages(sent)

	// The message fails in its own topic, fails again when it is redriven, and then passes.
	var in inbox
	keepAnd := func(result error) orderly.Handler {
		return func(ctx context.Context, msg orderly.Message) error {
			if ordercheck.Seq(msg.Value) < 4 {
				return nil
			}
			return errors.Join(in.keep(ctx, nil, msg), result)
		}
	}
	work := func(handle orderly.Handler) func(context.Context, *member, orderly.Message) error {
		return func(ctx context.Context, _ *member, msg orderly.Message) error { return handle(ctx, msg) }
	}
	fail := keepAnd(orderly.Permanent(errOnPurpose))
	members := []*member{
		t.join(role{cfg: orderly.ConsumerConfig{DeadLetter: dead.store}, work: work(fail)}),
		t.join(role{
			topic: dead.name, group: dead.name, unchecked: true,
			cfg: orderly.ConsumerConfig{DeadLetter: deadAgain.send}, work: work(orderly.Redrive(fail)),
		}),
		t.join(role{topic: deadAgain.name, group: deadAgain.name, unchecked: true, work: work(orderly.Redrive(keepAnd(nil)))}),
	}
	t.await("the message to come three times", func() bool { return len(in.all()) >= 3 })
	t.awaitAll()
	for _, m := range members {
		m.stop()
	}
	first := in.all()[0]
	for _, got := range in.all() {
		tenant, _ := got.Header("tenant")
		_, marked := got.Header(orderly.HeaderDeadError)
		if got.Topic != t.topic || got.Origin != first.Origin || !got.Time.Equal(sent.Time) || !is(got, key, 4) || string(tenant) != "Zoë" || marked {
			t.errorf("the message was %+v, and came back as %+v", first, got)
		}
	}
	t.verify()
	t.verifyCaughtUp([][]byte{key})
}

func deadLetterDoesNotLoop(t *trial) {
	keys := someKeys(1)
	t.send(keys, 1)
	m := t.join(role{
		cfg:  orderly.ConsumerConfig{DeadLetter: t.producer().DeadLetter(t.topic)},
		work: func(context.Context, *member, orderly.Message) error { return orderly.Permanent(errOnPurpose) },
	})
	t.await("the dead letter to be refused", func() bool {
		return m.finished.Load() || slices.ContainsFunc(m.failing(), func(u orderly.Unfinished) bool { return strings.Contains(u.Err.Error(), t.topic) })
	})
	_ = m.end() // It may have ended with the refusal.
	t.verifyStored(keys)
}
