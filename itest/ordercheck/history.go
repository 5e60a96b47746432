package ordercheck

import (
	"slices"
	"sort"
)

// history is all that is remembered of a key.
type history struct {
	key     string
	sent    uint64 // at least highest
	highest uint64
	gaps    []gap // what is unhandled below highest, in rising order; empty while order holds
	running []int // the owner of each running call

	// The latest call that succeeded.
	last        uint64
	lastOwner   int
	lastWasLate bool // it filled a gap, which was reported as an inversion already
}

// gap is the messages from first to last.
type gap struct{ first, last uint64 }

func (h *history) gapOf(seq uint64) (index int, found bool) {
	i := sort.Search(len(h.gaps), func(i int) bool { return h.gaps[i].last >= seq })
	return i, i < len(h.gaps) && h.gaps[i].first <= seq
}

// missing reports whether seq was passed over and has not been handled since.
func (h *history) missing(seq uint64) bool {
	_, found := h.gapOf(seq)
	return found
}

// mark records seq as handled, and reports whether that is news.
func (h *history) mark(seq uint64) bool {
	if seq > h.highest {
		if seq > h.highest+1 {
			h.gaps = append(h.gaps, gap{h.highest + 1, seq - 1})
		}
		h.highest = seq
		return true
	}
	i, found := h.gapOf(seq)
	if !found {
		return false
	}
	rest := []gap{{h.gaps[i].first, seq - 1}, {seq + 1, h.gaps[i].last}}
	rest = slices.DeleteFunc(rest, func(g gap) bool { return g.first > g.last })
	h.gaps = slices.Replace(h.gaps, i, i+1, rest...)
	return true
}

// firstLost returns the lowest message that was sent and not handled.
func (h *history) firstLost() (seq uint64, found bool) {
	if len(h.gaps) > 0 {
		return h.gaps[0].first, true
	}
	return h.highest + 1, h.highest < h.sent
}
