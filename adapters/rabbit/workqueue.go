package rabbit

import (
	"context"
	"errors"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/subscription"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/topology"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/transport"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/workqueue"
	"github.com/evenkeel/evenkeel/internal/lifetime"
	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// Prefetch says how many unacknowledged deliveries a consumer of a work queue holds. Any positive number up to 65,535
// is a fixed window, which all of the consumer's workers share.
type Prefetch int

const (
	// Adaptive holds just enough to keep the workers busy, and follows changes in their speed; see package prefetch.
	// What waits half a second behind busy workers goes back to the queue if another consumer could take it.
	Adaptive Prefetch = 0
	// Fair holds one delivery, so that the next goes to whichever consumer is free.
	Fair Prefetch = 1
	// RoundRobin takes every delivery that the broker offers in turn, however busy the consumer is. It is AMQP's
	// prefetch of 0: nothing bounds memory on a classic queue, and a quorum queue stops at 2,000.
	RoundRobin Prefetch = -1
)

// ErrDeliveryLimit says that a message is close to, or past, the delivery limit of a quorum queue that has no
// dead-letter exchange. A [QueueSource] returns it instead of subscribing again, while the message is still in the
// queue. A [WorkQueue] returns it only from a stop that cost a message, because the broker refused to store its copy.
var ErrDeliveryLimit = subscription.ErrDeliveryLimit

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
	// MaxPrefetch bounds the Adaptive window. Default 2,048, or what the workers handle at once if that is more.
	MaxPrefetch int

	// AckTimeout is the broker's consumer_timeout for the queue. The channel is drained and reopened before any
	// delivery is that old. Default 30 minutes.
	AckTimeout time.Duration
	// DeliveryLimit is the delivery limit of a quorum queue. Set it if a policy sets the limit, or to -1 to let the broker
	// drop what reaches it. Default: the queue's x-delivery-limit, or else the broker's default, which is 20 from 4.0 on.
	DeliveryLimit int
	// HasDeadLetterExchange states that the queue has one that AMQP does not show: a policy sets it, or the user lacks
	// the configure permission. [Reject] then works, and a message that reaches the delivery limit is left to it.
	HasDeadLetterExchange bool
}

// WorkQueue consumes one queue in competition with other consumers, in no particular order. It is an
// [orderly.Source], for use with [orderly.Unordered]; [WorkQueue.Consume] serves handlers of raw deliveries instead.
//
// On a quorum queue with no dead-letter exchange, it moves a message that has used up half of its delivery limit to the
// back of the queue, as a confirmed copy, so that the broker does not drop it.
type WorkQueue struct {
	cfg      workqueue.Config
	lifetime lifetime.Guard
}

// NewWorkQueue checks the configuration. The work queue connects when it runs.
func NewWorkQueue(cfg WorkQueueConfig) (*WorkQueue, error) {
	const config = "WorkQueueConfig"
	var dialer *transport.Dialer
	var err error
	switch {
	case cfg.Connection == nil:
		dialer, err = transport.NewDialer(config, cfg.Brokers, cfg.Client)
	case len(cfg.Brokers) > 0:
		err = errors.New("rabbit: WorkQueueConfig has both Brokers and Connection; set one")
	case cfg.Connection.IsRecoveryEnabled():
		err = errors.New("rabbit: WorkQueueConfig.Connection has automatic recovery, which lets old acks remove new messages; set Brokers instead, and the work queue reconnects by itself")
	}
	if cfg.Prefetch != RoundRobin {
		err = errors.Join(err, inRange(config+".Prefetch", int(cfg.Prefetch), topology.MaxPrefetch))
	}
	if cfg.Prefetch != Adaptive && cfg.MaxPrefetch != 0 {
		err = errors.Join(err, errors.New("rabbit: WorkQueueConfig.MaxPrefetch applies only if Prefetch is Adaptive"))
	}
	err = errors.Join(err,
		checkName(config+".Queue", cfg.Queue, cfg.Queue),
		checkDeliveryLimit(config, cfg.DeliveryLimit),
		cfg.Declare.normalize(config+".Declare"),
		inRange(config+".MaxPrefetch", cfg.MaxPrefetch, topology.MaxPrefetch),
		fillDuration(config+".AckTimeout", &cfg.AckTimeout, defaultAckTimeout, time.Second),
	)
	if err != nil {
		return nil, err
	}
	return &WorkQueue{cfg: workqueue.Config{
		Dialer: dialer, Connection: cfg.Connection, Queue: cfg.Queue, Declare: string(cfg.Declare),
		Adaptive: cfg.Prefetch == Adaptive, Prefetch: max(int(cfg.Prefetch), 0), MaxPrefetch: cfg.MaxPrefetch, AckTimeout: cfg.AckTimeout,
		Stated: topology.Stated{DeliveryLimit: cfg.DeliveryLimit, DeadLetters: cfg.HasDeadLetterExchange},
	}}, nil
}

// Run implements [orderly.Source]. Messages have the queue's name as their Topic. Besides the errors of [Source.Run],
// it returns one for a queue that is missing at the start or is a stream.
func (w *WorkQueue) Run(ctx context.Context, host driver.Host) error {
	if host.Order != orderly.Unordered {
		return errors.New("rabbit: a work queue keeps no order; set ConsumerConfig.Order to orderly.Unordered, or use NewQueueSource for order by key")
	}
	host.Logger = host.Logger.With("queue", w.cfg.Queue)
	return named(w.lifetime.Run(host.Stop, func() error { return workqueue.Run(ctx, host, w.cfg) }))
}

// Close stops a running work queue as the end of its context would, and waits for that. A handler must not call it.
func (w *WorkQueue) Close() error {
	w.lifetime.Close()
	return nil
}
