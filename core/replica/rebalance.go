package replica

import (
	"fmt"
	"slices"
)

// Rebalance spreads the current layout over the given brokers. A broker that the layout names and the list does not is
// drained, so list brokers that are only down. In order of priority, the result has:
//
//  1. each partition's replicas, as many as before, on distinct brokers and on as many racks as possible;
//  2. replica counts as even as the racks allow, which is within 1 without racks;
//  3. leader counts as even as that allows;
//  4. the fewest replicas copied.
//
// A layout that meets the first three comes back unchanged. The order of brokers does not matter.
//
// With unequal racks or mixed replication factors, evening out the leaders can need copies of its own. The search for
// those is bounded: a large layout of that kind may get more copies than it needs, and with racks, leaders that are
// even only within each rack.
func Rebalance(brokers []Broker, current Layout) (Layout, error) {
	c, err := newCluster(brokers)
	if err != nil {
		return nil, err
	}
	if err := current.Validate(); err != nil {
		return nil, err
	}
	for p, ids := range current {
		if len(ids) > len(brokers) {
			return nil, fmt.Errorf("replica: partition %d has %d replicas, more than the %d brokers", p, len(ids), len(brokers))
		}
	}
	pr := newProblem(c, current)
	root := pr.solve(constraints{})
	return pr.layout(pr.searchLeaders(root, pr.spreadLeaders(root))), nil
}

// Place lays out new partitions so that the brokers' replica counts, with the existing layouts included, are as even
// as the racks allow. Leader counts are then as even as the chosen replicas allow. It starts from [Classic] and changes
// what the load calls for.
//
// A broker far below the others gets a replica of every new partition and may lead them all. Existing replicas on
// brokers that are not listed are ignored. The order of brokers does not matter.
func Place(brokers []Broker, spec Spec, existing ...Layout) (Layout, error) {
	c, err := newCluster(brokers)
	if err != nil {
		return nil, err
	}
	if err := spec.validate(len(brokers)); err != nil {
		return nil, err
	}
	replicas, leaders := make([]int, len(brokers)), make([]int, len(brokers))
	partitions := 0
	for i, layout := range existing {
		if err := layout.Validate(); err != nil {
			return nil, fmt.Errorf("%w, in existing layout %d", err, i)
		}
		for _, ids := range layout {
			for _, id := range ids {
				if b := c.indexOf(id); b != nowhere {
					replicas[b]++
				}
			}
			if b := c.indexOf(ids[0]); b != nowhere {
				leaders[b]++
			}
		}
		partitions += len(layout)
	}
	// Carrying the stagger on keeps a run of small topics from pairing up the same brokers.
	spec.StartIndex = spec.StartIndex%maxReplicas + partitions/len(brokers)
	start, err := Classic(c.brokers, spec)
	if err != nil {
		return nil, err
	}
	pr := newProblem(c, start)
	pr.baseReplicas, pr.baseLeaders = replicas, leaders
	return pr.layout(pr.spreadLeaders(pr.solve(constraints{}))), nil
}

// problem is a layout to even out, in broker indices.
type problem struct {
	*cluster
	current table // a replica on a broker that has left holds nowhere
	// By broker: load from outside the layout.
	baseReplicas, baseLeaders []int

	rackSeen []bool // scratch space
}

func newProblem(c *cluster, layout Layout) *problem {
	shape := newShape(layout)
	at := make([]int32, 0, shape.first(shape.partitions))
	for _, ids := range layout {
		for _, id := range ids {
			at = append(at, c.indexOf(id))
		}
	}
	return &problem{
		cluster: c, current: table{shape, at}, rackSeen: make([]bool, c.racks),
		baseReplicas: make([]int, len(c.brokers)), baseLeaders: make([]int, len(c.brokers)),
	}
}

// solution is an arrangement of replicas, with the best leaders for it.
type solution struct {
	placed  table
	leaders []int32 // by partition
	// Sums of squared loads: the lower, the more even.
	replicaSkew, leaderSkew int64
	copies                  int
	// Brokers that lead too much, and hold every replica of what they lead. Nil if leader counts are within 1.
	crowded brokerSet
}

// solve evens out the replicas with the fewest copies, then the leaders with the fewest changes.
func (pr *problem) solve(c constraints) *solution {
	r := pr.keepWhatFits(c)
	r.fill()
	s := &solution{placed: r.placed, leaders: make([]int32, pr.current.partitions)}
	replicas := task{rules: r, at: s.placed.at, base: pr.baseReplicas, settled: slices.Equal(s.placed.at, pr.current.at)}
	if c.pins != nil {
		replicas.fixed = func(slot int32) bool { return s.placed.at[slot] == c.pins[s.placed.partition(slot)] }
	}
	if int(s.placed.width) == pr.racks { // each rack has one replica of everything
		replicas.walls = pr.rackStart
	}
	load, _ := level(replicas)
	s.replicaSkew = sumOfSquares(load)

	leaders := task{rules: &leaderRules{pr.current, s.placed}, at: s.leaders, base: pr.baseLeaders, settled: true}
	for p := range s.placed.partitions {
		was, row := pr.current.row(p), s.placed.row(p)
		s.copies += alignRow(row, was)
		s.leaders[p] = row[0]
		leaders.settled = leaders.settled && row[0] == was[0]
	}
	load, crowded := level(leaders)
	s.leaderSkew, s.crowded = sumOfSquares(load), crowded
	return s
}

// keepWhatFits keeps as many replicas as a valid partition can, and leaves the other slots empty.
func (pr *problem) keepWhatFits(c constraints) *replicaRules {
	placed := table{pr.current.shape, slices.Repeat([]int32{nowhere}, len(pr.current.at))}
	r := &replicaRules{problem: pr, constraints: c, placed: placed, random: newRandom()}
	for p := range placed.partitions {
		slot, end := placed.first(p), placed.first(p+1)
		if c.pins != nil && c.pins[p] != nowhere {
			placed.at[slot] = c.pins[p]
			slot++
		}
		for _, b := range pr.current.row(p) {
			if slot < end && b != nowhere && r.allows(slot, b) {
				placed.at[slot] = b
				slot++
			}
		}
	}
	return r
}

// fill gives every empty slot a broker. Any would do, but one below the mean load leaves less to level.
func (r *replicaRules) fill() {
	load, total := slices.Clone(r.baseReplicas), len(r.placed.at)
	for _, n := range load {
		total += n
	}
	for _, b := range r.placed.at {
		if b != nowhere {
			load[b]++
		}
	}
	mean := total / len(load)
	all, short := newBrokerSet(len(load)), newBrokerSet(len(load))
	for b, n := range load {
		all.add(int32(b))
		if n < mean {
			short.add(int32(b))
		}
	}
	for slot, b := range r.placed.at {
		if b != nowhere {
			continue
		}
		if b = r.find(int32(slot), short, all); b == nowhere {
			b = r.find(int32(slot), all, all)
		}
		r.placed.at[slot] = b
		if load[b]++; load[b] >= mean {
			short.remove(b)
		}
	}
}

// alignRow puts each broker that row shares with was back in its old position, and counts the other brokers.
func alignRow(row, was []int32) (copies int) {
	for i, b := range was {
		if j := slices.Index(row, b); j >= 0 {
			row[i], row[j] = row[j], row[i]
		} else {
			copies++
		}
	}
	return copies
}

func sumOfSquares(load []int) (sum int64) {
	for _, n := range load {
		sum += int64(n) * int64(n)
	}
	return sum
}

func (pr *problem) layout(s *solution) Layout {
	layout := make(Layout, len(s.leaders))
	ids := make([]int, 0, len(s.placed.at))
	for p, leader := range s.leaders {
		ids = append(ids, pr.brokers[leader].ID)
		for _, b := range s.placed.row(int32(p)) {
			if b != leader {
				ids = append(ids, pr.brokers[b].ID)
			}
		}
		layout[p] = slices.Clip(ids[s.placed.first(int32(p)):])
	}
	return layout
}
