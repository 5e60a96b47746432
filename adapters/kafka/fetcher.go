package kafka

import (
	"bytes"
	"context"
	"fmt"
	"sync"

	"github.com/evenkeel/evenkeel/adapters/kafka/internal/records"
	"github.com/evenkeel/evenkeel/adapters/kafka/internal/wire"
	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/internal/wake"
	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// fetcher reads a generation's partitions ahead of the consumer, with one poller per broker however many partitions
// there are. Pollers only move bytes; each partition is decoded on the goroutine that asks for its messages.
type fetcher struct {
	*generation
	partitions []*partition
	lookAgain  chan struct{} // some partition has no poller
	goroutines sync.WaitGroup

	mu      sync.Mutex
	pollers map[string]*poller
}

type partition struct {
	topicPartition
	arrived chan struct{}

	// The fetcher's lock guards these.
	poller *poller // nil while the leader is unknown
	chunks []chunk
	queued int // bytes in chunks

	// These belong to the poller.
	epoch  int32
	next   int64
	behind bool  // the broker may have more
	served int64 // the poller's round in which it last brought data

	// These belong to the consumer's goroutine.
	reader  records.Reader
	reading chunk
}

// chunk is one partition's part of one answer, which covers the offsets from from up to next.
type chunk struct {
	batches    *[]byte
	aborted    []records.Aborted
	from, next int64
}

// pooledChunk is the least that is worth a buffer from the pool. A smaller chunk would pin a large buffer.
const pooledChunk = mostReadAhead / 4

var chunkBuffers = sync.Pool{New: func() any { return new([]byte) }}

func (p *partition) queue() orderly.Queue { return orderly.Queue{Topic: p.topic, ID: int(p.partition)} }

// offset is where to fetch from.
func (p *partition) offset() int64 { return max(p.next, 0) }

func startFetcher(g *generation, starts []checkpoint) *fetcher {
	f := &fetcher{generation: g, lookAgain: make(chan struct{}, 1), pollers: map[string]*poller{}}
	for _, start := range starts {
		q := start.Queue
		f.partitions = append(f.partitions, &partition{
			topicPartition: topicPartition{q.Topic, int32(q.ID)}, arrived: make(chan struct{}, 1),
			next: start.Progress.Next, behind: true, reader: records.Reader{Topic: q.Topic, Partition: q.ID},
		})
		wake.Up(f.lookAgain)
	}
	f.goroutines.Go(f.findLeaders)
	return f
}

// wait returns once the generation is revoked and the pollers have ended.
func (f *fetcher) wait() { f.goroutines.Wait() }

// decodeAtOnce bounds what is held decoded outside the consumer's buffer, across all partitions.
const decodeAtOnce = 4096

// fetch is Lease.Fetch.
func (f *fetcher) fetch(ctx context.Context, queue int, spare []orderly.Message) (driver.Fetched, error) {
	p := f.partitions[queue]
	if p.reader.Done() {
		for !f.take(p) {
			select {
			case <-p.arrived:
			case <-ctx.Done():
				return driver.Fetched{}, ctx.Err()
			}
		}
	}
	msgs, err := p.reader.Read(spare, p.reading.from, min(max(decodeAtOnce/len(f.partitions), 32), 1024))
	if err != nil {
		// Going past it would lose messages.
		f.fail(fmt.Errorf("partition %v: %w", p.queue(), err))
		<-ctx.Done()
		return driver.Fetched{}, err
	}
	if !p.reader.Done() {
		return driver.Fetched{Messages: msgs}, nil
	}
	p.reader.Reset(nil, nil)
	if len(*p.reading.batches) >= pooledChunk {
		chunkBuffers.Put(p.reading.batches)
	}
	p.reading.batches = nil
	return driver.Fetched{Messages: msgs, Next: p.reading.next}, nil
}

// take starts the reader on the partition's next chunk, if there is one.
func (f *fetcher) take(p *partition) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	if len(p.chunks) == 0 {
		return false
	}
	p.reading, p.chunks[0] = p.chunks[0], chunk{}
	p.chunks = p.chunks[1:]
	p.queued -= len(*p.reading.batches)
	p.reader.Reset(*p.reading.batches, p.reading.aborted)
	if p.poller != nil {
		wake.Up(p.poller.wanted)
	}
	return true
}

// give hands the consumer the offsets up to next, and what they hold.
func (f *fetcher) give(p *partition, batches []byte, aborted []records.Aborted, next int64) {
	c := chunk{aborted: aborted, from: p.next, next: next}
	if len(batches) < pooledChunk {
		c.batches = new(bytes.Clone(batches))
	} else {
		c.batches, _ = chunkBuffers.Get().(*[]byte)
		*c.batches = append((*c.batches)[:0], batches...)
	}
	p.next = next
	f.mu.Lock()
	p.chunks = append(p.chunks, c)
	p.queued += len(batches)
	f.mu.Unlock()
	wake.Up(p.arrived)
}

// orphan takes the partition from its poller, to have its leader looked up again.
func (f *fetcher) orphan(p *partition) {
	f.mu.Lock()
	defer f.mu.Unlock()
	p.poller = nil
	wake.Up(f.lookAgain)
}

// findLeaders gives each partition that has no poller to that of its leader.
func (f *fetcher) findLeaders() {
	pause := retry.New(retry.DefaultMin, pollWait)
	for {
		select {
		case <-f.lookAgain:
		default:
			pause.Reset()
			select {
			case <-f.lookAgain:
			case <-f.owned.Done():
				return
			}
		}
		f.fail(f.persist(f.owned, "looking up the partitions' leaders", func() error {
			leaders, err := f.client.Leaders(f.owned, f.cfg.Topics...)
			if err != nil {
				return err
			}
			return f.place(leaders)
		}))
		if !pause.Wait(f.owned) {
			return
		}
	}
}

// place returns an error if some partition is left without a leader.
func (f *fetcher) place(leaders map[string][]wire.Leader) (err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, p := range f.partitions {
		if p.poller != nil {
			continue
		}
		if int(p.partition) >= len(leaders[p.topic]) || leaders[p.topic][p.partition].Address == "" {
			err = fmt.Errorf("partition %v has no leader", p.queue())
			continue
		}
		leader := leaders[p.topic][p.partition]
		if f.pollers[leader.Address] == nil {
			f.pollers[leader.Address] = &poller{f: f, address: leader.Address, wanted: make(chan struct{}, 1)}
			f.goroutines.Go(f.pollers[leader.Address].run)
		}
		p.poller, p.epoch = f.pollers[leader.Address], leader.Epoch
		wake.Up(p.poller.wanted)
	}
	return err
}
