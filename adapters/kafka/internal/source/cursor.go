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
	// messageOverhead is about the size of a driver.Message.
	messageOverhead = 192
	// A read's result waits outside both the budget and the consumer's buffer, so all cursors' results together get
	// about readMessages and a quarter of the budget, within bounds for each.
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

	// The fetcher's lock guards the rest. While reading is set, the reader may use the first chunk and pending without.
	index  int // in the fetcher's list
	closed bool

	// position is where the next read starts, next where the next fetch does, and end where the log was last seen to.
	position, next, end int64
	history             history
	chunks              []*chunk
	packed              int
	pending             []driver.Message // the rest of a batch that the last read had no room for
	pendingEnd          int64
	lent                *[]driver.Message // what pending is part of
	unpacked            int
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
func (c *cursor) read(ctx context.Context, spare []driver.Message) (driver.Fetched, error) {
	first, room, err := c.await(ctx)
	if err != nil {
		return driver.Fetched{}, err
	}
	position, msgs := c.position, spare
	if len(c.pending) > 0 {
		msgs, position = c.takePending(msgs, &room)
	} else if err = c.f.awaitDecoding(ctx); err == nil {
		defer func() { <-c.f.decoding }() // only once what is pending has been counted
		if msgs, position, err = c.decode(first, msgs, &room); err != nil && position > c.position {
			err = nil // it will come up again, once the messages before it are in
		} else if err != nil {
			c.f.fail(fmt.Errorf("partition %v: %w", c.queue, err)) // going past it would lose messages
		}
	}
	c.advance(first, position)
	return driver.Fetched{Messages: msgs, Next: position}, err
}

// room is what a read may still take. It takes at least one message.
type room struct{ messages, bytes int }

// take returns how many of the messages it had room for.
func (r *room) take(msgs []driver.Message) (n int) {
	for ; n < len(msgs) && r.messages > 0 && r.bytes > 0; n++ {
		r.messages--
		r.bytes -= driver.Size(&msgs[n])
	}
	return n
}

// await returns the first chunk once there is one.
func (c *cursor) await(ctx context.Context) (*chunk, room, error) {
	f := c.f
	f.mu.Lock()
	defer f.mu.Unlock()
	for c.reading = true; len(c.chunks) == 0; {
		c.wakePoller()
		f.mu.Unlock()
		select {
		case <-c.arrived:
		case <-ctx.Done():
		}
		f.mu.Lock()
		if ctx.Err() != nil {
			c.reading = false
			return nil, room{}, ctx.Err()
		}
	}
	n := max(f.behind, len(f.cursors)/8, 1) // idle cursors count a little, since they may all wake
	return c.chunks[0], room{min(max(readMessages/n, leastReadMessages), mostReadMessages), max(f.budget/4/n, 1)}, nil
}

// awaitDecoding takes a place in decoding, once there is room for more unpacked messages.
func (f *fetcher) awaitDecoding(ctx context.Context) error {
	select {
	case f.decoding <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	for {
		f.mu.Lock()
		if f.unpacked >= f.budget {
			f.reclaim(&f.unpacked, func(c *cursor) int { return c.unpacked }, (*cursor).dropPending)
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

// decode appends the chunk's next messages, and returns the position that follows them.
func (c *cursor) decode(from *chunk, msgs []driver.Message, room *room) (_ []driver.Message, position int64, err error) {
	position = c.position
	for room.messages > 0 && room.bytes > 0 {
		batch, rest, _ := records.Cut(from.batches) // the poller has checked them
		if batch == nil {
			return msgs, from.end, nil
		}
		if !batch.Hide(&from.aborted) && batch.End() > position {
			scratch := borrowMessages()
			all, err := c.f.decoder.Decode(*scratch, batch, c.queue, position)
			if err != nil {
				return msgs, position, err
			}
			*scratch = all
			n := room.take(all)
			if msgs = append(msgs, all[:n]...); n < len(all) {
				clear(all[:n])
				c.pending, c.pendingEnd, c.lent = all[n:], batch.End(), scratch
				return msgs, c.pending[0].Origin.Offset, nil
			}
			returnMessages(scratch)
		}
		from.batches, position = rest, max(position, batch.End())
	}
	return msgs, position, nil
}

func (c *cursor) takePending(msgs []driver.Message, room *room) (_ []driver.Message, position int64) {
	n := room.take(c.pending)
	msgs = append(msgs, c.pending[:n]...)
	clear(c.pending[:n])
	if c.pending = c.pending[n:]; len(c.pending) == 0 {
		return msgs, c.pendingEnd
	}
	return msgs, c.pending[0].Origin.Offset
}

// advance ends a read.
func (c *cursor) advance(first *chunk, position int64) {
	// What is pending counts in full until the last of it is taken.
	size := 0
	if c.unpacked == 0 && len(c.pending) > 0 {
		size = cap(*c.lent) * messageOverhead
		for i := range c.pending {
			size += driver.Size(&c.pending[i])
		}
	}
	f := c.f
	f.mu.Lock()
	defer f.mu.Unlock()
	c.position, c.reading, c.lastRead = position, false, time.Now()
	c.unpacked, f.unpacked = c.unpacked+size, f.unpacked+size
	if len(c.pending) == 0 {
		c.dropPending()
	}
	if position >= first.end {
		c.chunks[0], c.chunks = nil, c.chunks[1:]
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
		c.dropPending()
	default:
		c.position = offset
		c.discard()
	}
}

// The following need the fetcher's lock.

func (c *cursor) dropPending() {
	if c.lent != nil {
		returnMessages(c.lent)
		c.f.unpacked -= c.unpacked
		c.pending, c.lent, c.unpacked = nil, nil, 0
		wake.Up(c.f.freed)
	}
}

// discard drops all that has been read ahead.
func (c *cursor) discard() {
	c.dropPending()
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

// fail leaves the cursor without a broker until the next look at the topics, which also spaces out the attempts.
func (c *cursor) fail(err error) {
	c.outage.note(err)
	c.broker = nil
	c.f.topics.lookSoon()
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
