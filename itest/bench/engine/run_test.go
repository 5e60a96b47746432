//go:build containers

package engine_test

import (
	"context"
	"encoding/binary"
	"errors"
	"math/rand/v2"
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

// A value starts with its number within its key, and has these fields after that.
const keyAt, sentAt = 8, 16

func keyOf(value []byte) uint32 { return binary.BigEndian.Uint32(value[keyAt:]) }

// backlog is a topic and what it holds.
type backlog struct {
	topic string
	sent  [keyCount]uint64
	// ignored is how many of the first keys a run does not wait for.
	ignored uint32
}

func (l *backlog) next(key int) orderly.Message {
	l.sent[key]++
	value := ordercheck.Stamp(l.sent[key], valueSize)
	binary.BigEndian.PutUint32(value[keyAt:], uint32(key))
	return orderly.Message{Topic: l.topic, Key: strconv.AppendInt([]byte("key-"), int64(key), 10), Value: value}
}

func fill(b *testing.B, topic string, to sink, messages int, pick func() int) *backlog {
	l := &backlog{topic: topic}
	producer, err := orderly.NewProducer(to, orderly.ProducerConfig{})
	must(b, err)
	for range messages {
		must(b, producer.SendAsync(b.Context(), l.next(pick()), nil))
	}
	must(b, errors.Join(producer.Close(b.Context()), to.Close()))
	return l
}

func uniform() func() int { return oneKeyHas(0) }

// oneKeyHas gives key 0 that share of the messages, and spreads the rest evenly.
func oneKeyHas(share float64) func() int {
	random := rand.New(rand.NewPCG(1, 2))
	return func() int {
		if random.Float64() < share {
			return 0
		}
		return 1 + random.IntN(keyCount-1)
	}
}

// work is what one call of a handler does. It gets the call's first value.
type work func(value []byte)

func sleep(d time.Duration) work { return func([]byte) { time.Sleep(d) } }

// consumer reads a topic from its start, in a new group, until ctx ends. It passes all that it reads to handle.
type consumer func(ctx context.Context, topic string, r *run) error

// run is one consumer's way through a backlog.
type run struct {
	*backlog
	b    *testing.B
	do   work
	stop context.CancelFunc

	// handled has each key's last number. An ordercheck.Checker would cost more than a no-op consumer does.
	handled      [keyCount]atomic.Uint64
	left         atomic.Int64
	calls        atomic.Int64 // of a batch handler
	first        sync.Once
	began, ended time.Time
}

// handle is one call of a handler. It checks each key's order.
func handle[M any](r *run, msgs []M, valueOf func(*M) []byte) {
	r.first.Do(func() { r.began = time.Now() })
	first := valueOf(&msgs[0])
	inTurn := r.handled[keyOf(first)].Load() == ordercheck.Seq(first)-1
	r.do(first)
	awaited := int64(0)
	for i := range msgs {
		value := valueOf(&msgs[i])
		key, seq := keyOf(value), ordercheck.Seq(value)
		if r.handled[key].Swap(seq) != seq-1 || !inTurn {
			r.b.Errorf("message %d of key %d is out of turn", seq, key)
			r.stop()
			return
		}
		if key >= r.ignored {
			awaited++
		}
	}
	if awaited > 0 && r.left.Add(-awaited) == 0 {
		r.ended = time.Now()
		r.stop()
	}
}

func (r *run) handleOne(value []byte) {
	values := [1][]byte{value}
	handle(r, values[:], func(value *[]byte) []byte { return *value })
}

// result is what a run measured. Its time is from the start of the first call to the end of the last awaited one.
type result struct {
	messages, calls, seconds float64
	measure.Usage
}

func (r result) rate() float64 { return r.messages / r.seconds }

func (l *backlog) drain(b *testing.B, consume consumer, do work) result {
	ctx, stop := context.WithTimeout(b.Context(), 2*time.Minute)
	defer stop()
	r := &run{backlog: l, b: b, do: do, stop: stop}
	for _, count := range l.sent[l.ignored:] {
		r.left.Add(int64(count))
	}
	messages := r.left.Load()
	usage := measure.Using(func() { must(b, consume(ctx, l.topic, r)) })
	if left := r.left.Load(); left != 0 {
		b.Fatalf("%d of %d messages were not handled", left, messages)
	}
	return result{float64(messages), float64(r.calls.Load()), r.ended.Sub(r.began).Seconds(), usage}
}

// side is one side of a comparison.
type side struct {
	name string
	run  func() result
}

func (l *backlog) side(b *testing.B, name string, consume consumer, do work) side {
	return side{name, func() result { return l.drain(b, consume, do) }}
}

// compare reports the rates, their ratios to ours, and each side's median peak memory, CPU time and batches.
func compare(b *testing.B, sides ...side) {
	if *onlyOurs {
		sides = sides[:1]
	}
	results, contenders := make([][]result, len(sides)), make([]measure.Contender, len(sides))
	for i, s := range sides {
		contenders[i] = measure.Contender{Name: s.name, Run: func() float64 {
			r := s.run()
			results[i] = append(results[i], r)
			return r.rate()
		}}
	}
	measure.Rates(b, "msg/s", *rounds, contenders[0], contenders[1:]...)
	for i, s := range sides {
		for unit, figure := range map[string]func(result) float64{
			"MiB":        func(r result) float64 { return float64(r.PeakBytes) / (1 << 20) },
			"cpu-ns/msg": func(r result) float64 { return float64(r.CPU) / r.messages },
			"calls":      func(r result) float64 { return r.calls },
		} {
			var figures []float64
			for _, r := range results[i] {
				figures = append(figures, figure(r))
			}
			if slices.Sort(figures); figures[0] > 0 {
				b.ReportMetric(figures[len(figures)/2], s.name+"-"+unit)
			}
		}
	}
}

func evenkeel(open func(topic string) (source, error), cfg orderly.ConsumerConfig) consumer {
	return func(ctx context.Context, topic string, r *run) error {
		source, err := open(topic)
		if err != nil {
			return err
		}
		return errors.Join(orderly.Consume(ctx, source, func(_ context.Context, msg orderly.Message) error {
			r.handleOne(msg.Value)
			return nil
		}, cfg), source.Close())
	}
}
