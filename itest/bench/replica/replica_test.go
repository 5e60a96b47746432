// Package replica_test compares Rebalance with running Kafka's own assignment again. It needs no broker.
package replica_test

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/evenkeel/evenkeel/core/replica"
	"github.com/evenkeel/evenkeel/itest/bench/internal/measure"
)

const rounds = 5

func brokers(n, racks int) []replica.Broker {
	list := make([]replica.Broker, n)
	for id := range list {
		list[id].ID = id
		if racks > 0 {
			list[id].Rack = fmt.Sprint("rack", id%racks)
		}
	}
	return list
}

func classic(b *testing.B, list []replica.Broker, spec replica.Spec) replica.Layout {
	layout, err := replica.Classic(list, spec)
	if err != nil {
		b.Fatal(err)
	}
	return layout
}

func rebalance(b *testing.B, list []replica.Broker, current replica.Layout) replica.Layout {
	layout, err := replica.Rebalance(list, current)
	if err != nil {
		b.Fatal(err)
	}
	return layout
}

func timed(name string, work func()) measure.Contender {
	return measure.Contender{Name: name, Run: func() float64 {
		start := time.Now()
		work()
		return time.Since(start).Seconds() * 1000
	}}
}

// against reports both times, and ours as a multiple of Classic's.
func against(b *testing.B, ours measure.Contender, list []replica.Broker, spec replica.Spec) {
	ms := measure.Costs(b, "ms", rounds, ours, timed("classic", func() { classic(b, list, spec) }))
	b.ReportMetric(ms[0]/ms[1], "times-classic")
}

// BenchmarkRebalanceTime rebalances 100,000 partitions x 3 onto 200 brokers. Target: times-classic at most 30.
func BenchmarkRebalanceTime(b *testing.B) {
	spec := replica.Spec{Partitions: 100_000, Replicas: 3}
	for _, c := range []struct {
		name          string
		before, after []replica.Broker
	}{
		{"balanced", brokers(200, 0), brokers(200, 0)},
		{"add-1", brokers(199, 0), brokers(200, 0)},
		{"add-40", brokers(160, 0), brokers(200, 0)},
		{"add-190", brokers(10, 0), brokers(200, 0)},
		{"remove-20", brokers(220, 0), brokers(200, 0)},
		{"replace-20", brokers(200, 0), brokers(220, 0)[20:]},
		{"2-racks-add-40", brokers(160, 2), brokers(200, 2)},
		{"3-racks-add-40", brokers(160, 3), brokers(200, 3)},
		{"3-racks-remove-20", brokers(220, 3), brokers(200, 3)},
		{"10-racks-add-40", brokers(160, 10), brokers(200, 10)},
		{"racks-introduced", brokers(200, 0), brokers(200, 3)},
	} {
		b.Run(c.name, func(b *testing.B) {
			current := classic(b, c.before, spec)
			against(b, timed("rebalance", func() { rebalance(b, c.after, current) }), c.after, spec)
		})
	}
	// Every partition is led by its lowest broker id, so leadership must pass along long chains.
	b.Run("skewed-leaders", func(b *testing.B) {
		list := brokers(200, 0)
		current := classic(b, list, spec)
		for _, ids := range current {
			slices.Sort(ids)
		}
		against(b, timed("rebalance", func() { rebalance(b, list, current) }), list, spec)
	})
	// A tenth of the partitions have one replica, all on five brokers, so even leaders take several solutions.
	b.Run("mixed-factors", func(b *testing.B) {
		current := slices.Concat(
			classic(b, brokers(160, 0), replica.Spec{Partitions: 90_000, Replicas: 3}),
			classic(b, brokers(5, 0), replica.Spec{Partitions: 10_000, Replicas: 1}))
		after := brokers(200, 0)
		against(b, timed("rebalance", func() { rebalance(b, after, current) }), after, spec)
	})
}

// BenchmarkRebalanceGrowth goes from 160 to 200 brokers with 40,000 and 400,000 partitions. Target: growth, the ratio
// of the times per partition, near 1.
func BenchmarkRebalanceGrowth(b *testing.B) {
	for _, racks := range []int{0, 3} {
		b.Run(fmt.Sprint(racks, "-racks"), func(b *testing.B) {
			after := brokers(200, racks)
			sized := func(name string, partitions int) measure.Contender {
				current := classic(b, brokers(160, racks), replica.Spec{Partitions: partitions, Replicas: 3})
				return timed(name, func() { rebalance(b, after, current) })
			}
			ms := measure.Costs(b, "ms", rounds, sized("40k", 40_000), sized("400k", 400_000))
			b.ReportMetric(ms[1]/ms[0]/10, "growth")
		})
	}
}

// BenchmarkCopies goes from 8 to 10 brokers, with 3 replicas. Kafka's tool runs Classic again from a random start;
// this gives it the median of the starts, and then the luckiest. Target: x-classic at least 3.
func BenchmarkCopies(b *testing.B) {
	for _, c := range []struct{ partitions, racks int }{{48, 0}, {1000, 0}, {1000, 2}, {1000, 5}} {
		b.Run(fmt.Sprintf("%d-partitions-%d-racks", c.partitions, c.racks), func(b *testing.B) {
			spec, after := replica.Spec{Partitions: c.partitions, Replicas: 3}, brokers(10, c.racks)
			current := classic(b, brokers(8, c.racks), spec)
			var again []int
			for spec.StartIndex = range len(after) {
				again = append(again, replica.Copies(current, classic(b, after, spec)))
			}
			slices.Sort(again)
			counted := func(name string, copies int) measure.Contender {
				return measure.Contender{Name: name, Run: func() float64 { return float64(copies) }}
			}
			measure.Costs(b, "copies", 1, counted("rebalance", replica.Copies(current, rebalance(b, after, current))),
				counted("classic", again[len(again)/2]), counted("luckiest", again[0]))
		})
	}
}

// BenchmarkPlaceTime places 100,000 partitions x 3 on 200 brokers, of which 160 already carry as many. It has no target.
func BenchmarkPlaceTime(b *testing.B) {
	spec, list := replica.Spec{Partitions: 100_000, Replicas: 3}, brokers(200, 3)
	existing := classic(b, list[:160], spec)
	against(b, timed("place", func() {
		if _, err := replica.Place(list, spec, existing); err != nil {
			b.Fatal(err)
		}
	}), list, spec)
}
