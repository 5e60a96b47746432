package assign

import (
	"cmp"
	"maps"
	"slices"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/core/allocate"
	"github.com/evenkeel/evenkeel/internal/kafka/client"
)

// Protocol is a group protocol that a member offers through franz-go.
type Protocol struct {
	balancer    *Balancer
	name        string
	cooperative bool
	// stock, if set, is the franz-go balancer that assigns in place of the strategy.
	stock kgo.GroupBalancer
	hooks Hooks
	// unplanned is set while this member leads a round and has not been asked for a plan.
	unplanned bool
}

// Hooks let the Source follow its joins. franz-go calls them one at a time.
type Hooks interface {
	// Joining is called before each join. owning says that franz-go counts some partitions as the member's, and the
	// result that the member does go on working on them.
	Joining(topics []string, owning bool) (holding bool)
	// Leading is called on the leader with all members' topics, and returns their partitions.
	Leading(topics []string) []kafkago.Partition
	// Synced is called with all that the member has been given.
	Synced(assignment map[string][]int32, cooperative bool)
}

var _ kgo.GroupBalancer = (*Protocol)(nil)

// Cooperative returns the protocol that runs the strategy and pauses only the partitions that move.
func (b *Balancer) Cooperative() *Protocol {
	return &Protocol{balancer: b, name: b.ProtocolName() + "-cooperative", cooperative: true}
}

// Protocols returns all that a Source offers, best first. The second is for members that run on kafka-go, the third for
// franz-go's and Java's defaults, and the last for kafka-go's default.
func (b *Balancer) Protocols(hooks Hooks) []kgo.GroupBalancer {
	stock := func(s kgo.GroupBalancer) *Protocol {
		return &Protocol{balancer: b, name: s.ProtocolName(), cooperative: s.IsCooperative(), stock: s}
	}
	var all []kgo.GroupBalancer
	for _, p := range []*Protocol{
		b.Cooperative(), {balancer: b, name: b.ProtocolName()}, stock(kgo.CooperativeStickyBalancer()), stock(kgo.RangeBalancer()),
	} {
		p.hooks = hooks
		all = append(all, p)
	}
	return all
}

// ProtocolName implements kgo.GroupBalancer.
func (p *Protocol) ProtocolName() string { return p.name }

// IsCooperative implements kgo.GroupBalancer.
func (p *Protocol) IsCooperative() bool { return p.cooperative }

// JoinGroupMetadata implements kgo.GroupBalancer.
func (p *Protocol) JoinGroupMetadata(topics []string, owned map[string][]int32, generation int32) []byte {
	if p.hooks != nil && !p.hooks.Joining(topics, len(owned) > 0) {
		owned = nil // after a sync that failed, a lost partition's claim would look as new as its owner's
	}
	holding := len(owned) > 0
	if p.cooperative && p.stock != nil {
		return p.stock.JoinGroupMetadata(topics, owned, generation)
	}
	// Version 0, because a kafka-go leader refuses any byte after the user data.
	meta := kmsg.ConsumerMemberMetadata{Topics: topics, UserData: p.balancer.franzUserData(owned, generation, holding && !p.cooperative)}
	if p.cooperative {
		meta.Version, meta.Generation = 2, generation
		for _, topic := range slices.Sorted(maps.Keys(owned)) {
			meta.OwnedPartitions = append(meta.OwnedPartitions, kmsg.ConsumerMemberMetadataOwnedPartition{Topic: topic, Partitions: owned[topic]})
		}
	}
	return meta.AppendTo(nil)
}

// franzUserData claims what the member owns, or else what it was last given: franz-go forgets that at an eager revoke.
func (b *Balancer) franzUserData(owned map[string][]int32, generation int32, holding bool) []byte {
	if b.err != nil {
		return nil
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(owned) == 0 {
		owned = b.synced
	}
	if owned != nil && allocate.NeedsHistory(b.strategy) {
		claimed := make(map[string][]int, len(owned))
		for topic, partitions := range owned {
			claimed[topic] = client.ConvertIDs[int](partitions)
		}
		b.self.epoch, b.self.claims = uint64(max(generation, 0)), encodeClaims(claimed)
		if b.loads != nil {
			b.self.loads = encodeLoads(claimed, b.loads)
		}
	}
	b.synced = nil
	self := b.self
	self.holding = holding
	return self.encode()
}

// ParseSyncAssignment implements kgo.GroupBalancer.
func (p *Protocol) ParseSyncAssignment(data []byte) (assignment map[string][]int32, err error) {
	assignment = map[string][]int32{}
	if len(data) > 0 { // a leader may leave out a member that gets nothing
		if assignment, err = kgo.ParseConsumerSyncAssignment(data); err != nil {
			return nil, err
		}
	}
	// franz-go goes on to change the map and its slices.
	own := make(map[string][]int32, len(assignment))
	for topic, partitions := range assignment {
		own[topic] = slices.Clone(partitions)
	}
	p.balancer.mu.Lock()
	p.balancer.synced = own
	p.balancer.secondRound, p.balancer.withheld = p.balancer.withheld, false
	p.balancer.mu.Unlock()
	if p.unplanned && p.cooperative && p.stock == nil && p.balancer.loads != nil {
		p.balancer.loads.Resumed()
	}
	p.unplanned = false
	if p.hooks != nil {
		p.hooks.Synced(own, p.cooperative)
	}
	return assignment, nil
}

// MemberBalancer implements kgo.GroupBalancer.
func (p *Protocol) MemberBalancer(members []kmsg.JoinGroupResponseMember) (kgo.GroupMemberBalancer, map[string]struct{}, error) {
	r := &round{Protocol: p}
	p.unplanned = true
	group, err := kgo.NewConsumerBalancer(r, members)
	if err == nil && p.hooks != nil {
		r.partitions = p.hooks.Leading(slices.Sorted(maps.Keys(group.MemberTopics())))
	}
	return group, group.MemberTopics(), err
}

// round is one rebalance that this member leads.
type round struct {
	*Protocol
	partitions []kafkago.Partition
}

func (r *round) Balance(group *kgo.ConsumerBalancer, counts map[string]int32) kgo.IntoSyncAssignment {
	r.unplanned = false
	if r.hooks == nil {
		r.partitions = franzPartitions(group.Info(), counts)
	}
	plan := group.NewPlan()
	var members []kafkago.GroupMember
	group.EachMember(func(member *kmsg.JoinGroupResponseMember, meta *kmsg.ConsumerMemberMetadata) {
		members = append(members, kafkago.GroupMember{ID: member.MemberID, Topics: meta.Topics, UserData: meta.UserData})
	})
	// When an eager member joins a cooperative group, the others learn of it too late to stop first. They get an empty
	// round in which to do so, and then join again.
	if len(r.partitions) == 0 || !r.cooperative && slices.ContainsFunc(members, isHolding) {
		return plan
	}
	if stock, ok := r.stock.(kgo.ConsumerBalancerBalance); ok {
		counts = map[string]int32{}
		for i := range r.partitions {
			counts[r.partitions[i].Topic]++
		}
		return stock.Balance(group, counts)
	}
	assignments := r.balancer.AssignGroups(members, r.partitions)
	r.balancer.planned(r.cooperative, fillPlan(plan, group, assignments, r.cooperative))
	return plan
}

func isHolding(member kafkago.GroupMember) bool {
	data, _ := decodeUserData(member.UserData)
	return data.holding
}

// franzPartitions lists the partitions as franz-go knows them.
func franzPartitions(info kgo.BalanceInfo, counts map[string]int32) (partitions []kafkago.Partition) {
	topics, brokers, total := info.Topics(), info.Brokers(), 0
	for _, count := range counts {
		total += int(max(count, 0))
	}
	partitions = make([]kafkago.Partition, 0, total)
	for _, topic := range slices.Sorted(maps.Keys(counts)) {
		known := topics[topic].Partitions
		for id := range int(counts[topic]) {
			partition := kafkago.Partition{Topic: topic, ID: id}
			if id < len(known) && len(known[id].Replicas) > 0 {
				preferred := brokers[known[id].Replicas[0]]
				partition.Replicas = []kafkago.Broker{{ID: int(known[id].Replicas[0]), Host: preferred.Host, Rack: *cmp.Or(preferred.Rack, new(string))}}
			}
			partitions = append(partitions, partition)
		}
	}
	return partitions
}
