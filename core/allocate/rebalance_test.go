package allocate_test

import (
	"fmt"
	"maps"
	"math"
	"reflect"
	"slices"
	"testing"

	"github.com/evenkeel/evenkeel/core/allocate"
)

func mustRebalance(t *testing.T, members []allocate.Member, runs ...allocate.Run) *allocate.Rebalance {
	t.Helper()
	r, err := allocate.NewRebalance(members, slices.Values(runs))
	if err != nil {
		t.Fatal(err)
	}
	return r
}

func TestRebalanceAgreesWithGroup(t *testing.T) {
	t.Parallel()
	for seed := range 60 {
		r := seeded(seed)
		g := randomGroup(t, r, shape{members: 6, topics: 3, weight: 3, mixed: seed%2 == 0})
		var runs []allocate.Run
		for topic := range 3 {
			for first := 0; first < 12; first += r.IntN(2) * (seed % 3) { // with gaps in two cases of three
				run := allocate.Run{Topic: fmt.Sprint("t", topic), First: first, Count: r.IntN(6), Zone: []string{"", "a", "b"}[r.IntN(3)]}
				for runs = append(runs, run); first < run.First+run.Count; first++ {
					g.Queues = append(g.Queues, allocate.Queue{Topic: run.Topic, ID: first, Zone: run.Zone})
				}
			}
		}
		if seed%4 > 0 {
			shuffle(r, runs)
		}
		g.Previous = mustAllocate(t, allocate.ConsistentHash(1), g)
		rebalance := mustRebalance(t, g.Members, runs...)
		for i, m := range g.Members {
			for _, q := range g.Previous.Of(m.ID) {
				rebalance.Claim(i, slices.Index(rebalance.Topics(), q.Topic), q.ID)
			}
		}

		for _, s := range append(covering(), foreign{allocate.Sticky()}) {
			plan, err := rebalance.Allocate(s)
			if err != nil || !samePlan(plan, mustAllocate(t, s, g)) {
				t.Fatalf("%s, seed %d: the plans differ; error %v", s.Name(), seed, err)
			}
			got, unlisted := rebalance.IDs(plan)
			for i, m := range g.Members {
				want := map[string][]int{}
				for _, q := range plan.Of(m.ID) {
					want[q.Topic] = append(want[q.Topic], q.ID)
					unlisted--
				}
				if !reflect.DeepEqual(got[i], want) {
					t.Fatalf("%s, seed %d: IDs gave %v, want %v", s.Name(), seed, got[i], want)
				}
			}
			if unlisted != 0 {
				t.Fatalf("%s, seed %d: IDs miscounts by %d", s.Name(), seed, unlisted)
			}
		}
	}
}

func TestRebalanceHistory(t *testing.T) {
	q := queuesOf("t", 5)
	r := mustRebalance(t, []allocate.Member{{ID: "c"}, {ID: "a"}, {ID: "b"}}, allocate.Run{Topic: "t", Count: 5})
	if !samePlan(r.Previous(), allocate.Plan{}) {
		t.Error("a new Rebalance has history")
	}
	old := mustPlan(t, map[string][]allocate.Queue{"a": q[:2], "c": q[2:3], "left": q[3:]})
	r.Recall(old, func(member int) bool { return member != 0 })
	r.Claim(2, 0, 1, 4, 5, -1)
	for _, outside := range [][2]int{{3, 0}, {-1, 0}, {0, 1}, {0, -1}} {
		r.Claim(outside[0], outside[1], 0)
	}
	if got := r.Previous(); !samePlan(got, mustPlan(t, map[string][]allocate.Queue{"a": q[:1], "b": {q[1], q[4]}, "c": nil})) {
		t.Errorf("the history is %v", maps.Collect(got.All()))
	}
	if ids, n := r.IDs(old); n != 3 || !reflect.DeepEqual(ids, []map[string][]int{{"t": {2}}, {"t": {0, 1}}, nil}) {
		t.Errorf("the IDs of a plan with other members are %v, %d", ids, n)
	}
}

func TestRebalanceRefusesBadInput(t *testing.T) {
	members := []allocate.Member{{ID: "a"}}
	for want, runs := range map[string][]allocate.Run{
		"a run of -1":                      {{Count: -1}},
		"in all":                           {{Count: 1}, {First: 1, Count: math.MaxInt}},
		`queue 2 of topic "t" is repeated`: {{Topic: "t", Count: 3}, {Topic: "t", First: 2, Count: 3}},
	} {
		_, err := allocate.NewRebalance(members, slices.Values(runs))
		wantError(t, "NewRebalance", err, want)
	}
	_, err := mustRebalance(t, members).Allocate(nil)
	wantError(t, "Allocate", err, "strategy is nil")
	_, err = new(allocate.Rebalance).Allocate(allocate.Sticky())
	wantError(t, "the zero Rebalance", err, "no members")
}
