package orderly

import (
	"time"

	"github.com/evenkeel/evenkeel/orderly/driver"
)

// This file moves items between their states. Every function in it needs consumer.mu.

// add buffers a message, behind the others of its key.
func (c *consumer) add(f *feed, msg *Message, key uint64, now time.Time) {
	var it *item
	if last := len(c.spare) - 1; last >= 0 {
		it, c.spare = c.spare[last], c.spare[:last]
	} else {
		it = new(item)
	}
	it.msg, it.feed, it.key, it.size, it.arrived = *msg, f, key, driver.Size(msg), now
	f.ledger.add(it)
	f.waiting++
	f.waitingBytes += it.size
	if it.borrowed = f.own >= c.share && f.lease.Window == nil; it.borrowed {
		c.borrowed++
	} else {
		f.own++
	}
	if c.holds != nil {
		c.holds.added(it)
	}
	if key != keyNone {
		it.ahead = c.tails[key]
		c.tails[key] = it
	}
	if it.ahead != nil {
		it.ahead.behind = it
		return
	}
	c.schedule(it)
}

// schedule lets an item with nothing ahead of it run, if no hold or drain forbids that. The caller wakes a worker.
func (c *consumer) schedule(it *item) {
	if c.holds == nil || !c.holds.keep(it) {
		c.release(it)
	}
}

// release is schedule without regard to holds.
func (c *consumer) release(it *item) {
	if it.msg.Origin.Offset < it.feed.limit {
		c.setState(it, stateReady)
	} else {
		c.setState(it, stateParked)
	}
}

// setState is the one place where a state changes, so that the counts cannot drift from it.
func (c *consumer) setState(it *item, state itemState) {
	f := it.feed
	if it.hold != nil {
		c.holds.moved(it, state)
	}
	switch it.state {
	case stateReady:
		c.ready.remove(it)
		f.ready--
		f.lease.active--
	case stateRunning:
		f.waiting++
		f.waitingBytes += it.size
		f.lease.active--
	case stateFailed:
		it.trouble.stopTimer()
	case stateQueued, stateParked, stateHeld:
	}
	it.state = state
	switch state {
	case stateReady:
		c.ready.add(it)
		f.ready++
		f.lease.active++
	case stateRunning:
		f.waiting--
		f.waitingBytes -= it.size
		f.lease.active++
	case stateQueued, stateFailed, stateParked, stateHeld:
	}
}

// finish counts the item as done with, and lets the next of its key run.
func (c *consumer) finish(it *item) {
	f := it.feed
	c.remove(it)
	f.progressed()
	f.offerRoom()
}

// remove takes an item, in any state, out of the buffer. Its ledger counts it as finished from then on, so nothing
// may be saved after an unhandled one is removed.
func (c *consumer) remove(it *item) {
	f := it.feed
	c.setState(it, stateQueued)
	f.ledger.remove(it)
	f.waiting--
	f.waitingBytes -= it.size
	if it.borrowed {
		c.repayLoan()
	} else {
		f.own--
	}
	if it.ahead != nil {
		it.ahead.behind = it.behind
	}
	switch {
	case it.behind != nil:
		if it.behind.ahead = it.ahead; it.ahead == nil {
			c.schedule(it.behind)
		}
	case it.ahead != nil:
		c.tails[it.key] = it.ahead
	case it.key != keyNone:
		delete(c.tails, it.key)
	}
	*it = item{}
	if len(c.spare) < c.cfg.Buffer {
		c.spare = append(c.spare, it)
	}
}
