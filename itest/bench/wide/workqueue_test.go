//go:build containers

package wide_test

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit"
	"github.com/evenkeel/evenkeel/itest"
	"github.com/evenkeel/evenkeel/orderly"
)

// BenchmarkWorkQueue has a work queue with adaptive prefetch drain a classic queue. Keys and shards do not apply.
func BenchmarkWorkQueue(b *testing.B) {
	slog.SetLogLoggerLevel(slog.LevelWarn)
	node, err := itest.StartRabbitMQ(b.Context(), itest.RabbitMQConfig{})
	must(b, err)
	defer node.Close()
	conn, err := amqp.Dial(node.URL())
	must(b, err)
	defer conn.Close()
	ch, err := conn.Channel()
	must(b, err)
	must(b, ch.Confirm(false))
	for _, s := range shapes {
		if s.keys == 0 && s.queues == 0 {
			b.Run(s.name, func(b *testing.B) { s.drain(b, newJobs(b, node.URL(), ch, s.name)) })
		}
	}
	b.Run("one-a-second", func(b *testing.B) { newJobs(b, node.URL(), ch, "trickle").trickle(b) })
}

type jobs struct {
	*rabbit.WorkQueue
	publish func(size int) *amqp.DeferredConfirmation
}

func newJobs(b *testing.B, url string, ch *amqp.Channel, name string) jobs {
	_, err := ch.QueueDeclare(name, true, false, false, false, nil)
	must(b, err)
	queue, err := rabbit.NewWorkQueue(rabbit.WorkQueueConfig{Brokers: []string{url}, Queue: name})
	must(b, err)
	return jobs{queue, func(size int) *amqp.DeferredConfirmation {
		confirm, err := ch.PublishWithDeferredConfirm("", name, false, false, amqp.Publishing{DeliveryMode: amqp.Persistent, Body: make([]byte, size)})
		must(b, err)
		return confirm
	}}
}

func (s shape) drain(b *testing.B, queue jobs) {
	size := cmp.Or(s.size, 100)
	messages := min(60_000, 300_000_000/size)
	for range messages - 1 {
		queue.publish(size)
	}
	if !queue.publish(size).Wait() {
		b.Fatal("the last message was not confirmed")
	}
	ctx, stop := context.WithTimeout(b.Context(), 5*time.Minute)
	defer stop()
	var began time.Time
	var first sync.Once
	var handled atomic.Int64
	must(b, queue.Consume(ctx, func(context.Context, amqp.Delivery) error {
		first.Do(func() { began = time.Now() })
		time.Sleep(s.work)
		if handled.Add(1) == int64(messages) {
			b.ReportMetric(float64(messages)/time.Since(began).Seconds(), "handled/s")
			stop()
		}
		return nil
	}, orderly.ConsumerConfig{Workers: cmp.Or(s.workers, 256)}))
	if handled.Load() != int64(messages) {
		b.Fatalf("handled %d of %d", handled.Load(), messages)
	}
	b.ReportMetric(0, "ns/op")
}

func (queue jobs) trickle(b *testing.B) {
	arrived, consumed := make(chan time.Time, 1), make(chan error, 1)
	go func() {
		consumed <- queue.Consume(b.Context(), func(context.Context, amqp.Delivery) error {
			arrived <- time.Now()
			return nil
		}, orderly.ConsumerConfig{})
	}()
	reportTrickle(b, arrived, func(int) { queue.publish(1) })
	must(b, errors.Join(queue.Close(), <-consumed))
}
