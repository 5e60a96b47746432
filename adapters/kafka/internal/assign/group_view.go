package assign

import (
	"cmp"
	"iter"
	"maps"
	"runtime"
	"slices"
	"sync"

	kafkago "github.com/segmentio/kafka-go"

	"github.com/evenkeel/evenkeel/adapters/internal/membership"
	"github.com/evenkeel/evenkeel/core/allocate"
	"github.com/evenkeel/evenkeel/internal/compact"
)

type compactGroup = compact.Group[allocate.Plan, allocate.Strategy]

var compactor = allocate.Sticky().(compact.Maker[allocate.Member, allocate.Plan, allocate.Strategy])

// groupView translates between a Kafka group and a strategy's view of it.
type groupView struct {
	members   []allocate.Member // as the strategy sees them: by name, where they have one
	memberIDs []string          // parallel to members
	userData  []userData        // parallel to members

	zoned bool // some member has a zone
	// secondRound says that the remembered plan has yet to hand out the partitions that it had revoked.
	secondRound bool

	unreadable []string // member ids
	repeated   []string // names
}

func newGroupView(members []kafkago.GroupMember) *groupView {
	r := &groupView{
		members:   make([]allocate.Member, 0, len(members)),
		memberIDs: make([]string, 0, len(members)),
		userData:  make([]userData, 0, len(members)),
	}
	names := make([]string, 0, len(members))
	for _, member := range members {
		if len(member.Topics) == 0 {
			continue // to a strategy, no topics would mean all of them
		}
		data, ok := decodeUserData(member.UserData)
		if !ok && len(member.UserData) > 0 {
			r.unreadable = append(r.unreadable, member.ID)
		}
		r.zoned = r.zoned || data.zone != ""
		r.members = append(r.members, allocate.Member{ID: member.ID, Zone: data.zone, Weight: data.weight, Topics: member.Topics})
		r.memberIDs, r.userData, names = append(r.memberIDs, member.ID), append(r.userData, data), append(names, data.name)
	}
	r.repeated = membership.UseNames(r.members, names)
	return r
}

// zoneFinder finds the zones of partitions: the rack of the preferred replica.
type zoneFinder struct {
	racks map[int]string // by broker id; kept between rebalances, because metadata omits a broker that is down
	// fallback stands in for the rack of a broker that has been down for as long as racks was kept.
	fallback func(partition *kafkago.Partition) string
	unknown  bool // some partition needed the fallback
}

func (z *zoneFinder) of(partition *kafkago.Partition) string {
	if len(partition.Replicas) == 0 {
		return ""
	}
	preferred := &partition.Replicas[0]
	rack, known := z.racks[preferred.ID]
	if up := preferred.Host != "" || preferred.Rack != ""; up && (!known || rack != preferred.Rack) {
		rack, known = preferred.Rack, true
		z.racks[preferred.ID] = rack
	}
	if z.unknown = z.unknown || !known; !known && z.fallback != nil {
		return z.fallback(partition)
	}
	return rack
}

// runs lists partitions as runs. With nil zones it joins them and leaves their replicas unread, which is much faster.
func runs(partitions []kafkago.Partition, zones *zoneFinder) iter.Seq[compact.Run] {
	if zones != nil {
		return func(yield func(compact.Run) bool) {
			for i := range partitions {
				if p := &partitions[i]; !yield(compact.Run{Topic: p.Topic, First: p.ID, Count: 1, Zone: zones.of(p)}) {
					return
				}
			}
		}
	}
	lengths := make([]int32, len(partitions)) // at the start of each run
	inParts(len(partitions), len(partitions), func(from, to int) {
		for i := from; i < to; i += int(lengths[i]) {
			lengths[i] = int32(runLength(partitions[i:to]))
		}
	})
	return func(yield func(compact.Run) bool) {
		for i := 0; i < len(partitions); i += int(lengths[i]) {
			if !yield(compact.Run{Topic: partitions[i].Topic, First: partitions[i].ID, Count: int(lengths[i])}) {
				return
			}
		}
	}
}

// inParts divides n items among cores if they stand for many partitions. Reading kafka-go's partitions and filling its
// maps are bound by memory, and take longer than the plan itself.
func inParts(n, partitions int, do func(from, to int)) {
	const leastPart = 10_000
	parts := max(min(partitions/leastPart, runtime.GOMAXPROCS(0)), 1)
	var others sync.WaitGroup
	defer others.Wait()
	for part := 1; part < parts; part++ {
		others.Go(func() { do(n*part/parts, n*(part+1)/parts) })
	}
	do(0, n/parts)
}

// runLength counts how many of the first partitions are of one topic and have consecutive ids.
func runLength(partitions []kafkago.Partition) int {
	topic, first := partitions[0].Topic, partitions[0].ID
	for n := 1; n < len(partitions); n++ {
		if p := &partitions[n]; p.ID != first+n || p.Topic != topic {
			return n
		}
	}
	return len(partitions)
}

// rebalance puts the group together for strategy, and adds what partitions say of brokers' racks to racks.
func (r *groupView) rebalance(
	strategy allocate.Strategy, partitions []kafkago.Partition, racks map[int]string, remembered allocate.Plan,
) (compactGroup, error) {
	zones := &zoneFinder{racks: racks}
	if strategy == allocate.Stable() || (strategy == allocate.Sticky() || strategy == allocate.ByLoad()) && !r.zoned {
		zones = nil // they would change nothing
	}
	rebalance, err := compactor.Compact(r.members, runs(partitions, zones))
	if err != nil || !allocate.NeedsHistory(strategy) {
		return rebalance, err
	}
	r.addHistory(rebalance, remembered)
	if zones == nil || !zones.unknown || !slices.ContainsFunc(slices.Collect(maps.Values(racks)), func(rack string) bool { return rack != "" }) {
		return rebalance, nil
	}

	// A partition of unknown zone takes that of its previous owner, so that it stays put while its broker is down.
	previous, zoneOf := rebalance.Previous(), make(map[string]string, len(r.members))
	for _, member := range r.members {
		zoneOf[member.ID] = member.Zone
	}
	zones.fallback = func(partition *kafkago.Partition) string {
		owner, _ := previous.Owner(allocate.Queue{Topic: partition.Topic, ID: partition.ID})
		return zoneOf[owner]
	}
	if rebalance, err = compactor.Compact(r.members, runs(partitions, zones)); err == nil {
		rebalance.Recall(previous, nil)
	}
	return rebalance, err
}

// claimants returns the members that claim partitions, those with the newest claims last.
func (r *groupView) claimants() []int {
	claimants := make([]int, 0, len(r.members))
	for member := range r.userData {
		if len(r.userData[member].claims) > 0 {
			claimants = append(claimants, member)
		}
	}
	slices.SortStableFunc(claimants, func(a, b int) int { return cmp.Compare(r.userData[a].epoch, r.userData[b].epoch) })
	return claimants
}

func topicsByKey(rebalance compactGroup) map[uint32]int {
	topics := map[uint32]int{}
	for i, topic := range rebalance.Topics() {
		topics[topicKey(topic)] = i
	}
	return topics
}

// addHistory gives each partition to its newest claimant, or else to its remembered owner.
func (r *groupView) addHistory(rebalance compactGroup, remembered allocate.Plan) {
	claimants := r.claimants()
	if len(claimants) == 0 || r.secondRound {
		rebalance.Recall(remembered, nil)
	} else {
		newest := r.userData[claimants[len(claimants)-1]].epoch
		rebalance.Recall(remembered, func(member int) bool { return r.userData[member].epoch != newest })
	}
	topics := topicsByKey(rebalance)
	for _, member := range claimants { // a later claim overrides an earlier one
		for key, partitions := range decodeClaims(r.userData[member].claims) {
			if topic, ok := topics[key]; ok {
				rebalance.Claim(member, topic, partitions...)
			}
		}
	}
}

// assignments puts each member's partitions under its member id.
func (r *groupView) assignments(shareOf func(member int) map[string][]int, partitions int) kafkago.GroupMemberAssignments {
	shares := make([]map[string][]int, len(r.members))
	inParts(len(shares), partitions, func(from, to int) {
		for member := from; member < to; member++ {
			shares[member] = shareOf(member)
		}
	})
	assignments := make(kafkago.GroupMemberAssignments, len(shares))
	for i, share := range shares {
		assignments[r.memberIDs[i]] = share
	}
	return assignments
}
