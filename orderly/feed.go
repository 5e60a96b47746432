package orderly

import (
	"hash/maphash"
	"math"
	"sync"
	"time"

	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// feed brings one queue's messages into the buffer, within the queue's share of it.
type feed struct {
	c      *consumer
	lease  *lease
	index  int // in lease.Queues
	queue  Queue
	salt   uint64     // scopes keys to the queue
	copies copyFilter // used by the feed's own goroutine alone

	ledger ledger
	// limit is the offset from which no handler starts. Only a drain lowers it.
	limit int64

	own                   int // items that count against the share
	waiting, waitingBytes int // items that are not running
	ready                 int
	room                  sync.Cond
	blocked               bool // the feed's goroutine waits on room
	wantsLoan             bool // it is in consumer.wantLoan

	holds      feedHolds
	superseded int64

	unsaved    bool
	savedNext  int64
	savedFloor int64 // ledger.floor() at the last save
}

func newFeed(l *lease, index int) *feed {
	start := l.Lease
	f := &feed{
		c: l.c, lease: l, index: index, queue: start.Queue, salt: maphash.Comparable(l.c.seed, start.Queue),
		copies: newCopyFilter(), limit: math.MaxInt64, savedNext: start.Saved.Next,
		ledger: ledger{position: start.Saved.Next, inherited: start.Saved.Done},
	}
	f.room.L = &l.c.mu
	return f
}

// run fetches until the lease begins to end.
func (f *feed) run() {
	ctx := f.lease.intake
	pause := retry.Default()
	var spare []Message
	var keys []uint64
	for ctx.Err() == nil {
		fetched, err := f.lease.Fetch(ctx, spare)
		if ctx.Err() != nil {
			return
		}
		if err != nil {
			if f.c.logLimit.Allow() {
				f.c.cfg.Logger.Warn("orderly: fetch failed; retrying", "queue", f.queue.String(), "error", err)
			}
			pause.Wait(ctx)
			continue
		}
		pause.Reset()
		keys = keys[:0]
		for i := range fetched.Messages {
			keys = append(keys, f.keyOf(&fetched.Messages[i]))
		}
		f.admit(fetched, keys)
		if cap(fetched.Messages) > 0 {
			clear(fetched.Messages)
			spare = fetched.Messages[:0]
		}
	}
}

// Two values of keyOf are not hashes.
const (
	keyNone uint64 = iota // ordered with nothing
	keyCopy               // a copy of a message that was read before
)

// keyOf returns a number that is the same for messages that must not overlap. Keys whose hashes collide merely take
// turns, so nothing needs to store or compare the keys themselves.
func (f *feed) keyOf(msg *Message) uint64 {
	if msg.ID != "" && f.copies.seen(msg, copiesRemembered(int(f.c.queues.Load()))) {
		return keyCopy
	}
	switch f.c.cfg.Order {
	case ByKey:
		return max(f.salt^maphash.Bytes(f.c.seed, msg.Key), keyCopy+1)
	case ByQueue:
		return max(f.salt, keyCopy+1)
	default:
		return keyNone
	}
}

// admit puts the messages in the buffer as room appears. It gives up when the lease begins to end.
func (f *feed) admit(fetched driver.Fetched, keys []uint64) {
	c := f.c
	now := time.Now()
	c.mu.Lock()
	defer c.mu.Unlock()
	for i := range fetched.Messages {
		for !f.lease.ending && !f.hasRoom() && !f.needsNoRoom(&fetched.Messages[i], keys[i]) {
			c.wakeWorker()
			f.hurrySave()
			f.blocked = true
			f.askLoan()
			f.room.Wait()
		}
		if f.lease.ending {
			return
		}
		msg := &fetched.Messages[i]
		switch offset := msg.Origin.Offset; {
		case offset < f.ledger.position:
		case keys[i] == keyCopy || f.ledger.finishedBefore(offset):
			f.ledger.skip(offset)
			f.progressed()
		case c.cfg.Latest != nil:
			c.addLatest(f, msg, keys[i], now)
		default:
			c.add(f, msg, keys[i], now)
		}
	}
	if !f.lease.ending && fetched.Next > f.ledger.position {
		f.ledger.advance(fetched.Next)
		f.progressed()
	}
	c.wakeWorker()
}

// hasRoom lets a queue go beyond its share while workers keep taking its messages, so that one busy queue among a
// thousand idle ones can still use every worker.
func (f *feed) hasRoom() bool {
	c := f.c
	if f.lease.Window != nil {
		return true
	}
	return f.waiting < c.share && f.waitingBytes < c.byteShare &&
		(f.own < c.share || c.borrowed < c.cfg.Workers) &&
		f.ledger.read-f.savedFloor < int64(c.cfg.MaxAhead)
}

// offerRoom wakes a blocked feed once there is room for a good many messages, or sooner if the queue has nothing
// left to run. Waking it for each single slot would cost more than a quick handler does.
func (f *feed) offerRoom() {
	if f.blocked && (f.ready == 0 || f.waiting <= f.c.share/2 && f.waitingBytes <= f.c.byteShare/2) {
		if f.hasRoom() {
			f.unblock()
		} else {
			f.askLoan()
		}
	}
}

// askLoan lines a blocked feed up for the next loan that comes back, which may be another feed's.
func (f *feed) askLoan() {
	if c := f.c; !f.wantsLoan && c.borrowed >= c.cfg.Workers && f.own >= c.share && f.waiting < c.share {
		f.wantsLoan = true
		c.wantLoan = append(c.wantLoan, f)
	}
}

// repayLoan offers the loan to the first feed in line that can use it.
func (c *consumer) repayLoan() {
	c.borrowed--
	for len(c.wantLoan) > 0 {
		f := c.wantLoan[0]
		c.wantLoan[0], c.wantLoan, f.wantsLoan = nil, c.wantLoan[1:], false
		if f.blocked && f.hasRoom() {
			f.unblock()
			return
		}
	}
}

func (f *feed) unblock() {
	f.blocked = false
	f.room.Signal()
}

// reshare divides the buffer anew after queues came or went.
func (c *consumer) reshare() {
	c.queues.Store(int64(len(c.feeds)))
	queues := max(len(c.feeds), 1)
	c.share, c.byteShare = max(c.cfg.Buffer/queues, 1), max(c.cfg.BufferBytes/queues, 1)
	for f := range c.feeds {
		f.offerRoom()
	}
}
