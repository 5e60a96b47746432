//go:build containers

package rocketmq_test

import (
	"bytes"
	"context"
	_ "embed"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/evenkeel/evenkeel/adapters/rocketmq"
	"github.com/evenkeel/evenkeel/core/route"
	"github.com/evenkeel/evenkeel/itest"
	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/orderly"
)

func header(key, value string) orderly.Header { return orderly.Header{Key: key, Value: []byte(value)} }

func TestOddMessagesArriveAsSent(t *testing.T) {
	t.Parallel()
	tp := plain.get(t).newTopic(1)
	msgs := []orderly.Message{
		{},
		{Key: []byte{0, 0, 1, 2, 0xff}, Value: []byte{1, 2}},
		{Key: []byte("订单 7"), Time: time.UnixMilli(1234)},
		{Headers: []orderly.Header{header("empty", ""), header("a", "1"), header("", "\x01\x02\xff"), header("a", "2")}},
		{Headers: []orderly.Header{header("long", strings.Repeat("x", 31_000))}},
		{Value: bytes.Repeat([]byte("v"), 4<<20-200)},
	}
	for i := range msgs {
		msgs[i].Topic = tp.name
	}
	tp.send(tp.producer(orderly.ProducerConfig{}), msgs...)
	for i, got := range tp.join(orderly.ConsumerConfig{Order: orderly.ByQueue}, nil).awaitHandled(len(msgs)) {
		want := msgs[i]
		if !bytes.Equal(got.Key, want.Key) || !bytes.Equal(got.Value, want.Value) || got.ID == "" ||
			fmt.Sprintf("%q", got.Headers) != fmt.Sprintf("%q", want.Headers) || !want.Time.IsZero() && !got.Time.Equal(want.Time) {
			t.Errorf("message %d came as key %q, value %.20q, headers %.40q, time %v, id %q", i, got.Key, got.Value, got.Headers, got.Time, got.ID)
		}
	}
}

func TestOversizedMessageFailsAlone(t *testing.T) {
	t.Parallel()
	tp := plain.get(t).newTopic(1)
	tp.sink.MaxMessageSize = 60 << 20 // wrong, so that it is the broker that refuses
	err := tp.producer(orderly.ProducerConfig{}).Send(patient(t),
		orderly.Message{Topic: tp.name, Key: []byte("a"), Value: []byte("before")},
		orderly.Message{Topic: tp.name, Key: []byte("b"), Value: make([]byte, 5<<20)},
		orderly.Message{Topic: tp.name, Key: []byte("c"), Value: []byte("after")})
	equal(t, "the outcomes", outcomes(t, err), []orderly.Outcome{orderly.Stored, orderly.NotStored, orderly.Stored})
	got := tp.join(orderly.ConsumerConfig{Order: orderly.ByQueue}, nil).awaitHandled(2)
	equal(t, "the messages", values(got), []string{"before", "after"})
}

func outcomes(t *testing.T, err error) (all []orderly.Outcome) {
	t.Helper()
	failed, ok := errors.AsType[*orderly.SendError](err)
	if !ok {
		t.Fatalf("Send returned %v, want a SendError", err)
	}
	for _, result := range failed.Results {
		all = append(all, result.Outcome)
	}
	return all
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got the error %v, want one that says %q", err, text)
	}
}

func TestRouteMayBeLargerThanTheLayoutButNotSmaller(t *testing.T) {
	t.Parallel()
	tp := plain.get(t).newTopic(4)
	tp.sink.Layout = rocketmq.Layout{"broker-a": 8}
	wantError(t, tp.producer(orderly.ProducerConfig{}).Send(patient(t), orderly.Message{Topic: tp.name}), "has 4 queues, not 8")

	tp.sink.Layout = rocketmq.Layout{"broker-a": 2}
	tp.send(tp.producer(orderly.ProducerConfig{}), tp.numbered(20, 1)...)
	for _, msg := range tp.join(orderly.ConsumerConfig{}, nil).awaitHandled(20) {
		if want, _ := route.JavaHash(msg.Key, 2); msg.Origin.Queue != want {
			t.Errorf("key %s is in queue %d, want %d", msg.Key, msg.Origin.Queue, want)
		}
	}
}

func TestTagFilter(t *testing.T) {
	t.Parallel()
	tp := plain.get(t).newTopic(1)
	tp.source.Tags = map[string]string{tp.name: " Aa ||已付"}
	// BB has the hash of Aa, so the broker lets it through.
	tags := append([]string{"Aa", "BB", "", "已付", "other", "Aa"}, strings.Fields(strings.Repeat("other ", 3000))...)
	var msgs []orderly.Message
	for _, tag := range tags {
		msgs = append(msgs, orderly.Message{Topic: tp.name, Value: []byte(tag), Headers: []orderly.Header{header(rocketmq.HeaderTag, tag)}})
	}
	tp.send(tp.producer(orderly.ProducerConfig{}), msgs...)
	m := tp.join(orderly.ConsumerConfig{}, nil)
	await(t, "the position to pass what was filtered out", func() bool {
		states := m.monitor.Snapshot()
		return len(states) == 1 && states[0].Saved == int64(len(msgs))
	})
	equal(t, "the messages", values(m.handled()), []string{"Aa", "已付", "Aa"})
}

func TestNamespaceAndHostName(t *testing.T) {
	t.Parallel()
	c := plain.get(t)
	tp := c.describe(uniqueName(), 2)
	must(t, c.CreateTopic(patient(t), itest.RocketMQTopic{Name: "shop%" + tp.name, Queues: 2}))
	tp.sink.Client.Namespace, tp.source.Client.Namespace = "shop", "shop"
	byName := []string{" " + strings.Replace(c.NameServers()[0], "127.0.0.1", "localhost", 1) + ";"}
	tp.sink.NameServers, tp.source.NameServers = byName, byName
	tp.send(tp.producer(orderly.ProducerConfig{}), tp.numbered(4, 3)...)
	for _, msg := range tp.join(orderly.ConsumerConfig{}, tp.checked(0)).awaitHandled(12) {
		if msg.Topic != tp.name {
			t.Fatalf("the topic is %q, want %q", msg.Topic, tp.name)
		}
	}
	tp.verify()
}

//go:embed testdata/Peer.java
var javaPeer string

func TestJavaPeer(t *testing.T) {
	t.Parallel()
	const orders, steps, queues = 12, 8, 4 // as in Peer.java
	c := plain.get(t)
	toJava, fromJava, migrating := c.newTopic(1), c.newTopic(queues), c.newTopic(1)
	toJava.send(toJava.producer(orderly.ProducerConfig{}), orderly.Message{
		Topic: toJava.name, Key: []byte("订单-1"), Value: []byte("hello"),
		Headers: []orderly.Header{header(rocketmq.HeaderTag, "paid"), header(rocketmq.HeaderKeys, "k1 k2"), header("colour", "red")},
	})
	printed, err := c.RunJava(patient(t), javaPeer, fromJava.name, toJava.name, migrating.name)
	must(t, err)
	if want := "read: true paid k1 k2 red hello"; !strings.Contains(printed, want) {
		t.Errorf("Java printed %q, want %q", printed, want)
	}

	// Java has sent the message on once, unchanged, with its id. That is no copy of ours.
	if got := toJava.join(orderly.ConsumerConfig{}, nil).awaitHandled(2); got[0].ID == "" || got[1].ID != "" {
		t.Errorf("the ids are %q and %q, want one only on the first", got[0].ID, got[1].ID)
	} else if id := got[1].Envelope.MessageID(); id != got[0].ID {
		t.Errorf("the envelope of what Java sent on has the id %q, want %q", id, got[0].ID)
	}

	for order := range orders {
		fromJava.check.Expect([]byte("order-"+strconv.Itoa(order)), steps)
	}
	fromJava.source.Key = rocketmq.MessageKeys // half of the orders have no sharding key
	m := fromJava.join(orderly.ConsumerConfig{}, func(ctx context.Context, msg orderly.Message) error {
		if want, _ := route.JavaHash(msg.Key, queues); msg.Origin.Queue != want {
			t.Errorf("Java put %s in queue %d, and we would in %d", msg.Key, msg.Origin.Queue, want)
		}
		if seq := ordercheck.Seq(msg.Value); len(msg.Value) != 1000*int(seq) {
			t.Errorf("step %d of %s has %d bytes", seq, msg.Key, len(msg.Value))
		}
		if id := msg.Envelope.MessageID(); !strings.Contains(printed, "sent: "+id+"\n") {
			t.Errorf("Java sent no message with the id %q", id)
		}
		return fromJava.checked(0)(ctx, msg)
	})
	fromJava.verify()
	m.stop()

	// Java has sent "created" by a selector, which stores no key. Its successors have one.
	key := []byte("order-1")
	migrating.send(migrating.producer(orderly.ProducerConfig{}),
		orderly.Message{Topic: migrating.name, Key: key, Value: []byte("paid")}, orderly.Message{Topic: migrating.name, Key: key, Value: []byte("shipped")})
	migrated := migrating.join(orderly.ConsumerConfig{}, func(_ context.Context, msg orderly.Message) error {
		if len(msg.Key) == 0 && msg.Attempt < 3 {
			return errors.New("not yet")
		}
		return nil
	}).awaitHandled(3)
	equal(t, "the steps", values(migrated), []string{"created", "paid", "shipped"})

	// Java has also put a message in the group's retry topic, as a concurrent consumer would have.
	late := c.describe(fromJava.name, queues)
	late.source.Group, late.source.Tags = "late-"+late.name, map[string]string{late.name: "none"}
	if got := late.join(orderly.ConsumerConfig{}, nil).awaitHandled(1)[0]; string(got.Value) != "again" || got.Topic != late.name {
		t.Errorf("from the retry topic came %q on %q", got.Value, got.Topic)
	}
}
