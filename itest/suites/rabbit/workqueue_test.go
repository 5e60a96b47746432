//go:build containers

package rabbit_test

import (
	"context"
	"errors"
	"maps"
	"net/url"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit"
	"github.com/evenkeel/evenkeel/orderly"
)

var errHandler = errors.New("the handler failed")

func succeed(context.Context, amqp.Delivery) error { return nil }
func fail(context.Context, amqp.Delivery) error    { return errHandler }

func TestDropInSettlesAsTheHandlerSays(t *testing.T) {
	onBothTypes(t, func(t *testing.T, kind rabbit.QueueType) {
		dead := newQueue(t, rabbit.Classic, nil)
		q := newQueue(t, kind, amqp.Table{"x-dead-letter-exchange": "", "x-dead-letter-routing-key": dead.name})
		q.fill(6)
		var mu sync.Mutex
		calls := map[string]int{}
		conn := connect(t)
		c := start(t, orderly.ConsumerConfig{}, func(ctx context.Context, _ orderly.ConsumerConfig) error {
			return rabbit.Consume(ctx, conn, q.name, func(_ context.Context, d amqp.Delivery) error {
				mu.Lock()
				defer mu.Unlock()
				body := string(d.Body)
				calls[body]++
				switch first := calls[body] == 1; {
				case body == "1" && first:
					return errHandler
				case body == "2":
					// Many at once would take message 1 along, and a second ack would close the channel.
					if d.Ack(true) != nil || d.Ack(false) == nil {
						t.Error("the first ack must succeed and the second fail")
					}
				case body == "3" && !d.Redelivered:
					return d.Nack(false, true)
				case body == "4":
					return errors.Join(d.Reject(false), errHandler)
				case body == "5" && first:
					panic("the handler panicked")
				}
				return nil
			})
		})
		want := map[string]int{"1": 2, "2": 1, "3": 2, "4": 1, "5": 2, "6": 1}
		eventually(t, "each had its calls", func() bool {
			mu.Lock()
			defer mu.Unlock()
			return maps.Equal(calls, want)
		})
		check(t, c.stop())
		dead.awaitReady(1)
		eventually(t, "its consumers are gone", func() bool { return q.state().Consumers == 0 })
		if state := q.state(); state.Messages != 0 || conn.IsClosed() {
			t.Fatalf("the queue is %+v, and the connection closed: %v", state, conn.IsClosed())
		}
	})
}

func TestDropInReportsWhatItCannotFix(t *testing.T) {
	t.Parallel()
	q, conn := newQueue(t, rabbit.Classic, nil), connect(t)
	wantError(t, rabbit.Consume(patiently(t), conn, "no-such-queue", succeed), "no queue 'no-such-queue'")

	c := start(t, orderly.ConsumerConfig{}, func(ctx context.Context, _ orderly.ConsumerConfig) error {
		return rabbit.Consume(ctx, conn, q.name, succeed)
	})
	eventually(t, "it has subscribed", func() bool { return q.state().Consumers == 1 })
	check(t, conn.Close())
	wantError(t, c.wait(), "the connection is closed")

	recovering, err := amqp.DialConfig(broker.URL(), amqp.Config{Recovery: &amqp.Recovery{}})
	check(t, err)
	defer recovering.Close()
	wantError(t, rabbit.Consume(patiently(t), recovering, q.name, succeed), "automatic recovery")
}

func TestWorkQueueAsASource(t *testing.T) {
	onBothTypes(t, func(t *testing.T, kind rabbit.QueueType) {
		const workers = 50
		q := openQueue(t, unique())
		w, err := rabbit.NewWorkQueue(rabbit.WorkQueueConfig{Brokers: urls(), Client: steady, Queue: q.name, Declare: kind})
		check(t, err)
		var running, handled atomic.Int64
		all := newGate(t)
		c := start(t, orderly.ConsumerConfig{Order: orderly.Unordered, Workers: workers}, func(ctx context.Context, cfg orderly.ConsumerConfig) error {
			return orderly.Consume(ctx, w, func(_ context.Context, msg orderly.Message) error {
				if running.Add(1) == workers {
					all.open()
				}
				all.pass()
				if msg.Topic == q.name {
					handled.Add(1)
				}
				return nil
			}, cfg)
		})
		c.awaitLog("subscribed", 1)
		q.fill(500)
		eventually(t, "all are handled", func() bool { return handled.Load() == 500 })

		_, err = q.ch.QueueDelete(q.name, false, false, false)
		check(t, err)
		c.awaitLog("subscribed", 2)
		q.fill(1)
		eventually(t, "the queue is in use again", func() bool { return handled.Load() == 501 })
		check(t, errors.Join(w.Close(), c.wait()))
	})
}

func TestAHandlerThatFinishesAfterAReconnectAcksNothing(t *testing.T) {
	onBothTypes(t, func(t *testing.T, kind rabbit.QueueType) {
		q := newQueue(t, kind, nil)
		q.fill(10)
		network, client := faulty(t)
		var begun, finished, retries atomic.Int64
		late := newGate(t)
		c := startWork(t, rabbit.WorkQueueConfig{Queue: q.name, Client: client, Prefetch: 2}, orderly.ConsumerConfig{Workers: 8, RetryMax: 100 * time.Millisecond},
			func(_ context.Context, d amqp.Delivery) error {
				if begun.Add(1) > 2 {
					retries.Add(1)
					return errHandler
				}
				late.pass()
				defer finished.Add(1)
				return d.Ack(false)
			})
		eventually(t, "two handlers run", func() bool { return begun.Load() == 2 })
		network.Cut()
		eventually(t, "the new channel has the same tags", func() bool { state := c.queueState(); return retries.Load() > 0 && state.Buffered+state.InFlight == 2 })
		late.open()
		eventually(t, "the old handlers have finished", func() bool { return finished.Load() == 2 })
		since := retries.Load()
		eventually(t, "a stray ack has had time", func() bool { return retries.Load() > since+6 })
		q.awaitReady(8)
		check(t, c.stop())
		q.awaitReady(10)
	})
}

func TestWorkQueueMovesToAnotherURL(t *testing.T) {
	t.Parallel()
	q := newQueue(t, rabbit.Quorum, nil)
	first, _ := faulty(t)
	address, err := first.Addr(broker.Addr())
	check(t, err)
	viaFirst := url.URL{Scheme: "amqp", User: url.UserPassword(user, password), Host: address}
	w := startPaced(t, rabbit.WorkQueueConfig{Brokers: []string{viaFirst.String(), broker.URL()}, Queue: q.name}, 1, 0)
	w.awaitLog("broker="+address, 1)
	first.Refuse()
	w.awaitLog("broker="+broker.Addr(), 1)
	eventually(t, "the old consumer is gone", func() bool { return q.state().Consumers == 1 })
	q.fill(10)
	w.finish(q)
}

// checkTimeoutsOften has new channels look for late acks twice a second instead of once a minute.
var checkTimeoutsOften sync.Once

func newAckTimeoutQueue(t *testing.T, kind rabbit.QueueType, timeout time.Duration) *queue {
	checkTimeoutsOften.Do(func() { onBroker(t, "application:set_env(rabbit, channel_tick_interval, 500).") })
	q := newQueue(t, kind, amqp.Table{amqp.ConsumerTimeoutArg: timeout.Milliseconds()})
	q.fill(3)
	return q
}

func TestSubscribesAgainAfterTheBrokersAckTimeout(t *testing.T) {
	onBothTypes(t, func(t *testing.T, kind rabbit.QueueType) {
		q := newAckTimeoutQueue(t, kind, 2*time.Second)
		var handled atomic.Int64
		c := startWork(t, rabbit.WorkQueueConfig{Queue: q.name}, orderly.ConsumerConfig{}, func(ctx context.Context, d amqp.Delivery) error {
			if string(d.Body) == "1" && !d.Redelivered {
				<-ctx.Done()
				return ctx.Err()
			}
			handled.Add(1)
			return nil
		})
		c.awaitLog("timed out", 1)
		eventually(t, "all are handled", func() bool { return handled.Load() >= 3 })
	})
}

func TestReopensBeforeTheBrokersAckTimeout(t *testing.T) {
	onBothTypes(t, func(t *testing.T, kind rabbit.QueueType) {
		const timeout = 20 * time.Second
		q := newAckTimeoutQueue(t, kind, timeout)
		c := startWork(t, rabbit.WorkQueueConfig{Queue: q.name, AckTimeout: timeout}, orderly.ConsumerConfig{}, fail)
		c.awaitLog("subscribed", 4)
		if c.logged("close to the ack timeout") < 3 || c.logged("timed out") > 0 {
			t.Fatal("the broker's timeout came first")
		}
		check(t, c.stop())
		q.awaitReady(3)
	})
}

func TestAClassicQueueHasNoDeliveryLimit(t *testing.T) {
	t.Parallel()
	q := newQueue(t, rabbit.Classic, nil)
	q.fill(1)
	c := startWork(t, rabbit.WorkQueueConfig{Queue: q.name, AckTimeout: time.Second}, orderly.ConsumerConfig{}, fail)
	c.awaitLog("subscribed", 22)
	check(t, c.stop())
}

const crashes = 25

func TestADeclaredWorkQueueOutlastsCrashes(t *testing.T) {
	t.Parallel()
	q := openQueue(t, unique())
	network, client := faulty(t)
	cfg := rabbit.WorkQueueConfig{Queue: q.name, Client: client, Declare: rabbit.Quorum, Prefetch: 3}
	for i := range crashes {
		c := startWork(t, cfg, orderly.ConsumerConfig{}, fail)
		if i == 0 {
			c.awaitLog("subscribed", 1)
			q.fill(3)
		}
		eventually(t, "all three are held", func() bool { state := c.queueState(); return state.Buffered+state.InFlight == 3 })
		heal := network.Refuse()
		_ = c.stop()
		heal()
	}
	q.awaitReady(3)
}

func TestAStopThatMayHaveLostAcksSaysSo(t *testing.T) {
	t.Parallel()
	q, s := newQueue(t, rabbit.Classic, nil), newStream(t, rabbit.Topology{Shards: 1, QueueType: rabbit.Classic})
	q.fill(1)
	check(t, send(t, rabbit.SinkConfig{}, s.messages(1, 1)...))
	network, client := faulty(t)
	last := newGate(t)
	consumers := []*consumer{
		startWork(t, rabbit.WorkQueueConfig{Queue: q.name, Client: client}, defaults, func(context.Context, amqp.Delivery) error { last.pass(); return nil }),
		s.join(rabbit.SourceConfig{Client: client}, defaults, func(context.Context, orderly.Message) error { last.pass(); return nil }),
	}
	for _, c := range consumers {
		eventually(t, "a handler runs", func() bool { return c.queueState().InFlight == 1 })
		c.cancel()
	}
	network.Blackhole()
	last.open()
	for _, c := range consumers {
		wantError(t, c.wait(), "may be handled again")
	}
}

func TestReopeningKeepsAnAutoDeleteQueue(t *testing.T) {
	t.Parallel()
	q := openQueue(t, unique())
	_, err := q.ch.QueueDeclare(q.name, true, true, false, false, nil)
	check(t, err)
	q.fill(100)
	var fixed atomic.Bool
	var seen bodies
	network, client := faulty(t)
	c := startWork(t, rabbit.WorkQueueConfig{Queue: q.name, Client: client, AckTimeout: time.Second}, quickRetries, func(_ context.Context, d amqp.Delivery) error {
		if !fixed.Load() {
			return errHandler
		}
		seen.add(d.Body)
		return nil
	})
	c.awaitLog("close to the ack timeout", 3)
	fixed.Store(true)
	eventually(t, "all are handled", func() bool { return seen.count() == 100 })
	// The last consumer's going deletes the queue, so there is nothing to wait for.
	heal := network.Refuse()
	eventually(t, "the queue is gone", func() bool {
		ch, err := connect(t).Channel()
		check(t, err)
		_, err = ch.QueueDeclarePassive(q.name, true, true, false, false, nil)
		return err != nil
	})
	heal()
	wantError(t, c.wait(), "deleted the auto-delete queue")
}

func TestStreamsAreRefused(t *testing.T) {
	t.Parallel()
	q := newQueue(t, "stream", nil)
	for _, brokers := range [][]string{urls(), readOnly(t)} {
		wantError(t, startWork(t, rabbit.WorkQueueConfig{Brokers: brokers, Queue: q.name}, defaults, succeed).wait(), "is a stream")
		wantError(t, q.stream().consume(rabbit.QueueSourceConfig{Brokers: brokers}, defaults, nil).wait(), "is a stream")
	}
}

func TestResizingLeavesASingleActiveConsumerActive(t *testing.T) {
	onBothTypes(t, func(t *testing.T, kind rabbit.QueueType) {
		for _, brokers := range [][]string{urls(), readOnly(t)} {
			q := newQueue(t, kind, amqp.Table{amqp.SingleActiveConsumerArg: true})
			var last, disorder, byStandby atomic.Int64
			active := startWork(t, rabbit.WorkQueueConfig{Brokers: brokers, Queue: q.name}, defaults, func(_ context.Context, d amqp.Delivery) error {
				if string(d.Body) != strconv.FormatInt(last.Add(1), 10) {
					disorder.Add(1)
				}
				return nil
			})
			active.awaitLog("subscribed", 1)
			standby := startWork(t, rabbit.WorkQueueConfig{Brokers: brokers, Queue: q.name}, defaults, func(context.Context, amqp.Delivery) error {
				byStandby.Add(1)
				return nil
			})
			standby.awaitLog("subscribed", 1)
			q.fill(400)
			eventually(t, "all are handled", func() bool { return last.Load()+byStandby.Load() >= 400 })
			if disorder.Load()+byStandby.Load() > 0 {
				t.Fatalf("%d were out of order, and the standby got %d", disorder.Load(), byStandby.Load())
			}
		}
	})
}

func TestPermanentFailuresGoToTheDeadLetterExchange(t *testing.T) {
	onBothTypes(t, func(t *testing.T, kind rabbit.QueueType) {
		const bad, good = 3000, 100
		q, dead := newQueueWithDeadLetters(t, kind, nil)
		q.fill(bad + good)
		var seen bodies
		c := startWork(t, rabbit.WorkQueueConfig{Queue: q.name}, orderly.ConsumerConfig{DeadLetter: rabbit.Reject}, func(_ context.Context, d amqp.Delivery) error {
			if n, _ := strconv.Atoi(string(d.Body)); n <= bad {
				return orderly.Permanent(errHandler)
			}
			seen.add(d.Body)
			return nil
		})
		began := time.Now()
		eventually(t, "the good ones are handled", func() bool { return seen.count() == good })
		dead.awaitReady(bad)
		t.Logf("they cleared in %v", time.Since(began))
		if n := c.logged("rejecting a message"); n != bad {
			t.Errorf("%d were logged", n)
		}
	})
}

func TestRejectNeverDropsAMessage(t *testing.T) {
	t.Parallel()
	reject := func(cfg rabbit.WorkQueueConfig) *consumer {
		return startWork(t, cfg, orderly.ConsumerConfig{DeadLetter: rabbit.Reject}, func(context.Context, amqp.Delivery) error { return orderly.Permanent(errHandler) })
	}
	var q *queue
	for want, args := range map[string]amqp.Table{"set HasDeadLetterExchange": nil, "no exchange 'missing'": {"x-dead-letter-exchange": "missing"}} {
		next := newQueue(t, rabbit.Classic, args)
		next.fill(1)
		c := reject(rabbit.WorkQueueConfig{Queue: next.name})
		c.awaitLog(want, 1)
		check(t, c.stop())
		if next.awaitReady(1); args == nil {
			q = next
		}
	}
	dead := newQueue(t, rabbit.Classic, nil)
	onBroker(t, `ok = rabbit_policy:set(<<"/">>, <<"`+q.name+`">>, <<"^`+q.name+`$">>, [{<<"dead-letter-exchange">>, <<"amq.direct">>}], 0, <<"queues">>, <<"test">>).`)
	check(t, q.ch.QueueBind(dead.name, q.name, "amq.direct", false, nil))
	reject(rabbit.WorkQueueConfig{Queue: q.name, HasDeadLetterExchange: true})
	dead.awaitReady(1)
}
