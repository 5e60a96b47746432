package conformance

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/evenkeel/evenkeel/core/route"
	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/orderly"
)

// moment is how long a case watches for something that must not happen.
const moment = 500 * time.Millisecond

func (m *member) failing() (stuck []orderly.Unfinished) {
	for _, q := range m.monitor.Snapshot() {
		stuck = append(stuck, q.Failing...)
	}
	return stuck
}

func (m *member) healthy() bool { return m.monitor.Health() == nil }

func limiterHoldsMessagesBack(t *trial) {
	const burst = 5
	keys := someKeys(10)
	limiter := rate.NewLimiter(rate.Every(time.Hour), burst)
	limited := role{cfg: orderly.ConsumerConfig{Limiter: limiter, MaxAttempts: 1, DeadLetter: t.refuseDeadLetters}}
	t.send(keys, 4)
	m := t.join(limited)
	t.awaitAllBut(40 - burst)
	t.await("the others to wait in no worker", func() bool {
		return m.buffered() > 0 && !slices.ContainsFunc(m.monitor.Snapshot(), func(q orderly.QueueState) bool { return q.InFlight > 0 })
	})
	t.holds("the limit is kept", moment, func() bool { return t.unhandled() == 40-burst })
	m.stop() // It fails if the wait counts towards the drain.

	m = t.join(limited)
	t.await("messages to wait", func() bool { return m.buffered() > 0 })
	limiter.SetLimit(1000)
	t.awaitAll()
	m.stop()
	if t.SavesGaps {
		t.verify()
	}
	t.verify(ordercheck.Repeated)
}

func pauseOfEverything(t *trial) {
	keys := someKeys(10)
	var control orderly.Control
	control.Pause()
	paused := t.join(role{cfg: orderly.ConsumerConfig{Control: &control}, shortSession: true})
	t.send(keys, 4)
	paused.awaitQueues(2)
	t.await("the member to be healthy", paused.healthy)
	t.holds("a paused member keeps its queues", t.pastTheSession(), func() bool {
		return paused.healthy() && len(paused.monitor.Snapshot()) == 2
	})

	// One queue goes to a member that works, and comes back.
	other := t.join(role{})
	paused.awaitQueues(1)
	other.awaitQueues(1)
	// On RabbitMQ a newcomer may take both queues until it has heard of the other member.
	t.await("the working member's queue to be handled", func() bool { return t.unhandled() <= 20 })
	other.stop()
	paused.awaitQueues(2)
	t.send(keys, 1)
	t.holds("a paused member handles nothing", moment, func() bool { return paused.handled.Load() == 0 })
	control.Resume()
	t.awaitAll()
	paused.stop()
	t.verify()
}

func pauseOfOneQueue(t *trial) {
	even, odd := keyRange(0, 2, 5), keyRange(1, 2, 5)
	var control orderly.Control
	var in inbox
	m := t.join(role{cfg: orderly.ConsumerConfig{Control: &control}, work: in.keep})
	t.send(even, 1)
	t.awaitAll()
	queue := in.all()[0].Queue()
	control.Pause(queue)
	t.send(even, 4)
	t.send(odd, 10)
	t.awaitAllBut(20)
	t.holds("the paused queue waits", moment, func() bool { return t.unhandled() == 20 })
	control.Resume(queue)
	t.awaitAll()
	m.stop()
	t.verify()
}

// lagFailingAndSkip has one key stuck in each way: in its handler, after RetryAfter, and in its dead letter.
func lagFailingAndSkip(t *trial) {
	keys, dead := someKeys(13), t.deadTopic("dead")
	stuck, others := keys[:3], keys[3:]
	errNoRoom := errors.New("no room for dead letters")
	results := map[string]error{"0": errOnPurpose, "1": orderly.RetryAfter(errOnPurpose, time.Hour), "2": orderly.Permanent(errOnPurpose)}
	var control orderly.Control
	var room atomic.Bool
	m := t.join(role{
		cfg: orderly.ConsumerConfig{Control: &control, DeadLetter: func(ctx context.Context, msg orderly.Message, cause error) error {
			if !room.Load() {
				return errNoRoom
			}
			return dead.store(ctx, msg, cause)
		}},
		work: func(_ context.Context, _ *member, msg orderly.Message) error {
			if ordercheck.Seq(msg.Value) == 1 {
				return results[string(msg.Key)]
			}
			return nil
		},
	})
	awaitLag := func(lag int64) {
		t.await("the lag to be right", func() bool {
			queues := m.monitor.Snapshot()
			return len(queues) == 1 && queues[0].Lag == lag
		})
	}
	t.send(stuck, 1)
	t.send(others, 30)
	t.awaitAllBut(3)
	awaitLag(3)
	t.await("three failing keys, each with its error", func() bool {
		failing := m.failing()
		return len(failing) == 3 && !slices.ContainsFunc(failing, func(u orderly.Unfinished) bool {
			return string(u.Key) == "2" && !errors.Is(u.Err, errNoRoom) || string(u.Key) != "2" && !errors.Is(u.Err, errOnPurpose)
		})
	})

	// What the member has not read counts too.
	control.Pause()
	t.send(others, 50)
	awaitLag(503)
	control.Resume()
	t.awaitAllBut(3)

	queue, failing := m.monitor.Snapshot()[0].Queue, m.failing()
	if control.Skip(queue, failing[0].Offset+100_000) == nil {
		t.errorf("Skip took a message that does not exist")
	}
	room.Store(true)
	for _, u := range failing {
		if string(u.Key) != "2" {
			t.must("skipping", control.Skip(queue, u.Offset))
		}
	}
	t.send(keys, 1)
	t.awaitAll()
	awaitLag(0)
	m.stop()
	t.verify()
	t.verifyCaughtUp(keys)
	dead.expect(stuck, 1)
}

func drainingComesBeforeCancelling(t *trial) {
	var inside atomic.Bool
	m := t.join(role{work: func(ctx context.Context, _ *member, _ orderly.Message) error {
		inside.Store(true)
		defer inside.Store(false)
		select {
		case <-orderly.Draining(ctx):
		case <-ctx.Done():
		}
		return ctx.Err()
	}})
	keys := someKeys(1)
	t.send(keys, 1)
	t.await("the handler to start", inside.Load)
	t.holds("nothing drains", moment, inside.Load)
	m.stop()
	if t.unhandled() > 0 {
		t.fatalf("the handler was cancelled before it learnt of the drain")
	}
	t.verifyCaughtUp(keys)
}

func keylessUnordered(t *trial) {
	const keyless, atOnce = 100, 16
	t.sender = t.newSenderWith(orderly.ProducerConfig{Selector: route.Modulo, KeylessUnordered: true})
	keys := someKeys(4)
	var mu sync.Mutex
	arrived, perQueue := 0, map[orderly.Queue]int{}
	together, release := t.gate()
	m := t.join(role{
		cfg: orderly.ConsumerConfig{KeylessUnordered: true}, unchecked: true,
		work: func(_ context.Context, m *member, msg orderly.Message) error {
			if len(msg.Key) > 0 {
				defer t.check.Begin(m.id, msg.Key, ordercheck.Seq(msg.Value)).End(true)
				time.Sleep(time.Millisecond)
				return nil
			}
			mu.Lock()
			perQueue[msg.Queue()]++
			if arrived++; arrived == atOnce {
				release()
			}
			mu.Unlock()
			<-together
			return nil
		},
	})
	t.send(keys, 1) // A queue whose first write must be retried counts as down for a moment.
	for range 10 {
		t.sendMessages(append(t.next(keys, 2), slices.Repeat([]orderly.Message{t.message(nil, 1)}, keyless/10)...)...)
	}
	t.await("messages with no key to run side by side", func() bool { return m.handled.Load() == keyless+4*21 })
	m.stop()
	t.verify()
	for queue, n := range perQueue {
		if n > keyless*6/10 {
			t.errorf("queue %v got %d of %d messages with no key", queue, n, keyless)
		}
	}
}

func health(t *trial) {
	owner := t.join(role{})
	owner.awaitQueues(1)
	t.await("the member to be healthy", owner.healthy)
	// With one queue, one of the two is spare.
	second := t.join(role{})
	t.await("both members to be healthy", func() bool {
		if err := owner.monitor.Health(); err != nil {
			t.errorf("a rebalance made a member unhealthy: %w", err)
		}
		return second.healthy()
	})
	t.holds("both stay healthy", 4*moment, func() bool { return owner.healthy() && second.healthy() })
	second.stop()
	owner.stop()

	owner = t.join(role{shortSession: true})
	owner.awaitQueues(1)
	t.await("the member to be healthy", owner.healthy)

	for _, cutOff := range []func() func(){owner.via.Refuse, owner.via.Blackhole} {
		heal := cutOff()
		t.await("a member that is cut off to be unhealthy", func() bool { return !owner.healthy() })
		heal()
		t.await("the member to be healthy again", owner.healthy)
		t.send(someKeys(1), 1)
		t.awaitAll()
	}
	t.must("stopping", owner.end())
}
