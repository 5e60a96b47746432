// Package faults runs a sender and a group of consumer processes through a seeded series of faults, and judges every
// call of every handler by what each fault allows. docs/faults.md gives the method and the results.
package faults

import (
	"context"
	"errors"
	"log/slog"

	"github.com/evenkeel/evenkeel/itest/conformance"
	"github.com/evenkeel/evenkeel/itest/proxy"
	"github.com/evenkeel/evenkeel/orderly"
)

// Client is the way of sending and consuming that is on trial. It makes every connection through via.
type Client struct {
	// CreateTopic is as in [conformance.Harness].
	CreateTopic func(ctx context.Context, topic string, queues int, groups []string) error
	// NewSender returns a sender for a topic with that many queues.
	NewSender func(via *proxy.Network, topic string, queues int, log *slog.Logger) (Sender, error)
	// NewGrownSender is set if a running sender does not follow its topic's growth, and must be replaced by this one.
	NewGrownSender func(via *proxy.Network, topic string, before, queues int, log *slog.Logger) (Sender, error)
	// Consume runs in a consumer's process, and stops as cleanly as it can when ctx ends.
	Consume func(ctx context.Context, via *proxy.Network, topic string, queues int, group string, handle orderly.Handler) error
	// ConsumeBatches, if set, is what every other consumer runs instead.
	ConsumeBatches func(ctx context.Context, via *proxy.Network, topic, group string, handle orderly.BatchHandler) error

	// Uneven says that a member of the group may be left with no queue.
	Uneven bool
	// LosesLastAcks is as in [conformance.Harness].
	LosesLastAcks bool
}

// Sender is called from several goroutines, each with keys of its own and one message of a key at a time,
// unless [Config.KeyBacklog] is set.
type Sender struct {
	// Send keeps trying until the broker has all the messages.
	Send  func(context.Context, ...orderly.Message) error
	Close func(context.Context) error
	// StoresCopies says that a retry can store a message twice.
	StoresCopies bool
}

// Orderly returns package orderly, with default settings, on the harness's adapter.
func Orderly(h conformance.Harness) Client {
	withSource := func(via *proxy.Network, topic, group string, consume func(orderly.Source) error) error {
		source, err := h.NewSource(via, group, topic)
		if err != nil {
			return err
		}
		return errors.Join(consume(source), source.Close())
	}
	client := Client{
		CreateTopic:   h.CreateTopic,
		LosesLastAcks: h.LosesLastAcks,
		NewSender: func(via *proxy.Network, _ string, queues int, log *slog.Logger) (Sender, error) {
			sink, err := h.NewSink(via, queues)
			if err != nil {
				return Sender{}, err
			}
			return senderTo(sink, log)
		},
		Consume: func(ctx context.Context, via *proxy.Network, topic string, _ int, group string, handle orderly.Handler) error {
			return withSource(via, topic, group, func(s orderly.Source) error { return orderly.Consume(ctx, s, handle, orderly.ConsumerConfig{}) })
		},
		ConsumeBatches: func(ctx context.Context, via *proxy.Network, topic, group string, handle orderly.BatchHandler) error {
			return withSource(via, topic, group, func(s orderly.Source) error { return orderly.ConsumeBatches(ctx, s, handle, orderly.ConsumerConfig{}) })
		},
	}
	if h.NewGrownSink != nil {
		client.NewGrownSender = func(via *proxy.Network, topic string, before, queues int, log *slog.Logger) (Sender, error) {
			sink, err := h.NewGrownSink(via, topic, before, queues)
			if err != nil {
				return Sender{}, err
			}
			return senderTo(sink, log)
		}
	}
	return client
}

func senderTo(sink conformance.Sink, log *slog.Logger) (Sender, error) {
	producer, err := orderly.NewProducer(sink, orderly.ProducerConfig{Logger: log})
	if err != nil {
		return Sender{}, errors.Join(err, sink.Close())
	}
	closeBoth := func(ctx context.Context) error { return errors.Join(producer.Close(ctx), sink.Close()) }
	return Sender{Send: producer.Send, Close: closeBoth, StoresCopies: sink.Traits().NeedsID}, nil
}
