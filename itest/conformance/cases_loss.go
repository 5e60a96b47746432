package conformance

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/orderly"
)

// awaitLoss waits until the slow call learns that its queue is gone.
func (t *trial) awaitLoss(slow *slowCall) {
	t.await("the context of the cut-off handler to end", func() bool { return slow.ctx.Err() != nil })
	if errors.Is(context.Cause(slow.ctx), orderly.ErrDrainTimeout) {
		t.errorf("the cut-off handler was cancelled only at the drain timeout: the source never reported the loss")
	}
}

func queueLostAndRegained(t *trial) {
	keys := someKeys(10)
	slow := t.slowCall(3)
	m := t.join(role{cfg: orderly.ConsumerConfig{DrainTimeout: 5 * time.Second}, work: slow.work, shortSession: true})
	t.send(keys, 10)
	t.await("work to be buffered behind a slow handler", func() bool { return slow.inside.Load() && m.buffered() > 0 })

	heal := m.via.Refuse()
	t.awaitLoss(slow)
	heal()
	t.send(keys, 5)
	// The slow handler ends only once its queue is back, so whatever it leads to reaches the new lease.
	t.awaitAllBut(15 - 2)
	slow.release()
	t.awaitAll()
	t.send(keys, 1)
	t.awaitAll()
	t.must("stopping", m.end())
	t.verify(ordercheck.Repeated)
	t.verifyCaughtUp(keys)
}

func formerOwnerFinishesLate(t *trial) {
	keys := someKeys(1)
	slow := t.slowCall(1)
	former := t.join(role{work: slow.work, shortSession: true})
	t.send(keys, 20)
	t.await("the slow handler to start", slow.inside.Load)

	heal := former.via.Blackhole()
	successor := t.join(role{})
	t.awaitAll()
	successor.stop()
	t.awaitLoss(slow)
	heal()
	slow.release()
	t.await("the slow handler to return", slow.returned.Load)

	t.send(keys, 1)
	t.awaitAll()
	t.must("stopping", former.end())
	// The late call is stale by nature, and it is the only repeat.
	t.verify(ordercheck.Repeated, ordercheck.Overlapped, ordercheck.Stale)
	if repeats := t.check.Report().Count(ordercheck.Repeated); repeats > 1 {
		t.fatalf("%w: the saved position went back by %d messages", errRepeats, repeats-1)
	}
	t.verifyCaughtUp(keys)
}

func crashNeverSkips(t *trial) {
	keys := someKeys(20)
	var crashed atomic.Bool
	doomed := t.join(role{
		cfg: orderly.ConsumerConfig{Workers: 8}, unchecked: true, shortSession: true,
		work: func(_ context.Context, m *member, msg orderly.Message) error {
			// One key lags, so that what is saved has gaps.
			if crashed.Load() || string(msg.Key) == "0" && ordercheck.Seq(msg.Value) == 2 {
				return errOnPurpose
			}
			t.check.Handle(m.id, msg.Key, ordercheck.Seq(msg.Value))
			time.Sleep(20 * time.Millisecond)
			return nil
		},
	})
	stopSending := t.keepSending(keys, 200)
	t.await("some progress", func() bool { return doomed.handled.Load() >= 400 })
	doomed.via.Refuse()
	crashed.Store(true)
	stopSending()

	successor := t.join(role{})
	t.send(keys, 1)
	t.awaitAll()
	successor.stop()
	t.verify(ordercheck.Repeated)
}

// outage takes the broker away from a sender and a consumer: at first it refuses them, and then it is silent.
func outage(t *trial) {
	t.survive(func(m *member) {
		sender := t.producer()
		healMember, healSender := m.via.Refuse(), sender.via.Refuse()
		time.Sleep(t.Outage / 2)
		defer m.via.Blackhole()()
		defer sender.via.Blackhole()()
		healMember()
		healSender()
		t.await("the consumer and the producer to log the outage", func() bool {
			return t.log.warned("who="+m.name()) && (t.SourceOnly || t.log.warned("who=sender"))
		})
		time.Sleep(t.Outage / 2)
	})
}

func brokerRestart(t *trial) {
	t.survive(func(*member) {
		ctx, cancel := t.patient()
		defer cancel()
		var err error
		t.unlabelled(func() { err = t.Restart(ctx) })
		t.must("restarting the broker", err)
	})
}

// survive expects one sender and one consumer to carry on after the fault.
func (t *trial) survive(fault func(*member)) {
	keys := someKeys(10)
	m := t.join(role{work: takes(time.Millisecond), shortSession: true})
	t.send(keys, 1)
	t.awaitAll()
	// With no bound on the backlog there is always a send under way.
	stopSending := t.keepSending(keys, unbounded)
	t.awaitMore(50)
	fault(m)
	stopSending()
	t.send(keys, 2)
	t.awaitAll()
	t.must("stopping", m.end())
	t.verify(t.afterFaults()...)
	t.verifyCaughtUp(keys)
}
