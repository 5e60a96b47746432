// Package sink writes idempotent batches to Kafka, one attempt at a time.
//
// franz-go carries the requests, but its producer is not used: it takes records singly, so after a refusal it can store
// a key's later messages and fail the earlier ones.
package sink

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"

	kafkago "github.com/segmentio/kafka-go"
	"golang.org/x/sync/singleflight"

	"github.com/evenkeel/evenkeel/internal/kafka/client"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// Sink holds what the writers of all partitions share.
type Sink struct {
	client      *client.Client
	metadata    *client.Metadata
	lookups     singleflight.Group
	compression kafkago.Compression
	log         *slog.Logger

	life       context.Context
	end        context.CancelFunc
	goroutines sync.WaitGroup

	mu    sync.Mutex
	pipes map[int32]*pipe // by broker
}

type topicPartition struct {
	topic     string
	partition int32
}

var errClosed = errors.New("kafka: the sink is closed")

// New returns a Sink that connects at its first use.
func New(cfg client.Config, compression kafkago.Compression, log *slog.Logger) (*Sink, error) {
	c, err := client.New(cfg)
	if err != nil {
		return nil, err
	}
	s := &Sink{client: c, metadata: client.NewMetadata(c), compression: compression, log: log, pipes: map[int32]*pipe{}}
	s.life, s.end = context.WithCancel(context.Background())
	return s, nil
}

// Close fails what is still being written.
func (s *Sink) Close() {
	s.mu.Lock()
	s.end()
	s.mu.Unlock()
	s.client.Close()
	s.goroutines.Wait()
}

// Queues returns the topic's partition count.
func (s *Sink) Queues(ctx context.Context, topic string) (int, error) {
	if err := client.CheckTopicName(topic); err != nil {
		return 0, fmt.Errorf("kafka: %w", err)
	}
	if err := s.lookUp(ctx, topic); err != nil {
		return 0, new(s.unwritten(err))
	}
	return len(s.metadata.Topic(topic).Partitions), nil
}

// Writer returns a writer for the partition.
func (s *Sink) Writer(topic string, queue int) driver.Writer {
	return (&writer{sink: s, topicPartition: topicPartition{topic, int32(queue)}}).write
}

// unwritten describes a failure that came before anything was sent.
func (s *Sink) unwritten(err error) driver.SinkError {
	switch {
	case s.life.Err() != nil:
		return driver.SinkError{Err: errClosed}
	case client.Lasting(err):
		return driver.SinkError{Err: fmt.Errorf("kafka: %w", err)}
	default:
		return driver.SinkError{Err: fmt.Errorf("kafka: %w", err), Remedy: driver.Retry}
	}
}

// lookUp refreshes the topic's leaders. The partitions of a broker that has failed share one request.
func (s *Sink) lookUp(ctx context.Context, topic string) error {
	select {
	case result := <-s.lookups.DoChan(topic, func() (any, error) { return nil, s.metadata.Require(s.life, topic) }):
		return result.Err
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (s *Sink) pipeTo(broker int32) *pipe {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.pipes[broker] == nil {
		s.pipes[broker] = newPipe(s, broker)
	}
	return s.pipes[broker]
}
