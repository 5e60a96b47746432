package conformance

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/evenkeel/evenkeel/core/route"
	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/orderly"
)

// inbox keeps the messages that a member gets.
type inbox struct {
	mu   sync.Mutex
	msgs []orderly.Message
}

func (in *inbox) keep(_ context.Context, _ *member, msg orderly.Message) error {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.msgs = append(in.msgs, msg)
	return nil
}

func (in *inbox) all() []orderly.Message {
	in.mu.Lock()
	defer in.mu.Unlock()
	return slices.Clone(in.msgs)
}

func messagesArriveAsSent(t *trial) {
	everyByte := make([]byte, 256)
	for i := range everyByte {
		everyByte[i] = byte(i)
	}
	header := func(key, value string) []orderly.Header { return []orderly.Header{{Key: key, Value: []byte(value)}} }
	text := []byte("text")
	usual := []orderly.Message{
		{Key: []byte("plain"), Value: text, Headers: append(header("trace-id", "a b=c"), header("Tenant", "Zoë")...)},
		{Key: []byte("two words, 订单"), Value: everyByte},
		{Key: []byte("large"), Value: bytes.Repeat(everyByte, 2048)},
		{Key: []byte("dated"), Value: text, Time: time.Now().Add(-time.Minute).Truncate(time.Second)},
	}
	// Not every broker can hold these. A sink may refuse them, but not change them.
	awkward := []orderly.Message{
		{Key: everyByte, Value: text},
		{Key: []byte("no value")},
		{Key: []byte("binary header"), Value: text, Headers: header("raw", string(everyByte))},
		{Key: []byte("empty header"), Value: text, Headers: header("empty", "")},
	}

	t.sender = t.newSender(nil)
	ctx, cancel := t.patient()
	defer cancel()
	sent := map[string]orderly.Message{}
	for i, msg := range slices.Concat(awkward, usual) {
		msg.Topic = t.topic
		if err := t.sender.Send(ctx, msg); err == nil {
			sent[string(msg.Key)] = msg
		} else if i >= len(awkward) || outcome(err) != orderly.NotStored {
			t.fatalf("sending key %q: %w", msg.Key, err)
		}
	}

	var in inbox
	m := t.join(role{work: in.keep, unchecked: true})
	t.await("every message", func() bool { return len(in.all()) >= len(sent) })
	m.stop()
	// Only now are they compared, since a handler may keep what it is given.
	for _, got := range in.all() {
		want, found := sent[string(got.Key)]
		delete(sent, string(got.Key))
		switch {
		case !found:
			t.errorf("key %q was not sent, or came twice", got.Key)
		case got.Topic != t.topic || got.Attempt != 1:
			t.errorf("key %q has topic %q and attempt %d", got.Key, got.Topic, got.Attempt)
		case !bytes.Equal(got.Value, want.Value):
			t.errorf("key %q has the value %.40q, not %.40q", got.Key, got.Value, want.Value)
		case got.Time.IsZero() || !want.Time.IsZero() && !got.Time.Equal(want.Time):
			t.errorf("key %q has the time %v, not %v", got.Key, got.Time, want.Time)
		}
		for _, h := range want.Headers {
			if value, found := got.Header(h.Key); !found || !bytes.Equal(value, h.Value) {
				t.errorf("key %q has the headers %q, not %q", got.Key, got.Headers, want.Headers)
			}
		}
	}
}

// outcome returns what became of the first message of a failed send.
func outcome(err error) orderly.Outcome {
	if failed, ok := errors.AsType[*orderly.SendError](err); ok {
		return failed.Results[0].Outcome
	}
	return orderly.NotStored
}

func eachGroupStartsAtTheOldest(t *trial) {
	const queues, each = 4, 10
	keys := someKeys(40)
	t.send(keys, each)

	var in inbox
	first := t.join(role{})
	t.awaitAll()
	first.stop()
	second := t.join(role{group: t.otherGroup(), work: in.keep, unchecked: true})
	t.await("the second group to get every message", func() bool { return len(in.all()) >= len(keys)*each })
	second.stop()
	t.verify()

	var check ordercheck.Checker
	places := map[orderly.Origin]int{}
	for _, msg := range in.all() {
		check.Expect(msg.Key, each)
		check.Handle(0, msg.Key, ordercheck.Seq(msg.Value))
		index, err := route.Modulo(msg.Key, queues)
		t.must("a key that came back", err)
		place := orderly.Origin{Broker: msg.Origin.Broker, Queue: msg.Origin.Queue}
		if before, seen := places[place]; seen && before != index {
			t.fatalf("messages for queues %d and %d both came from %+v", before, index, place)
		}
		places[place] = index
	}
	t.must("the second group", check.Report().Err())
	if len(places) != queues {
		t.errorf("messages for %d queues came from %v", queues, places)
	}
	t.verifyCaughtUp(keys)
}

func keysRunInParallel(t *trial) {
	keys := someKeys(32)
	var inside atomic.Int64
	opened, open := t.gate()
	m := t.join(role{work: func(context.Context, *member, orderly.Message) error {
		inside.Add(1)
		<-opened
		return nil
	}})
	t.send(keys, 20)
	t.await("all keys to be in handlers at once", func() bool { return inside.Load() >= int64(len(keys)) })
	open()
	t.awaitAll()
	m.stop()
	t.verify()
}

func keylessMessagesKeepOrder(t *trial) {
	t.sender = t.newSender(nil)
	m := t.join(role{work: takes(time.Millisecond)})
	t.send([][]byte{nil, {}}, 50)
	t.awaitAll()
	m.stop()
	t.verify()
}

func oneQueueGivesOneOrder(t *trial) {
	t.sender = t.newSender(route.Single)
	stream := []byte("all keys")
	for _, key := range slices.Repeat(someKeys(10), 5) {
		t.sendMessages(t.message(key, t.check.Next(stream)))
	}
	m := t.join(role{
		cfg: orderly.ConsumerConfig{Order: orderly.ByQueue}, unchecked: true,
		work: func(_ context.Context, m *member, msg orderly.Message) error {
			defer t.check.Begin(m.id, stream, ordercheck.Seq(msg.Value)).End(true)
			time.Sleep(time.Millisecond)
			return nil
		},
	})
	t.awaitAll()
	m.stop()
	t.verify()
}

func sourceReportsMissingTopic(t *trial) {
	missing := t.topic + "-missing"
	m, err := t.tryJoin(role{topic: missing})
	if err == nil {
		t.await("an error or a warning that names the missing topic", func() bool {
			return m.finished.Load() || t.log.warned(missing)
		})
		if err = m.end(); t.log.warned(missing) {
			return
		}
	}
	if err == nil || !strings.Contains(err.Error(), missing) {
		t.errorf("consuming a missing topic ended with %v, which does not name it", err)
	}
}

func latestOnlyEndsOnTheNewest(t *trial) {
	t.merging.Store(true)
	keys := someKeys(8)
	latest := role{cfg: orderly.ConsumerConfig{Latest: &orderly.LatestConfig{}}, work: takes(100 * time.Millisecond)}
	var newest uint64
	send := func(each int) {
		t.send(keys, each)
		newest += uint64(each)
	}
	awaitNewest := func() {
		t.await("every key to reach its newest message", func() bool {
			return !slices.ContainsFunc(keys, func(key []byte) bool { return t.check.Highest(key) < newest })
		})
	}

	send(100)
	first := t.join(latest)
	first.awaitWork()
	second := t.join(latest)
	send(50)
	first.stop()
	awaitNewest()
	second.stop()
	if handled, sent := t.check.Progress(); handled > sent/2 {
		t.errorf("%d of %d messages were handled, so few were merged", handled, sent)
	}

	// What was passed over is settled too: a member that merges nothing gets none of it.
	plain := t.join(role{})
	send(1)
	awaitNewest()
	plain.stop()
	if err := t.check.Report().Err(ordercheck.Lost, ordercheck.Skipped); err != nil {
		t.fatalf("%w: %w", errRepeats, err)
	}
}
