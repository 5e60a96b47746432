// Package group lets consumers find each other by heartbeats through the broker, and share out queues.
//
// Members may disagree for a moment about who owns a queue. Then both ask for it, and the later one waits until the
// earlier one has drained and closed its channel.
package group

import (
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"golang.org/x/time/rate"

	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/topology"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/transport"
	"github.com/evenkeel/evenkeel/core/allocate"
)

// inboxLength bounds the heartbeats that wait for a member that is frozen.
const inboxLength = 10_000

// Config holds a member's checked settings.
type Config struct {
	// Exchange carries the group's heartbeats.
	Exchange string
	ID       string
	Weight   int
	Strategy allocate.Strategy

	Timeout, Interval, WarmUp time.Duration
}

// Member is a membership for the life of one connection.
type Member struct {
	cfg    Config
	log    *slog.Logger
	conn   *transport.Conn
	inbox  <-chan amqp.Delivery
	sender *sender

	self  Heartbeat
	peers Peers
	// peerLog limits complaints about peers, which would otherwise come with every heartbeat.
	peerLog rate.Sometimes
}

// Join listens on conn, and dials a second connection to send on. shards gives the member's topics. The caller must
// call Close.
func Join(ctx context.Context, dialer *transport.Dialer, conn *transport.Conn, cfg Config, shards map[string]int, log *slog.Logger) (*Member, error) {
	m := &Member{
		cfg: cfg, log: log, conn: conn, peerLog: rate.Sometimes{Interval: time.Minute},
		self: Heartbeat{
			ID: cfg.ID, Session: rand.Text(), Timeout: cfg.Timeout.Milliseconds(),
			Strategy: cfg.Strategy.Name(), Weight: cfg.Weight, Shards: shards,
		},
	}
	var err error
	if m.inbox, err = m.openInbox(ctx); err != nil {
		return nil, err
	}
	if m.sender, err = openSender(ctx, dialer, cfg.Exchange, cfg.ID); err != nil {
		return nil, err
	}
	m.self.Started = time.Now().UnixMilli()
	return m, nil
}

// Leave says goodbye. It comes before the drain, so that the successors are already waiting when each channel closes.
func (m *Member) Leave() {
	m.self.Leaving = true
	m.sender.send(m.self)
	go func() {
		for range m.inbox { // the client would buffer them without limit
		}
	}()
}

// Close closes the second connection.
func (m *Member) Close() { m.sender.conn.Close() }

func (m *Member) openInbox(ctx context.Context) (<-chan amqp.Delivery, error) {
	name := topology.InboxQueue(m.self.Session)
	var inbox <-chan amqp.Delivery
	_, err := m.conn.Channel(ctx, func(ch *amqp.Channel) error {
		args := amqp.Table{amqp.QueueTypeArg: topology.Classic, amqp.QueueMaxLenArg: int32(inboxLength)}
		_, err := ch.QueueDeclare(name, false, true, true, false, args)
		if err != nil {
			return err
		}
		if err := ch.QueueBind(name, "", m.cfg.Exchange, false, nil); err != nil {
			return err
		}
		inbox, err = ch.Consume(name, "", true, false, false, false, nil)
		return err
	})
	if err != nil {
		return nil, topology.DeclareError("queue", name, err)
	}
	return inbox, nil
}

// Follow sends and hears heartbeats until ctx or a connection ends. It tells assign of the member's share, and of who
// the members are, whenever those may have changed.
func (m *Member) Follow(ctx context.Context, assign func(share []allocate.Queue, members []string)) error {
	ticker := time.NewTicker(m.cfg.Interval)
	defer ticker.Stop()
	warm := time.After(m.cfg.WarmUp)
	// Peers answer a new member at once, so a short wait is enough to learn of them. Changes are gathered for as long,
	// which keeps a large group from planning once for every member.
	gather := min(m.cfg.Interval/10, 100*time.Millisecond)
	replan := time.After(gather)
	var expiry, answer <-chan time.Time
	m.sender.send(m.self)
	for {
		changed := false
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-m.sender.closed:
			return m.sender.err()
		case <-ticker.C:
			m.sender.sendUnlessBlocked(m.self)
		case <-answer:
			answer = nil
			m.sender.sendUnlessBlocked(m.self)
		case <-warm:
			m.self.Warm, changed = true, true
			m.sender.send(m.self)
		case d, ok := <-m.inbox:
			if !ok {
				return m.inboxError()
			}
			var isNew bool
			if changed, isNew = m.record(d.Body); isNew && answer == nil {
				answer = time.After(gather / 4)
			}
			if isNew {
				expiry = time.After(0)
			}
		case <-expiry:
			var next time.Time
			if changed, next = m.peers.Expire(time.Now()); !next.IsZero() {
				expiry = time.After(time.Until(next))
			}
		case <-replan:
			replan = nil
			share, members, err := m.peers.Share(m.self, m.cfg.Strategy)
			if err != nil {
				m.log.Warn("rabbit: the strategy is not followed", "error", err)
			}
			assign(share, members)
		}
		if changed && replan == nil {
			replan = time.After(gather)
		}
	}
}

func (m *Member) inboxError() error {
	if m.conn.IsClosed() {
		<-m.conn.Done()
		return m.conn.Err()
	}
	return errors.New("the member's queue for heartbeats was deleted")
}

func (m *Member) record(body []byte) (changed, isNew bool) {
	beat, err := Decode(body)
	switch {
	case err != nil:
		m.peerLog.Do(func() { m.log.Warn("rabbit: ignoring a heartbeat that cannot be read", "error", err) })
		return false, false
	case beat.Session == m.self.Session:
		return false, false
	case beat.ID == m.self.ID && !beat.Leaving:
		m.peerLog.Do(func() { m.log.Warn("rabbit: another member has this MemberID, so the two get one share") })
	}
	return m.peers.Record(beat, time.Now())
}
