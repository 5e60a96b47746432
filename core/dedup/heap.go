package dedup

import (
	"container/heap"
	"time"
)

// ticket stands for a pending entry outside the line.
type ticket struct {
	place uint64        // its turn among the keys that are due
	due   time.Duration // no later than the entry's own Due
	entry ref
	retry uint32 // orders retries that share a place; may wrap
}

// tickets is a heap, ordered by due time or by place. Its push and pop avoid heap.Push and heap.Pop, which allocate.
type tickets struct {
	items []ticket
	byDue bool
}

func (h *tickets) push(t ticket) {
	h.items = append(h.items, t)
	heap.Fix(h, len(h.items)-1)
}

func (h *tickets) pop() ticket {
	top, last := h.items[0], len(h.items)-1
	h.items[0] = h.items[last]
	h.items = h.items[:last]
	if last > 0 {
		heap.Fix(h, 0)
	}
	return top
}

func (h *tickets) Len() int      { return len(h.items) }
func (h *tickets) Swap(i, j int) { h.items[i], h.items[j] = h.items[j], h.items[i] }
func (h *tickets) Push(any)      {}
func (h *tickets) Pop() any      { return nil }

func (h *tickets) Less(i, j int) bool {
	a, b := &h.items[i], &h.items[j]
	if h.byDue {
		return a.due < b.due
	}
	return a.place < b.place || a.place == b.place && int32(a.retry-b.retry) < 0
}
