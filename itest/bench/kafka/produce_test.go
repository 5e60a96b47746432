//go:build containers

package kafka_test

import (
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/evenkeel/evenkeel/itest/bench/internal/measure"
	"github.com/evenkeel/evenkeel/orderly"
)

// sender opens a client with acks=all and no compression. finish returns once all that was sent is stored.
type sender func(b *testing.B, async bool) (send func(orderly.Message) error, finish func())

func evenkeelSender(b *testing.B, async bool) (func(orderly.Message) error, func()) {
	producer, closeIt := newProducer(b)
	ctx := b.Context()
	if async {
		return func(m orderly.Message) error { return producer.SendAsync(ctx, m, nil) }, closeIt
	}
	return func(m orderly.Message) error { return producer.Send(ctx, m) }, closeIt
}

type writerTuning struct {
	size    int
	timeout time.Duration
}

func (t writerTuning) sender(b *testing.B, async bool) (func(orderly.Message) error, func()) {
	transport := new(kafkago.Transport)
	writer := &kafkago.Writer{
		Addr: kafkago.TCP(cluster.Addrs()...), Transport: transport, Balancer: kafkago.Murmur2Balancer{},
		RequiredAcks: kafkago.RequireAll, Async: async, BatchSize: t.size, BatchTimeout: t.timeout, BatchBytes: 900 << 10,
	}
	ctx := b.Context()
	return func(m orderly.Message) error {
			return writer.WriteMessages(ctx, kafkago.Message{Topic: m.Topic, Key: m.Key, Value: m.Value})
		}, func() {
			must(b, writer.Close())
			transport.CloseIdleConnections()
		}
}

func franzSender(b *testing.B, async bool) (func(orderly.Message) error, func()) {
	opts := []kgo.Opt{kgo.SeedBrokers(cluster.Addrs()...), kgo.ProducerBatchCompression(kgo.NoCompression()), kgo.MaxBufferedRecords(1 << 16)}
	if !async {
		opts = append(opts, kgo.ProducerLinger(0))
	}
	client, err := kgo.NewClient(opts...)
	must(b, err)
	ctx := b.Context()
	return func(m orderly.Message) error {
			record := &kgo.Record{Topic: m.Topic, Key: m.Key, Value: m.Value}
			if async {
				client.Produce(ctx, record, nil)
				return nil
			}
			return client.ProduceSync(ctx, record).FirstErr()
		}, func() {
			must(b, client.Flush(ctx))
			client.Close()
		}
}

// load is a way of sending. One goroutine sends asynchronously, and more send and wait.
type load struct {
	goroutines, messages, size int
	// shared, if set, takes every round in place of a new topic each, and is left for the caller to check.
	shared *backlog
}

// rate returns the messages stored per second, and then reads them back to check them.
func (ld load) rate(b *testing.B, open sender) float64 {
	l := ld.shared
	if l == nil {
		l = newBacklog(newTopic(b, partitions), keys)
		defer l.drain(b, evenkeel(workers), noWork)
	}
	each := ld.messages / ld.goroutines
	l.messages += each * ld.goroutines
	errs := make([]error, ld.goroutines)
	began := time.Now()
	send, finish := open(b, ld.goroutines == 1)
	var senders sync.WaitGroup
	for g := range ld.goroutines {
		senders.Go(func() {
			own := keyCount / ld.goroutines // a key has one sender, or it would have no order
			for i := 0; i < each && errs[g] == nil; i++ {
				errs[g] = send(l.next(g*own+i%own, ld.size))
			}
		})
	}
	senders.Wait()
	finish()
	took := time.Since(began)
	must(b, errors.Join(errs...))
	return float64(each*ld.goroutines) / took.Seconds()
}

// compare tries each tuning of the Writer, which also warms the broker up, and measures against the best.
func (ld load) compare(b *testing.B, tunings ...writerTuning) {
	ld.rate(b, evenkeelSender)
	trial := ld
	trial.messages /= 2
	var best writerTuning
	var bestRate float64
	for _, tuning := range tunings {
		if rate := trial.rate(b, tuning.sender); rate > bestRate {
			best, bestRate = tuning, rate
		}
	}
	fmt.Printf("%s: the Writer is fastest with BatchSize %d and BatchTimeout %v\n", b.Name(), best.size, best.timeout)
	contender := func(name string, open sender) measure.Contender {
		return measure.Contender{Name: name, Run: func() float64 { return ld.rate(b, open) }}
	}
	measure.Rates(b, "msg/s", rounds, contender("evenkeel", evenkeelSender), contender("writer", best.sender), contender("franz", franzSender))
}

func BenchmarkProduceBlocking(b *testing.B) {
	var tunings []writerTuning
	for _, size := range []int{8, 12, 16, 64} {
		for _, timeout := range []time.Duration{50 * time.Microsecond, time.Millisecond} {
			tunings = append(tunings, writerTuning{size, timeout})
		}
	}
	load{goroutines: 64, messages: 100_000, size: valueSize}.compare(b, tunings...)
}

func BenchmarkProduceAsync(b *testing.B) {
	load{goroutines: 1, messages: 1_000_000, size: valueSize}.compare(b,
		writerTuning{250, 10 * time.Millisecond}, writerTuning{1000, 10 * time.Millisecond}, writerTuning{5000, 10 * time.Millisecond})
}

// BenchmarkProduceWide sends to 1,000 partitions, all of which have been written to before.
func BenchmarkProduceWide(b *testing.B) {
	l := newBacklog(newTopic(b, 1000), keys)
	b.Run("async", func(b *testing.B) {
		load{goroutines: 1, messages: 500_000, size: valueSize, shared: l}.compare(b,
			writerTuning{100, 10 * time.Millisecond}, writerTuning{100, time.Second}, writerTuning{1000, 100 * time.Millisecond})
	})
	b.Run("blocking", func(b *testing.B) {
		load{goroutines: 64, messages: 20_000, size: valueSize, shared: l}.compare(b,
			writerTuning{1, time.Millisecond}, writerTuning{8, time.Millisecond})
	})
	l.drain(b, evenkeel(workers), noWork)
}
