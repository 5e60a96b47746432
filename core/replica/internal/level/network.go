package level

import "slices"

// node is what brokers and cells have in common.
type node struct {
	load  int32
	price int32
	// Nodes of different parts exchange nothing, because no best arrangement moves a unit between them.
	part int32
	// In the present pass, how many of the node's cells or units are known to lead nowhere.
	cursor int32
}

type broker struct {
	node
	limit int32 // the load above which it gives and below which it takes
	cells []*cell
}

func (b *broker) gives() bool { return b.load > b.limit }
func (b *broker) takes() bool { return b.load < b.limit }

// network evens out brokers' loads at the lowest cost, by the primal-dual method on a graph whose edges are never stored.
// Only moves that leave cost plus price unchanged are made. When no chain of such moves leads from a broker with too
// much to one with too little, the nodes that the chains do reach get a higher price.
//
// Two invariants make the result the cheapest. No allowed move lowers a unit's cost plus its cell's price. A cell that
// has a higher price than its broker is at its upper bound, and one with a lower price is at its lower bound.
type network struct {
	*Task
	brokers            []broker
	minPrice, maxPrice int32 // the range of the prices in the part being levelled
	parts              int32
	tiers              []tier

	search
}

// A tier is a set of brokers whose loads ended within 1 of each other.
type tier struct {
	brokers []int32
	low     int32
	// Brokers above this price hold low+1, and those below it hold low.
	cutoff int32
}

// nodes is a set of brokers and cells.
type nodes struct {
	brokers []int32
	cells   []*cell
}

func newNetwork(t *Task) *network {
	n := &network{Task: t, brokers: make([]broker, t.Brokers)}
	n.takers, n.targets = NewSet(t.Brokers), NewSet(t.Brokers)
	return n
}

func (n *network) reset() {
	for b := range n.brokers {
		n.brokers[b] = broker{cells: n.brokers[b].cells[:0]}
	}
	n.minPrice, n.maxPrice, n.parts, n.tiers = 0, 0, 0, n.tiers[:0]
}

func (n *network) add(g *group) {
	for _, c := range g.cells {
		b := &n.brokers[c.broker]
		b.cells, b.load = append(b.cells, c), b.load+c.load
		n.minPrice, n.maxPrice = min(n.minPrice, c.price), max(n.maxPrice, c.price)
	}
}

// level evens out the loads. If they end more than 1 apart, it also returns brokers that carry too much and can pass
// nothing to the others.
func (n *network) level() (tiers []tier, crowded []int32) {
	all := make([]int32, len(n.brokers))
	for b := range all {
		all[b] = int32(b)
	}
	crowded = n.levelPart(all)
	return n.tiers, crowded
}

// levelPart brings every load to the part's mean, rounded either way. Where some brokers cannot shed enough, it levels
// them and the rest apart.
func (n *network) levelPart(part []int32) (crowded []int32) {
	total := 0
	for _, b := range part {
		total += int(n.brokers[b].load)
	}
	mean, extra := int32(total/len(part)), total%len(part)
	for _, limit := range []int32{mean + int32(min(extra, 1)), mean} {
		for _, b := range part {
			n.brokers[b].limit = limit
		}
		for stuck := n.push(part); stuck != nil; stuck = n.push(part) {
			if !n.reachesTaker(part) {
				return n.split(part, n.visited.clone())
			}
			n.raise(stuck)
		}
	}
	for {
		cutoff, stuck := n.pushExtras(part, mean, extra)
		if stuck == nil {
			n.tiers = append(n.tiers, tier{part, mean, cutoff})
			return nil
		}
		n.raise(stuck)
	}
}

func (n *network) split(part []int32, crowded *nodes) []int32 {
	n.parts++
	for _, b := range crowded.brokers {
		n.brokers[b].part = n.parts
	}
	for _, c := range crowded.cells {
		c.part = n.parts
	}
	maxPrice := n.maxPrice
	n.levelPart(slices.DeleteFunc(part, func(b int32) bool { return n.brokers[b].part == n.parts }))
	n.maxPrice = maxPrice // a wide range of prices slows every pass
	n.levelPart(slices.Clone(crowded.brokers))
	return crowded.brokers
}

// pushExtras moves the units left over by the mean towards the highest-priced brokers, where keeping them saves most.
func (n *network) pushExtras(part []int32, mean int32, extra int) (cutoff int32, stuck *nodes) {
	prices := make([]int32, len(part))
	for i, b := range part {
		prices[i] = n.brokers[b].price
	}
	slices.Sort(prices)
	if extra == 0 {
		return prices[len(part)-1], nil
	}
	cutoff = prices[len(part)-extra]
	for _, lowest := range []int32{cutoff, cutoff + 1} {
		for _, b := range part {
			n.brokers[b].limit = mean
			if n.brokers[b].price >= lowest {
				n.brokers[b].limit++
			}
		}
		if stuck := n.push(part); stuck != nil {
			return cutoff, stuck
		}
	}
	return cutoff, nil
}

func (n *network) raise(stuck *nodes) {
	for _, b := range stuck.brokers {
		n.brokers[b].price++
		n.maxPrice = max(n.maxPrice, n.brokers[b].price)
	}
	for _, c := range stuck.cells {
		c.price++
		n.maxPrice = max(n.maxPrice, c.price)
	}
}

// push moves units from givers to takers at the present prices. It returns nil once either kind has run out, and
// otherwise the nodes that the remaining givers can reach.
func (n *network) push(part []int32) (stuck *nodes) {
	gives := func(b int32) bool { return n.brokers[b].gives() }
	takes := func(b int32) bool { return n.brokers[b].takes() }
	mode := moveAny
	if n.Preferred != nil {
		mode = keepPreferred
	}
	for slices.ContainsFunc(part, gives) && slices.ContainsFunc(part, takes) {
		switch {
		case n.runPass(part, mode):
		case mode == keepPreferred && n.sparedUnit:
			mode = moveAny
		default:
			return n.visited.clone()
		}
	}
	return nil
}

// reachesTaker reports whether any chain of allowed moves, whatever its cost, leads from a giver to a taker.
func (n *network) reachesTaker(part []int32) bool { return n.runPass(part, probe) }

func (s *nodes) clone() *nodes { return &nodes{slices.Clone(s.brokers), slices.Clone(s.cells)} }
