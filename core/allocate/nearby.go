package allocate

import (
	"errors"
	"fmt"
)

// Nearby keeps queues in their zone, whatever that does to the balance: inner shares each zone's queues among the members
// in that zone. Where a zone has no subscriber for them, inner shares its queues among all members. It is Java's
// AllocateMachineRoomNearby, except that no zone at all counts as one more zone instead of being an error.
// Its name is "nearby-" and the name of inner.
func Nearby(inner Strategy) Strategy { return nearby{inner} }

type nearby struct{ inner Strategy }

func (s nearby) Name() string {
	if s.inner == nil {
		return "nearby"
	}
	return "nearby-" + s.inner.Name()
}

func (s nearby) NeedsHistory() bool { return NeedsHistory(s.inner) }

func (s nearby) Allocate(g Group) (Plan, error) {
	if s.inner == nil {
		return Plan{}, errors.New("allocate: Nearby needs an inner strategy; got nil")
	}
	d, err := newDraft(g)
	if err != nil {
		return Plan{}, err
	}
	var zones numbering[string]
	memberZone, queueZone := d.numberZones(&zones)
	membersIn := groupBy(memberZone, len(zones.values))

	// Zone z has two parts: 2z is the queues that can stay in it, and 2z+1 those that cannot.
	part := fill(make([]int32, len(d.rows)), none)
	served := make([]bool, len(zones.values))
	for _, a := range d.audiences {
		clear(served)
		for _, m := range d.membersOf(a.teams) {
			served[memberZone[m]] = true
		}
		for _, t := range a.topics {
			for i := t.from; i < t.to; i++ {
				z := queueZone[d.rows[i].zone]
				if part[i] = 2 * z; !served[z] {
					part[i]++
				}
			}
		}
	}

	rowsIn := groupBy(part, 2*len(zones.values))
	for p := range int32(2 * len(zones.values)) {
		rows := rowsIn.of(p)
		// An empty group still goes to inner once, so that bad parameters are never overlooked.
		if len(rows) == 0 && (p > 0 || len(rowsIn.items) > 0) {
			continue
		}
		members := d.members
		if p%2 == 0 {
			members = nil
			for _, m := range membersIn.of(p / 2) {
				members = append(members, d.members[m])
			}
		}
		queues := make([]Queue, len(rows))
		for n, i := range rows {
			queues[n] = d.queue(i)
		}
		plan, err := s.inner.Allocate(Group{Members: members, Queues: queues, Previous: g.Previous})
		if err != nil {
			return Plan{}, fmt.Errorf("%w (in zone %q)", err, zones.values[p/2])
		}
		d.adopt(plan, d.owner)
	}
	return d.plan(), nil
}
