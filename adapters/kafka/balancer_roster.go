package kafka

import (
	"cmp"
	"slices"

	kafkago "github.com/segmentio/kafka-go"

	"github.com/evenkeel/evenkeel/core/allocate"
	"github.com/evenkeel/evenkeel/internal/membership"
)

// balancerRoster translates between a Kafka group and a strategy's view of it.
type balancerRoster struct {
	members   []allocate.Member  // as the strategy sees them: by name, where they have one
	memberIDs []string           // parallel to members
	userData  []balancerUserData // parallel to members

	unreadable []string // member ids
	repeated   []string // names
}

func newBalancerRoster(members []kafkago.GroupMember) *balancerRoster {
	r := &balancerRoster{
		members:   make([]allocate.Member, 0, len(members)),
		memberIDs: make([]string, 0, len(members)),
		userData:  make([]balancerUserData, 0, len(members)),
	}
	names := make([]string, 0, len(members))
	for _, member := range members {
		if len(member.Topics) == 0 {
			continue // to a strategy, no topics would mean all of them
		}
		data, ok := decodeBalancerUserData(member.UserData)
		if !ok && len(member.UserData) > 0 {
			r.unreadable = append(r.unreadable, member.ID)
		}
		r.members = append(r.members, allocate.Member{ID: member.ID, Zone: data.zone, Weight: data.weight, Topics: member.Topics})
		r.memberIDs, r.userData, names = append(r.memberIDs, member.ID), append(r.userData, data), append(names, data.name)
	}
	r.repeated = membership.UseNames(r.members, names)
	return r
}

// balancerQueues turns partitions into queues, and adds what they say of brokers'
// racks to racks. It also returns the indices of the queues whose zone is unknown
// because their preferred replica has been down for as long as racks was kept.
func balancerQueues(partitions []kafkago.Partition, racks map[int]string) (queues []allocate.Queue, rackless []int) {
	queues = make([]allocate.Queue, len(partitions))
	zones := map[int]string{} // by broker id, for brokers met in this call
	zoned := false
	for i := range partitions {
		partition := &partitions[i]
		queues[i] = allocate.Queue{Topic: partition.Topic, ID: partition.ID}
		if len(partition.Replicas) == 0 {
			continue
		}
		preferred := &partition.Replicas[0]
		zone, known := zones[preferred.ID]
		if !known {
			if preferred.Host != "" || preferred.Rack != "" {
				racks[preferred.ID] = preferred.Rack
			}
			if zone, known = racks[preferred.ID]; known {
				zones[preferred.ID] = zone
			} else {
				rackless = append(rackless, i)
			}
			zoned = zoned || zone != ""
		}
		queues[i].Zone = zone
	}
	if !zoned {
		return queues, nil
	}
	return queues, rackless
}

// previous puts the last plan together: each queue goes to its newest claimant,
// or else to its remembered owner.
func (r *balancerRoster) previous(queues []allocate.Queue, remembered allocate.Plan) allocate.Plan {
	var claimants []int
	for member, data := range r.userData {
		if len(data.claims) > 0 {
			claimants = append(claimants, member)
		}
	}
	if len(claimants) == 0 {
		return remembered
	}
	slices.SortStableFunc(claimants, func(a, b int) int { return cmp.Compare(r.userData[a].epoch, r.userData[b].epoch) })
	newest := r.userData[claimants[len(claimants)-1]].epoch

	var plan allocate.PlanBuilder // a later Add overrides an earlier one
	plan.Grow(len(queues))
	var share []allocate.Queue
	for member, data := range r.userData {
		if id := r.members[member].ID; data.epoch != newest {
			share = remembered.AppendOf(share[:0], id)
			plan.Add(id, share...)
		}
	}
	topics := map[uint32]string{}
	for i := range queues {
		if topic := queues[i].Topic; i == 0 || topic != queues[i-1].Topic {
			topics[balancerTopicKey(topic)] = topic
		}
	}
	for _, member := range claimants {
		share = share[:0]
		eachBalancerClaim(r.userData[member].claims, func(topicKey uint32, partition int) {
			if topic, ok := topics[topicKey]; ok {
				share = append(share, allocate.Queue{Topic: topic, ID: partition})
			}
		})
		plan.Add(r.members[member].ID, share...)
	}
	return plan.Plan()
}

// lendZones gives each rackless queue the zone of its previous owner, so that it
// stays put while its broker is down.
func (r *balancerRoster) lendZones(queues []allocate.Queue, rackless []int, previous allocate.Plan) {
	if len(rackless) == 0 {
		return
	}
	zones := make(map[string]string, len(r.members))
	for _, member := range r.members {
		zones[member.ID] = member.Zone
	}
	for _, i := range rackless {
		owner, _ := previous.Owner(queues[i])
		queues[i].Zone = zones[owner]
	}
}

// assignments returns plan in kafka-go's form, and how many partitions it assigns.
func (r *balancerRoster) assignments(plan allocate.Plan) (kafkago.GroupMemberAssignments, int) {
	assignments, assigned := make(kafkago.GroupMemberAssignments, len(r.members)), 0
	var share []allocate.Queue
	for i, member := range r.members {
		share = plan.AppendOf(share[:0], member.ID)
		assigned += len(share)
		partitions := make([]int, len(share))
		byTopic := make(map[string][]int, min(len(share), len(member.Topics)))
		start := 0
		for j, queue := range share {
			partitions[j] = queue.ID
			// A plan keeps each member's queues sorted by topic.
			if end := j + 1; end == len(share) || share[end].Topic != queue.Topic {
				byTopic[queue.Topic], start = partitions[start:end:end], end
			}
		}
		assignments[r.memberIDs[i]] = byTopic
	}
	return assignments, assigned
}
