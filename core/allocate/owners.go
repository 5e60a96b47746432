package allocate

import "slices"

// tally picks which of the queues that a member held in a batch it keeps, spread evenly as in Bresenham's algorithm.
type tally struct{ held, kept, credit int32 }

// countHeld leaves the rows with their previous owners, where those still subscribe. It enters in the tallies how many
// each has, and returns those members, until the next call. The caller clears the tallies again.
func (p *placer) countHeld(rows []int32) []int32 {
	holders, previous, owner, tallies, subscribes := p.holders[:0], p.previous, p.owner, p.tallies, p.subscribes
	for _, row := range rows {
		if m := previous[row]; m != none && subscribes[m] {
			owner[row] = m
			if tallies[m].held++; tallies[m].held == 1 {
				holders = append(holders, m)
			}
		}
	}
	p.holders = holders
	return holders
}

// settle turns the flow into owners. A topic's batch of no zone comes last, since the others pass rows on to it.
func (p *placer) settle() {
	for i := range p.topics {
		var passedOn []int32
		for _, b := range p.topics[i].batches[1:] {
			passedOn = append(passedOn, p.settleBatch(b, nil)...)
		}
		p.settleBatch(p.topics[i].batches[0], passedOn)
	}
}

// settleBatch gives out the rows of b and those passed on to it, and returns the rows that it passes on.
func (p *placer) settleBatch(b batch, moving []int32) []int32 {
	var parts []part
	givers := p.holders[:0]
	for e, units := range p.net.Flows(b.node) {
		switch l := &p.links[e]; {
		case units < l.held:
			p.tallies[l.member], givers = newTally(l.member, b.node-int32(len(p.quotas)), l.held, units), append(givers, l.member)
		case units > l.held:
			parts = append(parts, part{l.member, int(units - l.held)})
		}
	}
	if parts == nil {
		return nil
	}
	owner, tallies := p.owner, p.tallies
	for _, row := range b.rows {
		if m := owner[row]; m == none || !tallies[m].stays() {
			moving = push(moving, row)
		}
	}
	for _, m := range givers {
		tallies[m] = tally{}
	}
	for n, m := range interleave(parts, len(moving)) {
		owner[moving[n]] = m
	}
	return slices.DeleteFunc(moving, func(row int32) bool { return owner[row] != none })
}

// newTally has a member give up queues at even steps through its list, and each member from a different start.
func newTally(member, salt, held, kept int32) tally {
	return tally{held: held, kept: kept, credit: int32(uint32(mix(uint64(member)<<32|uint64(salt))) % uint32(held))}
}

// stays is true for kept out of every held calls, and always for the zero tally.
func (t *tally) stays() bool {
	if t.kept == t.held {
		return true
	}
	if t.credit += t.kept; t.credit < t.held {
		return false
	}
	t.credit -= t.held
	return true
}

// part is the number of queues that are due to a member.
type part struct {
	to     int32
	queues int
}

// interleave returns who gets each of a list of queues, which the parts add up to. Each part is taken at even steps
// through the list, so that neighbours, which are often on one broker or equally busy, go to different members.
func interleave(parts []part, queues int) []int32 {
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
