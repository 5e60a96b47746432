// Package minheap is a priority queue of numbers. Unlike container/heap it neither boxes entries nor calls through an
// interface, which would be most of the cost of the searches that use it.
package minheap

// Entry is an item and its key. Entries with equal keys leave in order of item.
type Entry struct {
	Key  int64
	Item int32
}

func (e Entry) before(other Entry) bool {
	return e.Key < other.Key || e.Key == other.Key && e.Item < other.Item
}

// Heap holds its least entry at index 0.
type Heap []Entry

// Push adds an entry.
func (h *Heap) Push(e Entry) {
	*h = append(*h, e)
	h.rise(len(*h)-1, e)
}

// Pop removes and returns the least entry of a heap that is not empty.
func (h *Heap) Pop() Entry {
	s := *h
	least, last := s[0], len(s)-1
	// The last entry belongs near the bottom, so it is cheapest to sink the hole all the way first.
	hole := 0
	for child := 1; child < last; child = 2*hole + 1 {
		if child+1 < last && s[child+1].before(s[child]) {
			child++
		}
		s[hole], hole = s[child], child
	}
	h.rise(hole, s[last])
	*h = s[:last]
	return least
}

func (h *Heap) rise(hole int, e Entry) {
	s := *h
	for hole > 0 && e.before(s[(hole-1)/2]) {
		s[hole], hole = s[(hole-1)/2], (hole-1)/2
	}
	s[hole] = e
}
