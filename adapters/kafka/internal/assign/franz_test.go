package assign

import (
	"fmt"
	"maps"
	"slices"
	"testing"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/core/allocate"
)

type owners = map[string][]int32 // partitions of the topic "t", by member

// join runs one round of a group whose members own these of 12 partitions, under the protocol at an index of Protocols.
func join(t *testing.T, strategy allocate.Strategy, protocol int, before owners) owners {
	var members []kmsg.JoinGroupResponseMember
	var leader kgo.GroupBalancer
	for _, id := range slices.Sorted(maps.Keys(before)) {
		leader = New(strategy, Config{}).Protocols(nil)[protocol]
		var owned map[string][]int32
		if len(before[id]) > 0 {
			owned = map[string][]int32{"t": before[id]}
		}
		members = append(members, kmsg.JoinGroupResponseMember{MemberID: id, ProtocolMetadata: leader.JoinGroupMetadata([]string{"t"}, owned, 5)})
	}
	balancer, _, err := leader.MemberBalancer(members)
	if err != nil {
		t.Fatal(err)
	}
	plan, err := balancer.(kgo.GroupMemberBalancerOrError).BalanceOrError(map[string]int32{"t": 12})
	if err != nil {
		t.Fatal(err)
	}
	after := owners{}
	for _, share := range plan.IntoSyncAssignment() {
		assigned, err := leader.ParseSyncAssignment(share.MemberAssignment)
		if err != nil {
			t.Fatal(err)
		}
		after[share.MemberID] = assigned["t"]
	}
	return after
}

func TestNoPartitionGetsASecondOwner(t *testing.T) {
	for _, strategy := range []allocate.Strategy{allocate.Sticky(), allocate.Stable(), allocate.Circle()} {
		for protocol := range 4 {
			group := join(t, strategy, protocol, owners{"a": nil, "b": nil, "c": nil})
			group["d"] = nil
			first := join(t, strategy, protocol, group)
			for id, partitions := range first {
				if slices.ContainsFunc(partitions, func(p int32) bool { return !slices.Contains(group[id], p) }) {
					t.Errorf("%s, protocol %d: %v became %v while the owners were at work", strategy.Name(), protocol, group, first)
				}
			}
			second := join(t, strategy, protocol, first)
			all := slices.Sorted(slices.Values(slices.Concat(slices.Collect(maps.Values(second))...)))
			if len(second["d"]) != 3 || fmt.Sprint(all) != "[0 1 2 3 4 5 6 7 8 9 10 11]" {
				t.Errorf("%s, protocol %d: the second round gave %v", strategy.Name(), protocol, second)
			}
		}
	}
}

func TestGoldenProtocols(t *testing.T) {
	var got []string
	for _, p := range New(allocate.Sticky(), Config{}).Protocols(nil) {
		got = append(got, fmt.Sprintf("%s v%d", p.ProtocolName(), p.JoinGroupMetadata(nil, nil, 0)[1]))
	}
	if want := "[evenkeel-sticky-cooperative v2 evenkeel-sticky v0 cooperative-sticky v3 range v0]"; fmt.Sprint(got) != want {
		t.Errorf("got %v", got)
	}
}
