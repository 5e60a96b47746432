//go:build containers

package kafka_test

import (
	"context"
	"errors"
	"os/exec"
	"strconv"
	"strings"
	"testing"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/itest"
	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

func TestEveryCodecBothWays(tt *testing.T) {
	for ours, theirs := range map[kafkago.Compression]kgo.CompressionCodec{
		kafkago.Gzip: kgo.GzipCompression(), kafkago.Snappy: kgo.SnappyCompression(),
		kafkago.Lz4: kgo.Lz4Compression(), kafkago.Zstd: kgo.ZstdCompression(),
	} {
		tt.Run(ours.String(), func(tt *testing.T) {
			t := newTrial(tt, itest.KafkaTopic{})
			long := strings.Repeat("compressible ", 20_000)
			t.must(t.producer(kafka.SinkConfig{Compression: ours}).Send(t.ctx, t.messages("k", "ours "+long, "ours")...))
			peer := t.peer(kgo.ProducerBatchCompression(theirs), kgo.ConsumeTopics(t.topic))
			fetches := peer.PollRecords(t.ctx, 1)
			t.must(fetches.Err())
			if r := fetches.Records()[0]; string(r.Value) != "ours "+long || r.Attrs.CompressionType() != uint8(ours) {
				t.Errorf("the peer read %d bytes in codec %d", len(r.Value), r.Attrs.CompressionType())
			}
			t.must(peer.ProduceSync(t.ctx, kgo.KeyStringRecord("k", "theirs "+long)).FirstErr())
			t.start(t.sourceConfig(), t.keep)
			t.expect("ours "+long, "ours", "theirs "+long)
		})
	}
}

func TestKeysLandWhereJavasPartitionerPutsThem(tt *testing.T) {
	t := newTrial(tt, itest.KafkaTopic{Partitions: 7})
	producer, peer := t.producer(kafka.SinkConfig{}), t.peer() // the peer's default is Java's
	want := map[string]int{}
	for i := range 50 {
		key := "订单-" + strconv.Itoa(i)
		record, err := peer.ProduceSync(t.ctx, kgo.KeyStringRecord(key, "")).First()
		t.must(err)
		want[key] = int(record.Partition)
		t.must(producer.Send(t.ctx, t.messages(key, "")...))
	}
	t.start(t.sourceConfig(), t.keep)
	t.await("the messages", func() bool { return len(t.kept()) == 100 })
	for _, m := range t.kept() {
		if m.Origin.Queue != want[string(m.Key)] {
			t.Errorf("%s is in partition %d, want %d", m.Key, m.Origin.Queue, want[string(m.Key)])
		}
	}
}

func TestPartitionsShareAProducerIDButWritersOfOneDoNot(tt *testing.T) {
	const partitions = 20
	t := newTrial(tt, itest.KafkaTopic{Partitions: partitions})
	sink, err := kafka.NewSink(kafka.SinkConfig{Brokers: cluster.Addrs()})
	t.must(err)
	defer sink.Close()
	for _, writer := range []string{"first", "second"} {
		for partition := range partitions {
			batch := driver.Batch{Messages: []orderly.Message{{Value: []byte(writer), Time: time.Now()}}}
			for write := sink.Writer(t.topic, partition); ; batch.Again = true {
				failures := write(t.ctx, batch)
				if len(failures) == 0 {
					break
				}
				if failures[0].Remedy != driver.Retry || t.ctx.Err() != nil {
					t.must(failures[0].Err)
				}
			}
		}
	}
	// Under the first writer's id, the broker would have taken the second's batch for a copy.
	peer, stored := t.peer(kgo.ConsumeTopics(t.topic)), map[int64]int{}
	for read := 0; read < 2*partitions; {
		fetches := peer.PollFetches(t.ctx)
		t.must(fetches.Err())
		fetches.EachRecord(func(r *kgo.Record) { stored[r.ProducerID]++; read++ })
	}
	if len(stored) != 2 {
		t.Errorf("the records by producer id are %v; want one id for each round of writers", stored)
	}
}

func TestMessageThatTheTopicRefusesFailsAlone(tt *testing.T) {
	t := newTrial(tt, itest.KafkaTopic{Configs: map[string]string{"max.message.bytes": "2000", "cleanup.policy": "compact"}})
	fits := strings.Repeat("v", 900)
	msgs := append(t.messages("a", fits, fits, fits), t.messages("b", fits+fits+fits, "behind it")...)
	msgs = append(msgs, orderly.Message{Topic: t.topic, Value: []byte("no key")}, t.messages("a", "last")[0])
	failure, ok := errors.AsType[*orderly.SendError](t.producer(kafka.SinkConfig{}).Send(t.ctx, msgs...))
	if !ok {
		t.Fatal("the send did not fail")
	}
	for i, want := range []error{nil, nil, nil, orderly.ErrTooLarge, orderly.ErrPredecessor, kafkago.InvalidRecord, nil} {
		if got := failure.Results[i]; !errors.Is(got.Err, want) || got.Outcome == orderly.Unknown {
			t.Errorf("message %d: %v, want %v", i, got, want)
		}
	}
	t.start(t.sourceConfig(), t.keep)
	t.expect(fits, fits, fits, "last")
}

func TestOrdersExample(t *testing.T) {
	t.Parallel()
	out, err := exec.CommandContext(context.Background(), "go", "run", "../../../examples/orders", "-addr", cluster.Addrs()[0], "-orders", "5000").CombinedOutput()
	if err != nil || !strings.Contains(string(out), "15000 messages in") {
		t.Fatalf("%v\n%s", err, out)
	}
}

func TestProducerGoesOnWhenItsTopicComesBackSmaller(tt *testing.T) {
	t := newTrial(tt, itest.KafkaTopic{Partitions: 6})
	producer := t.producer(kafka.SinkConfig{})
	t.must(producer.Send(t.ctx, t.numbered(new(ordercheck.Checker), 60, 60, 8)...))
	t.recreateTopic(2)
	var checker ordercheck.Checker
	t.must(producer.Send(t.ctx, t.numbered(&checker, 180, 60, 8)...))
	if !strings.Contains(t.logged(), "level=ERROR") && !strings.Contains(t.logged(), "now has 2 partitions") {
		t.Errorf("the change is not logged:\n%s", t.logged())
	}
	t.start(t.sourceConfig(), checking(&checker, 0))
	t.must(checker.Wait(t.ctx))
	t.must(checker.Report().Err())
}

func TestQuotaSlowsSendsAndIsNamed(tt *testing.T) {
	t := newTrial(tt, itest.KafkaTopic{Partitions: 4})
	req := kmsg.AlterClientQuotasRequest{Entries: []kmsg.AlterClientQuotasRequestEntry{{
		Entity: []kmsg.AlterClientQuotasRequestEntryEntity{{Type: "client-id", Name: &t.topic}},
		Ops:    []kmsg.AlterClientQuotasRequestEntryOp{{Key: "producer_byte_rate", Value: 100_000}},
	}}}
	resp, err := req.RequestWith(t.ctx, t.peer())
	t.must(err)
	t.must(kerr.ErrorForCode(resp.Entries[0].ErrorCode))
	producer := t.producer(kafka.SinkConfig{ClientID: t.topic, Logger: t.logger()})
	var checker ordercheck.Checker
	for !strings.Contains(t.logged(), "quota") {
		t.must(producer.Send(t.ctx, t.numbered(&checker, 35, 35, 100_000)...))
	}
	t.must(producer.Send(t.ctx, t.numbered(&checker, 4, 4, 100)...))
	if log := t.logged(); strings.Contains(log, "timeout") && !strings.Contains(log, "quota: ") {
		t.Errorf("a time-out is reported without its cause:\n%s", log)
	}
	t.start(t.sourceConfig(), checking(&checker, 0))
	t.must(checker.Wait(t.ctx))
	t.must(checker.Report().Err())
}
