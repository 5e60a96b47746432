package replica

import (
	"math/rand/v2"
	"slices"

	"github.com/evenkeel/evenkeel/core/replica/internal/level"
)

// replicaRules moves slots, keeping each partition on distinct brokers and as many racks as possible. A slot's homes
// are the brokers that already have its partition's data.
type replicaRules struct {
	*problem
	constraints
	placed table // a slot that is not filled yet holds nowhere
	random *rand.Rand
}

func (pr *problem) newReplicaRules(placed table, c constraints) *replicaRules {
	return &replicaRules{problem: pr, constraints: c, placed: placed, random: level.NewRandom()}
}

func (r *replicaRules) Homes(slot int32) []int32 { return r.current.row(r.placed.partition(slot)) }

func (r *replicaRules) Allows(slot, broker int32) bool { return r.skip(slot, broker) == broker }

// leads reports whether the slot holds its partition's present leader.
func (r *replicaRules) leads(slot int32) bool { return r.placed.at[slot] == r.Homes(slot)[0] }

func (r *replicaRules) fixed(slot int32) bool {
	switch p := r.placed.partition(slot); {
	case !r.minimal:
		return r.pins != nil && r.placed.at[slot] == r.pins[p]
	case r.shrinks(p):
		return r.leads(slot)
	default:
		return slices.Contains(r.Homes(slot), r.placed.at[slot])
	}
}

// shrinks reports whether a partition has more replicas than it keeps. It then chooses among those alone.
func (r *replicaRules) shrinks(p int32) bool {
	was := r.current.row(p)
	spare := len(was) - len(r.placed.row(p))
	for i := 0; spare > 0 && i < len(was); i++ {
		if was[i] == nowhere {
			spare--
		}
	}
	return spare > 0
}

// Find starts at a random broker, so that partitions do not all pair up the same brokers.
func (r *replicaRules) Find(slot int32, among, and level.Set) int32 {
	if r.minimal && r.shrinks(r.placed.partition(slot)) {
		for _, b := range r.Homes(slot) {
			if b != nowhere && among.Has(b) && and.Has(b) && r.Allows(slot, b) {
				return b
			}
		}
		return nowhere
	}
	first := r.findFrom(slot, among, and, 0)
	if first == nowhere {
		return nowhere
	}
	return max(first, r.findFrom(slot, among, and, r.random.Int32N(int32(len(r.brokers)))))
}

func (r *replicaRules) findFrom(slot int32, among, and level.Set, from int32) int32 {
	for {
		b := among.NextShared(and, from)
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
	if len(row) == 1 && r.closed != nil && r.closed.Has(broker) && broker != r.exempt[p] {
		return broker + 1
	}
	for i, other := range row {
		if i == self || other == nowhere || r.rack[other] != rack {
			continue
		}
		if other == broker {
			return broker + 1
		}
		racks := r.racks
		if r.minimal && r.shrinks(p) {
			racks, _ = r.countRacks(r.current.row(p), -1)
		}
		if len(row) <= racks {
			return r.rackStart[rack+1]
		}
		if _, repeats := r.countRacks(row, self); repeats >= len(row)-racks {
			return r.rackStart[rack+1]
		}
		if slices.Contains(row, broker) {
			return broker + 1
		}
		break
	}
	return broker
}

// countRacks counts the racks of the replicas apart from one, and the replicas that repeat a rack.
func (r *replicaRules) countRacks(row []int32, except int) (racks, repeats int) {
	for i, b := range row {
		switch {
		case i == except || b == nowhere:
		case r.rackSeen[r.rack[b]]:
			repeats++
		default:
			r.rackSeen[r.rack[b]] = true
			racks++
		}
	}
	for _, b := range row {
		if b != nowhere {
			r.rackSeen[r.rack[b]] = false
		}
	}
	return racks, repeats
}

// leaderRules moves each partition's leadership among its replicas. Its home is the present leader.
type leaderRules struct{ current, placed table }

func (r *leaderRules) Homes(p int32) []int32     { return r.current.row(p)[:1] }
func (r *leaderRules) Allows(p, home int32) bool { return slices.Contains(r.placed.row(p), home) }

func (r *leaderRules) Find(p int32, among, and level.Set) int32 {
	return firstIn(r.placed.row(p), among, and)
}

func firstIn(brokers []int32, among, and level.Set) int32 {
	for _, b := range brokers {
		if among.Has(b) && and.Has(b) {
			return b
		}
	}
	return nowhere
}

// idealLeaderRules lets any broker lead. A partition's home is still its present leader.
type idealLeaderRules struct{ leaderRules }

func (r *idealLeaderRules) Allows(_, _ int32) bool { return true }

func (r *idealLeaderRules) Find(p int32, among, and level.Set) int32 {
	if b := r.leaderRules.Find(p, among, and); b != nowhere {
		return b
	}
	return among.NextShared(and, 0)
}

// anyLeaderRules lets a broker lead a partition that it does not hold yet. A partition's homes are its replicas.
type anyLeaderRules struct {
	placed table
	// If set, this is the rack of each broker, and a leader must be in a rack that its partition is in already.
	rack []int32
}

func (r *anyLeaderRules) Homes(p int32) []int32 { return r.placed.row(p) }

func (r *anyLeaderRules) Allows(p, broker int32) bool {
	return r.rack == nil || slices.ContainsFunc(r.placed.row(p), func(b int32) bool { return r.rack[b] == r.rack[broker] })
}

func (r *anyLeaderRules) Find(p int32, among, and level.Set) int32 {
	b := among.NextShared(and, 0)
	for b != nowhere && !r.Allows(p, b) {
		b = among.NextShared(and, b+1)
	}
	return b
}
