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
	"github.com/evenkeel/evenkeel/orderly"
)

// sender is either client, behind the calls that the benchmark makes.
type sender struct {
	async, blocking func(key, value []byte) error
	// finish waits for every acknowledgement.
	finish func()
}

func ourSender(b *testing.B, topic string) sender {
	p, finish := newProducer(b, orderly.ProducerConfig{Selector: route.Modulo})
	acknowledged := func(err error) {
		if err != nil {
			b.Error(err)
		}
	}
	ctx := b.Context()
	return sender{
		async: func(key, value []byte) error {
			return p.SendAsync(ctx, orderly.Message{Topic: topic, Key: key, Value: value}, acknowledged)
		},
		blocking: func(key, value []byte) error {
			return p.Send(ctx, orderly.Message{Topic: topic, Key: key, Value: value})
		},
		finish: finish,
	}
}

// batchingSender is the best that keeps order on the stock client: a goroutine for each queue sends all that has
// gathered as one batch, and waits for it. Its messages have no id, so a retry's copies could not be recognised.
func batchingSender(b *testing.B, p stock.Producer, topic string) sender {
	const batchSize = 4096
	type pending struct {
		msg  *primitive.Message
		done chan error
	}
	var lanes [queues]chan pending
	var targets [queues]*primitive.MessageQueue
	var running sync.WaitGroup
	for i := range lanes {
		lanes[i], targets[i] = make(chan pending, batchSize), &primitive.MessageQueue{Topic: topic, BrokerName: "broker-a", QueueId: i}
		running.Go(func() {
			var batch []*primitive.Message
			var waiting []chan error
			for next := range lanes[i] {
				if batch = append(batch, next.msg); next.done != nil {
					waiting = append(waiting, next.done)
				}
				if len(lanes[i]) > 0 && len(batch) < batchSize {
					continue
				}
				_, err := p.SendSync(context.Background(), batch...)
				if err != nil {
					b.Error(err)
				}
				for _, done := range waiting {
					done <- err
				}
				batch, waiting = batch[:0], waiting[:0]
			}
		})
	}
	push := func(key, value []byte, done chan error) error {
		queue, err := route.Modulo(key, queues)
		msg := primitive.NewMessage(topic, value).WithShardingKey(string(key))
		msg.Queue = targets[queue]
		lanes[queue] <- pending{msg, done}
		return err
	}
	return sender{
		async: func(key, value []byte) error { return push(key, value, nil) },
		blocking: func(key, value []byte) error {
			done := make(chan error, 1)
			if err := push(key, value, done); err != nil {
				return err
			}
			return <-done
		},
		finish: func() {
			for _, lane := range lanes {
				close(lane)
			}
			running.Wait()
		},
	}
}

// BenchmarkSend counts acknowledged messages: from one goroutine that does not wait, and from many that each wait for
// every send. Target, as x-batches: 2.
func BenchmarkSend(b *testing.B) {
	topic := newTopic(b)
	p, err := stock.NewProducer(producer.WithNameServer(broker.NameServers()), producer.WithInstanceName(uniqueName()),
		producer.WithQueueSelector(producer.NewManualQueueSelector()), producer.WithSendMsgTimeout(patience),
		producer.WithCompressMsgBodyOverHowmuch(1<<30))
	must(b, err)
	must(b, p.Start())
	defer func() { must(b, p.Shutdown()) }()
	contenders := func(senders int) (ours, theirs measure.Contender) {
		return measure.Contender{Name: "evenkeel", Run: func() float64 { return sendRate(b, ourSender(b, topic), senders) }},
			measure.Contender{Name: "batches", Run: func() float64 { return sendRate(b, batchingSender(b, p, topic), senders) }}
	}
	for _, c := range []struct {
		name    string
		senders int
	}{{"async", 1}, {"256-senders", 256}} {
		b.Run(c.name, func(b *testing.B) {
			ours, theirs := contenders(c.senders)
			ours.Run() // these warm the broker up
			theirs.Run()
			compareRates(b, ours, theirs)
		})
	}
}

func sendRate(b *testing.B, s sender, senders int) float64 {
	send, value := s.blocking, make([]byte, valueSize)
	if senders == 1 {
		send = s.async
	}
	var sent atomic.Int64
	var over atomic.Bool
	var sending sync.WaitGroup
	began := time.Now()
	time.AfterFunc(window, func() { over.Store(true) })
	for first := range senders {
		sending.Go(func() {
			for i := first; !over.Load(); i += senders {
				if err := send(keyOf(i), value); err != nil {
					b.Error(err)
					return
				}
				sent.Add(1)
			}
		})
	}
	sending.Wait()
	s.finish()
	return float64(sent.Load()) / time.Since(began).Seconds()
}
