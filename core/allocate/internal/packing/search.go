package packing

const (
	// searchItems is the most items for which a search is tried. With few items to a bin the heuristic is at its worst.
	searchItems = 48
	// searchSteps bounds one search, at a few milliseconds. It is enough to finish with a dozen items.
	searchSteps = 200_000
)

// search looks, by branch and bound, for the lowest peak, and then for the fewest moves within slack of it.
// It returns best if it finds nothing better.
func search(best *layout) *layout {
	const finer = 1.001 // ties and rounding errors are no gain
	s := searcher{layout: best.emptyLayout(), limit: best.peak() / finer, mostMoves: len(best.bin)}
	s.run(func() { best, s.limit = s.clone(), s.peak()/finer })

	s.limit, s.mostMoves = best.peak()*slack, best.moves()-1
	s.run(func() { best, s.mostMoves = s.clone(), s.moves()-1 })
	return best
}

type searcher struct {
	*layout
	limit     float64 // on every level
	mostMoves int
	steps     int    // left
	found     func() // tightens limit or mostMoves
}

func (s *searcher) run(found func()) {
	s.steps, s.found = searchSteps, found
	s.place(0, 0)
}

// place tries each bin for item and the items after it, the home first.
func (s *searcher) place(item, moves int) {
	if item == len(s.Items) {
		if s.peak() <= s.limit {
			s.found()
		}
		return
	}
	home := s.Items[item].Home
	if home != Unplaced {
		s.try(item, home, moves)
		moves++
	}
	for _, bin := range s.Sets[s.Items[item].Set] {
		if bin != home {
			s.try(item, bin, moves)
		}
	}
}

func (s *searcher) try(item int, bin int32, moves int) {
	before := s.load[bin]
	after := before + s.Items[item].Load
	if s.steps--; s.steps < 0 || moves > s.mostMoves || s.limit < s.bound || after > s.limit*s.Weights[bin] {
		return
	}
	s.bin[item], s.load[bin] = bin, after
	s.place(item+1, moves)
	s.load[bin] = before
}
