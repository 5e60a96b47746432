//go:build containers

package engine_test

import (
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/evenkeel/evenkeel/itest/bench/internal/measure"
	"github.com/evenkeel/evenkeel/itest/bench/internal/traffic"
	"github.com/evenkeel/evenkeel/orderly"
)

var (
	defaults    = evenkeel(kafkaSource, orderly.ConsumerConfig{})
	millisecond = sleep(time.Millisecond)
)

func noWork([]byte) {}

// slowTail takes 100 ms for the same 1% of messages in every run, and 1 ms for the others.
func slowTail(value []byte) {
	if (uint64(traffic.Key(value))<<32+uint64(traffic.Seq(value)))*0x9e3779b97f4a7c15>>32%100 == 0 {
		time.Sleep(100 * time.Millisecond)
	} else {
		time.Sleep(time.Millisecond)
	}
}

func BenchmarkNoOp(b *testing.B) {
	l := kafkaBacklog(b, 2_000_000, uniform())
	compare(b, l.side(b, "evenkeel", defaults, noWork), l.side(b, "lanes", lanes(16*buffer, 1), noWork))
}

func BenchmarkMillisecond(b *testing.B) {
	l := kafkaBacklog(b, 300_000, uniform())
	compare(b, l.side(b, "evenkeel", defaults, millisecond), l.side(b, "lanes", lanes(16*buffer, 1), millisecond))
}

func BenchmarkSlowTail(b *testing.B) {
	l := kafkaBacklog(b, 300_000, uniform())
	compare(b, l.side(b, "evenkeel", defaults, slowTail), l.side(b, "lanes", lanes(16*buffer, 1), slowTail))
}

// BenchmarkZipf times all but the 100 hottest keys. The lanes have a buffer that holds the whole topic, which is their best.
func BenchmarkZipf(b *testing.B) {
	const messages = 25_000
	zipf := rand.NewZipf(rand.New(rand.NewPCG(1, 2)), 1.1, 1, keyCount-1)
	l := kafkaBacklog(b, messages, func() int { return int(zipf.Uint64()) })
	l.Ignored = 100
	compare(b, l.side(b, "evenkeel", defaults, millisecond), l.side(b, "lanes", lanes(queues*messages, 1), millisecond))
}

// BenchmarkBusyKey times the other keys while one has 6% of the traffic, against their speed without it.
func BenchmarkBusyKey(b *testing.B) {
	with, without := kafkaBacklog(b, 300_000, oneKeyHas(0.06)), kafkaBacklog(b, 282_000, uniform())
	with.Ignored = 1
	compare(b, with.side(b, "evenkeel", defaults, millisecond), without.side(b, "without", defaults, millisecond))
}

// BenchmarkWait measures the 99th percentile of the time from a send to its handler's start, with the slow tail, at
// 10,000 messages a second. The floor is the way through the broker alone.
func BenchmarkWait(b *testing.B) {
	measure.Costs(b, "p99-ms", *rounds,
		measure.Contender{Name: "evenkeel", Run: func() float64 { return p99Wait(b, defaults, slowTail) }},
		measure.Contender{Name: "lanes", Run: func() float64 { return p99Wait(b, lanes(16*buffer, 1), slowTail) }},
		measure.Contender{Name: "floor", Run: func() float64 { return p99Wait(b, lanes(16*buffer, 1), noWork) }})
}

func p99Wait(b *testing.B, consume consumer, do traffic.Work) float64 {
	const perSecond, warmUp, messages = 10_000, 5000, 20_000
	topic, sink := newKafkaTopic(b)
	l, pick, msgs := newBacklog(topic), uniform(), make([]orderly.Message, messages)
	for i := range msgs {
		msgs[i] = l.Next(pick())
	}
	producer, err := orderly.NewProducer(sink, orderly.ProducerConfig{})
	must(b, err)
	defer func() { must(b, errors.Join(producer.Close(b.Context()), sink.Close())) }()

	origin, joined := time.Now(), make(chan struct{})
	var sender sync.WaitGroup
	sender.Go(func() {
		began := origin
		for i, msg := range msgs {
			time.Sleep(time.Until(began.Add(time.Duration(i) * time.Second / perSecond)))
			binary.BigEndian.PutUint64(msg.Value[sentAt:], uint64(time.Since(origin)))
			if err := producer.SendAsync(b.Context(), msg, nil); err != nil {
				b.Error(err)
			}
			if i == 0 {
				select {
				case <-joined:
				case <-b.Context().Done():
				}
				began = time.Now()
			}
		}
	})
	var mu sync.Mutex
	var waits []time.Duration
	l.drain(b, consume, func(value []byte) {
		wait := time.Since(origin) - time.Duration(binary.BigEndian.Uint64(value[sentAt:]))
		mu.Lock()
		if waits = append(waits, wait); len(waits) == 1 {
			close(joined)
		}
		mu.Unlock()
		do(value)
	})
	sender.Wait()
	waits = slices.Sorted(slices.Values(waits[warmUp:]))
	return waits[len(waits)*99/100].Seconds() * 1000
}
