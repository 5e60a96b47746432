package allocate_test

import (
	"fmt"
	"maps"
	"slices"
	"testing"

	"github.com/evenkeel/evenkeel/core/allocate"
)

// judge scores owners (a member index for each queue) by Sticky's four aims in order. Less is better.
type judge struct {
	members  []allocate.Member // those that subscribe to some queue
	queues   []allocate.Queue  // those that have a subscriber
	previous []string
	mixed    bool
	weighted bool
}

func newJudge(g allocate.Group) *judge {
	j := &judge{}
	for _, m := range g.Members {
		if slices.ContainsFunc(g.Queues, func(q allocate.Queue) bool { return subscribes(m, q) }) {
			j.members = append(j.members, m)
			j.weighted = j.weighted || weightOf(m) != weightOf(j.members[0])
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

func (j *judge) score(owners []int) (score [4]int64) {
	counts := make([]int, len(j.members))
	for i, m := range owners {
		counts[m]++
		if zone := j.queues[i].Zone; zone == "" || zone != j.members[m].Zone {
			score[1]++
		}
		if j.previous[i] != j.members[m].ID {
			score[3]++
		}
	}
	score[2] = j.unevenness(owners)
	if j.mixed {
		for i, m := range j.members {
			score[0] += int64(counts[i]*counts[i]) * 60 / weightOf(m) // exact for weights up to 6
		}
	} else if !isEven(j.members, counts) {
		score[0] = 1
	}
	return score
}

// unevenness sums the squares of how far each member is from its share of each topic. With equal weights, any measure
// from the middle ranks plans as the squares of the counts do.
func (j *judge) unevenness(owners []int) (sum int64) {
	var heaviest, total int64
	for _, m := range j.members {
		heaviest, total = max(heaviest, weightOf(m)), total+weightOf(m)
	}
	if j.weighted && j.mixed {
		return 0 // shares depend on which members the totals leave room for
	}
	for first, q := range j.queues {
		if slices.IndexFunc(j.queues, func(other allocate.Queue) bool { return other.Topic == q.Topic }) != first {
			continue
		}
		for m, member := range j.members {
			var size, count int64
			for i, other := range j.queues {
				if other.Topic == q.Topic {
					if size++; owners[i] == m {
						count++
					}
				}
			}
			due := size * weightOf(member)
			if off := 2*count - due/total - (due+total-1)/total; j.weighted {
				sum += off * off * (heaviest / weightOf(member))
			} else {
				sum += count * count
			}
		}
	}
	return sum
}

// best tries every way to give owners to the queues that have none yet.
func (j *judge) best(owners []int) [4]int64 {
	if len(owners) == len(j.queues) {
		return j.score(owners)
	}
	best := [4]int64{1 << 62}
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
	for seed := range 3000 {
		g := randomGroup(t, seeded(seed), shape{members: 4, queues: 7, topics: 3, weight: 5, mixed: seed%2 == 0})
		plan := mustAllocate(t, allocate.Sticky(), g)
		j := newJudge(g)
		var owners []int
		for _, q := range j.queues {
			id, _ := plan.Owner(q)
			owners = append(owners, slices.IndexFunc(j.members, func(m allocate.Member) bool { return m.ID == id }))
		}
		got, want := j.score(owners), j.best(make([]int, 0, len(owners)))
		if j.mixed && j.weighted {
			got[3] = want[3]
		}
		if got != want {
			t.Fatalf("seed %d: imbalance, remote queues, unevenness of topics and moves are %v, want %v\nmembers %v\nplan %v",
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

// perTopic counts each member's queues by topic.
func perTopic(members []allocate.Member, plan allocate.Plan) map[string][]int {
	counts := map[string][]int{}
	for i, m := range members {
		for _, q := range plan.Of(m.ID) {
			if counts[q.Topic] == nil {
				counts[q.Topic] = make([]int, len(members))
			}
			counts[q.Topic][i]++
		}
	}
	return counts
}

func TestStickyKeepsEachTopicEvenAsMembersComeAndGo(t *testing.T) {
	t.Parallel()
	for seed := range 60 {
		r := seeded(seed)
		members, sizes := randomMembers(r, 9), []int{18, 18}
		if seed > 0 {
			members, sizes = randomMembers(r, 2+r.IntN(20)), r.Perm(60)[:1+r.IntN(12)]
		}
		for i := range len(members) * (seed % 2) {
			members[i].Weight = 1 + r.IntN(9)
		}
		var g allocate.Group
		for topic, size := range sizes {
			g.Queues = append(g.Queues, queuesOf(fmt.Sprint("t", topic), size)...)
		}
		for step := 1; step < 2*len(members); step++ {
			g.Members = members[max(step-len(members), 0):min(step, len(members))]
			g.Previous = mustAllocate(t, allocate.Sticky(), g)
			for topic, counts := range perTopic(g.Members, g.Previous) {
				if !isEven(g.Members, counts) {
					t.Fatalf("seed %d, step %d: %s is split %v among %v", seed, step, topic, counts, g.Members)
				}
			}
		}
	}
}

// improvable reports whether a ring of moves that keeps totals within the shares would give a better plan, for members of
// equal weight. It looks for a negative cycle, by Bellman and Ford's method, in a graph that has every possible move.
func improvable(j *judge, plan allocate.Plan) bool {
	const remote, uneven = 1 << 40, 1 << 20
	type arc struct{ from, to, cost int }
	var arcs []arc
	nodes := map[string]int{}
	node := func(name ...any) int {
		key := fmt.Sprintln(name...)
		if nodes[key] == 0 {
			nodes[key] = len(nodes) + 1
		}
		return nodes[key]
	}
	for i, q := range j.queues {
		owner, _ := plan.Owner(q)
		for _, m := range j.members {
			cost := 0
			if q.Zone == "" || q.Zone != m.Zone {
				cost += remote
			}
			if m.ID != j.previous[i] {
				cost++
			}
			if m.ID == owner {
				arcs = append(arcs, arc{node(q.Topic, m.ID), node(i), -cost})
			} else if subscribes(m, q) {
				arcs = append(arcs, arc{node(i), node(q.Topic, m.ID), cost})
			}
		}
	}
	for topic, counts := range perTopic(j.members, plan) {
		for i, m := range j.members {
			arcs = append(arcs, arc{node(topic, m.ID), node(m.ID), counts[i] * uneven}, arc{node(m.ID), node(topic, m.ID), (1 - counts[i]) * uneven})
		}
	}
	totals := countsOf(j.members, plan)
	for a, taker := range j.members {
		for b, giver := range j.members {
			if totals[b] == totals[a]+1 {
				arcs = append(arcs, arc{node(taker.ID), node(giver.ID), 0})
			}
		}
	}
	distance := make([]int, len(nodes)+1)
	for range distance {
		shorter := false
		for _, a := range arcs {
			if d := distance[a.from] + a.cost; d < distance[a.to] {
				distance[a.to], shorter = d, true
			}
		}
		if !shorter {
			return false
		}
	}
	return true
}

func TestStickyCannotBeImprovedOnLargerGroups(t *testing.T) {
	t.Parallel()
	caught := 0
	for seed := range 150 {
		s := []shape{{members: 12, queues: 150, topics: 5}, {members: 25, queues: 80, topics: 25}}[seed%2]
		if seed%50 == 0 {
			s = shape{members: 600, queues: 30, topics: 30}
		}
		if seed%10 == 5 {
			s = shape{members: 6, queues: 2500, topics: 4}
		}
		s.weight, s.mixed = 1, seed%3 == 0
		g := randomGroup(t, seeded(seed), s)
		for i, q := range g.Queues {
			if s.queues > 1000 && q.Topic == "t0" {
				g.Queues[i].Zone = "a" // forces members far off their shares
			}
		}
		if improvable(newJudge(g), mustAllocate(t, allocate.Sticky(), g)) {
			t.Fatalf("seed %d: there is a better plan", seed)
		}
		if seed < 5 && seed > 0 && improvable(newJudge(g), mustAllocate(t, allocate.Stable(), g)) {
			caught++
		}
	}
	if caught == 0 {
		t.Error("the check finds no fault even with a strategy that ignores history")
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

// The least for even totals is what the newcomer gets, or what the leaver had. docs/allocation.md quotes the ratios.
func TestStickyMovesForEvenTopics(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ members, topics, largest int }{{9, 2, 36}, {10, 20, 24}, {50, 20, 100}, {50, 200, 12}} {
		var made, least [2]int
		for seed := range 20 {
			r := seeded(seed)
			all, g := randomMembers(r, c.members+1), allocate.Group{}
			for topic := range c.topics {
				g.Queues = append(g.Queues, queuesOf(fmt.Sprint("t", topic), 1+r.IntN(c.largest))...)
			}
			for size := c.members / 2; size <= c.members; size++ {
				g.Members = all[:size]
				g.Previous = mustAllocate(t, allocate.Sticky(), g)
			}
			g.Members = all
			joined := mustAllocate(t, allocate.Sticky(), g)
			made[0], least[0] = made[0]+moved(g.Previous, joined), least[0]+len(g.Queues)/len(all)
			leaver := r.IntN(c.members)
			g.Members = slices.Delete(slices.Clone(all[:c.members]), leaver, leaver+1)
			made[1], least[1] = made[1]+moved(g.Previous, mustAllocate(t, allocate.Sticky(), g)), least[1]+len(g.Previous.Of(all[leaver].ID))
		}
		join, leave := float64(made[0])/float64(least[0]), float64(made[1])/float64(least[1])
		if t.Logf("%+v: join %.2f, leave %.2f", c, join, leave); max(join, leave) > 1.02 {
			t.Error("too many moves")
		}
	}
}
