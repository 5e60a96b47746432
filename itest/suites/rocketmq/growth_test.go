//go:build containers

package rocketmq_test

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/evenkeel/evenkeel/adapters/rocketmq"
	"github.com/evenkeel/evenkeel/core/route"
	"github.com/evenkeel/evenkeel/itest"
	"github.com/evenkeel/evenkeel/orderly"
)

// growthBehindAFilter has the group's tag hide the first message that each queue gets under the new layout.
func growthBehindAFilter(t *testing.T, c cluster) {
	tp := c.newTopic(2)
	tagged := func(key, tag, value string) orderly.Message {
		return orderly.Message{Topic: tp.name, Key: []byte(key), Value: []byte(value), Headers: []orderly.Header{header(rocketmq.HeaderTag, tag)}}
	}
	byNumber := orderly.ProducerConfig{Selector: route.Modulo}
	tp.send(tp.producer(byNumber), tagged("3", "paid", "old"), tagged("3", "other", "hidden"), tagged("2", "other", "hidden"))
	must(t, c.CreateTopic(patient(t), itest.RocketMQTopic{Name: tp.name, Queues: 4}))
	tp.sink.PreviousLayouts, tp.sink.Layout = map[string]rocketmq.Layout{tp.name: tp.sink.Layout}, c.describe(tp.name, 4).sink.Layout
	tp.send(tp.producer(byNumber), tagged("3", "other", "hidden"), tagged("3", "paid", "new"))

	var released atomic.Bool
	tp.source.Tags = map[string]string{tp.name: "paid"}
	m := tp.join(orderly.ConsumerConfig{}, func(_ context.Context, msg orderly.Message) error {
		if string(msg.Value) == "old" && !released.Load() {
			return errors.New("stuck on purpose")
		}
		return nil
	})
	await(t, "queue 3 to wait for queue 1 alone", func() bool {
		return slices.ContainsFunc(m.monitor.Snapshot(), func(q orderly.QueueState) bool {
			return q.Queue.ID == 3 && q.Hold != nil && len(q.Hold.For) == 1 && q.Hold.For[0].ID == 1
		})
	})
	released.Store(true)
	equal(t, "what is handled", values(m.awaitHandled(2)), []string{"old", "new"})
}

// writtenCountsEverySend asks while the broker is still making the index files of many new queues.
func writtenCountsEverySend(t *testing.T, c cluster) {
	for range 3 {
		tp := c.newTopic(32)
		sink, err := rocketmq.NewSink(tp.sink)
		must(t, err)
		t.Cleanup(func() { _ = sink.Close() })
		msgs := tp.numbered(32, 300)
		tp.send(tp.producer(orderly.ProducerConfig{Selector: route.Modulo}), msgs...)
		written, err := sink.Written(patient(t), tp.name)
		if must(t, err); written != int64(len(msgs)) {
			t.Errorf("the queues' ends add up to %d after %d messages were acknowledged", written, len(msgs))
		}
	}
}

// writtenThroughTheProxy, which does not say how far the broker has indexed.
func writtenThroughTheProxy(t *testing.T, c cluster) {
	tp := c.newTopic(2)
	sink, err := rocketmq.NewSink(tp.sink)
	must(t, err)
	t.Cleanup(func() { _ = sink.Close() })
	tp.send(tp.producer(orderly.ProducerConfig{}), tp.numbered(6, 1)...)
	await(t, "the queues' ends to add up to 6", func() bool {
		written, err := sink.Written(patient(t), tp.name)
		must(t, err)
		return written == 6
	})
}

// The marks count four queues, and a new group can see only two.
func TestGroupReadsOnAfterQueuesWereRemoved(t *testing.T) {
	t.Parallel()
	c := plain.get(t)
	tp := c.newTopic(2)
	send := func(value string) {
		tp.send(tp.producer(orderly.ProducerConfig{Selector: route.Modulo}), orderly.Message{Topic: tp.name, Key: []byte("1"), Value: []byte(value)})
	}
	send("old")
	must(t, c.CreateTopic(patient(t), itest.RocketMQTopic{Name: tp.name, Queues: 4}))
	tp.sink.PreviousLayouts, tp.sink.Layout = map[string]rocketmq.Layout{tp.name: tp.sink.Layout}, c.describe(tp.name, 4).sink.Layout
	send("new")
	must(t, c.CreateTopic(patient(t), itest.RocketMQTopic{Name: tp.name, Queues: 2}))

	m := tp.join(orderly.ConsumerConfig{}, nil)
	equal(t, "what is handled", values(m.awaitHandled(2)), []string{"old", "new"})
	m.awaitLogged("out of sight")
}
