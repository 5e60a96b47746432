//go:build containers

package engine_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/evenkeel/evenkeel/itest/bench/internal/measure"
	"github.com/evenkeel/evenkeel/itest/bench/internal/peer"
	"github.com/evenkeel/evenkeel/itest/bench/internal/traffic"
	"github.com/evenkeel/evenkeel/orderly"
)

// sentAt is where a value has room for the time of its sending.
const sentAt = 16

type backlog struct{ *traffic.Backlog }

func newBacklog(topic string) backlog { return backlog{traffic.New(topic, keyCount, valueSize)} }

func fill(b *testing.B, topic string, to sink, messages int, pick func() int) backlog {
	l := newBacklog(topic)
	producer, err := orderly.NewProducer(to, orderly.ProducerConfig{})
	must(b, err)
	for range messages {
		must(b, producer.SendAsync(b.Context(), l.Next(pick()), nil))
	}
	must(b, errors.Join(producer.Close(b.Context()), to.Close()))
	return l
}

func uniform() func() int { return oneKeyHas(0) }

// oneKeyHas gives key 0 that share of the messages, and spreads the rest evenly.
func oneKeyHas(share float64) func() int {
	random := rand.New(rand.NewPCG(1, 2))
	return func() int {
		if random.Float64() < share {
			return 0
		}
		return 1 + random.IntN(keyCount-1)
	}
}

func sleep(d time.Duration) traffic.Work { return func([]byte) { time.Sleep(d) } }

// consumer reads a topic from its start, in a new group, until ctx ends. It passes all that it reads to the run.
type consumer func(ctx context.Context, topic string, r *traffic.Run) error

func (l backlog) drain(b *testing.B, consume consumer, do traffic.Work) measure.Result {
	return l.Drain(b, do, func(ctx context.Context, r *traffic.Run) error { return consume(ctx, l.Topic, r) })
}

func (l backlog) side(b *testing.B, name string, consume consumer, do traffic.Work) measure.Side {
	return measure.Side{Name: name, Run: func() measure.Result { return l.drain(b, consume, do) }}
}

func compare(b *testing.B, sides ...measure.Side) {
	if *onlyOurs {
		sides = sides[:1]
	}
	measure.Compare(b, *rounds, sides...)
}

func evenkeel(open func(topic string) (source, error), cfg orderly.ConsumerConfig) consumer {
	return func(ctx context.Context, topic string, r *traffic.Run) error {
		source, err := open(topic)
		if err != nil {
			return err
		}
		return errors.Join(orderly.Consume(ctx, source, r.Handle, cfg), source.Close())
	}
}

func franz(topic string) peer.Kafka {
	return peer.Kafka{Brokers: cluster.Addrs(), Topic: topic, Partitions: queues}
}

func lanes(buffer, batchSize int) consumer {
	return func(ctx context.Context, topic string, r *traffic.Run) error {
		return franz(topic).Lanes(ctx, peer.Size{Workers: workers, Batch: batchSize, Buffer: buffer}, r.Records)
	}
}

func pollLoop(limit int) consumer {
	return func(ctx context.Context, topic string, r *traffic.Run) error {
		return franz(topic).PollLoop(ctx, limit, r.Records)
	}
}
