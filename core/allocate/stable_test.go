package allocate_test

import (
	"cmp"
	"fmt"
	"hash/fnv"
	"math"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/evenkeel/evenkeel/core/allocate"
)

// stableByDefinition follows docs/formats.md word for word, for equal subscriptions: it lists and sorts every offer.
func stableByDefinition(g allocate.Group) map[string][]allocate.Queue {
	mix := func(x uint64) uint64 {
		x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
		x = (x ^ x>>27) * 0x94d049bb133111eb
		return x ^ x>>31
	}
	hash := func(text string) uint64 {
		h := fnv.New64a()
		h.Write([]byte(text))
		return mix(h.Sum64())
	}
	position := func(hash, ring uint64) uint64 { return mix(hash+ring*0x9e3779b97f4a7c15) >> 32 }
	type offer struct {
		score  uint64
		queue  allocate.Queue
		member string
		spare  bool
	}
	var (
		offers []offer
		total  uint64
		bases  = map[string]int{}
		plan   = map[string][]allocate.Queue{}
		spares = len(g.Queues)
	)
	for _, m := range g.Members {
		total += uint64(weightOf(m))
	}
	for _, m := range g.Members {
		weight := uint64(weightOf(m))
		base, rest := uint64(len(g.Queues))*weight/total, uint64(len(g.Queues))*weight%total
		bases[m.ID], plan[m.ID] = int(base), nil
		spares -= int(base)
		var delay uint64
		if lack := (total - rest) * 1024 / total; base > 0 {
			delay = 48 * lack * lack / base
		}
		for _, q := range g.Queues {
			seed, distance := mix(hash(q.Topic+"\x00"+q.Broker)+uint64(q.ID)), uint64(math.MaxUint64)
			for k := range uint64(16) {
				distance = min(distance, (position(hash(m.ID), k)-position(seed, k))%(1<<32))
			}
			offers = append(offers, offer{distance << 20 / weight, q, m.ID, false})
			if rest > 0 {
				offers = append(offers, offer{(distance + delay) << 20 / weight, q, m.ID, true})
			}
		}
	}
	slices.SortStableFunc(offers, func(a, b offer) int {
		if a.score != b.score {
			return cmp.Compare(a.score, b.score)
		}
		return cmp.Or(compareQueues(a.queue, b.queue), strings.Compare(a.member, b.member))
	})
	owned := map[allocate.Queue]bool{}
	for _, o := range offers {
		has := len(plan[o.member])
		if fits := !o.spare && has < bases[o.member] || o.spare && has == bases[o.member] && spares > 0; fits && !owned[o.queue] {
			owned[o.queue], plan[o.member] = true, append(plan[o.member], o.queue)
			if o.spare {
				spares--
			}
		}
	}
	return plan
}

func TestStableMatchesItsDefinition(t *testing.T) {
	t.Parallel()
	for seed := range 200 {
		weight := []int{3, 20, allocate.MaxWeight}[seed%3]
		g := randomGroup(t, seeded(seed), shape{members: 24, queues: 80, topics: 3, weight: weight})
		if !samePlan(mustAllocate(t, allocate.Stable(), g), mustPlan(t, stableByDefinition(g))) {
			t.Fatalf("seed %d: the plans differ", seed)
		}
	}
}

// movesPerShare is the mean number of queues that move when a random member joins size-1 others, over that member's
// share. Without history, its leaving moves the same queues back.
func movesPerShare(t testing.TB, queues, size, trials, maxWeight int) float64 {
	var moves, shares float64
	for trial := range trials {
		r := seeded(trial*1000 + size)
		g := allocate.Group{Members: randomMembers(r, size), Queues: queuesOf(fmt.Sprint("topic", trial), queues)}
		total := 0
		for i := range g.Members {
			g.Members[i].Weight = 1 + r.IntN(maxWeight)
			total += g.Members[i].Weight
		}
		with := mustAllocate(t, allocate.Stable(), g)
		shares += float64(queues*g.Members[0].Weight) / float64(total)
		g.Members = g.Members[1:]
		moves += float64(moved(with, mustAllocate(t, allocate.Stable(), g)))
	}
	return moves / shares
}

func TestStableMovesFewQueues(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		queues, members, maxWeight, trials int
		limit                              float64
	}{
		{16, 4, 1, 100, 2.5}, {64, 10, 1, 40, 2.5}, {100, 10, 1, 30, 2.5}, {100, 10, 4, 30, 2.5}, {100, 16, 1, 30, 2.5},
		{256, 32, 1, 15, 3.5}, {256, 32, 4, 15, 3.5}, {1024, 16, 1, 4, 3.5}, {1024, 64, 1, 10, 3.5},
		// With so few queues for each member, chains of displaced queues are long next to a share.
		{100, 25, 1, 30, 3.5}, {100, 50, 1, 30, 4},
	} {
		join := movesPerShare(t, c.queues, c.members+1, c.trials, c.maxWeight)
		leave := movesPerShare(t, c.queues, c.members, c.trials, c.maxWeight)
		t.Logf("%d queues, %d members, weights up to %d: join %.1f, leave %.1f", c.queues, c.members, c.maxWeight, join, leave)
		if max(join, leave) > c.limit {
			t.Errorf("that is more than %.1f times the member's share", c.limit)
		}
	}
}

func TestStableMovesFewQueuesOverAllGroupSizes(t *testing.T) {
	t.Parallel()
	var sum float64
	for size := 2; size <= 64; size++ {
		sum += movesPerShare(t, 64, size, 4, 1)
	}
	if mean := sum / 63; mean > 2.5 {
		t.Errorf("a change moves %.2f times the member's share of 64 queues, want at most 2.5", mean)
	}
}

// RocketMQ allocates each topic by a call of its own, so only chance can even out the spares.
func TestStableSpreadsSparesOverSeparateCalls(t *testing.T) {
	t.Parallel()
	const topics = 600
	for _, weights := range [][]int{{1, 1, 1, 1, 1, 1}, {1, 2, 3, 4}} {
		for _, queues := range []int{1, 4, 8} {
			members, total := randomMembers(seeded(queues), len(weights)), 0
			for i, w := range weights {
				members[i].Weight = w
				total += w
			}
			counts := make([]int, len(members))
			for topic := range topics {
				g := allocate.Group{Members: members, Queues: queuesOf(fmt.Sprint("topic-", topic), queues)}
				for i, n := range countsOf(members, mustAllocate(t, allocate.Stable(), g)) {
					counts[i] += n
				}
			}
			for i, n := range counts {
				if share := float64(topics*queues*weights[i]) / float64(total); math.Abs(float64(n)-share) > share/4 {
					t.Errorf("weights %v, topics of %d: counts are %v, but member %d is due %.0f", weights, queues, counts, i, share)
				}
			}
		}
	}
}

func TestMemoryGrowsWithQueuesPlusMembers(t *testing.T) {
	const queues, members = 6000, 2000
	g := allocate.Group{Members: randomMembers(seeded(1), members), Queues: queuesOf("orders", queues)}
	for _, s := range []allocate.Strategy{allocate.Stable(), allocate.Sticky()} {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		mustAllocate(t, s, g)
		runtime.ReadMemStats(&after)
		if each := (after.TotalAlloc - before.TotalAlloc) / (queues + members); each > 400 {
			t.Errorf("%s allocated %d bytes for each queue and member", s.Name(), each)
		}
	}
}
