// Package workqueue consumes one queue in competition with other consumers.
package workqueue

import (
	"context"
	"fmt"
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/codec"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/subscription"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/topology"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/transport"
	"github.com/evenkeel/evenkeel/core/prefetch"
	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// Config holds the checked settings of rabbit.WorkQueueConfig.
type Config struct {
	// One of Dialer and Connection is set.
	Dialer     *transport.Dialer
	Connection *amqp.Connection

	Queue, Declare string
	// Prefetch is the window, with zero for no bound, unless Adaptive is set.
	Adaptive              bool
	Prefetch, MaxPrefetch int
	AckTimeout            time.Duration
	Stated                topology.Stated
}

// connect returns conn if it is still of use.
func (c Config) connect(ctx context.Context, conn *transport.Conn, purpose string) (*transport.Conn, error) {
	switch {
	case c.Connection == nil:
		return c.Dialer.Redial(ctx, conn, "evenkeel "+purpose+" "+c.Queue)
	case c.Connection.IsClosed():
		return nil, retry.Final(fmt.Errorf("queue %q: the connection is closed: %w", c.Queue, amqp.ErrClosed))
	}
	return transport.Borrow(c.Connection), nil
}

// runner is one call of [Run].
type runner struct {
	Config
	host   driver.Host
	conn   *transport.Conn
	mover  *mover
	budget subscription.Budget

	queue topology.Queue // as it was last found; zero before that
	// next was opened before the last subscription closed, so that an auto-delete queue always had a consumer.
	next        *subscription.Subscription
	warnUnknown sync.Once
}

// Run consumes the queue until ctx ends.
func Run(ctx context.Context, host driver.Host, cfg Config) error {
	r := &runner{Config: cfg, host: host, mover: newMover(cfg, host.Logger)}
	defer func() {
		if r.next != nil {
			stopped, cancel := context.WithCancel(ctx)
			cancel()
			_ = r.next.Serve(stopped, nil) // it has handled nothing
		}
		r.mover.close()
		r.conn.Close()
	}()
	return subscription.Repeat(ctx, host.Logger, "rabbit: subscribing again", host.Health, func() error { return r.consume(ctx) })
}

func (r *runner) consume(ctx context.Context) (err error) {
	sub := r.next
	if r.next = nil; sub == nil {
		if sub, err = r.subscribe(ctx); err != nil {
			return err
		}
	}
	r.host.Logger.Info("rabbit: subscribed", "broker", r.conn.Address)
	r.host.Health(nil)
	err = sub.Serve(ctx, func() {
		if r.queue.Type != topology.Quorum {
			r.next, _ = r.open(ctx) // what fails here fails again in the next attempt, which reports it
		}
	})
	if most := sub.MostReturns(); r.queue.Drops() && most > r.queue.DeliveryLimit {
		dropped := fmt.Errorf("%w: it could not be moved, queue %q has had it back %d times, and its delivery limit is %d, so the broker has now dropped it",
			subscription.ErrDeliveryLimit, r.Queue, most, r.queue.DeliveryLimit)
		if ctx.Err() != nil {
			return retry.Final(dropped)
		}
		r.host.Logger.Error("rabbit: a message is lost", "error", dropped)
	}
	return transport.FinalIfRefused(err)
}

func (r *runner) subscribe(ctx context.Context) (sub *subscription.Subscription, err error) {
	if r.conn, err = r.connect(ctx, r.conn, "work queue"); err != nil {
		return nil, err
	}
	found := r.queue.Name != ""
	if err = r.inspect(ctx); err == nil {
		sub, err = r.open(ctx)
	}
	// The absence of a queue that has existed may pass, as when its node restarts.
	switch code := transport.Code(err); {
	case !found && (code == amqp.NotFound || code == amqp.ResourceLocked || code == amqp.PreconditionFailed):
		return nil, retry.Final(err)
	case r.queue.AutoDelete && topology.IsMissing(err):
		return nil, retry.Final(fmt.Errorf("the broker deleted the auto-delete queue when it had no consumer: %w", err))
	}
	return sub, transport.FinalIfRefused(err)
}

func (r *runner) inspect(ctx context.Context) (err error) {
	var q topology.Queue
	if r.Declare != "" {
		q, err = topology.DeclareQueue(ctx, r.conn, r.Queue, r.Declare)
	} else {
		q, err = topology.Inspect(ctx, r.conn, r.Queue)
	}
	if err == nil {
		r.queue = q.With(r.Stated)
		r.warnUnknown.Do(func() { r.queue.LogUnknown(r.host.Logger) })
	}
	return err
}

// open starts an adaptive window small each time: the last subscription may have ended because it held too much.
func (r *runner) open(ctx context.Context) (*subscription.Subscription, error) {
	spec := subscription.Spec{
		Queue: r.queue, As: driver.Queue{Topic: r.Queue}, Prefetch: r.Prefetch, AckTimeout: r.AckTimeout,
		Decode: func(d *amqp.Delivery) (driver.Message, error) { return codec.Decode(d), nil },
	}
	// A copy would lose the routing key that a dead-letter exchange goes by.
	if r.queue.Drops() {
		spec.Move = r.mover.move
	}
	workers := min(r.host.Workers, topology.MaxPrefetch)
	batch := min(r.host.BatchSize, topology.MaxPrefetch/workers)
	switch {
	case r.Adaptive && r.queue.SingleActive:
		// Only one consumer gets messages, so the window cannot change, and no other consumer could use what it holds.
		spec.Prefetch, spec.Budget = max(topology.DefaultPrefetch, workers*batch), &r.budget
		if r.MaxPrefetch > 0 {
			spec.Prefetch = min(spec.Prefetch, r.MaxPrefetch)
		}
	case r.Adaptive:
		var err error
		spec.Controller, err = prefetch.New(prefetch.Config{
			Workers: workers, BatchSize: batch, Max: r.MaxPrefetch, MaxBytes: r.host.BufferBytes, AckTimeout: r.AckTimeout, GivesBack: batch <= 1,
		})
		if err != nil {
			return nil, retry.Final(err)
		}
	}
	return subscription.Open(ctx, r.conn, r.host, spec)
}
