package assign

import (
	"maps"
	"slices"

	"github.com/evenkeel/evenkeel/adapters/internal/load"
	"github.com/evenkeel/evenkeel/core/allocate"
)

// Loads is a member that measures its partitions.
type Loads interface {
	// Owned returns the load of one of this member's partitions, or zero.
	Owned(topic string, partition int) float64
	// Seen returns the loads that this member saw as the last leader. They stand in for members that have left.
	Seen() []allocate.Queue
	// Planned is called on the leader with the group and, as its Previous, the plan that is now in force. The group is
	// empty if a rebalance would stop every member.
	Planned(allocate.Group)
	// Resumed is called on a leader that has come back under its instance id, and so leads a plan that it does not know.
	Resumed()
}

// UseLoads must be called before the first join.
func (b *Balancer) UseLoads(loads Loads) { b.loads = loads }

// encodeLoads lists the loads in the order of encodeClaims.
func encodeLoads(owned map[string][]int, loads Loads) (data []byte) {
	for _, topic := range slices.Sorted(maps.Keys(owned)) {
		for _, partition := range slices.Sorted(slices.Values(owned[topic])) {
			data = load.Append(data, loads.Owned(topic, partition))
		}
	}
	return data
}

// partitionKey is a partition as user data names it.
type partitionKey struct {
	topic uint32
	id    int
}

// gatherLoads returns the loads that the members report, on top of those seen.
func (r *groupView) gatherLoads(seen []allocate.Queue) map[partitionKey]float64 {
	loads := map[partitionKey]float64{}
	for _, q := range seen {
		loads[partitionKey{topicKey(q.Topic), q.ID}] = q.Load
	}
	for _, member := range r.claimants() {
		reported := r.userData[member].loads
		for topic, partitions := range decodeClaims(r.userData[member].claims) {
			for _, id := range partitions {
				if value := load.Decode(reported); value > 0 {
					loads[partitionKey{topic, id}] = value
				}
				reported = reported[min(load.Size, len(reported)):]
			}
		}
	}
	return loads
}

func addLoads(rebalance compactGroup, loads map[partitionKey]float64) {
	keys := slices.Collect(maps.Keys(loads))
	values := make([]float64, len(keys))
	for i, key := range keys {
		values[i] = loads[key]
	}
	load.Prepare(values)
	topics := topicsByKey(rebalance)
	for i, key := range keys {
		if topic, ok := topics[key.topic]; ok && values[i] > 0 {
			rebalance.SetLoad(topic, key.id, values[i])
		}
	}
}

// planned takes the outcome of a round that this member has led. withheld says that partitions are still to be revoked.
func (b *Balancer) planned(cooperative, withheld bool) {
	b.mu.Lock()
	b.withheld = withheld
	group := allocate.Group{Members: b.members, Previous: b.plan}
	b.mu.Unlock()
	switch {
	case b.loads == nil || withheld:
	case !cooperative || group.Members == nil:
		b.loads.Planned(allocate.Group{})
	default:
		for _, queues := range group.Previous.All() {
			group.Queues = append(group.Queues, queues...)
		}
		b.loads.Planned(group)
	}
}
