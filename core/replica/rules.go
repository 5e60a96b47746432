package replica

import (
	"math/rand/v2"
	"slices"
)

// table holds a broker index for every replica of every partition. A replica's place in it is its slot.
type table struct {
	*shape
	at []int32 // by slot
}

func (t table) row(p int32) []int32 { return t.at[t.first(p):t.first(p+1)] }

// shape maps slots to partitions and back.
type shape struct {
	partitions int32
	// width is the replication factor if there is only one. Then arithmetic stands in for the two slices, which would
	// cost two cache misses for each slot that is visited.
	width int32
	start []int32 // by partition: its first slot, and one more for the end of the last
	owner []int32 // by slot: its partition
}

func newShape(layout Layout) *shape {
	s := &shape{partitions: int32(len(layout))}
	if len(layout) > 0 && !slices.ContainsFunc(layout, func(ids []int) bool { return len(ids) != len(layout[0]) }) {
		s.width = int32(len(layout[0]))
		return s
	}
	s.start = make([]int32, 1, len(layout)+1)
	for p, ids := range layout {
		for range ids {
			s.owner = append(s.owner, int32(p))
		}
		s.start = append(s.start, int32(len(s.owner)))
	}
	return s
}

func (s *shape) first(p int32) int32 {
	if s.width > 0 {
		return p * s.width
	}
	return s.start[p]
}

func (s *shape) partition(slot int32) int32 {
	if s.width > 0 {
		return slot / s.width
	}
	return s.owner[slot]
}

// replicaRules moves slots, keeping each partition on distinct brokers and as many racks as possible. A slot's homes
// are the brokers that already have its partition's data.
type replicaRules struct {
	*problem
	constraints
	placed table // a slot that is not filled yet holds nowhere
	random *rand.Rand
}

func (r *replicaRules) homes(slot int32) []int32 { return r.current.row(r.current.partition(slot)) }

func (r *replicaRules) allows(slot, broker int32) bool { return r.skip(slot, broker) == broker }

// find starts at a random broker, so that partitions do not all pair up the same brokers.
func (r *replicaRules) find(slot int32, among, and brokerSet) int32 {
	first := r.findFrom(slot, among, and, 0)
	if first == nowhere {
		return nowhere
	}
	return max(first, r.findFrom(slot, among, and, r.random.Int32N(int32(len(r.brokers)))))
}

func (r *replicaRules) findFrom(slot int32, among, and brokerSet, from int32) int32 {
	for {
		b := among.nextShared(and, from)
		if b == nowhere {
			return nowhere
		}
		if from = r.skip(slot, b); from == b {
			return b
		}
	}
}

// skip returns the broker itself if it may take the slot, and otherwise the next one worth trying.
func (r *replicaRules) skip(slot, broker int32) int32 {
	p := r.placed.partition(slot)
	row, self, rack := r.placed.row(p), int(slot-r.placed.first(p)), r.rack[broker]
	if len(row) == 1 && r.closed != nil && r.closed.has(broker) && broker != r.exempt[p] {
		return broker + 1
	}
	next := broker
	for i, other := range row {
		if i == self || other == nowhere || r.rack[other] != rack {
			continue
		}
		if len(row) <= r.racks || r.repeatedRacks(row, self) >= len(row)-r.racks {
			return r.rackStart[rack+1]
		}
		if slices.Contains(row, broker) {
			next++
		}
		break
	}
	return next
}

// repeatedRacks counts the replicas, apart from one, whose rack an earlier replica is in.
func (r *replicaRules) repeatedRacks(row []int32, except int) int {
	repeats := 0
	clear(r.rackSeen)
	for i, b := range row {
		if i == except || b == nowhere {
			continue
		}
		if r.rackSeen[r.rack[b]] {
			repeats++
		}
		r.rackSeen[r.rack[b]] = true
	}
	return repeats
}

// leaderRules moves each partition's leadership among its replicas. Its home is the present leader.
type leaderRules struct{ current, placed table }

func (r *leaderRules) homes(p int32) []int32       { return r.current.row(p)[:1] }
func (r *leaderRules) allows(p, broker int32) bool { return slices.Contains(r.placed.row(p), broker) }

func (r *leaderRules) find(p int32, among, and brokerSet) int32 {
	for _, b := range r.placed.row(p) {
		if among.has(b) && and.has(b) {
			return b
		}
	}
	return nowhere
}

// anyLeaderRules lets a broker lead a partition that it does not hold yet. A partition's homes are its replicas.
type anyLeaderRules struct {
	placed table
	// If set, this is the rack of each broker, and a leader must be in a rack that its partition is in already.
	rack []int32
}

func (r *anyLeaderRules) homes(p int32) []int32 { return r.placed.row(p) }

func (r *anyLeaderRules) allows(p, broker int32) bool {
	return r.rack == nil || slices.ContainsFunc(r.placed.row(p), func(b int32) bool { return r.rack[b] == r.rack[broker] })
}

func (r *anyLeaderRules) find(p int32, among, and brokerSet) int32 {
	b := among.nextShared(and, 0)
	for b != nowhere && !r.allows(p, b) {
		b = among.nextShared(and, b+1)
	}
	return b
}
