package allocate_test

import (
	"fmt"
	"maps"
	"reflect"
	"slices"
	"testing"

	"github.com/evenkeel/evenkeel/core/allocate"
	"github.com/evenkeel/evenkeel/internal/compact"
)

type compactGroup = compact.Group[allocate.Plan, allocate.Strategy]

func newCompact(members []allocate.Member, runs ...compact.Run) (compactGroup, error) {
	return allocate.Sticky().(compact.Maker[allocate.Member, allocate.Plan, allocate.Strategy]).Compact(members, slices.Values(runs))
}

func mustCompact(t *testing.T, members []allocate.Member, runs ...compact.Run) compactGroup {
	t.Helper()
	r, err := newCompact(members, runs...)
	if err != nil {
		t.Fatal(err)
	}
	return r
}

func TestCompactGroupAgreesWithGroup(t *testing.T) {
	t.Parallel()
	for seed := range 60 {
		r := seeded(seed)
		g := randomGroup(t, r, shape{members: 6, topics: 3, weight: 3, mixed: seed%2 == 0})
		var runs []compact.Run
		for topic := range 3 {
			for first := 0; first < 12; first += r.IntN(2) * (seed % 3) { // with gaps in two cases of three
				run := compact.Run{Topic: fmt.Sprint("t", topic), First: first, Count: r.IntN(6), Zone: []string{"", "a", "b"}[r.IntN(3)]}
				for runs = append(runs, run); first < run.First+run.Count; first++ {
					g.Queues = append(g.Queues, allocate.Queue{Topic: run.Topic, ID: first, Zone: run.Zone})
				}
			}
		}
		if seed%4 > 0 {
			shuffle(r, runs)
		}
		g.Previous = mustAllocate(t, allocate.ConsistentHash(1), g)
		group := mustCompact(t, g.Members, runs...)
		for i, m := range g.Members {
			for _, q := range g.Previous.Of(m.ID) {
				group.Claim(i, slices.Index(group.Topics(), q.Topic), q.ID)
			}
		}

		for _, s := range append(covering(), foreign{allocate.Sticky()}) {
			plan, err := group.Allocate(s)
			if err != nil || !samePlan(plan, mustAllocate(t, s, g)) {
				t.Fatalf("%s, seed %d: the plans differ; error %v", s.Name(), seed, err)
			}
			got, unlisted := group.IDs(plan)
			for i, m := range g.Members {
				want := map[string][]int{}
				for _, q := range plan.Of(m.ID) {
					want[q.Topic] = append(want[q.Topic], q.ID)
					unlisted--
				}
				if !reflect.DeepEqual(got(i), want) {
					t.Fatalf("%s, seed %d: IDs gave %v, want %v", s.Name(), seed, got(i), want)
				}
			}
			if unlisted != 0 {
				t.Fatalf("%s, seed %d: IDs miscounts by %d", s.Name(), seed, unlisted)
			}
		}
	}
}

func TestCompactGroupHistory(t *testing.T) {
	q := queuesOf("t", 5)
	r := mustCompact(t, []allocate.Member{{ID: "c"}, {ID: "a"}, {ID: "b"}}, compact.Run{Topic: "t", Count: 5})
	if !samePlan(r.Previous(), allocate.Plan{}) {
		t.Error("a new group has history")
	}
	old := mustPlan(t, map[string][]allocate.Queue{"a": q[:2], "c": q[2:3], "left": q[3:]})
	r.Recall(old, func(member int) bool { return member != 0 })
	r.Claim(2, 0, 1, 4, 5, -1)
	if got := r.Previous(); !samePlan(got, mustPlan(t, map[string][]allocate.Queue{"a": q[:1], "b": {q[1], q[4]}, "c": nil})) {
		t.Errorf("the history is %v", maps.Collect(got.All()))
	}
	if ids, n := r.IDs(old); n != 3 || !reflect.DeepEqual([]map[string][]int{ids(0), ids(1), ids(2)}, []map[string][]int{{"t": {2}}, {"t": {0, 1}}, {}}) {
		t.Errorf("the IDs of a plan with other members are %v, %v and %v; %d in all", ids(0), ids(1), ids(2), n)
	}
}

func TestCompactGroupRefusesRepeatedQueues(t *testing.T) {
	_, err := newCompact([]allocate.Member{{ID: "a"}}, compact.Run{Topic: "t", Count: 3}, compact.Run{Topic: "t", First: 2, Count: 3})
	wantError(t, "Compact", err, `queue 2 of topic "t" is repeated`)
}
