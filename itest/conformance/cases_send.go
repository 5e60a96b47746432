package conformance

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"time"

	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// sendAsync queues the messages, which must all be stored in the end.
func (t *trial) sendAsync(msgs []orderly.Message) {
	ctx, cancel := t.patient()
	defer cancel()
	for _, msg := range msgs {
		t.must("queueing a send", t.producer().SendAsync(ctx, msg, func(err error) {
			if err != nil {
				t.errorf("a send failed for a fault that passes: %w", err)
			}
		}))
	}
}

func (t *trial) flush() error {
	ctx, cancel := t.patient()
	defer cancel()
	return t.producer().Flush(ctx)
}

// verifyStored reads the topic under one lease, in which Consume knows every copy for one.
func (t *trial) verifyStored(keys [][]byte) {
	t.send(keys, 1)
	m := t.join(role{})
	t.awaitAll()
	m.stop()
	t.verify()
}

// holdRequest queues the messages and returns once the network holds up a request.
func (t *trial) holdRequest(msgs []orderly.Message) (release func()) {
	via := t.producer().via
	release = via.Stall()
	t.sendAsync(msgs)
	t.await("a request to be held up", func() bool { return via.Held() > 0 })
	return release
}

func sendsKeepOrderThroughFaults(t *trial) {
	keys := someKeys(1)
	via := t.producer().via
	for range 3 {
		// The broker gets a request, but its answer is lost.
		t.send(keys, 5)
		release := t.holdRequest(t.next(keys, 10))
		via.Cut()
		release()
		t.must("flushing", t.flush())

		// A request is overtaken by its retry and by later messages.
		release = t.holdRequest(t.next(keys, 10))
		via.Cut()
		t.sendAsync(t.next(keys, 10))
		t.must("flushing", t.flush())
		release()
		t.await("the delayed request to arrive", func() bool { return via.Held() == 0 })
	}

	// Connections break at any point of a slow exchange.
	via.Delay(5 * time.Millisecond)
	for i := range 10 {
		t.sendAsync(t.next(keys, 5))
		time.Sleep(time.Duration(i*i) * time.Millisecond)
		via.Cut()
	}
	via.Delay(0)
	t.must("flushing", t.flush())
	t.verifyStored(keys)
}

func nothingFollowsAFailedSend(t *trial) {
	keys := someKeys(2)
	failing, other := keys[0], keys[1:]
	p := t.producer()
	ctx, cancel := t.patient()
	defer cancel()
	t.send(keys, 1)

	// These come before the failure, and are still being retried when it happens.
	release := t.holdRequest(t.next(keys, 5))
	p.via.Cut()
	var refused atomic.Int64
	count := func(err error) {
		if err != nil && outcome(err) == orderly.NotStored {
			refused.Add(1)
		}
	}
	// Its number is far ahead, so that it counts as a skip if it is stored.
	doomed := t.message(failing, 1000)
	oversized := doomed
	oversized.Value = make([]byte, p.traits.MessageBytes+1)
	for _, msg := range []orderly.Message{oversized, doomed, doomed, doomed} {
		count(p.SendAsync(ctx, msg, count))
	}
	t.sendAsync(t.next(other, 5))
	err := t.flush()
	release()
	if !errors.Is(err, orderly.ErrPaused) || !errors.Is(err, orderly.ErrTooLarge) || refused.Load() != 4 {
		t.fatalf("%d of 4 messages were refused, and Flush returned %v", refused.Load(), err)
	}

	p.Resume(t.topic, failing)
	t.verifyStored(keys)
}

// nothingFollowsARefusedRequest catches a sink whose client takes messages singly, fails those that it holds when the
// broker refuses a request, and stores those that it is given afterwards. That is a race, so there are several rounds.
func nothingFollowsARefusedRequest(t *trial) {
	const behind = 8000
	keys := someKeys(1)
	p := t.producer()
	ctx, cancel := t.patient()
	defer cancel()
	t.send(keys, 1)
	for _, ahead := range []int{0, 1, 40} {
		msgs := t.next(keys, ahead)
		for range 1 + behind {
			// The number is far ahead, so that it counts as a skip if it is stored.
			msgs = append(msgs, t.message(keys[0], 1_000_000))
		}
		t.Spoil(&msgs[ahead])
		failure, failed := errors.AsType[*orderly.SendError](p.Send(ctx, msgs...))
		if !failed {
			t.fatalf("the broker took a spoiled message")
		}
		for i, result := range failure.Results {
			if stored := result.Outcome == orderly.Stored; stored != (i < ahead) {
				t.fatalf("message %d was refused, and message %d of its key is %v: %v", ahead, i, result.Outcome, result.Err)
			}
		}
	}
	t.verifyStored(keys)
}

func callsHonourTheirContext(t *trial) {
	// This is far below the time-outs of a client, and far above what a busy machine needs.
	const prompt = 5 * time.Second
	keys := someKeys(1)
	m := t.join(role{cfg: orderly.ConsumerConfig{DrainTimeout: time.Second}, shortSession: true})
	t.send(keys, 1)
	t.awaitAll()
	p := t.producer()
	defer p.via.Blackhole()()
	defer m.via.Blackhole()()

	ctx, cancel := context.WithTimeout(t.ctx, 200*time.Millisecond)
	defer cancel()
	var returned atomic.Bool
	go func() {
		defer returned.Store(true)
		if err := p.Send(ctx, t.message(keys[0], 2)); !errors.Is(err, context.DeadlineExceeded) {
			t.errorf("a send that could not reach the broker returned %v", err)
		}
		_ = p.Close(ctx) // It fails or not, as the message was written or withdrawn.

		// A Producer does not wait for its sink here, so the sink is also asked directly.
		ctx, cancel := context.WithTimeout(t.ctx, 200*time.Millisecond)
		defer cancel()
		msg := t.message(keys[0], 3)
		msg.Time, msg.ID = time.Now(), "direct"
		if p.sink.Writer(t.topic, 0)(ctx, driver.Batch{Messages: []orderly.Message{msg}}) == nil {
			t.errorf("a write that could not reach the broker succeeded")
		}
	}()
	if !t.within(prompt, returned.Load) {
		t.errorf("Send, Close or a Writer outlasted its context by %v", prompt)
	}
	// A source may spend a while on saving and on saying goodbye, but not for ever.
	_ = m.end()
}

func sinkReportsMissingTopic(t *trial) {
	msg := t.message([]byte("0"), 1)
	msg.Topic += "-missing"
	p := t.producer()
	ctx, cancel := t.patient()
	defer cancel()
	result := make(chan error, 1)
	go func() { result <- p.Send(ctx, msg) }()
	t.await("an error or a warning that names the missing topic", func() bool {
		return len(result) > 0 || t.log.warned(msg.Topic)
	})
	cancel()
	if err := <-result; err == nil || !strings.Contains(err.Error(), msg.Topic) && !t.log.warned(msg.Topic) {
		t.errorf("sending to a missing topic returned %v, which does not name it", err)
	}
	t.verifyStored(someKeys(1))
}
