package level

import "slices"

type mode int

const (
	moveAny       mode = iota
	keepPreferred      // leave the task's preferred units where they are
	probe              // ignore prices and costs, and move nothing
)

// search is the state of one pass of depth-first searches for chains of moves.
//
// A node is open unless it is on the present chain, or has led nowhere in this pass. That can overlook a chain once
// others have moved units, so only a pass that moves nothing proves that there is none.
type search struct {
	pass       int
	mode       mode
	part       int32
	takers     Set
	takersLeft int
	sparedUnit bool  // keepPreferred made a difference
	visited    nodes // complete only if the pass moved nothing

	openBrokers []uint64 // see openSet
	arena       []uint64 // backs the open sets
	targets     Set      // scratch space
}

// runPass reports whether it found a chain from a giver to a taker.
func (n *network) runPass(part []int32, mode mode) (found bool) {
	n.pass++
	n.mode, n.part, n.takersLeft, n.sparedUnit = mode, n.brokers[part[0]].part, 0, false
	n.visited, n.arena = nodes{n.visited.brokers[:0], n.visited.cells[:0]}, n.arena[:0]
	n.openBrokers = n.newOpenSets()
	clear(n.takers)
	for _, id := range part {
		b := &n.brokers[id]
		if b.cursor = 0; b.gives() {
			n.visited.brokers = append(n.visited.brokers, id)
			continue
		}
		n.openSet(n.openBrokers, b.price).Add(id)
		if b.takes() {
			n.takers.Add(id)
			n.takersLeft++
		}
	}
	// Givers take turns, so that each taker receives from many.
	for givers := slices.Clone(n.visited.brokers); len(givers) > 0; {
		givers = slices.DeleteFunc(givers, func(id int32) bool {
			if n.takersLeft == 0 || found && mode == probe || !n.shedBroker(id) {
				return true
			}
			found = true
			if mode != probe {
				n.brokers[id].load--
			}
			return !n.brokers[id].gives()
		})
	}
	return found
}

// newOpenSets returns an empty set of brokers for each price.
func (n *network) newOpenSets() []uint64 {
	size := int(n.maxPrice-n.minPrice+1) * len(n.takers)
	if len(n.arena)+size > cap(n.arena) {
		n.arena = make([]uint64, 0, 2*cap(n.arena)+size)
	}
	sets := n.arena[len(n.arena):][:size]
	n.arena = n.arena[:len(n.arena)+size]
	clear(sets)
	return sets
}

// openSet picks, from the result of newOpenSets, the set for one price.
func (n *network) openSet(sets []uint64, price int32) Set {
	if n.mode == probe {
		price = n.minPrice
	}
	return sets[int(price-n.minPrice)*len(n.takers):][:len(n.takers)]
}

// openCells returns the brokers on which the group has an open cell of the given price.
func (n *network) openCells(g *group, price int32) Set {
	if g.pass != n.pass {
		g.pass, g.open = n.pass, n.newOpenSets()
		for _, c := range g.cells {
			if c.cursor = 0; c.part == n.part {
				n.openSet(g.open, c.price).Add(c.broker)
			}
		}
	}
	return n.openSet(g.open, price)
}

// linked reports whether a cell's load may change together with its broker's.
func (n *network) linked(c *cell) bool {
	return n.mode == probe || c.price == n.brokers[c.broker].price
}

// shedBroker sends one unit from any of a broker's cells to a taker. The caller accounts for the broker's load.
func (n *network) shedBroker(id int32) bool {
	for b := &n.brokers[id]; int(b.cursor) < len(b.cells); b.cursor++ {
		// Alternate passes start from the far end, whose cells the pass before may not have got to.
		c := b.cells[b.cursor]
		if n.pass%2 == 0 {
			c = b.cells[len(b.cells)-1-int(b.cursor)]
		}
		if len(c.units) == 0 || !n.linked(c) || c.load <= c.group.low || c.part != n.part || !n.openCells(c.group, c.price).Has(id) {
			continue
		}
		if n.closeCell(c); n.shedCell(c) {
			n.reopenCell(c, -1)
			return true
		}
	}
	return false
}

// shedCell sends one of a cell's units on to a taker. The caller accounts for the cell's load.
func (n *network) shedCell(c *cell) bool {
	for ; int(c.cursor) < len(c.units); c.cursor++ {
		unit := c.units[c.cursor]
		if n.mode == keepPreferred && n.Preferred(unit) {
			n.sparedUnit = true
			continue
		}
		for to := n.target(c, unit); to != Nowhere; to = n.target(c, unit) {
			// The unit moves first, so that the rules judge the rest of the chain with it in its new place.
			n.At[unit] = to
			arrived := n.enter(c.group, to)
			if !arrived || n.mode == probe {
				n.At[unit] = c.broker
			} else {
				last := len(c.units) - 1
				c.units[c.cursor], c.units = c.units[last], c.units[:last]
				into := c.group.cell(to)
				into.units = append(into.units, unit)
			}
			if arrived {
				return true
			}
		}
	}
	return false
}

// enter finds room for one more unit of the group on a broker. If there is none, it leaves that place closed.
func (n *network) enter(g *group, id int32) bool {
	b, c := &n.brokers[id], g.cell(id)
	if c == nil {
		if !n.absorb(id) {
			return false
		}
		if n.mode != probe {
			c = &cell{node: node{price: b.price, part: b.part}, group: g, broker: id}
			g.cells, b.cells = slices.Insert(g.cells, g.occupied.rank(id), c), append(b.cells, c)
			g.occupied.Add(id)
			n.reopenCell(c, +1)
		}
		return true
	}
	switch n.closeCell(c); {
	case c.load < g.high && b.part == n.part && n.linked(c) && n.openSet(n.openBrokers, b.price).Has(id) && n.absorb(id):
		n.reopenCell(c, +1)
	case n.shedCell(c):
		n.reopenCell(c, 0)
	default:
		return false
	}
	return true
}

// absorb adds a unit to a broker that takes one, or that can shed another.
func (n *network) absorb(id int32) bool {
	b := &n.brokers[id]
	if b.takes() {
		if n.mode == probe {
			return true
		}
		if b.load++; !b.takes() {
			n.takers.Remove(id)
			n.takersLeft--
		}
		return true
	}
	open := n.openSet(n.openBrokers, b.price)
	open.Remove(id)
	if !n.shedBroker(id) {
		n.visited.brokers = append(n.visited.brokers, id)
		return false
	}
	open.Add(id)
	return true
}

func (n *network) closeCell(c *cell) {
	n.openCells(c.group, c.price).Remove(c.broker)
	n.visited.cells = append(n.visited.cells, c)
}

// reopenCell ends a chain that went through the cell and changed its load.
func (n *network) reopenCell(c *cell, change int32) {
	n.visited.cells = n.visited.cells[:0] // the pass has found a chain, so the list is of no use
	if n.mode != probe {
		c.load += change
		n.openCells(c.group, c.price).Add(c.broker)
	}
}

// target returns an open place to which the unit may move at no change of cost plus price, or Nowhere.
func (n *network) target(from *cell, unit int32) int32 {
	price := from.price
	if n.mode != probe {
		homes := n.Rules.Homes(unit)
		if !slices.Contains(homes, from.broker) {
			price++
		}
		if price <= n.maxPrice {
			open := n.openPlaces(from.group, price)
			for _, home := range homes {
				if home != Nowhere && open.Has(home) && n.Rules.Allows(unit, home) {
					return home
				}
			}
		}
		// Any other broker costs 1, so its price must be lower by 1. By the invariant, no home of that price is allowed.
		if price--; price < n.minPrice {
			return Nowhere
		}
	}
	open := n.openPlaces(from.group, price)
	if to := n.Rules.Find(unit, open, n.takers); to != Nowhere {
		return to
	}
	return n.Rules.Find(unit, open, open)
}

// openPlaces returns the brokers on which the group may gain a unit at the given price. The result is valid until the
// next call. Where the group has no cell, the broker stands in for it.
func (n *network) openPlaces(g *group, price int32) Set {
	cells, brokers := n.openCells(g, price), n.openSet(n.openBrokers, price)
	for w := range n.targets {
		n.targets[w] = cells[w] | brokers[w]&g.brokers[w]&^g.occupied[w]
	}
	return n.targets
}
