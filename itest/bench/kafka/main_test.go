//go:build containers

// Package kafka_test measures the ordered producer and consumer against franz-go on a real broker.
package kafka_test

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"math/rand/v2"
	"os"
	"sync/atomic"
	"testing"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/itest"
	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/orderly"
)

const (
	partitions = 4
	keyCount   = 10_000
	valueSize  = 100
	rounds     = 3

	keyNumberAt = 16 // in a value
)

var (
	cluster *itest.Kafka
	names   atomic.Int64
	keys    = makeKeys(keyCount)
)

func TestMain(m *testing.M) {
	slog.SetLogLoggerLevel(slog.LevelError)
	var err error
	if cluster, err = itest.StartKafka(context.Background(), itest.KafkaConfig{FullSpeed: true}); err != nil {
		log.Fatal(err)
	}
	code := m.Run()
	if err := cluster.Close(); err != nil {
		log.Fatal(err)
	}
	os.Exit(code)
}

func makeKeys(n int) [][]byte {
	keys := make([][]byte, n)
	for i := range keys {
		keys[i] = fmt.Appendf(nil, "key-%d", i)
	}
	return keys
}

func must(b *testing.B, err error) {
	b.Helper()
	if err != nil {
		b.Fatal(err)
	}
}

func newName() string { return fmt.Sprint("bench-", names.Add(1)) }

func newTopic(b *testing.B, partitions int) string {
	name := newName()
	must(b, cluster.CreateTopic(b.Context(), itest.KafkaTopic{Name: name, Partitions: partitions}))
	return name
}

func newProducer(b *testing.B) (producer *orderly.Producer, closeIt func()) {
	sink, err := kafka.NewSink(kafka.SinkConfig{Brokers: cluster.Addrs()})
	must(b, err)
	producer, err = orderly.NewProducer(sink, orderly.ProducerConfig{})
	must(b, err)
	return producer, func() { must(b, errors.Join(producer.Close(b.Context()), sink.Close())) }
}

// backlog is a topic and what it holds.
type backlog struct {
	topic    string
	keys     [][]byte
	last     []uint64 // by key
	messages int
}

func newBacklog(topic string, keys [][]byte) *backlog {
	return &backlog{topic: topic, keys: keys, last: make([]uint64, len(keys))}
}

// next returns the key's next message. Calls for different keys may overlap.
func (l *backlog) next(key, size int) orderly.Message {
	l.last[key]++
	value := ordercheck.Stamp(l.last[key], size)
	binary.BigEndian.PutUint32(value[keyNumberAt:], uint32(key))
	return orderly.Message{Topic: l.topic, Key: l.keys[key], Value: value}
}

func uniform(keys int) func() int {
	random := rand.New(rand.NewPCG(1, 2))
	return func() int { return random.IntN(keys) }
}
