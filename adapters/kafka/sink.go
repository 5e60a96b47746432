package kafka

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"log/slog"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/sasl"

	"github.com/evenkeel/evenkeel/adapters/kafka/internal/sink"
	"github.com/evenkeel/evenkeel/core/route"
	"github.com/evenkeel/evenkeel/internal/kafka/client"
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

	// TLS and SASL are for secure clusters. An address that starts with SSL:// or SASL_SSL:// turns TLS on too.
	TLS  *tls.Config
	SASL sasl.Mechanism
	// ClientID is the name that brokers log and apply quotas to. Default "evenkeel".
	ClientID string
	// Dial replaces the plain TCP dialer.
	Dial DialFunc
	// Logger hears when a broker holds sends back to enforce a quota. The default is slog.Default().
	Logger *slog.Logger
}

// Sink stores an orderly Producer's messages in Kafka. Keys are routed by route.Murmur2, as Java's are, unless the
// Producer has a selector of its own. Several Producers may share a Sink.
type Sink struct {
	inner        *sink.Sink
	messageBytes int
}

var _ driver.GrowingSink = (*Sink)(nil)

// NewSink checks the configuration. The Sink connects at the first send, and must be closed.
func NewSink(cfg SinkConfig) (*Sink, error) {
	cluster, err := client.Config{Brokers: cfg.Brokers, TLS: cfg.TLS, SASL: cfg.SASL, ClientID: cfg.ClientID, Dial: cfg.Dial}.Clean()
	switch {
	case err != nil:
		return nil, fmt.Errorf("kafka: SinkConfig.%w", err)
	case cfg.Compression != 0 && cfg.Compression.Codec() == nil:
		return nil, fmt.Errorf("kafka: SinkConfig.Compression is %d; use Gzip, Snappy, Lz4 or Zstd", cfg.Compression)
	case cfg.MaxMessageBytes < 0 || cfg.MaxMessageBytes > 64<<20:
		return nil, fmt.Errorf("kafka: SinkConfig.MaxMessageBytes is %d; it must be from 0 to 64 MiB", cfg.MaxMessageBytes)
	}
	inner, err := sink.New(cluster, cfg.Compression, cmp.Or(cfg.Logger, slog.Default()))
	if err != nil {
		return nil, fmt.Errorf("kafka: %w", err)
	}
	return &Sink{inner, cmp.Or(cfg.MaxMessageBytes, 1<<20)}, nil
}

// Close closes the connections, and fails what is still being written. Close the Producer first.
func (s *Sink) Close() error {
	s.inner.Close()
	return nil
}

// Traits is for a Producer to call.
func (s *Sink) Traits() driver.Traits {
	return driver.Traits{
		Selector: route.Murmur2, MessageBytes: s.messageBytes,
		// With its records' framing, such a batch stays below a broker's default limit of 1 MiB.
		BatchMessages: 8192, BatchBytes: 768 << 10,
	}
}

// Queues returns the topic's partition count.
func (s *Sink) Queues(ctx context.Context, topic string) (int, error) {
	return s.inner.Queues(ctx, topic)
}

// Writer is for a Producer to call.
func (s *Sink) Writer(topic string, queue int) driver.Writer { return s.inner.Writer(topic, queue) }

// Growth is for a Producer to call: partitions can be added at any time.
func (s *Sink) Growth(string) driver.Growth { return driver.Growth{Kind: driver.Live} }

// Written is for a Producer to call.
func (s *Sink) Written(ctx context.Context, topic string) (int64, error) {
	return s.inner.Written(ctx, topic)
}
