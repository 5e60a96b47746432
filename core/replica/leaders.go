package replica

import (
	"cmp"
	"slices"

	"github.com/evenkeel/evenkeel/core/replica/internal/level"
)

// Replicas are placed before leaders are chosen, and the cheapest arrangement may shut too many partitions inside a few
// brokers, or make more leaders change than another would. This file fixes that by solving again under constraints.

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
	closed level.Set
	exempt []int32
}

func compareSpread(a, b level.Result) int {
	return cmp.Or(cmp.Compare(a.TopicSkew, b.TopicSkew), cmp.Compare(a.TotalSkew, b.TotalSkew))
}

// beats compares in the order of RebalanceTopics' priorities.
func (s *solution) beats(other *solution) bool {
	return cmp.Or(
		compareSpread(s.replicaSpread, other.replicaSpread),
		compareSpread(s.leaderSpread, other.leaderSpread),
		cmp.Compare(s.copies, other.copies),
		cmp.Compare(s.newLeaders, other.newLeaders),
	) < 0
}

// better returns a unless b beats it.
func better(a, b *solution) *solution {
	if b.beats(a) {
		return b
	}
	return a
}

// even reports whether the leaders of every topic, and their totals, are within 1.
func (s *solution) even() bool { return !s.leaderSpread.Uneven }

// optimize returns the best solution that it can find.
func (pr *problem) optimize() *solution {
	root := pr.solve(constraints{})
	return pr.searchLeaders(root, pr.spreadLeaders(root))
}

// spreadLeaders returns the best of root and some arrangements built around even leaders.
//
// The usual cause is partitions with one replica. So it first keeps those off the crowded brokers, which leaves
// them free to go wherever a replica is wanted anyway. Only if that is not enough does it pin every leader.
func (pr *problem) spreadLeaders(root *solution) *solution {
	best := root
	closed := level.NewSet(len(pr.brokers))
	for s, round := root, 0; !best.even() && !s.even() && round < spreadRounds; round++ {
		leaders := pr.evenLeaders(s, nil)
		if leaders == nil {
			return best
		}
		crowded := s.leaderSpread.Crowded
		if crowded != nil {
			for w := range closed {
				closed[w] |= crowded[w]
			}
			s = pr.solve(constraints{closed: closed, exempt: leaders})
			if compareSpread(s.replicaSpread, root.replicaSpread) == 0 {
				best, leaders = better(best, s), pr.evenLeaders(s, nil)
			}
		}
		if leaders != nil {
			best = better(best, pr.solve(constraints{pins: leaders}))
		}
		if crowded == nil {
			break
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
	if s.even() {
		return nil
	}
	leaders := slices.Clone(s.leaders)
	if compareSpread(level.Level(pr.leaderTask(&anyLeaderRules{s.placed, rack}, leaders)), s.leaderSpread) == 0 {
		return nil
	}
	return leaders
}

// searchLeaders looks for something better than best by branch and bound from root, the solution with no pins. Each
// branch pins one more partition's leader. Pins never improve the replicas, and leaders can do no better than if they
// could go to any broker, so the two together bound all that lies below a branch.
func (pr *problem) searchLeaders(root, best *solution) *solution {
	pins := slices.Repeat([]int32{nowhere}, len(root.leaders))
	tries := searchBudget / (len(pr.current.at) + len(pr.brokers))
	var branch func(s *solution)
	branch = func(s *solution) {
		bound := pr.withIdealLeaders(s, pins)
		if !bound.beats(best) {
			return
		}
		// Some ideal leader lacks its partition, or s would be as good as its bound.
		p := int32(0)
		for slices.Contains(s.placed.row(p), bound.leaders[p]) {
			p++
		}
		candidates := slices.Concat(bound.leaders[p:p+1], s.placed.row(p))
		for b := range int32(len(pr.brokers)) {
			if !slices.Contains(candidates[:1+len(s.placed.row(p))], b) {
				candidates = append(candidates, b)
			}
		}
		for _, pins[p] = range candidates {
			if tries--; tries < 0 || !bound.beats(best) {
				break
			}
			next := pr.solve(constraints{pins: pins})
			best = better(best, next)
			branch(next)
		}
		pins[p] = nowhere
	}
	if tries > 0 {
		branch(root)
	}
	return best
}

// withIdealLeaders returns s with the best leaders that keep the pins, whether or not they hold their partitions.
func (pr *problem) withIdealLeaders(s *solution, pins []int32) *solution {
	ideal := *s
	ideal.leaders = slices.Clone(s.leaders)
	for p, pin := range pins {
		if pin != nowhere {
			ideal.leaders[p] = pin
		} else if was := pr.current.row(int32(p))[0]; was != nowhere {
			ideal.leaders[p] = was
		}
	}
	task := pr.leaderTask(&idealLeaderRules{leaderRules{pr.current, s.placed}}, ideal.leaders)
	task.Fixed = func(p int32) bool { return pins[p] != nowhere }
	ideal.leaderSpread = level.Level(task)
	ideal.newLeaders = pr.countNewLeaders(ideal.leaders)
	return &ideal
}
