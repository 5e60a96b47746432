//go:build containers

package kafka_test

import (
	"net"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/itest"
)

// onReplicas makes a second topic with one partition on the given nodes, and has the trial use it.
func (t *trial) onReplicas(replicas ...int32) {
	t.topic += "-placed"
	req := kmsg.NewPtrCreateTopicsRequest()
	req.Topics = []kmsg.CreateTopicsRequestTopic{{
		Topic: t.topic, NumPartitions: -1, ReplicationFactor: -1,
		ReplicaAssignment: []kmsg.CreateTopicsRequestTopicReplicaAssignment{{Replicas: replicas}},
	}}
	resp, err := req.RequestWith(t.ctx, t.peer())
	t.must(err)
	t.must(kerr.ErrorForCode(resp.Topics[0].ErrorCode))
	for node := range t.cluster.Addrs() {
		t.awaitPartition(node, "the topic", func(p kmsg.MetadataResponseTopicPartition) bool { return p.Leader >= 0 })
	}
}

// awaitPartition waits for what one node says of the topic's first partition.
func (t *trial) awaitPartition(id int, what string, done func(kmsg.MetadataResponseTopicPartition) bool) {
	t.Helper()
	node := t.peer().SeedBrokers()[id]
	t.await(what, func() bool {
		resp, err := (&kmsg.MetadataRequest{Topics: []kmsg.MetadataRequestTopic{{Topic: &t.topic}}}).RequestWith(t.ctx, node)
		return err == nil && len(resp.Topics[0].Partitions) > 0 && done(resp.Topics[0].Partitions[0])
	})
}

func TestOnThreeNodes(tt *testing.T) {
	tt.Parallel()
	three, err := itest.StartKafka(tt.Context(), itest.KafkaConfig{Racks: []string{"Rack-A", "Rack-B", "Rack-C"}, Settings: map[string]string{
		"replica.selector.class":         "org.apache.kafka.common.replica.RackAwareReplicaSelector",
		"unclean.leader.election.enable": "true", "unclean.leader.election.interval.ms": "1000",
	}})
	if err != nil {
		tt.Fatal(err)
	}
	defer three.Close()

	tt.Run("follower-in-the-zone-is-read", func(tt *testing.T) {
		t := newTrialOn(tt, three, itest.KafkaTopic{})
		t.onReplicas(0, 1, 2)
		t.send("0")
		var readsFollower atomic.Bool // as of the latest fetch
		cfg := t.sourceConfig()
		cfg.Zone = " rack-c"
		cfg.Dial = tap(func(_ net.Conn, address string, key kmsg.Key) {
			if key == kmsg.Fetch {
				readsFollower.Store(address == three.Addrs()[2])
			}
		})
		t.start(cfg, t.keep)
		t.expect("0")
		t.await("a fetch from the follower", readsFollower.Load)
		t.send("1")
		t.expect("0", "1")
		t.await("the member to stay with the follower", readsFollower.Load)
	})

	tt.Run("broker-out-of-reach-holds-up-no-other", func(tt *testing.T) {
		brokerOutOfReachHoldsUpNoOther(newTrialOn(tt, three, itest.KafkaTopic{Partitions: 3, Replicas: 1}))
	})

	// Node 2 misses some messages and then leads, so the same offsets come to hold others.
	tt.Run("truncated-log-is-read-again", func(tt *testing.T) {
		t := newTrialOn(tt, three, itest.KafkaTopic{})
		t.onReplicas(1, 2)
		kept, lost, fresh := counted("kept", 5), counted("lost", 10), counted("new", 30)
		t.send(kept...)
		t.must(three.Nodes()[2].Stop(t.ctx))
		t.send(lost...)

		stoppedCfg := t.sourceConfig()
		stoppedCfg.Group += "-stopped"
		stopped := &trial{T: tt, ctx: t.ctx, cluster: three, topic: t.topic}
		_, stop := stopped.start(stoppedCfg, stopped.keep)
		stopped.expect(slices.Concat(kept, lost)...)
		stop()
		cfg, network := t.sourceConfig(), t.network()
		cfg.Dial, cfg.SessionTimeout = network.Dial, trialTimeout
		monitor, _ := t.start(cfg, t.keep)
		t.expect(slices.Concat(kept, lost)...)
		t.await("the commit", func() bool { return monitor.Snapshot()[0].Saved == 15 })

		heal := network.Refuse()
		t.must(three.Nodes()[1].Kill(t.ctx))
		t.must(three.Nodes()[2].Start(t.ctx))
		t.awaitPartition(0, "an unclean election", func(p kmsg.MetadataResponseTopicPartition) bool { return p.Leader == 2 })
		t.send(fresh...)
		heal()
		stopped.start(stoppedCfg, stopped.keep)
		for _, group := range []*trial{t, stopped} {
			group.expect(slices.Concat(kept, lost, fresh)...)
			group.expectError("cut short")
		}
	})
}
