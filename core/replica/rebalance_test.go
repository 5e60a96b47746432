package replica_test

import (
	"flag"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/evenkeel/evenkeel/core/replica"
)

var scale = flag.Int("scale", 1, "multiplies the number of random cases")

func rebalance(t *testing.T, brokers []replica.Broker, from replica.Layout) replica.Layout {
	t.Helper()
	to, err := replica.Rebalance(brokers, from)
	if err != nil {
		t.Fatal(err)
	}
	checkValid(t, brokers, from, to)
	return to
}

func classic(t *testing.T, brokers []replica.Broker, partitions, replicas int) replica.Layout {
	t.Helper()
	layout, err := replica.Classic(brokers, replica.Spec{Partitions: partitions, Replicas: replicas})
	if err != nil {
		t.Fatal(err)
	}
	return layout
}

func checkOptimal(t *testing.T, brokers []replica.Broker, from replica.Layout) {
	t.Helper()
	to := rebalance(t, brokers, from)
	if got, want := scoreOf(len(brokers), from, to), exhaustive(brokers, from); got != want {
		t.Errorf("brokers %v: %v became %v, which scores %v; the best is %v", brokers, from, to, got, want)
	}
	_, spare := bestLeaders(make([]int, len(brokers)), from, to)
	for p := range to {
		if to[p][0] != from[p][0] {
			spare--
		}
	}
	if spare != 0 {
		t.Errorf("brokers %v: %v became %v, which changes more leaders than it must", brokers, from, to)
	}
}

func TestRebalanceMatchesExhaustiveSearch(t *testing.T) {
	for seed := range uint64(200 * *scale) {
		random := rand.New(rand.NewPCG(seed, 0))
		n := 2 + random.IntN(4)
		high := 1 + random.IntN(min(n, 4))
		low := high
		if seed%2 == 1 {
			low = 1
		}
		pool := max(high, n-2+random.IntN(5))
		checkOptimal(t, randomBrokers(random, n, 4), randomLayout(random, 1+random.IntN(10-n), pool, low, high))
	}
}

func TestLargerRebalancesCannotBeImproved(t *testing.T) {
	if uneven := (replica.Layout{{0}, {0}}); !improvable(racked("--"), uneven, uneven) ||
		!improvable(racked("--"), replica.Layout{{0}, {1}}, replica.Layout{{1}, {0}}) {
		t.Fatal("the oracle accepts an uneven or a wasteful layout")
	}
	for seed := range uint64(30 * *scale) {
		random := rand.New(rand.NewPCG(seed, 3))
		n := 4 + random.IntN(12)
		brokers, replicas := randomBrokers(random, n, 4), 1+random.IntN(4)
		from := randomLayout(random, 5*n+random.IntN(50), max(replicas, n/2+random.IntN(n)), replicas, replicas)
		if improvable(brokers, from, rebalance(t, brokers, from)) {
			t.Errorf("seed %d: the result is not the best", seed)
		}
	}
}

func TestRebalanceCopiesForTheSakeOfLeaders(t *testing.T) {
	// Broker 0 must lead all that it holds, which is more than its share.
	checkOptimal(t, racked("---"), replica.Layout{{0}, {0}, {0}, {1, 2}, {2, 1}, {1, 2}, {0}, {1, 2}, {0}, {1, 2}})
	checkOptimal(t, racked("---"), replica.Layout{{0}, {0}, {0}, {1, 2}, {2, 1}, {1, 2}, {0}})

	// Brokers 3, 4 and 7 share two partitions, so one of them leads nothing until two replicas swap.
	brokers, from := racked("aaaaabbb"), replica.Layout{{3, 7}, {4, 7}, {0, 5}, {5, 0}, {1, 5}, {6, 1}, {2, 6}, {2, 6}}
	to := rebalance(t, brokers, from)
	if _, leaders := counts(8, to); gap(leaders) != 0 || replica.Copies(from, to) != 1 {
		t.Errorf("got %v: leaders %v, %d copies", to, leaders, replica.Copies(from, to))
	}
}

func TestRebalanceProperties(t *testing.T) {
	seeds := []uint64{655, 830, 1160, 1470} // even leaders across racks would unbalance the replicas
	for seed := range uint64(21 * *scale) {
		seeds = append(seeds, seed)
	}
	for _, seed := range seeds {
		random := rand.New(rand.NewPCG(seed, 1))
		n := 2 + random.IntN([]int{8, 30, 140}[seed%3])
		high := 1 + random.IntN(min(n, 5))
		brokers := randomBrokers(random, n, 5)
		from := randomLayout(random, 1+random.IntN(200), max(high, n/2+random.IntN(n)), 1+random.IntN(high), high)
		if seed%5 == 0 { // single replicas heaped on a few brokers
			from = append(from, randomLayout(random, random.IntN(200), 1+n/4, 1, 1)...)
		}
		before := make(replica.Layout, len(from))
		for p := range from {
			before[p] = slices.Clone(from[p])
		}

		to := rebalance(t, brokers, from)
		if !reflect.DeepEqual(from, before) {
			t.Fatalf("seed %d: the input was modified", seed)
		}
		replicas, leaders := counts(n, to)
		mixed := slices.ContainsFunc(from, func(ids []int) bool { return len(ids) != len(from[0]) })
		if gap(leaders) > 1 && (brokers[0].Rack == "" || !mixed) {
			t.Errorf("seed %d: leaders %v, with replicas %v on %v", seed, leaders, replicas, brokers)
		}
		for _, a := range brokers {
			for _, b := range brokers {
				if a.Rack == b.Rack && (replicas[a.ID] > replicas[b.ID]+1 || leaders[a.ID] > leaders[b.ID]+1) {
					t.Fatalf("seed %d: brokers %v and %v in replicas %v, leaders %v", seed, a, b, replicas, leaders)
				}
			}
		}
		if again := rebalance(t, brokers, to); gap(leaders) <= 1 && !reflect.DeepEqual(again, to) {
			t.Errorf("seed %d: a balanced layout changed", seed)
		}
		random.Shuffle(n, func(i, j int) { brokers[i], brokers[j] = brokers[j], brokers[i] })
		if shuffled, err := replica.Rebalance(brokers, from); err != nil || !reflect.DeepEqual(shuffled, to) {
			t.Errorf("seed %d: the order of brokers matters (error %v)", seed, err)
		}
	}
}

func TestRebalanceCopiesOnlyWhatJoinsOrLeaves(t *testing.T) {
	for _, c := range []struct {
		before, after string
		want          int
	}{
		{"--------", "----------", 2 * 540},
		{"----------", "--------", 2 * 540},
		{"abcabc", "abcabcabc", 3 * 600},
		{"abcabcabc", "abcabcab", 600},
		{"abcabc", "abcabc", 0},
		{strings.Repeat("-", 90), strings.Repeat("-", 100), 10 * 54},
	} {
		from := classic(t, racked(c.before), 1800, 3)
		if got := replica.Copies(from, rebalance(t, racked(c.after), from)); got != c.want {
			t.Errorf("%s to %s: %d copies, want %d", c.before, c.after, got, c.want)
		}
	}
}

func TestRebalanceSpreadsMovesOverJoinedTopics(t *testing.T) {
	topic := classic(t, racked("--------"), 200, 3)
	to := rebalance(t, racked("----------"), slices.Repeat(topic, 10))
	for part := range slices.Chunk(to, len(topic)) {
		if copies := replica.Copies(topic, part); copies < 60 || copies > 180 {
			t.Errorf("one topic had %d copies; its share is 120", copies)
		}
	}
}

func TestPlaceMatchesExhaustiveSearch(t *testing.T) {
	for seed := range uint64(300 * *scale) {
		random := rand.New(rand.NewPCG(seed, 2))
		n := 2 + random.IntN(4)
		brokers := randomBrokers(random, n, 3)
		existing := randomLayout(random, random.IntN(10), n, 1, n)
		spec := replica.Spec{Partitions: 1 + random.IntN(4), Replicas: 1 + random.IntN(n)}
		got, err := replica.Place(brokers, spec, existing)
		if err != nil {
			t.Fatal(err)
		}
		checkValid(t, brokers, classic(t, brokers, spec.Partitions, spec.Replicas), got)
		s := scoreOf(n, got, got, existing)
		if want := exhaustive(brokers, got, existing); s[0] != want[0] {
			t.Errorf("brokers %v with %v: %v scores %v; the best is %v", brokers, existing, got, s, want)
		}
		_, leaders := counts(n, existing)
		if want, _ := bestLeaders(leaders, got, got); s[1] != want {
			t.Errorf("brokers %v with %v: %v could have better leaders", brokers, existing, got)
		}
	}
}

func TestPlaceKeepsManySmallTopicsEven(t *testing.T) {
	for _, racks := range []string{"-------", "abcabc", "abcdabcd"} {
		brokers := racked(racks)
		var topics []replica.Layout
		for i := range 100 {
			topic, err := replica.Place(brokers, replica.Spec{Partitions: 1 + i%3, Replicas: 3}, topics...)
			if err != nil {
				t.Fatal(err)
			}
			topics = append(topics, topic)
			if replicas, leaders := counts(len(brokers), topics...); gap(replicas) > 1 || gap(leaders) > 2 {
				t.Fatalf("%s after %d topics: replicas %v, leaders %v", racks, i+1, replicas, leaders)
			}
		}
	}
}

func TestPlaceOnIdleBrokersIsClassic(t *testing.T) {
	brokers := racked("----")
	got, err := replica.Place(brokers, replica.Spec{Partitions: 16, Replicas: 3}, replica.Layout{{7, 8}})
	if want := classic(t, brokers, 16, 3); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %v, %v; want %v", got, err, want)
	}
}
