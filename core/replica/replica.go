// Package replica decides which Kafka brokers hold each partition.
//
// [Place] and [Grow] lay out new partitions. [RebalanceTopics], [BalanceLeaders], [BalanceBytes], [Drain], [Replace] and
// [SetReplicas] change existing ones, copying as little as they can. [Classic] repeats Kafka's staggered assignment, and
// [Inspect] reports on any layout.
//
// A partition's replicas are always on distinct brokers, and a new replica goes to a rack that the partition lacks if
// there is one. Results depend on the arguments alone, which are never modified, and but for Classic not on the order of
// brokers. The package does no I/O.
package replica

import (
	"errors"
	"fmt"
	"math"
	"slices"
)

// maxReplicas bounds a layout's total size. It is far above what a cluster can hold, and turns a mistyped count into
// an error before it exhausts memory.
const maxReplicas = 20_000_000

// Broker is one broker of a cluster.
type Broker struct {
	// ID is Kafka's node id, from 0 to 2^31-1.
	ID int
	// Rack is compared exactly, as Kafka does. Either every broker has one or none has.
	Rack string
	// Cordoned is set if all the broker's log directories are. Kafka refuses any change to a partition that leaves a
	// replica there. So its partitions stay as they are, and those that must change leave it.
	Cordoned bool
}

// Topic is an existing topic.
type Topic struct {
	Layout Layout
	// Bytes holds the size of one replica of each partition. Only [BalanceBytes] reads it.
	Bytes []int64
	// Fixed keeps the topic as it is. It still counts towards the brokers' totals.
	Fixed bool
}

// Spec describes the partitions to lay out, up to 20 million replicas in all.
type Spec struct {
	// Partitions is how many partitions to lay out, at least 1.
	Partitions int
	// Replicas is the replication factor, from 1 to the number of brokers.
	Replicas int
	// StartIndex is where the stagger starts in the list of brokers. Kafka draws it at random.
	StartIndex int
	// FirstPartition is the id of the first partition: 0 for a new topic, the present count when growing one.
	FirstPartition int
}

// Layout lists the broker ids of each partition, preferred leader first. Partitions may differ in their number of
// replicas, so the layouts of several topics can be joined into one.
type Layout [][]int

// Validate reports the first partition that has no replicas, an impossible broker id, or a broker twice.
func (l Layout) Validate() error {
	total := 0
	var sorted []int
	for p, ids := range l {
		if len(ids) == 0 {
			return fmt.Errorf("replica: partition %d has no replicas", p)
		}
		if total += len(ids); total > maxReplicas {
			return fmt.Errorf("replica: the layout has more than %d replicas", maxReplicas)
		}
		sorted = append(sorted[:0], ids...)
		slices.Sort(sorted)
		for i, id := range sorted {
			if !validID(id) {
				return fmt.Errorf("replica: partition %d names broker %d; ids run from 0 to %d", p, id, math.MaxInt32)
			}
			if i > 0 && id == sorted[i-1] {
				return fmt.Errorf("replica: partition %d names broker %d twice", p, id)
			}
		}
	}
	return nil
}

// Copies counts the replicas that brokers must fetch to get from one layout to another. A change of order copies
// nothing, and neither does a partition that only one of the layouts has.
func Copies(from, to Layout) int {
	copies := 0
	for p := range min(len(from), len(to)) {
		for _, id := range to[p] {
			if !slices.Contains(from[p], id) {
				copies++
			}
		}
	}
	return copies
}

func validID(id int) bool { return id >= 0 && id <= math.MaxInt32 }

func validateBrokers(brokers []Broker) error {
	if len(brokers) == 0 {
		return errors.New("replica: no brokers")
	}
	seen := make(map[int]bool, len(brokers))
	for _, b := range brokers {
		if !validID(b.ID) {
			return fmt.Errorf("replica: broker id %d is outside 0 to %d", b.ID, math.MaxInt32)
		}
		if seen[b.ID] {
			return fmt.Errorf("replica: broker id %d is listed twice", b.ID)
		}
		seen[b.ID] = true
		if with, without := brokers[0], b; (with.Rack == "") != (without.Rack == "") {
			if with.Rack == "" {
				with, without = without, with
			}
			return fmt.Errorf("replica: broker %d is in rack %q but broker %d has no rack; give racks to all brokers or to none",
				with.ID, with.Rack, without.ID)
		}
	}
	return nil
}

func (s Spec) validate(c *cluster) error {
	switch {
	case s.Partitions < 1:
		return fmt.Errorf("replica: Partitions is %d; it must be at least 1", s.Partitions)
	case s.Replicas < 1:
		return fmt.Errorf("replica: Replicas is %d; it must be at least 1", s.Replicas)
	case s.Replicas > len(c.brokers):
		return fmt.Errorf("replica: Replicas is %d, more than the %s", s.Replicas, c.size())
	case s.Partitions > maxReplicas/s.Replicas:
		return fmt.Errorf("replica: %d Partitions of %d Replicas are more than %d replicas", s.Partitions, s.Replicas, maxReplicas)
	case s.StartIndex < 0:
		return fmt.Errorf("replica: StartIndex is %d; it must not be negative", s.StartIndex)
	case s.FirstPartition < 0 || s.FirstPartition > math.MaxInt32-s.Partitions:
		return fmt.Errorf("replica: FirstPartition is %d; it must be from 0 to %d", s.FirstPartition, math.MaxInt32-s.Partitions)
	}
	return nil
}
