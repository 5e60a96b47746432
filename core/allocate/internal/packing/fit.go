package packing

import "slices"

// fitter brings every bin under one limit. No item moves twice, so it ends.
type fitter struct {
	*rooms
	limit    float64
	unmoved  [][]int32 // by bin, largest first
	received []float64 // by bin: the load that was moved in
	overfull []int32   // bins to relieve, the last one first
	cursor   int       // where the next search for a bin to crowd starts
	looks    int       // how many more bins those searches may look at
}

// fit returns a layout near l whose peak is at most limit, or nil if it finds none.
func (l *layout) fit(limit float64) *layout {
	f := fitter{
		rooms:    newRooms(l.clone(), slices.Repeat([]float64{limit}, len(l.Sets))),
		limit:    limit,
		unmoved:  l.contents(),
		received: make([]float64, len(l.load)),
		overfull: l.byLevel(),
		looks:    4 * enoughChoice * len(l.load),
	}
	slices.Reverse(f.overfull)
	for len(f.overfull) > 0 {
		bin := f.overfull[len(f.overfull)-1]
		f.overfull = f.overfull[:len(f.overfull)-1]
		if f.excess(bin) > 0 && !f.relieve(bin) {
			return nil
		}
	}
	return f.layout
}

func (f *fitter) excess(bin int32) float64 { return f.load[bin] - f.limit*f.Weights[bin] }

func (f *fitter) send(item, to int32) {
	f.move(item, to)
	f.received[to] += f.Items[item].Load
}

// relieve brings a bin under the limit, perhaps by overfilling others with items that they can make room for.
func (f *fitter) relieve(bin int32) bool {
	for f.excess(bin) > 0 {
		// Items that fit nowhere go first if they alone are too much. Otherwise the small ones would leave in vain.
		var large []int32
		excess := f.received[bin] - f.limit*f.Weights[bin]
		for _, item := range f.unmoved[bin] {
			if _, room := f.largest(f.Items[item].Set); f.Items[item].Load > room {
				large, excess = append(large, item), excess+f.Items[item].Load
			}
		}
		before := len(f.unmoved[bin])
		if excess > 0 {
			f.evict(bin, large, excess)
		} else {
			f.shed(bin)
		}
		f.unmoved[bin] = slices.DeleteFunc(f.unmoved[bin], func(item int32) bool { return f.bin[item] != bin })
		if len(f.unmoved[bin]) == before {
			return false
		}
	}
	f.emptied(bin)
	return true
}

// shed moves items to bins that have room for them: the largest, until a smaller one is enough.
func (f *fitter) shed(bin int32) {
	enough := Unplaced // the smallest item so far that would end the excess
	for _, item := range f.unmoved[bin] {
		load := f.Items[item].Load
		switch to, room := f.largest(f.Items[item].Set); {
		case load > room:
		case load >= f.excess(bin):
			enough = item
		case enough == Unplaced:
			f.send(item, to)
		}
	}
	if enough != Unplaced {
		to, _ := f.largest(f.Items[enough].Set)
		f.send(enough, to)
	}
}

// evict crowds other bins with the smallest of items, until excess has left.
func (f *fitter) evict(bin int32, items []int32, excess float64) {
	for i := len(items) - 1; i >= 0 && excess > 0; i-- {
		to := f.crowdable(items[i], bin)
		if to == Unplaced {
			continue
		}
		f.send(items[i], to)
		f.overfull = append(f.overfull, to)
		excess -= f.Items[items[i]].Load
	}
}

// enoughChoice is how many suitable bins crowdable chooses from.
const enoughChoice = 16

// crowdable returns a bin that could take item by giving up smaller ones, or Unplaced.
func (f *fitter) crowdable(item, from int32) int32 {
	load, bins := f.Items[item].Load, f.Sets[f.Items[item].Set]
	best, found := Unplaced, 0
	for n := 0; n < len(bins) && found < enoughChoice && f.looks > 0; n++ {
		f.cursor, f.looks = (f.cursor+1)%len(bins), f.looks-1
		bin := bins[f.cursor]
		room := f.limit*f.Weights[bin] - f.received[bin] - load
		for _, other := range f.unmoved[bin] {
			if room < 0 || f.Items[other].Load < load {
				break
			}
			room -= f.Items[other].Load
		}
		if room >= 0 && bin != from {
			if found++; best == Unplaced || f.excess(bin) < f.excess(best) {
				best = bin
			}
		}
	}
	return best
}
