//go:build containers

// Package wide_test times the Producer and Consume on each broker, on inputs far from those they were tuned on. There is
// no peer: each figure is to be read against its broker's standard shape.
package wide_test

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/orderly"
)

// shape is a load. Its zero fields are standard: 10,000 keys, 100 bytes, 4 queues, 256 workers, a no-op handler.
type shape struct {
	name                        string
	keys, size, queues, workers int
	work                        time.Duration
	// once has each key sent once, for a minute at most.
	once bool
}

var shapes = []shape{
	{name: "warm-up"}, {name: "standard"},
	{name: "1-key", keys: 1}, {name: "10-million-keys", keys: 10_000_000, once: true},
	{name: "10-bytes", size: 10}, {name: "1-MB", size: 1_000_000},
	{name: "1-queue", queues: 1},
	{name: "1-worker", workers: 1}, {name: "4096-workers", workers: 4096},
	{name: "4096-workers-20ms", workers: 4096, work: 20 * time.Millisecond},
	{name: "1000-queues", queues: 1000},
}

func BenchmarkKafka(b *testing.B)    { wide(b, startKafka(b)) }
func BenchmarkRocketMQ(b *testing.B) { wide(b, startRocketMQ(b)) }
func BenchmarkRabbitMQ(b *testing.B) { wide(b, startRabbitMQ(b)) }

func wide(b *testing.B, open broker) {
	slog.SetLogLoggerLevel(slog.LevelWarn)
	for _, s := range shapes {
		b.Run(s.name, func(b *testing.B) { s.run(b, open) })
	}
	b.Run("one-a-second", func(b *testing.B) { trickle(b, open) })
}

// run sends asynchronously for a second, or until it has sent 500 MB, and then consumes it all and checks the order.
func (s shape) run(b *testing.B, open broker) {
	keys, size := cmp.Or(s.keys, 10_000), cmp.Or(s.size, 100)
	sink, source := open(b, s.name, cmp.Or(s.queues, 4))
	var cfg orderly.ProducerConfig
	if keys == 1 {
		cfg.Buffer = 8192 // RabbitMQ confirms a key's messages one by one, and would need a minute for the default
	}
	producer, err := orderly.NewProducer(sink, cfg)
	must(b, err)
	sent := 0
	msg := orderly.Message{Topic: s.name}
	send := func() {
		msg.Key, msg.Value = strconv.AppendInt(msg.Key[:0], int64(sent%keys), 10), ordercheck.Stamp(uint64(sent/keys+1), size)
		must(b, producer.SendAsync(b.Context(), msg, nil))
		sent++
	}
	for range 100 * s.queues { // a queue's first writes are the broker's slowest
		send()
	}
	must(b, producer.Flush(b.Context()))
	began, early := time.Now(), sent
	most, limit := 500_000_000/size, time.Second
	if s.once {
		most, limit = keys, time.Minute
	}
	for sent < most && (sent%64 != 0 || time.Since(began) < limit) {
		send()
	}
	must(b, errors.Join(producer.Close(b.Context()), sink.Close()))
	b.ReportMetric(float64(sent-early)/time.Since(began).Seconds(), "sent/s")

	ctx, stop := context.WithTimeout(b.Context(), 5*time.Minute)
	defer stop()
	var checker ordercheck.Checker
	var first sync.Once
	var handled atomic.Int64
	var took time.Duration
	must(b, orderly.Consume(ctx, source, func(_ context.Context, m orderly.Message) error {
		first.Do(func() { began = time.Now() })
		call := checker.Begin(0, m.Key, ordercheck.Seq(m.Value))
		time.Sleep(s.work)
		call.End(true)
		if handled.Add(1) == int64(sent) {
			took = time.Since(began)
			stop()
		}
		return nil
	}, orderly.ConsumerConfig{Workers: s.workers}))
	must(b, errors.Join(source.Close(), checker.Report().Err()))
	if took == 0 {
		b.Fatalf("handled %d of %d", handled.Load(), sent)
	}
	b.ReportMetric(float64(sent)/took.Seconds(), "handled/s")
	if s.once {
		b.ReportMetric(float64(sent), "keys")
	}
	b.ReportMetric(0, "ns/op")
}

func trickle(b *testing.B, open broker) {
	const topic = "trickle"
	sink, source := open(b, topic, 4)
	producer, err := orderly.NewProducer(sink, orderly.ProducerConfig{})
	must(b, err)
	arrived, consumed := make(chan time.Time, 1), make(chan error, 1)
	go func() {
		consumed <- orderly.Consume(b.Context(), source, func(context.Context, orderly.Message) error {
			arrived <- time.Now()
			return nil
		}, orderly.ConsumerConfig{})
	}()
	reportTrickle(b, arrived, func(i int) {
		must(b, producer.Send(b.Context(), orderly.Message{Topic: topic, Key: []byte{byte(i % 2)}, Value: []byte("v")}))
	})
	must(b, errors.Join(source.Close(), <-consumed, producer.Close(b.Context()), sink.Close()))
}

// reportTrickle gives the median time from a send to its handler, and then the process's use of one core while idle.
func reportTrickle(b *testing.B, arrived <-chan time.Time, send func(i int)) {
	var waits []time.Duration
	for i := range 7 {
		began := time.Now()
		send(i)
		waits = append(waits, (<-arrived).Sub(began))
		time.Sleep(time.Second)
	}
	waits = waits[2:] // those had to connect and join
	slices.Sort(waits)
	b.ReportMetric(waits[len(waits)/2].Seconds()*1000, "wait-ms")

	const idleFor = 5 * time.Second
	before := cpuTime(b)
	time.Sleep(idleFor)
	b.ReportMetric(100*float64(cpuTime(b)-before)/float64(idleFor), "idle-CPU-%")
	b.ReportMetric(0, "ns/op")
}

func cpuTime(b *testing.B) time.Duration {
	var usage syscall.Rusage
	must(b, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}
