package allocate_test

import (
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/evenkeel/evenkeel/core/allocate"
)

// levels returns each member's load divided by its weight.
func levels(g allocate.Group, plan allocate.Plan) []float64 {
	byID := map[string]float64{}
	for _, q := range g.Queues {
		owner, _ := plan.Owner(q)
		byID[owner] += q.Load
	}
	levels := make([]float64, len(g.Members))
	for i, m := range g.Members {
		levels[i] = byID[m.ID] / float64(weightOf(m))
	}
	return levels
}

func peak(g allocate.Group, plan allocate.Plan) float64 { return slices.Max(levels(g, plan)) }

// lowerBound holds for members of weight 1.
func lowerBound(g allocate.Group) float64 {
	var total, largest float64
	for _, q := range g.Queues {
		total, largest = total+q.Load, max(largest, q.Load)
	}
	return max(total/float64(len(g.Members)), largest)
}

func zipfGroup(r *rand.Rand, members, queues int, exponent float64) allocate.Group {
	g := allocate.Group{Members: randomMembers(r, members), Queues: queuesOf("orders", queues)}
	for i, rank := range r.Perm(queues) {
		g.Queues[i].Load = math.Pow(float64(rank+1), -exponent)
	}
	return g
}

// eachPlan calls visit with the peak and the moves of every plan.
func eachPlan(j *judge, loads []float64, next, moves int, visit func(peak float64, moves int)) {
	if next == len(j.queues) {
		peak := 0.0
		for m, load := range loads {
			peak = max(peak, load/float64(weightOf(j.members[m])))
		}
		visit(peak, moves)
		return
	}
	for m, member := range j.members {
		if before, now := loads[m], moves; subscribes(member, j.queues[next]) {
			if member.ID != j.previous[next] {
				now++
			}
			loads[m] += j.queues[next].Load
			eachPlan(j, loads, next+1, now, visit)
			loads[m] = before
		}
	}
}

func TestByLoadIsNearExhaustiveSearch(t *testing.T) {
	t.Parallel()
	var made, needed int
	for seed := range 1500 {
		r := seeded(seed)
		g := randomGroup(t, r, shape{members: 4, queues: 8, topics: 3, weight: 4, mixed: seed%2 == 0})
		for i := range g.Queues {
			g.Queues[i].Load = math.Pow(1+9*r.Float64(), float64(1+seed%3))
		}
		plan, j := mustAllocate(t, allocate.ByLoad(), g), newJudge(g)
		got, best, fewest := peak(g, plan), math.Inf(1), len(j.queues)
		eachPlan(j, make([]float64, len(j.members)), 0, 0, func(peak float64, moves int) {
			if best = min(best, peak); peak <= got*1.000001 {
				fewest = min(fewest, moves)
			}
		})
		if got > best*1.095 {
			t.Fatalf("seed %d: the busiest has %v, where %v is possible\n%v\n%v", seed, got, best, g.Members, maps.Collect(plan.All()))
		}
		for i, q := range j.queues {
			if owner, _ := plan.Owner(q); owner != j.previous[i] {
				made++
			}
		}
		needed += fewest
	}
	// The surplus evens out members other than the busiest, which the search does not look at.
	if t.Logf("%d moves, where %d reach the same peaks", made, needed); made > needed*11/10 {
		t.Error("too many moves")
	}
}

func TestByLoadOnZipfLoads(t *testing.T) {
	t.Parallel()
	for _, exponent := range []float64{0.3, 0.5, 0.7, 0.8, 1, 1.2, 2} {
		worst, moves := 0.0, 0
		const seeds = 100
		for seed := range seeds {
			g := zipfGroup(seeded(seed), 8, 64, exponent)
			for _, previous := range []allocate.Plan{{}, mustAllocate(t, allocate.Sticky(), g)} {
				g.Previous = previous
				plan := mustAllocate(t, allocate.ByLoad(), g)
				worst, moves = max(worst, peak(g, plan)/lowerBound(g)), moves+moved(previous, plan)
			}
		}
		t.Logf("exponent %v: at worst %.3f times the bound, %.1f moves from Sticky's plan", exponent, worst, float64(moves)/seeds)
		if worst > 1.1 || moves > 20*seeds {
			t.Errorf("exponent %v: want at most 1.1 times the bound and 20 moves", exponent)
		}
	}
}

func TestByLoadKeepsItsOwnPlan(t *testing.T) {
	t.Parallel()
	for seed := range 300 {
		r := seeded(seed)
		g := randomGroup(t, r, shape{members: 12, queues: 60, topics: 3, weight: 5, mixed: seed%2 == 0})
		for i := range g.Queues {
			g.Queues[i].Load = float64(r.IntN(10)) * math.Pow(r.Float64(), float64(seed%5))
		}
		g.Previous = mustAllocate(t, allocate.ByLoad(), g)
		if n := moved(g.Previous, mustAllocate(t, allocate.ByLoad(), g)); n != 0 {
			t.Fatalf("seed %d: %d queues moved though nothing changed", seed, n)
		}
	}
}

func TestByLoadSettlesUnderNoise(t *testing.T) {
	t.Parallel()
	for seed := range 60 {
		r := seeded(seed)
		g := zipfGroup(r, 8, 64, float64(seed%6)/4)
		g.Previous = mustAllocate(t, allocate.Sticky(), g)
		steady, changes := slices.Clone(g.Queues), 0
		for range 50 {
			for i, q := range steady {
				g.Queues[i].Load = q.Load * (0.98 + 0.04*r.Float64())
			}
			plan := mustAllocate(t, allocate.ByLoad(), g)
			changes += min(moved(g.Previous, plan), 1)
			g.Previous = plan
		}
		// A plan that starts at the edge of the tolerance may be pushed over it once.
		if changes > 2 {
			t.Errorf("seed %d: the plan changed %d times", seed, changes)
		}
	}
}

func TestByLoadScenarios(t *testing.T) {
	for name, c := range map[string]struct {
		before [][]float64 // each member's loads
		moves  int
		peak   float64
	}{
		"near the best":             {[][]float64{{50, 50, 5}, {50, 45}}, 0, 105},
		"two hot queues meet":       {[][]float64{{100, 100, 1, 1}, {1, 1, 1}}, 1, 103},
		"idle queues stay":          {[][]float64{{10, 10, .01, .01}, {10}}, 0, 20.02},
		"only a swap helps":         {[][]float64{{6, 6}, {4, 4}}, 2, 10},
		"beneath one huge queue":    {[][]float64{{100}, {10, 10, 10, 10}, {}}, 2, 100},
		"the huge queue's company":  {[][]float64{{100, 1, 1}, {10, 10}, {10, 10}}, 0, 102},
		"a newcomer lowers no peak": {[][]float64{{1, 1}, {1, 1}, {1, 1}, {}}, 1, 2},
	} {
		var g allocate.Group
		previous := map[string][]allocate.Queue{}
		for m, loads := range c.before {
			id := fmt.Sprint("m", m)
			g.Members = append(g.Members, allocate.Member{ID: id})
			for _, load := range loads {
				q := allocate.Queue{ID: len(g.Queues), Load: -1} // the load in an old plan is no part of a queue's identity
				previous[id] = append(previous[id], q)
				q.Load = load
				g.Queues = append(g.Queues, q)
			}
		}
		g.Previous = mustPlan(t, previous)
		plan := mustAllocate(t, allocate.ByLoad(), g)
		if moved(g.Previous, plan) != c.moves || math.Abs(peak(g, plan)-c.peak) > 1e-6 {
			t.Errorf("%s: got %v, want %d moves and a peak of %v", name, maps.Collect(plan.All()), c.moves, c.peak)
		}
	}
}

func TestByLoadGivesANewcomerToALargeGroupItsShare(t *testing.T) {
	g := zipfGroup(seeded(1), 101, 3000, 0.3)
	all := g.Members
	g.Members = all[:100]
	g.Previous = mustAllocate(t, allocate.ByLoad(), g)
	g.Members = all
	plan := mustAllocate(t, allocate.ByLoad(), g)
	if share, moves := levels(g, plan)[100]/lowerBound(g), moved(g.Previous, plan); share < 0.7 || moves > 40 {
		t.Errorf("the newcomer has %.2f of its share after %d moves; its share is 30 queues", share, moves)
	}
}

func TestByLoadWithoutLoadsIsSticky(t *testing.T) {
	for seed := range 100 {
		g := randomGroup(t, seeded(seed), shape{members: 8, queues: 40, topics: 4, weight: 3, mixed: seed%2 == 0})
		if !samePlan(mustAllocate(t, allocate.ByLoad(), g), mustAllocate(t, allocate.Sticky(), g)) {
			t.Fatalf("seed %d: the plans differ", seed)
		}
	}
}

func TestByLoadTakesAnyUnitAndSpreadsUnknownLoads(t *testing.T) {
	for _, load := range []float64{math.SmallestNonzeroFloat64, 1, math.MaxFloat64} {
		g := allocate.Group{Members: randomMembers(seeded(1), 4), Queues: append(queuesOf("a", 8), queuesOf("b", 4)...)}
		g.Queues[0].Load, g.Queues[5].Load = load, load
		if counts := countsOf(g.Members, mustAllocate(t, allocate.ByLoad(), g)); !isEven(g.Members, counts) {
			t.Errorf("load %v: counts are %v", load, counts)
		}
	}
}

func TestByLoadRefusesBadLoads(t *testing.T) {
	for _, load := range []float64{-1, math.NaN(), math.Inf(1)} {
		g := allocate.Group{Members: []allocate.Member{{ID: "a"}}, Queues: []allocate.Queue{{Topic: "t"}, {Topic: "t", ID: 1, Load: load}}}
		_, err := allocate.Nearby(allocate.ByLoad()).Allocate(g)
		wantError(t, "ByLoad", err, fmt.Sprintf(`queue 1 of topic "t" has load %v`, load))
	}
}
