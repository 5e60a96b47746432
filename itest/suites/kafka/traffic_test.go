//go:build containers

package kafka_test

import (
	"context"
	"fmt"
	"net"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/itest"
	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/itest/proxy"
	"github.com/evenkeel/evenkeel/orderly"
)

// traffic sends numbered messages of 60 keys until stop is called, which also waits until all are stored.
func (t *trial) traffic(checker *ordercheck.Checker) (stop func()) {
	producer := t.producer(kafka.SinkConfig{})
	ctx, cancel := context.WithCancel(t.ctx)
	var sender sync.WaitGroup
	sender.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(50 * time.Millisecond) {
			if err := producer.Send(t.ctx, t.numbered(checker, 60, 60, 8)...); err != nil {
				t.Errorf("send: %v", err)
				return
			}
		}
	})
	stop = func() { cancel(); sender.Wait() }
	t.Cleanup(stop)
	return stop
}

func (t *trial) numbered(checker *ordercheck.Checker, messages, keys, size int) (msgs []orderly.Message) {
	for i := range messages {
		key := []byte(strconv.Itoa(i % keys))
		msgs = append(msgs, orderly.Message{Topic: t.topic, Key: key, Value: ordercheck.Stamp(checker.Next(key), size)})
	}
	return msgs
}

func checking(checker *ordercheck.Checker, owner int) orderly.Handler {
	return func(_ context.Context, m orderly.Message) error {
		checker.Handle(owner, m.Key, ordercheck.Seq(m.Value))
		return nil
	}
}

// awaitShares waits until the members own that many partitions each.
func (t *trial) awaitShares(each int, members ...*orderly.Monitor) {
	t.Helper()
	t.await(fmt.Sprintf("%d partitions a member", each), func() bool {
		for _, member := range members {
			if len(member.Snapshot()) != each {
				return false
			}
		}
		return true
	})
}

func owned(member *orderly.Monitor) (partitions []int) {
	for _, state := range member.Snapshot() {
		partitions = append(partitions, state.Queue.ID)
	}
	return partitions
}

// awaitGroup waits until the group is stable with that many members, each of which has partitions, and returns its protocol.
func (t *trial) awaitGroup(members int) (protocol string) {
	t.Helper()
	client := t.peer()
	t.await(fmt.Sprintf("a stable group of %d", members), func() bool {
		time.Sleep(100 * time.Millisecond)
		resp, err := (&kmsg.DescribeGroupsRequest{Groups: []string{t.topic}}).RequestWith(t.ctx, client)
		t.must(err)
		group := resp.Groups[0]
		for _, member := range group.Members {
			if assigned, _ := kgo.ParseConsumerSyncAssignment(member.MemberAssignment); len(assigned[t.topic]) == 0 {
				return false
			}
		}
		protocol = group.Protocol
		return group.State == "Stable" && len(group.Members) == members
	})
	return protocol
}

func (t *trial) network() *proxy.Network {
	network := proxy.New()
	t.Cleanup(func() { _ = network.Close() })
	return network
}

// startDoomed runs a member whose stop is not expected to be clean.
func (t *trial) startDoomed(cfg kafka.SourceConfig, handle orderly.Handler) *orderly.Monitor {
	ctx, cancel := context.WithCancel(t.ctx)
	monitor := new(orderly.Monitor)
	var running sync.WaitGroup
	running.Go(func() { _ = t.consume(ctx, cfg, monitor, handle) })
	t.Cleanup(func() { cancel(); running.Wait() })
	return monitor
}

func (t *trial) deleteTopic(name string) {
	req := kmsg.NewPtrDeleteTopicsRequest()
	req.TopicNames, req.Topics = []string{name}, []kmsg.DeleteTopicsRequestTopic{{Topic: &name}}
	resp, err := req.RequestWith(t.ctx, t.peer())
	t.must(err)
	t.must(kerr.ErrorForCode(resp.Topics[0].ErrorCode))
}

// recreateTopic waits for the new id: a busy broker serves the old topic for a while after the controller has replaced it.
func (t *trial) recreateTopic(partitions int) {
	client := t.peer()
	id := func() [16]byte {
		resp, err := (&kmsg.MetadataRequest{Topics: []kmsg.MetadataRequestTopic{{Topic: &t.topic}}}).RequestWith(t.ctx, client)
		t.must(err)
		return resp.Topics[0].TopicID
	}
	old := id()
	t.deleteTopic(t.topic)
	t.must(t.cluster.CreateTopic(t.ctx, itest.KafkaTopic{Name: t.topic, Partitions: partitions}))
	t.await("the new topic", func() bool { now := id(); return now != old && now != [16]byte{} })
}

func (t *trial) growTopic(partitions int) {
	t.Helper()
	t.must(t.cluster.GrowTopic(t.ctx, t.topic, partitions))
}

// removeMember ends the session of the member with that client id, as the session's timeout would.
func removeMember(ctx context.Context, client *kgo.Client, group, clientID string) error {
	described, err := (&kmsg.DescribeGroupsRequest{Groups: []string{group}}).RequestWith(ctx, client)
	if err != nil {
		return err
	}
	for _, member := range described.Groups[0].Members {
		if member.ClientID != clientID {
			continue
		}
		leave := kmsg.LeaveGroupRequest{Group: group, Members: []kmsg.LeaveGroupRequestMember{{MemberID: member.MemberID}}}
		resp, err := leave.RequestWith(ctx, client)
		if err != nil {
			return err
		}
		return kerr.ErrorForCode(resp.ErrorCode)
	}
	return fmt.Errorf("group %s has no member %s", group, clientID)
}

// write stores the values in one partition, through an independent client.
func (t *trial) write(topic string, partition int32, values ...string) {
	t.Helper()
	var records []*kgo.Record
	for _, value := range values {
		records = append(records, &kgo.Record{Topic: topic, Partition: partition, Key: []byte("k"), Value: []byte(value)})
	}
	t.await("the write", func() bool { // a partition that was just added may not be known yet
		return t.peer(kgo.RecordPartitioner(kgo.ManualPartitioner())).ProduceSync(t.ctx, records...).FirstErr() == nil
	})
}

func counted(prefix string, n int) (values []string) {
	for i := range n {
		values = append(values, prefix+strconv.Itoa(i))
	}
	return values
}

// tap dials connections that tell seen of each request once it is written.
func tap(seen func(conn net.Conn, address string, key kmsg.Key)) kafka.DialFunc {
	return func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, address)
		return tappedConn{conn, func(key kmsg.Key) { seen(conn, address, key) }}, err
	}
}

// countRequests dials connections that count the requests of one kind.
func countRequests(kind kmsg.Key, count *atomic.Int64) kafka.DialFunc {
	return tap(func(_ net.Conn, _ string, key kmsg.Key) {
		if key == kind {
			count.Add(1)
		}
	})
}

type tappedConn struct {
	net.Conn
	seen func(kmsg.Key)
}

func (c tappedConn) Write(request []byte) (int, error) {
	n, err := c.Conn.Write(request)
	if len(request) >= 6 {
		c.seen(kmsg.Key(request[5]))
	}
	return n, err
}
