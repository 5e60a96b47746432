// Package level spreads units, such as replicas or leaderships, over brokers. In order of priority, it makes each topic
// as even as the rules allow, makes the brokers' totals as even as that allows, and pays the lowest cost.
//
// This is a minimum-cost flow, so the result is exact. It is solved in two steps. Each topic is levelled alone, which
// leaves every broker with a count that may go up or down by one at no loss of evenness. Then the totals are levelled
// within that slack.
package level

import (
	"cmp"
	"math"
	"math/rand/v2"
	"slices"
)

// Rules says where units may go.
type Rules interface {
	// Homes lists the brokers on which the unit costs nothing; on any other it costs 1. It may contain Nowhere.
	Homes(unit int32) []int32
	// Allows reports whether the unit may move to one of its homes, all other units staying put.
	Allows(unit, home int32) bool
	// Find returns a broker that is in both sets and to which the unit may move, or Nowhere.
	Find(unit int32, among, and Set) int32
}

// Task is a set of units to level.
type Task struct {
	Rules   Rules
	Brokers int
	// At holds the broker of each unit. Each unit must start out as cheap as the rules allow.
	At []int32
	// Topics holds the first unit of each topic, and one more for the end of the last.
	Topics []int32

	// The rest is optional.

	// Outside lists, by topic, the broker of each unit that counts towards the topic but is not in At.
	Outside [][]int32
	// Base is the load, by broker, that counts towards the totals only.
	Base []int
	// Fixed reports the units that stay put.
	Fixed func(unit int32) bool
	// Preferred reports the units that move only if moving others does not do.
	Preferred func(unit int32) bool
	// AlwaysEven reports the topics that no move can make uneven, which saves time if there are many.
	AlwaysEven func(topic int) bool
	// SkipTotals levels each topic and nothing more.
	SkipTotals bool
}

// Result describes a levelled task.
type Result struct {
	// Sums of squared loads, of each topic on each broker and of the totals: the lower, the more even.
	TopicSkew, TotalSkew int64
	// Crowded holds brokers whose totals are above their share and cannot be passed on. It is nil if the totals are
	// within 1.
	Crowded Set
	// Uneven is set if the loads of any topic, or the totals, are more than 1 apart.
	Uneven bool
}

// NewRandom has a fixed seed: choices should be scattered, and the same on every run.
func NewRandom() *rand.Rand { return rand.New(rand.NewPCG(1, 2)) }

// A cell holds the units of one topic on one broker.
type cell struct {
	node
	group  *group
	broker int32
	units  []int32 // those that may move
}

// A group is the cells of one topic between which units may move.
type group struct {
	low, high int32 // bounds on each cell's load
	brokers   Set   // where its units may go
	// A broker gets a cell with its first unit, so that many small topics on many brokers take little memory.
	occupied Set
	cells    []*cell // by ascending broker

	pass int      // the pass for which open was built
	open []uint64 // see network.openSet
}

// cell returns nil if the broker has none.
func (g *group) cell(b int32) *cell {
	if !g.occupied.Has(b) {
		return nil
	}
	return g.cells[g.occupied.rank(b)]
}

// Level rearranges t.At.
func Level(t Task) Result {
	l := &leveller{
		Task: t, topic: newNetwork(&t), totals: newNetwork(&t),
		all: FullSet(t.Brokers), random: NewRandom(),
		cellOf: make([]*cell, t.Brokers), loads: make([]int32, t.Brokers), sizes: make([]int32, t.Brokers),
	}
	var pooled []int
	for topic := range len(t.Topics) - 1 {
		if t.AlwaysEven != nil && t.AlwaysEven(topic) {
			pooled = append(pooled, topic)
		} else {
			l.levelTopic(l.gather(topic))
		}
	}
	pool := l.gather(pooled...)
	l.totals.add(pool)
	for b, n := range t.Base {
		l.totals.brokers[b].load += int32(n)
	}
	if !t.SkipTotals {
		if _, crowded := l.totals.level(); crowded != nil {
			l.result.Crowded, l.result.Uneven = l.setOf(crowded), true
		}
	}
	for _, b := range l.totals.brokers {
		l.result.TotalSkew += int64(b.load) * int64(b.load)
		for _, c := range b.cells {
			if c.group != pool {
				l.result.TopicSkew += int64(c.load) * int64(c.load)
			}
		}
	}
	return l.result
}

type leveller struct {
	Task
	topic, totals *network // of the first step, used again for each topic, and of the second
	result        Result

	all    Set
	random *rand.Rand

	// Scratch space for gather. All but the last are by broker.
	cellOf       []*cell
	loads, sizes []int32
	movable      []int32
}

// gather makes one group, with no bounds, of the topics' units.
func (l *leveller) gather(topics ...int) *group {
	g := &group{low: math.MinInt32, high: math.MaxInt32, brokers: l.all, occupied: NewSet(l.Brokers)}
	movable, occupied := l.movable[:0], 0
	count := func(b int32) {
		if l.loads[b]++; l.loads[b] == 1 {
			g.occupied.Add(b)
			occupied++
		}
	}
	for _, topic := range topics {
		for unit := l.Topics[topic]; unit < l.Topics[topic+1]; unit++ {
			if count(l.At[unit]); l.Fixed == nil || !l.Fixed(unit) {
				movable = append(movable, unit)
				l.sizes[l.At[unit]]++
			}
		}
		if l.Outside != nil {
			for _, b := range l.Outside[topic] {
				count(b)
			}
		}
	}
	// One allocation for the cells and one for their units, because a cluster can have millions of both.
	cells, units := make([]cell, occupied), make([]int32, len(movable))
	g.cells = make([]*cell, 0, occupied)
	for b := g.occupied.NextShared(l.all, 0); b != Nowhere; b = g.occupied.NextShared(l.all, b+1) {
		c := &cells[len(g.cells)]
		*c = cell{node: node{load: l.loads[b]}, group: g, broker: b, units: units[:0:l.sizes[b]]}
		g.cells, l.cellOf[b], units = append(g.cells, c), c, units[l.sizes[b]:]
		l.loads[b], l.sizes[b] = 0, 0
	}
	for _, unit := range movable {
		c := l.cellOf[l.At[unit]]
		c.units = append(c.units, unit)
	}
	l.movable = movable
	// Taken in order, all moves would fall on the first partitions.
	for _, c := range g.cells {
		l.random.Shuffle(len(c.units), func(i, j int) { c.units[i], c.units[j] = c.units[j], c.units[i] })
	}
	return g
}

// levelTopic levels one topic, and hands its cells to the second step with the bounds that keep it level.
func (l *leveller) levelTopic(g *group) {
	least, most := int32(math.MaxInt32), int32(0)
	for _, c := range g.cells {
		least, most = min(least, c.load), max(most, c.load)
	}
	if len(g.cells) < l.Brokers {
		least = 0
	}
	if most <= least+1 {
		g.low, g.high = least, least+1
		l.totals.add(g)
		return
	}

	l.topic.reset()
	l.topic.add(g)
	tiers, crowded := l.topic.level()
	l.result.Uneven = l.result.Uneven || crowded != nil
	for _, tier := range tiers {
		part := &group{low: tier.low, high: tier.low + 1, brokers: l.all, occupied: NewSet(l.Brokers)}
		if len(tiers) > 1 {
			part.brokers = l.setOf(tier.brokers)
		}
		for _, b := range tier.brokers {
			if c := g.cell(b); c != nil && c.load > 0 {
				// The totals start at price 0, where a cell may hold an extra unit or not.
				c.group, c.node = part, node{load: c.load, price: c.price - tier.cutoff}
				part.cells = append(part.cells, c)
				part.occupied.Add(b)
			}
		}
		slices.SortFunc(part.cells, func(a, b *cell) int { return cmp.Compare(a.broker, b.broker) })
		l.totals.add(part)
	}
}

func (l *leveller) setOf(brokers []int32) Set {
	s := NewSet(l.Brokers)
	for _, b := range brokers {
		s.Add(b)
	}
	return s
}
