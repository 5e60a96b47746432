package rabbit

import (
	"cmp"
	"context"
	"errors"
	"sync"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/flow"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/subscription"
	"github.com/evenkeel/evenkeel/orderly"
)

// DeliveryHandler processes one delivery. If it returns nil, the delivery is acknowledged. After an error or a panic
// it is called again with the same delivery, with back-off.
//
// It may instead call the delivery's Ack, Nack or Reject before it returns, as existing code does. That takes effect
// when it returns, whatever it returns, and only for this delivery even if multiple is set.
type DeliveryHandler func(context.Context, amqp.Delivery) error

// Consume replaces a loop over Channel.Consume. It hands the deliveries of an existing queue to handle, one at a time,
// with an [Adaptive] prefetch. It returns nil after ctx has ended and the running call has finished, or an error once
// conn is closed. For more workers, reconnects or other settings, use [WorkQueue.Consume].
func Consume(ctx context.Context, conn *amqp.Connection, queue string, handle DeliveryHandler) error {
	if conn == nil {
		return errors.New("rabbit: Consume needs a connection")
	}
	w, err := NewWorkQueue(WorkQueueConfig{Connection: conn, Queue: queue})
	if err != nil {
		return err
	}
	return w.Consume(ctx, handle, orderly.ConsumerConfig{})
}

// Consume is [orderly.Consume] for a handler of raw deliveries. Two defaults differ: there is one worker, as in a loop
// over Channel.Consume, and the zero Order means [orderly.Unordered]. Any other Order is an error.
func (w *WorkQueue) Consume(ctx context.Context, handle DeliveryHandler, cfg orderly.ConsumerConfig) error {
	if handle == nil {
		return errors.New("rabbit: Consume needs a handler")
	}
	cfg.Workers, cfg.Order = cmp.Or(cfg.Workers, 1), cmp.Or(cfg.Order, orderly.Unordered)
	return orderly.Consume(ctx, w, handle.handleMessage, cfg)
}

func (handle DeliveryHandler) handleMessage(ctx context.Context, msg orderly.Message) error {
	envelope, _ := msg.Envelope.(*subscription.Envelope)
	d, a := envelope.Delivery, &acknowledger{}
	d.Acknowledger = a
	err := handle(ctx, d)
	switch verdict, given := a.close(); {
	case !given:
		return err
	case verdict == flow.Ack:
		return nil
	default:
		return envelope.Decide(verdict)
	}
}

var errSettled = errors.New("rabbit: the delivery is settled already, or its handler has returned")

// acknowledger stands in for the channel, whose tags must be settled in one place.
type acknowledger struct {
	mu            sync.Mutex
	verdict       flow.Verdict
	given, closed bool
}

func (a *acknowledger) Ack(uint64, bool) error { return a.give(flow.Ack) }

func (a *acknowledger) Nack(_ uint64, _, requeue bool) error {
	if requeue {
		return a.give(flow.NackRequeue)
	}
	return a.give(flow.Nack)
}

func (a *acknowledger) Reject(_ uint64, requeue bool) error {
	if requeue {
		return a.give(flow.RejectRequeue)
	}
	return a.give(flow.Reject)
}

func (a *acknowledger) give(verdict flow.Verdict) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.given || a.closed {
		return errSettled
	}
	a.verdict, a.given = verdict, true
	return nil
}

func (a *acknowledger) close() (verdict flow.Verdict, given bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.closed = true
	return a.verdict, a.given
}
