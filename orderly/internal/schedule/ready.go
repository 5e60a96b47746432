package schedule

import (
	"container/heap"
	"time"
)

// readyKeys holds the keys that wait only for a worker, and yields them by turn. Oldest first keeps the gaps in a queue's
// progress small, and lets no key starve.
type readyKeys struct {
	// urgent keys go first, and need not wait for a pace, a rate limit or a full batch.
	urgent list[key]
	// A key whose turn is coming up goes to that turn's slot in a ring, and costs no sorting. Others go to the heap.
	ring   [1 << 14]*key
	inRing int
	ringAt uint64 // no key in the ring has an earlier turn
	others keyHeap

	keys, messages int
}

func (r *readyKeys) slot(turn uint64) **key { return &r.ring[turn%uint64(len(r.ring))] }

func (r *readyKeys) add(k *key, urgent bool) {
	switch {
	case urgent:
		k.state = keyUrgent
		r.urgent.push(&k.link, k)
	case k.turn >= r.ringAt && (r.inRing == 0 || k.turn-r.ringAt < uint64(len(r.ring))):
		if r.inRing++; r.inRing == 1 {
			r.ringAt = k.turn
		}
		k.state, *r.slot(k.turn) = keyReady, k
	default:
		k.state = keyReady
		r.others.add(k, 0)
	}
	r.keys++
	r.messages += k.count
	k.first.queue.ready++
}

func (r *readyKeys) remove(k *key) {
	switch {
	case k.state == keyUrgent:
		r.urgent.remove(&k.link)
	case k.heapIndex[readySlot] == 0:
		*r.slot(k.turn) = nil
		r.inRing--
	default:
		r.others.drop(k)
	}
	r.keys--
	r.messages -= k.count
	k.first.queue.ready--
}

// next returns the key, other than an urgent one, whose turn it is, or nil.
func (r *readyKeys) next() *key {
	var k *key
	if r.inRing > 0 {
		for k = *r.slot(r.ringAt); k == nil; k = *r.slot(r.ringAt) {
			r.ringAt++
		}
	}
	if r.others.Len() > 0 && (k == nil || r.others.first().turn < k.turn) {
		return r.others.first().key
	}
	return k
}

// A key can be in both heaps at once, and keeps its index in each.
const (
	readySlot = iota
	delayedSlot
)

// keyHeap orders keys by a time, and then by turn.
type keyHeap struct {
	entries []heapEntry
	slot    int
}

type heapEntry struct {
	at   time.Duration
	turn uint64
	key  *key
}

func (h *keyHeap) first() *heapEntry { return &h.entries[0] }

// add avoids heap.Push, which would allocate.
func (h *keyHeap) add(k *key, at time.Duration) {
	h.entries = append(h.entries, heapEntry{at, k.turn, k})
	k.heapIndex[h.slot] = int32(len(h.entries))
	heap.Fix(h, len(h.entries)-1)
}

// drop removes the key if it is there.
func (h *keyHeap) drop(k *key) {
	if i := k.heapIndex[h.slot]; i > 0 {
		heap.Remove(h, int(i-1))
	}
}

func (h *keyHeap) Len() int { return len(h.entries) }

func (h *keyHeap) Less(i, j int) bool {
	a, b := &h.entries[i], &h.entries[j]
	return a.at < b.at || a.at == b.at && a.turn < b.turn
}

func (h *keyHeap) Swap(i, j int) {
	e := h.entries
	e[i], e[j] = e[j], e[i]
	e[i].key.heapIndex[h.slot], e[j].key.heapIndex[h.slot] = int32(i+1), int32(j+1)
}

func (*keyHeap) Push(any) {}

func (h *keyHeap) Pop() any {
	last := len(h.entries) - 1
	h.entries[last].key.heapIndex[h.slot] = 0
	h.entries[last], h.entries = heapEntry{}, h.entries[:last]
	return nil
}
