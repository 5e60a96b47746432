package packing

import "slices"

// descendItems is the most items for which descend is tried. Each of its steps looks at every pair.
const descendItems = 512

// descend is like fit, but slower and more sparing. At each step it makes the move or the swap that takes the most
// load, for each item moved, from above the limit.
func (l *layout) descend(limit float64) *layout {
	if len(l.Items) > descendItems {
		return nil
	}
	l = l.clone()
	above := func(bin int32, more float64) float64 { return max(l.load[bin]+more-limit*l.Weights[bin], 0) }
	for range l.Items {
		if l.peak() <= limit {
			return l
		}
		var (
			bestGain      = limit * 1e-9 // less is a rounding error
			bestTo        int32
			item, partner = Unplaced, Unplaced
		)
		for i, from := range l.bin {
			if above(from, 0) == 0 {
				continue
			}
			gain := func(to int32, load float64) float64 {
				return above(from, 0) + above(to, 0) - above(from, -load) - above(to, load)
			}
			for _, to := range l.Sets[l.Items[i].Set] {
				if g := gain(to, l.Items[i].Load); g > bestGain {
					bestGain, bestTo, item, partner = g, to, int32(i), Unplaced
				}
			}
			for j := i + 1; j < len(l.bin); j++ {
				to := l.bin[j]
				if g := gain(to, l.Items[i].Load-l.Items[j].Load) / 2; g > bestGain && l.allows(i, to) && l.allows(j, from) {
					bestGain, bestTo, item, partner = g, to, int32(i), int32(j)
				}
			}
		}
		if item == Unplaced {
			return nil
		}
		if partner != Unplaced {
			l.move(partner, l.bin[item])
		}
		l.move(item, bestTo)
	}
	return nil
}

func (p *problem) allows(item int, bin int32) bool {
	return slices.Contains(p.setsOf[bin], p.Items[item].Set)
}
