package rabbit

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/link"
	"github.com/evenkeel/evenkeel/internal/retry"
)

// DeclareConfig names a group and its topics, for [Declare] and [Delete].
type DeclareConfig struct {
	// Brokers and Client are as in [SourceConfig].
	Brokers []string
	Client  amqp.Config

	Group    string
	Topics   []string
	Topology Topology
}

// Declare creates each topic's exchange and the group's shard queues, unless they exist. The group gets all that is
// sent from then on. A [Source] declares the same when it starts, so Declare is for sending before any has run.
func Declare(ctx context.Context, cfg DeclareConfig) error {
	return cfg.apply(ctx, func(plan blueprint, conn *link.Conn) error {
		_, err := plan.declare(ctx, conn)
		return err
	})
}

// Delete removes a group, with the messages in its queues, and each topic that then has no group left. Give it all of
// the group's topics. Topology need not match. It refuses while any member is connected.
func Delete(ctx context.Context, cfg DeclareConfig) error {
	return cfg.apply(ctx, func(plan blueprint, conn *link.Conn) error {
		// All is read before anything is deleted, and the group's record goes last: it must outlast its queues.
		shards := map[string]int{}
		for _, topic := range plan.topics {
			var err error
			if shards[topic], err = declareTopic(ctx, conn, topic, cmp.Or(plan.want.Shards, defaultShards)); err != nil {
				return err
			}
		}
		kind, prefetch, err := plan.declareGroup(ctx, conn)
		if err != nil {
			return err
		}
		// Deleting the record is the only way to learn whether members are bound to it.
		if inUse, err := deleteUnused(ctx, conn, groupExchange(plan.group)); inUse {
			return fmt.Errorf("group %q has members; stop them first", plan.group)
		} else if err != nil {
			return err
		}
		plan.want.QueueType, plan.want.Prefetch = kind, prefetch
		if _, _, err := plan.declareGroup(ctx, conn); err != nil {
			return err
		}
		for topic, count := range shards {
			if err := deleteShards(ctx, conn, plan.group, topic, count); err != nil {
				return err
			}
		}
		_, err = deleteUnused(ctx, conn, groupExchange(plan.group))
		return err
	})
}

func (c DeclareConfig) apply(ctx context.Context, change func(blueprint, *link.Conn) error) error {
	dialer, dialerErr := link.NewDialer("DeclareConfig", c.Brokers, c.Client)
	plan, err := newBlueprint("DeclareConfig", c.Group, c.Topics, c.Topology)
	if err := errors.Join(dialerErr, err); err != nil {
		return err
	}
	// A busy broker may let a handshake, or the forming of a quorum queue, time out. Both changes are safe to repeat.
	const attempts = 4
	for attempt, pause := 1, retry.Default(); ; attempt++ {
		conn, err := dialer.Dial(ctx, "evenkeel topology "+c.Group)
		mayPass := err != nil && !link.IsFinal(err)
		if err == nil {
			err = change(plan, conn)
			conn.Close()
			mayPass = link.Code(err) == amqp.InternalError
		}
		if !mayPass || attempt == attempts || !pause.Wait(ctx) {
			return named(err)
		}
	}
}

func deleteShards(ctx context.Context, conn *link.Conn, group, topic string, shards int) error {
	for shard := range shards {
		err := conn.Try(ctx, func(ch *amqp.Channel) error {
			_, err := ch.QueueDelete(shardQueue(topic, group, shard), false, false, false)
			return err
		})
		if err != nil {
			return err
		}
	}
	_, err := deleteUnused(ctx, conn, topicExchange(topic))
	return err
}

func deleteUnused(ctx context.Context, conn *link.Conn, exchange string) (inUse bool, err error) {
	err = conn.Try(ctx, func(ch *amqp.Channel) error { return ch.ExchangeDelete(exchange, true, false) })
	if link.Code(err) == amqp.PreconditionFailed {
		return true, nil
	}
	return false, err
}
