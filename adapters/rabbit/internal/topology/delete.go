package topology

import (
	"context"
	"fmt"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/transport"
)

// Delete removes the group, and each topic that then has no group. Unless discard is set, it refuses a name that does
// not exist and a queue that holds messages.
func (r Request) Delete(ctx context.Context, conn *transport.Conn, discard bool) error {
	// All is read before anything is deleted, and the group's record goes last: it must outlast its queues.
	record := GroupExchange(r.Group)
	if found, err := exchangeExists(ctx, conn, record); err != nil {
		return err
	} else if !found && !discard {
		return fmt.Errorf("there is no group %q", r.Group)
	}
	var queues []string
	for _, topic := range r.Topics {
		shards, err := ShardCount(ctx, conn, topic, r.Shards)
		switch missing := transport.Code(err) == amqp.NotFound; {
		case missing && !discard:
			return fmt.Errorf("there is no topic %q", topic)
		case err != nil && !missing:
			return err
		}
		for shard := range shards {
			queues = append(queues, ShardQueue(topic, r.Group, shard))
		}
	}
	if !discard {
		if err := requireEmpty(ctx, conn, queues); err != nil {
			return err
		}
	}
	if err := r.requireNoMembers(ctx, conn); err != nil {
		return err
	}
	for _, queue := range queues {
		err := conn.Try(ctx, func(ch *amqp.Channel) error {
			_, err := ch.QueueDelete(queue, false, false, false)
			return err
		})
		if err != nil {
			return err
		}
	}
	for _, topic := range r.Topics {
		if _, err := deleteUnused(ctx, conn, TopicExchange(topic)); err != nil {
			return err
		}
	}
	_, err := deleteUnused(ctx, conn, record)
	return err
}

// requireNoMembers deletes the group's record and makes it again, the only way to learn whether members are bound to it.
func (r Request) requireNoMembers(ctx context.Context, conn *transport.Conn) (err error) {
	if r.QueueType, r.Prefetch, err = r.declareGroup(ctx, conn); err != nil {
		return err
	}
	if inUse, err := deleteUnused(ctx, conn, GroupExchange(r.Group)); inUse {
		return fmt.Errorf("group %q has members; stop them first", r.Group)
	} else if err != nil {
		return err
	}
	_, _, err = r.declareGroup(ctx, conn)
	return err
}

// requireEmpty counts, because a quorum queue cannot be deleted on the condition that it is empty.
func requireEmpty(ctx context.Context, conn *transport.Conn, queues []string) error {
	for _, name := range queues {
		state, err := Count(ctx, conn, name)
		switch {
		case IsMissing(err):
			return fmt.Errorf("there is no queue %q; check that the group consumes that topic, or set DeclareConfig.Discard", name)
		case err != nil:
			return err
		case state.Consumers > 0:
			return fmt.Errorf("the group has members, or others consume queue %q; stop them first", name)
		case state.Messages > 0:
			return fmt.Errorf("queue %q holds %d unread messages; consume them, or set DeclareConfig.Discard", name, state.Messages)
		}
	}
	return nil
}

// Count returns how many ready messages and how many consumers a queue has.
func Count(ctx context.Context, conn *transport.Conn, name string) (amqp.Queue, error) {
	const tries = 8
	counted := make(chan amqp.Queue, 1)
	err := conn.Try(ctx, func(ch *amqp.Channel) error {
		for try := 1; ; try++ {
			began := time.Now()
			state, err := ch.QueueDeclarePassive(name, false, false, false, false, nil)
			if err != nil || !Doubtful(state, time.Since(began)) || try == tries {
				counted <- state
				return err
			}
		}
	})
	if err != nil {
		return amqp.Queue{}, err
	}
	return <-counted, nil
}

// Doubtful reports whether a count that took this long may be made up. A quorum queue that takes 250 ms to count is
// reported as empty and unused.
func Doubtful(state amqp.Queue, took time.Duration) bool {
	return state.Messages+state.Consumers == 0 && took >= 250*time.Millisecond
}

// IsMissing reports whether err says that a queue does not exist, rather than that its node is down.
func IsMissing(err error) bool { return transport.Says(err, amqp.NotFound, "no queue '") }

func deleteUnused(ctx context.Context, conn *transport.Conn, exchange string) (inUse bool, err error) {
	err = conn.Try(ctx, func(ch *amqp.Channel) error { return ch.ExchangeDelete(exchange, true, false) })
	if transport.Code(err) == amqp.PreconditionFailed {
		return true, nil
	}
	return false, err
}
