//go:build containers

package wide_test

import (
	"context"
	"testing"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/itest"
	"github.com/evenkeel/evenkeel/itest/bench/internal/peer"
	"github.com/evenkeel/evenkeel/itest/bench/internal/traffic"
)

func BenchmarkKafka(b *testing.B) {
	cluster, err := itest.StartKafka(b.Context(), itest.KafkaConfig{FullSpeed: true})
	must(b, err)
	defer func() { must(b, cluster.Close()) }()
	runShapes(b, func(b *testing.B, s shape) *topic { return kafkaTopic(b, cluster, s) }, append(common, compressed, queues1000, queues5000)...)
}

func kafkaTopic(b *testing.B, cluster *itest.Kafka, s shape) *topic {
	t := newTopic(s)
	must(b, cluster.CreateTopic(b.Context(), itest.KafkaTopic{Name: t.Topic, Partitions: t.queues}))
	compression, codec := kafkago.Compression(0), kgo.NoCompression()
	if t.compressed {
		compression, codec = kafkago.Zstd, kgo.ZstdCompression()
	}
	t.mostSent = t.messages(max(1_000_000, t.keys))
	t.fill = t.fillOnce(t.mostSent, t.producer)
	t.sink = func() (traffic.Sink, error) {
		return kafka.NewSink(kafka.SinkConfig{Brokers: cluster.Addrs(), Compression: compression})
	}
	t.source = func(r *traffic.Run) (source, error) {
		return kafka.NewSource(kafka.SourceConfig{Brokers: cluster.Addrs(), Group: peer.NewName(), Topics: []string{t.Topic}, Dial: traffic.OnFetch(r.Begin)})
	}

	t.sender = func(blocking bool) (peer.Sender, error) {
		linger := 10 * time.Millisecond
		if blocking {
			linger = 0
		}
		return peer.Kafka{Brokers: cluster.Addrs()}.Sender(b.Context(), codec, linger)
	}
	franz := func(r *traffic.Run) peer.Kafka {
		return peer.Kafka{Brokers: cluster.Addrs(), Topic: t.Topic, Partitions: t.queues, Dial: traffic.OnFetch(r.Begin)}
	}
	t.single = func(ctx context.Context, r *traffic.Run) error {
		return franz(r).Lanes(ctx, peer.Size{Workers: t.workers, Batch: 1, Buffer: 1 << 16}, r.Records)
	}
	t.batches = func(ctx context.Context, r *traffic.Run) error { return franz(r).PollLoop(ctx, 0, r.Records) }
	return t
}
