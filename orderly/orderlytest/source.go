package orderlytest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// Kind says which broker a [Source] resembles. They differ in how far other keys get past a stuck one, and in what is
// handled again after a crash.
type Kind int

const (
	// Kafka saves which messages are done past an unfinished one, and can read a queue again.
	Kafka Kind = iota
	// RocketMQ saves one offset for each queue, and a message with no key waits for all before it.
	RocketMQ
	// RabbitMQ takes acks in any order, and lets each queue have Prefetch unacknowledged messages.
	RabbitMQ
)

// SourceConfig describes one member of a group. Group and Topics are required.
type SourceConfig struct {
	Group  string
	Topics []string
	// Start is where the group begins. The default is the oldest message.
	Start orderly.Start
	// StopAtEnd makes Consume return nil once the group has handled all that the topics hold.
	StopAtEnd bool

	// Like defaults to Kafka.
	Like Kind
	// Prefetch applies if Like is RabbitMQ. Default 1,000.
	Prefetch int

	Network Network
	// Session is how long a member keeps its queues while its Network fails. Default 10 s.
	Session time.Duration
}

// Source is an [orderly.Source]. Each call of Consume with it is one member of its group. A member that joins or leaves
// moves only the queues that must move.
type Source struct {
	broker   *Broker
	cfg      SourceConfig
	closed   context.Context
	close    context.CancelFunc
	attempts atomic.Int64
}

// NewSource returns a source. If cfg is wrong or a topic is missing, Consume returns at once and says so.
func (b *Broker) NewSource(cfg SourceConfig) *Source {
	cfg.Topics = slices.Compact(slices.Sorted(slices.Values(cfg.Topics)))
	cfg.Prefetch, cfg.Session = cmp.Or(cfg.Prefetch, 1000), cmp.Or(cfg.Session, 10*time.Second)
	s := &Source{broker: b, cfg: cfg}
	s.closed, s.close = context.WithCancel(context.Background())
	return s
}

func (c SourceConfig) check() error {
	switch {
	case c.Group == "":
		return errors.New("orderlytest: SourceConfig.Group is empty")
	case len(c.Topics) == 0:
		return errors.New("orderlytest: SourceConfig.Topics is empty")
	case c.Like < Kafka || c.Like > RabbitMQ:
		return fmt.Errorf("orderlytest: SourceConfig.Like is %d; use Kafka, RocketMQ or RabbitMQ", c.Like)
	case c.Prefetch < 0:
		return fmt.Errorf("orderlytest: SourceConfig.Prefetch is %d; it must not be negative", c.Prefetch)
	case c.Session < time.Millisecond:
		return fmt.Errorf("orderlytest: SourceConfig.Session is %v; it must be at least 1 ms", c.Session)
	}
	return nil
}

// Attempts returns how many messages have been through a handler, counting each try.
func (s *Source) Attempts() int { return int(s.attempts.Load()) }

// Close stops every Consume that uses the source. A Source holds nothing once they have returned.
func (s *Source) Close() error {
	s.close()
	return nil
}

// Run is for Consume to call.
func (s *Source) Run(ctx context.Context, host driver.Host) error {
	if err := s.cfg.check(); err != nil {
		return err
	}
	if s.closed.Err() != nil {
		return errors.New("orderlytest: the source is closed")
	}
	g, m, err := s.broker.newMember(s.cfg)
	if err != nil {
		return err
	}
	defer context.AfterFunc(s.closed, host.Stop)()
	c := &client{Source: s, host: host, group: g, member: m, leases: map[*grant]*lease{}, served: make(chan *grant, len(m.queues))}
	c.run(ctx)
	return nil
}

// client is the member's side of a group.
type client struct {
	*Source
	host   driver.Host
	group  *group
	member *member
	served chan *grant

	// These belong to the goroutine of run.
	leases     map[*grant]*lease
	released   []*grant // served, which the broker may not know yet
	lastAnswer time.Time
}

func (c *client) run(ctx context.Context) {
	tick := time.NewTicker(c.cfg.Session / 10)
	defer tick.Stop()
	for stop := ctx.Done(); ctx.Err() == nil || len(c.leases) > 0; {
		changed := locked(c.broker, c.group.changed.next)
		c.heartbeat(ctx)
		select {
		case grant := <-c.served:
			c.release(grant)
			for range len(c.served) {
				c.release(<-c.served)
			}
		case <-stop:
			stop = nil
		case <-changed:
		case <-tick.C:
		}
	}
	// If this is lost, the session runs out instead.
	_, _ = c.tell(ctx, func() assignment { c.group.leave(c.member); return assignment{} })
}

func (c *client) release(grant *grant) {
	delete(c.leases, grant)
	c.released = append(c.released, grant)
}

// tell outlasts ctx, since a member must stay in its group while it drains.
func (c *client) tell(ctx context.Context, serve func() assignment) (assignment, error) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), c.cfg.Session/4)
	defer cancel()
	return request(ctx, c.broker, c.cfg.Network, serve)
}

func (c *client) heartbeat(ctx context.Context) {
	began, released, leaving := time.Now(), c.released, ctx.Err() != nil
	answer, err := c.tell(ctx, func() assignment { return c.group.heartbeat(c.member, released, leaving) })
	c.host.Health(err)
	if err != nil {
		c.host.Logger.Warn("orderlytest: heartbeat failed; retrying", "group", c.cfg.Group, "error", err)
		// The next heartbeat could take until after the broker has given the queues away.
		if time.Since(c.lastAnswer) < c.cfg.Session/2 {
			return
		}
	} else {
		c.lastAnswer, c.released = began, nil
	}

	for grant, l := range c.leases {
		if keep, owned := answer.keep[grant]; !owned {
			l.lose()
		} else if !keep {
			l.revoke()
		}
	}
	for grant, keep := range answer.keep {
		switch {
		case c.leases[grant] != nil:
		case keep && ctx.Err() == nil:
			c.serve(grant)
		default:
			c.release(grant)
		}
	}
	if answer.atEnd && c.cfg.StopAtEnd {
		c.host.Stop()
	}
}

func (c *client) serve(grant *grant) {
	l, contract := newLease(c, grant)
	c.leases[grant] = l
	go func() {
		c.host.Serve(contract)
		c.served <- grant
	}()
}
