package kafka

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"sync"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/sasl"
	"golang.org/x/sync/singleflight"

	"github.com/evenkeel/evenkeel/adapters/kafka/internal/wire"
	"github.com/evenkeel/evenkeel/core/route"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// SinkConfig describes a [Sink]. Only Brokers is required.
type SinkConfig struct {
	// Brokers lists some of the cluster's brokers, as host:port.
	Brokers []string
	// Compression is kafka-go's Gzip, Snappy, Lz4 or Zstd. Default: none.
	Compression kafkago.Compression
	// MaxMessageBytes bounds a message's key, value and headers together. Raise it with the topic's max.message.bytes.
	// Default 1 MiB, at most 64 MiB.
	MaxMessageBytes int

	// TLS and SASL are for secure clusters.
	TLS  *tls.Config
	SASL sasl.Mechanism
	// ClientID is the name that brokers log and apply quotas to. Default "evenkeel".
	ClientID string
	// Dial replaces the plain TCP dialer.
	Dial DialFunc
}

// Sink stores an [orderly.Producer]'s messages in Kafka. Keys are routed by route.Murmur2, as Java's are, unless the
// Producer has a selector of its own. Several Producers may share a Sink.
type Sink struct {
	cfg     SinkConfig
	client  *wire.Client
	lookups singleflight.Group

	life       context.Context
	end        context.CancelFunc
	goroutines sync.WaitGroup

	mu      sync.Mutex
	leaders map[string][]wire.Leader
	pipes   map[string]*pipe
}

var errSinkClosed = errors.New("kafka: the sink is closed")

// NewSink checks the configuration. The Sink connects at the first send.
func NewSink(cfg SinkConfig) (*Sink, error) {
	brokers, err := wire.Addresses(cfg.Brokers)
	switch {
	case err != nil:
		return nil, fmt.Errorf("kafka: SinkConfig.Brokers: %w", err)
	case cfg.Compression != 0 && cfg.Compression.Codec() == nil:
		return nil, fmt.Errorf("kafka: SinkConfig.Compression is %d; use Gzip, Snappy, Lz4 or Zstd", cfg.Compression)
	case cfg.MaxMessageBytes < 0 || cfg.MaxMessageBytes > 64<<20:
		return nil, fmt.Errorf("kafka: SinkConfig.MaxMessageBytes is %d; it must be from 0 to 64 MiB", cfg.MaxMessageBytes)
	}
	s := &Sink{
		cfg: cfg, leaders: map[string][]wire.Leader{}, pipes: map[string]*pipe{},
		client: wire.New(wire.Config{Brokers: brokers, TLS: cfg.TLS, SASL: cfg.SASL, ClientID: cfg.ClientID, Dial: cfg.Dial}),
	}
	s.life, s.end = context.WithCancel(context.Background())
	return s, nil
}

// Close closes the connections, and fails what is still being written. Close the Producer first.
func (s *Sink) Close() error {
	s.mu.Lock()
	s.end()
	s.mu.Unlock()
	s.client.Close()
	s.goroutines.Wait()
	return nil
}

// Traits is for a Producer to call.
func (s *Sink) Traits() driver.Traits {
	return driver.Traits{
		Selector: route.Murmur2, MessageBytes: cmp.Or(s.cfg.MaxMessageBytes, 1<<20),
		// With its records' framing, such a batch stays below a broker's default limit of 1 MiB.
		BatchMessages: 8192, BatchBytes: 768 << 10,
	}
}

// Queues returns the topic's partition count.
func (s *Sink) Queues(ctx context.Context, topic string) (int, error) {
	if err := checkTopicName(topic); err != nil {
		return 0, fmt.Errorf("kafka: %w", err)
	}
	leaders, err := s.lookUp(ctx, topic)
	if err != nil {
		return 0, new(s.unwritten(err))
	}
	return len(leaders), nil
}

// Writer is for a Producer to call.
func (s *Sink) Writer(topic string, queue int) driver.Writer {
	return newPartitionWriter(s, topicPartition{topic, int32(queue)}).write
}

// unwritten describes a failure that came before anything was sent.
func (s *Sink) unwritten(err error) driver.SinkError {
	switch {
	case s.life.Err() != nil:
		return driver.SinkError{Err: errSinkClosed}
	case wire.Lasting(err):
		return driver.SinkError{Err: fmt.Errorf("kafka: %w", err)}
	default:
		return driver.SinkError{Err: fmt.Errorf("kafka: %w", err), Remedy: driver.Retry}
	}
}

// lookUp refreshes the topic's leaders. The partitions of a broker that has failed share one request.
func (s *Sink) lookUp(ctx context.Context, topic string) ([]wire.Leader, error) {
	select {
	case result := <-s.lookups.DoChan(topic, func() (any, error) { return nil, s.refresh(topic) }):
		s.mu.Lock()
		defer s.mu.Unlock()
		return s.leaders[topic], result.Err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (s *Sink) refresh(topic string) error {
	leaders, err := s.client.Leaders(s.life, topic)
	if err == nil {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.leaders[topic] = leaders[topic]
	}
	return err
}

// pipeTo returns the pipe to the partition's leader.
func (s *Sink) pipeTo(ctx context.Context, tp topicPartition, refresh bool) (*pipe, error) {
	if refresh {
		if _, err := s.lookUp(ctx, tp.topic); err != nil {
			return nil, err
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	leaders := s.leaders[tp.topic]
	if int(tp.partition) >= len(leaders) || leaders[tp.partition].Address == "" {
		return nil, fmt.Errorf("partition %s/%d has no leader", tp.topic, tp.partition)
	}
	address := leaders[tp.partition].Address
	if s.pipes[address] == nil {
		s.pipes[address] = &pipe{sink: s, address: address, ids: newProducerIDs(s.client, address)}
	}
	return s.pipes[address], nil
}
