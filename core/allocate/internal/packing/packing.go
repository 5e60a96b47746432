// Package packing spreads items of unequal load over weighted bins, moving few of them from where they are.
//
// A bin's level is its load divided by its weight, and the peak is the highest level. Finding the lowest peak is
// NP-hard, so small problems are searched and large ones get a heuristic.
package packing

import (
	"cmp"
	"iter"
	"math"
	"slices"
)

// Unplaced is the Home of an item that is in no bin yet.
const Unplaced int32 = -1

const (
	// tolerance is how many times higher than another plan's the peak may be before items move.
	tolerance = 1.06
	// slack is how many times higher than the lowest peak a new plan's may be, to save moves. The distance from here
	// to tolerance absorbs noise in the loads.
	slack = 1.03
)

// Item is something to place.
type Item struct {
	Load float64 // above zero
	ID   int32   // distinct
	Set  int32   // index of the bins that may take it
	Home int32   // the bin that has it now, which is in its set, or Unplaced
}

// Problem is the input of Balance.
type Problem struct {
	Items   []Item
	Weights []float64 // by bin
	Sets    [][]int32 // lists of bins, none empty
}

// Balance yields each item's ID and bin. Given its own result as the homes, it moves nothing. It uses up p.Items.
func Balance(p Problem) iter.Seq2[int32, int32] {
	slices.SortFunc(p.Items, func(a, b Item) int { return cmp.Or(cmp.Compare(b.Load, a.Load), cmp.Compare(a.ID, b.ID)) })
	pr := newProblem(p)
	// The heuristics lean on the homes, so they may find more from their own result. The next call must not.
	l := pr.start().improve()
	for ; !l.atHome(); l = pr.start().improve() {
		for i, bin := range l.bin {
			p.Items[i].Home = bin
		}
	}
	return func(yield func(int32, int32) bool) {
		for i, bin := range l.bin {
			if !yield(p.Items[i].ID, bin) {
				return
			}
		}
	}
}

// problem knows an item by its index. Items are sorted from the largest down.
type problem struct {
	Problem
	setsOf [][]int32 // by bin
	mean   float64   // the level of a perfect plan
	bound  float64   // no plan has a lower peak
}

func newProblem(p Problem) *problem {
	pr := &problem{Problem: p, setsOf: make([][]int32, len(p.Weights))}
	heaviest := make([]float64, len(p.Sets))
	var load, weight float64
	for set, bins := range p.Sets {
		for _, bin := range bins {
			if pr.setsOf[bin] == nil {
				weight += p.Weights[bin]
			}
			pr.setsOf[bin] = append(pr.setsOf[bin], int32(set))
			heaviest[set] = max(heaviest[set], p.Weights[bin])
		}
	}
	for _, item := range p.Items {
		load += item.Load
		pr.bound = max(pr.bound, item.Load/heaviest[item.Set])
	}
	pr.mean = load / weight
	pr.bound = max(pr.bound, pr.mean)
	return pr
}

// layout is a bin for each item.
type layout struct {
	*problem
	bin  []int32   // by item
	load []float64 // by bin
}

func (p *problem) emptyLayout() *layout {
	return &layout{p, slices.Repeat([]int32{Unplaced}, len(p.Items)), make([]float64, len(p.Weights))}
}

// start leaves items at home, and gives each of the others, largest first, to the bin with the most room.
func (p *problem) start() *layout {
	l := p.emptyLayout()
	for i, item := range p.Items {
		if item.Home != Unplaced {
			l.move(int32(i), item.Home)
		}
	}
	rooms := newRooms(l, slices.Repeat([]float64{p.mean}, len(p.Sets)))
	for i, item := range p.Items {
		if item.Home == Unplaced {
			bin, _ := rooms.largest(item.Set)
			l.move(int32(i), bin)
		}
	}
	return l
}

func (l *layout) clone() *layout {
	return &layout{l.problem, slices.Clone(l.bin), slices.Clone(l.load)}
}

func (l *layout) move(item, to int32) {
	if from := l.bin[item]; from != Unplaced {
		l.load[from] -= l.Items[item].Load
	}
	l.bin[item] = to
	l.load[to] += l.Items[item].Load
}

func (l *layout) levelOf(bin int32) float64 { return l.load[bin] / l.Weights[bin] }

func (l *layout) peak() (peak float64) {
	for bin := range l.load {
		peak = max(peak, l.levelOf(int32(bin)))
	}
	return peak
}

// moves counts the items that had a home and are elsewhere.
func (l *layout) moves() (n int) {
	for i, item := range l.Items {
		if item.Home != Unplaced && item.Home != l.bin[i] {
			n++
		}
	}
	return n
}

func (l *layout) atHome() bool {
	return slices.EqualFunc(l.Items, l.bin, func(item Item, bin int32) bool { return item.Home == bin })
}

// contents lists each bin's items, largest first.
func (l *layout) contents() [][]int32 {
	counts := make([]int, len(l.load))
	for _, bin := range l.bin {
		counts[bin]++
	}
	contents, space := make([][]int32, len(l.load)), make([]int32, len(l.bin))
	for bin, n := range counts {
		contents[bin], space = space[:0:n], space[n:]
	}
	for i, bin := range l.bin {
		contents[bin] = append(contents[bin], int32(i))
	}
	return contents
}

// byLevel lists the bins from the highest level down.
func (l *layout) byLevel() []int32 {
	bins := make([]int32, len(l.load))
	for i := range bins {
		bins[i] = int32(i)
	}
	slices.SortFunc(bins, func(a, b int32) int { return cmp.Or(cmp.Compare(l.levelOf(b), l.levelOf(a)), cmp.Compare(a, b)) })
	return bins
}

func fewerMoves(a, b *layout) *layout {
	if a == nil || b != nil && b.moves() < a.moves() {
		return b
	}
	return a
}

func (l *layout) improve() *layout {
	for {
		if lower := l.lowerPeak(); lower != nil {
			l = lower
		} else if !l.level() {
			return l
		}
	}
}

// lowerPeak returns a layout whose peak is enough lower to be worth its moves, or nil.
func (l *layout) lowerPeak() *layout {
	peak := l.peak()
	if peak <= l.bound*slack || peak <= l.bound*tolerance && l.atHome() {
		return nil
	}
	// The first limit is the one that most often works. After it, bisect.
	best := l
	for low, high, limit := l.bound, peak, l.bound*slack; high > low*1.01 && high > l.bound*slack; limit = math.Sqrt(low * high) {
		if fitted := fewerMoves(l.fit(limit), l.descend(limit)); fitted != nil {
			best, high = fitted, min(fitted.peak(), limit)
		} else {
			low = limit
		}
	}
	if len(l.Items) <= searchItems {
		best = search(best)
	}
	if gain := peak / best.peak(); gain > tolerance || gain > slack && best.moves() <= l.moves() {
		return best
	}
	return nil
}
