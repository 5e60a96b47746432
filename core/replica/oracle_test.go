package replica_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/evenkeel/evenkeel/core/replica"
)

// racked numbers brokers from 0, one for each letter, which is its rack. A dash is no rack.
func racked(letters string) []replica.Broker {
	brokers := make([]replica.Broker, len(letters))
	for id, letter := range letters {
		brokers[id].ID = id
		if letter != '-' {
			brokers[id].Rack = string(letter)
		}
	}
	return brokers
}

func randomBrokers(random *rand.Rand, n, maxRacks int) []replica.Broker {
	brokers := make([]replica.Broker, n)
	racks := random.IntN(maxRacks + 1)
	for id := range brokers {
		brokers[id].ID = id
		if racks > 0 {
			brokers[id].Rack = fmt.Sprint("rack", random.IntN(racks))
		}
	}
	return brokers
}

// randomLayout uses ids below pool, and replication factors from low to high.
func randomLayout(random *rand.Rand, partitions, pool, low, high int) replica.Layout {
	layout := make(replica.Layout, partitions)
	for p := range layout {
		layout[p] = random.Perm(pool)[:low+random.IntN(high-low+1)]
		if p > 0 && random.IntN(3) == 0 {
			layout[p] = slices.Clone(layout[p-1]) // clumps make the hard cases
		}
	}
	return layout
}

// spread reports whether ids, which index brokers, are distinct and on as many racks as possible.
func spread(brokers []replica.Broker, ids []int) bool {
	all, used, distinct := map[string]bool{}, map[string]bool{}, map[int]bool{}
	for _, b := range brokers {
		all[b.Rack] = true
	}
	for _, id := range ids {
		if id >= len(brokers) {
			return false
		}
		used[brokers[id].Rack], distinct[id] = true, true
	}
	return len(distinct) == len(ids) && len(used) == min(len(ids), len(all))
}

func checkValid(t *testing.T, brokers []replica.Broker, from, to replica.Layout) {
	t.Helper()
	if len(to) != len(from) {
		t.Fatalf("got %d partitions, want %d", len(to), len(from))
	}
	for p, ids := range to {
		if len(ids) != len(from[p]) || !spread(brokers, ids) {
			t.Fatalf("brokers %v: partition %d went from %v to %v", brokers, p, from[p], ids)
		}
	}
}

func counts(n int, layouts ...replica.Layout) (replicas, leaders []int) {
	replicas, leaders = make([]int, n), make([]int, n)
	for _, ids := range slices.Concat(layouts...) {
		leaders[ids[0]]++
		for _, id := range ids {
			replicas[id]++
		}
	}
	return replicas, leaders
}

func gap(loads []int) int { return slices.Max(loads) - slices.Min(loads) }

func squares(loads []int) (sum int) {
	for _, n := range loads {
		sum += n * n
	}
	return sum
}

// score is replica unevenness, leader unevenness and copies; the first difference decides.
type score [3]int

func scoreOf(n int, from, to replica.Layout, existing ...replica.Layout) score {
	replicas, leaders := counts(n, append(existing, to)...)
	return score{squares(replicas), squares(leaders), replica.Copies(from, to)}
}

// exhaustive returns the best score of all valid layouts on up to 8 brokers. It tries every replica set and leader for
// each partition, and merges only the prefixes that have the same counts.
func exhaustive(brokers []replica.Broker, from replica.Layout, existing ...replica.Layout) score {
	type tally struct{ replicas, leaders uint64 } // a byte for each broker
	fewest := map[tally]int{{}: 0}
	for _, was := range from {
		next := map[tally]int{}
		for mask := range 1 << len(brokers) {
			var ids []int
			var held uint64
			for id := range brokers {
				if mask>>id&1 == 1 {
					ids, held = append(ids, id), held+1<<(8*id)
				}
			}
			if len(ids) != len(was) || !spread(brokers, ids) {
				continue
			}
			cost := replica.Copies(replica.Layout{was}, replica.Layout{ids})
			for before, copies := range fewest {
				for _, leader := range ids {
					after := tally{before.replicas + held, before.leaders + 1<<(8*leader)}
					if known, ok := next[after]; !ok || copies+cost < known {
						next[after] = copies + cost
					}
				}
			}
		}
		fewest = next
	}
	baseReplicas, baseLeaders := counts(len(brokers), existing...)
	best := score{1 << 30}
	for end, copies := range fewest {
		s := score{2: copies}
		for id := range brokers {
			r, l := baseReplicas[id]+int(byte(end.replicas>>(8*id))), baseLeaders[id]+int(byte(end.leaders>>(8*id)))
			s[0], s[1] = s[0]+r*r, s[1]+l*l
		}
		if slices.Compare(s[:], best[:]) < 0 {
			best = s
		}
	}
	return best
}

// bestLeaders tries every choice of leaders in to. It returns the least unevenness that they add up to with the given
// counts, and for that the fewest leaders that differ from those in from.
func bestLeaders(leaders []int, from, to replica.Layout) (unevenness, changes int) {
	if len(to) == 0 {
		return squares(leaders), 0
	}
	unevenness = 1 << 30
	for _, id := range to[0] {
		leaders[id]++
		u, c := bestLeaders(leaders, from[1:], to[1:])
		leaders[id]--
		if id != from[0][0] {
			c++
		}
		if u < unevenness || u == unevenness && c < changes {
			unevenness, changes = u, c
		}
	}
	return unevenness, changes
}

// improvable looks for a chain of single moves that evens out the replicas, or keeps them as even with fewer copies.
// A flow with no such chain is optimal, so this reaches sizes that exhaustive cannot.
func improvable(brokers []replica.Broker, from, to replica.Layout) bool {
	const none = 1 << 40
	cost := make([][]int64, len(brokers))
	for a := range cost {
		cost[a] = slices.Repeat([]int64{none}, len(brokers))
	}
	for p, ids := range to {
		for i, a := range ids {
			for b := range brokers {
				if moved := slices.Replace(slices.Clone(ids), i, i+1, b); spread(brokers, moved) {
					more := replica.Copies(from[p:], replica.Layout{moved}) - replica.Copies(from[p:], to[p:p+1])
					cost[a][b] = min(cost[a][b], int64(more))
				}
			}
		}
	}
	for via := range cost {
		for a := range cost {
			for b := range cost {
				if cost[a][via] != none && cost[via][b] != none {
					cost[a][b] = min(cost[a][b], cost[a][via]+cost[via][b])
				}
			}
		}
	}
	load, _ := counts(len(brokers), to)
	for a := range cost {
		for b, c := range cost[a] {
			if c != none && load[a] > load[b]+1 || c < 0 && (a == b || load[a] > load[b]) {
				return true
			}
		}
	}
	return false
}
