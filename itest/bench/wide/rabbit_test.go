//go:build containers

package wide_test

import (
	"context"
	"errors"
	"strconv"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit"
	"github.com/evenkeel/evenkeel/core/route"
	"github.com/evenkeel/evenkeel/itest"
	"github.com/evenkeel/evenkeel/itest/bench/internal/peer"
	"github.com/evenkeel/evenkeel/itest/bench/internal/traffic"
)

const (
	rabbitMessages = 25_000
	// prefetch is each shard's, on both sides. bestPrefetch is for a no-op handler on a work queue.
	prefetch, bestPrefetch = 256, 2000
)

// BenchmarkRabbitMQ uses classic queues unless it says otherwise: a thousand quorum queues are too much for one small
// node. A topic has at most 1,024 shards, and messages are never compressed.
func BenchmarkRabbitMQ(b *testing.B) {
	node, err := itest.StartRabbitMQ(b.Context(), itest.RabbitMQConfig{})
	must(b, err)
	defer func() { must(b, node.Close()) }()
	conn, err := amqp.Dial(node.URL())
	must(b, err)
	defer conn.Close()
	ch, err := conn.Channel()
	must(b, err)
	must(b, ch.Confirm(false))
	broker := rabbitMQ{node.URL(), ch}
	for _, s := range append(common, shape{name: "quorum", quorum: true}, queues1000) {
		b.Run(s.name, func(b *testing.B) {
			t := broker.topic(b, s)
			t.rows(b)
			if t.work == 0 {
				broker.queueSourceRow(b, t)
			}
			if s.keys+s.queues+s.workers == 0 {
				broker.workQueueRow(b, s)
			}
		})
	}
}

type rabbitMQ struct {
	url string
	ch  *amqp.Channel
}

func (s shape) queueType() rabbit.QueueType {
	if s.quorum {
		return rabbit.Quorum
	}
	return rabbit.Classic
}

func (mq rabbitMQ) topic(b *testing.B, s shape) *topic {
	t, urls := newTopic(s), []string{mq.url}
	must(b, rabbit.Declare(b.Context(), rabbit.DeclareConfig{
		Brokers: urls, Group: t.Topic, Topics: []string{t.Topic}, Topology: rabbit.Topology{Shards: t.queues, QueueType: t.queueType()},
	}))
	queues := peer.ShardQueues(t.Topic, t.queues)
	exchange, routingKeys := peer.ShardRoutes(t.Topic, t.queues)
	mq.refill(t, queues, exchange, routingKeys)
	if t.mostSent = t.messages(rabbitMessages); t.keys == 1 {
		t.mostSent = 600 // each waits for the confirm of the last
	}
	t.sink = func() (traffic.Sink, error) { return rabbit.NewSink(rabbit.SinkConfig{Brokers: urls}) }
	t.source = func(*traffic.Run) (source, error) {
		return rabbit.NewSource(rabbit.SourceConfig{Brokers: urls, Group: t.Topic, Topics: []string{t.Topic}, WarmUp: 100 * time.Millisecond})
	}

	t.sender = func(bool) (peer.Sender, error) { return peer.RabbitSender(mq.url, t.Topic, t.queues) }
	lanes := func(workers, batch int) consumer {
		return func(ctx context.Context, r *traffic.Run) error {
			return peer.RabbitLanes(ctx, mq.url, queues, peer.Size{Workers: workers, Batch: batch, Buffer: prefetch}, peer.KeyHeader, r.Deliveries)
		}
	}
	t.single, t.batches = lanes(t.workers, 1), lanes(batchWorkers, batchSize)
	return t
}

// refill gives each round a backlog of its own, since reading removes messages. They are as a Sink would send them,
// which would take too long with one key.
func (mq rabbitMQ) refill(t *topic, queues []string, exchange string, routingKeys []string) {
	t.empty = func(b *testing.B) {
		for _, queue := range queues {
			_, err := mq.ch.QueuePurge(queue, false)
			must(b, err)
		}
		t.Forget() // what the last consumer held may come back after the purge
	}
	sent := 0
	t.fill = func(b *testing.B) {
		t.empty(b)
		confirms := make([]*amqp.DeferredConfirmation, t.messages(rabbitMessages))
		for i := range confirms {
			sent++
			m, now := t.Next(sent%t.keys), time.Now()
			shard, err := route.Murmur2(m.Key, len(queues))
			must(b, err)
			confirms[i], err = mq.ch.PublishWithDeferredConfirm(exchange, routingKeys[shard], false, false, amqp.Publishing{
				Headers:      amqp.Table{"evenkeel-key": string(m.Key), "evenkeel-time": now.UnixNano()},
				DeliveryMode: amqp.Persistent, MessageId: t.Topic + strconv.Itoa(sent), Timestamp: now, Body: m.Value,
			})
			must(b, err)
		}
		for _, confirm := range confirms {
			if !confirm.Wait() {
				b.Fatal("a message was not confirmed")
			}
		}
	}
}

// queueSourceRow reads the shards as if they were the user's own queues.
func (mq rabbitMQ) queueSourceRow(b *testing.B, t *topic) {
	t.consumeRow(b, "QueueSource", t.consume(func(*traffic.Run) (source, error) {
		return rabbit.NewQueueSource(rabbit.QueueSourceConfig{
			Brokers: []string{mq.url}, Queues: peer.ShardQueues(t.Topic, t.queues), Key: rabbit.KeyFromHeader("evenkeel-key"),
		})
	}), t.single)
}

// workQueueRow has rabbit.Consume against a loop with the best fixed window. Keys and shards do not apply.
func (mq rabbitMQ) workQueueRow(b *testing.B, s shape) {
	t := newTopic(s)
	_, err := mq.ch.QueueDeclare(t.Topic, true, false, false, false, amqp.Table{amqp.QueueTypeArg: string(s.queueType())})
	must(b, err)
	mq.refill(t, []string{t.Topic}, "", []string{t.Topic})
	t.consumeRow(b, "WorkQueue", func(ctx context.Context, r *traffic.Run) error {
		conn, err := amqp.Dial(mq.url)
		if err != nil {
			return err
		}
		return errors.Join(rabbit.Consume(ctx, conn, t.Topic, func(_ context.Context, d amqp.Delivery) error {
			r.Value(d.Body)
			return nil
		}), conn.Close())
	}, func(ctx context.Context, r *traffic.Run) error {
		return peer.RabbitLoop(ctx, mq.url, t.Topic, bestPrefetch, func(d amqp.Delivery) { r.Value(d.Body) })
	})
}
