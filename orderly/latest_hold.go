package orderly

import (
	"container/list"
	"math"
	"time"

	"github.com/evenkeel/evenkeel/internal/flap"
)

// holds keeps items from the ready list until their timing allows. It exists only if LatestConfig has any timing.
// All but newHolds, ring and stop need consumer.mu.
type holds struct {
	c      *consumer
	policy flap.Policy[uint64] // by the hash of the key: a collision can only shift a delay
	epoch  time.Time
	turns  uint64

	timers holdHeap // every held item, by when to look at it again
	line   holdHeap // those that wait only for the pace, by turn
	// granted is the ready item that has the next slot of the pace. The slot is counted from when a worker takes it, so
	// that deliveries cannot bunch up behind busy workers.
	granted *item

	alarm   *time.Timer
	alarmAt time.Duration
	stopped bool
}

// hold is an item's timing.
type hold struct {
	item  *item
	wait  flap.Wait
	turn  uint64
	cut   bool          // Quiet and Damping no longer apply
	early *list.Element // in feedHolds.early, or nil

	size  int           // what it counts in feedHolds.earlyBytes
	wake  time.Duration // when to look at it again; no later than it must be let go
	index [2]int        // 1 + its position in each heap, or 0
}

// feedHolds is a feed's part of holds.
type feedHolds struct {
	early      list.List // of *hold that are not yet due, least recently changed first
	earlyBytes int
	flushUntil time.Time // set when the drain begins
}

// forgetEvery is how often an idle consumer releases penalties that have decayed.
const forgetEvery = time.Minute

func newHolds(c *consumer, policy flap.Policy[uint64]) *holds {
	h := &holds{c: c, policy: policy, epoch: time.Now(), line: holdHeap{which: byTurn}, alarmAt: flap.Never}
	h.alarm = time.AfterFunc(flap.Longest, h.ring)
	return h
}

func (h *holds) stop() {
	h.c.mu.Lock()
	defer h.c.mu.Unlock()
	h.stopped = true
	h.alarm.Stop()
}

func (h *holds) now() time.Duration { return time.Since(h.epoch) }

func (h *holds) nextTurn() uint64 {
	h.turns++
	return h.turns
}

// added starts the timing of a new item, before it is scheduled.
func (h *holds) added(it *item) {
	now := h.now()
	it.hold = &hold{item: it, wait: flap.Begin(now), turn: h.nextTurn()}
	if len(it.msg.Key) > 0 {
		h.policy.Change(it.key, &it.hold.wait, now)
	}
}

// replaced extends the timing of an item that has taken a newer message.
func (h *holds) replaced(it *item) {
	now := h.now()
	h.policy.Change(it.key, &it.hold.wait, now)
	if e := it.hold.early; e != nil {
		it.feed.holds.early.MoveToBack(e)
		it.hold.resize(it.size)
	} else if (it.state == stateReady || it.state == stateHeld) && h.dueAt(it) > now {
		h.c.schedule(it)
	}
}

// deadline is when the broker's patience ends every hold of the item's message.
func (h *holds) deadline(it *item) time.Duration {
	if w := it.feed.lease.Window; w != nil && w.MaxHold() > 0 {
		return it.arrived.Sub(h.epoch) + min(w.MaxHold(), flap.Longest)
	}
	return flap.Never
}

func (h *holds) dueAt(it *item) time.Duration {
	if it.hold.cut {
		return 0
	}
	return min(it.hold.wait.Due, h.deadline(it))
}

// keep holds an item that has nothing ahead of it, or reports that it may run.
func (h *holds) keep(it *item) bool {
	if it.feed.lease.ending {
		return false
	}
	if it.state == stateFailed { // in their old turns, a few failing keys could take every slot of the pace
		it.hold.turn = h.nextTurn()
	}
	now := h.now()
	switch due, deadline := h.dueAt(it), h.deadline(it); {
	case due > now:
		h.c.setState(it, stateHeld)
		it.hold.wake = due
		h.timers.put(it.hold)
		it.hold.early = it.feed.holds.early.PushBack(it.hold)
		it.hold.resize(it.size)
	case h.policy.Paces() && deadline > now:
		h.c.setState(it, stateHeld)
		it.hold.wake = deadline
		h.timers.put(it.hold)
		h.line.put(it.hold)
	default:
		return false
	}
	h.setAlarm()
	return true
}

func (o *hold) resize(size int) {
	o.item.feed.holds.earlyBytes += size - o.size
	o.size = size
}

// moved is told of an item's change of state before it happens.
func (h *holds) moved(it *item, to itemState) {
	if it.state == stateHeld {
		h.timers.drop(it.hold)
		h.line.drop(it.hold)
		if it.hold.early != nil {
			it.feed.holds.early.Remove(it.hold.early)
			it.hold.early = nil
			it.hold.resize(0)
		}
	}
	if to == stateRunning && h.policy.Paces() {
		h.policy.Delivering(h.now())
	}
	if h.granted == it {
		h.granted = nil
	}
	h.setAlarm()
}

// setAlarm makes sure that ring is called in time. An alarm that comes early does no harm.
func (h *holds) setAlarm() {
	at := flap.Never
	if h.timers.Len() > 0 {
		at = h.timers.first().wake
	}
	if h.line.Len() > 0 && h.granted == nil {
		at = min(at, h.policy.Slot())
	}
	if h.alarmAt == flap.Never && h.policy.Remembered() > 0 {
		at = min(at, h.now()+forgetEvery)
	}
	if at < h.alarmAt && !h.stopped {
		h.alarmAt = at
		h.alarm.Reset(at - h.now())
	}
}

// ring lets go of the items whose time has come.
func (h *holds) ring() {
	c := h.c
	c.mu.Lock()
	defer c.mu.Unlock()
	h.alarmAt = math.MinInt64 // no alarm is set until the end
	now := h.now()
	for h.timers.Len() > 0 && h.timers.first().wake <= now {
		c.schedule(h.timers.first().item)
	}
	if h.line.Len() > 0 && h.granted == nil && h.policy.Slot() <= now {
		it := h.line.first().item
		c.release(it)
		if it.state == stateReady {
			h.granted = it
		}
	}
	h.policy.Forget(now)
	h.alarmAt = flap.Never
	h.setAlarm()
	c.wakeWorker()
}

// relieve cuts holds short that would soon keep the feed from reading on. A stalled feed would delay calm keys, and
// never see the messages that supersede the held ones.
func (h *holds) relieve(f *feed) {
	early := &f.holds.early
	for early.Len() > 0 {
		oldest, _ := early.Front().Value.(*hold)
		if !f.crowded(oldest.item) {
			return
		}
		oldest.cut = true
		h.c.schedule(oldest.item)
	}
}

// crowded always allows one held message, or a queue with a tiny share could merge nothing.
func (f *feed) crowded(oldest *item) bool {
	c, held := f.c, f.holds.early.Len()
	over := func(used, limit int) bool { return held > 1 && used > limit-max(limit/4, 1) }
	if f.lease.Window != nil {
		return over(held, f.lease.Window.Size())
	}
	return over(held, c.share) || over(f.holds.earlyBytes, c.byteShare) || f.ledger.read-oldest.seq > max(int64(c.cfg.MaxAhead)/2, 1)
}

// drain ends the feed's holds, and returns how far its drain should go, given how far it must.
//
// Held messages are handled now rather than held anew by the next owner, but only in the first half of the drain, so
// that they do not spoil it. Under a pace they are left to the next owner: the burst is what the pace is there to prevent.
func (h *holds) drain(f *feed, needed int64) (limit int64) {
	limit = needed
	begins := f.holds.flushUntil.IsZero()
	if begins {
		f.holds.flushUntil = time.Now().Add(h.c.cfg.DrainTimeout / 2)
	}
	if !h.policy.Paces() && !isClosed(f.lease.Lost) && time.Now().Before(f.holds.flushUntil) {
		limit = math.MaxInt64
	}
	for it := f.ledger.first; begins && it != nil; it = it.later {
		if it.state == stateHeld {
			h.c.schedule(it)
		}
	}
	return limit
}
