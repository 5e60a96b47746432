package allocate

import "github.com/evenkeel/evenkeel/core/allocate/internal/flow"

// lot is the queues of one audience in one zone.
type lot struct {
	node  flow.Node
	zone  int32
	size  int
	rows  []stretch
	stays []stay
}

// stay is a member that held queues of a lot, and how many of those it keeps.
type stay struct {
	member, held, kept int32
	edge               flow.Edge
}

// tally counts a member's way through its queues of a lot.
type tally struct{ held, kept, credit int32 }

// countHeld enters in the tallies how many queues of l each member held, and returns those members.
// The caller clears the tallies again.
func (p *placer) countHeld(l *lot) []int32 {
	tallies, holders := p.tallies, p.holders[:0]
	for _, rows := range l.rows {
		for _, m := range p.previous[rows.from:rows.to] {
			if m == none {
				continue
			}
			if tallies[m].held++; tallies[m].held == 1 {
				holders = append(holders, m)
			}
		}
	}
	return holders
}

// keep leaves as many queues of l with each owner as its stay says, and returns the others.
// An owner gives up queues at even steps through its list, each owner from a different start, to keep topics mixed.
func (p *placer) keep(l *lot) []int32 {
	tallies, staying := p.tallies, 0
	for _, s := range l.stays {
		if s.kept > 0 {
			start := uint32(mix(uint64(s.member)<<32|uint64(l.node))) % uint32(s.held)
			tallies[s.member] = tally{held: s.held, kept: s.kept, credit: int32(start)}
			staying += int(s.kept)
		}
	}
	moving := make([]int32, 0, l.size-staying)
	for _, rows := range l.rows {
		owners := p.owner[rows.from:rows.to]
		for i, m := range p.previous[rows.from:rows.to] {
			if m != none && tallies[m].stays() {
				owners[i] = m
			} else {
				moving = append(moving, rows.from+int32(i))
			}
		}
	}
	for _, s := range l.stays {
		tallies[s.member] = tally{}
	}
	return moving
}

// stays is true for kept out of every held calls.
func (t *tally) stays() bool {
	if t.kept == t.held {
		return t.kept > 0
	}
	if t.credit += t.kept; t.credit < t.held {
		return false
	}
	t.credit -= t.held
	return true
}

// part is the number of queues that are due to a member or a node.
type part struct {
	to     int32
	queues int
}

// deal returns who gets each of a list of queues, which the parts add up to. Each part is taken at even steps through the
// list, so that a topic is spread over the members instead of filling one after another.
func deal(parts []part, queues int) []int32 {
	takers, turns := make([]int32, 0, queues), make([]int32, 0, queues)
	for _, p := range parts {
		for n := range int64(p.queues) {
			takers = append(takers, p.to)
			turns = append(turns, int32((2*n+1)*int64(queues)/int64(2*p.queues)))
		}
	}
	order := groupBy(turns, queues).items
	for i, turn := range order {
		order[i] = takers[turn]
	}
	return order
}
