package rabbit

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/codec"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/group"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/ordered"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/topology"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/transport"
	"github.com/evenkeel/evenkeel/core/allocate"
	"github.com/evenkeel/evenkeel/internal/lifetime"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// QueueSourceConfig configures a [QueueSource]. Brokers and Queues are required.
type QueueSourceConfig struct {
	// Brokers and Client are as in [SourceConfig].
	Brokers []string
	Client  amqp.Config

	// Queues names classic or quorum queues that exist. All messages of a key must go to the same one.
	Queues []string
	// Key returns what a delivery is ordered by; see [KeyFromHeader]. It must be quick, and is called for several queues
	// at once. Default: the routing key.
	Key func(amqp.Delivery) []byte
	// Prefetch is how many unacknowledged messages of each queue are held, and so how many of its keys can be handled at
	// once. Give all consumers of a quorum queue the same value, or takeovers reorder it. Default 256.
	Prefetch int

	// AckTimeout, DeliveryLimit and HasDeadLetterExchange are as in [WorkQueueConfig].
	AckTimeout            time.Duration
	DeliveryLimit         int
	HasDeadLetterExchange bool

	// Group, if set, spreads the queues over the sources that name it. They declare an exchange and a queue each for
	// their heartbeats. Without it, a source asks for every queue, and waits for those that another has.
	Group string
	// The rest is as in [SourceConfig]. Strategy and Weight need Group.
	Strategy                                    allocate.Strategy
	MemberID                                    string
	Weight                                      int
	HeartbeatTimeout, HeartbeatInterval, WarmUp time.Duration
}

// QueueSource is an [orderly.Source] that consumes queues which already exist, in order by key, whoever publishes to
// them. It never publishes to them or changes them. A message's Topic is its queue's name, and [Delivery] has the rest.
//
// Order needs one consumer of a queue at a time. With x-single-active-consumer the broker sees to that. Without it, the
// source waits until a queue has no consumer; if another joins a quorum queue, it logs an error and waits again.
type QueueSource struct {
	cfg      ordered.Config
	queues   ordered.Queues
	group    string
	lifetime lifetime.Guard
}

// NewQueueSource checks the configuration. The source connects when it runs.
func NewQueueSource(cfg QueueSourceConfig) (*QueueSource, error) {
	const config = "QueueSourceConfig"
	member := group.Config{
		ID: cfg.MemberID, Weight: cfg.Weight, Strategy: cfg.Strategy,
		Timeout: cfg.HeartbeatTimeout, Interval: cfg.HeartbeatInterval, WarmUp: cfg.WarmUp,
	}
	dialer, dialerErr := transport.NewDialer(config, cfg.Brokers, cfg.Client)
	names, err := cleanNames(config+".Queues", cfg.Queues, func(name string) string { return name })
	if cfg.Group != "" {
		member.Exchange = topology.QueueGroupExchange(cfg.Group)
		err = errors.Join(err, checkName(config+".Group", cfg.Group, member.Exchange))
	} else if cfg.Strategy != nil || cfg.Weight != 0 {
		err = errors.Join(err, errors.New("rabbit: QueueSourceConfig.Strategy and Weight need Group"))
	}
	err = errors.Join(dialerErr, err,
		fillMember(config, &member),
		inRange(config+".Prefetch", cfg.Prefetch, topology.MaxPrefetch),
		checkDeliveryLimit(config, cfg.DeliveryLimit),
		fillDuration(config+".AckTimeout", &cfg.AckTimeout, defaultAckTimeout, time.Second),
	)
	if err != nil {
		return nil, err
	}
	member.Strategy = group.Pool(member.Strategy)
	return &QueueSource{
		cfg: ordered.Config{
			Dialer: dialer, Member: member, AckTimeout: cfg.AckTimeout,
			Stated: topology.Stated{DeliveryLimit: cfg.DeliveryLimit, DeadLetters: cfg.HasDeadLetterExchange},
		},
		queues: ordered.Queues{Names: names, Prefetch: cmp.Or(cfg.Prefetch, topology.DefaultPrefetch), Key: cfg.Key},
		group:  cfg.Group,
	}, nil
}

// Run implements [orderly.Source]. Besides the errors of [Source.Run], it returns [ErrDeliveryLimit], and one for a
// queue that is missing at the start, is auto-delete, or is a stream.
func (s *QueueSource) Run(ctx context.Context, host driver.Host) error {
	if s.group != "" {
		host.Logger = host.Logger.With("group", s.group, "member", s.cfg.Member.ID)
	}
	return named(s.lifetime.Run(host.Stop, func() error { return ordered.RunQueues(ctx, host, s.cfg, s.queues) }))
}

// Close stops a running source as the end of its context would, and waits for that. A handler must not call it.
func (s *QueueSource) Close() error {
	s.lifetime.Close()
	return nil
}

// KeyFromHeader returns a QueueSourceConfig.Key that reads a header, whatever the letter case of its name. A number
// becomes decimal text, so 42 and "42" are one key. Messages without the header have no key, and keep their order.
func KeyFromHeader(name string) func(amqp.Delivery) []byte {
	name = strings.TrimSpace(name)
	return func(d amqp.Delivery) []byte {
		value, found := d.Headers[name]
		if !found {
			names := slices.Sorted(maps.Keys(d.Headers))
			if i := slices.IndexFunc(names, func(other string) bool { return strings.EqualFold(other, name) }); i >= 0 {
				value = d.Headers[names[i]]
			}
		}
		key, _ := codec.Text(value)
		return key
	}
}
