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
	"github.com/evenkeel/evenkeel/core/route"
	"github.com/evenkeel/evenkeel/itest/bench/internal/measure"
	"github.com/evenkeel/evenkeel/itest/bench/internal/peer"
	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/orderly"
)

const shards, keys = 4, 10_000

// topic is a new topic with one group, and the messages to send to it.
type topic struct {
	b        *testing.B
	group    rabbit.DeclareConfig
	name     string
	messages []orderly.Message
	checker  ordercheck.Checker
}

// newTopic makes at least two messages of each key, so that order can be checked.
func newTopic(b *testing.B, in setting, messages int) *topic {
	t := &topic{b: b, name: unique()}
	t.group = rabbit.DeclareConfig{
		Brokers: []string{broker.URL()}, Group: t.name, Topics: []string{t.name},
		Topology: rabbit.Topology{Shards: shards, QueueType: rabbit.QueueType(in.queueType)}, Discard: true,
	}
	check(b, rabbit.Declare(b.Context(), t.group))
	for i := range messages {
		key := []byte(strconv.Itoa(i % min(keys, messages/2)))
		t.messages = append(t.messages, orderly.Message{Topic: t.name, Key: key, Value: ordercheck.Stamp(t.checker.Next(key), valueBytes)})
	}
	return t
}

func (t *topic) remove() { check(t.b, rabbit.Delete(t.b.Context(), t.group)) }

func (t *topic) rateSince(began time.Time) float64 {
	return float64(len(t.messages)) / time.Since(began).Seconds()
}

// send returns the rate at which a Producer stores the messages.
func (t *topic) send(url string) float64 {
	sink, err := rabbit.NewSink(rabbit.SinkConfig{Brokers: []string{url}})
	check(t.b, err)
	defer sink.Close()
	_, err = sink.Queues(t.b.Context(), t.name) // connects
	check(t.b, err)
	producer, err := orderly.NewProducer(sink, orderly.ProducerConfig{})
	check(t.b, err)
	began := time.Now()
	check(t.b, errors.Join(producer.Send(t.b.Context(), t.messages...), producer.Close(t.b.Context())))
	return t.rateSince(began)
}

// sendStock waits for each message's confirm, with one sender or with one per shard.
func (t *topic) sendStock(url string, senders int) float64 {
	conn, _ := open(t.b, url)
	defer conn.Close()
	channels := make([]*amqp.Channel, senders)
	for i := range channels {
		ch, err := conn.Channel()
		check(t.b, err)
		check(t.b, ch.Confirm(false))
		channels[i] = ch
	}
	began := time.Now()
	var group errgroup.Group
	for i, ch := range channels {
		group.Go(func() error {
			for _, msg := range t.messages {
				shard, _ := route.Murmur2(msg.Key, shards)
				if shard%senders != i {
					continue
				}
				confirm, err := ch.PublishWithDeferredConfirm("evenkeel:topic:"+t.name, fmt.Sprintf("%d/%d", shard, shards), true, false,
					amqp.Publishing{DeliveryMode: amqp.Persistent, Headers: amqp.Table{"evenkeel-key": msg.Key}, Body: msg.Value})
				if err != nil || !confirm.Wait() {
					return errors.Join(err, errors.New("a message was not confirmed"))
				}
			}
			return nil
		})
	}
	check(t.b, group.Wait())
	return t.rateSince(began)
}

// consume returns the rate from the first call of the handler on, and checks the order.
func (t *topic) consume(work time.Duration, run func(ctx context.Context, handle func(key, value []byte)) error) float64 {
	ctx, stop := context.WithTimeout(t.b.Context(), 2*time.Minute)
	defer stop()
	var began time.Time
	begin := sync.OnceFunc(func() { began = time.Now() })
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error {
		return run(ctx, func(key, value []byte) {
			begin()
			call := t.checker.Begin(0, key, ordercheck.Seq(value))
			time.Sleep(work)
			call.End(true)
		})
	})
	err := t.checker.Wait(ctx)
	begin()
	rate := t.rateSince(began)
	stop()
	check(t.b, errors.Join(err, group.Wait(), t.checker.Report().Err()))
	return rate
}

func (t *topic) source(url string) func(context.Context, func(key, value []byte)) error {
	return func(ctx context.Context, handle func(key, value []byte)) error {
		source, err := rabbit.NewSource(rabbit.SourceConfig{Brokers: []string{url}, Group: t.name, Topics: []string{t.name}})
		if err != nil {
			return err
		}
		defer source.Close()
		return orderly.Consume(ctx, source, func(_ context.Context, msg orderly.Message) error {
			handle(msg.Key, msg.Value)
			return nil
		}, orderly.ConsumerConfig{})
	}
}

func (t *topic) serial(url string) func(context.Context, func(key, value []byte)) error {
	return func(ctx context.Context, handle func(key, value []byte)) error {
		group, ctx := errgroup.WithContext(ctx)
		for _, queue := range peer.ShardQueues(t.name, shards) {
			group.Go(func() error {
				return peer.RabbitLoop(ctx, url, queue, 250, func(d amqp.Delivery) {
					handle([]byte(peer.KeyHeader(&d)), d.Body)
				})
			})
		}
		return group.Wait()
	}
}

// on gives each contender as many messages as it takes about a second for.
func on(b *testing.B, in setting, name string, messages int, rate func(*topic) float64) measure.Contender {
	return measure.Contender{Name: name, Run: func() float64 {
		t := newTopic(b, in, messages)
		defer t.remove()
		return rate(t)
	}}
}

// BenchmarkOrderedConsume has a 1 ms handler on four shards. Target: 5 times one serial consumer per shard.
func BenchmarkOrderedConsume(b *testing.B) {
	inEachSetting(b, func(b *testing.B, in setting) {
		url := in.url
		measure.Rates(b, "msg/s", *rounds,
			on(b, in, "evenkeel", 20_000, func(t *topic) float64 { t.send(broker.URL()); return t.consume(time.Millisecond, t.source(url)) }),
			on(b, in, "serial", 2400, func(t *topic) float64 { t.send(broker.URL()); return t.consume(time.Millisecond, t.serial(url)) }),
		)
	})
}

// BenchmarkOrderedSend sends to four shards. Target: 10 times a confirm per message.
func BenchmarkOrderedSend(b *testing.B) {
	inEachSetting(b, func(b *testing.B, in setting) {
		url := in.url
		measure.Rates(b, "msg/s", *rounds,
			on(b, in, "evenkeel", 20_000, func(t *topic) float64 {
				defer t.consume(0, t.source(broker.URL()))
				return t.send(url)
			}),
			on(b, in, "confirm-each", 100, func(t *topic) float64 { return t.sendStock(url, 1) }),
			on(b, in, "confirm-each-per-shard", 300, func(t *topic) float64 { return t.sendStock(url, shards) }),
		)
	})
}

// BenchmarkOneKeySend sends one key, whose messages must each wait for the confirm of the last.
func BenchmarkOneKeySend(b *testing.B) {
	inEachSetting(b, func(b *testing.B, in setting) {
		oneKey := func(t *topic) *topic {
			for i := range t.messages {
				t.messages[i].Key = []byte("one")
			}
			return t
		}
		measure.Rates(b, "msg/s", *rounds,
			on(b, in, "evenkeel", 300, func(t *topic) float64 { return oneKey(t).send(in.url) }),
			on(b, in, "confirm-each", 300, func(t *topic) float64 { return oneKey(t).sendStock(in.url, 1) }),
		)
	})
}
