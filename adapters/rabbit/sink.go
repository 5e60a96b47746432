package rabbit

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/sink"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/topology"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/transport"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// maxMessageBytes is the greatest max_message_size.
const maxMessageBytes = 512 << 20

// ErrNoGroup says that a message would have reached no queue, because no group of its topic is declared.
var ErrNoGroup = sink.ErrNoGroup

// ErrClosed is returned by a sink that is used after Close.
var ErrClosed = sink.ErrClosed

// SinkConfig configures a [Sink]. Only Brokers is required.
type SinkConfig struct {
	// Brokers and Client are as in [SourceConfig].
	Brokers []string
	Client  amqp.Config

	// Shards gives the shard counts of topics. For other topics the sink asks the broker, which takes the configure
	// permission; with the count given, the write permission is enough. With a wrong count, sends fail
	// with [ErrMismatch], or with [ErrNoGroup] if the sink may not ask.
	Shards map[string]int
	// MessageBytes is the broker's max_message_size. Default 16 MiB.
	MessageBytes int
	// ConfirmTimeout is how long a batch waits for the broker's confirms before it is sent again. Default 30 s.
	ConfirmTimeout time.Duration
}

// Sink is an [orderly.Sink] that sends to the shard queues of every group of a topic. Messages are persistent and
// mandatory, and count as stored once the broker confirms them. Keys are spread with [route.Murmur2] by default.
type Sink struct{ sink *sink.Sink }

// NewSink checks the configuration. The sink connects when it is first used.
func NewSink(cfg SinkConfig) (*Sink, error) {
	dialer, err := transport.NewDialer("SinkConfig", cfg.Brokers, cfg.Client)
	err = errors.Join(err,
		inRange("SinkConfig.MessageBytes", cfg.MessageBytes, maxMessageBytes),
		fillDuration("SinkConfig.ConfirmTimeout", &cfg.ConfirmTimeout, 30*time.Second, time.Millisecond),
	)
	for topic, shards := range cfg.Shards {
		err = errors.Join(err,
			checkName("a key of SinkConfig.Shards", topic, topic),
			inRange(fmt.Sprintf("SinkConfig.Shards[%q]", topic), shards, topology.MaxShards),
		)
	}
	if err != nil {
		return nil, err
	}
	return &Sink{sink.New(dialer, sink.Config{
		Shards: maps.Clone(cfg.Shards), MessageBytes: cfg.MessageBytes, FrameSize: max(cfg.Client.FrameSize, 0), ConfirmTimeout: cfg.ConfirmTimeout,
	})}, nil
}

// Traits implements [orderly.Sink].
func (s *Sink) Traits() driver.Traits { return s.sink.Traits() }

// Queues implements [orderly.Sink]: it returns the topic's shard count.
func (s *Sink) Queues(ctx context.Context, topic string) (int, error) {
	return s.sink.Queues(ctx, topic)
}

// Writer implements [orderly.Sink].
func (s *Sink) Writer(topic string, queue int) driver.Writer { return s.sink.Writer(topic, queue) }

// Close ends the writes that are under way and closes the connection. Close the Producer first. It takes at most
// about a second, even while the broker blocks publishers.
func (s *Sink) Close() error { return s.sink.Close() }
