package allocate

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

var (
	errNoMembers = errors.New("allocate: the group has no members")
	errEmptyID   = errors.New("allocate: a member has an empty ID")
)

// draft is a checked and sorted group, and the plan that a strategy is making for it.
// Members, topics and queues are known by their positions.
type draft struct {
	table
	members []Member // sorted by ID; every Weight is at least 1
	// listedAt is where the caller listed each member, and sortedAt is the reverse.
	listedAt, sortedAt []int32
	subscriptions

	// By row; none where there is no owner, or one that has left.
	previous, owner []int32
}

// assigner is a strategy of this package. It sets the owners of a draft, which are all none at first.
type assigner interface {
	Strategy
	assign(*draft) error
}

func allocateGroup(s assigner, g Group) (Plan, error) {
	d, err := newDraft(g.Members, collect(g.Queues))
	if err != nil {
		return Plan{}, err
	}
	if NeedsHistory(s) {
		d.adopt(g.Previous, d.membersIn(g.Previous), d.previous)
	}
	return d.run(s)
}

func newDraft(members []Member, queues *collector) (*draft, error) {
	d := &draft{}
	if err := d.setMembers(members); err != nil {
		return nil, err
	}
	var repeat int32
	if d.table, repeat = queues.table(); repeat != none {
		return nil, fmt.Errorf("allocate: %s is repeated", describe(d.queue(repeat)))
	}
	d.subscriptions = findSubscriptions(d.members, &d.table)
	d.previous = fill(make([]int32, d.rows()), none)
	return d, nil
}

func (d *draft) setMembers(listed []Member) error {
	if len(listed) == 0 {
		return errNoMembers
	}
	d.members, d.listedAt, d.sortedAt = make([]Member, len(listed)), upTo(len(listed)), make([]int32, len(listed))
	slices.SortFunc(d.listedAt, func(a, b int32) int { return strings.Compare(listed[a].ID, listed[b].ID) })
	for i, at := range d.listedAt {
		m := listed[at]
		switch {
		case m.ID == "":
			return errEmptyID
		case i > 0 && m.ID == d.members[i-1].ID:
			return fmt.Errorf("allocate: member ID %q is repeated", m.ID)
		case m.Weight < 0:
			return fmt.Errorf("allocate: member %q has the negative weight %d", m.ID, m.Weight)
		case m.Weight > MaxWeight:
			return fmt.Errorf("allocate: member %q has weight %d, above the limit of %d", m.ID, m.Weight, MaxWeight)
		}
		m.Weight = max(m.Weight, 1)
		d.members[i], d.sortedAt[at] = m, int32(i)
	}
	return nil
}

// run has any strategy make a plan. One from another package gets the draft spelled out as a Group.
func (d *draft) run(s Strategy) (Plan, error) {
	own, ok := s.(assigner)
	if !ok {
		queues := make([]Queue, d.rows())
		for row := range queues {
			queues[row] = d.queue(int32(row))
		}
		return s.Allocate(Group{Members: slices.Clone(d.members), Queues: queues, Previous: d.previousPlan()})
	}
	d.owner = fill(make([]int32, d.rows()), none)
	if err := own.assign(d); err != nil {
		return Plan{}, err
	}
	return d.plan(d.owner), nil
}

// previousPlan is the zero Plan if there is no history.
func (d *draft) previousPlan() Plan {
	if !slices.ContainsFunc(d.previous, func(m int32) bool { return m != none }) {
		return Plan{}
	}
	return d.plan(slices.Clone(d.previous))
}

// membersIn returns the position here of each member of p, or none.
func (d *draft) membersIn(p Plan) []int32 {
	positions := fill(make([]int32, len(p.members)), none)
	m := 0
	for i, id := range p.members {
		for m < len(d.members) && d.members[m].ID < id {
			m++
		}
		if m < len(d.members) && d.members[m].ID == id {
			positions[i] = int32(m)
			m++
		}
	}
	return positions
}

// adopt copies the owners in p to owners, translated by members. It passes over those that translate to none.
func (d *draft) adopt(p Plan, members, owners []int32) {
	for theirs, sp := range p.table.spans {
		ours, found := slices.BinarySearchFunc(d.spans, sp, compareSpans)
		for i := p.table.start[theirs]; found && i < p.table.start[theirs+1]; i++ {
			if m := p.owner[i]; m != none && members[m] != none {
				if row := d.findIn(ours, p.table.id(i)); row != none {
					owners[row] = members[m]
				}
			}
		}
	}
}

// numberZones returns the zone number of each member, and of each entry of d.zones. The members' zones come first.
func (d *draft) numberZones(zones *numbering[string]) (ofMember, ofQueueZone []int32) {
	ofMember, ofQueueZone = make([]int32, len(d.members)), make([]int32, len(d.zones))
	for m, member := range d.members {
		ofMember[m] = zones.number(zoneKey(member.Zone))
	}
	for z, zone := range d.zones {
		ofQueueZone[z] = zones.number(zoneKey(zone))
	}
	return ofMember, ofQueueZone
}

func (d *draft) plan(owner []int32) Plan {
	ids := make([]string, len(d.members))
	for i, m := range d.members {
		ids[i] = m.ID
	}
	return newPlan(ids, d.table, owner)
}
