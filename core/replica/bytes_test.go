package replica_test

import (
	"math"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"

	"github.com/evenkeel/evenkeel/core/replica"
)

// randomSizes spans three orders of magnitude.
func randomSizes(random *rand.Rand, n int) []int64 {
	sizes := make([]int64, n)
	for i := range sizes {
		sizes[i] = int64(1e6 * math.Pow(1000, random.Float64()))
	}
	return sizes
}

func bytesHeld(n int, topics []replica.Topic, layouts []replica.Layout) (held []int64, copied int64) {
	held = make([]int64, n)
	for t, layout := range layouts {
		for p, ids := range layout {
			for _, id := range listed(n, ids) {
				if held[id] += topics[t].Bytes[p]; !slices.Contains(topics[t].Layout[p], id) {
					copied += topics[t].Bytes[p]
				}
			}
		}
	}
	return held, copied
}

func balanceBytes(t *testing.T, brokers []replica.Broker, from []replica.Topic) []replica.Layout {
	t.Helper()
	to, err := replica.BalanceBytes(brokers, from)
	if err != nil {
		t.Fatal(err)
	}
	for i := range to {
		checkValid(t, brokers, from[i].Layout, to[i])
	}
	return to
}

// leastFullest tries every valid layout, and returns the least that the fullest broker can hold.
func leastFullest(rows [][]int, sizes, held []int64, best int64) int64 {
	if fullest := slices.Max(held); len(sizes) == 0 || fullest >= best {
		return min(best, fullest)
	}
	for _, ids := range rows {
		next := slices.Clone(held)
		for _, id := range ids {
			next[id] += sizes[0]
		}
		best = leastFullest(rows, sizes[1:], next, best)
	}
	return best
}

func TestBalanceBytesIsNearExhaustiveSearch(t *testing.T) {
	cases, sum := 300**scale, 0.0
	for seed := range uint64(cases) {
		random := rand.New(rand.NewPCG(seed, 6))
		n := 3 + random.IntN(3)
		brokers, replicas := randomBrokers(random, n, 3), 1+random.IntN(3)
		rows := everyRow(n, replicas, func(ids []int) bool { return slices.IsSorted(ids) && spread(brokers, ids) })
		from := []replica.Topic{{Bytes: make([]int64, 4+random.IntN(4))}}
		for p := range from[0].Bytes {
			from[0].Layout, from[0].Bytes[p] = append(from[0].Layout, rows[random.IntN(1+len(rows)/2)]), 1000+random.Int64N(9000)
		}
		before, _ := bytesHeld(n, from, layoutsOf(from))
		held, _ := bytesHeld(n, from, balanceBytes(t, brokers, from))
		ratio := float64(slices.Max(held)) / float64(leastFullest(rows, from[0].Bytes, make([]int64, n), math.MaxInt64))
		if sum += ratio; ratio > 1.25 || slices.Max(held) > slices.Max(before) {
			t.Errorf("seed %d: %v became %v, whose fullest is %.2f times the best", seed, before, held, ratio)
		}
	}
	if mean := sum / float64(cases); mean > 1.02 {
		t.Errorf("the fullest broker is %.3f times the best on average", mean)
	}
}

func TestBalanceBytesCopiesLittleMoreThanItMust(t *testing.T) {
	for _, c := range []struct{ before, after string }{
		{"------", "------"}, {"------", "---------"}, {"--------", "------"}, {"abcabc", "abcabcabc"}, {"abcabc", "abcabca"}, {"abcdabcd", "abcdabcdab"},
	} {
		random, brokers := rand.New(rand.NewPCG(7, 7)), racked(c.after)
		from := staggered(t, racked(c.before), 30, 12, 3)
		for i := range from {
			from[i].Bytes = randomSizes(random, 12)
		}
		to := balanceBytes(t, brokers, from)
		before, _ := bytesHeld(len(brokers), from, layoutsOf(from))
		held, copied := bytesHeld(len(brokers), from, to)
		var gained int64
		for _, b := range brokers {
			var sum, peers float64
			for _, other := range brokers {
				if other.Rack == b.Rack || c.before != "abcabc" { // three racks of three replicas exchange nothing
					sum, peers = sum+float64(held[other.ID]), peers+1
				}
			}
			if off := float64(held[b.ID])/(sum/peers) - 1; math.Abs(off) > 0.0201 {
				t.Errorf("%v: broker %d is %.1f%% off its share", c, b.ID, 100*off)
			}
			gained += max(0, held[b.ID]-before[b.ID])
		}
		if copied == 0 || float64(copied) > 1.05*float64(gained) {
			t.Errorf("%v: copied %d bytes, where the brokers gained %d", c, copied, gained)
		}
		for i := range from {
			if replicas, _ := counts(len(brokers), to[i]); slices.Max(replicas) > 9 {
				t.Errorf("%v: a topic is heaped up as %v", c, replicas)
			}
			from[i].Layout = to[i]
		}
		if again := balanceBytes(t, brokers, from); !reflect.DeepEqual(again, to) {
			t.Errorf("%v: a balanced cluster changed", c)
		}
	}
}

func TestBalanceBytesCountsFixedTopics(t *testing.T) {
	got := balanceBytes(t, racked("--"), []replica.Topic{
		{Layout: replica.Layout{{0}}, Bytes: []int64{200}, Fixed: true},
		{Layout: replica.Layout{{0}, {1}, {0}}, Bytes: []int64{100, 100, 0}},
	})
	if want := []replica.Layout{{{0}}, {{1}, {1}, {0}}}; !reflect.DeepEqual(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
