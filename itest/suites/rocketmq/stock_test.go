//go:build containers && !race

package rocketmq_test

import (
	"context"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	stock "github.com/apache/rocketmq-client-go/v2"
	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"
	"github.com/apache/rocketmq-client-go/v2/rlog"

	"github.com/evenkeel/evenkeel/core/route"
	"github.com/evenkeel/evenkeel/internal/remoting"
	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/orderly"
)

// These tests run the stock client, which has data races of its own. Those named Fault show on a real broker what the
// adapter exists to avoid; if one fails after an upgrade of the client, docs/architecture.md is out of date.

func init() { rlog.SetLogLevel("fatal") }

type stockConsumer interface {
	Shutdown() error
	Rebalance()
}

type stockHandler func(*primitive.MessageExt) consumer.ConsumeResult

func (tp *topic) joinStock(handle stockHandler, options ...consumer.Option) (started stockConsumer) {
	tp.t.Helper()
	await(tp.t, "a stock consumer to start", func() bool {
		c, err := consumer.NewPushConsumer(append([]consumer.Option{
			consumer.WithNameServer(tp.NameServers()), consumer.WithGroupName(tp.name), consumer.WithInstance(uniqueName()),
			consumer.WithConsumerOrder(true), consumer.WithConsumeFromWhere(consumer.ConsumeFromFirstOffset),
		}, options...)...)
		must(tp.t, err)
		selector := consumer.MessageSelector{Type: consumer.TAG, Expression: tp.source.Tags[tp.name]}
		must(tp.t, c.Subscribe(tp.name, selector, func(_ context.Context, msgs ...*primitive.MessageExt) (consumer.ConsumeResult, error) {
			return handle(msgs[0]), nil
		}))
		// Start gives the name server a few seconds, which a busy machine can take.
		if err := c.Start(); err != nil {
			tp.t.Log(err)
			_ = c.Shutdown()
			return false
		}
		tp.t.Cleanup(func() { _ = c.Shutdown() })
		started = c
		return true
	})
	return started
}

// seqs records which messages a stock handler was called with.
type seqs struct {
	mu  sync.Mutex
	all []uint64
}

func (s *seqs) add(msg *primitive.MessageExt) uint64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.all = append(s.all, ordercheck.Seq(msg.Body))
	return ordercheck.Seq(msg.Body)
}

func (s *seqs) get() []uint64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.all)
}

func TestNoRaceBesideAStockOrderlyConsumer(t *testing.T) {
	t.Parallel()
	tp := plain.get(t).newTopic(4)
	tp.source.Tags = map[string]string{tp.name: "wanted"}
	sender := tp.producer(orderly.ProducerConfig{})
	send := func() {
		msgs := tp.numbered(16, 5)
		for i := range msgs {
			msgs[i].Headers = []orderly.Header{header("TAGS", "wanted")}
		}
		tp.send(sender, msgs...)
	}
	ours := tp.join(orderly.ConsumerConfig{}, tp.checked(0))
	send()
	ours.awaitQueues(4)
	var theirs atomic.Int64
	peer := tp.joinStock(func(msg *primitive.MessageExt) consumer.ConsumeResult {
		theirs.Add(1)
		tp.check.Handle(1, []byte(msg.GetShardingKey()), ordercheck.Seq(msg.Body))
		return consumer.ConsumeSuccess
	})
	ours.awaitQueues(2)
	peer.Rebalance() // its own next try for the locks is up to 20 s away
	send()
	tp.verify()
	if theirs.Load() == 0 {
		t.Error("the stock consumer got nothing")
	}
	must(t, peer.Shutdown())
	send()
	tp.verify(ordercheck.Repeated) // the stock consumer unlocks before it saves
}

func TestNoRaceFromAStockProducer(t *testing.T) {
	t.Parallel()
	tp := plain.get(t).newTopic(2)
	p, err := stock.NewProducer(producer.WithNameServer(tp.NameServers()), producer.WithInstanceName(uniqueName()),
		producer.WithQueueSelector(producer.NewHashQueueSelector()), producer.WithSendMsgTimeout(patience))
	must(t, err)
	must(t, p.Start())
	defer func() { _ = p.Shutdown() }()
	for i := range 60 {
		key := strconv.Itoa(i % 6)
		body := ordercheck.Stamp(tp.check.Next([]byte(key)), 200*i) // the larger ones are compressed
		_, err := p.SendSync(patient(t), primitive.NewMessage(tp.name, body).WithShardingKey(key))
		must(t, err)
	}
	tp.join(orderly.ConsumerConfig{}, tp.checked(0))
	tp.verify()
}

func TestNoRaceFaultRetryLaterLosesTheMessage(t *testing.T) {
	t.Parallel()
	tp := plain.get(t).newTopic(1)
	tp.send(tp.producer(orderly.ProducerConfig{}), tp.numbered(1, 3)...)
	var calls seqs
	tp.joinStock(func(msg *primitive.MessageExt) consumer.ConsumeResult {
		if calls.add(msg) == 1 {
			return consumer.ConsumeRetryLater
		}
		return consumer.ConsumeSuccess
	})
	await(t, "the last message", func() bool { return slices.Contains(calls.get(), 3) })
	broker := tp.dial(tp.BrokerAddrs()[0])
	await(t, "the saved offset to pass the failed message", func() bool {
		saved, _, err := broker.SavedOffset(patient(t), tp.name, remoting.Queue{Topic: tp.name})
		must(t, err)
		return saved > 0
	})
	equal(t, "the calls", calls.get(), []uint64{1, 2, 3})
}

func TestNoRaceFaultSuspendSpins(t *testing.T) {
	t.Parallel()
	tp := plain.get(t).newTopic(1)
	tp.send(tp.producer(orderly.ProducerConfig{}), tp.numbered(1, 1)...)
	var calls atomic.Int64
	tp.joinStock(func(*primitive.MessageExt) consumer.ConsumeResult {
		if calls.Add(1) > 1000 {
			return consumer.ConsumeSuccess
		}
		return consumer.SuspendCurrentQueueAMoment
	}, consumer.WithSuspendCurrentQueueTimeMillis(time.Second))
	await(t, "calls that would take 1,000 s with the pause", func() bool { return calls.Load() > 1000 })
}

func TestNoRaceFaultPanicStallsTheQueue(t *testing.T) {
	t.Parallel()
	tp := plain.get(t).newTopic(2)
	sender := tp.producer(orderly.ProducerConfig{Selector: route.Modulo})
	var stalled, healthy seqs
	tp.joinStock(func(msg *primitive.MessageExt) consumer.ConsumeResult {
		if msg.Queue.QueueId == 1 {
			healthy.add(msg)
		} else if stalled.add(msg) == 1 {
			panic("on purpose")
		}
		return consumer.ConsumeSuccess
	})
	for i := range 50 {
		tp.send(sender, tp.numbered(2, 1)...)
		await(t, "the other queue", func() bool { return len(healthy.get()) > i && len(stalled.get()) > 0 })
	}
	equal(t, "the calls for the queue whose handler panicked", stalled.get(), []uint64{1})
}

// giveUpAll runs a stock consumer until it has handled the topic, and then has a rebalance take its queues.
func (tp *topic) giveUpAll(queues int) {
	tp.send(tp.producer(orderly.ProducerConfig{Selector: route.Modulo}), tp.numbered(queues, 3)...)
	var calls seqs
	var revoked atomic.Bool
	c := tp.joinStock(func(msg *primitive.MessageExt) consumer.ConsumeResult {
		calls.add(msg)
		time.Sleep(50 * time.Millisecond) // so that no offset rides on the next pull
		return consumer.ConsumeSuccess
	}, consumer.WithStrategy(func(_, _ string, all []*primitive.MessageQueue, _ []string) []*primitive.MessageQueue {
		if revoked.Load() {
			return nil
		}
		return all
	}))
	tp.send(tp.producer(orderly.ProducerConfig{Selector: route.Modulo}), tp.numbered(queues, 1)...)
	await(tp.t, "every message", func() bool { return len(calls.get()) >= 4*queues })
	revoked.Store(true)
	c.Rebalance()
	must(tp.t, c.Shutdown())
}

func TestNoRaceFaultRebalanceNeverUnlocks(t *testing.T) {
	t.Parallel()
	tp := plain.get(t).newTopic(2)
	tp.giveUpAll(2)
	// This also shows that we respect a stock member's lock.
	ours := tp.join(orderly.ConsumerConfig{DrainTimeout: 5 * time.Second}, nil)
	await(t, "a report that the locks are still held", func() bool {
		return strings.Contains(ours.log.String(), "still holds the lock") || len(ours.queues()) > 0
	})
	equal(t, "the queues that could be locked", ours.queues(), nil)
}

func TestNoRaceFaultRebalanceDropsOffsets(t *testing.T) {
	t.Parallel()
	c := plain.get(t)
	// A periodic save, or an offset that rides on a pull, can hide the fault by chance. Then the test tries again.
	var replays atomic.Int64
	await(t, "a replay of what was handled before the rebalance", func() bool {
		tp := c.newTopic(4)
		tp.giveUpAll(4)
		var last atomic.Int64
		// A concurrent consumer takes no locks, so it shows at once what was saved.
		tp.joinStock(func(msg *primitive.MessageExt) consumer.ConsumeResult {
			if seq := ordercheck.Seq(msg.Body); seq < 4 {
				replays.Add(1)
			} else if seq == 5 {
				last.Add(1)
			}
			return consumer.ConsumeSuccess
		}, consumer.WithConsumerOrder(false))
		tp.send(tp.producer(orderly.ProducerConfig{Selector: route.Modulo}), tp.numbered(4, 1)...)
		await(t, "the last messages", func() bool { return last.Load() >= 4 })
		return replays.Load() > 0
	})
}
