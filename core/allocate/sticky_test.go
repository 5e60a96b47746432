package allocate_test

import (
	"fmt"
	"maps"
	"slices"
	"testing"

	"github.com/evenkeel/evenkeel/core/allocate"
)

// judge scores owners (a member index for each queue) by Sticky's three aims in order. Less is better.
type judge struct {
	members  []allocate.Member // those that subscribe to some queue
	queues   []allocate.Queue  // those that have a subscriber
	previous []string
	mixed    bool
}

func newJudge(g allocate.Group) *judge {
	j := &judge{}
	for _, m := range g.Members {
		if slices.ContainsFunc(g.Queues, func(q allocate.Queue) bool { return subscribes(m, q) }) {
			j.members = append(j.members, m)
		}
	}
	for _, q := range g.Queues {
		if slices.ContainsFunc(g.Members, func(m allocate.Member) bool { return subscribes(m, q) }) {
			owner, _ := g.Previous.Owner(q)
			j.queues, j.previous = append(j.queues, q), append(j.previous, owner)
			j.mixed = j.mixed || slices.ContainsFunc(j.members, func(m allocate.Member) bool { return !subscribes(m, q) })
		}
	}
	return j
}

func (j *judge) score(owners []int) (score [3]int64) {
	counts := make([]int, len(j.members))
	for i, m := range owners {
		counts[m]++
		if zone := j.queues[i].Zone; zone == "" || zone != j.members[m].Zone {
			score[1]++
		}
		if j.previous[i] != j.members[m].ID {
			score[2]++
		}
	}
	if j.mixed {
		for i, m := range j.members {
			score[0] += int64(counts[i]*counts[i]) * 60 / weightOf(m) // exact for weights up to 6
		}
	} else if !isEven(j.members, counts) {
		score[0] = 1
	}
	return score
}

// best tries every way to give owners to the queues that have none yet.
func (j *judge) best(owners []int) [3]int64 {
	if len(owners) == len(j.queues) {
		return j.score(owners)
	}
	best := [3]int64{1 << 62}
	for m, member := range j.members {
		if subscribes(member, j.queues[len(owners)]) {
			if score := j.best(append(owners, m)); slices.Compare(score[:], best[:]) < 0 {
				best = score
			}
		}
	}
	return best
}

func TestStickyMatchesExhaustiveSearch(t *testing.T) {
	t.Parallel()
	for seed := range 2000 {
		g := randomGroup(t, seeded(seed), shape{members: 4, queues: 7, topics: 3, weight: 5, mixed: seed%2 == 0})
		plan := mustAllocate(t, allocate.Sticky(), g)
		j := newJudge(g)
		var owners []int
		for _, q := range j.queues {
			id, _ := plan.Owner(q)
			owners = append(owners, slices.IndexFunc(j.members, func(m allocate.Member) bool { return m.ID == id }))
		}
		if got, want := j.score(owners), j.best(make([]int, 0, len(owners))); got != want {
			t.Fatalf("seed %d: imbalance, remote queues and moves are %v, want %v\nmembers %v\nplan %v",
				seed, got, want, g.Members, maps.Collect(plan.All()))
		}
	}
}

func TestStickyLeavesNoImprovingMove(t *testing.T) {
	t.Parallel()
	for seed := range 200 {
		weight := []int{4, 100, allocate.MaxWeight}[seed%3]
		g := randomGroup(t, seeded(seed), shape{members: 25, queues: 200, topics: 12, weight: weight, mixed: true})
		if !newJudge(g).mixed {
			continue
		}
		plan := mustAllocate(t, allocate.Sticky(), g)
		counts := countsOf(g.Members, plan)
		for a, from := range g.Members {
			queues := plan.Of(from.ID)
			for b, to := range g.Members {
				narrows := int64(2*counts[a]-1)*weightOf(to) > int64(2*counts[b]+1)*weightOf(from)
				if narrows && slices.ContainsFunc(queues, func(q allocate.Queue) bool { return subscribes(to, q) }) {
					t.Fatalf("seed %d: %v with %d queues should give one to %v with %d", seed, from, counts[a], to, counts[b])
				}
			}
		}
	}
}

func TestStickyKeepsItsOwnPlan(t *testing.T) {
	t.Parallel()
	for _, s := range []allocate.Strategy{allocate.Sticky(), allocate.Nearby(allocate.Sticky())} {
		for seed := range 150 {
			g := randomGroup(t, seeded(seed), shape{members: 20, queues: 150, topics: 6, weight: 5, mixed: seed%2 == 0})
			g.Previous = mustAllocate(t, s, g)
			if n := moved(g.Previous, mustAllocate(t, s, g)); n != 0 {
				t.Fatalf("%s, seed %d: %d queues moved though nothing changed", s.Name(), seed, n)
			}
		}
	}
}

func TestStickyMovesOnlyTheShareThatChangesHands(t *testing.T) {
	members := randomMembers(seeded(1), 101)
	g := allocate.Group{Members: members[:100], Queues: queuesOf("orders", 1000)}
	g.Previous = mustAllocate(t, allocate.Sticky(), g)
	for size, want := range map[int]int{101: 9, 99: 10} {
		g.Members = members[:size]
		if got := moved(g.Previous, mustAllocate(t, allocate.Sticky(), g)); got != want {
			t.Errorf("going from 100 members to %d moved %d queues, want %d", size, got, want)
		}
	}
}

func TestStickySpreadsEachTopic(t *testing.T) {
	members := randomMembers(seeded(1), 5)
	g := allocate.Group{Members: members[:4]}
	for topic := range 5 {
		g.Queues = append(g.Queues, queuesOf(fmt.Sprint("t", topic), 20)...)
	}
	for _, size := range []int{4, 5} {
		g.Members = members[:size]
		g.Previous = mustAllocate(t, allocate.Sticky(), g)
		for id, queues := range g.Previous.All() {
			perTopic := map[string]int{}
			for _, q := range queues {
				perTopic[q.Topic]++
			}
			for topic, n := range perTopic {
				if n != 20/size {
					t.Errorf("among %d members, %s has %d queues of %s, want %d", size, id, n, topic, 20/size)
				}
			}
		}
	}
}

func TestStickyGivesAFreeSpareToTheLargestRemainder(t *testing.T) {
	for topic := range 10 {
		plan := mustAllocate(t, allocate.Sticky(), allocate.Group{
			Members: []allocate.Member{{ID: "a"}, {ID: "b", Weight: 50}, {ID: "c"}},
			Queues:  queuesOf(fmt.Sprint("t", topic), 1),
		})
		if len(plan.Of("b")) != 1 {
			t.Errorf("the only queue did not go to the heavy member: %v", maps.Collect(plan.All()))
		}
	}
}
