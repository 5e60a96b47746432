//go:build containers

package engine_test

import (
	"context"
	"hash/maphash"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

func newClient(topic string, opts ...kgo.Opt) (*kgo.Client, error) {
	return kgo.NewClient(append(opts, kgo.SeedBrokers(cluster.Addrs()...), kgo.ConsumerGroup(newName()), kgo.ConsumeTopics(topic))...)
}

func recordValue(r **kgo.Record) []byte { return (*r).Value }

// poll passes on what the client reads, up to limit records at a time, until ctx ends.
func poll(ctx context.Context, client *kgo.Client, limit int, visit func(kgo.Fetches)) error {
	for {
		fetches := client.PollRecords(ctx, limit)
		if ctx.Err() != nil {
			return nil
		} else if err := fetches.Err(); err != nil {
			return err
		}
		visit(fetches)
	}
}

// pollLoop handles each poll in one call, with one goroutine. A limit of 0 takes all that has been fetched.
func pollLoop(limit int) consumer {
	return func(ctx context.Context, topic string, r *run) error {
		client, err := newClient(topic)
		if err != nil {
			return err
		}
		defer client.Close()
		var records []*kgo.Record
		return poll(ctx, client, limit, func(fetches kgo.Fetches) {
			records = records[:0]
			fetches.EachPartition(func(p kgo.FetchTopicPartition) { records = append(records, p.Records...) })
			if len(records) > 0 {
				r.calls.Add(1)
				handle(r, records, recordValue)
			}
		})
	}
}

// lanes is what a skilled user writes on franz-go. Keys are hashed over 64 goroutines for each partition, which share
// the partition's part of the buffer, so that one slow lane blocks no other. A full partition is paused, and the
// finished prefix is committed twice a second. It does not handle rebalances or retries, which only favours it.
func lanes(buffer, batchSize int) consumer {
	return func(ctx context.Context, topic string, r *run) error {
		// A partition that is resumed waits for the fetch in flight, so that must be short.
		client, err := newClient(topic, kgo.DisableAutoCommit(), kgo.FetchMaxWait(20*time.Millisecond))
		if err != nil {
			return err
		}
		defer client.Close()
		var running sync.WaitGroup
		defer running.Wait()
		ctx, stop := context.WithCancel(ctx)
		defer stop()

		var partitions [queues]*partition
		for id := range partitions {
			p := &partition{
				client: client, name: map[string][]int32{topic: {int32(id)}}, share: int64(buffer / queues),
				fetched: make(chan []*kgo.Record, 8), room: make(chan struct{}, 1),
			}
			partitions[id] = p
			for i := range p.lanes {
				p.lanes[i].wake = make(chan struct{}, 1)
				running.Go(func() { p.work(ctx, &p.lanes[i], batchSize, r) })
			}
			running.Go(func() { p.feed(ctx) })
		}
		running.Go(func() { commitLoop(ctx, client, topic, partitions[:]) })
		return poll(ctx, client, 0, func(fetches kgo.Fetches) {
			fetches.EachPartition(func(p kgo.FetchTopicPartition) { partitions[p.Partition].accept(ctx, p.Records) })
		})
	}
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

func signal(event chan<- struct{}) {
	select {
	case event <- struct{}{}:
	default:
	}
}

type partition struct {
	client *kgo.Client
	name   map[string][]int32
	share  int64
	lanes  [workers / queues]lane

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
	var dealt [len(p.lanes)][]*kgo.Record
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
		signal(l.wake)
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

func (p *partition) work(ctx context.Context, l *lane, batchSize int, r *run) {
	defer context.AfterFunc(ctx, func() { signal(l.wake) })()
	batch := make([]*kgo.Record, 0, batchSize)
	for ctx.Err() == nil {
		finished := len(batch)
		clear(batch)
		if batch = l.advance(finished, batch[:0]); len(batch) == 0 {
			<-l.wake
			continue
		}
		if batchSize > 1 {
			r.calls.Add(1)
		}
		handle(r, batch, recordValue)
		p.held.Add(-int64(len(batch)))
		signal(p.room)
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
