package kafka

import (
	"sync"

	kafkago "github.com/segmentio/kafka-go"

	"github.com/evenkeel/evenkeel/adapters/kafka/internal/wire"
)

// topicSizes holds how many partitions of each topic the group's assignment is taken to cover. The group's leader knows
// that for sure. The others go by what they saw before they joined.
type topicSizes struct {
	mu     sync.Mutex
	counts map[string]int
	shrunk bool // the last look saw fewer
}

func (s *topicSizes) set(counts map[string]int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.counts, s.shrunk = counts, false
}

func (s *topicSizes) adopt(leaders map[string][]wire.Leader) {
	counts := map[string]int{}
	for topic, partitions := range leaders {
		counts[topic] = len(partitions)
	}
	s.set(counts)
}

// changed reports whether a topic has more partitions now, or has fewer for the second time running: one broker that
// lags may report fewer, but a topic really has fewer only if it was made anew.
func (s *topicSizes) changed(leaders map[string][]wire.Leader) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	grown, shrunkBefore := false, s.shrunk
	s.shrunk = false
	for topic, partitions := range leaders {
		grown = grown || len(partitions) > s.counts[topic]
		s.shrunk = s.shrunk || len(partitions) < s.counts[topic]
	}
	return grown || s.shrunk && shrunkBefore
}

// counted notes which partitions a balancer is given. kafka-go asks one broker once, and that one may lag.
type counted struct {
	kafkago.GroupBalancer
	sizes *topicSizes
}

func (c counted) AssignGroups(members []kafkago.GroupMember, partitions []kafkago.Partition) kafkago.GroupMemberAssignments {
	counts := map[string]int{}
	for i := range partitions {
		counts[partitions[i].Topic]++
	}
	c.sizes.set(counts)
	return c.GroupBalancer.AssignGroups(members, partitions)
}
