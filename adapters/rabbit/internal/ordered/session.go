// Package ordered consumes queues that each have one consumer at a time: a group's shards, or the user's own queues.
package ordered

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/group"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/subscription"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/topology"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/transport"
	"github.com/evenkeel/evenkeel/core/allocate"
	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// Config holds the checked settings that both kinds of source have.
type Config struct {
	Dialer *transport.Dialer
	// Member has no Exchange for a source that is in no group.
	Member     group.Config
	AckTimeout time.Duration
	Stated     topology.Stated
}

// kind is what differs between shards and the user's queues.
type kind interface {
	// prepare readies a new connection, and returns how many queues each topic has.
	prepare(ctx context.Context, s *session) (map[string]int, error)
	// subscriber returns a function that consumes q until ctx or one subscription ends. That is called again after an
	// error, and calls subscribed whenever nothing is wrong.
	subscriber(ctx context.Context, s *session, q allocate.Queue, subscribed func()) func() error
}

// session is the life of one connection.
type session struct {
	Config
	kind   kind
	host   driver.Host
	conn   *transport.Conn
	budget subscription.Budget

	stopping func() bool // Consume has been told to stop
	fail     context.CancelCauseFunc

	owned   []allocate.Queue
	claims  map[allocate.Queue]*claim // the latest of each queue, ended ones too
	running sync.WaitGroup

	mu      sync.Mutex
	faults  map[allocate.Queue]error // of the queues that cannot be subscribed to; nil once the session is ending
	unclean error                    // a final fault of some queue, which outranks the end of the connection
}

// claim is the wish to consume one queue.
type claim struct {
	revoke  context.CancelFunc
	revoked bool
	done    chan struct{}
}

func run(ctx context.Context, host driver.Host, cfg Config, k kind) error {
	event := "rabbit: reconnecting"
	if cfg.Member.Exchange != "" {
		event = "rabbit: out of the group; reconnecting"
	}
	return subscription.Repeat(ctx, host.Logger, event, host.Health, func() error {
		s := &session{
			Config: cfg, kind: k, host: host, stopping: func() bool { return ctx.Err() != nil },
			claims: map[allocate.Queue]*claim{}, faults: map[allocate.Queue]error{},
		}
		return s.run(ctx)
	})
}

func (s *session) run(ctx context.Context) (err error) {
	// The broker gives up after two to three silent periods, and only then can a standby take over.
	if s.conn, err = s.Dialer.DialWatched(ctx, "evenkeel source "+s.Member.ID, max(s.Member.Timeout/3, time.Second)); err != nil {
		return err
	}
	defer s.conn.Close()
	defer s.Dialer.Avoid(s.conn)
	topics, err := s.kind.prepare(ctx, s)
	if err != nil {
		return err
	}
	follow, leave := s.followAlone(topics), func() {}
	if s.Member.Exchange != "" {
		member, err := group.Join(ctx, s.Dialer, s.conn, s.Member, topics, s.host.Logger)
		if err != nil {
			return err
		}
		defer member.Close()
		follow, leave = member.Follow, member.Leave
	}
	s.host.Logger.Info("rabbit: connected", "broker", s.conn.Address)
	s.host.Health(nil)

	var live context.Context
	live, s.fail = context.WithCancelCause(ctx)
	s.fail(follow(live, func(share []allocate.Queue, members []string) { s.assign(live, share, members) }))
	s.mu.Lock()
	if s.faults = nil; !s.stopping() {
		s.host.Health(context.Cause(live))
	}
	s.mu.Unlock()
	leave()
	s.running.Wait()
	if s.unclean != nil {
		return s.unclean
	}
	return context.Cause(live)
}

// followAlone stands in for [group.Member.Follow] where there is no group.
func (s *session) followAlone(topics map[string]int) func(context.Context, func([]allocate.Queue, []string)) error {
	return func(ctx context.Context, assign func([]allocate.Queue, []string)) error {
		var all []allocate.Queue
		for _, topic := range slices.Sorted(maps.Keys(topics)) {
			all = append(all, allocate.Queue{Topic: topic})
		}
		assign(all, nil)
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-s.conn.Done():
			return s.conn.Err()
		}
	}
}

func (s *session) assign(ctx context.Context, share []allocate.Queue, members []string) {
	if slices.Equal(share, s.owned) {
		return
	}
	names, keep := make([]string, len(share)), map[allocate.Queue]bool{}
	for i, q := range share {
		names[i], keep[q] = driver.Queue{Topic: q.Topic, ID: q.ID}.String(), true
	}
	s.host.Logger.Info("rabbit: assigned", "queues", names, "members", members)
	for _, q := range s.owned {
		if c := s.claims[q]; !keep[q] {
			c.revoked = true
			c.revoke()
		}
	}
	for _, q := range share {
		previous := s.claims[q]
		if previous != nil && !previous.revoked {
			continue
		}
		ctx, revoke := context.WithCancel(ctx)
		c := &claim{revoke: revoke, done: make(chan struct{})}
		s.claims[q] = c
		s.running.Go(func() {
			defer close(c.done)
			if previous != nil {
				<-previous.done
			}
			s.ended(s.consume(ctx, q))
		})
	}
	s.owned = share
}

// consume keeps a subscription to the queue until ctx ends.
func (s *session) consume(ctx context.Context, q allocate.Queue) error {
	defer s.setFault(q, nil)
	attempt := s.kind.subscriber(ctx, s, q, func() { s.setFault(q, nil) })
	return subscription.Repeat(ctx, s.host.Logger, "rabbit: subscribing again", func(err error) { s.setFault(q, err) }, func() error {
		switch err := attempt(); {
		case err == nil, retry.IsFinal(err), errors.Is(err, subscription.ErrUnconfirmed):
			return err
		case s.conn.IsClosed():
			<-ctx.Done() // the session ends too, and reports it once for all queues
			return nil
		case errors.Is(err, amqp.ErrChannelMax):
			return retry.Final(fmt.Errorf("each queue takes a channel, so raise the broker's channel_max: %w", err))
		default:
			return transport.FinalIfRefused(err)
		}
	})
}

func (s *session) ended(err error) {
	unconfirmed := errors.Is(err, subscription.ErrUnconfirmed) && !errors.Is(err, subscription.ErrDeliveryLimit)
	switch {
	case err == nil:
	case unconfirmed && !s.stopping():
		s.host.Logger.Warn("rabbit: the handover was not clean", "error", err)
	default:
		s.mu.Lock()
		s.unclean = err
		s.mu.Unlock()
		s.fail(err)
	}
}

// setFault keeps the host's health in line with the queues that the member should have but cannot subscribe to.
func (s *session) setFault(q allocate.Queue, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.faults == nil || err == nil && s.faults[q] == nil {
		return
	}
	if s.faults[q] = err; err == nil {
		delete(s.faults, q)
	}
	for _, err = range s.faults {
		break
	}
	s.host.Health(err)
}
