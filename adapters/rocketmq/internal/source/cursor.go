package source

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/evenkeel/evenkeel/adapters/rocketmq/internal/codec"
	"github.com/evenkeel/evenkeel/internal/remoting"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

const (
	// A broker gives 32 messages a pull, so a backlog is read with several pulls at once, within these bounds.
	maxPulls, maxFetchBytes = 16, 4 << 20
	// maxPullMessages is above the broker's default cap, for brokers on which that was raised.
	maxPullMessages = 1024
	// assumedSize stands for the size of a message until one of its topic has been read.
	assumedSize = 8 << 10
	// lookBackMessages and lookBackBytes bound how far a reader looks back for the original of a copy.
	lookBackMessages, lookBackBytes = 2048, 32 << 20
)

// cursor pulls and decodes one queue.
type cursor struct {
	*lease
	// Messages are wanted from start on, and the next read begins at next.
	start, next int64
	// lookBackFrom is where the next fetch goes back to, if lookBackDue is set; see shouldLookBack.
	lookBackFrom            int64
	lookBackDue, lookedBack bool

	// pullSize is how many messages the broker gave to the last pull, and pulls is how many to send at once. That
	// doubles while each pull gives as many as expected and there is a backlog.
	pullSize, pulls int
	messageSize     int // the mean of the last fetch, or 0

	end atomic.Int64 // of the queue, as last seen
}

// batch is what one fetch has read.
type batch struct {
	driver.Fetched
	bytes, records int
	newest         checkpoint
}

// budget is this queue's part of the buffer, so that what is read ahead does not grow with the number of queues.
func (c *cursor) budget() int {
	return min(maxFetchBytes, c.member.host.BufferBytes/int(max(c.member.leases.Load(), 1)))
}

// affordable returns about how many messages the budget holds.
func (c *cursor) affordable() int {
	return c.budget() / cmp.Or(c.messageSize, int(c.subscription.messageSize.Load()), assumedSize)
}

func (c *cursor) pull(ctx context.Context) ([]remoting.PullResult, error) {
	wanted, pulls := min(max(c.affordable(), 1), maxPullMessages), max(c.pulls, 1)
	if c.pulls = 1; c.next >= c.end.Load() {
		result, err := c.puller.Poll(ctx, c.next, wanted)
		return []remoting.PullResult{result}, err
	}
	// The last pull asks for all that the budget has left, and so finds out if the broker would now give more.
	counts := slices.Repeat([]int{c.pullSize}, pulls)
	counts[pulls-1] = max(wanted-(pulls-1)*c.pullSize, min(c.pullSize, wanted))
	return c.puller.Pull(ctx, c.next, counts)
}

func (c *cursor) read(ctx context.Context, b *batch) error {
	results, err := c.pull(ctx)
	if err != nil {
		return err
	}
	first, from := results[0], c.next
	c.end.Store(first.End)
	switch {
	case first.From > first.End:
		return errReplaced
	case from < first.Oldest:
		if c.next = first.Oldest; c.next > c.start {
			c.member.log.Error("rocketmq: the broker deleted messages before they were handled", "queue", c.name.String(), "from", from, "to", c.next)
		}
		c.start = max(c.start, c.next)
		return nil
	}
	b.Messages = driver.Spare()
	used := 0
	for _, result := range results {
		if result.From > c.next {
			break // the one before came up short
		}
		var whole bool
		if whole, err = c.decode(b, result); !whole {
			break
		}
		used++
	}
	if b.records > 0 {
		c.messageSize = 1 + b.bytes/b.records
		c.subscription.messageSize.Store(int64(c.messageSize))
	}
	c.pullSize = int(c.next - max(from, results[len(results)-1].From))
	if used == len(results) && c.pullSize > 0 && c.puller.Filter.IsZero() {
		backlog := (first.End - c.next) / int64(c.pullSize)
		c.pulls = int(min(int64(min(2*used, maxPulls, c.affordable()/c.pullSize)), backlog))
	}
	if c.next > from {
		return nil // hand over what came before a bad frame; the next fetch meets it again
	}
	return err
}

// decode appends the result's messages and moves past them. It reports whether it got to the end.
func (c *cursor) decode(b *batch, result remoting.PullResult) (whole bool, _ error) {
	limit := 4 * c.budget() // for compressed messages, of which the last may pass it
	for record, err := range remoting.ReadRecords(result.Records) {
		if err != nil || b.bytes > limit {
			return false, err
		}
		if record.Offset < c.next {
			continue // read before, or the start of a batch that is stored as one message
		}
		b.bytes, b.records = b.bytes+len(record.Body)+len(record.Properties), b.records+1
		msg := driver.Message{Topic: c.name.Topic, Origin: driver.Origin{Broker: c.name.Broker, Queue: c.name.ID}}
		if 2*len(record.Body) < len(result.Records) {
			record = detach(record)
		}
		redelivery := codec.Decode(&msg, record)
		if redelivery.SentAgain && c.shouldLookBack(record, result.Oldest) {
			return false, nil
		}
		if c.subscription.retries && len(redelivery.FirstTopic) > 0 {
			msg.Topic = c.member.cfg.Cluster.Unqualify(string(redelivery.FirstTopic))
		}
		if c.wants(&msg) {
			if err := c.setKey(&msg, record.Unreadable); err != nil {
				if b.Unreadable == nil {
					b.Unreadable = map[int64]error{}
				}
				b.Unreadable[record.Offset] = fmt.Errorf("rocketmq: %w", err)
			}
			b.Messages = append(b.Messages, msg)
		}
		c.next, b.newest = record.Offset+1, checkpoint{record.Offset, record.Fingerprint}
	}
	c.next = max(c.next, result.Next)
	return true, nil
}

// detach copies a small record out of its pull, all of which one waiting message would otherwise keep in memory.
func detach(record remoting.Record) remoting.Record {
	n, own := len(record.Body), slices.Concat(record.Body, record.Properties)
	record.Body, record.Properties = own[:n:n], own[n:]
	return record
}

// shouldLookBack is called for a message that a producer has sent again. If the original may lie before the start of
// the lease, it has the next fetch go back there, once. Consume does not handle those older messages, but remembers
// their ids and drops the copies. Otherwise a lease that began inside a batch would handle 3,4 and then 1,2,5.
func (c *cursor) shouldLookBack(copied remoting.Record, oldest int64) bool {
	if c.lookedBack {
		return false
	}
	reach := min(lookBackMessages, 1+lookBackBytes/(len(copied.Body)+len(copied.Properties)+1))
	c.lookBackFrom = max(oldest, copied.Offset-int64(reach))
	c.lookBackDue, c.lookedBack = c.lookBackFrom < c.start, true
	return c.lookBackDue
}

// wants filters again, because the broker compares only the hashes of tags.
func (c *cursor) wants(msg *driver.Message) bool {
	tags := c.puller.Filter.Tags
	if len(tags) == 0 {
		return true
	}
	tag, _ := msg.Header(codec.PropertyTag)
	return slices.Contains(tags, string(tag))
}

// setKey returns why the message cannot be handled. Its key is then empty if it cannot be known.
func (c *cursor) setKey(msg *driver.Message, unreadable error) (err error) {
	key := c.member.cfg.Key
	if key == nil {
		return unreadable
	}
	given := *msg
	if msg.Key = nil; unreadable != nil {
		given.Value = nil
	}
	defer func() {
		if cause := recover(); cause != nil && unreadable == nil {
			unreadable = fmt.Errorf("SourceConfig.Key panicked at offset %d: %v", msg.Origin.Offset, cause)
		}
		err = unreadable
	}()
	msg.Key = key(given)
	return nil
}

// rereader returns [driver.Extras.Reread], which has a cursor of its own.
func (l *lease) rereader() func(context.Context, int64, int64) (driver.Fetched, error) {
	c := &cursor{lease: l, lookedBack: true}
	return func(ctx context.Context, from, to int64) (driver.Fetched, error) {
		c.start, c.next = from, from
		c.end.Store(max(to, from+1)) // so that it never waits for new messages
		var b batch
		err := c.read(ctx, &b)
		if err == nil && c.next == from {
			err = errReplaced
		}
		// A topic that was created again has only messages that were stored after the last checkpoint.
		if last, _ := l.history.last(); err == nil && b.records > 0 && !b.newest.fingerprint.AtOrBefore(last.fingerprint) {
			err = l.history.verify(ctx, l.puller)
		}
		if l.handleReadError(err) {
			return driver.Fetched{}, errors.Join(errors.New("the lease is ending"), err)
		}
		b.Next = c.next
		return b.Fetched, err
	}
}
