package kafka

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/segmentio/kafka-go/sasl"

	"github.com/evenkeel/evenkeel/adapters/kafka/internal/wire"
	"github.com/evenkeel/evenkeel/core/allocate"
)

// SourceConfig describes a [Source]. Brokers, Group and Topics are required.
type SourceConfig struct {
	// Brokers lists some of the cluster's brokers, as host:port.
	Brokers []string
	Group   string
	Topics  []string

	// Strategy spreads the partitions over the group. Default allocate.Sticky().
	Strategy allocate.Strategy
	// Zone and Weight describe this member to the strategy; see [BalancerConfig].
	Zone   string
	Weight int

	// SessionTimeout is how long the group waits for a silent member. Default 30 s.
	SessionTimeout time.Duration
	// HeartbeatInterval is also how soon a rebalance is noticed. Default 1 s, or a third of SessionTimeout if less.
	HeartbeatInterval time.Duration
	// RebalanceTimeout is how long the group waits for a member to drain. It must be above the consumer's DrainTimeout.
	// Default 60 s.
	RebalanceTimeout time.Duration

	// TLS and SASL are for secure clusters.
	TLS  *tls.Config
	SASL sasl.Mechanism
	// ClientID is the name that brokers log and apply quotas to. Default "evenkeel".
	ClientID string
	// Dial replaces the plain TCP dialer.
	Dial DialFunc
}

// longestTimeout is what the protocol's 32 bits of milliseconds can hold.
const longestTimeout = (math.MaxInt32 - 1) * time.Millisecond

func (c SourceConfig) withDefaults() (SourceConfig, error) {
	var err error
	if c.Brokers, err = wire.Addresses(c.Brokers); err != nil {
		return c, fmt.Errorf("kafka: SourceConfig.Brokers: %w", err)
	}
	if c.Group = strings.TrimSpace(c.Group); c.Group == "" {
		return c, errors.New("kafka: SourceConfig.Group is empty")
	}
	if len(c.Group) > math.MaxInt16 {
		return c, fmt.Errorf("kafka: SourceConfig.Group has more than %d bytes", math.MaxInt16)
	}
	if len(c.Topics) == 0 {
		return c, errors.New("kafka: SourceConfig.Topics is empty")
	}
	c.Topics = slices.Clone(c.Topics)
	for i := range c.Topics {
		c.Topics[i] = strings.TrimSpace(c.Topics[i])
		if err := checkTopicName(c.Topics[i]); err != nil {
			return c, fmt.Errorf("kafka: SourceConfig.Topics: %w", err)
		}
	}
	slices.Sort(c.Topics)
	c.Topics = slices.Compact(c.Topics)

	if c.Strategy == nil {
		c.Strategy = allocate.Sticky()
	}
	if c.Weight < 0 || c.Weight > allocate.MaxWeight {
		return c, fmt.Errorf("kafka: SourceConfig.Weight is %d; it must be from 0 to %d", c.Weight, allocate.MaxWeight)
	}
	c.SessionTimeout = cmp.Or(c.SessionTimeout, 30*time.Second)
	c.HeartbeatInterval = cmp.Or(c.HeartbeatInterval, min(time.Second, c.SessionTimeout/3))
	c.RebalanceTimeout = cmp.Or(c.RebalanceTimeout, time.Minute)
	err = cmp.Or(checkTimeout("SessionTimeout", c.SessionTimeout), checkTimeout("HeartbeatInterval", c.HeartbeatInterval),
		checkTimeout("RebalanceTimeout", c.RebalanceTimeout))
	if err == nil && c.HeartbeatInterval >= c.SessionTimeout {
		err = fmt.Errorf("kafka: SourceConfig.HeartbeatInterval (%v) is not below SessionTimeout (%v)", c.HeartbeatInterval, c.SessionTimeout)
	}
	return c, err
}

func checkTimeout(field string, d time.Duration) error {
	if d < time.Millisecond || d > longestTimeout {
		return fmt.Errorf("kafka: SourceConfig.%s is %v; it must be from 1ms to 24 days", field, d)
	}
	return nil
}

var legalTopicName = regexp.MustCompile(`^[a-zA-Z0-9._-]{1,249}$`)

func checkTopicName(name string) error {
	if !legalTopicName.MatchString(name) || name == "." || name == ".." {
		return fmt.Errorf("%.300q is not a topic name, which has 1 to 249 letters, digits, dots, dashes and underscores", name)
	}
	return nil
}

func (c SourceConfig) wire() wire.Config {
	return wire.Config{Brokers: c.Brokers, TLS: c.TLS, SASL: c.SASL, ClientID: c.ClientID, Dial: c.Dial}
}
