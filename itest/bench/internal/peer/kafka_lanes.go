package peer

import (
	"context"
	"hash/maphash"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/internal/wake"
)

// Lanes hashes each partition's keys over its share of the workers. Those share the partition's part of the buffer, so
// that one slow lane blocks no other. A full partition is paused, and the finished prefix is committed twice a second.
func (k Kafka) Lanes(ctx context.Context, size Size, handle func([]*kgo.Record)) error {
	const leastShare = 256 // the client holds whole fetches anyway, so less would save nothing
	// A partition that is resumed waits for the fetch in flight, so that must be short.
	client, err := k.join(kgo.DisableAutoCommit(), kgo.FetchMaxWait(20*time.Millisecond))
	if err != nil {
		return err
	}
	defer client.Close()
	var running sync.WaitGroup
	defer running.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()

	partitions := make([]*partition, k.Partitions)
	for id := range partitions {
		p := &partition{
			client: client, name: map[string][]int32{k.Topic: {int32(id)}}, share: int64(max(size.Buffer/k.Partitions, leastShare)),
			lanes: make([]lane, max(size.Workers/k.Partitions, 1)), fetched: make(chan []*kgo.Record, 8), room: make(chan struct{}, 1),
		}
		partitions[id] = p
		for i := range p.lanes {
			p.lanes[i].wake = make(chan struct{}, 1)
			running.Go(func() { p.work(ctx, &p.lanes[i], size.Batch, handle) })
		}
		running.Go(func() { p.feed(ctx) })
	}
	running.Go(func() { commitLoop(ctx, client, k.Topic, partitions) })
	return poll(ctx, client, 0, func(fetches kgo.Fetches) {
		fetches.EachPartition(func(p kgo.FetchTopicPartition) { partitions[p.Partition].accept(ctx, p.Records) })
	})
}

func commitLoop(ctx context.Context, client *kgo.Client, topic string, partitions []*partition) {
	for tick := time.Tick(500 * time.Millisecond); await(ctx, tick); {
		offsets := map[int32]kgo.EpochOffset{}
		for id, p := range partitions {
			offsets[int32(id)] = kgo.EpochOffset{Epoch: -1, Offset: p.finished()}
		}
		client.CommitOffsetsSync(ctx, map[string]map[int32]kgo.EpochOffset{topic: offsets},
			func(*kgo.Client, *kmsg.OffsetCommitRequest, *kmsg.OffsetCommitResponse, error) {})
	}
}

func await[T any](ctx context.Context, event <-chan T) bool {
	select {
	case <-event:
		return true
	case <-ctx.Done():
		return false
	}
}

type partition struct {
	client *kgo.Client
	name   map[string][]int32
	share  int64
	lanes  []lane

	fetched chan []*kgo.Record
	room    chan struct{}
	held    atomic.Int64 // in lanes, and unfinished
	fed     atomic.Int64 // the offset below which all is in lanes

	mu     sync.Mutex
	paused bool
}

type lane struct {
	wake chan struct{}
	mu   sync.Mutex
	// records are the unfinished ones, oldest first.
	records []*kgo.Record
}

func (p *partition) accept(ctx context.Context, records []*kgo.Record) {
	select {
	case p.fetched <- records:
		p.pauseOrResume()
	case <-ctx.Done():
	}
}

// pauseOrResume keeps a fetch waiting behind the one that is being fed, so that lanes do not run dry.
func (p *partition) pauseOrResume() {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch full := len(p.fetched) > 1; {
	case full && !p.paused:
		p.client.PauseFetchPartitions(p.name)
	case !full && p.paused:
		p.client.ResumeFetchPartitions(p.name)
	default:
		return
	}
	p.paused = !p.paused
}

// feed deals records to lanes, with one lock of each lane for as many as there is room for.
func (p *partition) feed(ctx context.Context) {
	seed := maphash.MakeSeed()
	dealt := make([][]*kgo.Record, len(p.lanes))
	for {
		var records []*kgo.Record
		select {
		case records = <-p.fetched:
			p.pauseOrResume()
		case <-ctx.Done():
			return
		}
		for len(records) > 0 {
			n := min(int(p.share-p.held.Load()), len(records))
			if n == 0 {
				if !await(ctx, p.room) {
					return
				}
				continue
			}
			p.held.Add(int64(n))
			for _, record := range records[:n] {
				i := maphash.Bytes(seed, record.Key) % uint64(len(dealt))
				dealt[i] = append(dealt[i], record)
			}
			for i := range dealt {
				p.lanes[i].add(dealt[i])
				clear(dealt[i])
				dealt[i] = dealt[i][:0]
			}
			p.fed.Store(records[n-1].Offset + 1)
			records = records[n:]
		}
	}
}

func (l *lane) add(records []*kgo.Record) {
	if len(records) > 0 {
		l.mu.Lock()
		l.records = append(l.records, records...)
		l.mu.Unlock()
		wake.Up(l.wake)
	}
}

// advance drops the finished records and appends the next few to batch.
func (l *lane) advance(finished int, batch []*kgo.Record) []*kgo.Record {
	l.mu.Lock()
	defer l.mu.Unlock()
	clear(l.records[:finished])
	l.records = l.records[finished:]
	return append(batch, l.records[:min(len(l.records), cap(batch))]...)
}

func (p *partition) work(ctx context.Context, l *lane, batchSize int, handle func([]*kgo.Record)) {
	defer context.AfterFunc(ctx, func() { wake.Up(l.wake) })()
	batch := make([]*kgo.Record, 0, batchSize)
	for ctx.Err() == nil {
		finished := len(batch)
		clear(batch)
		if batch = l.advance(finished, batch[:0]); len(batch) == 0 {
			<-l.wake
			continue
		}
		handle(batch)
		p.held.Add(-int64(len(batch)))
		wake.Up(p.room)
	}
}

// finished returns the offset below which everything is handled.
func (p *partition) finished() int64 {
	oldest := []int64{p.fed.Load()}
	for i := range p.lanes {
		l := &p.lanes[i]
		l.mu.Lock()
		if len(l.records) > 0 {
			oldest = append(oldest, l.records[0].Offset)
		}
		l.mu.Unlock()
	}
	return slices.Min(oldest)
}
