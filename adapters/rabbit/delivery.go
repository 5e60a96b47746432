package rabbit

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/feed"
	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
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
// over Channel.Consume, and the zero Order means [orderly.Unordered].
func (w *WorkQueue) Consume(ctx context.Context, handle DeliveryHandler, cfg orderly.ConsumerConfig) error {
	if handle == nil {
		return errors.New("rabbit: Consume needs a handler")
	}
	if cfg.Workers == 0 {
		cfg.Workers = 1
	}
	if cfg.Order == 0 || cfg.Order == orderly.ByKey {
		cfg.Order = orderly.Unordered
	}
	s := &deliverySource{queue: w, handle: handle}
	return orderly.Consume(ctx, s, s.handleMessage, cfg)
}

// deliverySource finds the delivery behind each message of a work queue.
type deliverySource struct {
	queue   *WorkQueue
	handle  DeliveryHandler
	current atomic.Pointer[feed.Feed]
}

func (s *deliverySource) Run(ctx context.Context, host driver.Host) error {
	return s.queue.run(ctx, host, s.current.Store)
}

func (s *deliverySource) handleMessage(ctx context.Context, msg orderly.Message) error {
	f, tag := s.current.Load(), uint64(msg.Origin.Offset)
	d, ok := f.Delivery(tag)
	// A lease's context ends before the next feed opens, so while it lives, the tag is one of this feed's.
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if !ok {
		return amqp.ErrClosed
	}
	r := &receipt{}
	d.Acknowledger = r
	err := s.handle(ctx, d)
	verdict, given := r.close()
	if !given {
		return err
	}
	if verdict != feed.Ack {
		f.Decide(tag, verdict)
	}
	return nil
}

var errSettled = errors.New("rabbit: the delivery is settled already, or its handler has returned")

// receipt stands in for the channel, whose tags must be settled in one place.
type receipt struct {
	mu            sync.Mutex
	verdict       feed.Verdict
	given, closed bool
}

func (r *receipt) Ack(uint64, bool) error                 { return r.give(feed.Ack) }
func (r *receipt) Nack(tag uint64, _, requeue bool) error { return r.Reject(tag, requeue) }

func (r *receipt) Reject(_ uint64, requeue bool) error {
	if requeue {
		return r.give(feed.Requeue)
	}
	return r.give(feed.Discard)
}

func (r *receipt) give(verdict feed.Verdict) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.given || r.closed {
		return errSettled
	}
	r.verdict, r.given = verdict, true
	return nil
}

func (r *receipt) close() (verdict feed.Verdict, given bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.closed = true
	return r.verdict, r.given
}
