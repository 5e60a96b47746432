//go:build containers

package rabbit_test

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"golang.org/x/sync/errgroup"

	"github.com/evenkeel/evenkeel/adapters/rabbit"
	"github.com/evenkeel/evenkeel/itest/bench/internal/measure"
	"github.com/evenkeel/evenkeel/itest/bench/internal/peer"
	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/orderly"
)

// keyed is what a handler needs of a message, whose key is its correlation id.
type keyed struct{ key, value []byte }

type keyedConsumer func(ctx context.Context, url, queue string, handle func([]keyed)) error

func queueSource(prefetch, batch int) keyedConsumer {
	return func(ctx context.Context, url, queue string, handle func([]keyed)) error {
		source, err := rabbit.NewQueueSource(rabbit.QueueSourceConfig{
			Brokers: []string{url}, Queues: []string{queue}, Prefetch: prefetch,
			Key: func(d amqp.Delivery) []byte { return []byte(d.CorrelationId) },
		})
		if err != nil {
			return err
		}
		if batch == 1 {
			return orderly.Consume(ctx, source, func(_ context.Context, msg orderly.Message) error {
				handle([]keyed{{msg.Key, msg.Value}})
				return nil
			}, orderly.ConsumerConfig{})
		}
		return orderly.ConsumeBatches(ctx, source, func(_ context.Context, msgs []orderly.Message) error {
			all := make([]keyed, len(msgs))
			for i, msg := range msgs {
				all[i] = keyed{msg.Key, msg.Value}
			}
			handle(all)
			return nil
		}, orderly.ConsumerConfig{BatchSize: batch})
	}
}

func serial(ctx context.Context, url, queue string, handle func([]keyed)) error {
	return peer.RabbitLoop(ctx, url, queue, 250, func(d amqp.Delivery) { handle([]keyed{{[]byte(d.CorrelationId), d.Body}}) })
}

// hashLanes gives each key to one of n goroutines, whose buffers never fill. Each takes up to batch messages at a time.
func hashLanes(prefetch, n, batch int) keyedConsumer {
	return func(ctx context.Context, url, queue string, handle func([]keyed)) error {
		key := func(d *amqp.Delivery) string { return d.CorrelationId }
		return peer.RabbitLanes(ctx, url, []string{queue}, peer.Size{Workers: n, Batch: batch, Buffer: prefetch}, key, func(ds []*amqp.Delivery) {
			all := make([]keyed, len(ds))
			for i, d := range ds {
				all[i] = keyed{[]byte(d.CorrelationId), d.Body}
			}
			handle(all)
		})
	}
}

// onOneQueue times a backlog from the first call of the handler on, checks the order, and reports peak memory.
func onOneQueue(b *testing.B, in setting, name string, messages int, work time.Duration, consume keyedConsumer) measure.Contender {
	return measure.Contender{Name: name, Run: func() (rate float64) {
		q := newQueue(b, in)
		defer q.remove()
		var checker ordercheck.Checker
		q.fill(messages, func(i int) amqp.Publishing {
			key := strconv.Itoa(i % min(keys, messages/2))
			return amqp.Publishing{CorrelationId: key, Body: ordercheck.Stamp(checker.Next([]byte(key)), valueBytes)}
		})
		ctx, stop := context.WithTimeout(b.Context(), 2*time.Minute)
		defer stop()
		usage := measure.Using(func() {
			var began time.Time
			begin := sync.OnceFunc(func() { began = time.Now() })
			group, ctx := errgroup.WithContext(ctx)
			group.Go(func() error {
				return consume(ctx, in.url, q.name, func(batch []keyed) {
					begin()
					time.Sleep(work)
					for _, msg := range batch {
						checker.Handle(0, msg.key, ordercheck.Seq(msg.value))
					}
				})
			})
			err := checker.Wait(ctx)
			begin()
			rate = float64(messages) / time.Since(began).Seconds()
			stop()
			check(b, errors.Join(err, group.Wait(), checker.Report().Err()))
		})
		b.ReportMetric(float64(usage.PeakBytes)/(1<<20), name+"-MiB")
		return rate
	}}
}

// BenchmarkQueueSource has 10,000 keys on one queue, and a 1 ms handler. Targets: 20 times a serial consumer, and as
// fast as hash lanes.
func BenchmarkQueueSource(b *testing.B) {
	inEachSetting(b, func(b *testing.B, in setting) {
		for _, prefetch := range []int{256, 2048} {
			b.Run(fmt.Sprint("prefetch", prefetch), func(b *testing.B) {
				measure.Rates(b, "msg/s", *rounds,
					onOneQueue(b, in, "evenkeel", 30_000, time.Millisecond, queueSource(prefetch, 1)),
					onOneQueue(b, in, "lanes", 30_000, time.Millisecond, hashLanes(prefetch, 1024, 1)),
					onOneQueue(b, in, "serial", 300, time.Millisecond, serial),
				)
			})
		}
	})
}

// BenchmarkBatches has eight workers, which take 5 ms for up to 100 messages.
func BenchmarkBatches(b *testing.B) {
	inEachSetting(b, func(b *testing.B, in setting) {
		measure.Rates(b, "msg/s", *rounds,
			onOneQueue(b, in, "evenkeel", 30_000, 5*time.Millisecond, queueSource(2048, 100)),
			onOneQueue(b, in, "lanes", 30_000, 5*time.Millisecond, hashLanes(2048, 8, 100)),
		)
	})
}
