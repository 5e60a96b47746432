package source

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/evenkeel/evenkeel/adapters/kafka/internal/records"
	"github.com/evenkeel/evenkeel/internal/kafka/client"
	"github.com/evenkeel/evenkeel/internal/wake"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

const (
	// A read's result waits outside both the budget and the consumer's buffer, so all cursors' results together get
	// about readMessages and a quarter of the budget, within bounds for each. If thousands wake one by one,
	// they can get three times that.
	readMessages      = 16 << 10
	leastReadMessages = 32
	mostReadMessages  = 1024
)

// cursor reads one partition forwards. One goroutine at a time reads it.
type cursor struct {
	f       *fetcher
	lease   *lease
	queue   driver.Queue
	arrived chan struct{}

	// The fetcher's lock guards the rest. While reading is set, the reader may use the first chunk and batch without.
	index  int // in the fetcher's list
	closed bool

	// position is where the next read starts, next where the next fetch does, and end where the log was last seen to.
	position, next, end int64
	history             history
	chunks              []*chunk
	packed              int
	batch               records.Reader // the first chunk's first batch, if the last read had no room for all of it
	unpacked            int            // what that holds beside the chunk
	reading             bool

	lane        lane
	broker      *broker // nil while the leader must be looked up
	leader      client.Partition
	followUntil time.Time // zero unless broker is a follower
	round       int64     // its poller's, when it last brought data

	lastRead, lastData, lastAnswer time.Time
	answered                       bool // at least once, so end is known
	checkingEnd                    bool
	recovering                     bool // from an answer that put its position in doubt; it is not fetched for meanwhile
	outage                         outage
}

// read is driver.Lease's Fetch.
func (c *cursor) read(ctx context.Context) (driver.Fetched, error) {
	first, room, err := c.await(ctx)
	if err != nil {
		return driver.Fetched{}, err
	}
	r := stretch{cursor: c, from: first, room: room, Fetched: driver.Fetched{Messages: driver.Spare(), Next: c.position}}
	if err = r.fill(ctx); err != nil && r.Next > c.position {
		err = nil // it will come up again, once the messages before it are in
	} else if err != nil && ctx.Err() == nil {
		c.f.fail(fmt.Errorf("partition %v: %w", c.queue, err)) // going past it would lose messages
	}
	c.advance(first, r.Next)
	if r.unpacking {
		<-c.f.decoding // only now that what is unpacked has been counted
	}
	return r.Fetched, err
}

// stretch is the result of a read as it is being built.
type stretch struct {
	*cursor
	driver.Fetched
	from      *chunk
	room      records.Room
	unpacking bool // it has a place in fetcher.decoding
}

// fill adds the chunk's next messages while there is room.
func (r *stretch) fill(ctx context.Context) error {
	for r.room.Left() {
		batch, rest, _ := records.Cut(r.from.batches) // the poller has checked them
		if batch == nil {
			r.Next = r.from.end
			break
		}
		if r.batch.More() || !batch.Hide(&r.from.aborted) && batch.End() > r.Next {
			if err := r.open(ctx, batch); err != nil {
				return err
			}
			if err := r.batch.Read(&r.Fetched, r.queue, &r.room); err != nil || r.batch.More() {
				return err
			}
			r.batch.Close()
		}
		r.from.batches, r.Next = rest, max(r.Next, batch.End())
	}
	return nil
}

// open does nothing if the last read has left the batch open.
func (r *stretch) open(ctx context.Context, batch records.Batch) error {
	if r.batch.More() {
		return nil
	}
	if batch.Packed() && !r.unpacking {
		if err := r.awaitDecoding(ctx); err != nil {
			return err
		}
		r.unpacking = true
	}
	return r.batch.Open(r.f.decoder, batch)
}

// await returns the first chunk once there is one.
func (c *cursor) await(ctx context.Context) (*chunk, records.Room, error) {
	f := c.f
	f.mu.Lock()
	defer f.mu.Unlock()
	for c.reading = true; len(c.chunks) == 0; {
		c.wakePoller()
		f.awaiting++
		f.mu.Unlock()
		select {
		case <-c.arrived:
		case <-ctx.Done():
		}
		f.mu.Lock()
		if f.awaiting--; ctx.Err() != nil {
			c.reading = false
			return nil, records.Room{}, ctx.Err()
		}
	}
	n := max(len(f.cursors)-f.awaiting, len(f.cursors)/8, 1) // those that wait count a little, since they may all wake
	return c.chunks[0], records.Room{Messages: min(max(readMessages/n, leastReadMessages), mostReadMessages), Bytes: max(f.budget/4/n, 1)}, nil
}

// awaitDecoding takes a place in decoding, once there is room for another unpacked batch.
func (c *cursor) awaitDecoding(ctx context.Context) error {
	f := c.f
	if c.unpacked > 0 { // by the batch that this read has just finished; others may be waiting for that memory
		f.mu.Lock()
		c.countUnpacked()
		f.mu.Unlock()
	}
	select {
	case f.decoding <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	for {
		f.mu.Lock()
		if f.unpacked >= f.budget {
			f.reclaim(&f.unpacked, func(c *cursor) int { return c.unpacked }, (*cursor).closeBatch)
		}
		full := f.unpacked >= f.budget
		f.mu.Unlock()
		if !full {
			return nil
		}
		select {
		case <-f.freed:
		case <-time.After(stalledAfter / 5):
		case <-ctx.Done():
			<-f.decoding
			return ctx.Err()
		}
	}
}

// advance ends a read.
func (c *cursor) advance(first *chunk, position int64) {
	f := c.f
	f.mu.Lock()
	defer f.mu.Unlock()
	c.position, c.reading, c.lastRead = position, false, time.Now()
	c.countUnpacked()
	if position >= first.end {
		c.closeBatch()
		c.chunks[0], c.chunks = nil, c.chunks[1:]
		f.pace.add(len(first.buffer), c.lastRead)
		c.packed, f.packed = c.packed-cap(first.buffer), f.packed-cap(first.buffer)
		first.recycle()
		c.wakePoller()
	}
}

// seek makes the next read start at offset.
func (c *cursor) seek(offset int64) {
	c.f.mu.Lock()
	defer c.f.mu.Unlock()
	switch {
	case offset == c.position:
	case offset > c.position && len(c.chunks) > 0 && offset < c.chunks[0].end:
		c.position = offset
		c.closeBatch()
	default:
		c.position = offset
		c.discard()
	}
}

// The following need the fetcher's lock.

func (c *cursor) countUnpacked() {
	size := c.batch.Unpacked()
	if size < c.unpacked {
		wake.Up(c.f.freed)
	}
	c.unpacked, c.f.unpacked = size, c.f.unpacked+size-c.unpacked
}

// closeBatch makes the next read open the batch again.
func (c *cursor) closeBatch() {
	c.batch.Close()
	c.countUnpacked()
}

// discard drops all that has been read ahead.
func (c *cursor) discard() {
	c.closeBatch()
	c.f.packed -= c.packed
	c.chunks, c.packed, c.next = nil, 0, c.position
}

func (c *cursor) add(more *chunk) {
	c.chunks, c.next = append(c.chunks, more), more.end
	c.packed, c.f.packed = c.packed+cap(more.buffer), c.f.packed+cap(more.buffer)
	if !c.reading && len(c.chunks) == 1 {
		c.lastRead = time.Now() // its reader gets a moment to come for it
	}
	wake.Up(c.arrived)
}

func (c *cursor) wakePoller() {
	if c.broker != nil {
		wake.Up(c.broker[c.lane].wanted)
	}
}

// fail leaves the cursor without a broker until the next refresh of the topics, which also spaces out the attempts.
func (c *cursor) fail(err error) {
	c.outage.note(err)
	c.broker = nil
	c.f.topics.refreshSoon()
}

// The following take the fetcher's lock.

func (c *cursor) unread() int64 {
	c.f.mu.Lock()
	defer c.f.mu.Unlock()
	return max(c.end-c.position, 0)
}

func (c *cursor) readHistory() history {
	c.f.mu.Lock()
	defer c.f.mu.Unlock()
	return c.history
}

func (c *cursor) checkEnd() {
	end, err := c.f.logs.offset(c.f.alive, c.queue, newest)
	c.f.mu.Lock()
	defer c.f.mu.Unlock()
	if err != nil || !c.reading { // while a reader waits, only a fetch can end an outage
		c.outage.note(err)
	}
	if c.checkingEnd = false; err == nil {
		c.end = end
	}
}

// recover deals with a leader's answer that it does not have the offset from.
func (c *cursor) recover(from int64) {
	f := c.f
	first, err := f.logs.offset(f.alive, c.queue, oldest)
	end := first
	if err == nil && first < from {
		end, err = f.logs.offset(f.alive, c.queue, newest)
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	c.recovering = false
	switch {
	case c.closed || c.next != from:
	case err != nil || first <= from && from <= end:
		c.fail(fmt.Errorf("partition %v: offset %d is out of range: %w", c.queue, from, cmp.Or(err, client.ErrNoAnswer)))
	case from < first:
		f.log.Error("kafka: messages were deleted before the group read them; resuming at the oldest message",
			"partition", c.queue.String(), "offset", from, "oldest", first, "gap", first-from)
		c.add(&chunk{end: first})
	default:
		c.recovering = true // for good
		c.lease.end(pastEnd)
	}
	c.wakePoller()
}
