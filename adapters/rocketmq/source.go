package rocketmq

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/evenkeel/evenkeel/adapters/rocketmq/internal/allocation"
	"github.com/evenkeel/evenkeel/adapters/rocketmq/internal/cluster"
	"github.com/evenkeel/evenkeel/adapters/rocketmq/internal/source"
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

	// Group and Topics are required. The members that read a topic must filter it alike.
	Group  string
	Topics []string
	// Tags filters topics by expressions such as "created || paid". A topic that is not named has no filter.
	Tags map[string]string
	// SQL filters topics by SQL92 expressions over their headers, such as "region = 'eu'". The brokers need
	// enablePropertyFilter. A topic takes Tags or SQL, not both.
	SQL map[string]string
	// Start is where a group that has saved nothing begins. Default the oldest message, which is also where queues and
	// topics that come later begin.
	Start orderly.Start

	// Key, if set, gives each message's unit of order; see [MessageKeys]. It is passed the message with its sharding
	// key, which is the default, and is called from many goroutines at once. Without it, a message with no sharding
	// key keeps its place against all of its queue, since it may have been routed by a key that it does not carry.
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
	cfg   source.Config
	guard lifetime.Guard
}

var _ orderly.Source = (*Source)(nil)

// NewSource checks cfg. It does no I/O.
func NewSource(cfg SourceConfig) (*Source, error) {
	checked, err := cfg.check()
	if err != nil {
		return nil, fmt.Errorf("rocketmq: SourceConfig.%w", err)
	}
	return &Source{cfg: checked}, nil
}

func (c SourceConfig) check() (checked source.Config, err error) {
	checked = source.Config{
		Key: c.Key, Start: c.Start, Strategy: c.Strategy, Allocation: c.Allocation,
		LockTimeout: min(cmp.Or(c.LockTimeout, time.Minute), cluster.MaxDuration),
	}
	if c.Strategy == nil {
		checked.Strategy = allocate.Stable()
	}
	if _, err := allocation.New(checked.Strategy, checked.Allocation); err != nil {
		return checked, fmt.Errorf("Strategy or Allocation: %w", err)
	}
	switch checked.Cluster, err = c.Client.check(c.NameServers); {
	case err != nil:
		return checked, err
	case c.Broadcasting:
		return checked, errors.New("Broadcasting cannot keep order, since a queue's lock goes to one member of a group; " + //nolint:staticcheck // a field's name
			"give each instance a Group of its own instead, and each gets every message")
	case checked.LockTimeout < time.Second:
		return checked, fmt.Errorf("LockTimeout is %v; it must be at least 1s", c.LockTimeout)
	}
	if checked.Group, err = checked.Cluster.Qualify(strings.TrimSpace(c.Group), cluster.MaxGroupName); err != nil {
		return checked, fmt.Errorf("Group: %w", err) //nolint:staticcheck // a field's name
	}
	checked.Topics, err = source.ParseTopics(checked.Cluster, c.Topics, c.Tags, c.SQL)
	return checked, err
}

// Run implements [orderly.Source]. It returns an error if the cluster denies access before any broker has let it
// join, or if a broker refuses an SQL filter. A Source serves one call at a time.
func (s *Source) Run(ctx context.Context, host driver.Host) error {
	if err := s.guard.Run(host.Stop, func() error { return source.Run(ctx, s.cfg, host) }); err != nil {
		return fmt.Errorf("rocketmq: %w", err)
	}
	return nil
}

// Close stops a running Consume cleanly, and waits until the source has left its group.
func (s *Source) Close() error {
	s.guard.Close()
	return nil
}
