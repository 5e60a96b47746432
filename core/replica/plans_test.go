package replica_test

import (
	"math"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/evenkeel/evenkeel/core/replica"
)

func layoutsOf(topics []replica.Topic) []replica.Layout {
	layouts := make([]replica.Layout, len(topics))
	for i, topic := range topics {
		layouts[i] = topic.Layout
	}
	return layouts
}

func rackCount(brokers []replica.Broker, ids []int) int {
	racks := map[string]bool{}
	for _, id := range ids {
		racks[brokers[id].Rack] = true
	}
	return len(racks)
}

func within(all, some []int) bool {
	return !slices.ContainsFunc(some, func(id int) bool { return !slices.Contains(all, id) })
}

// keeping allows the rows of a width that keep the most replicas and the leader, and then have the most racks.
func keeping(brokers []replica.Broker, width func(was []int) int) choice {
	return func(_, _ int, was []int) [][]int {
		left := listed(len(brokers), was)
		rows := everyRow(len(brokers), width(was), func(ids []int) bool {
			return (within(ids, left) || within(left, ids)) && (ids[0] == was[0] || was[0] >= len(brokers))
		})
		most := 0
		for _, ids := range rows {
			most = max(most, rackCount(brokers, ids))
		}
		return slices.DeleteFunc(rows, func(ids []int) bool { return rackCount(brokers, ids) < most })
	}
}

// checkBest demands the best replicas among the choices, and the best leaders for those.
func checkBest(t *testing.T, brokers []replica.Broker, from []replica.Topic, to []replica.Layout, choices choice) {
	t.Helper()
	chosen := func(topic, p int, was []int) [][]int {
		return slices.DeleteFunc(choices(topic, p, was), func(ids []int) bool { return !within(ids, to[topic][p]) })
	}
	for topic, layout := range to {
		for p, ids := range layout {
			was := from[topic].Layout[p]
			if from[topic].Fixed && !slices.Equal(ids, was) || !from[topic].Fixed &&
				!slices.ContainsFunc(chosen(topic, p, was), func(row []int) bool { return row[0] == ids[0] && len(row) == len(ids) }) {
				t.Fatalf("brokers %v: %v became %v", brokers, was, ids)
			}
		}
	}
	got, best := scoreOf(len(brokers), from, to), exhaustive(len(brokers), from, choices)
	if !slices.Equal(got[:topicLeaders], best[:topicLeaders]) || got[copies] != best[copies] || got != exhaustive(len(brokers), from, chosen) {
		t.Errorf("brokers %v: %v became %v, which scores %v; the best is %v", brokers, from, to, got, best)
	}
}

func TestPlansMatchExhaustiveSearch(t *testing.T) {
	for seed := range uint64(400 * *scale) {
		random, brokers, layouts := smallCase(seed)
		from := topicsOf(layouts...)
		from[0].Fixed = len(from) > 1 && random.IntN(2) == 0

		to, err := replica.Drain(brokers, from)
		if err != nil {
			t.Fatal(err)
		}
		checkBest(t, brokers, from, to, keeping(brokers, func(was []int) int { return len(was) }))

		replicas := 1 + random.IntN(len(brokers))
		if to, err = replica.SetReplicas(brokers, from, replicas); err != nil {
			t.Fatal(err)
		}
		checkBest(t, brokers, from, to, keeping(brokers, func([]int) int { return replicas }))

		if to, err = replica.BalanceLeaders(brokers, from); err != nil {
			t.Fatal(err)
		}
		checkBest(t, brokers, from, to, func(topic, p int, was []int) [][]int {
			if len(listed(len(brokers), was)) < len(was) {
				return [][]int{was}
			}
			return reordered(layouts)(topic, p, was)
		})
	}
}

func TestDrainAndReplaceTouchOnlyThatBroker(t *testing.T) {
	for _, racks := range []string{"-------", "abcabca"} {
		brokers := racked(racks)
		from := staggered(t, brokers[:6], 40, 14, 3) // broker 6 is empty, so a rebalance would copy far more
		held, led := counts(6, layoutsOf(from)...)
		drained, err := replica.Drain(brokers[1:], from)
		if err != nil {
			t.Fatal(err)
		}
		replaced, err := replica.Replace(brokers, from, 0, 6)
		if err != nil {
			t.Fatal(err)
		}
		if s := scoreOf(7, from, drained); s[copies] != held[0] || s[newLeaders] != led[0] {
			t.Errorf("%s: draining %d replicas and %d leaders scores %v", racks, held[0], led[0], s)
		}
		for topic := range from {
			checkValid(t, brokers, from[topic].Layout, drained[topic])
			for p, was := range from[topic].Layout {
				want, i := slices.Clone(was), slices.Index(was, 0)
				if i >= 0 {
					want[i] = 6
				}
				if got := drained[topic][p]; slices.Contains(got, 0) || i < 0 && !slices.Equal(got, was) {
					t.Errorf("%s: draining made %v of %v", racks, got, was)
				}
				if got := replaced[topic][p]; !slices.Equal(got, want) {
					t.Errorf("%s: replacing made %v of %v", racks, got, was)
				}
			}
		}
	}
}

func TestReplacementThatCannotTakeEverything(t *testing.T) {
	// Broker 3 would repeat rack b in the first partition, and already holds the second.
	got, err := replica.Replace(racked("abab"), topicsOf(replica.Layout{{1, 0}, {3, 0}, {0, 2}, {0}}), 0, 3)
	if want := (replica.Layout{{1, 2}, {3, 2}, {3, 2}, {3}}); err != nil || !reflect.DeepEqual(got[0], want) {
		t.Errorf("got %v, %v; want %v", got, err, want)
	}
}

// Kafka refuses even a change of order while a partition names a cordoned broker.
func TestNoChangedPartitionNamesACordonedBroker(t *testing.T) {
	for seed := range uint64(8 * *scale) {
		random := rand.New(rand.NewPCG(seed, 5))
		brokers := randomBrokers(random, 7, 4)
		brokers[0].Cordoned = true
		from := topicsOf(randomLayout(random, 30, 5, 1, 3), randomLayout(random, 5, 5, 3, 3))
		for i := range from {
			from[i].Bytes = randomSizes(random, len(from[i].Layout))
		}
		for name, plan := range map[string]func() ([]replica.Layout, error){
			"rebalance": func() ([]replica.Layout, error) { return replica.RebalanceTopics(brokers, from) },
			"leaders":   func() ([]replica.Layout, error) { return replica.BalanceLeaders(brokers, from) },
			"bytes":     func() ([]replica.Layout, error) { return replica.BalanceBytes(brokers, from) },
			"drain": func() ([]replica.Layout, error) {
				return replica.Drain(slices.Delete(slices.Clone(brokers), 1, 2), from)
			},
			"replace":  func() ([]replica.Layout, error) { return replica.Replace(brokers, from, 1, 6) },
			"replicas": func() ([]replica.Layout, error) { return replica.SetReplicas(brokers, from, 2) },
		} {
			to, err := plan()
			if err != nil || reflect.DeepEqual(to, layoutsOf(from)) {
				t.Fatalf("seed %d, %s: no change, and error %v", seed, name, err)
			}
			was := slices.Concat(layoutsOf(from)...)
			for p, ids := range slices.Concat(to...) {
				mustChange := name == "replicas" && len(was[p]) != 2 || (name == "drain" || name == "replace") && slices.Contains(was[p], 1)
				if slices.Contains(ids, 0) != (slices.Contains(was[p], 0) && !mustChange) || slices.Contains(ids, 0) && !slices.Equal(ids, was[p]) {
					t.Errorf("seed %d, %s: %v became %v", seed, name, was[p], ids)
				}
			}
		}
		placed, err := replica.Place(brokers, replica.Spec{Partitions: 12, Replicas: 3})
		if replicas, _ := counts(7, placed); err != nil || replicas[0] != 0 {
			t.Errorf("seed %d: placed %v, error %v", seed, placed, err)
		}
	}
}

func TestPlansRefuseBadInput(t *testing.T) {
	three, one := racked("---"), topicsOf(replica.Layout{{0, 1, 2}})
	cordoned := []replica.Broker{{ID: 0}, {ID: 1}, {ID: 2, Cordoned: true}}
	sized := func(bytes ...int64) []replica.Topic { return []replica.Topic{{Layout: one[0].Layout, Bytes: bytes}} }
	errOf := func(_ []replica.Layout, err error) error { return err }
	for text, err := range map[string]error{
		"more than the 2 brokers":             errOf(replica.Drain(three[:2], one)),
		"the 2 brokers that are not cordoned": errOf(replica.SetReplicas(cordoned, one, 3)),
		"every broker is cordoned":            errOf(replica.BalanceLeaders(cordoned[2:], one)),
		"Replicas is 0":                       errOf(replica.SetReplicas(three, one, 0)),
		"cannot replace itself":               errOf(replica.Replace(three, one, 1, 1)),
		"broker 2, is cordoned":               errOf(replica.Replace(cordoned, one, 0, 2)),
		"broker 9, is not in the list":        errOf(replica.Replace(three, one, 0, 9)),
		"twice, in topic 1":                   errOf(replica.RebalanceTopics(three, topicsOf(nil, replica.Layout{{1, 1}}))),
		"0 sizes for 1 partitions":            errOf(replica.BalanceBytes(three, one)),
		"has -1 bytes":                        errOf(replica.BalanceBytes(three, sized(-1))),
		"more than 2 EiB":                     errOf(replica.BalanceBytes(three, sized(math.MaxInt64))),
	} {
		if err == nil || !strings.Contains(err.Error(), text) {
			t.Errorf("got %v, want %q", err, text)
		}
	}
}
