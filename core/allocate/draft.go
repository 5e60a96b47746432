package allocate

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

// draft is a checked and sorted group, and the plan that a strategy is making for it.
// Members, topics and queues are known by their positions.
type draft struct {
	table
	members []Member // sorted by ID; every Weight is at least 1
	topics  []topic  // sorted by name
	teams   []team
	teamOf  []int32 // by member
	// audiences covers the topics that have a subscriber.
	audiences []audience
	owner     []int32 // by row; none until a strategy sets it
}

// topic is the rows from from up to to.
type topic struct{ from, to int32 }

// team is the members that subscribe to the same topics, counting only topics that have queues.
type team struct{ members []int32 }

// audience is the topics that have the same subscribers. Subscriptions are equal when there is just one.
type audience struct {
	topics []topic
	teams  []int32
	queues int
}

// allocateWith checks g and has assign set the owners.
func allocateWith(g Group, assign func(*draft)) (Plan, error) {
	d, err := newDraft(g)
	if err != nil {
		return Plan{}, err
	}
	assign(d)
	return d.plan(), nil
}

func newDraft(g Group) (*draft, error) {
	members, err := sortMembers(g.Members)
	if err != nil {
		return nil, err
	}
	var c collector
	c.add(g.Queues)
	t, _, repeat := c.table()
	if repeat != none {
		return nil, fmt.Errorf("allocate: %s is repeated", describe(t.queue(repeat)))
	}
	d := &draft{table: t, members: members, owner: fill(make([]int32, len(t.rows)), none)}
	d.findAudiences(d.findTeams(d.findTopics()))
	return d, nil
}

func sortMembers(given []Member) ([]Member, error) {
	if len(given) == 0 {
		return nil, errors.New("allocate: the group has no members")
	}
	order := upTo(len(given))
	slices.SortFunc(order, func(a, b int32) int { return strings.Compare(given[a].ID, given[b].ID) })
	members := make([]Member, len(given))
	for i, from := range order {
		m := given[from]
		switch {
		case m.ID == "":
			return nil, errEmptyID
		case i > 0 && m.ID == members[i-1].ID:
			return nil, fmt.Errorf("allocate: member ID %q is repeated", m.ID)
		case m.Weight < 0:
			return nil, fmt.Errorf("allocate: member %q has the negative weight %d", m.ID, m.Weight)
		case m.Weight > MaxWeight:
			return nil, fmt.Errorf("allocate: member %q has weight %d, above the limit of %d", m.ID, m.Weight, MaxWeight)
		}
		m.Weight = max(m.Weight, 1)
		members[i] = m
	}
	return members, nil
}

func (d *draft) findTopics() (names numbering[string]) {
	for s, sp := range d.spans {
		t := names.number(sp.topic)
		if int(t) == len(d.topics) {
			d.topics = append(d.topics, topic{from: d.start[s]})
		}
		d.topics[t].to = d.start[s+1]
	}
	return names
}

// findTeams returns, for each topic, the teams that subscribe to it.
func (d *draft) findTeams(names numbering[string]) (teamsOf [][]int32) {
	teamsOf = make([][]int32, len(d.topics))
	d.teamOf = make([]int32, len(d.members))
	var (
		subscriptions numbering[string]
		topics        []int32
		t             int32
	)
	for m, member := range d.members {
		if m == 0 || !slices.Equal(member.Topics, d.members[m-1].Topics) {
			topics = topics[:0]
			for _, name := range member.Topics {
				if i := names.lookup(name); i != none {
					topics = append(topics, i)
				}
			}
			slices.Sort(topics)
			topics = slices.Compact(topics)
			key := "*" // no list has this key, whose length is odd
			if len(member.Topics) > 0 && len(topics) < len(d.topics) {
				key = listKey(topics)
			}
			if t = subscriptions.number(key); int(t) == len(d.teams) {
				d.teams = append(d.teams, team{})
				if len(member.Topics) == 0 {
					topics = upTo(len(d.topics))
				}
				for _, i := range topics {
					teamsOf[i] = append(teamsOf[i], t)
				}
			}
		}
		d.teams[t].members = append(d.teams[t].members, int32(m))
		d.teamOf[m] = t
	}
	return teamsOf
}

func (d *draft) findAudiences(teamsOf [][]int32) {
	var subscribers numbering[string]
	for i, t := range d.topics {
		if len(teamsOf[i]) == 0 {
			continue
		}
		n := subscribers.number(listKey(teamsOf[i]))
		if int(n) == len(d.audiences) {
			d.audiences = append(d.audiences, audience{teams: teamsOf[i]})
		}
		a := &d.audiences[n]
		a.topics = append(a.topics, t)
		a.queues += int(t.to - t.from)
	}
}

// membersOf returns the members of the teams, sorted.
func (d *draft) membersOf(teams []int32) []int32 {
	var members []int32
	for _, t := range teams {
		members = append(members, d.teams[t].members...)
	}
	slices.Sort(members)
	return members
}

// eachTopic calls assign for every topic that has subscribers, with those in sorted order.
func (d *draft) eachTopic(assign func(t topic, members []int32)) {
	for _, a := range d.audiences {
		members := d.membersOf(a.teams)
		for _, t := range a.topics {
			assign(t, members)
		}
	}
}

// ownersIn returns each row's owner in p. It is none unless that owner is still a member.
func (d *draft) ownersIn(p Plan) []int32 {
	owners := fill(make([]int32, len(d.rows)), none)
	d.adopt(p, owners)
	return owners
}

// adopt sets owners for the rows that p gives to a present member, and leaves the others as they are.
func (d *draft) adopt(p Plan, owners []int32) {
	memberNow := fill(make([]int32, len(p.members)), none)
	m := 0
	for old, id := range p.members {
		for m < len(d.members) && d.members[m].ID < id {
			m++
		}
		if m < len(d.members) && d.members[m].ID == id {
			memberNow[old] = int32(m)
			m++
		}
	}
	for s, sp := range p.table.spans {
		at, end := d.rowsOf(sp)
		for i := p.table.start[s]; i < p.table.start[s+1] && at < end; i++ {
			id := p.table.rows[i].id
			if d.rows[at].id < id { // rare: queues seldom come or go
				if at, _ = d.search(at, end, id); at == end {
					break
				}
			}
			if d.rows[at].id == id {
				if old := p.owner[i]; old != none {
					owners[at] = memberNow[old]
				}
				at++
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

func (d *draft) plan() Plan {
	ids := make([]string, len(d.members))
	for i, m := range d.members {
		ids[i] = m.ID
	}
	return newPlan(ids, d.table, d.owner)
}
