package packing

import (
	"cmp"
	"slices"
)

// The peak says nothing of an empty newcomer among a hundred bins, nor of anything below one huge item. These are the
// levels, as multiples of a fair one, at which a bin is too far off to be left alone.
const (
	starved    = 0.7
	overloaded = 1.4
)

// level moves items to starved bins and from overloaded ones, and reports whether it moved any. It never raises the peak,
// and each move lowers the higher of two levels.
func (l *layout) level() (changed bool) {
	contents := l.contents()
	floor := make([]float64, len(l.load)) // by bin: the level of its largest item alone
	for bin, items := range contents {
		if len(items) > 0 {
			floor[bin] = l.Items[items[0]].Load / l.Weights[bin]
		}
	}
	fair, before := l.fairLevels(floor), l.clone()
	rooms := newRooms(l, fair)
	for _, from := range l.byLevel() {
		// All items under this size together are within the tolerance.
		negligible := l.load[from] * (tolerance - 1) / float64(len(contents[from]))
		gave := false
		for _, item := range contents[from] {
			load, set := l.Items[item].Load, l.Items[item].Set
			target := max(fair[set], floor[from]*tolerance)
			if l.levelOf(from) <= target || load < negligible {
				continue
			}
			to, room := rooms.largest(set)
			if before.levelOf(to) >= starved*fair[set] && before.levelOf(from) <= overloaded*target {
				continue
			}
			giver, taker := (l.load[from]-load)/l.Weights[from], (l.load[to]+load)/l.Weights[to]
			// Either the two do not change places, or the gain is more than noise could undo.
			if taker <= giver || load <= room && taker*tolerance*tolerance <= l.levelOf(from) {
				l.move(item, to)
				gave = true
			}
		}
		if gave {
			changed = true
			rooms.emptied(from)
		}
	}
	return changed
}

// fairLevels returns the mean level of each set's bins, leaving out those that one item keeps above it.
func (l *layout) fairLevels(floor []float64) []float64 {
	fair := make([]float64, len(l.Sets))
	for set, bins := range l.Sets {
		var load, weight float64
		for _, bin := range bins {
			load, weight = load+l.load[bin], weight+l.Weights[bin]
		}
		for _, bin := range slices.SortedFunc(slices.Values(bins), func(a, b int32) int { return cmp.Compare(floor[b], floor[a]) })[:len(bins)-1] {
			if floor[bin] <= load/weight {
				break
			}
			load, weight = load-floor[bin]*l.Weights[bin], weight-l.Weights[bin]
		}
		fair[set] = load / weight
	}
	return fair
}
