package packing

import (
	"math"

	"github.com/evenkeel/evenkeel/core/allocate/internal/minheap"
)

// rooms finds the bin of a set that has the most room under the set's limit.
// It notices by itself that a bin has filled, and must be told when one has emptied.
type rooms struct {
	*layout
	limits []float64      // by set: a level
	heaps  []minheap.Heap // by set; each is built when first needed
}

func newRooms(l *layout, limits []float64) *rooms {
	return &rooms{l, limits, make([]minheap.Heap, len(l.Sets))}
}

func (r *rooms) room(set, bin int32) float64 { return r.limits[set]*r.Weights[bin] - r.load[bin] }

func (r *rooms) entry(set, bin int32) minheap.Entry {
	// The bits of floats of one sign are ordered as their magnitudes are.
	room := r.room(set, bin)
	key := int64(math.Float64bits(math.Abs(room)))
	if room > 0 {
		key = -key
	}
	return minheap.Entry{Key: key, Item: bin}
}

func (r *rooms) largest(set int32) (bin int32, room float64) {
	h := &r.heaps[set]
	if *h == nil {
		*h = make(minheap.Heap, 0, len(r.Sets[set]))
		for _, bin := range r.Sets[set] {
			h.Push(r.entry(set, bin))
		}
	}
	for {
		top := (*h)[0]
		now := r.entry(set, top.Item)
		if now == top {
			return top.Item, r.room(set, top.Item)
		}
		h.Pop()
		h.Push(now)
	}
}

func (r *rooms) emptied(bin int32) {
	for _, set := range r.setsOf[bin] {
		if r.heaps[set] != nil {
			r.heaps[set].Push(r.entry(set, bin))
		}
	}
}
