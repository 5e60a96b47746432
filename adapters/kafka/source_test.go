package kafka_test

import (
	"context"
	"fmt"
	"log/slog"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/orderly"
)

func TestBadConfigNamesTheField(t *testing.T) {
	for field, spoil := range map[string]func(*kafka.SourceConfig){
		"Brokers":           func(c *kafka.SourceConfig) { c.Brokers = []string{" "} },
		"Group":             func(c *kafka.SourceConfig) { c.Group = " " },
		"Topics":            func(c *kafka.SourceConfig) { c.Topics = []string{"a,b"} },
		"InstanceID":        func(c *kafka.SourceConfig) { c.InstanceID = "pod 0" },
		"Weight":            func(c *kafka.SourceConfig) { c.Weight = -1 },
		"SessionTimeout":    func(c *kafka.SourceConfig) { c.SessionTimeout = 30 },
		"HeartbeatInterval": func(c *kafka.SourceConfig) { c.HeartbeatInterval = time.Minute },
		"RebalanceTimeout":  func(c *kafka.SourceConfig) { c.RebalanceTimeout = 20 * time.Second },
	} {
		cfg := kafka.SourceConfig{Brokers: []string{"127.0.0.1:1"}, Group: "g", Topics: []string{"t"}}
		spoil(&cfg)
		source, err := kafka.NewSource(cfg)
		if err == nil { // the drain timeout is known only to Consume
			err = orderly.Consume(t.Context(), source, func(context.Context, orderly.Message) error { return nil }, orderly.ConsumerConfig{})
		}
		if !strings.Contains(fmt.Sprint(err), "SourceConfig."+field) {
			t.Errorf("%s: got %v", field, err)
		}
	}
	brokers := []string{"127.0.0.1:1"}
	for field, cfg := range map[string]kafka.SinkConfig{
		"Brokers": {}, "Compression": {Brokers: brokers, Compression: 9}, "MaxMessageBytes": {Brokers: brokers, MaxMessageBytes: -1},
	} {
		if _, err := kafka.NewSink(cfg); !strings.Contains(fmt.Sprint(err), "SinkConfig."+field) {
			t.Errorf("%s: got %v", field, err)
		}
	}
}

// roundTrips sends rounds of messages through an embedded cluster while they are consumed, with a fault before each
// round, and checks that each is handled once and in order. It ends the consumer by closing its source.
func roundTrips(t *testing.T, rounds int, fault func(c *kfake.Cluster, round int)) {
	cluster := kfake.MustCluster(kfake.NumBrokers(3), kfake.SeedTopics(6, "t"))
	defer cluster.Close()
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	quiet := slog.New(slog.DiscardHandler)
	source, err := kafka.NewSource(kafka.SourceConfig{Brokers: cluster.ListenAddrs(), Group: "g", Topics: []string{" t "}})
	must(t, err)
	sink, err := kafka.NewSink(kafka.SinkConfig{Brokers: cluster.ListenAddrs()})
	must(t, err)
	producer, err := orderly.NewProducer(sink, orderly.ProducerConfig{RetryMin: time.Millisecond, Logger: quiet})
	must(t, err)

	var checker ordercheck.Checker
	consumed := make(chan error)
	go func() {
		consumed <- orderly.Consume(ctx, source, func(_ context.Context, m orderly.Message) error {
			checker.Handle(0, m.Key, ordercheck.Seq(m.Value))
			return nil
		}, orderly.ConsumerConfig{Logger: quiet})
	}()
	for round := range rounds {
		fault(cluster, round)
		for i := range 200 {
			key := []byte(strconv.Itoa(i % 40))
			must(t, producer.SendAsync(ctx, orderly.Message{Topic: "t", Key: key, Value: ordercheck.Stamp(checker.Next(key), 8)}, nil))
		}
		must(t, producer.Flush(ctx))
	}
	must(t, checker.Wait(ctx))
	must(t, source.Close())
	must(t, <-consumed)
	must(t, producer.Close(ctx))
	must(t, sink.Close())
	must(t, checker.Report().Err())
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestLeadersAndCoordinatorsMove(t *testing.T) {
	roundTrips(t, 8, func(c *kfake.Cluster, _ int) {
		for partition := range int32(6) {
			must(t, c.MoveTopicPartition("t", partition, (c.LeaderFor("t", partition)+1)%3))
		}
		for before := c.CoordinatorFor("g"); c.CoordinatorFor("g") == before; {
			c.RehashCoordinators()
		}
	})
}

func TestSinkRidesOutRefusals(t *testing.T) {
	codes := []kafkago.Error{
		kafkago.NotEnoughReplicas, kafkago.RequestTimedOut, kafkago.UnknownProducerId, kafkago.OutOfOrderSequenceNumber,
		kafkago.NotLeaderForPartition, kafkago.KafkaStorageError,
	}
	var refusals atomic.Int64
	roundTrips(t, len(codes), func(c *kfake.Cluster, round int) {
		c.ControlKey(int16(kmsg.Produce), func(r kmsg.Request) (kmsg.Response, error, bool) {
			refusals.Add(1)
			req, _ := r.(*kmsg.ProduceRequest)
			refusal := kmsg.ProduceResponseTopic{Topic: "t", TopicID: req.Topics[0].TopicID}
			for _, p := range req.Topics[0].Partitions {
				refusal.Partitions = append(refusal.Partitions, kmsg.ProduceResponseTopicPartition{Partition: p.Partition, ErrorCode: int16(codes[round])})
			}
			return &kmsg.ProduceResponse{Version: req.Version, Topics: []kmsg.ProduceResponseTopic{refusal}}, nil, true
		})
	})
	if int(refusals.Load()) != len(codes) {
		t.Errorf("%d refusals", refusals.Load())
	}
}
