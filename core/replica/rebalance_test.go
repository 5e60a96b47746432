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

func topicsOf(layouts ...replica.Layout) []replica.Topic {
	topics := make([]replica.Topic, len(layouts))
	for i, layout := range layouts {
		topics[i].Layout = layout
	}
	return topics
}

// staggered returns topics as Kafka would have created them.
func staggered(t *testing.T, brokers []replica.Broker, topics, partitions, replicas int) []replica.Topic {
	t.Helper()
	random := rand.New(rand.NewPCG(1, 1))
	list := make([]replica.Topic, topics)
	for i := range list {
		var err error
		spec := replica.Spec{Partitions: partitions, Replicas: replicas, StartIndex: random.IntN(1000)}
		if list[i].Layout, err = replica.Classic(brokers, spec); err != nil {
			t.Fatal(err)
		}
	}
	return list
}

func rebalanceTopics(t *testing.T, brokers []replica.Broker, from []replica.Topic) []replica.Layout {
	t.Helper()
	to, err := replica.RebalanceTopics(brokers, from)
	if err != nil {
		t.Fatal(err)
	}
	for i := range to {
		checkValid(t, brokers, from[i].Layout, to[i])
	}
	return to
}

func checkOptimal(t *testing.T, brokers []replica.Broker, layouts ...replica.Layout) {
	t.Helper()
	from := topicsOf(layouts...)
	to := rebalanceTopics(t, brokers, from)
	if got, want := scoreOf(len(brokers), from, to), exhaustive(len(brokers), from, anySpread(brokers)); got != want {
		t.Errorf("brokers %v: %v became %v, which scores %v; the best is %v", brokers, layouts, to, got, want)
	}
	if all := slices.Concat(to...); failoverSkew(all) != bestFailoverSkew(all, 0) {
		t.Errorf("brokers %v: %v could fail over more evenly", brokers, to)
	}
}

// smallCase returns up to 5 brokers and 3 topics. Layouts may name brokers that have left.
func smallCase(seed uint64) (*rand.Rand, []replica.Broker, []replica.Layout) {
	random := rand.New(rand.NewPCG(seed, 0))
	n := 2 + random.IntN(4)
	layouts := make([]replica.Layout, 1+random.IntN(3))
	pool := n - 2 + random.IntN(4)
	for i := range layouts {
		high := 1 + random.IntN(min(n, 4))
		low := high
		if seed%4 == 1 {
			low = 1
		}
		layouts[i] = randomLayout(random, 1+random.IntN((11-n)/len(layouts)), max(high, pool), low, high)
	}
	return random, randomBrokers(random, n, 4), layouts
}

func TestRebalanceMatchesExhaustiveSearch(t *testing.T) {
	for seed := range uint64(300 * *scale) {
		_, brokers, layouts := smallCase(seed)
		checkOptimal(t, brokers, layouts...)
	}
}

func TestDoublingAClusterEvensEveryTopic(t *testing.T) {
	for _, racks := range []string{"------", "abcabc"} {
		from, brokers := staggered(t, racked(racks), 20, 24, 3), racked(racks+racks)
		to := rebalanceTopics(t, brokers, from)
		for _, layout := range to {
			if replicas, leaders := counts(12, layout); gap(replicas) != 0 || gap(leaders) != 0 {
				t.Errorf("%s: a topic has replicas %v, leaders %v", racks, replicas, leaders)
			}
		}
		// The new brokers need half of the replicas and half of the leaders.
		if s := scoreOf(12, from, to); s[copies] != 720 || s[newLeaders] != 240 {
			t.Errorf("%s: %d copies and %d new leaders, want 720 and 240", racks, s[copies], s[newLeaders])
		}
		checkFailover(t, brokers, to, 2)
	}
}

// checkFailover compares what each broker in another rack would take over from a failed one.
func checkFailover(t *testing.T, brokers []replica.Broker, layouts []replica.Layout, allowedGap int) {
	t.Helper()
	for _, failed := range brokers {
		taken := make([]int, len(brokers))
		for _, ids := range slices.Concat(layouts...) {
			if ids[0] == failed.ID {
				taken[ids[1]]++
			}
		}
		var shares []int
		for _, b := range brokers {
			if b != failed && (b.Rack == "" || b.Rack != failed.Rack) {
				shares = append(shares, taken[b.ID])
			}
		}
		if gap(shares) > allowedGap {
			t.Errorf("broker %d of %d fails over as %v", failed.ID, len(brokers), taken)
		}
	}
}

func TestManyTopicsEndWithinOne(t *testing.T) {
	for seed := range uint64(20 * *scale) {
		random := rand.New(rand.NewPCG(seed, 4))
		n := 4 + random.IntN([]int{8, 80}[seed%2])
		layouts := make([]replica.Layout, 1+random.IntN(30))
		for i := range layouts {
			replicas := 1 + random.IntN(4)
			layouts[i] = randomLayout(random, 1+random.IntN(40), max(replicas, n/2+random.IntN(n)), replicas, replicas)
		}
		brokers := randomBrokers(random, n, 0)
		to := rebalanceTopics(t, brokers, topicsOf(layouts...))
		for _, layout := range append(to, slices.Concat(to...)) {
			if replicas, leaders := counts(n, layout); gap(replicas) > 1 || gap(leaders) > 1 {
				t.Errorf("seed %d: replicas %v, leaders %v", seed, replicas, leaders)
			}
		}
		if again := rebalanceTopics(t, brokers, topicsOf(to...)); !reflect.DeepEqual(again, to) {
			t.Errorf("seed %d: a balanced layout changed", seed)
		}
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

func TestPlaceAndGrowMatchExhaustiveSearch(t *testing.T) {
	for seed := range uint64(300 * *scale) {
		random := rand.New(rand.NewPCG(seed, 2))
		n := 2 + random.IntN(4)
		brokers := randomBrokers(random, n, 3)
		spec := replica.Spec{Partitions: 1 + random.IntN(4), Replicas: 1 + random.IntN(n)}
		other, own := randomLayout(random, random.IntN(10), n, 1, n), randomLayout(random, random.IntN(3), n, spec.Replicas, spec.Replicas)
		got, err := replica.Place(brokers, spec, other)
		if len(own) > 0 {
			got, err = replica.Grow(brokers, own, spec.Partitions, other)
		}
		if err != nil {
			t.Fatal(err)
		}
		checkValid(t, brokers, classic(t, brokers, spec.Partitions, spec.Replicas), got)
		to := []replica.Layout{other, slices.Concat(own, got)}
		from := []replica.Topic{{Layout: other, Fixed: true}, {Layout: to[1]}}
		onlyNew := func(c choice) choice {
			return func(t, p int, was []int) [][]int {
				if p < len(own) {
					return [][]int{was}
				}
				return c(t, p, was)
			}
		}
		s, best := scoreOf(n, from, to), exhaustive(n, from, onlyNew(anySpread(brokers)))
		if !slices.Equal(s[:topicLeaders], best[:topicLeaders]) || len(own) == 0 && s[topicLeaders] != best[topicLeaders] {
			t.Errorf("brokers %v: %v scores %v; the best is %v", brokers, to, s, best)
		}
		if best := exhaustive(n, from, onlyNew(reordered(to))); s != best {
			t.Errorf("brokers %v: %v could have better leaders", brokers, to)
		}
	}
}

func TestANewBrokerDoesNotGetAllOfANewTopic(t *testing.T) {
	existing := classic(t, racked("-----"), 300, 3)
	got, err := replica.Place(racked("------"), replica.Spec{Partitions: 25, Replicas: 3}, existing)
	if replicas, leaders := counts(6, got); err != nil || gap(replicas) != 1 || replicas[5] != 13 ||
		!slices.Equal(leaders, []int{4, 4, 4, 4, 4, 5}) {
		t.Errorf("got replicas %v, leaders %v, error %v", replicas, leaders, err)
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
			// One partition cannot fill all of the emptiest brokers if they share racks.
			before, _ := counts(len(brokers), topics...)
			emptiest := slices.DeleteFunc(everyID(brokers), func(id int) bool { return before[id] > slices.Min(before) })
			allowed := 1
			if len(topic) == 1 && brokers[0].Rack != "" && rackCount(brokers, emptiest) < min(3, len(emptiest)) {
				allowed = 2
			}
			topics = append(topics, topic)
			if replicas, leaders := counts(len(brokers), topics...); gap(replicas) > allowed || gap(leaders) > 2 {
				t.Fatalf("%s after %d topics: replicas %v, leaders %v", racks, i+1, replicas, leaders)
			}
		}
	}
}

func everyID(brokers []replica.Broker) (ids []int) {
	for _, b := range brokers {
		ids = append(ids, b.ID)
	}
	return ids
}

func TestPlaceOnIdleBrokersIsClassic(t *testing.T) {
	brokers := racked("----")
	got, err := replica.Place(brokers, replica.Spec{Partitions: 16, Replicas: 3}, replica.Layout{{7, 8}})
	if want := classic(t, brokers, 16, 3); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %v, %v; want %v", got, err, want)
	}
}
