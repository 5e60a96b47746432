//go:build containers

package kafka_test

import (
	"context"
	"errors"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/segmentio/kafka-go/sasl/plain"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/core/route"
	"github.com/evenkeel/evenkeel/itest"
	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// moduloProducer puts key k on partition k modulo their number. What it still holds when the test ends is dropped.
func (t *trial) moduloProducer(sinkCfg kafka.SinkConfig, cfg orderly.ProducerConfig) *orderly.Producer {
	if sinkCfg.Brokers == nil {
		sinkCfg.Brokers = t.cluster.Addrs()
	}
	sink, err := kafka.NewSink(sinkCfg)
	t.must(err)
	cfg.Selector, cfg.Logger = route.Modulo, t.logger()
	producer, err := orderly.NewProducer(sink, cfg)
	t.must(err)
	t.Cleanup(func() { _, _ = producer.Close(t.Context()), sink.Close() })
	return producer
}

// sendOnce is the whole life of a Producer.
func (t *trial) sendOnce(key string, values ...string) {
	t.Helper()
	p := t.moduloProducer(kafka.SinkConfig{}, orderly.ProducerConfig{})
	t.must(errors.Join(p.Send(t.ctx, t.messages(key, values...)...), p.Close(t.ctx)))
}

// startStuck consumes, and fails the message with that value until release is called.
func (t *trial) startStuck(value string) (monitor *orderly.Monitor, release func()) {
	var released atomic.Bool
	monitor, _ = t.start(t.sourceConfig(), func(ctx context.Context, msg orderly.Message) error {
		if string(msg.Value) == value && !released.Load() {
			return errors.New("stuck on purpose")
		}
		return t.keep(ctx, msg)
	})
	return monitor, func() { released.Store(true) }
}

func (t *trial) awaitHold(monitor *orderly.Monitor, partition, waitsFor int) {
	t.Helper()
	t.await("a hold", func() bool {
		return slices.ContainsFunc(monitor.Snapshot(), func(q orderly.QueueState) bool {
			return q.Queue.ID == partition && q.Hold != nil && q.Hold.Age > time.Second &&
				slices.Equal(q.Hold.For, []orderly.Queue{{Topic: t.topic, ID: waitsFor}})
		})
	})
}

// awaitSwitch sends the key until it lands in the partition.
func (t *trial) awaitSwitch(p *orderly.Producer, key string, partition int32) {
	t.Helper()
	reader := t.peer(kgo.ConsumePartitions(map[string]map[int32]kgo.Offset{t.topic: {partition: kgo.NewOffset().AtStart()}}))
	t.await("the switch", func() bool {
		t.must(p.Send(t.ctx, t.messages(key, "v")...))
		ctx, cancel := context.WithTimeout(t.ctx, 100*time.Millisecond)
		defer cancel()
		return reader.PollFetches(ctx).NumRecords() > 0
	})
}

func TestGrowthWithProducersThatSwitchAtDifferentTimes(tt *testing.T) {
	t := newTrial(tt, itest.KafkaTopic{Partitions: 4})
	monitor, release := t.startStuck("b1")
	b := t.moduloProducer(kafka.SinkConfig{}, orderly.ProducerConfig{Queues: map[string]int{t.topic: 4}})
	t.must(b.Send(t.ctx, t.messages("4", "b0")...))
	t.expect("b0")
	t.growTopic(6)
	t.sendOnce("10", "a0")
	t.expect("b0", "a0")

	t.must(errors.Join(b.Send(t.ctx, t.messages("4", "b1")...), b.Close(t.ctx)))
	t.sendOnce("4", "b2")
	t.awaitHold(monitor, 4, 0)
	release()
	t.expect("b0", "a0", "b1", "b2")

	// Another client reads them all, with one small header more.
	reader := t.peer(kgo.ConsumeTopics(t.topic))
	for read := 0; read < 4; {
		fetches := reader.PollFetches(t.ctx)
		t.must(fetches.Err())
		fetches.EachRecord(func(r *kgo.Record) {
			if read++; len(r.Headers) != 1 || r.Headers[0].Key != driver.MarkHeader || len(r.Headers[0].Value) > 32 {
				t.Errorf("%s has the headers %s", r.Value, r.Headers)
			}
		})
	}
}

func TestGrowthPassesTransactionMarkersAndWhatRetentionRemoved(tt *testing.T) {
	t := newTrial(tt, itest.KafkaTopic{Partitions: 2})
	t.sendOnce("1", "expires")
	t.sendOnce("2", "old")
	aborter := t.peer(kgo.TransactionalID(t.topic), kgo.RecordPartitioner(kgo.ManualPartitioner()))
	t.must(aborter.BeginTransaction())
	t.must(aborter.ProduceSync(t.ctx, kgo.StringRecord("aborted")).FirstErr())
	t.must(aborter.EndTransaction(t.ctx, kgo.TryAbort))
	t.growTopic(3)
	t.sendOnce("2", "new")
	monitor, _ := t.startStuck("expires")
	t.awaitHold(monitor, 2, 1)

	req := kmsg.NewPtrDeleteRecordsRequest()
	req.Topics = []kmsg.DeleteRecordsRequestTopic{{Topic: t.topic, Partitions: []kmsg.DeleteRecordsRequestTopicPartition{{Partition: 1, Offset: 1}}}}
	resp, err := req.RequestWith(t.ctx, t.peer())
	t.must(err)
	t.must(kerr.ErrorForCode(resp.Topics[0].Partitions[0].ErrorCode))
	t.expect("old", "new")
}

func TestGrowthNeedsOnlyTheRightToWrite(tt *testing.T) {
	tt.Parallel()
	guarded, err := itest.StartKafka(tt.Context(), itest.KafkaConfig{Credentials: credentials, Settings: map[string]string{
		"authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer", "super.users": "User:ANONYMOUS",
	}})
	if err != nil {
		tt.Fatal(err)
	}
	tt.Cleanup(func() { _ = guarded.Close() })
	t := newTrialOn(tt, guarded, itest.KafkaTopic{Partitions: 2})
	p := t.moduloProducer(kafka.SinkConfig{
		Brokers: guarded.SecureAddrs(), SASL: plain.Mechanism{Username: credentials.User, Password: credentials.Password},
	}, orderly.ProducerConfig{})
	if p.Send(t.ctx, t.messages("2", "v")...) == nil {
		t.Fatal("a user with no rights could send")
	}

	resp, err := (&kmsg.CreateACLsRequest{Creations: []kmsg.CreateACLsRequestCreation{{
		ResourceType: kmsg.ACLResourceTypeTopic, ResourceName: t.topic, ResourcePatternType: kmsg.ACLResourcePatternTypeLiteral,
		Principal: "User:" + credentials.User, Host: "*", Operation: kmsg.ACLOperationWrite, PermissionType: kmsg.ACLPermissionTypeAllow,
	}}}).RequestWith(t.ctx, t.peer())
	t.must(err)
	t.must(kerr.ErrorForCode(resp.Results[0].ErrorCode))
	t.await("the right to arrive", func() bool { return p.Send(t.ctx, t.messages("2", "v")...) == nil })
	t.growTopic(3)
	t.awaitSwitch(p, "2", 2)
}

// brokerOutOfReachHoldsUpNoOther runs on three nodes, of which the Producer cannot reach the one that leads partition 0.
func brokerOutOfReachHoldsUpNoOther(t *trial) {
	resp, err := (&kmsg.MetadataRequest{Topics: []kmsg.MetadataRequestTopic{{Topic: &t.topic}}}).RequestWith(t.ctx, t.peer())
	t.must(err)
	first := slices.IndexFunc(resp.Topics[0].Partitions, func(p kmsg.MetadataResponseTopicPartition) bool { return p.Partition == 0 })
	down, network := t.cluster.Addrs()[resp.Topics[0].Partitions[first].Leader], t.network()
	heal := network.Blackhole()
	p := t.moduloProducer(kafka.SinkConfig{
		Brokers: slices.DeleteFunc(t.cluster.Addrs(), func(address string) bool { return address == down }),
		Dial: func(ctx context.Context, kind, address string) (net.Conn, error) {
			if address == down {
				return network.Dial(ctx, kind, address)
			}
			return new(net.Dialer).DialContext(ctx, kind, address)
		},
	}, orderly.ProducerConfig{Buffer: 1000})

	var stored, waiting atomic.Int64
	const each = 10_000
	toDown := make(chan error, 1)
	go func() {
		var err error
		for ; err == nil && waiting.Load() < 2000; waiting.Add(1) {
			err = p.SendAsync(t.ctx, t.messages("0", "v")[0], nil)
		}
		toDown <- err
	}()
	t.await("the silent partition's part of the buffer to fill", func() bool { return waiting.Load() >= 750 })
	sendAll := func() {
		for i := range 2 * each {
			t.must(p.SendAsync(t.ctx, t.messages(strconv.Itoa(1+i%2), "v")[0], func(err error) {
				if err == nil {
					stored.Add(1)
				}
			}))
		}
	}
	sendAll()
	t.growTopic(4)
	t.await("the switch to be put off", func() bool { return strings.Contains(t.logged(), "cannot be followed yet") })
	sendAll()
	t.await("the healthy partitions' messages", func() bool { return stored.Load() == 4*each })
	if waiting.Load() > 1000 {
		t.Errorf("%d messages wait, which is more than the buffer may hold", waiting.Load())
	}
	heal()
	t.must(<-toDown)
	t.must(p.Flush(t.ctx))
	t.awaitSwitch(p, "3", 3)
}
