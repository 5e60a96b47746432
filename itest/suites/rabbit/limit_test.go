//go:build containers

package rabbit_test

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit"
	"github.com/evenkeel/evenkeel/orderly"
)

func limited(limit int) amqp.Table { return amqp.Table{"x-delivery-limit": limit} }

// drain handles the queue until every message that was sent has been seen.
func (q *queue) drain() {
	q.t.Helper()
	var seen bodies
	c := startWork(q.t, rabbit.WorkQueueConfig{Queue: q.name}, defaults, func(_ context.Context, d amqp.Delivery) error { seen.add(d.Body); return nil })
	eventually(q.t, "every message is handled", func() bool { return seen.count() == q.sent })
	check(q.t, c.stop())
}

func TestCleanStopsDropNothing(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		args     amqp.Table
		prefetch rabbit.Prefetch
		stops    int
	}{
		"adaptive":  {nil, rabbit.Adaptive, 23},
		"fixed":     {nil, 100, 23},
		"limit one": {limited(1), 100, 4},
		"limit 0":   {limited(0), 200, 3},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			q := newQueue(t, rabbit.Quorum, c.args)
			q.fill(120)
			for range c.stops {
				worker := startWork(t, rabbit.WorkQueueConfig{Queue: q.name, Prefetch: c.prefetch}, defaults, fail)
				eventually(t, "it holds many", func() bool { return worker.holds() >= 20 })
				check(t, worker.stop())
			}
			q.drain()
		})
	}
}

func TestAPoisonMessageStopsNoReplicaAndIsNotDropped(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		args   amqp.Table
		stated int
	}{
		"argument": {amqp.Table{"x-delivery-limit": 3, "x-max-length": 99, "x-overflow": "reject-publish"}, 0},
		"stated":   {nil, 2},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			q := newQueue(t, rabbit.Quorum, c.args)
			q.fill(1)
			var replicas []*consumer
			for range 8 {
				replicas = append(replicas, startWork(t, rabbit.WorkQueueConfig{Queue: q.name, AckTimeout: time.Second, DeliveryLimit: c.stated}, defaults, fail))
			}
			eventually(t, "it has come back more often than the limit", func() bool {
				var reopens, moves int
				for _, replica := range replicas {
					reopens, moves = reopens+replica.logged("close to the ack timeout"), moves+replica.logged("moving messages")
				}
				return reopens > 6 && moves > 0
			})
			for _, replica := range replicas {
				replica.cancel()
			}
			for _, replica := range replicas {
				check(t, replica.wait())
			}
			q.drain()
		})
	}
}

func TestRequeuesAndLostConnectionsDropNothing(t *testing.T) {
	t.Parallel()
	for name, giveBack := range map[string]func(context.Context, amqp.Delivery, func()) error{
		"nack":   func(_ context.Context, d amqp.Delivery, _ func()) error { return d.Nack(false, true) },
		"reject": func(_ context.Context, d amqp.Delivery, _ func()) error { return d.Reject(true) },
		"cut":    func(ctx context.Context, _ amqp.Delivery, cut func()) error { cut(); <-ctx.Done(); return ctx.Err() },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			q := newQueue(t, rabbit.Quorum, limited(4))
			check(t, q.ch.QueueBind(q.name, q.name+".key", "amq.direct", false, nil))
			check(t, q.ch.Publish("amq.direct", q.name+".key", false, false, amqp.Publishing{Type: "job", UserId: user, Headers: amqp.Table{"n": int32(7)}}))
			network, client := faulty(t)
			var calls atomic.Int64
			startWork(t, rabbit.WorkQueueConfig{Queue: q.name, Client: client}, defaults, func(ctx context.Context, d amqp.Delivery) error {
				if d.Exchange != "amq.direct" || d.RoutingKey != q.name+".key" || d.Type != "job" || d.Headers["n"] != int32(7) {
					t.Errorf("it came back as %+v", d)
				}
				if calls.Add(1) > 6 {
					return nil
				}
				return giveBack(ctx, d, func() { network.Cut() })
			})
			eventually(t, "it has come back more often than the limit", func() bool { return calls.Load() > 6 })
		})
	}
}

func TestADeadLetterExchangeGetsWhatReachesTheLimit(t *testing.T) {
	t.Parallel()
	q, dead := newQueueWithDeadLetters(t, rabbit.Quorum, limited(2))
	q.fill(1)
	network, client := faulty(t)
	var handled atomic.Bool
	c := startWork(t, rabbit.WorkQueueConfig{Queue: q.name, Client: client}, defaults, func(ctx context.Context, d amqp.Delivery) error {
		if string(d.Body) == "1" {
			network.Cut()
			<-ctx.Done()
		}
		handled.Store(ctx.Err() == nil)
		return ctx.Err()
	})
	dead.awaitReady(1)
	q.fill(1)
	eventually(t, "the consumer goes on", handled.Load)
	check(t, c.stop())
}

func TestALongPauseDoesNotUseUpTheDeliveryLimit(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ ordered, deadLetters bool }{
		"source": {true, false}, "source with dead letters": {true, true}, "work queue with dead letters": {false, true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var q *queue
			if c.deadLetters {
				q, _ = newQueueWithDeadLetters(t, rabbit.Quorum, limited(2))
			} else {
				q = newQueue(t, rabbit.Quorum, limited(2))
			}
			q.fill(3)
			var source orderly.Source
			var err error
			engine := orderly.ConsumerConfig{Control: &orderly.Control{}}
			if c.ordered {
				source, err = rabbit.NewQueueSource(rabbit.QueueSourceConfig{Brokers: urls(), Client: steady, Queues: []string{q.name}, AckTimeout: 10 * time.Second})
			} else {
				engine.Order = orderly.Unordered
				source, err = rabbit.NewWorkQueue(rabbit.WorkQueueConfig{Brokers: urls(), Client: steady, Queue: q.name, AckTimeout: 10 * time.Second})
			}
			check(t, err)
			engine.Control.Pause()
			var seen bodies
			paused := start(t, engine, func(ctx context.Context, engine orderly.ConsumerConfig) error {
				return orderly.Consume(ctx, source, func(_ context.Context, msg orderly.Message) error { seen.add(msg.Value); return nil }, engine)
			})
			paused.awaitLog("subscribed", 1)
			time.Sleep(25 * time.Second) // long enough to come near the ack timeout four times
			if n := paused.logged("subscribed"); n > 1 || paused.returned() {
				t.Fatalf("it subscribed %d times while it was paused", n)
			}
			q.awaitReady(3)
			q.fill(2)
			eventually(t, "it shows the pause and the lag", func() bool { state := paused.queueState(); return state.Paused && state.Lag == 5 })
			engine.Control.Resume()
			eventually(t, "all are handled", func() bool { return seen.count() == q.sent })
			check(t, paused.stop())
		})
	}
}

func TestGivingJobsBackSparesALimitThatAPolicySets(t *testing.T) {
	t.Parallel()
	q := newQueue(t, rabbit.Quorum, nil)
	onBroker(t, `ok = rabbit_policy:set(<<"/">>, <<"`+q.name+`">>, <<"^`+q.name+`$">>, [{<<"delivery-limit">>, 2}], 0, <<"queues">>, <<"test">>).`)
	var seen bodies
	_, long := startStuck(t, q, func(d amqp.Delivery) { seen.add(d.Body) })
	// The other consumer takes all but one, and stays full, so that one has nowhere to go.
	other := openQueue(t, q.name)
	check(t, other.ch.Qos(q.sent-seen.count()-1, 0, false))
	taken, err := other.ch.Consume(q.name, "", false, false, false, false, nil)
	check(t, err)
	var redelivered bool
	for range q.sent - seen.count() - 1 {
		d := <-taken
		seen.add(d.Body)
		redelivered = redelivered || d.Redelivered
	}
	time.Sleep(4 * time.Second) // long enough to give the last job back five times
	long.open()
	eventually(t, "the last job is handled", func() bool { return seen.count() == q.sent })
	if !redelivered {
		t.Fatal("nothing was given back")
	}
}

func TestTheDefaultLimitIsThatOfTheBroker(t *testing.T) {
	t.Parallel()
	q := newQueue(t, rabbit.Quorum, nil)
	q.fill(1)
	q.giveBack(16)
	var seen bodies
	c := startWork(t, rabbit.WorkQueueConfig{Queue: q.name}, defaults, func(_ context.Context, d amqp.Delivery) error { seen.add(d.Body); return nil })
	eventually(t, "it is handled", func() bool { return seen.count() == 1 })
	version, _ := connect(t).Properties["version"].(string)
	if moved := c.logged("moving messages") > 0; moved == strings.HasPrefix(version, "3.") {
		t.Fatalf("on %s, moved is %v", version, moved)
	}
}

func TestAMessageThatCannotBeMovedIsHandledAndItsLossReported(t *testing.T) {
	t.Parallel()
	q := newQueue(t, rabbit.Quorum, limited(2))
	q.fill(1)
	q.giveBack(2)
	var calls atomic.Int64
	c := startWork(t, rabbit.WorkQueueConfig{Brokers: readOnly(t), Queue: q.name, DeliveryLimit: 2}, quickRetries, func(_ context.Context, d amqp.Delivery) error {
		calls.Add(1)
		return d.Nack(false, true)
	})
	c.awaitLog("cannot be moved", 1)
	eventually(t, "it is retried in place", func() bool { return calls.Load() > 3 })
	if err := c.stop(); !errors.Is(err, rabbit.ErrDeliveryLimit) {
		t.Fatalf("got %v", err)
	}
}
