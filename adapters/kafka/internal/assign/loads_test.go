package assign

import (
	"encoding/hex"
	"maps"
	"slices"
	"testing"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/core/allocate"
)

// measurer is a member of a group that reads eight partitions of one topic.
type measurer struct {
	protocol *Protocol
	owned    []int32
	loads    *[8]float64
	seen     []allocate.Queue
	planned  []allocate.Group
}

func (m *measurer) Owned(_ string, partition int) float64 { return m.loads[partition] }
func (m *measurer) Seen() []allocate.Queue                { return m.seen }
func (m *measurer) Planned(g allocate.Group)              { m.planned = append(m.planned, g) }
func (*measurer) Resumed()                                {}
func (*measurer) Joining(_ []string, owning bool) bool    { return owning }
func (*measurer) Synced(map[string][]int32, bool)         {}

func (*measurer) Leading([]string) (partitions []kafkago.Partition) {
	for id := range 8 {
		partitions = append(partitions, kafkago.Partition{Topic: "t", ID: id})
	}
	return partitions
}

func newMeasurer(loads *[8]float64, owned ...int32) *measurer {
	m, b := &measurer{owned: owned, loads: loads}, New(allocate.ByLoad(), Config{})
	b.UseLoads(m)
	m.protocol = b.Cooperative()
	m.protocol.hooks = m
	return m
}

// cooperate runs one round, which member "a" leads.
func cooperate(t *testing.T, members map[string]*measurer) {
	var joins []kmsg.JoinGroupResponseMember
	for _, id := range slices.Sorted(maps.Keys(members)) {
		data := members[id].protocol.JoinGroupMetadata([]string{"t"}, map[string][]int32{"t": members[id].owned}, 1)
		joins = append(joins, kmsg.JoinGroupResponseMember{MemberID: id, ProtocolMetadata: data})
	}
	group, _, err := members["a"].protocol.MemberBalancer(joins)
	if err != nil {
		t.Fatal(err)
	}
	plan, err := group.(kgo.GroupMemberBalancerOrError).BalanceOrError(map[string]int32{"t": 8})
	if err != nil {
		t.Fatal(err)
	}
	for _, answer := range plan.IntoSyncAssignment() {
		m := members[answer.MemberID]
		assignment, err := m.protocol.ParseSyncAssignment(answer.MemberAssignment)
		if err != nil {
			t.Fatal(err)
		}
		m.owned = assignment["t"]
	}
}

func TestTheSecondRoundCompletesThePlanOfTheFirst(t *testing.T) {
	loads := [8]float64{4, 4, 1, 1, 1, 1, 1, 1}
	a, b := newMeasurer(&loads, 0, 1, 2, 3, 4), newMeasurer(&loads, 5, 6, 7)
	members := map[string]*measurer{"a": a, "b": b}
	if cooperate(t, members); !slices.Equal(a.owned, []int32{0, 2, 3, 4}) || len(b.owned) != 3 || len(a.planned) > 0 {
		t.Fatalf("after the first round a has %v and b %v, and %d plans are in force", a.owned, b.owned, len(a.planned))
	}
	loads[5], loads[6] = 50, 50
	if cooperate(t, members); len(a.owned) != 4 || !slices.Equal(b.owned, []int32{1, 5, 6, 7}) {
		t.Errorf("after the second round a has %v and b %v", a.owned, b.owned)
	}
	if len(a.planned) != 1 || len(a.planned[0].Queues) != 8 || len(b.planned) > 0 {
		t.Errorf("the leader was told %v, and the other %v", a.planned, b.planned)
	}
	if cooperate(t, members); slices.Contains(b.owned, 5) && slices.Contains(b.owned, 6) {
		t.Errorf("the next rebalance ignores the new loads: b has %v", b.owned)
	}
}

func TestTheLeaderRecallsTheLoadsOfAMemberThatLeft(t *testing.T) {
	loads := [8]float64{1, 1, 1, 1}
	a, b := newMeasurer(&loads, 0, 1), newMeasurer(&loads, 2, 3)
	for id, load := range []float64{9, 9, 9, 9, 3, 1, 1, 1} {
		a.seen = append(a.seen, allocate.Queue{Topic: "t", ID: id, Load: load})
	}
	if cooperate(t, map[string]*measurer{"a": a, "b": b}); !slices.Equal(a.owned, []int32{0, 1, 4}) {
		t.Errorf("a has %v and b %v", a.owned, b.owned)
	}
}

func TestGoldenLoadsInUserData(t *testing.T) {
	b := newMeasurer(&[8]float64{1: 1, 6: 0.1}).protocol.balancer
	const want = "656b01" + "00" + "00" + "07" + "00" + "00" + "08" + "cbf43926" + "03" + "010203" + "00" + "06" + "3f8000003dcd"
	if got := hex.EncodeToString(b.franzUserData(map[string][]int32{"123456789": {6, 1, 3}}, 7, false)); got != want {
		t.Errorf("user data = %s, want %s", got, want)
	}
}

func TestNearbyStableKeepsItsProtocolName(t *testing.T) {
	if got := New(allocate.Nearby(allocate.Stable()), Config{}).ProtocolName(); got != "evenkeel-nearby-stable" {
		t.Errorf("protocol = %q, which a group of released members would refuse", got)
	}
}
