package replica

import "slices"

// rackLimits holds the least and the most bytes that the rack rule lets each rack have.
type rackLimits struct {
	*cluster
	fixed   []int64       // by rack
	byWidth map[int]int64 // the sizes of the movable partitions, by replication factor
}

func newRackLimits(c *cluster) *rackLimits {
	return &rackLimits{c, make([]int64, c.racks), map[int]int64{}}
}

func (l *rackLimits) addFixed(rack int32, size int64)  { l.fixed[rack] += size }
func (l *rackLimits) addMovable(width int, size int64) { l.byWidth[width] += size }

// shares returns, by rack, the bytes of each of its brokers if all were as equal as the limits allow.
func (l *rackLimits) shares() []int64 {
	least, most := slices.Clone(l.fixed), slices.Clone(l.fixed)
	var total int64
	for _, size := range l.fixed {
		total += size
	}
	for width, size := range l.byWidth {
		total += int64(width) * size
		for rack := range l.racks {
			if width >= l.racks {
				least[rack] += size
			}
			most[rack] += size * min(l.rackSize(rack), int64(max(1, width-l.racks+1)))
		}
	}
	shares := make([]int64, l.racks)
	// fill gives every broker the same level as far as its rack may have it, and reports whether that holds all the bytes.
	fill := func(level int64) bool {
		rest := total
		for rack := range shares {
			shares[rack] = min(max(level, least[rack]/l.rackSize(rack)), most[rack]/l.rackSize(rack)+1)
			rest = max(0, rest-shares[rack]*l.rackSize(rack))
		}
		return rest == 0
	}
	low, high := int64(0), total
	for low < high {
		if mid := low + (high-low)/2; fill(mid) {
			high = mid
		} else {
			low = mid + 1
		}
	}
	fill(low)
	return shares
}

func (c *cluster) rackSize(rack int) int64 { return int64(c.rackStart[rack+1] - c.rackStart[rack]) }
