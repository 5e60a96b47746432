package rabbit

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/topology"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/transport"
	"github.com/evenkeel/evenkeel/internal/retry"
)

// QueueType is a kind of RabbitMQ queue.
type QueueType string

// The queue types.
const (
	Quorum  QueueType = topology.Quorum
	Classic QueueType = topology.Classic
)

// ErrMismatch says that a configuration contradicts what exists on the broker.
var ErrMismatch = topology.ErrMismatch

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

func (t Topology) request(config, group string, topics []string) (topology.Request, error) {
	if err := checkName(config+".Group", group, topology.ShardQueue("t", group, topology.MaxShards)); err != nil {
		return topology.Request{}, err
	}
	topics, err := cleanNames(config+".Topics", topics, func(topic string) string { return topology.ShardQueue(topic, group, topology.MaxShards) })
	err = errors.Join(err,
		inRange(config+".Topology.Shards", t.Shards, topology.MaxShards),
		inRange(config+".Topology.Prefetch", t.Prefetch, topology.MaxPrefetch),
		t.QueueType.normalize(config+".Topology.QueueType"),
	)
	return topology.Request{Group: group, Topics: topics, Shards: t.Shards, Prefetch: t.Prefetch, QueueType: string(t.QueueType)}, err
}

func (t *QueueType) normalize(field string) error {
	*t = QueueType(strings.ToLower(strings.TrimSpace(string(*t))))
	if *t != "" && *t != Quorum && *t != Classic {
		return fmt.Errorf("rabbit: %s is %q; use %q or %q", field, *t, Quorum, Classic)
	}
	return nil
}

// DeclareConfig names a group and its topics, for [Declare] and [Delete].
type DeclareConfig struct {
	// Brokers and Client are as in [SourceConfig].
	Brokers []string
	Client  amqp.Config

	Group    string
	Topics   []string
	Topology Topology

	// Discard lets Delete destroy unread messages, and pass over a group, topic or queue that does not exist.
	Discard bool
	// Logger is warned of each topic and group that Declare creates, since a mistyped name looks the same. Default slog.Default().
	Logger *slog.Logger
}

// Declare creates each topic's exchange and the group's shard queues, unless they exist. The group gets all that is
// sent from then on. A [Source] declares the same when it starts, so Declare is for sending before any has run.
func Declare(ctx context.Context, cfg DeclareConfig) error {
	if err := refuseLists("DeclareConfig.Topics", cfg.Topics); err != nil {
		return err
	}
	return cfg.apply(ctx, func(request topology.Request, conn *transport.Conn) error {
		_, err := request.Declare(ctx, conn, cmp.Or(cfg.Logger, slog.Default()))
		return err
	})
}

// Delete removes a group, and each topic that then has no group left. Give it all of the group's topics. Topology need
// not match. It refuses while any member is connected. Unless Discard is set, it also refuses a name that does not exist
// and queues that hold messages.
func Delete(ctx context.Context, cfg DeclareConfig) error {
	return cfg.apply(ctx, func(request topology.Request, conn *transport.Conn) error {
		return request.Delete(ctx, conn, cfg.Discard)
	})
}

func (c DeclareConfig) apply(ctx context.Context, change func(topology.Request, *transport.Conn) error) error {
	dialer, dialerErr := transport.NewDialer("DeclareConfig", c.Brokers, c.Client)
	request, err := c.Topology.request("DeclareConfig", c.Group, c.Topics)
	if err := errors.Join(dialerErr, err); err != nil {
		return err
	}
	// A busy broker may let a handshake, or the forming of a quorum queue, time out. Both changes are safe to repeat.
	const attempts = 4
	for attempt, pause := 1, retry.Default(); ; attempt++ {
		conn, err := dialer.Dial(ctx, "evenkeel topology "+c.Group)
		mayPass := err != nil && !retry.IsFinal(err)
		if err == nil {
			err = change(request, conn)
			conn.Close()
			mayPass = transport.Code(err) == amqp.InternalError
		}
		if !mayPass || attempt == attempts || !pause.Wait(ctx) {
			return named(err)
		}
	}
}
