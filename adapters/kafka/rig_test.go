package kafka_test

import (
	"context"
	"errors"
	"log/slog"
	"strconv"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/core/route"
	"github.com/evenkeel/evenkeel/orderly"
)

// rig is an embedded cluster, with the settings of a source for its topic "t".
type rig struct {
	*testing.T
	*kfake.Cluster
	ctx     context.Context
	source  kafka.SourceConfig
	handled chan orderly.Message
}

func newRig(t *testing.T, opts ...kfake.Opt) *rig {
	t.Parallel()
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	r := &rig{T: t, Cluster: kfake.MustCluster(opts...), ctx: ctx, handled: make(chan orderly.Message, 10)}
	r.source = kafka.SourceConfig{Brokers: r.ListenAddrs(), Group: "g", Topics: []string{"t"}}
	t.Cleanup(r.Close)
	t.Cleanup(cancel)
	return r
}

func (r *rig) sink() *kafka.Sink {
	sink, err := kafka.NewSink(kafka.SinkConfig{Brokers: r.source.Brokers, SASL: r.source.SASL})
	must(r.T, err)
	r.Cleanup(func() { _ = sink.Close() })
	return sink
}

func (r *rig) producer(sink *kafka.Sink) *orderly.Producer {
	p, err := orderly.NewProducer(sink, orderly.ProducerConfig{Selector: route.Modulo, Logger: slog.New(slog.DiscardHandler)})
	must(r.T, err)
	r.Cleanup(func() { _ = p.Close(r.ctx) })
	return p
}

func (r *rig) peer(opts ...kgo.Opt) *kgo.Client {
	client, err := kgo.NewClient(append(opts, kgo.SeedBrokers(r.ListenAddrs()...))...)
	must(r.T, err)
	r.Cleanup(client.Close)
	return client
}

func toPartition(n int) orderly.Message {
	return orderly.Message{Topic: "t", Key: []byte(strconv.Itoa(n))}
}

// consume runs until the test ends, and must not fail.
func (r *rig) consume() {
	source, err := kafka.NewSource(r.source)
	must(r.T, err)
	result := make(chan error, 1)
	go func() {
		result <- orderly.Consume(context.Background(), source, func(_ context.Context, m orderly.Message) error {
			r.handled <- m
			return nil
		}, orderly.ConsumerConfig{Logger: slog.New(slog.NewTextHandler(r.Output(), nil))})
	}()
	r.Cleanup(func() { must(r.T, errors.Join(source.Close(), <-result)) })
}

func (r *rig) awaitMessage() {
	r.Helper()
	receive(r, "a message", r.handled)
}

func receive[T any](r *rig, what string, from <-chan T) (value T) {
	r.Helper()
	select {
	case value = <-from:
	case <-r.ctx.Done():
		r.Fatal("timed out waiting for " + what)
	}
	return value
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
