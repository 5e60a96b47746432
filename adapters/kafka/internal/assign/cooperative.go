package assign

import (
	"slices"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/internal/kafka/client"
)

// fillPlan enters the assignments, whose partitions are sorted, in plan. If cooperative, it leaves out each partition
// that another member has yet to give up, and reports whether there was any.
//
// The result is that of franz-go's AddPartitions and AdjustCooperative, which take several times as long as Sticky.
func fillPlan(plan *kgo.BalancePlan, group *kgo.ConsumerBalancer, assignments kafkago.GroupMemberAssignments, cooperative bool) (withheld bool) {
	var revoked map[string]map[int32]int32
	if cooperative {
		revoked = revocations(group, assignments)
	}
	group.EachMember(func(member *kmsg.JoinGroupResponseMember, meta *kmsg.ConsumerMemberMetadata) {
		share := make(map[string][]int32, len(assignments[member.MemberID]))
		for topic, ids := range assignments[member.MemberID] {
			partitions := client.ConvertIDs[int32](ids)
			if revoked := revoked[topic]; revoked != nil {
				var owned []int32
				partitions = slices.DeleteFunc(partitions, func(id int32) bool {
					generation, contested := revoked[id]
					if !contested || meta.Generation < generation {
						return contested
					}
					if owned == nil {
						owned = ownedIn(meta, topic)
					}
					_, has := slices.BinarySearch(owned, id) // then the other claim is out of date
					return !has
				})
			}
			if withheld = withheld || len(partitions) < len(ids); len(partitions) > 0 {
				share[topic] = partitions
			}
		}
		plan.AsMemberIDMap()[member.MemberID] = share
	})
	return withheld
}

// revocations returns, for each partition that a member has and is to lose, the newest generation of such a member.
func revocations(group *kgo.ConsumerBalancer, assignments kafkago.GroupMemberAssignments) map[string]map[int32]int32 {
	revoked := map[string]map[int32]int32{}
	group.EachMember(func(member *kmsg.JoinGroupResponseMember, meta *kmsg.ConsumerMemberMetadata) {
		share := assignments[member.MemberID]
		for _, owned := range meta.OwnedPartitions {
			next := share[owned.Topic]
			for _, id := range owned.Partitions {
				if _, stays := slices.BinarySearch(next, int(id)); stays {
					continue
				}
				if revoked[owned.Topic] == nil {
					revoked[owned.Topic] = map[int32]int32{}
				}
				if newest, seen := revoked[owned.Topic][id]; !seen || meta.Generation > newest {
					revoked[owned.Topic][id] = meta.Generation
				}
			}
		}
	})
	return revoked
}

// ownedIn returns the member's partitions of a topic, sorted and never nil.
func ownedIn(meta *kmsg.ConsumerMemberMetadata, topic string) []int32 {
	partitions := []int32{}
	for _, owned := range meta.OwnedPartitions {
		if owned.Topic == topic {
			partitions = append(partitions, owned.Partitions...)
		}
	}
	slices.Sort(partitions)
	return partitions
}
