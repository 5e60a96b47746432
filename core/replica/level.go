package replica

import (
	"math/rand/v2"
	"slices"
)

// rules says where the units of a leveller, which are replicas or leaderships, may go.
type rules interface {
	// homes lists the brokers on which the unit costs nothing; on any other it costs 1. It may contain nowhere.
	homes(unit int32) []int32
	// allows reports whether the unit may move to the broker, all others staying put.
	allows(unit, broker int32) bool
	// find returns a broker that is in both sets and that allows would accept, or nowhere.
	find(unit int32, among, and brokerSet) int32
}

// task is a set of units to level.
type task struct {
	rules rules
	at    []int32 // by unit: its broker. Each unit must start out as cheap as the rules allow.
	base  []int   // by broker: the load that it has besides these units
	// fixed, if set, reports the units that stay put.
	fixed func(unit int32) bool

	// Two optional hints, each of which saves searching through every unit in vain.
	settled bool    // every move that is allowed at the start costs 1
	walls   []int32 // ascending broker indices, from 0 to the number of brokers, that no move can cross
}

// leveller moves units between brokers until the loads are as even as the rules allow, at the lowest total cost.
//
// This is a minimum-cost flow, solved by the primal-dual method on a graph of brokers whose edges are never stored.
// Each broker has a price, and only moves that leave cost plus price unchanged are made. When no chain of such moves
// leads from a broker with too much to one with too little, the brokers that the chains do reach become dearer.
type leveller struct {
	task
	held [][]int32 // by broker: its movable units
	load []int     // by broker: its units, and the load that it had beforehand

	// Invariant: no allowed move within a group lowers a unit's cost plus its broker's price. So no cheaper arrangement
	// has the same loads.
	price   []int
	byPrice []brokerSet // element i holds the brokers of price i-1

	// The state of one push.
	limit  []int       // by broker: the load above which it gives and below which it takes
	layers []brokerSet // brokers by the number of moves that reach them, less those found to be dead ends
	cursor []int       // by broker: how many of its units are known to have no move
}

// level rearranges t.at and returns the loads, base included. Where they are more than 1 apart between two walls, it
// also returns brokers that carry more than their share and cannot pass any unit to the others.
func level(t task) (load []int, crowded brokerSet) {
	at, brokers := t.at, len(t.base)
	l := &leveller{
		task: t, held: make([][]int32, brokers), load: make([]int, brokers),
		price: make([]int, brokers), byPrice: []brokerSet{newBrokerSet(brokers), newBrokerSet(brokers)},
		limit: make([]int, brokers), cursor: make([]int, brokers),
	}
	for _, b := range at {
		l.load[b]++
	}
	all := make([]int32, brokers)
	for b := range all {
		all[b] = int32(b)
		l.byPrice[1].add(int32(b))
		l.held[b] = make([]int32, 0, max(l.load[b], len(at)/brokers+1))
	}
	for b, n := range t.base {
		l.load[b] += n
	}
	for unit, b := range at {
		if t.fixed == nil || !t.fixed(int32(unit)) {
			l.held[b] = append(l.held[b], int32(unit))
		}
	}
	// Taken in order, all moves would fall on the first partitions, and so on the first topics of a joined layout.
	random := newRandom()
	for _, units := range l.held {
		random.Shuffle(len(units), func(i, j int) { units[i], units[j] = units[j], units[i] })
	}
	if t.walls == nil {
		t.walls = []int32{0, int32(brokers)}
	}
	for i := range t.walls[1:] {
		l.settled = t.settled
		if set := l.levelGroup(all[t.walls[i]:t.walls[i+1]]); set != nil {
			crowded = set
		}
	}
	return l.load, crowded
}

// newRandom has a fixed seed: choices should be scattered, and the same on every run.
func newRandom() *rand.Rand { return rand.New(rand.NewPCG(1, 2)) }

// levelGroup brings every load to the group's mean, rounded either way. Where a crowded part of the group cannot shed
// enough, no best arrangement moves anything between it and the rest, so the two are levelled apart.
func (l *leveller) levelGroup(group []int32) (crowded brokerSet) {
	total := 0
	for _, b := range group {
		total += l.load[b]
	}
	mean, extra := total/len(group), total%len(group)
	for _, limit := range []int{mean + min(extra, 1), mean} {
		for _, b := range group {
			l.limit[b] = limit
		}
		for stuck := l.push(group); stuck != nil; stuck = l.push(group) {
			if reached, found := l.search(group, false); !found {
				l.levelGroup(slices.DeleteFunc(slices.Clone(group), reached.has))
				l.levelGroup(slices.DeleteFunc(group, func(b int32) bool { return !reached.has(b) }))
				return reached
			}
			l.raise(group, stuck)
		}
	}
	for extra > 0 {
		stuck := l.pushExtras(group, mean, extra)
		if stuck == nil {
			break
		}
		l.raise(group, stuck)
	}
	return nil
}

// pushExtras moves the units left over by the mean towards the dearest brokers, where keeping them saves most.
// Brokers at the cut-off price may hold one or not.
func (l *leveller) pushExtras(group []int32, mean, extra int) (stuck brokerSet) {
	prices := make([]int, len(group))
	for i, b := range group {
		prices[i] = l.price[b]
	}
	slices.Sort(prices)
	cutoff := prices[len(group)-extra]
	for _, lowest := range []int{cutoff, cutoff + 1} {
		for _, b := range group {
			l.limit[b] = mean
			if l.price[b] >= lowest {
				l.limit[b]++
			}
		}
		if stuck := l.push(group); stuck != nil {
			return stuck
		}
	}
	return nil
}

func (l *leveller) raise(group []int32, stuck brokerSet) {
	for _, b := range group {
		if !stuck.has(b) {
			continue
		}
		l.byPrice[l.price[b]+1].remove(b)
		l.price[b]++
		if l.price[b]+1 == len(l.byPrice) {
			l.byPrice = append(l.byPrice, newBrokerSet(len(l.load)))
		}
		l.byPrice[l.price[b]+1].add(b)
	}
}

func (l *leveller) gives(b int32) bool { return l.load[b] > l.limit[b] }
func (l *leveller) takes(b int32) bool { return l.load[b] < l.limit[b] }

// push moves units from givers to takers at the present prices. It returns nil once either kind has run out, and
// otherwise the brokers that the remaining givers can reach.
func (l *leveller) push(group []int32) (stuck brokerSet) {
	for slices.ContainsFunc(group, l.gives) && slices.ContainsFunc(group, l.takes) {
		reached, found := l.search(group, true)
		if !found {
			return reached
		}
		clear(l.cursor)
		// Givers take turns, so that each taker receives from many.
		for givers := slices.Clone(group); len(givers) > 0; {
			givers = slices.DeleteFunc(givers, func(b int32) bool { return !l.gives(b) || !l.shed(b, 0) })
		}
	}
	return nil
}

// search fills layers, breadth first from the givers, and reports whether it found a taker. If not, reached is
// complete. Unless priced, it follows every allowed move.
func (l *leveller) search(group []int32, priced bool) (reached brokerSet, found bool) {
	reached, unseen := newBrokerSet(len(l.load)), newBrokerSet(len(l.load))
	var frontier []int32
	takers := 0
	for _, b := range group {
		if l.gives(b) {
			reached.add(b)
			frontier = append(frontier, b)
			continue
		}
		unseen.add(b)
		if l.takes(b) {
			takers++
		}
	}
	if l.settled && priced {
		l.settled = false // prices are about to differ
		return reached, false
	}
	for l.layers = l.layers[:0]; len(frontier) > 0; {
		layer := newBrokerSet(len(l.load))
		l.layers = append(l.layers, layer)
		var next []int32
		for _, from := range frontier {
			for _, unit := range l.held[from] {
				for to := l.target(unit, unseen, priced); to != nowhere; to = l.target(unit, unseen, priced) {
					unseen.remove(to)
					reached.add(to)
					layer.add(to)
					if !l.takes(to) {
						next = append(next, to)
						continue
					}
					found = true
					if takers--; takers == 0 || !priced {
						return reached, true
					}
				}
			}
		}
		frontier = next
	}
	return reached, found
}

// shed moves one unit from a broker into the given layer, first making room there if it must.
func (l *leveller) shed(from int32, depth int) bool {
	if depth == len(l.layers) {
		return false
	}
	for l.cursor[from] < len(l.held[from]) {
		units := l.held[from]
		unit := units[l.cursor[from]]
		switch to := l.target(unit, l.layers[depth], true); {
		case to == nowhere:
			l.cursor[from]++
		case l.takes(to) || l.shed(to, depth+1) && l.rules.allows(unit, to):
			units[l.cursor[from]] = units[len(units)-1]
			l.held[from] = units[:len(units)-1]
			l.held[to] = append(l.held[to], unit)
			l.at[unit] = to
			l.load[from]--
			l.load[to]++
			return true
		default:
			l.layers[depth].remove(to)
		}
	}
	return false
}

// target returns a broker among the given ones to which the unit may move, or nowhere.
func (l *leveller) target(unit int32, among brokerSet, priced bool) int32 {
	if !priced {
		return l.rules.find(unit, among, among)
	}
	from, homes := l.at[unit], l.rules.homes(unit)
	paid := l.price[from]
	if !slices.Contains(homes, from) {
		paid++
	}
	for _, home := range homes {
		if home != nowhere && among.has(home) && l.price[home] == paid && l.rules.allows(unit, home) {
			return home
		}
	}
	// Any other broker costs 1, so its price must be paid-1. By the invariant, no home of that price is allowed.
	return l.rules.find(unit, among, l.byPrice[paid])
}
