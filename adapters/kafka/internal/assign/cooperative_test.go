package assign

import (
	"fmt"
	"math/rand/v2"
	"reflect"
	"testing"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/internal/kafka/client"
)

// Members claim at random, so partitions have any number of claimants, from any generations.
func TestFillPlanWithholdsWhatFranzGoWould(t *testing.T) {
	outcomes := map[bool]int{}
	for seed := range uint64(2000) {
		r := rand.New(rand.NewPCG(seed, 1))
		joins, assignments := make([]kmsg.JoinGroupResponseMember, 1+r.IntN(4)), kafkago.GroupMemberAssignments{}
		for m := range joins {
			meta := kmsg.ConsumerMemberMetadata{Version: 2, Generation: r.Int32N(3) - 1}
			for _, topic := range []string{"a", "b"}[:r.IntN(3)] {
				owned := kmsg.ConsumerMemberMetadataOwnedPartition{Topic: topic, Partitions: client.ConvertIDs[int32](r.Perm(6)[:r.IntN(4)])}
				meta.OwnedPartitions = append(meta.OwnedPartitions, owned)
			}
			joins[m] = kmsg.JoinGroupResponseMember{MemberID: fmt.Sprint(m), ProtocolMetadata: meta.AppendTo(nil)}
			assignments[joins[m].MemberID] = map[string][]int{}
		}
		group, err := kgo.NewConsumerBalancer(nil, joins)
		if err != nil {
			t.Fatal(err)
		}
		got, want := group.NewPlan(), group.NewPlan()
		for _, topic := range []string{"a", "b"} {
			for id := range 5 {
				member := &joins[r.IntN(len(joins))]
				assignments[member.MemberID][topic] = append(assignments[member.MemberID][topic], id)
				want.AddPartition(member, topic, int32(id))
			}
		}
		whole := fmt.Sprint(want.AsMemberIDMap())
		want.AdjustCooperative(group)
		withheld := fillPlan(got, group, assignments, true)
		if !reflect.DeepEqual(got.AsMemberIDMap(), want.AsMemberIDMap()) || withheld != (whole != fmt.Sprint(want.AsMemberIDMap())) {
			t.Fatalf("seed %d: got %v, %t; want %v", seed, got.AsMemberIDMap(), withheld, want.AsMemberIDMap())
		}
		outcomes[withheld]++
	}
	if len(outcomes) != 2 {
		t.Errorf("the cases are one-sided: %v", outcomes)
	}
}
