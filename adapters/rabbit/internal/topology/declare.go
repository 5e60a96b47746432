package topology

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"strconv"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/transport"
	"github.com/evenkeel/evenkeel/internal/retry"
)

// The queue types.
const (
	Quorum  = "quorum"
	Classic = "classic"
	Stream  = "stream"
)

const (
	// MaxShards is the most shards that a topic may have.
	MaxShards = 1024
	// MaxPrefetch is the most that AMQP can say.
	MaxPrefetch = math.MaxUint16
	// DefaultPrefetch is the window of a consumer that keeps order.
	DefaultPrefetch = 256

	defaultShards = 16
	// unreachableLimit stands for no delivery limit. With -1, a quorum queue would requeue at the tail.
	unreachableLimit = math.MaxInt32
)

// ErrMismatch says that a configuration contradicts what exists on the broker.
var ErrMismatch = errors.New("mismatch with what exists on the broker")

// Request asks for a group's topology. A zero Shards, Prefetch or QueueType takes what exists, or else the default.
type Request struct {
	Group            string
	Topics           []string
	Shards, Prefetch int
	QueueType        string
	// Previous is what a source last found. What has been deleted since is made again like that, and not with the
	// defaults: running producers keep their shard count.
	Previous Layout
}

// Layout is a group's topology as it exists.
type Layout struct {
	Prefetch  int
	QueueType string
	Shards    map[string]int // by topic
	// Incomplete says that some shards were out of reach, and may be missing or unbound.
	Incomplete bool
}

func arguments(queueType string) amqp.Table {
	args := amqp.Table{amqp.QueueTypeArg: queueType}
	if queueType == Quorum {
		args[argDeliveryLimit] = int32(unreachableLimit)
	}
	return args
}

// DeclareQueue creates a durable work queue, unless it exists.
func DeclareQueue(ctx context.Context, conn *transport.Conn, name, queueType string) (Queue, error) {
	err := conn.Try(ctx, func(ch *amqp.Channel) error {
		_, err := ch.QueueDeclare(name, true, false, false, false, arguments(queueType))
		return err
	})
	return Queue{Name: name, Type: queueType, DeliveryLimit: NoLimit, Countable: true}, DeclareError("queue", name, err)
}

// Declare settles every figure before it makes a queue, so that a mismatch leaves no queue behind.
func (r Request) Declare(ctx context.Context, conn *transport.Conn, log *slog.Logger) (Layout, error) {
	l := Layout{Shards: map[string]int{}}
	for _, topic := range r.Topics {
		existed, err := exchangeExists(ctx, conn, TopicExchange(topic))
		if err != nil {
			return l, err
		}
		if l.Shards[topic], err = r.declareTopic(ctx, conn, topic); err != nil {
			return l, err
		}
		if !existed {
			log.Warn("rabbit: created a topic that did not exist; check its name if it should have", "topic", topic, "shards", l.Shards[topic])
		}
	}
	existed, err := exchangeExists(ctx, conn, GroupExchange(r.Group))
	if err != nil {
		return l, err
	}
	if l.QueueType, l.Prefetch, err = r.declareGroup(ctx, conn); err != nil {
		return l, err
	}
	if !existed {
		log.Warn("rabbit: created a group that did not exist, and that collects messages until it is deleted; check its name if it should have", "group", r.Group)
	}
	err = errors.Join(
		match("group", r.Group, "Prefetch", r.Prefetch, l.Prefetch),
		match("group", r.Group, "QueueType", r.QueueType, l.QueueType),
	)
	if err != nil {
		return l, err
	}
	for _, topic := range r.Topics {
		for shard := range l.Shards[topic] {
			// A shard whose node is down is "not found". That must not keep the others from being consumed.
			if shardErr := l.declareShard(ctx, conn, r.Group, topic, shard); transport.Code(shardErr) == amqp.NotFound {
				err = shardErr
			} else if shardErr != nil {
				return l, shardErr
			}
		}
	}
	l.Incomplete = err != nil
	return l, err
}

func match[T comparable](kind, name, field string, want, have T) error {
	var unset T
	if want == unset || want == have {
		return nil
	}
	return retry.Final(fmt.Errorf("%w: %s %q has %s %v, not %v", ErrMismatch, kind, name, field, have, want))
}

func (r Request) declareTopic(ctx context.Context, conn *transport.Conn, topic string) (int, error) {
	shards, err := declareTopic(ctx, conn, topic, cmp.Or(r.Shards, r.Previous.Shards[topic], defaultShards))
	if err != nil {
		return 0, err
	}
	return shards, match("topic", topic, "Shards", r.Shards, shards)
}

// ShardCount returns the shard count of a topic, and makes none. With the right guess, the broker logs no refusal.
func ShardCount(ctx context.Context, conn *transport.Conn, topic string, guess int) (int, error) {
	if err := CheckExchange(ctx, conn, TopicExchange(topic)); err != nil {
		return 0, err
	}
	return declareTopic(ctx, conn, topic, cmp.Or(guess, defaultShards))
}

// CheckExchange returns the broker's refusal if the exchange is missing.
func CheckExchange(ctx context.Context, conn *transport.Conn, name string) error {
	return conn.Try(ctx, func(ch *amqp.Channel) error {
		return ch.ExchangeDeclarePassive(name, amqp.ExchangeDirect, true, false, false, false, nil)
	})
}

func exchangeExists(ctx context.Context, conn *transport.Conn, name string) (bool, error) {
	err := CheckExchange(ctx, conn, name)
	if transport.Code(err) == amqp.NotFound {
		return false, nil
	}
	return err == nil, DeclareError("exchange", name, err)
}

// declareTopic returns the topic's shard count, which is the given one if the topic is new.
func declareTopic(ctx context.Context, conn *transport.Conn, topic string, shards int) (int, error) {
	record, err := declareRecord(ctx, conn, TopicExchange(topic), amqp.ExchangeDirect, strconv.Itoa(shards))
	if err != nil {
		return 0, err
	}
	shards, err = strconv.Atoi(record)
	if err != nil || shards < 1 || shards > MaxShards {
		return 0, retry.Final(fmt.Errorf("%w: topic %q records %q as its shard count", ErrMismatch, topic, record))
	}
	return shards, nil
}

func (r Request) declareGroup(ctx context.Context, conn *transport.Conn) (string, int, error) {
	record := fmt.Sprintf("%s:%d", cmp.Or(r.QueueType, r.Previous.QueueType, Quorum),
		cmp.Or(r.Prefetch, r.Previous.Prefetch, DefaultPrefetch))
	record, err := declareRecord(ctx, conn, GroupExchange(r.Group), amqp.ExchangeFanout, record)
	if err != nil {
		return "", 0, err
	}
	kind, number, _ := strings.Cut(record, ":")
	prefetch, err := strconv.Atoi(number)
	if err == nil && prefetch >= 1 && prefetch <= MaxPrefetch && (kind == Quorum || kind == Classic) {
		return kind, prefetch, nil
	}
	return "", 0, retry.Final(fmt.Errorf("%w: group %q records %q as its queue type and prefetch", ErrMismatch, r.Group, record))
}

// declareRecord declares an exchange that carries a record, and returns the record of whoever declared it first.
//
// The record is the name of an alternate exchange that never exists. That is the only argument of an exchange which
// the broker compares, so two declarers that race cannot both win.
func declareRecord(ctx context.Context, conn *transport.Conn, exchange, kind, record string) (string, error) {
	const argument, prefix = "alternate-exchange", "evenkeel:"
	err := conn.Try(ctx, func(ch *amqp.Channel) error {
		return ch.ExchangeDeclare(exchange, kind, true, false, false, false, amqp.Table{argument: prefix + record})
	})
	if have, ok := readMismatch(err); ok && have.found && have.name == argument {
		return strings.TrimPrefix(have.value, prefix), nil
	}
	if transport.Code(err) == amqp.PreconditionFailed && strings.Contains(err.Error(), argument) {
		err = fmt.Errorf("what exists cannot be read, as happens if the vhost's name is long; set the shard count, prefetch and queue type that it was declared with: %w", err)
	}
	return record, DeclareError("exchange", exchange, err)
}

// Redeclare restores a shard that was deleted, and its topic too.
func (l Layout) Redeclare(ctx context.Context, conn *transport.Conn, group, topic string, shard int) error {
	if _, err := (Request{Shards: l.Shards[topic]}).declareTopic(ctx, conn, topic); err != nil {
		return err
	}
	return l.declareShard(ctx, conn, group, topic, shard)
}

func (l Layout) declareShard(ctx context.Context, conn *transport.Conn, group, topic string, shard int) error {
	name := ShardQueue(topic, group, shard)
	args := arguments(l.QueueType)
	args[amqp.SingleActiveConsumerArg] = true
	return DeclareError("queue", name, conn.Try(ctx, func(ch *amqp.Channel) error {
		if _, err := ch.QueueDeclare(name, true, false, false, false, args); err != nil {
			return err
		}
		return ch.QueueBind(name, RoutingKey(shard, l.Shards[topic]), TopicExchange(topic), false, nil)
	}))
}

// DeclareError names what could not be declared, and marks a mismatch or a missing permission as final.
func DeclareError(kind, name string, err error) error {
	switch {
	case err == nil:
		return nil
	case transport.Code(err) == amqp.PreconditionFailed && strings.Contains(err.Error(), "inequivalent"):
		return retry.Final(fmt.Errorf("%w: %s %q: %w", ErrMismatch, kind, name, err))
	}
	return transport.FinalIfRefused(fmt.Errorf("declaring %s %q: %w", kind, name, err))
}
