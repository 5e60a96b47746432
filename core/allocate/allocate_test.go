package allocate_test

import (
	"fmt"
	"maps"
	"math"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/evenkeel/evenkeel/core/allocate"
)

// foreign hides a strategy's inner workings, as one from another package would.
type foreign struct{ allocate.Strategy }

func (f foreign) NeedsHistory() bool { return allocate.NeedsHistory(f.Strategy) }

// covering lists the strategies that give every queue an owner.
func covering() []allocate.Strategy {
	strategies := []allocate.Strategy{
		allocate.Average(), allocate.Circle(), allocate.ConsistentHash(3), allocate.Stable(), allocate.Sticky(), allocate.ByLoad(),
	}
	for _, s := range strategies {
		strategies = append(strategies, allocate.Nearby(s))
	}
	return strategies
}

func TestEveryQueueHasOneSubscribedOwnerWhateverTheOrder(t *testing.T) {
	t.Parallel()
	for seed := range 120 {
		r := seeded(seed)
		g := randomGroup(t, r, shape{members: 10, queues: 50, topics: 5, weight: 6, mixed: seed%2 == 0})
		for i := range len(g.Queues) * (seed % 3) / 2 {
			g.Queues[i].Load = float64(r.IntN(20))
		}
		shuffled := allocate.Group{Members: slices.Clone(g.Members), Queues: slices.Clone(g.Queues), Previous: g.Previous}
		shuffle(r, shuffled.Members)
		shuffle(r, shuffled.Queues)
		for i, m := range shuffled.Members {
			shuffled.Members[i].Topics = slices.Clone(m.Topics)
			shuffle(r, shuffled.Members[i].Topics)
		}
		want := newJudge(g).queues
		slices.SortFunc(want, compareQueues)
		given := fmt.Sprint(shuffled.Members, shuffled.Queues)
		for _, s := range covering() {
			plan := mustAllocate(t, s, g)
			var got []allocate.Queue
			for _, m := range g.Members {
				queues := plan.Of(m.ID)
				if slices.ContainsFunc(queues, func(q allocate.Queue) bool { return !subscribes(m, q) }) {
					t.Fatalf("%s, seed %d: %v got %v", s.Name(), seed, m, queues)
				}
				got = append(got, queues...)
			}
			if slices.SortFunc(got, compareQueues); !slices.Equal(got, want) {
				t.Fatalf("%s, seed %d: owned queues are\n%v, want\n%v", s.Name(), seed, got, want)
			}
			if listed := len(maps.Collect(plan.All())); listed != len(g.Members) {
				t.Fatalf("%s, seed %d: the plan lists %d of %d members", s.Name(), seed, listed, len(g.Members))
			}
			if !samePlan(plan, mustAllocate(t, s, shuffled)) {
				t.Fatalf("%s, seed %d: the plan depends on the order of the input", s.Name(), seed)
			}
		}
		if fmt.Sprint(shuffled.Members, shuffled.Queues) != given {
			t.Fatalf("seed %d: the group was modified", seed)
		}
	}
}

func TestStableAndStickyAreEvenByWeight(t *testing.T) {
	t.Parallel()
	for seed := range 150 {
		weight := []int{3, 50, allocate.MaxWeight}[seed%3]
		g := randomGroup(t, seeded(seed), shape{members: 40, queues: 300, topics: 30, weight: weight})
		for _, s := range []allocate.Strategy{allocate.Stable(), allocate.Sticky()} {
			if counts := countsOf(g.Members, mustAllocate(t, s, g)); !isEven(g.Members, counts) {
				t.Fatalf("%s, seed %d: counts %v for %v", s.Name(), seed, counts, g.Members)
			}
		}
	}
}

func TestNearbyLeavesAZoneOnlyIfNobodyThereSubscribes(t *testing.T) {
	t.Parallel()
	for seed := range 150 {
		g := randomGroup(t, seeded(seed), shape{members: 8, queues: 40, topics: 4, weight: 3, mixed: true})
		plan := mustAllocate(t, allocate.Nearby(allocate.Sticky()), g)
		for _, owner := range g.Members {
			for _, q := range plan.Of(owner.ID) {
				isNear := func(m allocate.Member) bool { return m.Zone == q.Zone && subscribes(m, q) }
				if !isNear(owner) && slices.ContainsFunc(g.Members, isNear) {
					t.Fatalf("seed %d: %v went to %v", seed, q, owner)
				}
			}
		}
		if !samePlan(plan, mustAllocate(t, allocate.Nearby(foreign{allocate.Sticky()}), g)) {
			t.Fatalf("seed %d: a strategy from another package is given a different group", seed)
		}
	}
}

func TestNearbySharesZonesWithoutMembersTogether(t *testing.T) {
	for seed := range 20 {
		g := allocate.Group{Members: randomMembers(seeded(seed), 12), Queues: queuesOf("orders", 12)}
		for i := range 12 {
			g.Members[i].Zone, g.Queues[i].Zone, g.Queues[i].Load = "here", fmt.Sprint("zone", i%3), 1
		}
		for _, inner := range []allocate.Strategy{allocate.Sticky(), allocate.Stable(), allocate.ByLoad()} {
			if counts := countsOf(g.Members, mustAllocate(t, allocate.Nearby(inner), g)); !isEven(g.Members, counts) {
				t.Fatalf("%s, seed %d: counts are %v", inner.Name(), seed, counts)
			}
		}
		if !samePlan(mustAllocate(t, allocate.Nearby(allocate.Stable()), g), mustAllocate(t, allocate.Stable(), g)) {
			t.Fatalf("seed %d: the queues were not given to Stable in one call, as the format says", seed)
		}
	}
}

func TestZonesMatchAsPeopleTypeThem(t *testing.T) {
	g := allocate.Group{
		Members: []allocate.Member{{ID: "a", Zone: " EU-West "}, {ID: "b", Zone: "us-east"}},
		Queues:  []allocate.Queue{{ID: 0, Zone: "US-East"}, {ID: 1, Zone: "eu-west"}, {ID: 2, Zone: "EU-WEST"}, {ID: 3, Zone: "us-east\n"}},
	}
	for _, s := range []allocate.Strategy{allocate.Sticky(), allocate.Nearby(allocate.Average())} {
		if got := mustAllocate(t, s, g).Of("a"); !slices.Equal(got, g.Queues[1:3]) {
			t.Errorf("%s gave a %v", s.Name(), got)
		}
	}
}

func TestMachineRoom(t *testing.T) {
	g := allocate.Group{Members: []allocate.Member{{ID: "a"}, {ID: "b"}, {ID: "c"}}}
	for _, broker := range []string{"bj@one", "hz@one", "sh", "sh@", "sh@one", "sh@one@two"} {
		for id := range 4 {
			g.Queues = append(g.Queues, allocate.Queue{Broker: broker, ID: id})
		}
	}
	bj, sh := g.Queues[0:4], g.Queues[16:20]
	want := mustPlan(t, map[string][]allocate.Queue{"a": {bj[0], bj[1], sh[2]}, "b": {bj[2], bj[3], sh[3]}, "c": {sh[0], sh[1]}})
	if got := mustAllocate(t, allocate.MachineRoom("SH ", "bj"), g); !samePlan(got, want) {
		t.Errorf("by broker name: got %v", maps.Collect(got.All()))
	}

	g.Queues = []allocate.Queue{{Broker: "bj@one", Zone: "hz"}, {Broker: "two", Zone: "bj"}}
	if got := mustAllocate(t, allocate.MachineRoom("bj"), g); !samePlan(got, mustPlan(t, map[string][]allocate.Queue{"a": g.Queues[1:], "b": nil, "c": nil})) {
		t.Errorf("by zone: got %v", maps.Collect(got.All()))
	}
}

func TestFixedKeepsToTheGroup(t *testing.T) {
	orders, bills := queuesOf("orders", 5), queuesOf("bills", 1)
	s := allocate.Fixed(mustPlan(t, map[string][]allocate.Queue{"a": {orders[0], orders[4], bills[0]}, "absent": {orders[1]}}))
	got := mustAllocate(t, s, allocate.Group{
		Members: []allocate.Member{{ID: "a", Topics: []string{"orders"}}, {ID: "b"}},
		Queues:  slices.Concat(orders[:3], bills),
	})
	if !samePlan(got, mustPlan(t, map[string][]allocate.Queue{"a": orders[:1], "b": nil})) {
		t.Errorf("got %v", maps.Collect(got.All()))
	}
}

func wantError(t *testing.T, what string, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("%s: got error %v, want one that says %s", what, err, want)
	}
}

func TestBadGroupsAreRefused(t *testing.T) {
	one := []allocate.Member{{ID: "a"}}
	for want, g := range map[string]allocate.Group{
		"no members":                         {Queues: queuesOf("t", 1)},
		"empty ID":                           {Members: []allocate.Member{{ID: "a"}, {}}},
		`member ID "a" is repeated`:          {Members: []allocate.Member{{ID: "a"}, {ID: "b"}, {ID: "a", Zone: "z"}}},
		`"b" has the negative weight -1`:     {Members: []allocate.Member{{ID: "a"}, {ID: "b", Weight: -1}}},
		"above the limit of 1000000":         {Members: []allocate.Member{{ID: "a", Weight: math.MaxInt}}},
		`queue 1 of topic "t" is repeated`:   {Members: one, Queues: append(queuesOf("t", 3), allocate.Queue{Topic: "t", ID: 1, Zone: "z"})},
		`topic "" on broker "b" is repeated`: {Members: one, Queues: []allocate.Queue{{Broker: "b"}, {Broker: "a"}, {Broker: "b"}}},
	} {
		for _, s := range append(covering(), allocate.MachineRoom("bj"), allocate.Fixed(allocate.Plan{})) {
			_, err := s.Allocate(g)
			wantError(t, s.Name(), err, want)
		}
	}
}

func TestBadParametersAreRefused(t *testing.T) {
	for want, s := range map[string]allocate.Strategy{
		"virtual nodes; got -1":    allocate.ConsistentHash(-1),
		"virtual nodes; got 10001": allocate.Nearby(allocate.ConsistentHash(10_001)),
		"inner strategy":           allocate.Nearby(nil),
		"one or more rooms":        allocate.MachineRoom(),
		"each with a name":         allocate.MachineRoom("bj", " "),
	} {
		for queues := range 2 {
			_, err := s.Allocate(allocate.Group{Members: []allocate.Member{{ID: "a"}}, Queues: queuesOf("t", queues)})
			wantError(t, s.Name(), err, want)
		}
	}
}

func TestExtremeQueueIDs(t *testing.T) {
	queues := []allocate.Queue{{ID: math.MinInt}, {ID: -1}, {ID: 0}, {ID: math.MaxInt}}
	for _, s := range covering() {
		g := allocate.Group{Members: []allocate.Member{{ID: "a"}}, Queues: []allocate.Queue{queues[2], queues[3], queues[0], queues[1]}}
		if got := mustAllocate(t, s, g).Of("a"); !slices.Equal(got, queues) {
			t.Errorf("%s: got %v", s.Name(), got)
		}
	}
}

func TestNeedsHistoryAndLoads(t *testing.T) {
	for _, s := range append(covering(), allocate.Nearby(allocate.Nearby(foreign{allocate.Sticky()})), allocate.Nearby(nil)) {
		if got, want := allocate.NeedsHistory(s), strings.HasSuffix(s.Name(), "sticky") || strings.HasSuffix(s.Name(), "load"); got != want {
			t.Errorf("NeedsHistory(%s) = %t", s.Name(), got)
		}
		if got := allocate.NeedsLoads(s); got != strings.HasSuffix(s.Name(), "load") {
			t.Errorf("NeedsLoads(%s) = %t", s.Name(), got)
		}
	}
	if allocate.NeedsHistory(nil) {
		t.Error("NeedsHistory(nil) = true")
	}
}

func TestPlan(t *testing.T) {
	q := queuesOf("t", 3)
	given := map[string][]allocate.Queue{"b": {q[2], q[0]}, "a": nil}
	plan := mustPlan(t, given)
	given["b"][0].ID, plan.Of("b")[0].ID = 7, 8
	if got := maps.Collect(plan.All()); !reflect.DeepEqual(got, map[string][]allocate.Queue{"a": nil, "b": {q[0], q[2]}}) {
		t.Errorf("the plan is %v", got)
	}
	for id := range plan.All() {
		if id != "a" {
			t.Errorf("the first member is %s", id)
		}
		break
	}
	if owner, ok := plan.Owner(allocate.Queue{Topic: "t", ID: 2, Zone: "any"}); owner != "b" || !ok {
		t.Errorf("the owner of queue 2 is %q, %t", owner, ok)
	}
	for _, p := range []allocate.Plan{plan, {}} {
		if _, ok := p.Owner(q[1]); ok || p.Of("c") != nil {
			t.Error("found what the plan does not have")
		}
	}

	_, err := allocate.NewPlan(map[string][]allocate.Queue{"a": q, "b": {{Topic: "t", ID: 1, Zone: "z"}}, "c": nil})
	wantError(t, "two owners", err, `queue 1 of topic "t" is repeated in the plan, under ["a" "b"]`)
	_, err = allocate.NewPlan(map[string][]allocate.Queue{"": q})
	wantError(t, "no name", err, "empty ID")
}
