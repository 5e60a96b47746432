//go:build containers

package rocketmq_test

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/evenkeel/evenkeel/core/allocate"
	"github.com/evenkeel/evenkeel/core/route"
	"github.com/evenkeel/evenkeel/itest"
	"github.com/evenkeel/evenkeel/orderly"
)

func TestTenOrdersOnTwoConsumers(t *testing.T) {
	t.Parallel()
	tp := plain.get(t).newTopic(4)
	tp.source.Strategy = allocate.Average()
	first, second := tp.join(orderly.ConsumerConfig{}, nil), tp.join(orderly.ConsumerConfig{}, nil)
	await(t, "two queues each", func() bool { return len(first.queues()) == 2 && len(second.queues()) == 2 })
	if first.queues()[0] != 0 {
		first, second = second, first
	}

	steps := []string{"created", "paid", "shipped"}
	producer := tp.producer(orderly.ProducerConfig{Selector: route.Modulo})
	for _, step := range steps {
		for id := 1; id <= 10; id++ {
			tp.send(producer, orderly.Message{Topic: tp.name, Key: []byte(strconv.Itoa(id)), Value: []byte(step)})
		}
	}
	await(t, "all steps", func() bool { return len(first.handled())+len(second.handled()) >= 30 })

	seen := map[int][]string{}
	for m, want := range map[*member][]int{first: {0, 1}, second: {2, 3}} {
		equal(t, "a consumer's queues", m.queues(), want)
		for _, msg := range m.handled() {
			id, _ := strconv.Atoi(string(msg.Key))
			seen[id] = append(seen[id], string(msg.Value))
			if msg.Origin.Queue != id%4 || !slices.Contains(want, msg.Origin.Queue) {
				t.Errorf("order %d came from queue %d to the consumer of %v", id, msg.Origin.Queue, want)
			}
		}
	}
	for id := 1; id <= 10; id++ {
		equal(t, fmt.Sprint("order ", id), seen[id], steps)
	}
}

func TestOneGlobalOrder(t *testing.T) {
	t.Parallel()
	tp := plain.get(t).newTopic(4)
	var msgs []orderly.Message
	for i := range 2000 {
		msgs = append(msgs, orderly.Message{Topic: tp.name, Key: []byte(strconv.Itoa(i % 37)), Value: []byte(strconv.Itoa(i))})
	}
	tp.send(tp.producer(orderly.ProducerConfig{Selector: route.Single}), msgs...)
	got := tp.join(orderly.ConsumerConfig{Order: orderly.ByQueue}, nil).awaitHandled(len(msgs))
	equal(t, "the order", values(got), values(msgs))
}

func TestSingleAndBatchSendsShareAQueue(t *testing.T) {
	t.Parallel()
	tp := plain.get(t).newTopic(8)
	producer := tp.producer(orderly.ProducerConfig{})
	for _, msg := range tp.numbered(20, 1) {
		tp.send(producer, msg)
	}
	tp.send(producer, tp.numbered(20, 50)...)
	for _, msg := range tp.join(orderly.ConsumerConfig{}, tp.checked(0)).awaitHandled(20 * 51) {
		if want, _ := route.JavaHash(msg.Key, 8); msg.Origin.Queue != want {
			t.Fatalf("key %s is in queue %d, want %d", msg.Key, msg.Origin.Queue, want)
		}
	}
	tp.verify()
}

func TestMovedQueuesDoNotWaitForTheirLocksToExpire(t *testing.T) {
	t.Parallel()
	tp := plain.get(t).newTopic(4)
	producer := tp.producer(orderly.ProducerConfig{})
	resumes := func(m *member, queues int) {
		t.Helper()
		began := time.Now()
		m.awaitQueues(queues)
		// A lock expires 50 s after this at the earliest. How quick a move is, is for the benchmark to say.
		if took := time.Since(began); took > 45*time.Second {
			t.Errorf("the moved queues resumed after %v", took)
		}
		tp.send(producer, tp.numbered(40, 20)...)
	}
	first := tp.join(orderly.ConsumerConfig{}, tp.checked(1))
	first.awaitQueues(4)
	tp.send(producer, tp.numbered(40, 20)...)
	second := tp.join(orderly.ConsumerConfig{}, tp.checked(2))
	resumes(second, 2)
	first.stop()
	resumes(second, 4)
	tp.verify()
}

func TestSlowStopDelaysOnlyItsOwnQueue(t *testing.T) {
	t.Parallel()
	tp := plain.get(t).newTopic(2)
	entered, release := make(chan struct{}), make(chan struct{})
	leaver := tp.join(orderly.ConsumerConfig{DrainTimeout: patience}, func(context.Context, orderly.Message) error {
		close(entered)
		<-release
		return nil
	})
	leaver.awaitQueues(2)
	tp.send(tp.producer(orderly.ProducerConfig{Selector: route.Modulo}), orderly.Message{Topic: tp.name, Key: []byte("0")})
	<-entered
	go leaver.stop()
	heir := tp.join(orderly.ConsumerConfig{}, nil)
	heir.awaitQueues(1)
	equal(t, "the queues taken during the drain", heir.queues(), []int{1})
	close(release)
	heir.awaitQueues(2)
	heir.stop()
	if got := heir.handled(); len(got) > 0 {
		t.Errorf("the drained message came again: %v", got)
	}
}

func TestNewQueuesAreRead(t *testing.T) {
	t.Parallel()
	tp := plain.get(t).newTopic(1)
	m := tp.join(orderly.ConsumerConfig{}, tp.checked(0))
	m.awaitQueues(1)
	must(t, tp.CreateTopic(patient(t), itest.RocketMQTopic{Name: tp.name, Queues: 3}))
	tp.sink.Layout["broker-a"] = 3
	tp.send(tp.producer(orderly.ProducerConfig{}), tp.numbered(9, 3)...)
	tp.verify()
}
