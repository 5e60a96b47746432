package replica

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
)

// Load is what one broker carries.
type Load struct {
	Broker
	// Replicas counts the partitions that the broker holds, and Leaders those of which it is the preferred leader.
	Replicas, Leaders int
}

// Report describes a layout. Partitions are given by their index in it.
type Report struct {
	// Loads has an entry for every listed or unlisted broker, by ascending id.
	Loads []Load
	// Unlisted holds the ids that the layout names and the list of brokers does not, in ascending order.
	Unlisted []int
	// RackViolations lists the partitions that could be on more racks than they are. An unlisted broker's rack is
	// unknown, and is assumed to be one that the partition lacks.
	RackViolations []int

	layout Layout
}

// Outage is what the failure of some brokers would do, if every replica is in sync and the preferred leaders lead.
type Outage struct {
	// Offline lists the partitions that would have no replica left.
	Offline []int
	// Failovers says where leadership would go, ordered by From and To.
	Failovers []Failover
}

// Failover is the leadership that one broker would take over from a failed one.
type Failover struct {
	From, To   int
	Partitions []int
}

// Inspect reports on a layout, which may be uneven, break the rack rule or name brokers that are not listed.
func Inspect(brokers []Broker, layout Layout) (*Report, error) {
	c, err := newCluster(brokers)
	if err != nil {
		return nil, err
	}
	if err := layout.Validate(); err != nil {
		return nil, err
	}
	r := &Report{layout: make(Layout, len(layout))}
	loads := make(map[int]*Load, len(brokers))
	for _, b := range brokers {
		loads[b.ID] = &Load{Broker: b}
	}
	rackUsed := make([]int, c.racks) // the last partition, from 1, to use each rack
	for p, ids := range layout {
		r.layout[p] = slices.Clone(ids)
		racks := 0
		for _, id := range ids {
			if loads[id] == nil {
				loads[id] = &Load{Broker: Broker{ID: id}}
				r.Unlisted = append(r.Unlisted, id)
			}
			loads[id].Replicas++
			if b := c.indexOf(id); b == nowhere {
				racks++
			} else if rackUsed[c.rack[b]] != p+1 {
				rackUsed[c.rack[b]] = p + 1
				racks++
			}
		}
		loads[ids[0]].Leaders++
		if racks < min(len(ids), c.racks) {
			r.RackViolations = append(r.RackViolations, p)
		}
	}
	slices.Sort(r.Unlisted)
	for _, id := range slices.Sorted(maps.Keys(loads)) {
		r.Loads = append(r.Loads, *loads[id])
	}
	return r, nil
}

// Outage works out the failure of the given brokers. Like Kafka, it gives a partition to its first surviving replica.
func (r *Report) Outage(failed ...int) (Outage, error) {
	down := make(map[int]bool, len(failed))
	for _, id := range failed {
		if _, ok := slices.BinarySearchFunc(r.Loads, id, func(l Load, id int) int { return cmp.Compare(l.ID, id) }); !ok {
			return Outage{}, fmt.Errorf("replica: failed broker %d is in neither the list of brokers nor the layout", id)
		}
		down[id] = true
	}
	var outage Outage
	moved := map[[2]int][]int{}
	for p, ids := range r.layout {
		switch successor := slices.IndexFunc(ids, func(id int) bool { return !down[id] }); {
		case successor < 0:
			outage.Offline = append(outage.Offline, p)
		case successor > 0:
			pair := [2]int{ids[0], ids[successor]}
			moved[pair] = append(moved[pair], p)
		}
	}
	for _, pair := range slices.SortedFunc(maps.Keys(moved), func(a, b [2]int) int { return slices.Compare(a[:], b[:]) }) {
		outage.Failovers = append(outage.Failovers, Failover{From: pair[0], To: pair[1], Partitions: moved[pair]})
	}
	return outage, nil
}
