//go:build containers

package rabbit_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"reflect"
	"strings"
	"sync"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit"
	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

func TestASendThatReachesNoGroupFails(t *testing.T) {
	t.Parallel()
	wantNoGroup := func(err error) {
		t.Helper()
		if !errors.Is(err, rabbit.ErrNoGroup) {
			t.Fatalf("got %v", err)
		}
	}
	missing := orderly.Message{Topic: unique()}
	wantNoGroup(send(t, rabbit.SinkConfig{}, missing))
	wantNoGroup(send(t, rabbit.SinkConfig{Shards: map[string]int{missing.Topic: 1}}, missing))

	s := newStream(t, rabbit.Topology{Shards: 1, QueueType: rabbit.Classic})
	wantError(t, send(t, rabbit.SinkConfig{Shards: map[string]int{s.name: 2}}, s.messages(9, 1)...), "the 2 shards")
	q := s.shard(0)
	if n := q.state().Messages; n != 0 {
		t.Fatalf("%d messages were routed with the wrong count", n)
	}
	producer, _, _ := newProducer(t, rabbit.SinkConfig{})
	check(t, producer.Send(patiently(t), s.messages(1, 1)...))
	_, err := q.ch.QueueDelete(q.name, false, false, false)
	check(t, err)
	wantNoGroup(producer.Send(patiently(t), s.messages(600, 1)...))
	check(t, s.declare(s.name, rabbit.Topology{}))
	check(t, producer.Send(patiently(t), s.messages(1, 1)...))
	q.awaitReady(1)
}

func TestAnOversizedMessageFailsAlone(t *testing.T) {
	t.Parallel()
	s := newStream(t, rabbit.Topology{Shards: 1, QueueType: rabbit.Classic})
	producer, _, _ := newProducer(t, rabbit.SinkConfig{MessageBytes: 32 << 20})
	huge := orderly.Message{Topic: s.name, Key: []byte("huge"), Value: make([]byte, 17<<20)}
	wantError(t, producer.Send(patiently(t), append(s.messages(5, 1), huge)...), "larger than configured max size")

	wide := s.messages(1, 1)[0]
	wide.Headers = []orderly.Header{{Key: "CC", Value: make([]byte, 128<<10)}}
	wantError(t, producer.Send(patiently(t), wide), "one frame")
	wide.Headers[0].Value = wide.Headers[0].Value[:127<<10]
	check(t, producer.Send(patiently(t), wide))
	s.join(rabbit.SourceConfig{}, defaults, nil)
	s.finish()
}

func TestAnOversizedMessageDoesNotFailItsBatch(t *testing.T) {
	t.Parallel()
	s := newStream(t, rabbit.Topology{Shards: 1, QueueType: rabbit.Classic})
	_, sink, _ := newProducer(t, rabbit.SinkConfig{})
	batch := s.messages(5, 1)
	batch[2].Value = make([]byte, 17<<20)
	remedies := map[int]driver.Remedy{}
	for _, f := range sink.Writer(s.name, 0)(patiently(t), driver.Batch{Messages: batch}) {
		for _, i := range f.Indexes {
			if remedies[i] = f.Remedy; (i == 2) != (f.Remedy == driver.GiveUp) || i == 2 && f.MaybeStored {
				t.Errorf("message %d: %+v", i, f)
			}
		}
	}
	if _, failed := remedies[2]; !failed || remedies[3] != driver.Retry || remedies[4] != driver.Retry {
		t.Fatalf("the remedies are %v", remedies)
	}
}

func TestASinkLeavesANodeThatDoesNotConfirm(t *testing.T) {
	t.Parallel()
	s := newStream(t, rabbit.Topology{Shards: 1, QueueType: rabbit.Classic})
	first, _ := faulty(t)
	address, err := first.Addr(broker.Addr())
	check(t, err)
	var mu sync.Mutex
	var dialled []string
	producer, _, _ := newProducer(t, rabbit.SinkConfig{
		Brokers: []string{strings.Replace(broker.URL(), broker.Addr(), address, 1), broker.URL()}, ConfirmTimeout: 5 * time.Second,
		Client: amqp.Config{Dial: func(network, address string) (net.Conn, error) {
			mu.Lock()
			defer mu.Unlock()
			dialled = append(dialled, address)
			return net.Dial(network, address)
		}},
	})
	check(t, producer.Send(patiently(t), s.messages(1, 1)...))
	first.Stall() // new connections to the first node still work
	check(t, producer.Send(patiently(t), s.messages(1, 1)...))
	mu.Lock()
	defer mu.Unlock()
	if len(dialled) < 2 || dialled[1] != broker.Addr() {
		t.Fatalf("it dialled %v", dialled)
	}
}

// A second group's full queue makes the broker refuse messages that the first group has stored.
func TestRefusedMessagesAreRetriedAndTheirCopiesDropped(t *testing.T) {
	onBothTypes(t, func(t *testing.T, kind rabbit.QueueType) {
		s := newStream(t, rabbit.Topology{Shards: 1, QueueType: kind})
		full := newQueue(t, rabbit.Classic, amqp.Table{"x-max-length": 3, "x-overflow": "reject-publish"})
		check(t, full.ch.QueueBind(full.name, "0/1", "evenkeel:topic:"+s.name, false, nil))
		s.join(rabbit.SourceConfig{}, defaults, nil)
		producer, _, log := newProducer(t, rabbit.SinkConfig{})
		messages, sent := s.messages(10, 5), make(chan error, 1)
		ctx := patiently(t)
		go func() { sent <- producer.Send(ctx, messages...) }()
		eventually(t, "a refusal is logged", func() bool { return log.has("refused the message") })
		_, err := full.ch.Consume(full.name, "", true, false, false, false, nil)
		check(t, err)
		check(t, <-sent)
		s.finish()
	})
}

// This is why a batch holds one message of a key: the retry of the first would be stored after the second.
func TestTheBrokerMayRefuseAMessageAndStoreTheNext(t *testing.T) {
	t.Parallel()
	q := newQueue(t, rabbit.Classic, amqp.Table{"x-max-length-bytes": 10, "x-overflow": "reject-publish"})
	first, err := q.ch.PublishWithDeferredConfirm("", q.name, false, false, amqp.Publishing{Body: make([]byte, 11)})
	check(t, err)
	second, err := q.ch.PublishWithDeferredConfirm("", q.name, false, false, amqp.Publishing{Body: make([]byte, 1)})
	check(t, err)
	if first.Wait() || !second.Wait() {
		t.Fatalf("the first was stored: %v; the second: %v", first.Acked(), second.Acked())
	}
}

func TestOtherClientsSeePlainHeaders(t *testing.T) {
	t.Parallel()
	s, q := newStream(t, rabbit.Topology{Shards: 1, QueueType: rabbit.Classic}), newQueue(t, rabbit.Classic, nil)
	check(t, q.ch.QueueBind(q.name, "0/1", "evenkeel:topic:"+s.name, false, nil))
	msg := s.messages(1, 1)[0]
	msg.Headers = []orderly.Header{{Key: "x-request-id", Value: []byte("7")}, {Key: "CC", Value: []byte("c")}, {Key: "traceparent", Value: []byte("00-ab")}}
	check(t, send(t, rabbit.SinkConfig{}, msg))
	if d, _, err := q.ch.Get(q.name, true); err != nil || d.Headers["traceparent"] != "00-ab" || d.Headers["x-request-id"] != "7" {
		t.Fatalf("got %v, %v", d.Headers, err)
	}
	s.join(rabbit.SourceConfig{}, defaults, func(_ context.Context, got orderly.Message) error {
		if !reflect.DeepEqual(got.Headers, msg.Headers) {
			t.Errorf("got %q", got.Headers)
		}
		return nil
	})
	s.finish()
}

func TestTLS(t *testing.T) {
	t.Parallel()
	secure, client := []string{broker.SecureURL()}, amqp.Config{TLSClientConfig: broker.TLS()}
	s := &stream{t: t, name: unique()}
	s.join(rabbit.SourceConfig{Brokers: secure, Client: client, Topology: rabbit.Topology{Shards: 2}}, defaults, nil).awaitShards(2)
	check(t, send(t, rabbit.SinkConfig{Brokers: secure, Client: client}, s.messages(20, 5)...))
	s.finish()

	q := newQueue(t, rabbit.Classic, nil)
	q.fill(100)
	startPaced(t, rabbit.WorkQueueConfig{Brokers: secure, Client: client, Queue: q.name}, 1, 0).finish(q)
}

func TestSettingsThatCannotWorkAreReported(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ url, want string }{
		"wrong password":      {fmt.Sprintf("amqp://%s:wrong-s3cret@%s/", user, broker.Addr()), "username or password"},
		"wrong vhost":         {broker.URL() + "elsewhere", "vhost"},
		"unknown certificate": {broker.SecureURL(), "certificate"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s, brokers := &stream{t: t, name: unique()}, []string{c.url}
			source := s.join(rabbit.SourceConfig{Brokers: brokers}, defaults, nil)
			work := startWork(t, rabbit.WorkQueueConfig{Brokers: brokers, Queue: "q"}, defaults, succeed)
			for _, err := range []error{
				send(t, rabbit.SinkConfig{Brokers: brokers}, s.messages(1, 1)...), source.wait(), work.wait(),
				rabbit.Declare(patiently(t), rabbit.DeclareConfig{Brokers: brokers, Group: "g", Topics: []string{"t"}}),
			} {
				if wantError(t, err, c.want); strings.Contains(err.Error(), "s3cret") {
					t.Errorf("the password is in %v", err)
				}
			}
		})
	}
}

func TestPermissions(t *testing.T) {
	t.Parallel()
	s, name := newStream(t, rabbit.Topology{Shards: 2, QueueType: rabbit.Classic}), unique()
	onBroker(t, fmt.Sprintf(`[begin
		ok = rabbit_auth_backend_internal:add_user(U, <<"s3cret">>, <<"test">>),
		ok = rabbit_auth_backend_internal:set_permissions(U, <<"/">>, Configure, Write, Read, <<"test">>)
	end || {U, Configure, Write, Read} <- [{<<"w%[1]s">>, <<"">>, <<"^evenkeel:topic:">>, <<"">>},
		{<<"m%[1]s">>, <<"^evenkeel:">>, <<"^evenkeel:">>, <<"^evenkeel:">>},
		{<<"r%[1]s">>, <<"">>, <<"">>, <<".*">>}]].`, name))
	as := func(role string) rabbit.SourceConfig {
		return rabbit.SourceConfig{Brokers: []string{broker.Addr()}, Client: amqp.Config{SASL: []amqp.Authentication{&amqp.PlainAuth{Username: role + name, Password: "s3cret"}}}}
	}
	writer := rabbit.SinkConfig{Brokers: as("w").Brokers, Client: as("w").Client}
	wantError(t, send(t, writer, orderly.Message{Topic: s.name}), "SinkConfig.Shards")
	wantError(t, s.join(as("w"), defaults, nil).wait(), "ACCESS_REFUSED")
	writer.Shards = map[string]int{s.name: 2}
	check(t, send(t, writer, s.messages(10, 2)...))
	s.join(as("m"), defaults, nil)
	s.finish()

	q := newQueue(t, rabbit.Quorum, nil)
	q.fill(300)
	q.giveBack(1)
	reader := startWork(t, rabbit.WorkQueueConfig{Brokers: as("r").Brokers, Client: as("r").Client, Queue: q.name}, defaults, succeed)
	reader.awaitLog("could not be checked", 1)
	q.awaitReady(0)
	check(t, reader.stop())
}

// The two tests below disturb the whole broker, so they do not run in parallel.

func TestMemoryAlarm(t *testing.T) {
	s, q := newStream(t, rabbit.Topology{Shards: 2, Prefetch: 4}), newQueue(t, rabbit.Quorum, nil)
	other := newStream(t, rabbit.Topology{Shards: 4, QueueType: rabbit.Classic})
	producer, sink, _ := newProducer(t, rabbit.SinkConfig{})
	patient, _, log := newProducer(t, rabbit.SinkConfig{ConfirmTimeout: time.Second})
	check(t, producer.Send(patiently(t), s.messages(20, 10)...))
	q.fill(200)

	onBroker(t, "vm_memory_monitor:set_vm_memory_high_watermark({absolute, 1}).")
	relieve := sync.OnceFunc(func() { onBroker(t, "vm_memory_monitor:set_vm_memory_high_watermark(0.6).") })
	defer relieve()
	eventually(t, "a send is held up", func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		return producer.Send(ctx, orderly.Message{Topic: other.name, Key: []byte("probe")}) != nil
	})
	within := func(what string, call func(context.Context) error) error {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		began := time.Now()
		err := call(ctx)
		if took := time.Since(began); took > 15*time.Second {
			t.Errorf("%s took %v", what, took)
		}
		return err
	}
	// More than the socket's buffers take, on a connection that is not yet known to be blocked.
	flooder, floodSink, _ := newProducer(t, rabbit.SinkConfig{Shards: map[string]int{other.name: 4}})
	var flood []orderly.Message
	for i := range 8 {
		flood = append(flood, orderly.Message{Topic: other.name, Key: []byte{byte(i)}, Value: make([]byte, 4<<20)})
	}
	if err := within("Send", func(ctx context.Context) error { return flooder.Send(ctx, flood...) }); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("Send gave %v", err)
	}
	for _, p := range []*orderly.Producer{producer, flooder} {
		_ = within("Producer.Close", p.Close)
	}
	check(t, within("Sink.Close", func(context.Context) error { return errors.Join(sink.Close(), floodSink.Close()) }))

	// Their heartbeats are blocked, so each takes itself to be alone.
	a, b := s.join(rabbit.SourceConfig{}, defaults, nil), s.join(rabbit.SourceConfig{}, defaults, nil)
	s.finish()
	startPaced(t, rabbit.WorkQueueConfig{Queue: q.name}, 1, 0).finish(q)

	messages, sent := s.messages(20, 2), make(chan error, 1)
	ctx := patiently(t)
	go func() { sent <- patient.Send(ctx, messages...) }()
	eventually(t, "the cause is logged", func() bool { return log.has("low on memory") })
	relieve()
	check(t, <-sent)
	a.awaitShards(1)
	b.awaitShards(1)
	s.finish(ordercheck.Repeated)
}

func TestBrokerRestart(t *testing.T) {
	streams := []*stream{newStream(t, rabbit.Topology{Shards: 2, QueueType: rabbit.Classic}), newStream(t, rabbit.Topology{Shards: 2})}
	name := newQueue(t, rabbit.Quorum, nil).name
	worker := startPaced(t, rabbit.WorkQueueConfig{Queue: name}, 1, 0)
	worker.awaitLog("subscribed", 1)
	producer, _, _ := newProducer(t, rabbit.SinkConfig{})
	down := newGate(t)
	for _, s := range streams {
		check(t, producer.Send(patiently(t), s.messages(30, 30)...))
		s.join(rabbit.SourceConfig{}, defaults, func(_ context.Context, msg orderly.Message) error {
			if ordercheck.Seq(msg.Value) > 10 {
				down.pass()
			}
			return nil
		}).awaitShards(2)
	}
	check(t, broker.Stop(patiently(t)))
	down.open()
	messages, sent := append(streams[0].messages(30, 3), streams[1].messages(30, 3)...), make(chan error, 1)
	go func() { sent <- producer.Send(t.Context(), messages...) }()
	check(t, broker.Start(patiently(t)))
	for _, s := range streams {
		s.finish(ordercheck.Repeated)
	}
	check(t, <-sent)
	q := openQueue(t, name)
	worker.awaitLog("subscribed", 2)
	q.fill(10)
	worker.finish(q)
}
