//go:build containers

package rabbit_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/url"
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
		if state := q.state(); state.Messages != 0 || state.Consumers != 0 || conn.IsClosed() {
			t.Fatalf("the queue is %+v, and the connection closed: %v", state, conn.IsClosed())
		}
	})
}

func TestDropInReportsWhatItCannotMend(t *testing.T) {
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

func newImpatientQueue(t *testing.T, kind rabbit.QueueType, timeout time.Duration) *queue {
	checkTimeoutsOften.Do(func() { onBroker(t, "application:set_env(rabbit, channel_tick_interval, 500).") })
	q := newQueue(t, kind, amqp.Table{amqp.ConsumerTimeoutArg: timeout.Milliseconds()})
	q.fill(3)
	return q
}

func TestSubscribesAgainAfterTheBrokersAckTimeout(t *testing.T) {
	onBothTypes(t, func(t *testing.T, kind rabbit.QueueType) {
		q := newImpatientQueue(t, kind, 2*time.Second)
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
		q := newImpatientQueue(t, kind, timeout)
		c := startWork(t, rabbit.WorkQueueConfig{Queue: q.name, AckTimeout: timeout}, orderly.ConsumerConfig{}, fail)
		c.awaitLog("subscribed", 4)
		if c.logged("close to the ack timeout") < 3 || c.logged("timed out") > 0 {
			t.Fatal("the broker's timeout came first")
		}
		check(t, c.stop())
		q.awaitReady(3)
	})
}

func TestStopsBeforeAUsersDeliveryLimit(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		args       amqp.Table
		configured int
		limit      int
	}{
		"default":    {nil, 0, 20},
		"argument":   {amqp.Table{"x-delivery-limit": 3, "x-max-length": 99, "x-overflow": "reject-publish", "x-single-active-consumer": true}, 0, 3},
		"only one":   {amqp.Table{"x-delivery-limit": 1}, 0, 1},
		"configured": {nil, 4, 4},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			q := newQueue(t, rabbit.Quorum, c.args)
			q.fill(3)
			cfg := rabbit.WorkQueueConfig{Queue: q.name, Prefetch: 3, AckTimeout: time.Second, DeliveryLimit: c.configured}
			err := startWork(t, cfg, orderly.ConsumerConfig{}, fail).wait()
			wantError(t, err, fmt.Sprintf("delivery limit is %d;", c.limit))
			if !errors.Is(err, rabbit.ErrDeliveryLimit) {
				t.Fatalf("%v is not ErrDeliveryLimit", err)
			}
			q.awaitReady(3)
		})
	}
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

func TestLostConnectionsDoNotUseUpAUsersDeliveryLimit(t *testing.T) {
	t.Parallel()
	q := newQueue(t, rabbit.Quorum, amqp.Table{"x-delivery-limit": 3})
	q.fill(1)
	network, client := faulty(t)
	c := startWork(t, rabbit.WorkQueueConfig{Queue: q.name, Client: client, Prefetch: rabbit.Fair}, defaults, func(ctx context.Context, _ amqp.Delivery) error {
		network.Cut()
		<-ctx.Done()
		return ctx.Err()
	})
	wantError(t, c.wait(), "delivery limit is 3;")
	q.awaitReady(1)
}

// giveBack uses up deliveries of the first message, as consumers that crash would.
func (q *queue) giveBack(times int) {
	q.t.Helper()
	for range times {
		eventually(q.t, "the message is back", func() bool {
			d, ok, err := q.ch.Get(q.name, false)
			check(q.t, err)
			return ok && d.Reject(true) == nil
		})
	}
}

func TestTheDeliveryLimitIsKnownFromTheStart(t *testing.T) {
	t.Parallel()
	low := newQueue(t, rabbit.Quorum, amqp.Table{"x-delivery-limit": 5})
	low.fill(1)
	low.giveBack(5)
	c := startWork(t, rabbit.WorkQueueConfig{Queue: low.name}, defaults, fail)
	c.awaitLog("returns=5 limit=5", 1)
	wantError(t, c.stop(), "has now dropped")

	high := newQueue(t, rabbit.Quorum, amqp.Table{"x-delivery-limit": 1000})
	high.fill(1)
	high.giveBack(16)
	network, client := faulty(t)
	c = startWork(t, rabbit.WorkQueueConfig{Queue: high.name, Client: client}, defaults, fail)
	c.awaitLog("handler failed", 1)
	network.Cut()
	c.awaitLog("subscribed", 2)
	if err := c.stop(); err != nil || c.logged("keeps coming back") > 0 {
		t.Fatalf("a false alarm: %v", err)
	}
}
