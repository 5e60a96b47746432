//go:build containers

package dropins

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/protocol/describegroups"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/core/allocate"
	"github.com/evenkeel/evenkeel/core/route"
	"github.com/evenkeel/evenkeel/itest"
)

const (
	partitions    = 12
	heartbeat     = 200 * time.Millisecond
	longestPoll   = 250 * time.Millisecond
	joinPause     = 250 * time.Millisecond
	groupPatience = time.Minute // a loaded machine must not get a member evicted
)

// kafkaGroup is a consumer group with a topic of its own.
type kafkaGroup struct {
	t         *testing.T
	brokers   []string // node 0 only, which never stops
	id, topic string
	transport *kafkago.Transport
	stops     map[string]func() // by member
	seen      probeLog
	owners    owners
}

func newKafkaGroup(t *testing.T, cluster *itest.Kafka, name string) *kafkaGroup {
	t.Helper()
	must(t, cluster.CreateTopic(t.Context(), itest.KafkaTopic{Name: name, Partitions: partitions, Replicas: 2}))
	g := &kafkaGroup{
		t: t, brokers: cluster.Addrs()[:1], id: name, topic: name,
		transport: &kafkago.Transport{MetadataTTL: time.Second, MetadataTopics: []string{name}},
		stops:     map[string]func(){}, owners: make(owners, partitions),
	}
	t.Cleanup(func() {
		var stopping sync.WaitGroup
		for _, stop := range g.stops {
			stopping.Go(stop)
		}
		stopping.Wait()
		g.transport.CloseIdleConnections()
	})
	return g
}

// consume records what reader delivers. It commits nothing, so a new owner replays old probes, which nobody looks at.
func (g *kafkaGroup) consume(ctx context.Context, member string, reader *kafkago.Reader) {
	for {
		msg, err := reader.FetchMessage(ctx)
		if ctx.Err() != nil {
			return
		}
		if err != nil {
			continue
		}
		if string(msg.Key) != strconv.Itoa(msg.Partition) {
			g.t.Errorf("the selector put key %s in partition %d", msg.Key, msg.Partition)
		}
		g.seen.record(member, string(msg.Value), msg.Partition)
	}
}

func (g *kafkaGroup) start(member string, run func(context.Context)) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { run(ctx) })
	g.stops[member] = func() {
		cancel()
		running.Wait()
	}
}

func (g *kafkaGroup) stop(member string) {
	g.stops[member]()
	delete(g.stops, member)
}

func (g *kafkaGroup) startReader(member string, balancers ...kafkago.GroupBalancer) {
	g.startReaderOf(g.topic, member, balancers...)
}

func (g *kafkaGroup) startReaderOf(topic, member string, balancers ...kafkago.GroupBalancer) {
	g.start(member, func(ctx context.Context) {
		reader := kafkago.NewReader(kafkago.ReaderConfig{
			Brokers: g.brokers, GroupID: g.id, Topic: topic, GroupBalancers: balancers,
			Dialer:            &kafkago.Dialer{ClientID: member, Timeout: groupPatience},
			HeartbeatInterval: heartbeat, MaxWait: longestPoll, JoinGroupBackoff: joinPause,
			SessionTimeout: groupPatience, RebalanceTimeout: groupPatience,
		})
		defer reader.Close()
		g.consume(ctx, member, reader)
	})
}

func (g *kafkaGroup) startConsumerGroup(member string, balancer *kafka.Balancer) {
	group, err := kafkago.NewConsumerGroup(kafkago.ConsumerGroupConfig{
		Brokers: g.brokers, ID: g.id, Topics: []string{g.topic}, GroupBalancers: []kafkago.GroupBalancer{balancer},
		Dialer:            &kafkago.Dialer{ClientID: member, Timeout: groupPatience},
		HeartbeatInterval: heartbeat, JoinGroupBackoff: joinPause,
		SessionTimeout: groupPatience, RebalanceTimeout: groupPatience, Timeout: groupPatience,
	})
	must(g.t, err)
	g.start(member, func(ctx context.Context) {
		defer group.Close()
		for ctx.Err() == nil {
			generation, err := group.Next(ctx)
			if err != nil {
				continue
			}
			balancer.Observe(generation)
			for _, assignment := range generation.Assignments[g.topic] {
				generation.Start(func(ctx context.Context) {
					reader := kafkago.NewReader(kafkago.ReaderConfig{Brokers: g.brokers, Topic: g.topic, Partition: assignment.ID, MaxWait: longestPoll})
					defer reader.Close()
					g.consume(ctx, member, reader)
				})
			}
		}
	})
}

// settle waits until the running members form a stable group under protocol,
// checks that each partition has one reader, and returns how many changed hands.
func (g *kafkaGroup) settle(protocol string) (moved int) {
	g.t.Helper()
	await(g.t, func() error {
		response, err := g.transport.RoundTrip(g.t.Context(), kafkago.TCP(g.brokers...), &describegroups.Request{Groups: []string{g.id}})
		if err != nil {
			return err
		}
		group := response.(*describegroups.Response).Groups[0]
		var members []string
		settled := group.GroupState == "Stable" && group.ProtocolData == protocol && len(group.Members) == len(g.stops)
		for _, member := range group.Members {
			members, settled = append(members, member.ClientID), settled && g.stops[member.ClientID] != nil
		}
		if !settled {
			return fmt.Errorf("the group is %s under %q with %v, want %d members under %q",
				group.GroupState, group.ProtocolData, members, len(g.stops), protocol)
		}
		return nil
	})
	found, err := g.seen.survey(g.t.Context(), patience, partitions, g.send)
	must(g.t, err)
	moved, g.owners = found.movedSince(g.owners), found
	return moved
}

func (g *kafkaGroup) send(probe string) error {
	writer := &kafkago.Writer{
		Addr: kafkago.TCP(g.brokers...), Topic: g.topic, Transport: g.transport, RequiredAcks: kafkago.RequireAll, BatchSize: 1,
		Balancer: kafka.NewSelector(route.Modulo, kafka.SelectorConfig{}),
	}
	defer writer.Close()
	msgs := make([]kafkago.Message, partitions)
	for partition := range msgs {
		msgs[partition] = kafkago.Message{Key: []byte(strconv.Itoa(partition)), Value: []byte(probe)}
	}
	return poll(g.t.Context(), patience, func() error { return writer.WriteMessages(g.t.Context(), msgs...) })
}

// expectSticky settles under Sticky, and checks the moves and that shares are even.
func (g *kafkaGroup) expectSticky(change string, moves int) {
	g.t.Helper()
	before := g.owners
	if moved := g.settle(stickyProtocol); moved != moves {
		g.t.Errorf("%s moved %d partitions, want %d: from %v to %v", change, moved, moves, before, g.owners)
	}
	for member := range g.stops {
		if got := g.owners.count(member); got != partitions/len(g.stops) {
			g.t.Errorf("after %s, %s reads %d partitions: %v", change, member, got, g.owners)
		}
	}
}

// askingBalancer is a Sticky balancer with broker addresses that tells when it has learned the outcome of its last join.
type askingBalancer struct {
	*kafka.Balancer
	learned atomic.Bool
}

func newAskingBalancer(t *testing.T, cfg kafka.BalancerConfig) *askingBalancer {
	b := &askingBalancer{}
	cfg.Logger = slog.New(slog.NewTextHandler(b, &slog.HandlerOptions{Level: slog.LevelDebug}))
	b.Balancer = kafka.NewBalancer(allocate.Sticky(), cfg)
	t.Cleanup(func() { _ = b.Close() })
	return b
}

func (b *askingBalancer) UserData() ([]byte, error) {
	b.learned.Store(false)
	return b.Balancer.UserData()
}

// Write receives the balancer's log.
func (b *askingBalancer) Write(line []byte) (int, error) {
	if bytes.Contains(line, []byte("learned")) {
		b.learned.Store(true)
	}
	return len(line), nil
}

func (g *kafkaGroup) awaitLearned(balancers map[string]*askingBalancer) {
	g.t.Helper()
	await(g.t, func() error {
		for member := range g.stops {
			if b := balancers[member]; b != nil && !b.learned.Load() {
				return fmt.Errorf("%s has not learned the group's assignments", member)
			}
		}
		return nil
	})
}
