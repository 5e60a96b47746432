//go:build containers

// Package replica_test runs replica placement against a real cluster with racks.
package replica_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/sasl/plain"
	"github.com/segmentio/kafka-go/sasl/scram"
	"golang.org/x/sync/errgroup"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/core/replica"
	"github.com/evenkeel/evenkeel/itest"
	"github.com/evenkeel/evenkeel/itest/internal/harness"
	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/orderly"
)

// Broker 3 is drained and then stopped. It is no controller, and its rack has another broker.
var brokers = []replica.Broker{{ID: 0, Rack: "a"}, {ID: 1, Rack: "b"}, {ID: 2, Rack: "c"}, {ID: 3, Rack: "c"}}

type site struct {
	ctx     context.Context
	kafka   *itest.Kafka
	admin   *kafka.Admin
	command string // the path of cmd/evenkeel
}

var credentials = itest.Credentials{User: "admin", Password: "secret"}

// sessionLife applies to SCRAM-SHA-512 alone, so that no other step can meet the end of a session by chance.
const sessionLife = 8 * time.Second

// TestCluster is one story, because each step changes the load that the next one sees.
func TestCluster(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), 12*time.Minute)
	defer cancel()
	cluster, err := itest.StartKafka(ctx, itest.KafkaConfig{
		Racks: []string{"a", "b", "c", "c"}, TLS: true, Credentials: credentials,
		Settings: map[string]string{
			"auto.create.topics.enable": "true",   // so that a careless look-up would show
			"broker.session.timeout.ms": "120000", // so that a busy machine takes no broker down

			"listener.name.secure.scram-sha-512.connections.max.reauth.ms": fmt.Sprint(sessionLife.Milliseconds()),
		},
	})
	must(t, err)
	t.Cleanup(func() { must(t, cluster.Close()) })
	s := site{ctx: ctx, kafka: cluster, command: buildCommand(t)}
	s.admin, err = kafka.NewAdmin(kafka.AdminConfig{
		Brokers: cluster.SecureAddrs(), TLS: cluster.TLS(),
		SASL: plain.Mechanism{Username: credentials.User, Password: credentials.Password},
	})
	must(t, err)
	defer s.admin.Close()

	_ = t.Run("CreateAndReadBack", s.create) &&
		t.Run("Refusals", s.refusals) &&
		t.Run("Reauthentication", s.reauthentication) &&
		t.Run("DrainUnderTraffic", s.drain) &&
		t.Run("CommandPlansAndFiles", s.commandPlans) &&
		t.Run("CommandGroup", s.commandGroup) &&
		t.Run("Cordon", s.cordon) &&
		t.Run("ControllerLimit", s.controllerLimit) &&
		t.Run("DownIsNotRemoved", s.down)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (s site) read(t *testing.T) *kafka.Cluster {
	t.Helper()
	c, err := s.admin.Cluster(s.ctx)
	must(t, err)
	return c
}

// await reads the cluster until it looks as wanted.
func (s site) await(t *testing.T, wanted func(*kafka.Cluster) bool) *kafka.Cluster {
	t.Helper()
	for {
		c, err := s.admin.Cluster(s.ctx)
		if err == nil && wanted(c) {
			return c
		}
		select {
		case <-time.After(200 * time.Millisecond):
		case <-s.ctx.Done():
			t.Fatalf("the cluster is %+v (error %v)", c, err)
		}
	}
}

func (s site) create(t *testing.T) {
	before := s.await(t, func(c *kafka.Cluster) bool { return reflect.DeepEqual(c.Brokers, brokers) && len(c.Down) == 0 })
	plan, err := before.PlanTopic("orders", 16, 3)
	must(t, err)
	if after := s.read(t); after.Topics["orders"] != nil {
		t.Fatal("planning created the topic")
	}
	must(t, s.admin.CreateTopic(s.ctx, plan, map[string]string{"min.insync.replicas": "2"}))
	if got := s.read(t).Topics["orders"]; len(got) != 16 || !reflect.DeepEqual(got, plan.Layout) {
		t.Fatalf("read back %v, planned %v", got, plan.Layout)
	}
	report, err := replica.Inspect(brokers, plan.Layout)
	must(t, err)
	if len(report.RackViolations) > 0 {
		t.Errorf("partitions %v are on too few racks", report.RackViolations)
	}

	classic, err := replica.Classic(brokers, replica.Spec{Partitions: 4, Replicas: 2})
	must(t, err)
	must(t, s.admin.CreateTopic(s.ctx, kafka.TopicPlan{Topic: "audit", Layout: classic}, nil))
	more, err := s.read(t).PlanPartitions("audit", 6)
	must(t, err)
	must(t, s.admin.AddPartitions(s.ctx, more))
	if got, want := s.read(t).Topics["audit"], slices.Concat(classic, more.Layout); len(got) != 6 || !reflect.DeepEqual(got, want) {
		t.Fatalf("read back %v, planned %v", got, want)
	}
	if err := s.admin.AddPartitions(s.ctx, more); err == nil || !strings.Contains(err.Error(), "has 6 partitions") {
		t.Errorf("a stale plan gave %v", err)
	}
}

func (s site) refusals(t *testing.T) {
	one := replica.Layout{{0}}
	for _, c := range []struct {
		err  error
		code kafkago.Error
		text string
	}{
		{s.admin.CreateTopic(s.ctx, kafka.TopicPlan{Topic: "orders", Layout: one}, nil), kafkago.TopicAlreadyExists, "orders"},
		{s.admin.CreateTopic(s.ctx, kafka.TopicPlan{Topic: "bad", Layout: replica.Layout{{77}}}, nil), kafkago.InvalidReplicaAssignment, "77"},
		{s.admin.CreateTopic(s.ctx, kafka.TopicPlan{Topic: "bad", Layout: one}, map[string]string{"no.such": "1"}), kafkago.InvalidConfiguration, "no.such"},
		{s.admin.AddPartitions(s.ctx, kafka.TopicPlan{Topic: "bad", FirstPartition: 1, Layout: one}), kafkago.UnknownTopicOrPartition, "bad"},
		{s.admin.AddPartitions(s.ctx, kafka.TopicPlan{Topic: "audit", FirstPartition: 6, Layout: one}), kafkago.InvalidReplicaAssignment, "replica"},
	} {
		if !errors.Is(c.err, c.code) || !strings.Contains(c.err.Error(), c.text) {
			t.Errorf("got %v, want %s and %q", c.err, c.code.Title(), c.text)
		}
	}
	if s.read(t).Topics["bad"] != nil {
		t.Error("a refused call created its topic")
	}
}

// reauthentication makes each kind of call on connections whose SASL sessions have run out.
func (s site) reauthentication(t *testing.T) {
	mechanism, err := scram.Mechanism(scram.SHA512, credentials.User, credentials.Password)
	must(t, err)
	one := replica.Layout{{0}}
	calls := []func(*kafka.Admin) error{
		func(a *kafka.Admin) error { _, err := a.Cluster(s.ctx); return err },
		func(a *kafka.Admin) error { _, err := a.Sizes(s.ctx); return err },
		func(a *kafka.Admin) error {
			return a.CreateTopic(s.ctx, kafka.TopicPlan{Topic: "later", Layout: one}, nil)
		},
		func(a *kafka.Admin) error {
			return a.AddPartitions(s.ctx, kafka.TopicPlan{Topic: "later", FirstPartition: 1, Layout: one})
		},
	}
	// Each call has an Admin of its own, so that one wait serves all.
	admins, logins := make([]*kafka.Admin, len(calls)), make([]*harness.Logins, len(calls))
	for i := range calls {
		logins[i] = harness.CountLogins(mechanism)
		admins[i], err = kafka.NewAdmin(kafka.AdminConfig{Brokers: s.kafka.SecureAddrs(), TLS: s.kafka.TLS(), SASL: logins[i], Dial: logins[i].Dial})
		must(t, err)
		defer admins[i].Close()
		_, err = admins[i].Cluster(s.ctx)
		must(t, err)
	}
	time.Sleep(sessionLife)
	for i, call := range calls {
		before := logins[i].Renewals()
		if must(t, call(admins[i])); logins[i].Renewals() <= before {
			t.Errorf("call %d did not log in again on a connection that was already open", i)
		}
	}
}

// reassign runs kafka-reassign-partitions on our JSON.
func (s site) reassign(t *testing.T, moves kafka.Reassignment, args ...string) string {
	t.Helper()
	var file bytes.Buffer
	must(t, moves.WriteJSON(&file))
	must(t, s.kafka.Tools().WriteFile(s.ctx, "/tmp/moves.json", file.Bytes()))
	out, err := s.kafka.Java(s.ctx, "org.apache.kafka.tools.reassign.ReassignPartitionsCommand",
		append(args, "--bootstrap-server", s.kafka.Addrs()[0], "--reassignment-json-file", "/tmp/moves.json")...)
	must(t, err)
	return out
}

func holds(layout replica.Layout, id int) (replicas int) {
	for _, ids := range layout {
		if slices.Contains(ids, id) {
			replicas++
		}
	}
	return replicas
}

func (s site) drain(t *testing.T) {
	flow := s.startTraffic(t)
	flow.awaitMore(t, 2000)

	before := s.read(t)
	moves, err := before.PlanDrain([]int{3})
	must(t, err)
	if held := holds(slices.Concat(slices.Collect(maps.Values(before.Topics))...), 3); held == 0 || moves.Copies() != held {
		t.Fatalf("broker 3 holds %d replicas, and the plan copies %d", held, moves.Copies())
	}
	if again := s.read(t); !reflect.DeepEqual(again, before) {
		t.Fatalf("planning changed the cluster from %v to %v", before, again)
	}

	// A throttle of next to nothing keeps the move going until it is lifted.
	s.reassign(t, moves, "--execute", "--throttle", "1")
	moving := s.await(t, func(c *kafka.Cluster) bool { return slices.Contains(c.Moving, "orders") })
	if _, err := moving.PlanRebalance("orders"); !errors.Is(err, kafkago.ReassignmentInProgress) {
		t.Errorf("planning during a move gave %v", err)
	}
	flow.awaitMore(t, 500)
	s.reassign(t, moves, "--execute", "--additional", "--throttle", "1000000000")

	want := before.Topics
	for _, m := range moves {
		want[m.Topic][m.Partition] = m.To
	}
	after := s.await(t, func(c *kafka.Cluster) bool { return len(c.Moving) == 0 && reflect.DeepEqual(c.Topics, want) })
	for topic, layout := range after.Topics {
		s.awaitLayout(t, topic, layout)
		if n := holds(layout, 3); n > 0 {
			t.Errorf("broker 3 still has %d replicas of %s", n, topic)
		}
	}
	if out := s.reassign(t, moves, "--verify"); strings.Count(out, "is completed") != len(moves) {
		t.Errorf("the tool does not find %d moves completed:\n%s", len(moves), out)
	}
	flow.awaitMore(t, 2000)
	flow.finish(t)

	if again, err := after.PlanDrain([]int{3}); err != nil || len(again) > 0 {
		t.Errorf("a second plan gave %v, %v", again, err)
	}
}

func (s site) down(t *testing.T) {
	layout := replica.Layout{{3, 0}, {1, 3}, {2, 0}}
	must(t, s.admin.CreateTopic(s.ctx, kafka.TopicPlan{Topic: "stranded", Layout: layout}, nil))
	must(t, s.admin.CreateTopic(s.ctx, kafka.TopicPlan{Topic: "leaderless", Layout: replica.Layout{{3}}}, nil))
	must(t, s.kafka.Nodes()[3].Stop(s.ctx))
	c := s.await(t, func(c *kafka.Cluster) bool { return reflect.DeepEqual(c.Down, brokers[3:]) })
	if !reflect.DeepEqual(c.Brokers, brokers[:3]) || !reflect.DeepEqual(c.Topics["stranded"], layout) || holds(c.Topics["leaderless"], 3) != 1 {
		t.Fatalf("got %+v", c)
	}
	if _, err := c.PlanRebalance("stranded"); !errors.Is(err, kafka.ErrBrokerDown) {
		t.Errorf("a rebalance with broker 3 down gave %v", err)
	}
	remaining, err := c.Without(3)
	must(t, err)
	if moves, err := remaining.PlanRebalance("stranded"); err != nil || moves.Copies() != 2 {
		t.Errorf("removing broker 3 gave %v, %v", moves, err)
	}
	// Every rack still has a live broker, so a new topic loses nothing.
	plan, err := c.PlanTopic("meanwhile", 3, 3)
	must(t, err)
	must(t, s.admin.CreateTopic(s.ctx, plan, nil))

	wantText(t, s.evenkeel(t, "replicas drain 3 --topics stranded"), "3 c down 2 -> 0", "copies 2 replicas")
}

// traffic sends numbered messages on 64 keys without a pause, and checks them as they arrive.
type traffic struct {
	ctx                        context.Context
	checker                    ordercheck.Checker
	stopSending, stopConsuming context.CancelFunc
	sender, consumer           errgroup.Group
}

func (s site) startTraffic(t *testing.T) *traffic {
	logger := slog.New(slog.NewTextHandler(t.Output(), nil))
	sink, err := kafka.NewSink(kafka.SinkConfig{Brokers: s.kafka.Addrs()})
	must(t, err)
	producer, err := orderly.NewProducer(sink, orderly.ProducerConfig{Logger: logger})
	must(t, err)
	source, err := kafka.NewSource(kafka.SourceConfig{Brokers: s.kafka.Addrs(), Group: "checker", Topics: []string{"orders"}})
	must(t, err)

	ctx, abort := context.WithCancelCause(s.ctx)
	sending, stopSending := context.WithCancel(ctx)
	consuming, stopConsuming := context.WithCancel(ctx)
	f := &traffic{ctx: ctx, stopSending: stopSending, stopConsuming: stopConsuming}
	t.Cleanup(func() {
		abort(nil)
		must(t, errors.Join(f.sender.Wait(), f.consumer.Wait(), producer.Close(s.ctx), sink.Close(), source.Close()))
	})
	f.sender.Go(func() error {
		for pace := time.Tick(20 * time.Millisecond); sending.Err() == nil; <-pace {
			batch := make([]orderly.Message, 128)
			for i := range batch {
				key := fmt.Append(nil, "key-", i%64)
				batch[i] = orderly.Message{Topic: "orders", Key: key, Value: ordercheck.Stamp(f.checker.Next(key), 200)}
			}
			if err := producer.Send(ctx, batch...); err != nil {
				abort(err)
				return err
			}
		}
		return nil
	})
	f.consumer.Go(func() error {
		err := orderly.Consume(consuming, source, func(_ context.Context, m orderly.Message) error {
			f.checker.Handle(0, m.Key, ordercheck.Seq(m.Value))
			return nil
		}, orderly.ConsumerConfig{Logger: logger})
		abort(err)
		return err
	})
	return f
}

// awaitMore waits until n messages that are not sent yet have been handled.
func (f *traffic) awaitMore(t *testing.T, n uint64) {
	t.Helper()
	_, sent := f.checker.Progress()
	for handled := uint64(0); handled < sent+n; handled, _ = f.checker.Progress() {
		select {
		case <-time.After(20 * time.Millisecond):
		case <-f.ctx.Done():
			t.Fatalf("traffic stopped at %d messages: %v", handled, context.Cause(f.ctx))
		}
	}
}

func (f *traffic) finish(t *testing.T) {
	t.Helper()
	f.stopSending()
	must(t, f.sender.Wait())
	must(t, f.checker.Wait(f.ctx))
	f.stopConsuming()
	must(t, f.consumer.Wait())
	report := f.checker.Report()
	// The offsets topic moves too, and a member that rejoins its new coordinator may replay a run.
	must(t, report.Err(ordercheck.Repeated))
	t.Logf("%d messages handled; replays: %v", report.Handled, report.Err())
}
