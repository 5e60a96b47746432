package rabbit

import (
	"context"
	"errors"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/group"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/ordered"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/topology"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/transport"
	"github.com/evenkeel/evenkeel/core/allocate"
	"github.com/evenkeel/evenkeel/internal/lifetime"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// SourceConfig configures a [Source]. Brokers, Group and Topics are required.
type SourceConfig struct {
	// Brokers lists nodes of one cluster, as URLs like amqp://user:password@host:5672/vhost (amqps:// for TLS) or as
	// host:port. They are tried in turn.
	Brokers []string
	// Client holds the client's own settings, such as TLSClientConfig, SASL and Dial. Its Recovery must be nil.
	Client amqp.Config

	// Group names the consumers that share the work. Each group gets every message of its topics.
	Group  string
	Topics []string
	// Topology is declared when the source starts; see [Declare].
	Topology Topology

	// Strategy spreads the shards over the members. It must need no history. Default [allocate.Stable].
	Strategy allocate.Strategy
	// MemberID must be unique in the group. A member that keeps its ID gets its shards back after a restart. Default:
	// the host's name and a random suffix.
	MemberID string
	// Weight is this member's share relative to others. Default 1.
	Weight int

	// HeartbeatTimeout is how long this member may be silent before others take its shards. Unless Client.Heartbeat is
	// set, it is also how long the broker keeps a silent connection, though never under 3 s. Default 10 s.
	HeartbeatTimeout time.Duration
	// HeartbeatInterval must be at most half of HeartbeatTimeout. Default: a tenth of it.
	HeartbeatInterval time.Duration
	// WarmUp is how long this member must have been connected before it is given shards that others could hold, so
	// that one which keeps crashing moves nothing. Default 5 s.
	WarmUp time.Duration

	// AckTimeout is the broker's consumer_timeout. A shard is drained and reopened before any of its deliveries is
	// that old. Default 30 minutes.
	AckTimeout time.Duration
	// HasDeadLetterExchange states that a policy gives the shards one, which [Reject] needs.
	HasDeadLetterExchange bool
}

// Source is an [orderly.Source] that takes part in a group, and consumes its share of the group's shard queues in
// order. It holds two connections, so that its heartbeats cannot get its acks blocked by a resource alarm.
type Source struct {
	cfg      ordered.Config
	request  topology.Request
	lifetime lifetime.Guard
}

// NewSource checks the configuration. The source connects when it runs.
func NewSource(cfg SourceConfig) (*Source, error) {
	const config = "SourceConfig"
	member := group.Config{
		Exchange: topology.GroupExchange(cfg.Group), ID: cfg.MemberID, Weight: cfg.Weight, Strategy: cfg.Strategy,
		Timeout: cfg.HeartbeatTimeout, Interval: cfg.HeartbeatInterval, WarmUp: cfg.WarmUp,
	}
	dialer, dialerErr := transport.NewDialer(config, cfg.Brokers, cfg.Client)
	request, err := cfg.Topology.request(config, cfg.Group, cfg.Topics)
	err = errors.Join(dialerErr, err,
		refuseLists(config+".Topics", cfg.Topics),
		fillMember(config, &member),
		fillDuration(config+".AckTimeout", &cfg.AckTimeout, defaultAckTimeout, time.Second),
	)
	if err != nil {
		return nil, err
	}
	return &Source{
		cfg:     ordered.Config{Dialer: dialer, Member: member, AckTimeout: cfg.AckTimeout, Stated: topology.Stated{DeadLetters: cfg.HasDeadLetterExchange}},
		request: request,
	}, nil
}

// Run implements [orderly.Source]. It reconnects for as long as it takes. It returns an error for a mismatch with the
// declared topology, a missing permission, and credentials or certificates that have never worked.
func (s *Source) Run(ctx context.Context, host driver.Host) error {
	host.Logger = host.Logger.With("group", s.request.Group, "member", s.cfg.Member.ID)
	return named(s.lifetime.Run(host.Stop, func() error { return ordered.RunShards(ctx, host, s.cfg, s.request) }))
}

// Close stops a running source as the end of its context would, and waits for that. A handler must not call it.
func (s *Source) Close() error {
	s.lifetime.Close()
	return nil
}
