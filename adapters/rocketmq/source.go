package rocketmq

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/evenkeel/evenkeel/core/allocate"
	"github.com/evenkeel/evenkeel/internal/lifetime"
	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// SourceConfig configures a [Source].
type SourceConfig struct {
	// NameServers lists at least one host:port.
	NameServers []string
	Client      ClientConfig

	// Group and Topics are required. RocketMQ needs every member of a group to have the same topics and tags.
	Group  string
	Topics []string
	// Tags filters topics by expressions such as "created || paid". A topic that is not named has no filter.
	Tags map[string]string

	// Key, if set, gives each message's unit of order; see [MessageKeys]. It is passed the message with its sharding
	// key, which is the default, and is called from many goroutines at once.
	Key func(orderly.Message) []byte

	// Strategy divides the queues among the members, and must need no history. Default allocate.Stable().
	Strategy allocate.Strategy
	// Allocation holds this member's zone and weight, and the strategy to use beside members that run another.
	// Its Logger defaults to the consumer's.
	Allocation StrategyConfig

	// LockTimeout is how long brokers keep a lock that is not renewed: their system property
	// rocketmq.broker.rebalance.lockMaxLiveTime. A lock is trusted for half as long. Default 60 s.
	LockTimeout time.Duration

	// Broadcasting is refused, because locks and saved offsets belong to a whole group.
	Broadcasting bool
}

// Source consumes topics for [orderly.Consume], as one member of a group in clustering mode.
type Source struct {
	cfg     SourceConfig // with its defaults
	cluster cluster
	// group and the keys of topics are the names that brokers know.
	group  string
	topics map[string]*subscription

	guard lifetime.Guard
}

// subscription is one topic as the user named it.
type subscription struct {
	topic string
	tags  []string
	// retries marks the group's retry topic. We never send to it, but stock members may, and they count on every
	// member to read its share.
	retries bool
}

var _ orderly.Source = (*Source)(nil)

// NewSource checks cfg. It does no I/O.
func NewSource(cfg SourceConfig) (*Source, error) {
	if cfg.Strategy == nil {
		cfg.Strategy = allocate.Stable()
	}
	if _, err := NewStrategy(cfg.Strategy, cfg.Allocation); err != nil {
		return nil, fmt.Errorf("rocketmq: SourceConfig.Strategy or Allocation: %w", err)
	}
	cluster, err := newCluster(cfg.NameServers, cfg.Client)
	cfg.LockTimeout = cmp.Or(cfg.LockTimeout, time.Minute)
	switch {
	case err != nil:
		return nil, fmt.Errorf("rocketmq: SourceConfig.%w", err)
	case cfg.Broadcasting:
		return nil, errors.New("rocketmq: SourceConfig.Broadcasting cannot keep order, since a queue's lock goes to one member of a group; " +
			"give each instance a Group of its own instead, and each gets every message")
	case cfg.LockTimeout < time.Second:
		return nil, fmt.Errorf("rocketmq: SourceConfig.LockTimeout is %v; it must be at least 1s", cfg.LockTimeout)
	case len(cfg.Topics) == 0:
		return nil, errors.New("rocketmq: SourceConfig.Topics is empty")
	}
	s := &Source{cfg: cfg, cluster: cluster, topics: map[string]*subscription{}}
	if s.group, err = cluster.qualify(strings.TrimSpace(cfg.Group), maxGroupName); err != nil {
		return nil, fmt.Errorf("rocketmq: SourceConfig.Group: %w", err)
	}
	for _, topic := range cfg.Topics {
		topic = strings.TrimSpace(topic)
		name, err := cluster.qualify(topic, maxTopicName)
		if err != nil {
			return nil, fmt.Errorf("rocketmq: SourceConfig.Topics: %w", err)
		}
		s.topics[name] = &subscription{topic: topic}
	}
	for topic, expression := range cfg.Tags {
		name, _ := cluster.qualify(strings.TrimSpace(topic), maxTopicName)
		if s.topics[name] == nil {
			return nil, fmt.Errorf("rocketmq: SourceConfig.Tags names %q, which is not in Topics", topic)
		}
		if s.topics[name].tags, err = parseTags(expression); err != nil {
			return nil, fmt.Errorf("rocketmq: SourceConfig.Tags[%q]: %w", topic, err)
		}
	}
	s.topics[retryPrefix+s.group] = &subscription{topic: retryPrefix + cluster.unqualify(s.group), retries: true}
	return s, nil
}

// parseTags returns no tags for an expression that matches everything.
func parseTags(expression string) ([]string, error) {
	if expression = strings.TrimSpace(expression); expression == "" || expression == "*" {
		return nil, nil
	}
	var tags []string
	for tag := range strings.SplitSeq(expression, "||") {
		// A mistyped expression would match nothing, and the group would move past every message.
		if tag = strings.TrimSpace(tag); tag == "*" || strings.Contains(tag, "|") || !fitsProperty([]byte(tag)) {
			return nil, fmt.Errorf(`%q is neither "*" nor tags joined by "||"`, expression)
		}
		tags = append(tags, tag)
	}
	slices.Sort(tags)
	return slices.Compact(tags), nil
}

// Run implements [orderly.Source]. It returns an error if the cluster denies access before any broker has let it
// join. A Source serves one call at a time.
func (s *Source) Run(ctx context.Context, host driver.Host) error {
	err := s.guard.Run(host.Stop, func() error {
		m, err := newMember(s, host)
		if err != nil {
			return err
		}
		return m.run(ctx)
	})
	if err != nil {
		return fmt.Errorf("rocketmq: %w", err)
	}
	return nil
}

// Close stops a running Consume cleanly, and waits until the source has left its group.
func (s *Source) Close() error {
	s.guard.Close()
	return nil
}
