package orderlytest

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/evenkeel/evenkeel/core/route"
	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// writeTimeout is how long a sink waits for its Network.
const writeTimeout = 10 * time.Second

var errSinkClosed = errors.New("orderlytest: the sink is closed")

// SinkConfig stages failures of a [Sink]. The zero value has none.
type SinkConfig struct {
	// Refuse, if set, returns why the broker will never store the message, or nil.
	Refuse  func(orderly.Message) error
	Network Network
}

// Sink is an [orderly.Sink] that behaves as Kafka's does: keys are placed by route.Murmur2, a message has at most
// 1 MiB, and a retry stores no copy.
type Sink struct {
	broker *Broker
	cfg    SinkConfig
	closed atomic.Bool
}

// NewSink returns a sink for all of the broker's topics.
func (b *Broker) NewSink(cfg SinkConfig) *Sink { return &Sink{broker: b, cfg: cfg} }

// Close makes later sends fail. A Sink holds nothing, so a test need not call it.
func (s *Sink) Close() error {
	s.closed.Store(true)
	return nil
}

// Traits is for a Producer to call.
func (s *Sink) Traits() driver.Traits {
	return driver.Traits{Selector: route.Murmur2, MessageBytes: 1 << 20, BatchMessages: 8192, BatchBytes: 1 << 20}
}

// Queues is for a Producer to call.
func (s *Sink) Queues(ctx context.Context, topic string) (int, error) {
	var count atomic.Int64 // a request that was given up may still arrive
	if failure := s.request(ctx, func() error {
		queues, err := s.broker.topic(topic)
		count.Store(int64(len(queues)))
		return err
	}); failure != nil {
		return 0, failure
	}
	return int(count.Load()), nil
}

// Writer is for a Producer to call.
func (s *Sink) Writer(topic string, queue int) driver.Writer {
	// Batches are numbered, so that the broker knows a retry, and a request that a later one has overtaken.
	var sent, stored int
	return func(ctx context.Context, batch driver.Batch) []driver.SinkError {
		if err := s.refusal(batch.Messages); err != nil {
			return []driver.SinkError{{Err: err, Remedy: driver.Split}}
		}
		if !batch.Again {
			sent++
		}
		number, msgs := sent, cloneAll(batch.Messages)
		if failure := s.request(ctx, func() error {
			q, err := s.broker.queue(topic, queue)
			if err == nil && number > stored {
				stored = number
				for _, msg := range msgs {
					q.append(msg)
				}
			}
			return err
		}); failure != nil {
			return []driver.SinkError{*failure}
		}
		return nil
	}
}

func (s *Sink) refusal(msgs []orderly.Message) (err error) {
	for i := 0; s.cfg.Refuse != nil && err == nil && i < len(msgs); i++ {
		err = s.cfg.Refuse(msgs[i])
	}
	return err
}

func (s *Sink) request(ctx context.Context, serve func() error) *driver.SinkError {
	if s.closed.Load() {
		return &driver.SinkError{Err: errSinkClosed}
	}
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	switch refused, err := request(ctx, s.broker, s.cfg.Network, serve); {
	case err != nil:
		return &driver.SinkError{Err: err, MaybeStored: true, Remedy: driver.Retry}
	case refused != nil:
		return &driver.SinkError{Err: refused}
	}
	return nil
}
