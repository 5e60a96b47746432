//go:build containers

package rocketmq_test

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	stock "github.com/apache/rocketmq-client-go/v2"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"

	"github.com/evenkeel/evenkeel/core/route"
	"github.com/evenkeel/evenkeel/itest/bench/internal/measure"
	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/orderly"
)

const backlog = 40 * keys

// BenchmarkConsume has a new group read a backlog, and counts from its first message, which leaves out the 3 s that
// the stock consumer takes to start. Targets, as x-stock: 5 for 1ms, 5 for 1%-100ms, 1 for no-op.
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
		name      string
		work      func(nth int64)
		otherName string
		other     joiner
	}{
		{"1ms", func(int64) { time.Sleep(time.Millisecond) }, "push-by-key", joinPushByKey},
		{"1%-100ms", func(nth int64) {
			if nth%100 == 0 {
				time.Sleep(100 * time.Millisecond)
			} else {
				time.Sleep(time.Millisecond)
			}
		}, "push-by-key", joinPushByKey},
		{"no-op", func(int64) {}, "pull", joinPull},
	} {
		b.Run(c.name, func(b *testing.B) {
			contender := func(name string, join joiner) measure.Contender {
				return measure.Contender{Name: name, Run: func() float64 { return consumeRate(b, topic, join, c.work) }}
			}
			measure.Rates(b, "msg/s", rounds, contender("evenkeel", joinOurs), contender("stock", joinStock), contender(c.otherName, c.other))
		})
	}
}

func consumeRate(b *testing.B, topic string, join joiner, work func(nth int64)) float64 {
	var check ordercheck.Checker
	var begun, done atomic.Int64
	var over atomic.Bool
	first, all := make(chan time.Time, 1), make(chan struct{})
	stop := join(b, topic, uniqueName(), func(_ int, key, value []byte) {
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

// BenchmarkSend counts acknowledged messages. The stock client keeps order with one blocking sender per queue. Ours
// runs as one goroutine that calls SendAsync, and as several that each wait for every Send. Target, as x-stock: 3,
// except with 4 senders, which leave nothing to batch.
func BenchmarkSend(b *testing.B) {
	topic, value := newTopic(b), make([]byte, valueSize)
	async := func() float64 {
		p, finish := newProducer(b, orderly.ProducerConfig{})
		defer finish()
		acknowledged := func(err error) {
			if err != nil {
				b.Error(err)
			}
		}
		return sendRate(b, 1, func(_, i int) error {
			return p.SendAsync(b.Context(), orderly.Message{Topic: topic, Key: keyOf(i), Value: value}, acknowledged)
		}, p.Flush)
	}
	blocking := func(senders int) func() float64 {
		return func() float64 {
			p, finish := newProducer(b, orderly.ProducerConfig{Selector: route.Modulo})
			defer finish()
			return sendRate(b, senders, func(_, i int) error {
				return p.Send(b.Context(), orderly.Message{Topic: topic, Key: keyOf(i), Value: value})
			}, p.Flush)
		}
	}
	p, err := stock.NewProducer(producer.WithNameServer(broker.NameServers()), producer.WithInstanceName(uniqueName()),
		producer.WithQueueSelector(producer.NewManualQueueSelector()), producer.WithSendMsgTimeout(patience))
	must(b, err)
	must(b, p.Start())
	defer func() { must(b, p.Shutdown()) }()
	baseline := measure.Contender{Name: "stock", Run: func() float64 {
		return sendRate(b, queues, func(queue, i int) error {
			msg := primitive.NewMessage(topic, value).WithShardingKey(string(keyOf(i)))
			msg.Queue = &primitive.MessageQueue{Topic: topic, BrokerName: "broker-a", QueueId: queue}
			_, err := p.SendSync(b.Context(), msg)
			return err
		}, func(context.Context) error { return nil })
	}}
	for range 3 { // warms the broker up
		baseline.Run()
	}
	for _, ours := range []measure.Contender{{Name: "async", Run: async}, {Name: "256-senders", Run: blocking(256)}, {Name: "4-senders", Run: blocking(queues)}} {
		b.Run(ours.Name, func(b *testing.B) {
			measure.Rates(b, "msg/s", rounds, measure.Contender{Name: "evenkeel", Run: ours.Run}, baseline)
		})
	}
}

func sendRate(b *testing.B, senders int, send func(sender, i int) error, flush func(context.Context) error) float64 {
	var sent atomic.Int64
	var over atomic.Bool
	var sending sync.WaitGroup
	began := time.Now()
	time.AfterFunc(window, func() { over.Store(true) })
	for sender := range senders {
		sending.Go(func() {
			for i := sender; !over.Load(); i += senders {
				if err := send(sender, i); err != nil {
					b.Error(err)
					return
				}
				sent.Add(1)
			}
		})
	}
	sending.Wait()
	must(b, flush(b.Context()))
	return float64(sent.Load()) / time.Since(began).Seconds()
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
