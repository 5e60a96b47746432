package source

import (
	"bytes"
	"context"
	"encoding/binary"
	"log/slog"
	"math/rand/v2"
	"reflect"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"go.uber.org/goleak"

	"github.com/evenkeel/evenkeel/core/allocate"
	"github.com/evenkeel/evenkeel/internal/kafka/client"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// rig stands in for Consume, on an embedded cluster whose messages hold their own offsets.
type rig struct {
	*testing.T
	*kfake.Cluster
	ctx        context.Context
	partitions int

	mu  sync.Mutex
	log bytes.Buffer
}

func newRig(t *testing.T, partitions, messages int, codec kgo.CompressionCodec, configs map[string]string) *rig {
	t.Parallel()
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	t.Cleanup(cancel)
	r := &rig{T: t, Cluster: kfake.MustCluster(kfake.NumBrokers(2)), ctx: ctx, partitions: partitions}
	t.Cleanup(r.Close)
	r.must(r.CreateTopic("t", int32(partitions), configs))
	producer, err := kgo.NewClient(kgo.SeedBrokers(r.ListenAddrs()...), kgo.RecordPartitioner(kgo.ManualPartitioner()),
		kgo.ProducerBatchCompression(codec), kgo.ProducerBatchMaxBytes(200<<10))
	r.must(err)
	defer producer.Close()
	var records []*kgo.Record
	for i := range partitions * messages {
		value := binary.BigEndian.AppendUint64(make([]byte, 1000), uint64(i/partitions))
		records = append(records, &kgo.Record{Topic: "t", Partition: int32(i % partitions), Value: value, Timestamp: time.Now().Add(-time.Hour)})
	}
	r.must(producer.ProduceSync(ctx, records...).FirstErr())
	return r
}

func (r *rig) must(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r *rig) Write(p []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.log.Write(p)
}

func (r *rig) awaitLog(text string) {
	for found := false; !found; time.Sleep(10 * time.Millisecond) {
		r.mu.Lock()
		found = strings.Contains(r.log.String(), text)
		r.mu.Unlock()
		if r.ctx.Err() != nil {
			r.Errorf("%q was not logged", text)
			return
		}
	}
}

// run calls serve for each partition, with the least budget, and returns once all calls have.
func (r *rig) run(serve func(driver.Lease)) {
	ctx, stop := context.WithCancel(r.ctx)
	defer stop()
	var served atomic.Int64
	r.must(Run(ctx, Config{
		Cluster: client.Config{Brokers: r.ListenAddrs()}, Group: "g", Topics: []string{"t"}, Strategy: allocate.Sticky(),
		SessionTimeout: time.Minute, HeartbeatInterval: time.Second, RebalanceTimeout: time.Minute,
	}, driver.Host{Logger: slog.New(slog.NewTextHandler(r, nil)), Health: func(error) {}, Serve: func(l driver.Lease) {
		if serve(l); served.Add(1) == int64(r.partitions) {
			stop()
		}
		<-l.Revoked
	}}))
	r.must(r.ctx.Err())
}

// expect checks that a read gave all the offsets from from on, and returns where it ended.
func (r *rig) expect(from int64, got driver.Fetched, err error) int64 {
	for i, m := range got.Messages {
		if want := from + int64(i); m.Origin.Offset != want || int64(binary.BigEndian.Uint64(m.Value[1000:])) != want {
			r.Errorf("offset %d stands where %d should", m.Origin.Offset, want)
		}
	}
	if err != nil || len(got.Messages) == 0 || got.Next != from+int64(len(got.Messages)) {
		r.Errorf("from %d: %d messages up to %d, %v", from, len(got.Messages), got.Next, err)
		return 1 << 60
	}
	return got.Next
}

// The partitions that stop reading hold several budgets between them, packed or unpacked.
func TestStalledPartitionsGiveUpTheirMemoryAndLoseNothing(t *testing.T) {
	const partitions, messages = 20, 500
	for name, codec := range map[string]kgo.CompressionCodec{"plain": kgo.NoCompression(), "zstd": kgo.ZstdCompression()} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, partitions, messages, codec, nil)
			var stalled sync.WaitGroup
			stalled.Add(partitions - 1)
			passed := make(chan struct{})
			r.run(func(l driver.Lease) {
				if l.Queue.ID == 0 {
					stalled.Wait()
					defer close(passed)
				}
				for next := int64(0); next < messages; {
					got, err := l.Fetch(r.ctx)
					first := next == 0
					if next = r.expect(next, got, err); l.Unread() != messages-next {
						t.Errorf("%d unread at %d", l.Unread(), next)
					}
					if first && l.Queue.ID > 0 {
						stalled.Done()
						<-passed
					}
				}
			})
		})
	}
}

func TestSecondCursorReadsFromAnywhereAndLeavesTheFirstAlone(t *testing.T) {
	const messages = 2000
	r := newRig(t, 3, messages, kgo.SnappyCompression(), nil)
	r.run(func(l driver.Lease) {
		random := rand.New(rand.NewPCG(uint64(l.Queue.ID), 0))
		var second int64
		for next := int64(0); next < messages; {
			got, err := l.Fetch(r.ctx)
			next = r.expect(next, got, err)
			if second >= next || random.IntN(2) == 0 {
				second = random.Int64N(min(next, messages))
			}
			got, err = l.Reread(r.ctx, second, next)
			second = r.expect(second, got, err)
		}
	})
}

func TestProgressComesBackWholeAndRetentionIsReported(t *testing.T) {
	r := newRig(t, 1, 100, kgo.NoCompression(), map[string]string{"cleanup.policy": "compact,delete", "delete.retention.ms": "60000"})
	progress := driver.Progress{
		Next: 50, Done: []driver.Span{{From: 60, To: 70}}, SetAside: []driver.SetAside{{Hash: 9, From: 5, Count: 3}}, Routing: []byte("r"),
	}
	r.run(func(l driver.Lease) {
		if err := l.Save(r.ctx, progress); err != nil || !l.Fits(progress) {
			t.Errorf("saving: %v", err)
		}
		r.awaitLog("may miss its tombstone")
	})
	r.must(r.DeleteRecords("t", 0, 20))
	r.run(func(l driver.Lease) {
		if !reflect.DeepEqual(l.Saved, progress) {
			t.Errorf("%+v came back as %+v", progress, l.Saved)
		}
		r.awaitLog("set aside were deleted")
		if got, err := l.Reread(r.ctx, 5, 50); err != nil || got.Next < 20 {
			t.Errorf("reading again from a deleted offset led to %d, %v", got.Next, err)
		}
		r.awaitLog("gap=15")
	})
}
