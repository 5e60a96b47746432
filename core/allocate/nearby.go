package allocate

import (
	"errors"
	"slices"
)

// Nearby keeps queues in their zone, whatever that does to the balance: inner shares each zone's queues among the members
// in that zone. Queues that have no subscriber in their zone are shared among all members. No zone counts as one more zone.
//
// [Stable], and strategies that need history, get all such queues together. Other strategies get them zone by zone,
// as in Java's AllocateMachineRoomNearby.
//
// Its name is "nearby-" and the name of inner, except that Nearby(Stable()) is "nearby2-stable".
func Nearby(inner Strategy) Strategy { return nearby{inner} }

type nearby struct{ inner Strategy }

func (s nearby) Name() string {
	switch s.inner.(type) {
	case nil:
		return "nearby"
	case stable:
		return "nearby2-stable" // members that call it "nearby-stable" go zone by zone
	}
	return "nearby-" + s.inner.Name()
}

func (s nearby) NeedsHistory() bool { return NeedsHistory(s.inner) }

func (s nearby) NeedsLoads() bool { return NeedsLoads(s.inner) }

func (s nearby) Allocate(g Group) (Plan, error) { return allocateGroup(s, g) }

func (s nearby) assign(d *draft) error {
	if s.inner == nil {
		return errors.New("allocate: Nearby needs an inner strategy; got nil")
	}
	if len(d.topicClasses) == 0 {
		return s.assignPart(d, upTo(len(d.members)), nil) // so that inner still reports bad parameters
	}
	var zones numbering[string]
	memberZone, queueZone := d.numberZones(&zones)

	// Zone z has two parts: 2z is the queues that can stay in it, and 2z+1 those that cannot. When pooled, all of
	// the latter are in part 1.
	pooled := s.inner == Stable() || NeedsHistory(s.inner)
	part := fill(make([]int32, d.rows()), none)
	served := make([]bool, len(zones.values))
	for _, a := range d.topicClasses {
		clear(served)
		for _, m := range d.membersOf(a.memberClasses) {
			served[memberZone[m]] = true
		}
		for _, t := range a.topics {
			for row := t.from; row < t.to; row++ {
				switch z := queueZone[d.zone(row)]; {
				case served[z]:
					part[row] = 2 * z
				case pooled:
					part[row] = 1
				default:
					part[row] = 2*z + 1
				}
			}
		}
	}

	everyone, membersIn, rowsIn := upTo(len(d.members)), groupBy(memberZone, len(served)), groupBy(part, 2*len(served))
	for p := range int32(2 * len(served)) {
		members, rows := everyone, rowsIn.of(p)
		if p%2 == 0 {
			members = membersIn.of(p / 2)
		}
		if len(rows) == 0 {
			continue
		}
		if err := s.assignPart(d, members, rows); err != nil {
			return err
		}
	}
	return nil
}

// assignPart has inner share some rows of d among some of its members. Both lists are sorted.
func (s nearby) assignPart(d *draft, members, rows []int32) error {
	listed := make([]Member, len(members))
	for i, m := range members {
		listed[i] = d.members[m]
	}
	var c collector
	for _, row := range rows {
		q := d.queue(row)
		c.add(&q, 1)
	}
	part, err := newDraft(listed, &c)
	if err != nil {
		return err
	}
	for i, row := range rows {
		if m, found := slices.BinarySearch(members, d.previous[row]); found {
			part.previous[i] = int32(m)
		}
	}
	plan, err := part.run(s.inner)
	if err != nil {
		return err
	}
	d.adopt(plan, d.membersIn(plan), d.owner)
	return nil
}
