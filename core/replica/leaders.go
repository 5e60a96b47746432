package replica

import (
	"cmp"
	"slices"
)

// With one replication factor and replica counts within 1, any arrangement of replicas has leaders within 1. Otherwise
// the cheapest arrangement may shut too many partitions inside a few brokers. This file mends that by solving
// again under constraints.

const (
	// spreadRounds bounds spreadLeaders, which seldom needs more than one.
	spreadRounds = 4
	// searchBudget bounds searchLeaders, in slots and brokers summed over the arrangements that it tries.
	searchBudget = 100_000
)

// constraints narrows where replicas may go. The zero value allows everything.
type constraints struct {
	// pins names, by partition, a broker that must hold it, or nowhere.
	pins []int32
	// A partition with one replica stays off the closed brokers, except for the one that exempt names for it.
	closed brokerSet
	exempt []int32
}

// better returns a unless b beats it.
func better(a, b *solution) *solution {
	if cmp.Or(
		cmp.Compare(b.replicaSkew, a.replicaSkew),
		cmp.Compare(b.leaderSkew, a.leaderSkew),
		cmp.Compare(b.copies, a.copies),
	) < 0 {
		return b
	}
	return a
}

// spreadLeaders returns the best of root and some arrangements built around even leaders.
//
// The usual culprits are partitions with one replica. So it first keeps those off the crowded brokers, which leaves
// them free to go wherever a replica is wanted anyway. Only if that is not enough does it pin every leader.
func (pr *problem) spreadLeaders(root *solution) *solution {
	best := root
	closed := newBrokerSet(len(pr.brokers))
	for s, round := root, 0; best.crowded != nil && s.crowded != nil && round < spreadRounds; round++ {
		leaders := pr.evenLeaders(s, nil)
		if leaders == nil {
			return best
		}
		for w := range closed {
			closed[w] |= s.crowded[w]
		}
		s = pr.solve(constraints{closed: closed, exempt: leaders})
		if s.replicaSkew == root.replicaSkew {
			best, leaders = better(best, s), pr.evenLeaders(s, nil)
		}
		if leaders != nil {
			best = better(best, pr.solve(constraints{pins: leaders}))
		}
	}
	// Across racks, even leaders can be at odds with even replicas. Within a rack they are not.
	if leaders := pr.evenLeaders(best, pr.rack); leaders != nil {
		best = better(best, pr.solve(constraints{pins: leaders}))
	}
	return best
}

// evenLeaders returns the most even leaders under anyLeaderRules, or nil if those of s are as good.
func (pr *problem) evenLeaders(s *solution, rack []int32) []int32 {
	if s.crowded == nil {
		return nil
	}
	leaders := slices.Clone(s.leaders)
	load, _ := level(task{rules: &anyLeaderRules{s.placed, rack}, at: leaders, base: pr.baseLeaders})
	if sumOfSquares(load) == s.leaderSkew {
		return nil
	}
	return leaders
}

// searchLeaders looks for something better than best by branch and bound from root, the solution with no pins. Even
// leaders need some partition that is shut inside the crowded brokers to be led from outside, so it tries each such pin.
func (pr *problem) searchLeaders(root, best *solution) *solution {
	pins := slices.Repeat([]int32{nowhere}, len(root.leaders))
	tries := searchBudget / (len(pr.current.at) + len(pr.brokers))
	// A pin never improves the replicas, so s bounds all that lies below it.
	promising := func(s *solution) bool {
		return tries > 0 && s.crowded != nil && s.replicaSkew == root.replicaSkew &&
			(best.crowded != nil || s.copies < best.copies)
	}
	var branch func(s *solution)
	branch = func(s *solution) {
		for p, leader := range s.leaders {
			if pins[p] != nowhere || !s.crowded.has(leader) {
				continue
			}
			for b := range int32(len(pr.brokers)) {
				if s.crowded.has(b) || !promising(s) {
					continue
				}
				tries--
				pins[p] = b
				next := pr.solve(constraints{pins: pins})
				best = better(best, next)
				if promising(next) {
					branch(next)
				}
			}
			pins[p] = nowhere
		}
	}
	if promising(root) {
		branch(root)
	}
	return best
}
