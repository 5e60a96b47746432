package kafka

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/evenkeel/evenkeel/orderly"
)

// Source is a member of a Kafka consumer group, for [orderly.Consume]. A new group starts at the oldest message.
type Source struct {
	cfg SourceConfig

	life context.Context
	end  context.CancelFunc
	// running is held by Run, so that Close can wait for it.
	running sync.Mutex
}

var errSourceClosed = errors.New("kafka: the source is closed")

// NewSource checks the configuration. It connects to nothing: the Source is in its group only while Consume runs.
func NewSource(cfg SourceConfig) (*Source, error) {
	cfg, err := cfg.withDefaults()
	if err != nil {
		return nil, err
	}
	s := &Source{cfg: cfg}
	s.life, s.end = context.WithCancel(context.Background())
	return s, nil
}

// Run is for Consume to call. One call at a time may run.
func (s *Source) Run(ctx context.Context, host orderly.Host) error {
	if host.DrainTimeout >= s.cfg.RebalanceTimeout {
		return fmt.Errorf("kafka: ConsumerConfig.DrainTimeout (%v) is not below SourceConfig.RebalanceTimeout (%v), "+
			"so the group would move on during a drain", host.DrainTimeout, s.cfg.RebalanceTimeout)
	}
	if s.life.Err() != nil {
		return errSourceClosed
	}
	if !s.running.TryLock() {
		return errors.New("kafka: the source is in use; give each Consume its own")
	}
	defer s.running.Unlock()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	defer context.AfterFunc(s.life, stop)()
	if err := runMember(ctx, s.cfg, host); err != nil {
		return fmt.Errorf("kafka: group %q: %w", s.cfg.Group, err)
	}
	return nil
}

// Close stops a Consume that still runs, as the end of its context would, and waits until it has left the group.
func (s *Source) Close() error {
	s.end()
	s.running.Lock()
	defer s.running.Unlock()
	return nil
}
