package rabbit

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/feed"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/link"
	"github.com/evenkeel/evenkeel/core/prefetch"
	"github.com/evenkeel/evenkeel/internal/lifetime"
	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// Prefetch says how many unacknowledged deliveries a consumer of a work queue holds. Any positive number up to 65,535
// is a fixed window, which all of the consumer's workers share.
type Prefetch int

const (
	// Adaptive holds just enough to keep the workers busy, and follows changes in their speed; see package prefetch.
	Adaptive Prefetch = 0
	// Fair holds one delivery, so that the next goes to whichever consumer is free.
	Fair Prefetch = 1
	// RoundRobin takes every delivery that the broker offers in turn, however busy the consumer is. It is AMQP's
	// prefetch of 0: nothing bounds memory on a classic queue, and a quorum queue stops at 2,000.
	RoundRobin Prefetch = -1
)

// WorkQueueConfig configures a [WorkQueue]. It needs Queue, and either Brokers or Connection.
type WorkQueueConfig struct {
	// Brokers and Client are as in [SourceConfig].
	Brokers []string
	Client  amqp.Config
	// Connection is a connection of your own to use instead. The work queue never closes it, and stops with an error
	// once it is closed. It must have no automatic recovery. A resource alarm stalls it if you also publish on it.
	Connection *amqp.Connection

	// Queue is the queue's name on the broker.
	Queue string
	// Declare, if set, creates Queue as a durable queue of that type. Otherwise the queue must exist.
	Declare QueueType

	// Prefetch defaults to Adaptive.
	Prefetch Prefetch
	// MaxPrefetch bounds the Adaptive window. Default 2,048, or the number of workers if that is more.
	MaxPrefetch int

	// AckTimeout is the broker's consumer_timeout for the queue. The channel is drained and reopened before any
	// delivery is that old. Default 30 minutes.
	AckTimeout time.Duration
	// DeliveryLimit is the delivery limit of a quorum queue; see [ErrDeliveryLimit]. Set it if a policy sets the limit,
	// or to -1 if the broker is meant to dead-letter what reaches it. Default: the queue's x-delivery-limit, or else
	// the broker's default of 20.
	DeliveryLimit int
}

// WorkQueue consumes one queue in competition with other consumers, in no particular order. It is an
// [orderly.Source], for use with [orderly.Unordered]; [WorkQueue.Consume] serves handlers of raw deliveries instead.
type WorkQueue struct {
	cfg      WorkQueueConfig
	dialer   *link.Dialer // nil if the connection is the user's
	lifetime lifetime.Guard
}

// NewWorkQueue checks the configuration. The work queue connects when it runs.
func NewWorkQueue(cfg WorkQueueConfig) (*WorkQueue, error) {
	w := &WorkQueue{}
	var err error
	switch {
	case cfg.Connection == nil:
		w.dialer, err = link.NewDialer("WorkQueueConfig", cfg.Brokers, cfg.Client)
	case len(cfg.Brokers) > 0:
		err = errors.New("rabbit: WorkQueueConfig has both Brokers and Connection; set one")
	case cfg.Connection.IsRecoveryEnabled():
		err = errors.New("rabbit: WorkQueueConfig.Connection has automatic recovery, which lets old acks remove new messages; set Brokers instead, and the work queue reconnects by itself")
	}
	if nameErr := checkName(cfg.Queue, cfg.Queue); nameErr != nil {
		err = errors.Join(err, fmt.Errorf("rabbit: WorkQueueConfig.Queue %w", nameErr))
	}
	if cfg.Prefetch != RoundRobin {
		err = errors.Join(err, inRange("WorkQueueConfig.Prefetch", int(cfg.Prefetch), maxPrefetch))
	}
	if cfg.Prefetch != Adaptive && cfg.MaxPrefetch != 0 {
		err = errors.Join(err, errors.New("rabbit: WorkQueueConfig.MaxPrefetch applies only if Prefetch is Adaptive"))
	}
	if cfg.DeliveryLimit != -1 {
		err = errors.Join(err, inRange("WorkQueueConfig.DeliveryLimit", cfg.DeliveryLimit, math.MaxInt32))
	}
	err = errors.Join(err,
		cfg.Declare.normalize("WorkQueueConfig.Declare"),
		inRange("WorkQueueConfig.MaxPrefetch", cfg.MaxPrefetch, maxPrefetch),
		fillDuration("WorkQueueConfig.AckTimeout", &cfg.AckTimeout, defaultAckTimeout, time.Second),
	)
	if err != nil {
		return nil, err
	}
	w.cfg = cfg
	return w, nil
}

// Run implements [orderly.Source]. Messages have the queue's name as their Topic. Besides the errors of [Source.Run],
// it returns one if the queue is missing at the start, and [ErrDeliveryLimit].
func (w *WorkQueue) Run(ctx context.Context, host driver.Host) error {
	return w.run(ctx, host, func(*feed.Feed) {})
}

// Close stops a running work queue as the end of its context would, and waits for that. A handler must not call it.
func (w *WorkQueue) Close() error {
	w.lifetime.Close()
	return nil
}

// run tells opened of each subscription before any handler starts for it.
func (w *WorkQueue) run(ctx context.Context, host driver.Host, opened func(*feed.Feed)) error {
	if host.Order != orderly.Unordered {
		return errors.New("rabbit: a work queue keeps no order; set ConsumerConfig.Order to orderly.Unordered, or use NewSource for order by key")
	}
	host.Logger = host.Logger.With("queue", w.cfg.Queue)
	s := &shift{WorkQueue: w, host: host, opened: opened, guard: newLimitGuard(w.cfg, host.Logger)}
	return named(w.lifetime.Run(host.Stop, func() error {
		defer s.hangUp()
		return persist(ctx, host.Logger, "rabbit: subscribing again", func() error { return s.subscribe(ctx) })
	}))
}

// shift is one run of a WorkQueue.
type shift struct {
	*WorkQueue
	host   driver.Host
	opened func(*feed.Feed)
	guard  *limitGuard
	conn   *link.Conn
	found  bool // the queue has existed, so its absence may pass, as when its node restarts
}

func (s *shift) subscribe(ctx context.Context) error {
	if err := s.connect(ctx); err != nil {
		return err
	}
	f, err := s.open(ctx)
	switch code := link.Code(err); {
	case !s.found && (code == amqp.NotFound || code == amqp.ResourceLocked || code == amqp.PreconditionFailed):
		return link.Final(err)
	case err != nil:
		return finalIfRefused(err)
	}
	s.found = true
	s.opened(f)
	s.host.Logger.Info("rabbit: subscribed", "broker", s.conn.Address)
	err = f.Serve(ctx, s.host)
	return cmp.Or(s.guard.check(f, err == nil), finalIfRefused(err))
}

func (s *shift) open(ctx context.Context) (*feed.Feed, error) {
	spec, err := s.spec()
	if err != nil {
		return nil, link.Final(err)
	}
	if s.cfg.Declare != "" {
		err := s.conn.Try(ctx, func(ch *amqp.Channel) error {
			_, err := ch.QueueDeclare(s.cfg.Queue, true, false, false, false, s.cfg.Declare.arguments())
			return err
		})
		if err != nil {
			return nil, declareError("queue", s.cfg.Queue, err)
		}
	}
	if err := s.guard.learn(ctx, s.conn); err != nil {
		return nil, fmt.Errorf("looking at queue %q: %w", s.cfg.Queue, err)
	}
	return feed.Open(ctx, s.conn, spec)
}

// spec starts each subscription from a small window: the last one may have ended because it held too much.
func (s *shift) spec() (feed.Spec, error) {
	spec := feed.Spec{
		Name: s.cfg.Queue, Queue: orderly.Queue{Topic: s.cfg.Queue},
		Window: max(int(s.cfg.Prefetch), 0), AckTimeout: s.cfg.AckTimeout,
		Decode: func(d *amqp.Delivery) orderly.Message {
			s.guard.watch(d)
			return decode(d)
		},
	}
	var err error
	if s.cfg.Prefetch == Adaptive {
		spec.Controller, err = prefetch.New(prefetch.Config{
			Workers: min(s.host.Workers, maxPrefetch), Max: s.cfg.MaxPrefetch, MaxBytes: s.host.BufferBytes, AckTimeout: s.cfg.AckTimeout,
		})
	}
	return spec, err
}

func (s *shift) connect(ctx context.Context) (err error) {
	switch own := s.cfg.Connection; {
	case own != nil && own.IsClosed():
		return link.Final(fmt.Errorf("queue %q: the connection is closed: %w", s.cfg.Queue, amqp.ErrClosed))
	case own != nil:
		s.conn = link.Borrow(own)
	case s.conn == nil || s.conn.IsClosed():
		s.dialer.Avoid(s.conn)
		s.conn, err = s.dialer.Dial(ctx, "evenkeel work queue "+s.cfg.Queue)
	}
	return err
}

func (s *shift) hangUp() {
	if s.conn != nil {
		s.conn.Close()
	}
}
