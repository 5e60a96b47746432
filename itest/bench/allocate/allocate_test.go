// Package allocate_test times one rebalance on the leader of a Kafka group, after one member has joined: from the
// members' encoded subscriptions and history to the finished assignment. Cases are named members x topics x partitions.
package allocate_test

import (
	"testing"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/core/allocate"
	"github.com/evenkeel/evenkeel/itest/bench/internal/measure"
)

var (
	manyTopics = workload{members: 2000, topics: 100, partitions: 1000}
	oneTopic   = workload{members: 2000, topics: 1, partitions: 100_000}
	everyday   = workload{members: 100, topics: 1, partitions: 1000}
)

func againstFranzGo(b *testing.B, name string, w workload, rounds int) {
	b.Run(name+w.String(), func(b *testing.B) {
		g := w.group()
		measure.Costs(b, "ms", rounds, evenkeel(b, g, allocate.Sticky()), franzGo(b, g))
	})
}

// Targets: x-franz of 2 or more on many topics, and of 1 or more on one topic of 100,000 partitions.
func BenchmarkSticky(b *testing.B) {
	againstFranzGo(b, "", manyTopics, 15)
	againstFranzGo(b, "", oneTopic, 41)
	againstFranzGo(b, "", everyday, 101)
	shuffled := oneTopic
	shuffled.shuffled = true
	againstFranzGo(b, "shuffled/", shuffled, 41)
}

// BenchmarkCooperative is the first round of a cooperative rebalance through franz-go's hook, which the Source uses too.
func BenchmarkCooperative(b *testing.B) {
	g := manyTopics.group()
	g.withheld = len(g.partitions) / len(g.members)
	ours := func() kgo.GroupBalancer { return kafka.FranzBalancer(allocate.Sticky(), g.members[0].config) }
	measure.Costs(b, "ms", 9, viaFranzGo(b, "evenkeel", g, ours), viaFranzGo(b, "franz", g, kgo.CooperativeStickyBalancer))
}

// Target: x-roundrobin of 1 or more. On many topics RoundRobin moves nothing, because it leaves the newcomer and half the
// other members without partitions.
func BenchmarkStable(b *testing.B) {
	for _, w := range []workload{manyTopics, oneTopic} {
		b.Run(w.String(), func(b *testing.B) {
			g := w.group()
			measure.Costs(b, "ms", 3, evenkeel(b, g, allocate.Stable()), roundRobin(b, g))
		})
	}
}
