//go:build containers

package rabbit_test

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"math"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit"
	"github.com/evenkeel/evenkeel/core/allocate"
	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/orderly"
)

var defaults orderly.ConsumerConfig

func TestMismatchesAreRefused(t *testing.T) {
	t.Parallel()
	declared := rabbit.Topology{Shards: 3, Prefetch: 7, QueueType: rabbit.Classic}
	s := newStream(t, declared)
	check(t, s.declare(s.name, declared))
	for want, topology := range map[string]rabbit.Topology{
		"has Shards 3, not 4":               {Shards: 4},
		"has Shards 3, not 2":               {Shards: 2},
		"has Prefetch 7, not 8":             {Prefetch: 8},
		"has QueueType classic, not quorum": {QueueType: rabbit.Quorum},
	} {
		for _, err := range []error{s.declare(s.name, topology), s.join(rabbit.SourceConfig{Topology: topology}, defaults, nil).wait()} {
			if wantError(t, err, want); !errors.Is(err, rabbit.ErrMismatch) {
				t.Errorf("%v is not ErrMismatch", err)
			}
		}
	}
	wantError(t, s.declare(unique(), rabbit.Topology{Shards: 4}), "has Shards 3, not 4")

	adopter := s.join(rabbit.SourceConfig{}, defaults, nil)
	adopter.awaitShards(3)
	if window := adopter.queueState().Window; window != 7 {
		t.Fatalf("the window is %d", window)
	}

	group := unique()
	_, err := s.shard(0).ch.QueueDeclare("evenkeel:shard:"+s.name+":"+group+":0", true, false, false, false, nil)
	check(t, err)
	wantError(t, s.declare(group, rabbit.Topology{QueueType: rabbit.Classic}), "x-single-active-consumer")
}

// The declarations are spelt out as a member of another release would make them.
func TestGoldenTopology(t *testing.T) {
	t.Parallel()
	s := newStream(t, rabbit.Topology{Shards: 2})
	q := s.shard(1)
	check(t, q.ch.ExchangeDeclare("evenkeel:topic:"+s.name, "direct", true, false, false, false, amqp.Table{"alternate-exchange": "evenkeel:2"}))
	check(t, q.ch.ExchangeDeclare("evenkeel:group:"+s.name, "fanout", true, false, false, false, amqp.Table{"alternate-exchange": "evenkeel:quorum:256"}))
	_, err := q.ch.QueueDeclare(q.name, true, false, false, false,
		amqp.Table{"x-queue-type": "quorum", "x-single-active-consumer": true, "x-delivery-limit": 2147483647})
	check(t, err)
	check(t, q.ch.Publish("evenkeel:topic:"+s.name, "1/2", true, false, amqp.Publishing{
		Headers: amqp.Table{"evenkeel-key": "k"}, Body: ordercheck.Stamp(s.checker.Next([]byte("k")), 8),
	}))
	q.awaitReady(1)
	s.join(rabbit.SourceConfig{}, defaults, nil)
	s.finish()
}

func TestNamesStayText(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"zamówienia: 'EU' #1 * 100% ", strings.Repeat("long", 25)} {
		s := &stream{t: t, name: name + unique()}
		check(t, s.declare(s.name, rabbit.Topology{Shards: 2, QueueType: rabbit.Classic}))
		check(t, send(t, rabbit.SinkConfig{}, s.messages(5, 2)...))
		s.join(rabbit.SourceConfig{}, defaults, nil)
		s.finish()
	}
}

func TestShardsFollowWeightsAndDepartures(t *testing.T) {
	onBothTypes(t, func(t *testing.T, kind rabbit.QueueType) {
		s := newStream(t, rabbit.Topology{Shards: 8, QueueType: kind})
		producer, _, _ := newProducer(t, rabbit.SinkConfig{})
		traffic := func() { check(t, producer.Send(patiently(t), s.messages(100, 3)...)) }
		light := s.join(rabbit.SourceConfig{}, defaults, nil)
		light.awaitShards(8)
		traffic()
		heavy := s.join(rabbit.SourceConfig{Weight: 3}, defaults, nil)
		traffic()
		light.awaitShards(2)
		heavy.awaitShards(6)
		traffic()
		// Its heartbeat timeout is an hour, so only its goodbye can move the shards.
		check(t, heavy.stop())
		traffic()
		light.awaitShards(8)
		s.finish()
	})
}

func TestAFlappingMemberMovesNothing(t *testing.T) {
	t.Parallel()
	s := newStream(t, rabbit.Topology{Shards: 4, QueueType: rabbit.Classic})
	resident := s.join(rabbit.SourceConfig{}, defaults, nil)
	resident.awaitShards(4)
	beats := s.listen()
	for range 5 {
		flapper := s.join(rabbit.SourceConfig{MemberID: "flapper", WarmUp: time.Hour}, defaults, nil)
		flapper.awaitLog("connected", 1)
		for heard := 0; heard < 2; {
			if body := string((<-beats).Body); strings.Contains(body, `"flapper"`) && !strings.Contains(body, "leaving") {
				heard++
			}
		}
		check(t, flapper.stop())
	}
	if n := resident.logged("assigned"); n != 1 {
		t.Fatalf("there were %d assignments", n)
	}
	s.join(rabbit.SourceConfig{MemberID: "flapper", WarmUp: time.Second}, defaults, nil).awaitShards(2)
	resident.awaitShards(2)
}

// listen returns the group's heartbeats.
func (s *stream) listen() <-chan amqp.Delivery {
	q := newQueue(s.t, rabbit.Classic, nil)
	check(s.t, q.ch.QueueBind(q.name, "", "evenkeel:group:"+s.name, false, nil))
	beats, err := q.ch.Consume(q.name, "", true, false, false, false, nil)
	check(s.t, err)
	return beats
}

func TestAColdMemberTakesOverFromOneThatCrashed(t *testing.T) {
	onBothTypes(t, func(t *testing.T, kind rabbit.QueueType) {
		s := newStream(t, rabbit.Topology{Shards: 2, QueueType: kind})
		network, client := faulty(t)
		s.join(rabbit.SourceConfig{Client: client, HeartbeatTimeout: 3 * time.Second}, defaults, nil).awaitShards(2)
		cold := s.join(rabbit.SourceConfig{WarmUp: time.Hour}, defaults, nil)
		cold.awaitLog("connected", 1)
		eventually(t, "the cold member has nothing", func() bool { return len(cold.monitor.Snapshot()) == 0 })
		network.Refuse()
		cold.awaitShards(2)
		check(t, send(t, rabbit.SinkConfig{}, s.messages(10, 3)...))
		s.finish()
	})
}

func TestOddPeersCostNoShard(t *testing.T) {
	t.Parallel()
	s := newStream(t, rabbit.Topology{Shards: 4, QueueType: rabbit.Classic})
	a := s.join(rabbit.SourceConfig{MemberID: "a", Strategy: allocate.Circle()}, defaults, nil)
	a.awaitShards(4)
	check(t, s.shard(0).ch.Publish("evenkeel:group:"+s.name, "", false, false, amqp.Publishing{Body: []byte("not a heartbeat")}))
	a.awaitLog("cannot be read", 1)
	b := s.join(rabbit.SourceConfig{MemberID: "b", Strategy: allocate.Average()}, defaults, nil)
	b.awaitLog("all use stable", 1)
	s.join(rabbit.SourceConfig{MemberID: "b", Strategy: allocate.Average()}, defaults, nil)
	b.awaitLog("another member has this MemberID", 1)
	a.awaitShards(2)
	check(t, send(t, rabbit.SinkConfig{}, s.messages(50, 3)...))
	s.finish()
}

func TestADeletedTopicIsDeclaredAgain(t *testing.T) {
	onBothTypes(t, func(t *testing.T, kind rabbit.QueueType) {
		s := newStream(t, rabbit.Topology{Shards: 1, QueueType: kind})
		member := s.join(rabbit.SourceConfig{}, defaults, nil)
		member.awaitShards(1)
		q := s.shard(0)
		check(t, q.ch.ExchangeDelete("evenkeel:topic:"+s.name, false, false))
		_, err := q.ch.QueueDelete(q.name, false, false, false)
		check(t, err)
		member.awaitLog("subscribing again", 1)
		member.awaitShards(1)
		check(t, send(t, rabbit.SinkConfig{}, s.messages(3, 3)...))
		s.finish()
	})
}

func TestATopicDeletedDuringAnOutageComesBackWithItsShardCount(t *testing.T) {
	t.Parallel()
	s := newStream(t, rabbit.Topology{Shards: 3, QueueType: rabbit.Classic})
	network, client := faulty(t)
	member := s.join(rabbit.SourceConfig{Client: client}, defaults, nil)
	member.awaitShards(3)
	heal := network.Refuse()
	member.awaitShards(0)
	check(t, s.shard(0).ch.ExchangeDelete("evenkeel:topic:"+s.name, false, false))
	heal()
	member.awaitShards(3)
	check(t, send(t, rabbit.SinkConfig{Shards: map[string]int{s.name: 3}}, s.messages(10, 3)...))
	s.finish()
}

func TestReopeningAShardKeepsOrder(t *testing.T) {
	onBothTypes(t, func(t *testing.T, kind rabbit.QueueType) {
		s := newStream(t, rabbit.Topology{Shards: 1, Prefetch: 32, QueueType: kind})
		check(t, send(t, rabbit.SinkConfig{}, s.messages(5, 20)...))
		var fixed atomic.Bool
		member := s.join(rabbit.SourceConfig{AckTimeout: time.Second}, defaults, func(_ context.Context, msg orderly.Message) error {
			if string(msg.Key) == "0" && !fixed.Load() {
				return errHandler
			}
			return nil
		})
		member.awaitLog("close to the ack timeout", crashes)
		fixed.Store(true)
		s.finish()
	})
}

func TestAShardOutlastsCrashes(t *testing.T) {
	t.Parallel()
	s := newStream(t, rabbit.Topology{Shards: 1, QueueType: rabbit.Quorum})
	check(t, send(t, rabbit.SinkConfig{}, s.messages(1, 3)...))
	network, client := faulty(t)
	for range crashes {
		c := s.join(rabbit.SourceConfig{MemberID: "crasher", Client: client}, defaults, func(context.Context, orderly.Message) error { return errHandler })
		eventually(t, "all three are held", func() bool { state := c.queueState(); return state.Buffered+state.InFlight == 3 })
		heal := network.Refuse()
		_ = c.stop()
		heal()
	}
	s.join(rabbit.SourceConfig{MemberID: "crasher"}, defaults, nil)
	s.finish()
}

func TestDelete(t *testing.T) {
	t.Parallel()
	s, second := newStream(t, rabbit.Topology{Shards: 2, QueueType: rabbit.Classic}), unique()
	check(t, s.declare(second, rabbit.Topology{QueueType: rabbit.Classic}))
	remove := func(group string) error {
		return rabbit.Delete(patiently(t), rabbit.DeclareConfig{Brokers: urls(), Group: group, Topics: []string{s.name}})
	}
	member := s.join(rabbit.SourceConfig{}, defaults, nil)
	member.awaitShards(2)
	wantError(t, remove(s.name), "has members")
	check(t, remove(second))
	check(t, send(t, rabbit.SinkConfig{}, s.messages(10, 1)...))
	s.finish()
	check(t, member.stop())

	check(t, send(t, rabbit.SinkConfig{}, s.messages(10, 1)...))
	wantError(t, remove(s.name), "unread messages")
	wantError(t, remove(s.name+"x"), "there is no group")
	other := newStream(t, rabbit.Topology{Shards: 1})
	wantError(t, remove(other.name), "there is no queue")
	changed := rabbit.DeclareConfig{Brokers: urls(), Group: s.name, Topics: []string{"mistyped"}, Topology: rabbit.Topology{Shards: 3, Prefetch: 5}}
	wantError(t, rabbit.Delete(patiently(t), changed), `there is no topic "mistyped"`)
	if n := s.shard(0).state().Messages + s.shard(1).state().Messages; n != 10 {
		t.Fatalf("%d messages are left", n)
	}

	producer, _, _ := newProducer(t, rabbit.SinkConfig{})
	check(t, producer.Send(patiently(t), s.messages(1, 1)...))
	var log logBuffer
	changed.Topics, changed.Discard, changed.Logger = []string{s.name}, true, slog.New(slog.NewTextHandler(&log, nil))
	for _, change := range []func(context.Context, rabbit.DeclareConfig) error{rabbit.Delete, rabbit.Delete, rabbit.Declare, rabbit.Declare} {
		check(t, change(patiently(t), changed))
	}
	for _, warning := range []string{"created a topic", "created a group"} {
		if n := strings.Count(log.String(), warning); n != 1 {
			t.Errorf("%q was logged %d times", warning, n)
		}
	}
	if err := producer.Send(patiently(t), s.messages(10, 1)...); !errors.Is(err, rabbit.ErrMismatch) || errors.Is(err, rabbit.ErrNoGroup) {
		t.Errorf("a stale shard count gave %v", err)
	}
}

func TestTheLongestDurationsWork(t *testing.T) {
	t.Parallel()
	s := newStream(t, rabbit.Topology{Shards: 1, QueueType: rabbit.Classic})
	check(t, send(t, rabbit.SinkConfig{ConfirmTimeout: math.MaxInt64}, s.messages(5, 5)...))
	engine := orderly.ConsumerConfig{DrainTimeout: math.MaxInt64, BufferBytes: math.MaxInt}
	member := s.join(rabbit.SourceConfig{AckTimeout: math.MaxInt64, WarmUp: math.MaxInt64}, engine, nil)
	s.finish()
	if err := member.stop(); err != nil || member.logged("subscribing again") > 0 {
		t.Fatalf("got %v, or it subscribed again", err)
	}
}

// It does not run in parallel, since it measures the heap.
func TestLargeMessagesStayWithinBufferBytes(t *testing.T) {
	const size, limit = 100_000, 4 << 20
	s := newStream(t, rabbit.Topology{Shards: 2})
	messages := s.messages(50, 10)
	for i := range messages {
		messages[i].Value = append(messages[i].Value, bytes.Repeat(messages[i].Key[:1], size)...)
	}
	check(t, send(t, rabbit.SinkConfig{}, messages...))
	heap := func() int64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc)
	}
	before, held := heap(), newGate(t)
	member := s.join(rabbit.SourceConfig{}, orderly.ConsumerConfig{BufferBytes: limit}, func(_ context.Context, msg orderly.Message) error {
		if held.pass(); !bytes.HasSuffix(msg.Value, bytes.Repeat(msg.Key[:1], size)) {
			t.Errorf("a message of key %s was changed", msg.Key)
		}
		return nil
	})
	member.awaitShards(2)
	// The broker sends a whole window whatever its size, and the lag counts what has arrived.
	eventually(t, "all but the last few have arrived", func() bool {
		var lag int64
		for _, state := range member.monitor.Snapshot() {
			lag += state.Lag
		}
		return lag == 500 && s.shard(0).state().Messages+s.shard(1).state().Messages < 100
	})
	if grown := heap() - before; grown > 2*limit {
		t.Errorf("the heap grew by %d MiB", grown>>20)
	}
	runtime.KeepAlive(messages)
	held.open()
	s.finish()
}
