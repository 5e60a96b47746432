//go:build containers

package engine_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/apache/rocketmq-client-go/v2/rlog"

	"github.com/evenkeel/evenkeel/adapters/rabbit"
	"github.com/evenkeel/evenkeel/adapters/rocketmq"
	"github.com/evenkeel/evenkeel/itest"
	"github.com/evenkeel/evenkeel/itest/bench/internal/measure"
	"github.com/evenkeel/evenkeel/itest/bench/internal/peer"
	"github.com/evenkeel/evenkeel/itest/bench/internal/traffic"
	"github.com/evenkeel/evenkeel/orderly"
)

const batchSize = 100

// transaction is one call to a database, whatever the number of rows.
var transaction = sleep(5 * time.Millisecond)

// wide has room for a batch in every worker, and for more than as many behind them.
var wide = orderly.ConsumerConfig{Workers: workers, BatchSize: batchSize, Buffer: 16 * buffer}

func batches(open func(topic string) (source, error), cfg orderly.ConsumerConfig) consumer {
	return func(ctx context.Context, topic string, r *traffic.Run) error {
		source, err := open(topic)
		if err != nil {
			return err
		}
		return errors.Join(orderly.ConsumeBatches(ctx, source, r.HandleBatch, cfg), source.Close())
	}
}

func BenchmarkBatches(b *testing.B) {
	l := kafkaBacklog(b, 2_000_000, uniform())
	b.Run("5ms", func(b *testing.B) {
		compare(b, l.side(b, "evenkeel", batches(kafkaSource, wide), transaction),
			l.side(b, "lanes", lanes(wide.Buffer, batchSize), transaction))
	})
	b.Run("NoOp", func(b *testing.B) {
		compare(b, l.side(b, "evenkeel", batches(kafkaSource, orderly.ConsumerConfig{}), noWork), l.side(b, "poll", pollLoop(0), noWork))
	})
}

// BenchmarkRows counts the transactions for 20,000 rows, with default settings.
func BenchmarkRows(b *testing.B) {
	for _, percent := range []float64{0, 10} {
		b.Run(fmt.Sprintf("one-key-%v%%", percent), func(b *testing.B) {
			l := kafkaBacklog(b, 20_000, oneKeyHas(percent/100))
			compare(b, l.side(b, "evenkeel", batches(kafkaSource, orderly.ConsumerConfig{}), transaction),
				l.side(b, "poll", pollLoop(500), transaction))
		})
	}
}

// BenchmarkRocketMQBatches has batches of 100 on both sides. The peer is the orderly push consumer.
func BenchmarkRocketMQBatches(b *testing.B) {
	rlog.SetLogLevel("fatal")
	broker, err := itest.StartRocketMQ(b.Context(), itest.RocketMQConfig{FullSpeed: true})
	must(b, err)
	defer func() { must(b, broker.Close()) }()
	must(b, itest.RequireLoopback(append(broker.NameServers(), broker.BrokerAddrs()...)...))
	topic := newName()
	must(b, broker.CreateTopic(b.Context(), itest.RocketMQTopic{Name: topic, Queues: queues}))
	sink, err := rocketmq.NewSink(rocketmq.SinkConfig{NameServers: broker.NameServers(), Layout: rocketmq.Layout{broker.BrokerNames()[0]: queues}})
	must(b, err)
	l := fill(b, topic, sink, 150_000, uniform())

	open := func(topic string) (source, error) {
		return rocketmq.NewSource(rocketmq.SourceConfig{NameServers: broker.NameServers(), Group: newName(), Topics: []string{topic}})
	}
	compare(b, l.side(b, "evenkeel", batches(open, wide), transaction), l.side(b, "stock", pushConsumer(broker.NameServers()), transaction))
}

func pushConsumer(nameServers []string) consumer {
	return func(ctx context.Context, topic string, r *traffic.Run) error {
		return peer.RocketMQ{NameServers: nameServers, Topic: topic}.Push(ctx, newName(), batchSize, r.Messages)
	}
}

// BenchmarkRabbitMQBatches has batches of 100 on both sides, from quorum queues. The peer has a consumer for each shard.
func BenchmarkRabbitMQBatches(b *testing.B) {
	broker, err := itest.StartRabbitMQ(b.Context(), itest.RabbitMQConfig{})
	must(b, err)
	defer func() { must(b, broker.Close()) }()
	// Consuming empties a queue, so each run has a topic of its own, with a group of the same name.
	fresh := func(name string, consume consumer) measure.Side {
		return measure.Side{Name: name, Run: func() measure.Result {
			topic := newName()
			must(b, rabbit.Declare(b.Context(), rabbit.DeclareConfig{
				Brokers: broker.URLs(), Group: topic, Topics: []string{topic}, Topology: rabbit.Topology{Shards: queues},
			}))
			sink, err := rabbit.NewSink(rabbit.SinkConfig{Brokers: broker.URLs()})
			must(b, err)
			return fill(b, topic, sink, 40_000, uniform()).drain(b, consume, transaction)
		}}
	}
	open := func(topic string) (source, error) {
		return rabbit.NewSource(rabbit.SourceConfig{Brokers: broker.URLs(), Group: topic, Topics: []string{topic}, WarmUp: 100 * time.Millisecond})
	}
	compare(b, fresh("evenkeel", batches(open, wide)), fresh("stock", consumerPerShard(broker.URL())))
}

func consumerPerShard(url string) consumer {
	return func(ctx context.Context, topic string, r *traffic.Run) error {
		size := peer.Size{Workers: queues, Batch: batchSize, Buffer: 1000}
		return peer.RabbitLanes(ctx, url, peer.ShardQueues(topic, queues), size, peer.KeyHeader, r.Deliveries)
	}
}
