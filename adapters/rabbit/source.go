package rabbit

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/link"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/roster"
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
}

// Source is an [orderly.Source] that takes part in a group, and consumes its share of the group's shard queues in
// order. It holds two connections, so that its heartbeats cannot get its acks blocked by a resource alarm.
type Source struct {
	cfg       SourceConfig
	dialer    *link.Dialer
	blueprint blueprint
	lifetime  lifetime.Guard
}

// NewSource checks the configuration. The source connects when it runs.
func NewSource(cfg SourceConfig) (*Source, error) {
	plan, err := newBlueprint("SourceConfig", cfg.Group, cfg.Topics, cfg.Topology)
	err = errors.Join(err, cfg.fillTimes(), cfg.fillMember())
	dialer, dialerErr := link.NewDialer("SourceConfig", cfg.Brokers, cfg.Client)
	if err := errors.Join(dialerErr, err); err != nil {
		return nil, err
	}
	return &Source{cfg: cfg, dialer: dialer, blueprint: plan}, nil
}

func (c *SourceConfig) fillTimes() error {
	err := errors.Join(
		fillDuration("SourceConfig.HeartbeatTimeout", &c.HeartbeatTimeout, max(10*time.Second, 2*c.HeartbeatInterval), 10*time.Millisecond),
		fillDuration("SourceConfig.WarmUp", &c.WarmUp, 5*time.Second, 0),
		fillDuration("SourceConfig.AckTimeout", &c.AckTimeout, defaultAckTimeout, time.Second),
	)
	switch {
	case err != nil:
		return err
	case c.HeartbeatTimeout > roster.MaxTimeout:
		return fmt.Errorf("rabbit: SourceConfig.HeartbeatTimeout is %v; it must be at most %v", c.HeartbeatTimeout, roster.MaxTimeout)
	case c.HeartbeatInterval > c.HeartbeatTimeout/2:
		return fmt.Errorf("rabbit: SourceConfig.HeartbeatInterval (%v) must be at most half of HeartbeatTimeout (%v)", c.HeartbeatInterval, c.HeartbeatTimeout)
	}
	return fillDuration("SourceConfig.HeartbeatInterval", &c.HeartbeatInterval, c.HeartbeatTimeout/10, time.Millisecond)
}

func (c *SourceConfig) fillMember() error {
	if c.MemberID == "" {
		host, _ := os.Hostname() // it only helps whoever reads the log
		c.MemberID = strings.TrimPrefix(host+"-"+rand.Text()[:10], "-")
	} else if err := checkName(c.MemberID, c.MemberID); err != nil {
		return fmt.Errorf("rabbit: SourceConfig.MemberID %w", err)
	}
	if c.Strategy == nil {
		c.Strategy = allocate.Stable()
	}
	if allocate.NeedsHistory(c.Strategy) {
		return fmt.Errorf("rabbit: SourceConfig.Strategy %s needs the previous plan, which members without a leader cannot agree on; use allocate.Stable", c.Strategy.Name())
	}
	trial := allocate.Group{Members: []allocate.Member{{ID: c.MemberID, Weight: c.Weight}}, Queues: []allocate.Queue{{Topic: "trial"}}}
	if _, err := c.Strategy.Allocate(trial); err != nil {
		return fmt.Errorf("rabbit: SourceConfig.Strategy refuses a member of Weight %d: %w", c.Weight, err)
	}
	return nil
}

// Run implements [orderly.Source]. It reconnects for as long as it takes. It returns an error for a mismatch with the
// declared topology, a missing permission, and credentials or certificates that have never worked.
func (s *Source) Run(ctx context.Context, host driver.Host) error {
	host.Logger = host.Logger.With("group", s.cfg.Group, "member", s.cfg.MemberID)
	return named(s.lifetime.Run(host.Stop, func() error {
		return persist(ctx, host.Logger, "rabbit: out of the group; reconnecting", func() error { return s.join(ctx, host) })
	}))
}

// Close stops a running source as the end of its context would, and waits for that. A handler must not call it.
func (s *Source) Close() error {
	s.lifetime.Close()
	return nil
}
