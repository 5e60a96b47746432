package rabbit

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"golang.org/x/time/rate"

	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/feed"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/link"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/roster"
	"github.com/evenkeel/evenkeel/core/allocate"
	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// inboxLength bounds the beats that wait for a member that is frozen.
const inboxLength = 10_000

// session is a Source's membership for the life of one connection.
//
// Members may disagree for a moment about who owns a shard. Then both subscribe, and the queue keeps the later one
// waiting until the earlier one has drained and closed its channel.
type session struct {
	*Source
	host   driver.Host
	conn   *link.Conn
	layout layout
	beacon *beacon

	self   roster.Beat
	roster roster.Roster
	// peerLog limits complaints about peers, which would otherwise come with every beat.
	peerLog rate.Sometimes

	owned   []allocate.Queue
	claims  map[allocate.Queue]*claim // the latest of each shard, ended ones too
	running sync.WaitGroup
	fail    context.CancelCauseFunc
	stop    context.Context
	unclean atomic.Pointer[error] // what spoiled the stop
}

// claim is the wish to consume one shard.
type claim struct {
	ctx    context.Context
	revoke context.CancelFunc
	done   chan struct{}
}

// join takes part in the group until ctx ends or a connection does.
func (s *Source) join(ctx context.Context, host driver.Host) error {
	// The broker gives up after two to three silent periods, and only then can a standby take over.
	conn, err := s.dialer.DialWatched(ctx, "evenkeel source "+s.cfg.MemberID, max(s.cfg.HeartbeatTimeout/3, time.Second))
	if err != nil {
		return err
	}
	defer conn.Close()
	defer s.dialer.Avoid(conn)
	declared, err := s.blueprint.declare(ctx, conn)
	if err == nil || declared.incomplete {
		s.blueprint.found = declared
	}
	if err != nil && !declared.incomplete {
		return err
	}
	m := &session{
		Source: s, host: host, conn: conn, layout: declared, stop: ctx,
		claims: map[allocate.Queue]*claim{}, peerLog: rate.Sometimes{Interval: time.Minute},
		self: roster.Beat{
			ID: s.cfg.MemberID, Session: rand.Text(), Timeout: s.cfg.HeartbeatTimeout.Milliseconds(),
			Strategy: s.cfg.Strategy.Name(), Weight: s.cfg.Weight, Shards: declared.shards,
		},
	}
	inbox, err := m.openInbox(ctx)
	if err != nil {
		return err
	}
	if m.beacon, err = openBeacon(ctx, s.dialer, s.cfg.Group, s.cfg.MemberID); err != nil {
		return err
	}
	defer m.beacon.conn.Close()
	host.Logger.Info("rabbit: connected", "broker", conn.Address)

	live, fail := context.WithCancelCause(ctx)
	m.fail = fail
	m.self.Started = time.Now().UnixMilli()
	fail(m.follow(live, inbox))
	// Said before the drain, so that the successors are already waiting when each channel closes.
	m.self.Leaving = true
	m.beacon.send(m.self)
	go func() {
		for range inbox { // the client would buffer them without limit
		}
	}()
	m.running.Wait()
	if unclean := m.unclean.Load(); unclean != nil {
		return *unclean
	}
	return context.Cause(live)
}

func (m *session) openInbox(ctx context.Context) (<-chan amqp.Delivery, error) {
	name := inboxQueue(m.self.Session)
	var inbox <-chan amqp.Delivery
	_, err := m.conn.Channel(ctx, func(ch *amqp.Channel) error {
		args := amqp.Table{amqp.QueueTypeArg: string(Classic), amqp.QueueMaxLenArg: int32(inboxLength)}
		_, err := ch.QueueDeclare(name, false, true, true, false, args)
		if err != nil {
			return err
		}
		if err := ch.QueueBind(name, "", groupExchange(m.cfg.Group), false, nil); err != nil {
			return err
		}
		inbox, err = ch.Consume(name, "", true, false, false, false, nil)
		return err
	})
	if err != nil {
		return nil, declareError("queue", name, err)
	}
	return inbox, nil
}

// follow sends and hears beats, and keeps the claims in line with them.
func (m *session) follow(ctx context.Context, inbox <-chan amqp.Delivery) error {
	ticker := time.NewTicker(m.cfg.HeartbeatInterval)
	defer ticker.Stop()
	warm := time.After(m.cfg.WarmUp)
	// Peers answer a stranger at once, so a short wait is enough to learn of them. Changes are gathered for as long,
	// which keeps a large group from planning once for every member.
	gather := min(m.cfg.HeartbeatInterval/10, 100*time.Millisecond)
	replan := time.After(gather)
	var expiry, greet <-chan time.Time
	m.beacon.send(m.self)
	for {
		changed := false
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-m.beacon.closed:
			return m.beacon.err()
		case <-ticker.C:
			m.beacon.sendUnlessBlocked(m.self)
		case <-greet:
			greet = nil
			m.beacon.sendUnlessBlocked(m.self)
		case <-warm:
			m.self.Warm, changed = true, true
			m.beacon.send(m.self)
		case d, ok := <-inbox:
			if !ok {
				return m.inboxError()
			}
			var stranger bool
			if changed, stranger = m.hear(d.Body); stranger && greet == nil {
				greet = time.After(gather / 4)
			}
			if stranger {
				expiry = time.After(0)
			}
		case <-expiry:
			var next time.Time
			if changed, next = m.roster.Expire(time.Now()); !next.IsZero() {
				expiry = time.After(time.Until(next))
			}
		case <-replan:
			replan = nil
			m.rebalance(ctx)
		}
		if changed && replan == nil {
			replan = time.After(gather)
		}
	}
}

func (m *session) inboxError() error {
	if m.conn.IsClosed() {
		<-m.conn.Done()
		return m.conn.Err()
	}
	return errors.New("the member's queue for heartbeats was deleted")
}

func (m *session) hear(body []byte) (changed, stranger bool) {
	beat, err := roster.Decode(body)
	switch {
	case err != nil:
		m.peerLog.Do(func() { m.host.Logger.Warn("rabbit: ignoring a heartbeat that cannot be read", "error", err) })
		return false, false
	case beat.Session == m.self.Session:
		return false, false
	case beat.ID == m.self.ID && !beat.Leaving:
		m.peerLog.Do(func() { m.host.Logger.Warn("rabbit: another member has this MemberID, so the two get one share") })
	}
	return m.roster.Hear(beat, time.Now())
}

func (m *session) rebalance(ctx context.Context) {
	share, members, err := m.roster.Share(m.self, m.cfg.Strategy)
	if err != nil {
		m.host.Logger.Warn("rabbit: the strategy is not followed", "error", err)
	}
	if slices.Equal(share, m.owned) {
		return
	}
	names, keep := make([]string, len(share)), map[allocate.Queue]bool{}
	for i, q := range share {
		names[i], keep[q] = orderly.Queue{Topic: q.Topic, ID: q.ID}.String(), true
	}
	m.host.Logger.Info("rabbit: assigned", "shards", names, "members", members)
	for _, q := range m.owned {
		if !keep[q] {
			m.claims[q].revoke()
		}
	}
	for _, q := range share {
		previous := m.claims[q]
		if previous != nil && previous.ctx.Err() == nil {
			continue
		}
		c := &claim{done: make(chan struct{})}
		c.ctx, c.revoke = context.WithCancel(ctx)
		m.claims[q] = c
		m.running.Go(func() {
			defer close(c.done)
			if previous != nil {
				<-previous.done
			}
			switch err := m.consume(c, q); {
			case err == nil:
			case !errors.Is(err, feed.ErrUnconfirmed):
				m.fail(err)
			case m.stop.Err() != nil:
				m.unclean.Store(&err)
			default:
				m.host.Logger.Warn("rabbit: the handover was not clean", "error", err)
			}
		})
	}
	m.owned = share
}

// consume keeps a subscription to the shard until the claim ends.
func (m *session) consume(c *claim, q allocate.Queue) error {
	spec := feed.Spec{
		Name: shardQueue(q.Topic, m.cfg.Group, q.ID), Queue: orderly.Queue{Topic: q.Topic, ID: q.ID}, Exclusive: true,
		Window: m.layout.prefetch, AckTimeout: m.cfg.AckTimeout, Decode: decodeShard,
	}
	// A queue that exists may yet be unbound, so only a whole declaration clears this.
	undeclared := m.layout.incomplete
	attempt := func() error {
		if undeclared {
			if err := m.layout.redeclare(c.ctx, m.conn, m.cfg.Group, q.Topic, q.ID); err != nil {
				return err
			}
		}
		f, err := feed.Open(c.ctx, m.conn, spec)
		if undeclared = link.Code(err) == amqp.NotFound; err != nil {
			return err
		}
		return f.Serve(c.ctx, m.host)
	}
	return persist(c.ctx, m.host.Logger, "rabbit: subscribing again", func() error {
		err := attempt()
		if err != nil && m.conn.IsClosed() && !errors.Is(err, feed.ErrUnconfirmed) {
			<-c.ctx.Done() // the session ends too, and reports it once for all shards
			return nil
		}
		if errors.Is(err, amqp.ErrChannelMax) {
			return link.Final(fmt.Errorf("each shard takes a channel, so raise the broker's channel_max: %w", err))
		}
		return finalIfRefused(err)
	})
}
