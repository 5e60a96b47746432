package schedule

import (
	"bytes"
	"time"

	"github.com/evenkeel/evenkeel/orderly/driver"
)

// item is a message that is held.
type item struct {
	queue *Queue
	key   *key
	next  *item      // of the same key
	link  link[item] // in its queue's ledger, or in aside.items
	aside *aside     // nil unless its key is set aside

	seq     int64  // its place among the messages read from the queue, which unlike offsets has no holes
	turn    uint64 // its place among the messages of all queues
	readAt  int64  // Queue.bytesRead when it was read
	size    int
	arrived time.Duration
	// group is 0 until the message has been in a call that failed. A batch holds messages of one group.
	group    uint32
	running  bool
	detached bool // its bytes are its own

	msg driver.Message
}

func (it *item) offset() int64 { return it.msg.Origin.Offset }

// detach copies the message's bytes. A source decodes many messages from one buffer, and one that lingers would keep
// all of that alive.
func (it *item) detach() {
	if it.detached {
		return
	}
	it.detached = true
	msg := &it.msg
	msg.Key, msg.Value = bytes.Clone(msg.Key), bytes.Clone(msg.Value)
	if shared := msg.Headers; len(shared) > 0 {
		msg.Headers = make([]driver.Header, len(shared))
		for i, h := range shared {
			msg.Headers[i] = driver.Header{Key: h.Key, Value: bytes.Clone(h.Value)}
		}
	}
}

// key is messages that must be handled one after another. It exists while it has any.
type key struct {
	// id is a hash, or unordered. Keys whose hashes collide merely take turns, so nothing compares the keys themselves.
	id          uint64
	first, last *item // those that are running come first
	count       int
	chained     *key // the next in its bucket of the keyTable

	state     keyState
	heapIndex [2]int32 // 1 + its index in each heap, or 0
	turn      uint64
	link      link[key] // in readyKeys.urgent, in Queue.holds or in letters.line

	failure *failure // of the first item, or nil
	hold    hold
	sample  sample
}

// unordered is the id of a key of one message, which waits for no other.
const unordered = 0

type keyState uint8

const (
	keyParked  keyState = iota // waits for an event: a resume, a skip, or a drain that needs it
	keyDelayed                 // waits for a time
	keyReady
	keyUrgent
	keyLetter // waits for one of the workers that dead letters may use
	keyRunning
)

func (k *key) isReady() bool { return k.state == keyReady || k.state == keyUrgent }

// keyOf returns the key with the id, which has no items if it is new.
func (s *Scheduler) keyOf(id uint64) *key {
	if k := s.keys.find(id); k != nil {
		return k
	}
	k := pop(&s.freeKeys)
	if k == nil {
		k = new(key)
	}
	if k.id = id; id != unordered {
		s.keys.add(k)
	}
	return k
}

// add holds a message, behind the others of its key. If a is not nil, the key is set aside.
func (s *Scheduler) add(q *Queue, a *aside, id uint64, msg *driver.Message, size int, seq int64, arrived time.Duration) {
	it := pop(&s.freeItems)
	if it == nil {
		it = new(item)
	}
	k := s.keyOf(id)
	it.msg = *msg
	it.queue, it.key, it.seq, it.turn, it.size, it.arrived = q, k, seq, s.nextTurn(), size, arrived
	if len(q.unreadable) > 0 && q.unreadable[it.offset()] != nil {
		it.group = s.nextGroup()
	}
	if a != nil {
		s.enterAside(a, it)
	} else {
		s.enterLedger(it)
	}
	previous := k.last
	k.last = it
	k.count++
	if previous == nil {
		k.first = it
		q.unhindered++
	} else if previous.next = it; k.isReady() {
		s.ready.messages++
	}
	if s.cfg.Latest != nil {
		s.changed(k, previous)
	} else if previous == nil {
		s.place(k)
	}
}

// remove lets go of the item that follows previous, or of the key's first if that is nil. The ledger counts it as
// finished from then on. If it was the first, the caller must have unplaced the key, and then places it.
func (s *Scheduler) remove(k *key, previous *item) {
	var it *item
	if previous == nil {
		it, k.first = k.first, k.first.next
	} else {
		it, previous.next = previous.next, previous.next.next
	}
	if it == k.last {
		k.last = previous
	}
	if k.count--; k.isReady() {
		s.ready.messages--
	}
	s.leaveList(it)
	*it = item{}
	if len(s.freeItems) < s.maxHeld {
		s.freeItems = append(s.freeItems, it)
	}
}

// leaveList takes an item that is not running out of the ledger, or out of its aside.
func (s *Scheduler) leaveList(it *item) {
	if it.aside != nil {
		s.leaveAside(it)
	} else {
		s.leaveLedger(it)
	}
}

// unplace takes a key that is not running out of whatever it waits in.
func (s *Scheduler) unplace(k *key) {
	switch {
	case k.isReady():
		s.ready.remove(k)
	case k.state == keyLetter:
		s.letters.line.remove(&k.link)
		k.first.queue.ready--
	case k.link.linked():
		k.first.queue.holds.remove(k)
	}
	s.delayed.drop(k)
	k.state = keyParked
}

// place puts a key that is not running where it belongs now, and frees one that has no items.
func (s *Scheduler) place(k *key) {
	it := k.first
	switch {
	case it == nil:
		if k.id != unordered {
			s.keys.remove(k)
		}
		*k = key{}
		if len(s.freeKeys) < s.maxHeld {
			s.freeKeys = append(s.freeKeys, k)
		}
	case k.state == keyParked && k.failure == nil && it.group == 0 && it.queue.flows() && s.cfg.Latest == nil:
		k.turn = it.turn
		s.ready.add(k, false)
	default:
		s.unplace(k)
		s.gate(k)
	}
}
