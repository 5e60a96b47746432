package allocate_test

import (
	"cmp"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/evenkeel/evenkeel/core/allocate"
)

func mustAllocate(t testing.TB, s allocate.Strategy, g allocate.Group) allocate.Plan {
	t.Helper()
	plan, err := s.Allocate(g)
	if err != nil {
		t.Fatalf("%s: %v", s.Name(), err)
	}
	return plan
}

func mustPlan(t testing.TB, queues map[string][]allocate.Queue) allocate.Plan {
	t.Helper()
	plan, err := allocate.NewPlan(queues)
	if err != nil {
		t.Fatal(err)
	}
	return plan
}

func samePlan(a, b allocate.Plan) bool {
	return maps.EqualFunc(maps.Collect(a.All()), maps.Collect(b.All()), slices.Equal)
}

func seeded(seed int) *rand.Rand { return rand.New(rand.NewPCG(uint64(seed), 1)) }

func queuesOf(topic string, n int) []allocate.Queue {
	queues := make([]allocate.Queue, n)
	for i := range queues {
		queues[i] = allocate.Queue{Topic: topic, ID: i}
	}
	return queues
}

func randomMembers(r *rand.Rand, n int) []allocate.Member {
	members := make([]allocate.Member, n)
	for i := range members {
		members[i].ID = fmt.Sprintf("10.0.%d.%d@%d", r.IntN(256), r.IntN(256), r.Uint32())
	}
	return members
}

// shape bounds a random group.
type shape struct {
	members, queues, topics, weight int
	mixed                           bool
}

// randomGroup has zones more often than not, gaps in its queue IDs, and a previous plan that is partly out of date.
func randomGroup(t testing.TB, r *rand.Rand, s shape) allocate.Group {
	zones := []string{"", "a", "b", "c", "d"}[:1+r.IntN(5)]
	topics, weight := 1+r.IntN(s.topics), 1+r.IntN(2)*(s.weight-1)
	g := allocate.Group{Members: randomMembers(r, 1+r.IntN(s.members))}
	for i := range g.Members {
		m := &g.Members[i]
		m.Zone, m.Weight = zones[r.IntN(len(zones))], r.IntN(weight+1)
		for n := r.IntN(topics + 1); s.mixed && n > 0; n-- {
			m.Topics = append(m.Topics, fmt.Sprint("t", r.IntN(topics+1)))
		}
	}
	previous := map[string][]allocate.Queue{"left": queuesOf("deleted", 2)}
	next := map[allocate.Queue]int{}
	for range r.IntN(s.queues + 1) {
		q := allocate.Queue{Topic: fmt.Sprint("t", r.IntN(topics)), Broker: fmt.Sprint("b", r.IntN(2))}
		next[q] += 1 + r.IntN(10)/9
		q.ID = next[q] - 1
		// The lesser of two draws, so that the previous plan is lopsided.
		if owner := min(r.IntN(len(g.Members)+1), r.IntN(2*len(g.Members))); owner < len(g.Members) {
			previous[g.Members[owner].ID] = append(previous[g.Members[owner].ID], q)
		} else if r.IntN(2) == 0 {
			previous["left"] = append(previous["left"], q)
		}
		if q.Zone = zones[r.IntN(len(zones))]; r.IntN(12) > 0 {
			g.Queues = append(g.Queues, q)
		}
	}
	g.Previous = mustPlan(t, previous)
	return g
}

func subscribes(m allocate.Member, q allocate.Queue) bool {
	return len(m.Topics) == 0 || slices.Contains(m.Topics, q.Topic)
}

func weightOf(m allocate.Member) int64 { return int64(max(m.Weight, 1)) }

// moved counts the queues that have an owner in both plans, and not the same one.
func moved(before, after allocate.Plan) (n int) {
	for id, queues := range after.All() {
		for _, q := range queues {
			if owner, ok := before.Owner(q); ok && owner != id {
				n++
			}
		}
	}
	return n
}

func countsOf(members []allocate.Member, plan allocate.Plan) []int {
	counts := make([]int, len(members))
	for i, m := range members {
		counts[i] = len(plan.Of(m.ID))
	}
	return counts
}

// isEven reports whether every count is less than 1 away from the member's exact share.
func isEven(members []allocate.Member, counts []int) bool {
	var total, queues int64
	for i, m := range members {
		total += weightOf(m)
		queues += int64(counts[i])
	}
	for i, m := range members {
		if gap := int64(counts[i])*total - queues*weightOf(m); gap <= -total || gap >= total {
			return false
		}
	}
	return true
}

func compareQueues(a, b allocate.Queue) int {
	return cmp.Or(cmp.Compare(a.Topic, b.Topic), cmp.Compare(a.Broker, b.Broker), cmp.Compare(a.ID, b.ID))
}

func shuffle[E any](r *rand.Rand, s []E) {
	r.Shuffle(len(s), func(i, j int) { s[i], s[j] = s[j], s[i] })
}
