//go:build containers

package kafka_test

import (
	"bytes"
	"context"
	"fmt"
	"runtime"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/itest"
	"github.com/evenkeel/evenkeel/orderly"
)

// fill writes each partition one batch of perBatch messages, batches times over.
func (t *trial) fill(partitions, batches, perBatch int, value []byte, codec kgo.CompressionCodec) {
	client := t.peer(kgo.RecordPartitioner(kgo.ManualPartitioner()), kgo.ProducerBatchCompression(codec),
		kgo.ManualFlushing(), kgo.MaxBufferedRecords(1<<30))
	defer client.Close()
	for batch := range batches {
		first := kgo.AbortingFirstErrPromise(client)
		for i := range partitions * perBatch {
			client.Produce(t.ctx, &kgo.Record{Partition: int32(i % partitions), Key: []byte(strconv.Itoa(batch<<24 + i)), Value: value}, first.Promise())
		}
		t.must(client.Flush(t.ctx))
		t.must(first.Err())
	}
}

func liveHeap() int64 {
	runtime.GC()
	runtime.GC() // the second empties the pools
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

func jsonOf(size int) []byte {
	return bytes.Repeat([]byte(`{"order":1234567,"state":"paid","total":"19.99"},`), size/49)
}

// Each topic unpacks to more than the limit. These run alone, since they measure the process.
func TestReadAheadStaysWithinBufferBytes(tt *testing.T) {
	const limit = 256 << 20
	for _, c := range []struct {
		partitions, batches, perBatch int
		value                         []byte
	}{{64, 8, 9, jsonOf(100_000)}, {1000, 1, 400, jsonOf(1000)}, {4, 100, 1, make([]byte, 900_000)}} {
		tt.Run(fmt.Sprint(c.partitions), func(tt *testing.T) {
			t := newTrialOn(tt, cluster, itest.KafkaTopic{Partitions: c.partitions})
			t.fill(c.partitions, c.batches, c.perBatch, c.value, kgo.ZstdCompression())
			before := liveHeap()
			var inHandlers, calls atomic.Int64
			monitor, _ := t.start(t.sourceConfig(), func(_ context.Context, m orderly.Message) error {
				calls.Add(1)
				inHandlers.Add(int64(len(m.Value)))
				time.Sleep(time.Second)
				inHandlers.Add(-int64(len(m.Value)))
				return nil
			})
			t.awaitShares(c.partitions, monitor)
			t.await("the handlers", func() bool { return calls.Load() > 0 })
			var peak int64
			for range 8 {
				time.Sleep(250 * time.Millisecond)
				peak = max(peak, liveHeap()-before-inHandlers.Load())
			}
			if t.Logf("%d MiB live", peak>>20); peak > limit {
				t.Errorf("that is over %d MiB", limit>>20)
			}
			if c.partitions == 1000 {
				t.checkFetchesOfAWideTopic(c.partitions)
			}
		})
	}
}

// A fetch must serve many partitions even when each batch is larger than a partition's share of the read-ahead.
func (t *trial) checkFetchesOfAWideTopic(partitions int) {
	const perBatch = 32
	var fetches, handled atomic.Int64
	cfg := t.sourceConfig()
	cfg.Group, cfg.Start = cfg.Group+"-2", orderly.StartNewest()
	monitor, stop := t.start(cfg, t.keep)
	t.awaitShares(partitions, monitor)
	stop()
	t.fill(partitions, 2, perBatch, jsonOf(1000), kgo.NoCompression())
	cfg.Dial = countRequests(kmsg.Fetch, &fetches)
	t.start(cfg, func(context.Context, orderly.Message) error { handled.Add(1); return nil })
	t.await("the messages", func() bool { return handled.Load() == int64(2*partitions*perBatch) })
	if t.Logf("%d fetches", fetches.Load()); fetches.Load() > int64(partitions)/2 {
		t.Error("that is too many")
	}
}
