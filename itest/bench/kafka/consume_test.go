//go:build containers

package kafka_test

import (
	"context"
	"encoding/binary"
	"hash/crc32"
	"math/rand/v2"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/evenkeel/evenkeel/itest/bench/internal/measure"
	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/orderly"
)

type work func(key, value []byte)

func noWork(_, _ []byte) {}

func millisecond(_, _ []byte) { time.Sleep(time.Millisecond) }

// slowTail takes 100 ms for the same 1% of messages in every run.
func slowTail(key, value []byte) {
	if (crc32.ChecksumIEEE(key)+uint32(ordercheck.Seq(value))*2654435761)%100 == 0 {
		time.Sleep(100 * time.Millisecond)
	} else {
		time.Sleep(time.Millisecond)
	}
}

// drain consumes the backlog, checks the order, and returns the messages a second from the first handler's start to the
// last one's end.
func (l *backlog) drain(b *testing.B, consume consumer, do work) float64 {
	ctx, stop := context.WithTimeout(b.Context(), 5*time.Minute)
	defer stop()
	// Each key counts the starts and ends of its calls. ordercheck.Checker's map would cost more than a no-op consumer.
	steps := make([]atomic.Uint64, len(l.keys))
	var first sync.Once
	var began, ended time.Time
	var handled atomic.Int64
	must(b, consume(ctx, l.topic, func(key, value []byte) {
		first.Do(func() { began = time.Now() })
		step, seq := &steps[binary.BigEndian.Uint32(value[keyNumberAt:])], ordercheck.Seq(value)
		inTurn := step.Add(1) == 2*seq-1
		if do(key, value); !inTurn || step.Add(1) != 2*seq {
			b.Errorf("message %d of %s is out of turn", seq, key)
			stop()
		}
		if handled.Add(1) == int64(l.messages) {
			ended = time.Now()
			stop()
		}
	}))
	if n := handled.Load(); n != int64(l.messages) {
		b.Fatalf("handled %d of %d messages", n, l.messages)
	}
	return float64(l.messages) / ended.Sub(began).Seconds()
}

func (l *backlog) contender(b *testing.B, name string, consume consumer, do work) measure.Contender {
	return measure.Contender{Name: name, Run: func() float64 { return l.drain(b, consume, do) }}
}

func BenchmarkConsumeMillisecond(b *testing.B) {
	long, short := standardBacklog(b, 300_000, uniform(keyCount)), standardBacklog(b, 6000, uniform(keyCount))
	measure.Rates(b, "msg/s", rounds, long.contender(b, "evenkeel", evenkeel(workers), millisecond),
		short.contender(b, "per-partition", goroutinePerPartition, millisecond))
}

func BenchmarkConsumeSlowTail(b *testing.B) {
	l := standardBacklog(b, 200_000, uniform(keyCount))
	measure.Rates(b, "msg/s", rounds, l.contender(b, "evenkeel", evenkeel(workers), slowTail), l.contender(b, "lanes", hashLanes, slowTail))
}

func BenchmarkConsumeZipf(b *testing.B) {
	zipf := rand.NewZipf(rand.New(rand.NewPCG(1, 2)), 1.1, 1, keyCount-1)
	l := standardBacklog(b, 15_000, func() int { return int(zipf.Uint64()) })
	measure.Rates(b, "msg/s", rounds, l.contender(b, "evenkeel", evenkeel(workers), millisecond), l.contender(b, "lanes", hashLanes, millisecond))
}

func BenchmarkConsumeNoOp(b *testing.B) {
	l := standardBacklog(b, 2_000_000, uniform(keyCount))
	measure.Rates(b, "msg/s", 5, l.contender(b, "evenkeel", evenkeel(workers), noWork),
		l.contender(b, "reader", plainReader, noWork), l.contender(b, "franz", franz, noWork))
}

// BenchmarkWaitSlowTail measures the 99th percentile of the time from a send to its handler's start, at 10,000 messages
// a second, which both sides keep up with. The floor is the way through the broker alone: a Reader with no work.
func BenchmarkWaitSlowTail(b *testing.B) {
	measure.Costs(b, "p99-ms", rounds,
		measure.Contender{Name: "evenkeel", Run: func() float64 { return p99Wait(b, evenkeel(workers), slowTail) }},
		measure.Contender{Name: "lanes", Run: func() float64 { return p99Wait(b, hashLanes, slowTail) }},
		measure.Contender{Name: "floor", Run: func() float64 { return p99Wait(b, plainReader, noWork) }})
}

func p99Wait(b *testing.B, consume consumer, do work) float64 {
	const perSecond, warmUp, messages = 10_000, 10_000, 50_000
	l := newBacklog(newTopic(b, partitions), keys)
	pick := uniform(keyCount)
	msgs := make([]orderly.Message, messages)
	for i := range msgs {
		msgs[i] = l.next(pick(), valueSize)
		binary.BigEndian.PutUint64(msgs[i].Value[8:], uint64(i))
	}
	l.messages = messages
	producer, closeIt := newProducer(b)
	defer closeIt()

	origin, joined := time.Now(), make(chan struct{})
	sent, started := make([]time.Duration, messages), make([]time.Duration, messages)
	var sender sync.WaitGroup
	sender.Go(func() {
		began := origin
		for i, msg := range msgs {
			time.Sleep(time.Until(began.Add(time.Duration(i) * time.Second / perSecond)))
			sent[i] = time.Since(origin)
			if err := producer.SendAsync(b.Context(), msg, nil); err != nil {
				b.Error(err)
			}
			if i == 0 {
				<-joined
				began = time.Now()
			}
		}
	})
	l.drain(b, consume, func(key, value []byte) {
		i := binary.BigEndian.Uint64(value[8:])
		if started[i] = time.Since(origin); i == 0 {
			close(joined)
		}
		do(key, value)
	})
	sender.Wait()
	waits := started[warmUp:]
	for i := range waits {
		waits[i] -= sent[warmUp+i]
	}
	slices.Sort(waits)
	return waits[len(waits)*99/100].Seconds() * 1000
}

// BenchmarkMemoryWithEverNewKeys reports the live heap of a producer and a consumer as 10 million keys pass through.
func BenchmarkMemoryWithEverNewKeys(b *testing.B) {
	const messages = 10_000_000
	topic := newTopic(b, partitions)
	producer, closeIt := newProducer(b)
	defer closeIt()
	var sender sync.WaitGroup
	defer sender.Wait()
	sender.Go(func() {
		msg := orderly.Message{Topic: topic, Value: make([]byte, valueSize)}
		for i := range int64(messages) {
			msg.Key = strconv.AppendInt(msg.Key[:0], i, 10)
			if err := producer.SendAsync(b.Context(), msg, nil); err != nil {
				b.Error(err)
			}
		}
	})
	ctx, stop := context.WithTimeout(b.Context(), 5*time.Minute)
	defer stop()
	var handled atomic.Int64
	var heaps [10]float64
	must(b, evenkeel(workers)(ctx, topic, func(_, _ []byte) {
		if n := handled.Add(1); n%1_000_000 == 0 {
			runtime.GC()
			var stats runtime.MemStats
			runtime.ReadMemStats(&stats)
			if heaps[n/1_000_000-1] = float64(stats.HeapAlloc) / (1 << 20); n == messages {
				stop()
			}
		}
	}))
	if handled.Load() != messages {
		b.Fatalf("handled %d messages", handled.Load())
	}
	b.ReportMetric(slices.Max(heaps[:5]), "first-half-MiB")
	b.ReportMetric(slices.Max(heaps[5:]), "second-half-MiB")
	b.ReportMetric(0, "ns/op")
}
