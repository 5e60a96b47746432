package assign

import (
	"bytes"
	"encoding/hex"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"

	kafkago "github.com/segmentio/kafka-go"

	"github.com/evenkeel/evenkeel/core/allocate"
	"github.com/evenkeel/evenkeel/internal/kafka/client"
)

type balancerSlot struct {
	topic     string
	partition int
}

// balancerGroup plays the coordinator. Its first member leads.
type balancerGroup struct {
	t          *testing.T
	strategy   allocate.Strategy
	partitions []kafkago.Partition
	topics     []string
	observe    bool
	log        bytes.Buffer

	ids        []string
	balancers  map[string]*Balancer
	forged     map[string][]byte // user data to send in place of a member's own
	generation int32
	owners     map[balancerSlot]string
}

// newGroup spreads each topic's partitions over brokers 0 to 2, in racks Zone-0 to Zone-2.
func newGroup(t *testing.T, strategy allocate.Strategy, perTopic int, topics ...string) *balancerGroup {
	g := &balancerGroup{t: t, strategy: strategy, topics: topics, balancers: map[string]*Balancer{}, forged: map[string][]byte{}}
	for _, topic := range topics {
		for id := range perTopic {
			broker := kafkago.Broker{ID: id % 3, Host: "broker", Rack: fmt.Sprint("Zone-", id%3)}
			g.partitions = append(g.partitions, kafkago.Partition{Topic: topic, ID: id, Leader: broker, Replicas: []kafkago.Broker{broker}})
		}
	}
	rand.New(rand.NewPCG(1, 1)).Shuffle(len(g.partitions), reflect.Swapper(g.partitions))
	return g
}

func (g *balancerGroup) add(id string, cfg Config) {
	cfg.Logger = slog.New(slog.NewTextHandler(&g.log, nil))
	g.ids, g.balancers[id] = append(g.ids, id), New(g.strategy, cfg)
}

func (g *balancerGroup) remove(id string) {
	g.ids = slices.DeleteFunc(g.ids, func(other string) bool { return other == id })
}

// rebalance checks that every partition has exactly one owner, and returns how many changed hands.
func (g *balancerGroup) rebalance() (moved int) {
	g.t.Helper()
	var members []kafkago.GroupMember
	for _, id := range g.ids {
		data, err := g.balancers[id].UserData()
		if err != nil {
			g.t.Fatal(err)
		}
		if forged, ok := g.forged[id]; ok {
			data = forged
		}
		members = append(members, kafkago.GroupMember{ID: id, Topics: g.topics, UserData: data})
	}
	g.generation++
	owners := map[balancerSlot]string{}
	for id, byTopic := range g.balancers[g.ids[0]].AssignGroups(members, g.partitions) {
		generation := &kafkago.Generation{ID: g.generation, Assignments: map[string][]kafkago.PartitionAssignment{}}
		for topic, partitions := range byTopic {
			for _, partition := range partitions {
				slot := balancerSlot{topic, partition}
				if other, taken := owners[slot]; taken {
					g.t.Fatalf("%v belongs to %s and %s", slot, id, other)
				}
				if owners[slot] = id; g.owners[slot] != id {
					moved++
				}
				generation.Assignments[topic] = append(generation.Assignments[topic], kafkago.PartitionAssignment{ID: partition})
			}
		}
		if g.observe {
			g.balancers[id].Observe(generation)
		}
	}
	for _, partition := range g.partitions {
		if owners[balancerSlot{partition.Topic, partition.ID}] == "" {
			g.t.Fatalf("%s/%d has no owner", partition.Topic, partition.ID)
		}
	}
	g.owners = owners
	return moved
}

func (g *balancerGroup) count(id string) (n int) {
	for _, owner := range g.owners {
		if owner == id {
			n++
		}
	}
	return n
}

func (g *balancerGroup) expectMoves(what string, want int) {
	g.t.Helper()
	if moved := g.rebalance(); moved != want {
		g.t.Errorf("%s moved %d partitions, want %d", what, moved, want)
	}
}

func (g *balancerGroup) expectLog(text string) {
	g.t.Helper()
	if !strings.Contains(g.log.String(), text) {
		g.t.Errorf("the log does not mention %q:\n%s", text, &g.log)
	}
}

func TestBalancerDividesALargeGroupAmongCores(t *testing.T) {
	g := newGroup(t, allocate.Sticky(), 7001, "a", "b", "c")
	slices.SortFunc(g.partitions[100:], func(a, b kafkago.Partition) int { return 10_000*strings.Compare(a.Topic, b.Topic) + a.ID - b.ID })
	for member := range 7 {
		g.add(fmt.Sprint(member), Config{})
	}
	g.rebalance()
	g.add("new", Config{})
	g.expectMoves("a join", 3*7001/8)
}

func TestBalancerLeaderRemembers(t *testing.T) {
	g := newGroup(t, allocate.Sticky(), 500, "a", "b")
	for i := range 100 {
		g.add(fmt.Sprintf("m%03d", i), Config{})
	}
	g.rebalance()
	g.add("m050-new", Config{})
	g.expectMoves("a join", 9)
	leaving := g.count("m020")
	g.remove("m020")
	g.expectMoves("a leave", leaving)
}

func TestBalancerClaimsOutliveEveryLeader(t *testing.T) {
	g := newGroup(t, allocate.Sticky(), 20, "a", "b", "c")
	g.observe = true
	for i := range 5 {
		g.add(fmt.Sprint("old", i), Config{})
	}
	g.rebalance()
	for i := range 5 {
		g.remove(g.ids[0])
		g.expectMoves("the leader's leave", 12)
		g.add(fmt.Sprint("new", i), Config{})
		g.expectMoves("its return", 12)
	}
}

func TestBalancerNewestClaimWins(t *testing.T) {
	g := newGroup(t, allocate.Sticky(), 12, "a")
	g.observe = true
	g.add("evicted", Config{})
	g.rebalance() // it claims everything from now on
	g.remove("evicted")
	for _, id := range []string{"x", "y", "z"} {
		g.add(id, Config{})
		g.rebalance()
	}
	g.ids = append([]string{"evicted"}, g.ids...)
	g.expectMoves("an evicted leader's return", 3)
}

func TestBalancerZonesAndWeights(t *testing.T) {
	g := newGroup(t, allocate.Sticky(), 36, "a")
	g.add("light", Config{Zone: " ZONE-0 "})
	g.add("heavy", Config{Zone: "zone-0", Weight: 2})
	g.add("one", Config{Zone: "zone-1", Weight: 3})
	g.add("two", Config{Zone: "zone-2", Weight: 3})
	g.rebalance()
	for id, want := range map[string]int{"light": 4, "heavy": 8, "one": 12, "two": 12} {
		if got := g.count(id); got != want {
			t.Errorf("%s has %d partitions, want %d", id, got, want)
		}
	}
	for slot, owner := range g.owners {
		if want := map[string]int{"one": 1, "two": 2}[owner]; slot.partition%3 != want {
			t.Errorf("%v went out of its zone, to %s", slot, owner)
		}
	}
}

func TestBalancerBrokerRestartMovesNothing(t *testing.T) {
	for name, newLeader := range map[string]bool{"same leader": false, "new leader": true} {
		for _, strategy := range []allocate.Strategy{allocate.Sticky(), allocate.Nearby(allocate.Sticky())} {
			t.Run(name+"/"+strategy.Name(), func(t *testing.T) {
				g := newGroup(t, strategy, 30, "a")
				g.observe = true
				for i := range 7 {
					g.add(fmt.Sprint("m", i), Config{Zone: fmt.Sprint("zone-", i%3)})
				}
				g.rebalance()
				healthy := slices.Clone(g.partitions)
				for i, partition := range g.partitions {
					if partition.Leader.ID == 1 {
						standIn := kafkago.Broker{ID: 2, Host: "broker", Rack: "Zone-2"}
						g.partitions[i].Leader, g.partitions[i].Replicas = standIn, []kafkago.Broker{{ID: 1}, standIn}
					}
				}
				if newLeader {
					slices.Reverse(g.ids)
				}
				g.expectMoves("a broker's stop", 0)
				g.partitions = healthy
				g.expectMoves("its start", 0)
			})
		}
	}
}

func TestBalancerNamesOutliveMemberIDs(t *testing.T) {
	g := newGroup(t, allocate.Stable(), 40, "a")
	for i := range 5 {
		g.add(fmt.Sprint("id", i), Config{Name: fmt.Sprint("pod-", i)})
	}
	g.rebalance()
	share := g.count("id2")
	g.remove("id2")
	g.add("another-id", Config{Name: "pod-2"})
	g.expectMoves("a restart under one name", share)

	g.add("twin", Config{Name: "pod-2"})
	g.add("impostor", Config{Name: "twin"})
	g.rebalance()
	g.expectLog("not unique")
}

func TestBalancerSurvivesGarbage(t *testing.T) {
	g := newGroup(t, allocate.Sticky(), 9, "a", "b")
	g.observe = true
	for _, id := range []string{"leader", "noisy", "quiet"} {
		g.add(id, Config{Zone: "zone-1"})
	}
	g.rebalance()
	valid, _ := g.balancers["quiet"].UserData()
	random := rand.New(rand.NewPCG(3, 4))
	for range 2000 {
		data := slices.Clone(valid)
		for range random.IntN(4) {
			data[random.IntN(len(data))] = byte(random.Uint32())
		}
		if random.IntN(3) == 0 {
			data = data[:random.IntN(len(data))]
		}
		g.forged["noisy"] = data
		g.rebalance()
	}
	g.expectLog("unreadable user data")
	if strings.Contains(g.log.String(), "strategy failed") {
		t.Error("garbage made the strategy fail")
	}
}

func TestBalancerMixedSubscriptions(t *testing.T) {
	g := newGroup(t, allocate.Sticky(), 2, "a", "b")
	got := New(g.strategy, Config{}).AssignGroups([]kafkago.GroupMember{
		{ID: "first", Topics: []string{"a"}}, {ID: "second", Topics: []string{"b"}}, {ID: "idle"},
	}, g.partitions)
	want := kafkago.GroupMemberAssignments{"first": {"a": {0, 1}}, "second": {"b": {0, 1}}}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

// balancerFragile fails on any group of more than one member.
type balancerFragile struct {
	allocate.Strategy
	fail func() error
}

func (s balancerFragile) Allocate(group allocate.Group) (allocate.Plan, error) {
	if len(group.Members) > 1 {
		return allocate.Plan{}, s.fail()
	}
	return s.Strategy.Allocate(group)
}

func TestBalancerFallsBackWhenTheStrategyFails(t *testing.T) {
	for _, fail := range []func() error{func() error { return errors.New("boom") }, func() error { panic("boom") }} {
		g := newGroup(t, balancerFragile{allocate.Average(), fail}, 6, "a")
		g.add("x", Config{})
		g.add("y", Config{})
		g.rebalance()
		g.expectLog("boom")
	}
}

func TestBalancerReportsAMissingTopic(t *testing.T) {
	g := newGroup(t, allocate.Sticky(), 0)
	g.add("x", Config{})
	g.balancers["x"].AssignGroups([]kafkago.GroupMember{{ID: "x", Topics: []string{"a"}}, {ID: "y", Topics: []string{"absent"}}}, nil)
	g.expectLog("absent")
}

func TestBalancerRefusesBadConfiguration(t *testing.T) {
	for _, test := range []struct {
		cause    string
		strategy allocate.Strategy
		cfg      Config
	}{
		{"strategy is nil", nil, Config{}},
		{"Nearby", allocate.Nearby(nil), Config{}},
		{"BalancerConfig.Weight", allocate.Sticky(), Config{Weight: -1}},
		{"BalancerConfig.Weight", allocate.Sticky(), Config{Weight: 1_000_001}},
		{"BalancerConfig.Zone", allocate.Sticky(), Config{Zone: strings.Repeat("z", 256)}},
		{"BalancerConfig.Group", allocate.Sticky(), Config{Group: "billing"}},
		{"BalancerConfig.Brokers", allocate.Sticky(), Config{Cluster: client.Config{Brokers: []string{" "}}}},
	} {
		var log bytes.Buffer
		test.cfg.Logger = slog.New(slog.NewTextHandler(&log, nil))
		b := New(test.strategy, test.cfg)
		b.Observe(&kafkago.Generation{})
		_, err := b.UserData()
		if err == nil || !errors.Is(err, b.Err()) || !strings.Contains(err.Error(), test.cause) || !strings.Contains(log.String(), test.cause) {
			t.Errorf("%s: want %q returned and logged, got %v and %q", b.ProtocolName(), test.cause, err, &log)
		}
	}
}

func TestBalancerGoldenUserData(t *testing.T) {
	b := New(allocate.Sticky(), Config{Zone: "eu", Weight: 300, Name: "p0"})
	b.Observe(&kafkago.Generation{ID: 7, Assignments: map[string][]kafkago.PartitionAssignment{
		"123456789": {{ID: 200}, {ID: 3}, {ID: 4}}, "idle": {},
	}})
	data, err := b.UserData()
	const want = "656b01" + "ac02" + "00" + "07" + "026575" + "027030" + "09" + "cbf43926" + "03" + "0301c401"
	if got := hex.EncodeToString(data); err != nil || got != want {
		t.Errorf("user data = %s, %v; want %s", got, err, want)
	}
	if got := b.ProtocolName(); got != "evenkeel-sticky" {
		t.Errorf("protocol = %q", got)
	}
	if decoded, ok := decodeUserData(append(data, "\x00\x00a later field"...)); !ok || !reflect.DeepEqual(decoded, b.self) {
		t.Errorf("decoded %+v, %v; want %+v", decoded, ok, b.self)
	}
	if got := hex.EncodeToString(b.franzUserData(nil, 0, true)); got != want+"01" {
		t.Errorf("while holding partitions, user data = %s", got)
	}
}
