package replica_test

import (
	"fmt"
	"maps"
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
		for i, id := range ids {
			if id >= n {
				continue
			}
			if replicas[id]++; i == 0 {
				leaders[id]++
			}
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

// score is the unevenness of replicas by topic and in total, the same for leaders, the copies, and the leaders changed.
// The first difference decides.
type score [6]int

const topicReplicas, totalReplicas, topicLeaders, totalLeaders, copies, newLeaders = 0, 1, 2, 3, 4, 5

// listed drops the replicas on ids from n up, which stand for brokers that have left or are cordoned.
func listed(n int, ids []int) []int {
	return slices.DeleteFunc(slices.Clone(ids), func(id int) bool { return id >= n })
}

func scoreOf(n int, from []replica.Topic, to []replica.Layout) (s score) {
	for t, layout := range to {
		replicas, leaders := counts(n, layout)
		s[topicReplicas] += squares(replicas)
		s[topicLeaders] += squares(leaders)
		s[copies] += replica.Copies(from[t].Layout, layout)
		for p, ids := range layout {
			if ids[0] != from[t].Layout[p][0] {
				s[newLeaders]++
			}
		}
	}
	replicas, leaders := counts(n, to...)
	s[totalReplicas], s[totalLeaders] = squares(replicas), squares(leaders)
	return s
}

// A choice lists what a partition may become.
type choice func(topic, partition int, was []int) [][]int

// everyRow lists each set of the given size out of n brokers, once with each member first.
func everyRow(n, size int, valid func(ids []int) bool) (rows [][]int) {
	for mask := range 1 << n {
		var ids []int
		for id := range n {
			if mask>>id&1 == 1 {
				ids = append(ids, id)
			}
		}
		for i := range ids {
			if row := slices.Concat(ids[i:], ids[:i]); len(row) == size && valid(row) {
				rows = append(rows, row)
			}
		}
	}
	return rows
}

func anySpread(brokers []replica.Broker) choice {
	return func(_, _ int, was []int) [][]int {
		return everyRow(len(brokers), len(was), func(ids []int) bool { return spread(brokers, ids) })
	}
}

// reordered allows only the replicas that the layouts have.
func reordered(layouts []replica.Layout) choice {
	return func(t, p int, _ []int) (rows [][]int) {
		ids := layouts[t][p]
		for i := range ids {
			rows = append(rows, slices.Concat(ids[i:], ids[:i]))
		}
		return rows
	}
}

// exhaustive returns the best score on up to 8 brokers. It tries every choice for each partition, and merges only the
// prefixes that have the same counts.
func exhaustive(n int, from []replica.Topic, choices choice) score {
	type tally struct{ replicas, leaders uint64 } // a byte for each broker
	type state struct{ topic, total tally }
	skew := func(counts uint64) (sum int) {
		for ; counts > 0; counts >>= 8 {
			sum += int(byte(counts)) * int(byte(counts))
		}
		return sum
	}
	keep := func(best map[state]score, at state, s score) {
		if known, ok := best[at]; !ok || slices.Compare(s[:], known[:]) < 0 {
			best[at] = s
		}
	}
	best := map[state]score{{}: {}}
	for t, topic := range from {
		for p, was := range topic.Layout {
			rows := [][]int{was}
			if !topic.Fixed {
				rows = choices(t, p, was)
			}
			next := map[state]score{}
			for _, ids := range rows {
				var add tally
				for _, id := range listed(n, ids) {
					add.replicas += 1 << (8 * id)
				}
				if ids[0] < n {
					add.leaders = 1 << (8 * ids[0])
				}
				cost := replica.Copies(replica.Layout{was}, replica.Layout{ids})
				for at, s := range best {
					at.topic = tally{at.topic.replicas + add.replicas, at.topic.leaders + add.leaders}
					if s[copies] += cost; ids[0] != was[0] {
						s[newLeaders]++
					}
					keep(next, at, s)
				}
			}
			best = next
		}
		next, least := map[state]score{}, 1<<30
		for at, s := range best {
			s[topicReplicas] += skew(at.topic.replicas)
			s[topicLeaders] += skew(at.topic.leaders)
			least = min(least, s[topicReplicas])
			keep(next, state{total: tally{at.total.replicas + at.topic.replicas, at.total.leaders + at.topic.leaders}}, s)
		}
		maps.DeleteFunc(next, func(_ state, s score) bool { return s[topicReplicas] > least }) // no later topic makes up for it
		best = next
	}
	final := map[state]score{}
	for at, s := range best {
		s[totalReplicas], s[totalLeaders] = skew(at.total.replicas), skew(at.total.leaders)
		keep(final, state{}, s)
	}
	return final[state{}]
}

// failoverSkew sums the squares of how many partitions each broker would take over from each other one.
func failoverSkew(layout replica.Layout) (sum int) {
	pairs := map[[2]int]int{}
	for _, ids := range layout {
		if len(ids) > 1 {
			pairs[[2]int(ids)]++
		}
	}
	return squares(slices.Collect(maps.Values(pairs)))
}

// bestFailoverSkew tries every order of followers.
func bestFailoverSkew(layout replica.Layout, from int) int {
	if from == len(layout) {
		return failoverSkew(layout)
	}
	best, ids := bestFailoverSkew(layout, from+1), layout[from]
	for i := 2; i < len(ids); i++ {
		ids[1], ids[i] = ids[i], ids[1]
		best = min(best, bestFailoverSkew(layout, from+1))
		ids[1], ids[i] = ids[i], ids[1]
	}
	return best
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
