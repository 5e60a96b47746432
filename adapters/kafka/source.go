package kafka

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/segmentio/kafka-go/sasl"

	"github.com/evenkeel/evenkeel/adapters/internal/membership"
	"github.com/evenkeel/evenkeel/adapters/kafka/internal/source"
	"github.com/evenkeel/evenkeel/core/allocate"
	"github.com/evenkeel/evenkeel/internal/kafka/client"
	"github.com/evenkeel/evenkeel/internal/lifetime"
	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// SourceConfig describes a [Source]. Brokers, Group and either Topics or TopicPattern are required.
type SourceConfig struct {
	// Brokers lists some of the cluster's brokers, as host:port.
	Brokers []string
	Group   string
	// Topics must exist when Consume starts.
	Topics []string
	// TopicPattern adds every topic whose name it matches, now or later. Anchor it to match whole names.
	TopicPattern *regexp.Regexp
	// Start is where to begin in the partitions that have no commit and exist when the group first runs. Partitions and
	// topics that come later begin at their oldest message. Default: the oldest message.
	Start orderly.Start

	// Strategy spreads the partitions over the group. Default allocate.Sticky(). With allocate.ByLoad(), members measure
	// the work that each partition brings, and the group rebalances by itself when an imbalance lasts.
	Strategy allocate.Strategy
	// Zone and Weight describe this member to the strategy; see [BalancerConfig]. If the brokers have a rack-aware
	// replica selector, the member also reads from a replica in its Zone.
	Zone   string
	Weight int
	// InstanceID, such as a StatefulSet pod's name, lets a member that restarts within SessionTimeout take its
	// partitions back with no rebalance. They wait for it even after a clean stop. It must be unique in the group, and
	// is the id under which the strategy sees the member.
	InstanceID string

	// SessionTimeout is how long the group waits for a silent member. Default 30 s.
	SessionTimeout time.Duration
	// HeartbeatInterval is also how soon a rebalance is noticed. Default 1 s, or a third of SessionTimeout if less.
	HeartbeatInterval time.Duration
	// RebalanceTimeout is how long the group waits for a member to drain. It must be above the consumer's DrainTimeout.
	// Default 60 s.
	RebalanceTimeout time.Duration

	// TLS and SASL are for secure clusters. An address that starts with SSL:// or SASL_SSL:// turns TLS on too.
	TLS  *tls.Config
	SASL sasl.Mechanism
	// ClientID is the name that brokers log and apply quotas to. Default "evenkeel".
	ClientID string
	// Dial replaces the plain TCP dialer.
	Dial DialFunc
}

// Source is a member of a Kafka consumer group, for [orderly.Consume].
type Source struct {
	cfg   source.Config
	guard lifetime.Guard
}

// NewSource checks the configuration. It connects to nothing: the Source is in its group only while Consume runs.
func NewSource(cfg SourceConfig) (*Source, error) {
	clean := source.Config{
		Group: strings.TrimSpace(cfg.Group), Pattern: cfg.TopicPattern, Start: cfg.Start, Strategy: cfg.Strategy,
		Zone: strings.TrimSpace(cfg.Zone), Weight: cfg.Weight, InstanceID: strings.TrimSpace(cfg.InstanceID),
		SessionTimeout: cmp.Or(cfg.SessionTimeout, 30*time.Second), RebalanceTimeout: cmp.Or(cfg.RebalanceTimeout, time.Minute),
	}
	clean.HeartbeatInterval = cmp.Or(cfg.HeartbeatInterval, min(time.Second, clean.SessionTimeout/3))
	if clean.Strategy == nil {
		clean.Strategy = allocate.Sticky()
	}
	for _, topic := range cfg.Topics {
		clean.Topics = append(clean.Topics, strings.TrimSpace(topic))
	}
	slices.Sort(clean.Topics)
	clean.Topics = slices.Compact(clean.Topics)
	var err error
	clean.Cluster, err = client.Config{Brokers: cfg.Brokers, TLS: cfg.TLS, SASL: cfg.SASL, ClientID: cfg.ClientID, Dial: cfg.Dial}.Clean()
	if err := cmp.Or(err, checkNames(clean), membership.Check(clean.Zone, "", clean.Weight), checkTimeouts(clean)); err != nil {
		return nil, fmt.Errorf("kafka: SourceConfig.%w", err)
	}
	return &Source{cfg: clean}, nil
}

func checkNames(c source.Config) error {
	switch {
	case c.Group == "" || len(c.Group) > math.MaxInt16:
		return fmt.Errorf("%s has %d bytes; it must have from 1 to %d", "Group", len(c.Group), math.MaxInt16)
	case len(c.Topics) == 0 && c.Pattern == nil:
		return fmt.Errorf("%s is empty, and there is no TopicPattern", "Topics")
	case c.InstanceID != "" && client.CheckTopicName(c.InstanceID) != nil:
		return fmt.Errorf("InstanceID is %.300q; it must be at most 249 letters, digits, dots, dashes and underscores", c.InstanceID)
	}
	for _, topic := range c.Topics {
		if err := client.CheckTopicName(topic); err != nil {
			return fmt.Errorf("%s: %w", "Topics", err)
		}
	}
	return nil
}

// longestTimeout is what the protocol's 32 bits of milliseconds can hold.
const longestTimeout = (math.MaxInt32 - 1) * time.Millisecond

func checkTimeouts(c source.Config) error {
	check := func(field string, d, least time.Duration) error {
		if d < least || d > longestTimeout {
			return fmt.Errorf("%s is %v; it must be from %v to 24 days", field, d, least)
		}
		return nil
	}
	err := cmp.Or(check("SessionTimeout", c.SessionTimeout, 100*time.Millisecond),
		check("HeartbeatInterval", c.HeartbeatInterval, time.Millisecond), check("RebalanceTimeout", c.RebalanceTimeout, time.Millisecond))
	if err == nil && c.HeartbeatInterval >= c.SessionTimeout {
		return fmt.Errorf("HeartbeatInterval (%v) is not below SessionTimeout (%v)", c.HeartbeatInterval, c.SessionTimeout)
	}
	return err
}

// Run is for Consume to call. One call at a time may run.
func (s *Source) Run(ctx context.Context, host driver.Host) error {
	cfg := s.cfg
	if host.DrainTimeout >= cfg.RebalanceTimeout {
		return fmt.Errorf("kafka: ConsumerConfig.DrainTimeout (%v) is not below SourceConfig.RebalanceTimeout (%v), "+
			"so the group would move on during a drain", host.DrainTimeout, cfg.RebalanceTimeout)
	}
	// The group must also wait while the member hears of the rebalance, and while it saves.
	handover := cfg.HeartbeatInterval + host.DrainTimeout + driver.SaveTimeout
	cfg.RebalanceTimeout = min(max(cfg.RebalanceTimeout, handover), longestTimeout)
	if err := s.guard.Run(host.Stop, func() error { return source.Run(ctx, cfg, host) }); err != nil {
		return fmt.Errorf("kafka: group %q: %w", cfg.Group, err)
	}
	return nil
}

// Close stops a Consume that still runs, as the end of its context would, and waits until it has left the group. A
// handler must not wait for it.
func (s *Source) Close() error {
	s.guard.Close()
	return nil
}
