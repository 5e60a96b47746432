//go:build containers

// Package engine_test measures Consume and ConsumeBatches on real brokers, against the best that one would write by hand.
package engine_test

import (
	"context"
	"crypto/rand"
	"flag"
	"log"
	"log/slog"
	"sync"
	"testing"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/itest"
	"github.com/evenkeel/evenkeel/orderly"
)

const (
	queues    = 4
	keyCount  = 10_000
	valueSize = 100
	workers   = 256
	// buffer is the default of ConsumerConfig.Buffer.
	buffer = 4096
)

var (
	rounds   = flag.Int("rounds", 3, "rounds of each comparison")
	onlyOurs = flag.Bool("ours", false, "leave the peers out, as for a profile")
)

var (
	cluster    *itest.Kafka
	startKafka = sync.OnceValue(func() (err error) {
		cluster, err = itest.StartKafka(context.Background(), itest.KafkaConfig{FullSpeed: true})
		return err
	})
)

func TestMain(m *testing.M) {
	slog.SetLogLoggerLevel(slog.LevelWarn)
	m.Run()
	if cluster != nil {
		if err := cluster.Close(); err != nil {
			log.Fatal(err)
		}
	}
}

func must(b *testing.B, err error) {
	if err != nil {
		b.Helper() // only here, since it costs as much as a send
		b.Fatal(err)
	}
}

func newName() string { return "bench-" + rand.Text()[:10] }

func newKafkaTopic(b *testing.B) (topic string, sink *kafka.Sink) {
	must(b, startKafka())
	topic = newName()
	must(b, cluster.CreateTopic(b.Context(), itest.KafkaTopic{Name: topic, Partitions: queues}))
	sink, err := kafka.NewSink(kafka.SinkConfig{Brokers: cluster.Addrs()})
	must(b, err)
	return topic, sink
}

func kafkaBacklog(b *testing.B, messages int, pick func() int) backlog {
	topic, sink := newKafkaTopic(b)
	return fill(b, topic, sink, messages, pick)
}

func kafkaSource(topic string) (source, error) {
	return kafka.NewSource(kafka.SourceConfig{Brokers: cluster.Addrs(), Group: newName(), Topics: []string{topic}})
}

type source interface {
	orderly.Source
	Close() error
}

type sink interface {
	orderly.Sink
	Close() error
}
