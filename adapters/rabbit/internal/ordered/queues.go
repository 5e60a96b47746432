package ordered

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"golang.org/x/time/rate"

	"github.com/evenkeel/evenkeel/adapters/internal/membership"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/codec"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/subscription"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/topology"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/transport"
	"github.com/evenkeel/evenkeel/core/allocate"
	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// Queues describes the user's own queues.
type Queues struct {
	Names    []string
	Prefetch int
	// Key is nil for the routing key.
	Key func(amqp.Delivery) []byte
}

// RunQueues consumes the queues, or the member's share of them, until ctx ends.
func RunQueues(ctx context.Context, host driver.Host, cfg Config, queues Queues) error {
	k := userQueues{}
	for _, name := range queues.Names {
		k[name] = &userQueue{
			Queues: queues, name: name, log: host.Logger.With("queue", name),
			warnWaiting: rate.Sometimes{Interval: time.Minute}, warnLimit: rate.Sometimes{Interval: time.Minute},
		}
	}
	return run(ctx, host, cfg, k)
}

type userQueues map[string]*userQueue

// userQueue is what lasts of one queue across connections.
type userQueue struct {
	Queues
	name string
	log  *slog.Logger
	// found says that the queue has existed, so its absence may pass.
	found atomic.Bool

	warnAtStart, warnOneKey sync.Once
	warnWaiting, warnLimit  rate.Sometimes
}

func (k userQueues) prepare(ctx context.Context, s *session) (map[string]int, error) {
	topics := map[string]int{}
	for name, q := range k {
		// A member checks the queues of others too, so that a mistake shows at the start and not at a rebalance.
		if topics[name] = 1; s.Member.Exchange != "" && !q.found.Load() {
			if _, err := q.inspect(ctx, s); retry.IsFinal(err) {
				return nil, err
			}
		}
	}
	if s.Member.Exchange == "" {
		return topics, nil
	}
	return topics, topology.DeclareError("exchange", s.Member.Exchange, s.conn.Try(ctx, func(ch *amqp.Channel) error {
		return ch.ExchangeDeclare(s.Member.Exchange, amqp.ExchangeFanout, false, true, false, false, nil)
	}))
}

func (k userQueues) subscriber(ctx context.Context, s *session, q allocate.Queue, subscribed func()) func() error {
	return func() error { return k[q.Topic].consume(ctx, s, subscribed) }
}

func (u *userQueue) inspect(ctx context.Context, s *session) (topology.Queue, error) {
	q, err := topology.Inspect(ctx, s.conn, u.name)
	switch {
	case !u.found.Load() && topology.IsMissing(err), transport.Code(err) == amqp.ResourceLocked:
		return q, retry.Final(err)
	case err != nil:
		return q, err
	case q.AutoDelete:
		return q, retry.Final(fmt.Errorf("queue %q is auto-delete, so the broker would delete its messages at every stop and reconnect; use one that is not", u.name))
	}
	u.found.Store(true)
	q = q.With(s.Stated)
	u.warnAtStart.Do(func() {
		if q.LogUnknown(u.log); q.Drops() {
			u.log.Warn("rabbit: the queue has a delivery limit and shows no dead-letter exchange, so the broker drops a message that enough restarts give back; "+
				"give it one, or raise the limit", "limit", q.DeliveryLimit)
		}
	})
	return q, nil
}

func (u *userQueue) consume(ctx context.Context, s *session, subscribed func()) error {
	q, err := u.inspect(ctx, s)
	if err != nil {
		return err
	}
	subscribed() // a standby is healthy
	sub, err := u.open(ctx, s, q)
	if err != nil {
		return err
	}
	u.log.Info("rabbit: subscribed")
	err = sub.Serve(ctx, nil)
	// A lost connection ends ctx too, and the next session would subscribe again. A stop or a handover only cancels it.
	cause := cmp.Or(err, context.Cause(ctx))
	if cause == nil || s.stopping() || errors.Is(cause, context.Canceled) {
		return err
	}
	// One lost connection is no reason to stop, unless the next would drop the message.
	if most := sub.MostReturns(); q.Drops() && q.NearLimit(most) && most >= max(min(2, q.DeliveryLimit), 1) {
		return retry.Final(fmt.Errorf("%w: queue %q has had it back %d times, and its delivery limit is %d; mend the handler, give the queue a dead-letter exchange, or raise the limit: %w",
			subscription.ErrDeliveryLimit, u.name, most, q.DeliveryLimit, cause))
	}
	return err
}

// open subscribes once no other consumer can run beside this one.
func (u *userQueue) open(ctx context.Context, s *session, q topology.Queue) (*subscription.Subscription, error) {
	spec := subscription.Spec{
		Queue: q, As: driver.Queue{Topic: u.name}, Prefetch: u.Prefetch, AckTimeout: s.AckTimeout, Budget: &s.budget, Decode: u.decode,
		Alone: !q.SingleActive, Exclusive: !q.SingleActive && q.Type != topology.Quorum, // which ignores it
		Arrived: func(returns int64) {
			if q.Drops() && q.NearLimit(returns) {
				u.warnLimit.Do(func() {
					u.log.Error("rabbit: a message keeps coming back, and the broker drops it at the delivery limit", "returns", returns, "limit", q.DeliveryLimit)
				})
			}
		},
	}
	// In a group, the last owner may take until then to drain.
	quietUntil := time.Now()
	if s.Member.Exchange != "" {
		quietUntil = quietUntil.Add(s.host.DrainTimeout)
	}
	refusals := 0
	for pause := retry.New(retry.DefaultMin, time.Second); ; {
		free, err := u.isFree(ctx, s, spec)
		if err != nil {
			return nil, err
		}
		if free {
			sub, err := subscription.Open(ctx, s.conn, s.host, spec)
			if !inExclusiveUse(err) {
				return sub, err
			}
			// A classic queue with no consumers refuses an exclusive one only if it has a single active consumer.
			if refusals++; spec.Exclusive && q.Unknown != "" && refusals > 1 {
				spec.Alone, spec.Exclusive = false, false
			}
		} else {
			refusals = 0
		}
		if (!free || refusals > 2) && !time.Now().Before(quietUntil) {
			u.warnWaiting.Do(func() {
				u.log.Warn("rabbit: waiting until the queue's other consumer has gone, since two at once would break order; with x-single-active-consumer the broker sees to that")
			})
		}
		if !pause.Wait(ctx) {
			return nil, ctx.Err()
		}
	}
}

// isFree asks twice, a random time apart, since two that subscribe to a quorum queue at once would both get messages.
func (u *userQueue) isFree(ctx context.Context, s *session, spec subscription.Spec) (bool, error) {
	const spread = 200 * time.Millisecond
	if !spec.Queue.Countable && !spec.Queue.SingleActive && !spec.Exclusive {
		u.warnWaiting.Do(func() {
			u.log.Warn("rabbit: the queue's consumers cannot be counted; order holds only if it has x-single-active-consumer or no other consumer")
		})
	}
	if !spec.Alone || !spec.Queue.Countable {
		return true, nil
	}
	state, err := topology.Count(ctx, s.conn, u.name)
	if err == nil && state.Consumers == 0 && spec.Queue.Type != topology.Classic {
		retry.Sleep(ctx, rand.N(spread))
		state, err = topology.Count(ctx, s.conn, u.name)
	}
	return state.Consumers == 0, err
}

func inExclusiveUse(err error) bool {
	return transport.Says(err, amqp.AccessRefused, "in exclusive use")
}

// decode sets no ID: a message that comes back through a dead-letter exchange is no copy.
func (u *userQueue) decode(d *amqp.Delivery) (driver.Message, error) {
	msg := codec.Decode(d)
	var err error
	if u.Key == nil {
		msg.Key = []byte(d.RoutingKey)
	} else if msg.Key, err = membership.Guard(func() ([]byte, error) { return u.Key(*d), nil }); err != nil {
		return msg, fmt.Errorf("rabbit: QueueSourceConfig.Key: %w", err)
	}
	if len(msg.Key) == 0 || u.Key == nil && d.Exchange == "" {
		u.warnOneKey.Do(func() {
			u.log.Warn("rabbit: a message has no key, or only the queue's name, and all such are handled one at a time; check QueueSourceConfig.Key")
		})
	}
	return msg, nil
}
