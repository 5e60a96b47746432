//go:build containers

package engine_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/apache/rocketmq-client-go/v2/rlog"
	amqp "github.com/rabbitmq/amqp091-go"
	"golang.org/x/sync/errgroup"

	push "github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"

	"github.com/evenkeel/evenkeel/adapters/rabbit"
	"github.com/evenkeel/evenkeel/adapters/rocketmq"
	"github.com/evenkeel/evenkeel/itest"
	"github.com/evenkeel/evenkeel/orderly"
)

const batchSize = 100

// transaction is one call to a database, whatever the number of rows.
var transaction = sleep(5 * time.Millisecond)

// wide has room for a batch in every worker, and for more than as many behind them.
var wide = orderly.ConsumerConfig{Workers: workers, BatchSize: batchSize, Buffer: 16 * buffer}

func batches(open func(topic string) (source, error), cfg orderly.ConsumerConfig) consumer {
	return func(ctx context.Context, topic string, r *run) error {
		source, err := open(topic)
		if err != nil {
			return err
		}
		return errors.Join(orderly.ConsumeBatches(ctx, source, func(_ context.Context, msgs []orderly.Message) error {
			r.calls.Add(1)
			handle(r, msgs, func(msg *orderly.Message) []byte { return msg.Value })
			return nil
		}, cfg), source.Close())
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
	return func(ctx context.Context, topic string, r *run) error {
		c, err := push.NewPushConsumer(
			push.WithNameServer(nameServers), push.WithGroupName(newName()), push.WithInstance(newName()),
			push.WithConsumeFromWhere(push.ConsumeFromFirstOffset), push.WithConsumerOrder(true),
			push.WithPullBatchSize(1024), push.WithConsumeMessageBatchMaxSize(batchSize))
		if err != nil {
			return err
		}
		err = c.Subscribe(topic, push.MessageSelector{}, func(_ context.Context, msgs ...*primitive.MessageExt) (push.ConsumeResult, error) {
			r.calls.Add(1)
			handle(r, msgs, func(msg **primitive.MessageExt) []byte { return (*msg).Body })
			return push.ConsumeSuccess, nil
		})
		if err = errors.Join(err, c.Start()); err == nil {
			<-ctx.Done()
		}
		return errors.Join(err, c.Shutdown())
	}
}

// BenchmarkRabbitMQBatches has batches of 100 on both sides, from quorum queues. The peer has a consumer for each shard.
func BenchmarkRabbitMQBatches(b *testing.B) {
	broker, err := itest.StartRabbitMQ(b.Context(), itest.RabbitMQConfig{})
	must(b, err)
	defer func() { must(b, broker.Close()) }()
	// Consuming empties a queue, so each run has a topic of its own, with a group of the same name.
	fresh := func(name string, consume consumer) side {
		return side{name, func() result {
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
	return func(ctx context.Context, topic string, r *run) error {
		conn, err := amqp.Dial(url)
		if err != nil {
			return err
		}
		defer conn.Close()
		group, ctx := errgroup.WithContext(ctx)
		for shard := range queues {
			group.Go(func() error {
				return consumeShard(ctx, conn, fmt.Sprintf("evenkeel:shard:%s:%[1]s:%d", topic, shard), r)
			})
		}
		return group.Wait()
	}
}

// consumeShard takes what comes within a millisecond, up to a batch, and acknowledges it all at once.
func consumeShard(ctx context.Context, conn *amqp.Connection, queue string, r *run) error {
	ch, err := conn.Channel()
	if err != nil {
		return err
	}
	if err := ch.Qos(1000, 0, false); err != nil {
		return err
	}
	deliveries, err := ch.Consume(queue, "", false, false, false, false, nil)
	for batch := make([]amqp.Delivery, 0, batchSize); err == nil && ctx.Err() == nil; batch = batch[:0] {
		for linger, open := time.After(time.Millisecond), true; open && len(batch) < batchSize; {
			select {
			case d, ok := <-deliveries:
				if !ok {
					return amqp.ErrClosed
				}
				batch = append(batch, d)
			case <-linger:
				open = false
			}
		}
		if len(batch) > 0 {
			r.calls.Add(1)
			handle(r, batch, func(d *amqp.Delivery) []byte { return d.Body })
			err = batch[len(batch)-1].Ack(true)
		}
	}
	return err
}
