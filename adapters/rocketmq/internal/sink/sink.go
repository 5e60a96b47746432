// Package sink stores an orderly.Producer's batches, each on the one queue that its topic's layout names.
package sink

import (
	"context"
	"errors"
	"fmt"

	"github.com/evenkeel/evenkeel/adapters/rocketmq/internal/cluster"
	"github.com/evenkeel/evenkeel/adapters/rocketmq/internal/codec"
	"github.com/evenkeel/evenkeel/core/route"
	"github.com/evenkeel/evenkeel/internal/remoting"
	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// Config is a checked rocketmq.SinkConfig.
type Config struct {
	Cluster  cluster.Cluster
	Layouts  cluster.Layouts
	Previous cluster.Layouts // of the topics whose layout changes
	MaxBytes int
}

// Sink is safe for concurrent use.
type Sink struct {
	cfg    Config
	routes *cluster.Routes
}

var errClosed = errors.New("the sink is closed")

// New does no I/O.
func New(cfg Config) *Sink { return &Sink{cfg, cfg.Cluster.NewRoutes()} }

// Close ends the connections.
func (s *Sink) Close() { s.routes.Close() }

// Traits implements [driver.Sink].
func (s *Sink) Traits() driver.Traits {
	return driver.Traits{
		Selector:     route.JavaHash,
		MessageBytes: s.cfg.MaxBytes,
		// With the properties that we add, a batch stays well within what the broker takes.
		BatchMessages: min(1024, s.cfg.MaxBytes>>10),
		BatchBytes:    s.cfg.MaxBytes / 8,
		NeedsID:       true,
		Check:         codec.Check,
		CheckPin:      s.checkPin,
	}
}

// checkPin refuses a part of a layout with several brokers. Raising one broker's count numbers the later brokers' queues
// anew, so the first so many are not those that they were.
func (s *Sink) checkPin(topic string, queues int) error {
	if _, layout, _ := s.resolve(topic); layout != nil && len(layout.Counts) > 1 {
		return fmt.Errorf("rocketmq: ProducerConfig.Queues[%q] is %d of the layout's %d, which would not keep keys on their brokers; "+
			"give the sink the layout that is in use, even if the topic has more queues", topic, queues, layout.Size())
	}
	return nil
}

// resolve returns what brokers call the topic, and its layout.
func (s *Sink) resolve(topic string) (string, *cluster.Layout, error) {
	name, err := s.cfg.Cluster.Qualify(topic, cluster.MaxTopicName)
	layout := s.cfg.Layouts.Of(name)
	if err == nil && layout == nil {
		err = errors.New("SinkConfig.Layouts does not name it, and there is no Layout")
	}
	return name, layout, retry.Final(err)
}

// Queues implements [driver.Sink].
func (s *Sink) Queues(ctx context.Context, topic string) (int, error) {
	name, layout, err := s.resolve(topic)
	if err == nil {
		err = s.checkLayout(ctx, name, layout)
	}
	if err != nil {
		return 0, s.topicError(topic, err)
	}
	return layout.Size(), nil
}

func (s *Sink) topicError(topic string, err error) *driver.SinkError {
	if s.routes.Closed() {
		err = retry.Final(errClosed)
	}
	return &driver.SinkError{Err: fmt.Errorf("rocketmq: topic %.200q: %w", topic, err), Remedy: remedyFor(err)}
}

func remedyFor(err error) driver.Remedy {
	if retry.IsFinal(err) || remoting.Denied(err) || retry.RefusesTLS(err) {
		return driver.GiveUp
	}
	return driver.Retry
}

// Writer implements [driver.Sink].
func (s *Sink) Writer(topic string, queue int) driver.Writer {
	name, layout, err := s.resolve(topic)
	if err == nil && (queue < 0 || queue >= layout.Size()) {
		err = retry.Final(fmt.Errorf("its layout has no queue %d", queue))
	}
	if err != nil {
		return func(context.Context, driver.Batch) []driver.SinkError {
			return []driver.SinkError{*s.topicError(topic, err)}
		}
	}
	slot := layout.At(queue)
	w := &writer{sink: s}
	w.to.Queue = remoting.Queue{Topic: name, BrokerName: slot.Broker, ID: slot.ID}
	return w.write
}
