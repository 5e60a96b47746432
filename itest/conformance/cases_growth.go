package conformance

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"

	"github.com/evenkeel/evenkeel/core/route"
	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/itest/proxy"
	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

func growthCases(h Harness) (cases []testCase) {
	if h.GrowTopic == nil {
		return nil
	}
	cases = []testCase{
		{"GrowthBetweenProducers", 2, growthBetweenProducers},
		{"GrowthWhileTheGroupIsStopped", 2, growthWhileTheGroupIsStopped},
		{"RestartsAloneHoldNoQueue", 4, restartsAloneHoldNoQueue},
	}
	if h.NewGrownSink == nil {
		cases = append(cases, testCase{"GrowthUnderARunningProducer", 2, growthUnderARunningProducer})
	}
	return cases
}

func (t *trial) growTopic(queues int) {
	ctx, cancel := t.patient()
	defer cancel()
	var err error
	t.unlabelled(func() { err = t.GrowTopic(ctx, t.topic, queues) })
	t.must("growing the topic", err)
	if before := t.queues; t.NewGrownSink != nil {
		t.NewSink = func(via *proxy.Network, _ int) (Sink, error) { return t.NewGrownSink(via, t.topic, before, queues) }
	}
	t.queues = queues
}

// replaceProducer closes the trial's sender. Its successor starts with the next send.
func (t *trial) replaceProducer() {
	ctx, cancel := t.patient()
	defer cancel()
	t.must("closing the producer", t.producer().Close(ctx))
	t.sender = t.newSenderOn(t.readEndsAhead, orderly.ProducerConfig{Selector: route.Modulo})
}

// readEndsAhead gives the sink its first answer to Written ahead of time, so nothing may be sent in between. A new
// Producer that waits five seconds for that answer takes a broker to be down, and then promises less about order.
func (t *trial) readEndsAhead(sink Sink) orderly.Sink {
	growing, ok := sink.(driver.GrowingSink)
	if !ok || growing.Growth(t.topic).Kind == driver.Fixed {
		return sink
	}
	ctx, cancel := t.patient()
	defer cancel()
	ahead := &endsAhead{GrowingSink: growing}
	t.await("the queues' ends", func() bool {
		_, err := sink.Queues(ctx, t.topic)
		if err == nil {
			ahead.written, err = growing.Written(ctx, t.topic)
		}
		return err == nil
	})
	return ahead
}

type endsAhead struct {
	driver.GrowingSink
	written int64
	used    atomic.Bool
}

func (s *endsAhead) Written(ctx context.Context, topic string) (int64, error) {
	if !s.used.Swap(true) {
		return s.written, nil
	}
	return s.GrowingSink.Written(ctx, topic)
}

// movingKey is on queue 1 of 2, on queue 3 of 4 and on queue 5 of 6.
const movingKey = "11"

// growthWork fails movingKey's first message until it is released.
type growthWork struct {
	t        *trial
	released atomic.Bool
}

func (w *growthWork) role() role {
	return role{work: func(_ context.Context, _ *member, msg orderly.Message) error {
		if len(msg.Headers) > 0 {
			w.t.errorf("a handler saw the header %q", msg.Headers[0].Key)
		}
		if string(msg.Key) == movingKey && ordercheck.Seq(msg.Value) == 1 && !w.released.Load() {
			return errors.New("stuck on purpose")
		}
		return nil
	}}
}

// awaitHolds waits until that many of the members' queues say that they wait for another.
func (t *trial) awaitHolds(queues int, members ...*member) {
	t.await("queues to wait for the stuck key", func() bool {
		held := 0
		for _, m := range members {
			for _, q := range m.monitor.Snapshot() {
				if q.Hold != nil && len(q.Hold.For) > 0 {
					held++
				}
			}
		}
		return held >= queues && t.log.warned("waits for others", t.topic)
	})
}

func (w *growthWork) finish(members ...*member) {
	w.released.Store(true)
	w.t.awaitAll()
	for _, m := range members {
		m.stop()
	}
	// A member that leaves with a key stuck repeats what lay beyond it, on a broker that saves only an offset.
	w.t.verify(ordercheck.Repeated)
}

// growthBetweenProducers has a group that starts only after the topic has grown twice, and that rebalances as it waits.
func growthBetweenProducers(t *trial) {
	keys, work := someKeys(24), growthWork{t: t}
	for _, queues := range []int{4, 6} {
		t.send(keys, 20)
		t.growTopic(queues)
		t.replaceProducer()
	}
	t.send(keys, 20)
	first, second := t.join(work.role()), t.join(work.role())
	t.awaitHolds(5, first, second)
	first.stop()
	t.awaitHolds(5, second)
	work.finish(second)
}

func growthWhileTheGroupIsStopped(t *trial) {
	others, work := slices.Delete(someKeys(24), 11, 12), growthWork{t: t}
	m := t.join(work.role())
	t.send(others, 5)
	t.awaitAll()
	m.stop()
	t.send(someKeys(24), 5)
	t.growTopic(4)
	t.replaceProducer()
	t.send(someKeys(24), 5)
	m = t.join(work.role())
	t.awaitHolds(3, m)
	work.finish(m)
}

func growthUnderARunningProducer(t *trial) {
	work := growthWork{t: t}
	first, second := t.join(work.role()), t.join(work.role())
	stop := t.keepSending(someKeys(24), unbounded)
	t.awaitMore(100)
	t.growTopic(4)
	t.awaitHolds(3, first, second)
	work.released.Store(true)
	t.growTopic(6)
	t.await("a message in the last queue", func() bool {
		return slices.ContainsFunc(append(first.monitor.Snapshot(), second.monitor.Snapshot()...), func(q orderly.QueueState) bool {
			return q.Queue.ID == 5 && q.Saved > 0
		})
	})
	stop()
	work.finish(first, second)
}

func restartsAloneHoldNoQueue(t *trial) {
	others, work := slices.Delete(someKeys(24), 11, 12), growthWork{t: t}
	t.send(someKeys(24), 1)
	m := t.join(work.role())
	for range 5 {
		t.replaceProducer()
		t.send(others, 2)
		t.await("all but the stuck message", func() bool {
			handled, sent := t.check.Progress()
			return handled == sent-1
		})
	}
	work.finish(m)
}
