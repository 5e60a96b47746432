//go:build containers

package kafka_test

import (
	"context"
	"encoding/binary"
	"fmt"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/itest/bench/internal/measure"
	"github.com/evenkeel/evenkeel/itest/bench/internal/traffic"
	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/orderly"
)

// drain consumes the backlog, checks the order, and returns the messages a second from the first fetch to the last
// handler's end.
func (l *backlog) drain(b *testing.B, consume consumer) float64 {
	ctx, stop := context.WithTimeout(b.Context(), 5*time.Minute)
	defer stop()
	// ordercheck.Checker's map would cost more than a no-op consumer.
	seen := make([]atomic.Uint64, len(l.keys))
	var ended time.Time
	began := sync.OnceValue(time.Now)
	var handled atomic.Int64
	must(b, consume(ctx, l.topic, traffic.OnFetch(func() { began() }), func(key, value []byte) {
		if seq := ordercheck.Seq(value); seen[binary.BigEndian.Uint32(value[keyNumberAt:])].Add(1) != seq {
			b.Errorf("message %d of %s is out of turn", seq, key)
			stop()
		}
		if handled.Add(1) == int64(l.messages) {
			ended = time.Now()
			stop()
		}
	}))
	if n := handled.Load(); n != int64(l.messages) {
		b.Fatalf("handled %d of %d messages", n, l.messages)
	}
	return float64(l.messages) / ended.Sub(began()).Seconds()
}

// shape is a backlog in the first busy of a topic's partitions, in batches of about batchBytes before packing.
type shape struct {
	partitions, busy, batchBytes, messages int
	zstd                                   bool
}

func (s shape) String() string {
	name := fmt.Sprintf("%dof%d-%dkB", s.busy, s.partitions, s.batchBytes>>10)
	if s.zstd {
		name += "-zstd"
	}
	return name
}

// topics are reused, since thousands of partitions take long to create.
var topics = map[int]string{}

func (s shape) fill(b *testing.B) *backlog {
	if topics[s.partitions] == "" {
		topics[s.partitions] = newTopic(b, s.partitions)
	}
	l := newBacklog(topics[s.partitions], keys)
	codec := kgo.NoCompression()
	if s.zstd {
		codec = kgo.ZstdCompression()
	}
	client, err := kgo.NewClient(kgo.SeedBrokers(cluster.Addrs()...), kgo.RecordPartitioner(kgo.ManualPartitioner()), kgo.ManualFlushing(),
		kgo.ProducerBatchMaxBytes(int32(s.batchBytes)), kgo.ProducerBatchCompression(codec), kgo.MaxBufferedRecords(s.messages))
	must(b, err)
	defer client.Close()

	empty := kmsg.NewPtrDeleteRecordsRequest()
	empty.Topics = []kmsg.DeleteRecordsRequestTopic{{Topic: l.topic}}
	for p := range int32(s.partitions) {
		empty.Topics[0].Partitions = append(empty.Topics[0].Partitions, kmsg.DeleteRecordsRequestTopicPartition{Partition: p, Offset: -1})
	}
	if written[l.topic] {
		resp, err := empty.RequestWith(b.Context(), client)
		must(b, err)
		for _, p := range resp.Topics[0].Partitions {
			must(b, kerr.ErrorForCode(p.ErrorCode))
		}
	}
	written[l.topic] = true

	first, pick := kgo.AbortingFirstErrPromise(client), uniform(keyCount)
	for l.messages = 0; l.messages < s.messages; l.messages++ {
		key := pick()
		m := l.next(key, valueSize)
		client.Produce(b.Context(), &kgo.Record{Topic: m.Topic, Partition: int32(key % s.busy), Key: m.Key, Value: m.Value}, first.Promise())
	}
	must(b, client.Flush(b.Context()))
	must(b, first.Err())
	return l
}

var written = map[string]bool{}

func BenchmarkConsume(b *testing.B) {
	for _, s := range []shape{
		{4, 4, 768 << 10, 1_500_000, false},
		{4, 4, 768 << 10, 1_500_000, true},
		{4, 4, 1 << 10, 400_000, false},
		{100, 100, 32 << 10, 1_000_000, false},
		{100, 100, 32 << 10, 1_000_000, true},
		{1000, 1, 32 << 10, 1_000_000, false},
		{1000, 1000, 32 << 10, 1_000_000, false},
		{5000, 5000, 1 << 10, 400_000, false},
	} {
		b.Run(s.String(), func(b *testing.B) {
			l := s.fill(b)
			contender := func(name string, consume consumer) measure.Contender {
				return measure.Contender{Name: name, Run: func() (rate float64) {
					used := measure.Using(func() { rate = l.drain(b, consume) })
					b.ReportMetric(float64(used.PeakBytes>>20), name+"-MiB")
					return rate
				}}
			}
			measure.Rates(b, "msg/s", rounds, contender("evenkeel", evenkeel), contender("franz", franz()), contender("pooled", pooledFranz()))
		})
	}
}

// BenchmarkIdle reports the share of a core that a consumer takes once it has caught up.
func BenchmarkIdle(b *testing.B) {
	for _, partitions := range []int{4, 1000, 5000} {
		b.Run(strconv.Itoa(partitions), func(b *testing.B) {
			if topics[partitions] == "" {
				topics[partitions] = newTopic(b, partitions)
			}
			ctx, stop := context.WithCancel(b.Context())
			defer stop()
			const settle, watch = 5 * time.Second, 5 * time.Second
			var watcher sync.WaitGroup
			defer watcher.Wait()
			must(b, evenkeel(ctx, topics[partitions], traffic.OnFetch(sync.OnceFunc(func() {
				watcher.Go(func() {
					defer stop()
					time.Sleep(settle)
					runtime.GC()
					before := measure.CPUTime()
					time.Sleep(watch)
					b.ReportMetric(100*(measure.CPUTime()-before).Seconds()/watch.Seconds(), "%core")
				})
			})), func(_, _ []byte) {}))
			b.ReportMetric(0, "ns/op")
		})
	}
}

// BenchmarkMemoryWithEverNewKeys reports the live heap of a producer and a consumer as 10 million keys pass through.
func BenchmarkMemoryWithEverNewKeys(b *testing.B) {
	const messages = 10_000_000
	topic := newTopic(b, partitions)
	producer, closeIt := newProducer(b)
	defer closeIt()
	var sender sync.WaitGroup
	defer sender.Wait()
	sender.Go(func() {
		msg := orderly.Message{Topic: topic, Value: make([]byte, valueSize)}
		for i := range int64(messages) {
			msg.Key = strconv.AppendInt(msg.Key[:0], i, 10)
			if err := producer.SendAsync(b.Context(), msg, nil); err != nil {
				b.Error(err)
			}
		}
	})
	ctx, stop := context.WithTimeout(b.Context(), 5*time.Minute)
	defer stop()
	var handled atomic.Int64
	var heaps [10]float64
	must(b, evenkeel(ctx, topic, nil, func(_, _ []byte) {
		if n := handled.Add(1); n%1_000_000 == 0 {
			runtime.GC()
			var stats runtime.MemStats
			runtime.ReadMemStats(&stats)
			if heaps[n/1_000_000-1] = float64(stats.HeapAlloc) / (1 << 20); n == messages {
				stop()
			}
		}
	}))
	if handled.Load() != messages {
		b.Fatalf("handled %d messages", handled.Load())
	}
	b.ReportMetric(slices.Max(heaps[:5]), "first-half-MiB")
	b.ReportMetric(slices.Max(heaps[5:]), "second-half-MiB")
	b.ReportMetric(0, "ns/op")
}
