//go:build containers

package kafka_test

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"os/exec"
	"strconv"
	"strings"
	"testing"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/sasl"
	"github.com/segmentio/kafka-go/sasl/plain"
	"github.com/segmentio/kafka-go/sasl/scram"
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

func mechanisms(t *testing.T, password string) []sasl.Mechanism {
	all := []sasl.Mechanism{plain.Mechanism{Username: credentials.User, Password: password}}
	for _, algorithm := range []scram.Algorithm{scram.SHA256, scram.SHA512} {
		mechanism, err := scram.Mechanism(algorithm, credentials.User, password)
		if err != nil {
			t.Fatal(err)
		}
		all = append(all, mechanism)
	}
	return all
}

func (t *trial) secureConfigs(tls *tls.Config, mechanism sasl.Mechanism) (kafka.SinkConfig, kafka.SourceConfig) {
	source := t.sourceConfig()
	source.Brokers, source.TLS, source.SASL = cluster.SecureAddrs(), tls, mechanism
	return kafka.SinkConfig{Brokers: cluster.SecureAddrs(), TLS: tls, SASL: mechanism}, source
}

func TestTLSAndSASL(tt *testing.T) {
	for _, mechanism := range mechanisms(tt, credentials.Password) {
		tt.Run(mechanism.Name(), func(tt *testing.T) {
			t := newTrial(tt, itest.KafkaTopic{})
			sink, source := t.secureConfigs(cluster.TLS(), mechanism)
			t.must(t.producer(sink).Send(t.ctx, t.messages("k", "secure")...))
			t.start(source, t.keep)
			t.expect("secure")
		})
	}
}

func TestWrongCredentialsAreReturnedWithoutTheSecret(tt *testing.T) {
	t := newTrial(tt, itest.KafkaTopic{})
	refused := func(tls *tls.Config, mechanism sasl.Mechanism, cause string) {
		sink, source := t.secureConfigs(tls, mechanism)
		for _, err := range []error{t.producer(sink).Send(t.ctx, t.messages("k", "v")...), t.consume(t.ctx, source, nil, t.keep)} {
			if text := fmt.Sprint(err); !strings.Contains(text, cause) || strings.Contains(text+t.logged(), "-secret") || t.ctx.Err() != nil {
				t.Errorf("%s: got %v", mechanism.Name(), err)
			}
		}
	}
	for _, mechanism := range mechanisms(tt, "wrong-secret") {
		refused(cluster.TLS(), mechanism, "SASL Authentication Failed")
	}
	refused(new(tls.Config), mechanisms(tt, credentials.Password)[0], "certificate")
}

func TestForgottenTLSIsNamed(tt *testing.T) {
	t := newTrial(tt, itest.KafkaTopic{})
	_, source := t.secureConfigs(nil, nil)
	t.start(source, t.keep)
	t.await("a hint", func() bool { return strings.Contains(t.logged(), "TLS") })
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

func TestSecureSchemeNeverConnectsInClearText(tt *testing.T) {
	t := newTrial(tt, itest.KafkaTopic{})
	sink, source := t.secureConfigs(nil, mechanisms(tt, credentials.Password)[0])
	sink.Brokers = []string{"SASL_SSL://" + sink.Brokers[0]}
	source.Brokers = sink.Brokers
	// Only a handshake could find that the system does not trust the test's certificate.
	for _, err := range []error{t.producer(sink).Send(t.ctx, t.messages("k", "v")...), t.consume(t.ctx, source, nil, t.keep)} {
		if _, untrusted := errors.AsType[*tls.CertificateVerificationError](err); !untrusted {
			t.Errorf("got %v", err)
		}
	}
}

func TestSessionsAreRenewed(tt *testing.T) {
	t := newTrial(tt, itest.KafkaTopic{})
	sink, source := t.secureConfigs(cluster.TLS(), mechanisms(tt, credentials.Password)[0])
	admin, err := kafka.NewAdmin(kafka.AdminConfig{Brokers: sink.Brokers, TLS: sink.TLS, SASL: sink.SASL})
	t.must(err)
	defer admin.Close()
	producer := t.producer(sink)
	t.start(source, t.keep)
	values := counted("", 3)
	for i, value := range values {
		if i > 0 {
			time.Sleep(saslLifetime)
		}
		t.must(producer.Send(t.ctx, t.messages("k", value)...))
		_, err := admin.Cluster(t.ctx)
		t.must(err)
	}
	t.expect(values...)
	if strings.Contains(t.logged(), "EOF") {
		t.Errorf("a connection was dropped:\n%s", t.logged())
	}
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
