package kafka

import (
	"context"
	"fmt"

	"github.com/evenkeel/evenkeel/internal/lifetime"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// Source is a member of a Kafka consumer group, for [orderly.Consume]. A new group starts at the oldest message.
type Source struct {
	cfg   SourceConfig
	guard lifetime.Guard
}

// NewSource checks the configuration. It connects to nothing: the Source is in its group only while Consume runs.
func NewSource(cfg SourceConfig) (*Source, error) {
	cfg, err := cfg.withDefaults()
	if err != nil {
		return nil, err
	}
	return &Source{cfg: cfg}, nil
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
	if err := s.guard.Run(host.Stop, func() error { return runMember(ctx, cfg, host) }); err != nil {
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
