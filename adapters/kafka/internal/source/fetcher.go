package source

import (
	"cmp"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/evenkeel/evenkeel/adapters/kafka/internal/records"
	"github.com/evenkeel/evenkeel/internal/kafka/client"
	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/internal/wake"
)

// lane is one of the connections to a broker that fetches go over.
type lane int

const (
	// busyLane has short polls, for partitions that have had messages lately.
	busyLane lane = iota
	// idleLane has long polls, for the others. They then cost a busy partition nothing.
	idleLane
	// rereadLane is for second cursors: a request can name a partition only once.
	rereadLane
	lanes
)

const (
	// leastBudget keeps a tiny BufferBytes from making every batch a request of its own.
	leastBudget = 1 << 20
	// stalledAfter is how long a cursor may go unread before it must give its memory to others that wait for some.
	stalledAfter = 250 * time.Millisecond
	// endCheckEvery is how stale the lag of a partition that is not being fetched can be.
	endCheckEvery = 2 * time.Second
)

// fetcher reads ahead for all of a member's cursors. Whatever their number, it holds about budget bytes of packed
// batches and as much of unpacked ones.
type fetcher struct {
	*member
	clients [lanes]*client.Client
	decoder records.Decoder
	budget  int
	// decoding has a place for each batch that may be unpacked at once, before its size is known.
	decoding chan struct{}
	freed    chan struct{} // unpacked has fallen

	mu               sync.Mutex
	cursors          []*cursor
	brokers          map[int32]*broker
	packed, unpacked int
	awaiting         int // how many cursors' readers wait for a chunk; the others may each hold a result
	pace             pace
	lastReclaim      time.Time
	lastOpen         time.Time // of a main cursor
	// shunFollowers is until when only leaders are read from, after a follower has failed.
	shunFollowers time.Time
}

// broker is the pollers of one broker, by lane.
type broker [lanes]*poller

func newFetcher(m *member) *fetcher {
	return &fetcher{
		member: m, decoder: records.NewDecoder(m.cluster.Client), budget: max(m.host.BufferBytes/2, leastBudget),
		decoding: make(chan struct{}, min(runtime.GOMAXPROCS(0), 8)), freed: make(chan struct{}, 1), brokers: map[int32]*broker{},
	}
}

func (f *fetcher) open(l *lease, lane lane, from int64, read history) *cursor {
	now := time.Now()
	c := &cursor{
		f: f, lease: l, queue: l.owner.queue, arrived: make(chan struct{}, 1),
		lane: lane, history: read, position: from, next: from, end: from, lastAnswer: now,
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	c.index, f.cursors = len(f.cursors), append(f.cursors, c)
	if lane != rereadLane {
		f.lastOpen = now
	}
	f.placeCursor(c, now)
	return c
}

func (f *fetcher) close(cursors ...*cursor) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, c := range cursors {
		if c == nil {
			continue
		}
		c.discard()
		last := len(f.cursors) - 1
		f.cursors[last].index, f.cursors[c.index] = c.index, f.cursors[last]
		f.cursors[last], f.cursors = nil, f.cursors[:last]
		c.closed, c.broker = true, nil
	}
}

// place gives each cursor to its partition's leader, as last seen.
func (f *fetcher) place() {
	f.mu.Lock()
	defer f.mu.Unlock()
	now := time.Now()
	for _, c := range f.cursors {
		f.placeCursor(c, now)
	}
}

// placeCursor needs the lock. It also moves a cursor whose broker has not failed, because a leader or a follower that is
// cut off from its cluster goes on answering that there is nothing new.
func (f *fetcher) placeCursor(c *cursor, now time.Time) {
	if f.topics.removed(c.queue.Topic, c.lease.begin.TopicID) {
		c.broker = nil
		c.lease.end(replaced)
		return
	}
	leader, err := f.topics.leader(c.queue)
	if err != nil {
		c.fail(err)
		f.report("fetch", err)
	} else if c.broker == nil || c.leader != leader || !c.followUntil.IsZero() && now.After(c.followUntil) {
		c.leader, c.followUntil = leader, time.Time{}
		f.move(c, leader.Leader)
	}
}

// move needs the lock.
func (f *fetcher) move(c *cursor, id int32) {
	b := f.brokers[id]
	if b == nil {
		b = new(broker)
		f.brokers[id] = b
		for lane := range lanes {
			b[lane] = &poller{f: f, broker: b, lane: lane, to: f.clients[lane].Broker(id), wanted: make(chan struct{}, 1)}
		}
		for _, p := range b {
			f.background.Go(p.run)
		}
	}
	c.broker = b
	wake.Up(b[c.lane].wanted)
}

// reclaim takes memory from the cursors that have gone unread the longest, until a quarter of the budget is free. What
// they lose is fetched or unpacked again later. It needs the lock.
func (f *fetcher) reclaim(used *int, held func(*cursor) int, release func(*cursor)) {
	now := time.Now()
	if now.Sub(f.lastReclaim) < stalledAfter/10 {
		return
	}
	f.lastReclaim = now
	var stalled []*cursor
	for _, c := range f.cursors {
		if !c.reading && held(c) > 0 && now.Sub(c.lastRead) > stalledAfter {
			stalled = append(stalled, c)
		}
	}
	slices.SortFunc(stalled, func(a, b *cursor) int { return a.lastRead.Compare(b.lastRead) })
	for _, c := range stalled {
		if *used > f.budget/4*3 {
			release(c)
		}
	}
}

// watchEnds keeps the lag current for partitions that are not being fetched, as when they are paused.
func (f *fetcher) watchEnds() {
	for retry.Sleep(f.alive, endCheckEvery) {
		f.mu.Lock()
		for _, c := range f.cursors {
			if c.lane == busyLane && !c.checkingEnd && time.Since(c.lastAnswer) > endCheckEvery {
				c.checkingEnd = true
				f.background.Go(c.checkEnd)
			}
		}
		f.mu.Unlock()
	}
}

// fault returns why some partition has been out of reach for a while, or nil.
func (f *fetcher) fault() (err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, c := range f.cursors {
		if c.lane != rereadLane {
			err = cmp.Or(err, c.outage.lasting())
		}
	}
	return err
}
