//go:build containers

package rocketmq_test

import (
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/evenkeel/evenkeel/core/route"
	"github.com/evenkeel/evenkeel/itest/bench/internal/measure"
	"github.com/evenkeel/evenkeel/itest/bench/internal/peer"
	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/orderly"
)

const backlog = 40 * keys

// BenchmarkConsume has a new group read a backlog, and counts from its first message, which leaves out the 3 s that
// the stock consumer takes to start. Target, as x-push-by-key: 2.
func BenchmarkConsume(b *testing.B) {
	topic := newTopic(b)
	p, finish := newProducer(b, orderly.ProducerConfig{})
	for first := 0; first < backlog; first += keys {
		msgs := make([]orderly.Message, keys)
		for i := range msgs {
			msgs[i] = orderly.Message{Topic: topic, Key: keyOf(i), Value: ordercheck.Stamp(uint64(first/keys+1), valueSize)}
		}
		must(b, p.Send(b.Context(), msgs...))
	}
	finish()
	consumeRate(b, topic, joinOurs, func(int64) {}) // warms the broker up

	for _, c := range []struct {
		name string
		work func(nth int64)
	}{
		{"1ms", func(int64) { time.Sleep(time.Millisecond) }},
		{"1%-100ms", func(nth int64) {
			if nth%100 == 0 {
				time.Sleep(100 * time.Millisecond)
			} else {
				time.Sleep(time.Millisecond)
			}
		}},
		{"no-op", func(int64) {}},
	} {
		b.Run(c.name, func(b *testing.B) {
			contender := func(name string, join joiner) measure.Contender {
				return measure.Contender{Name: name, Run: func() float64 { return consumeRate(b, topic, join, c.work) }}
			}
			compareRates(b, contender("evenkeel", joinOurs), contender("push-by-key", joinPushByKey))
		})
	}
}

func consumeRate(b *testing.B, topic string, join joiner, work func(nth int64)) float64 {
	var check ordercheck.Checker
	var begun, done atomic.Int64
	var over atomic.Bool
	first, all := make(chan time.Time, 1), make(chan struct{})
	stop := join(b, topic, peer.NewName(), func(_ int, key, value []byte) {
		nth := begun.Add(1)
		if nth == 1 {
			first <- time.Now()
		}
		call := check.Begin(0, key, ordercheck.Seq(value))
		if !over.Load() {
			work(nth)
		}
		call.End(true)
		if done.Add(1) == backlog {
			close(all)
		}
	})
	var began time.Time
	select {
	case began = <-first:
	case <-time.After(patience):
		b.Fatal("no message came")
	}
	select {
	case <-all:
	case <-time.After(window):
	}
	rate := float64(done.Load()) / time.Since(began).Seconds()
	over.Store(true)
	must(b, check.Report().Err(ordercheck.Lost)) // the round ends before the backlog does
	stop()
	return rate
}

// BenchmarkMovedQueue has a second member join while every queue gets a message each 10 ms, and takes the longest time
// for which a queue went unhandled. One round, since the stock consumer's lasts a minute. Target, as x-stock: 4.
func BenchmarkMovedQueue(b *testing.B) {
	measure.Costs(b, "ms", 1,
		measure.Contender{Name: "evenkeel", Run: func() float64 { return movePause(b, joinOurs) }},
		measure.Contender{Name: "stock", Run: func() float64 { return movePause(b, joinStock) }})
}

func movePause(b *testing.B, join joiner) float64 {
	topic := newTopic(b)
	p, finish := newProducer(b, orderly.ProducerConfig{Selector: route.Modulo})
	defer finish()
	var mu sync.Mutex
	var longest time.Duration
	last := map[int]time.Time{}
	read := [2]map[int]bool{{}, {}} // by member and queue
	handleAs := func(member int) handler {
		return func(queue int, _, _ []byte) {
			mu.Lock()
			defer mu.Unlock()
			if member == 1 && !read[1][queue] {
				longest = max(longest, time.Since(last[queue]))
			}
			read[member][queue], last[queue] = true, time.Now()
		}
	}
	feedUntil := func(member, count int) {
		for deadline := time.Now().Add(patience); time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
			for queue := range queues {
				must(b, p.SendAsync(b.Context(), orderly.Message{Topic: topic, Key: keyOf(queue), Value: []byte("x")}, nil))
			}
			mu.Lock()
			n := len(read[member])
			mu.Unlock()
			if n >= count {
				return
			}
		}
		b.Fatal("a member never got its queues")
	}
	defer join(b, topic, topic, handleAs(0))()
	feedUntil(0, queues)
	defer join(b, topic, topic, handleAs(1))()
	feedUntil(1, queues/2)
	mu.Lock()
	defer mu.Unlock()
	return float64(longest) / float64(time.Millisecond)
}
