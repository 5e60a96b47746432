package rabbit

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/link"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/roster"
)

// QueueType is a kind of RabbitMQ queue.
type QueueType string

// The queue types.
const (
	Quorum  QueueType = "quorum"
	Classic QueueType = "classic"
)

const (
	defaultShards, defaultShardPrefetch = 16, 256

	maxPrefetch = math.MaxUint16
	// unreachableLimit stands for no delivery limit. With -1, a quorum queue would requeue at the tail.
	unreachableLimit = math.MaxInt32
)

// ErrMismatch says that a configuration contradicts what exists on the broker.
var ErrMismatch = errors.New("mismatch with what exists on the broker")

// Topology is the shape of a group's queues. It is fixed when they are first declared. A field that is zero takes the
// value that exists, or its default if nothing does; any other value must match what exists.
type Topology struct {
	// Shards is the number of queues per topic, at most 1,024. All groups of a topic share it. Default 16.
	Shards int
	// Prefetch is how many unacknowledged messages a shard's owner holds, and so how many of the shard's keys can be
	// handled at once. It is one value for the whole group, because a quorum queue reorders messages between owners
	// whose windows differ. Default 256.
	Prefetch int
	// QueueType defaults to Quorum.
	QueueType QueueType
}

// blueprint is a checked request for a group's topology.
type blueprint struct {
	group  string
	topics []string
	want   Topology
	// found is what a source last adopted. What has been deleted since is made again like that, and not with the
	// defaults: running producers keep their shard count.
	found layout
}

// layout is a group's topology as it exists.
type layout struct {
	prefetch  int
	queueType QueueType
	shards    map[string]int // by topic
	// incomplete says that all is declared but some shards, which are out of reach.
	incomplete bool
}

func newBlueprint(config, group string, topics []string, want Topology) (blueprint, error) {
	if err := checkName(group, shardQueue("t", group, roster.MaxShards)); err != nil {
		return blueprint{}, fmt.Errorf("rabbit: %s.Group %w", config, err)
	}
	if len(topics) == 0 {
		return blueprint{}, fmt.Errorf("rabbit: %s.Topics is empty", config)
	}
	for i, topic := range topics {
		if err := checkName(topic, shardQueue(topic, group, roster.MaxShards)); err != nil {
			return blueprint{}, fmt.Errorf("rabbit: %s.Topics[%d] %w", config, i, err)
		}
	}
	err := errors.Join(
		inRange(config+".Topology.Shards", want.Shards, roster.MaxShards),
		inRange(config+".Topology.Prefetch", want.Prefetch, maxPrefetch),
		want.QueueType.normalize(config+".Topology.QueueType"),
	)
	return blueprint{group: group, topics: slices.Compact(slices.Sorted(slices.Values(topics))), want: want}, err
}

func (t *QueueType) normalize(field string) error {
	*t = QueueType(strings.ToLower(strings.TrimSpace(string(*t))))
	if *t != "" && *t != Quorum && *t != Classic {
		return fmt.Errorf("rabbit: %s is %q; use %q or %q", field, *t, Quorum, Classic)
	}
	return nil
}

func (t QueueType) arguments() amqp.Table {
	args := amqp.Table{amqp.QueueTypeArg: string(t)}
	if t == Quorum {
		args[argDeliveryLimit] = int32(unreachableLimit)
	}
	return args
}

// declare settles every figure before it makes a queue, so that a mismatch leaves no queue behind.
func (b blueprint) declare(ctx context.Context, conn *link.Conn) (layout, error) {
	l := layout{shards: map[string]int{}}
	var err error
	for _, topic := range b.topics {
		if l.shards[topic], err = b.declareTopic(ctx, conn, topic); err != nil {
			return l, err
		}
	}
	if l.queueType, l.prefetch, err = b.declareGroup(ctx, conn); err != nil {
		return l, err
	}
	err = errors.Join(
		match("group", b.group, "Prefetch", b.want.Prefetch, l.prefetch),
		match("group", b.group, "QueueType", b.want.QueueType, l.queueType),
	)
	if err != nil {
		return l, err
	}
	for _, topic := range b.topics {
		for shard := range l.shards[topic] {
			// A shard whose node is down is "not found". That must not keep the others from being consumed.
			if shardErr := l.declareShard(ctx, conn, b.group, topic, shard); link.Code(shardErr) == amqp.NotFound {
				err = shardErr
			} else if shardErr != nil {
				return l, shardErr
			}
		}
	}
	l.incomplete = err != nil
	return l, err
}

func match[T comparable](kind, name, field string, want, have T) error {
	var unset T
	if want == unset || want == have {
		return nil
	}
	return link.Final(fmt.Errorf("%w: %s %q has %s %v, not %v", ErrMismatch, kind, name, field, have, want))
}

func (b blueprint) declareTopic(ctx context.Context, conn *link.Conn, topic string) (int, error) {
	shards, err := declareTopic(ctx, conn, topic, cmp.Or(b.want.Shards, b.found.shards[topic], defaultShards))
	if err != nil {
		return 0, err
	}
	return shards, match("topic", topic, "Shards", b.want.Shards, shards)
}

// declareTopic returns the topic's shard count, which is the given one if the topic is new.
func declareTopic(ctx context.Context, conn *link.Conn, topic string, shards int) (int, error) {
	record, err := declareRecord(ctx, conn, topicExchange(topic), amqp.ExchangeDirect, strconv.Itoa(shards))
	if err != nil {
		return 0, err
	}
	shards, err = strconv.Atoi(record)
	if err != nil || shards < 1 || shards > roster.MaxShards {
		return 0, link.Final(fmt.Errorf("%w: topic %q records %q as its shard count", ErrMismatch, topic, record))
	}
	return shards, nil
}

func (b blueprint) declareGroup(ctx context.Context, conn *link.Conn) (QueueType, int, error) {
	record := fmt.Sprintf("%s:%d", cmp.Or(b.want.QueueType, b.found.queueType, Quorum),
		cmp.Or(b.want.Prefetch, b.found.prefetch, defaultShardPrefetch))
	record, err := declareRecord(ctx, conn, groupExchange(b.group), amqp.ExchangeFanout, record)
	if err != nil {
		return "", 0, err
	}
	kind, number, _ := strings.Cut(record, ":")
	prefetch, err := strconv.Atoi(number)
	if t := QueueType(kind); err == nil && prefetch >= 1 && prefetch <= maxPrefetch && (t == Quorum || t == Classic) {
		return t, prefetch, nil
	}
	return "", 0, link.Final(fmt.Errorf("%w: group %q records %q as its queue type and prefetch", ErrMismatch, b.group, record))
}

// declareRecord declares an exchange that carries a record, and returns the record of whoever declared it first.
//
// The record is the name of an alternate exchange that never exists. That is the only argument of an exchange which
// the broker compares, so two declarers that race cannot both win.
func declareRecord(ctx context.Context, conn *link.Conn, exchange, kind, record string) (string, error) {
	const argument, prefix = "alternate-exchange", "evenkeel:"
	err := conn.Try(ctx, func(ch *amqp.Channel) error {
		return ch.ExchangeDeclare(exchange, kind, true, false, false, false, amqp.Table{argument: prefix + record})
	})
	if have, ok := link.Mismatch(err); ok && have.Name == argument {
		return strings.TrimPrefix(have.Value, prefix), nil
	}
	if link.Code(err) == amqp.PreconditionFailed && strings.Contains(err.Error(), argument) {
		err = fmt.Errorf("what exists cannot be read, as happens if the vhost's name is long; set the shard count, prefetch and queue type that it was declared with: %w", err)
	}
	return record, declareError("exchange", exchange, err)
}

// redeclare restores a shard that was deleted, and its topic too.
func (l layout) redeclare(ctx context.Context, conn *link.Conn, group, topic string, shard int) error {
	if _, err := (blueprint{want: Topology{Shards: l.shards[topic]}}).declareTopic(ctx, conn, topic); err != nil {
		return err
	}
	return l.declareShard(ctx, conn, group, topic, shard)
}

func (l layout) declareShard(ctx context.Context, conn *link.Conn, group, topic string, shard int) error {
	name := shardQueue(topic, group, shard)
	args := l.queueType.arguments()
	args[amqp.SingleActiveConsumerArg] = true
	return declareError("queue", name, conn.Try(ctx, func(ch *amqp.Channel) error {
		if _, err := ch.QueueDeclare(name, true, false, false, false, args); err != nil {
			return err
		}
		return ch.QueueBind(name, routingKey(shard, l.shards[topic]), topicExchange(topic), false, nil)
	}))
}

func declareError(kind, name string, err error) error {
	switch {
	case err == nil:
		return nil
	case link.Code(err) == amqp.PreconditionFailed && strings.Contains(err.Error(), "inequivalent"):
		return link.Final(fmt.Errorf("%w: %s %q: %w", ErrMismatch, kind, name, err))
	}
	return finalIfRefused(fmt.Errorf("declaring %s %q: %w", kind, name, err))
}
