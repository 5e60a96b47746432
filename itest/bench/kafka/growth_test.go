//go:build containers

package kafka_test

import (
	"context"
	"encoding/binary"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/itest/bench/internal/measure"
	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/orderly"
)

// BenchmarkGrowth goes from 12 partitions to 24 under two producers and three members, at 10,000 messages a second. It
// reports the longest time from a message's send to its handler, before the change and after. The target is 2 s.
func BenchmarkGrowth(b *testing.B) {
	const producers, members, rate, tick = 2, 3, 10_000, 10 * time.Millisecond
	const sentAt = keyNumberAt + 4 // in a value
	l, began := newBacklog(newTopic(b, 12), keys), time.Now()
	var check ordercheck.Checker
	var mu sync.Mutex
	var longest time.Duration
	var inNew, handled, sent atomic.Int64
	// measured returns the longest wait within the next span of time.
	measured := func(span time.Duration) float64 {
		mu.Lock()
		longest = 0
		mu.Unlock()
		time.Sleep(span)
		mu.Lock()
		defer mu.Unlock()
		return float64(longest.Milliseconds())
	}

	consuming, stopConsuming := context.WithCancel(b.Context())
	var consumers, senders sync.WaitGroup
	defer consumers.Wait()
	defer stopConsuming()
	for member := range members {
		source, err := kafka.NewSource(kafka.SourceConfig{Brokers: cluster.Addrs(), Group: l.topic, Topics: []string{l.topic}})
		must(b, err)
		consumers.Go(func() {
			err := orderly.Consume(consuming, source, func(_ context.Context, m orderly.Message) error {
				check.Handle(member, m.Key, ordercheck.Seq(m.Value))
				if handled.Add(1); m.Origin.Queue >= 12 {
					inNew.Add(1)
				}
				mu.Lock()
				defer mu.Unlock()
				longest = max(longest, time.Since(began)-time.Duration(binary.BigEndian.Uint64(m.Value[sentAt:])))
				return nil
			}, orderly.ConsumerConfig{})
			if err = errors.Join(err, source.Close()); err != nil {
				b.Error(err)
			}
		})
	}
	sending, stopSending := context.WithCancel(b.Context())
	defer stopSending()
	for number := range producers {
		producer, closeIt := newProducer(b)
		defer closeIt()
		senders.Go(func() {
			const own, each = keyCount / producers, rate / producers / int(time.Second/tick)
			for i, ticks := 0, time.Tick(tick); sending.Err() == nil; <-ticks {
				for range each {
					msg := l.next(number*own+i%own, valueSize)
					binary.BigEndian.PutUint64(msg.Value[sentAt:], uint64(time.Since(began)))
					if err := producer.SendAsync(b.Context(), msg, nil); err != nil {
						b.Error(err)
					}
					sent.Add(1)
					i++
				}
			}
		})
		time.Sleep(700 * time.Millisecond) // so that they switch at different times
	}

	time.Sleep(4 * time.Second)
	b.ReportMetric(measured(2*time.Second), "ms-before")
	must(b, cluster.GrowTopic(b.Context(), l.topic, 24))
	b.ReportMetric(measured(10*time.Second), "ms-growing")
	stopSending()
	senders.Wait()
	for deadline := time.Now().Add(time.Minute); handled.Load() < sent.Load() && time.Now().Before(deadline); {
		time.Sleep(tick)
	}
	for key, last := range l.last {
		check.Expect(keys[key], last)
	}
	must(b, check.Report().Err())
	if inNew.Load() < 2*rate {
		b.Errorf("only %d messages went through the added partitions", inNew.Load())
	}
}

// unmarkedSender hides from the Producer that its sink's topics can grow.
func unmarkedSender(b *testing.B, async bool) (func(orderly.Message) error, func()) {
	sink, err := kafka.NewSink(kafka.SinkConfig{Brokers: cluster.Addrs()})
	must(b, err)
	producer, err := orderly.NewProducer(struct{ orderly.Sink }{sink}, orderly.ProducerConfig{})
	must(b, err)
	ctx, finish := b.Context(), func() { must(b, errors.Join(producer.Close(b.Context()), sink.Close())) }
	if async {
		return func(m orderly.Message) error { return producer.SendAsync(ctx, m, nil) }, finish
	}
	return func(m orderly.Message) error { return producer.Send(ctx, m) }, finish
}

// BenchmarkMarks shows what a topic that never grows pays, where batches are small and marks are many.
func BenchmarkMarks(b *testing.B) {
	ld := load{goroutines: 64, messages: 50_000, size: valueSize}
	ld.rate(b, evenkeelSender)
	measure.Rates(b, "msg/s", 5,
		measure.Contender{Name: "evenkeel", Run: func() float64 { return ld.rate(b, evenkeelSender) }},
		measure.Contender{Name: "unmarked", Run: func() float64 { return ld.rate(b, unmarkedSender) }})
}
