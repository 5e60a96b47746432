package kafka_test

import (
	"context"
	"log/slog"
	"strconv"
	"testing"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/orderly"
)

// roundTrips sends rounds of messages through an embedded cluster while they are consumed, and checks that each is
// handled once and in order. After a first round that connects the clients, each starts with a fault, and lasts until
// that is known to have been met. The consumer is ended by closing its source.
func roundTrips(t *testing.T, faults int, inject func(r *rig, fault int) (met <-chan struct{})) {
	r := newRig(t, kfake.NumBrokers(3), kfake.SeedTopics(6, "t"))
	quiet := slog.New(slog.DiscardHandler)
	r.source.Topics = []string{" t "}
	source, err := kafka.NewSource(r.source)
	must(t, err)
	defer source.Close()
	producer, err := orderly.NewProducer(r.sink(), orderly.ProducerConfig{RetryMin: time.Millisecond, Logger: quiet})
	must(t, err)

	var checker ordercheck.Checker
	consumed := make(chan error, 1)
	go func() {
		consumed <- orderly.Consume(r.ctx, source, func(_ context.Context, m orderly.Message) error {
			checker.Handle(0, m.Key, ordercheck.Seq(m.Value))
			return nil
		}, orderly.ConsumerConfig{Logger: quiet})
	}()
	round := func() {
		for i := range 200 {
			key := []byte(strconv.Itoa(i % 40))
			must(t, producer.SendAsync(r.ctx, orderly.Message{Topic: "t", Key: key, Value: ordercheck.Stamp(checker.Next(key), 8)}, nil))
		}
		must(t, producer.Flush(r.ctx))
		must(t, checker.Wait(r.ctx))
	}
	round()
	for fault := range faults {
		met := inject(r, fault)
		round()
		receive(r, "a client to meet the fault", met)
	}
	must(t, source.Close())
	must(t, <-consumed)
	must(t, producer.Close(r.ctx))
	must(t, checker.Report().Err())
}

// The round's messages can only pass through the new leaders, and its commit must reach the new coordinator.
func TestLeadersAndCoordinatorsMove(t *testing.T) {
	roundTrips(t, 8, func(r *rig, _ int) <-chan struct{} {
		for partition := range int32(6) {
			must(t, r.MoveTopicPartition("t", partition, (r.LeaderFor("t", partition)+1)%3))
		}
		for before := r.CoordinatorFor("g"); r.CoordinatorFor("g") == before; {
			r.RehashCoordinators()
		}
		coordinator, committed := r.CoordinatorFor("g"), make(chan struct{})
		r.ControlKey(int16(kmsg.OffsetCommit), func(kmsg.Request) (kmsg.Response, error, bool) {
			if r.CurrentNode() == coordinator {
				close(committed)
				r.DropControl()
			}
			return nil, nil, false
		})
		return committed
	})
}

func TestSinkRidesOutRefusals(t *testing.T) {
	codes := []kafkago.Error{
		kafkago.NotEnoughReplicas, kafkago.RequestTimedOut, kafkago.NotLeaderForPartition, kafkago.KafkaStorageError,
		// These raise a partition's epoch, so they come last. The embedded cluster keeps one epoch for all partitions of a
		// producer id, unlike Kafka, and would fence another partition's retry of a batch that may be stored.
		kafkago.UnknownProducerId, kafkago.OutOfOrderSequenceNumber,
	}
	roundTrips(t, len(codes), func(r *rig, fault int) <-chan struct{} {
		refused := make(chan struct{})
		r.ControlKey(int16(kmsg.Produce), func(request kmsg.Request) (kmsg.Response, error, bool) {
			close(refused)
			req := request.(*kmsg.ProduceRequest)
			refusal := kmsg.ProduceResponseTopic{Topic: "t", TopicID: req.Topics[0].TopicID}
			for _, p := range req.Topics[0].Partitions {
				refusal.Partitions = append(refusal.Partitions, kmsg.ProduceResponseTopicPartition{Partition: p.Partition, ErrorCode: int16(codes[fault])})
			}
			return &kmsg.ProduceResponse{Version: req.Version, Topics: []kmsg.ProduceResponseTopic{refusal}}, nil, true
		})
		return refused
	})
}
