package allocate

import (
	"cmp"
	"slices"

	"github.com/evenkeel/evenkeel/core/allocate/internal/flow"
)

// nowhere is the zone of a member without one, and of a queue that no member is near.
const nowhere int32 = 0

// placer meets the quotas of a tier with a cheapest flow. Queues that are alike flow as one lot, so the network grows
// with the members and not with the queues. A queue has three ways to a member:
//
//	staying:      lot -> its previous owner
//	in its zone:  lot -> a team's members in that zone -> member
//	anywhere:     lot -> audience -> team -> member
//
// A move costs 1, and ending up outside the zone costs more than all moves together.
type placer struct {
	*draft
	memberZone []int32 // by member
	queueZone  []int32 // by entry of draft.zones
	remoteCost int64

	// No member or team is in two tiers, so these need no clearing in between.
	memberNode []flow.Node
	teamNode   []flow.Node
	zoneNodes  [][]zoneNode // by team

	// Scratch space, zero between uses.
	subscribes []bool  // by team
	tallies    []tally // by member
	lotIn      []*lot  // by zone
	holders    []int32 // empty, with room for every member

	// These belong to the tier being placed.
	net   flow.Network
	stops []stop // by node
	lots  []*lot
}

type zoneNode struct {
	zone int32
	node flow.Node
}

// stop is a node that stands for a member, or else one that passes rows on along edges.
type stop struct {
	member int32
	edges  []flow.Edge
	rows   []int32
}

func newPlacer(d *draft) *placer {
	p := &placer{
		draft:      d,
		remoteCost: int64(d.rows()) + 1,
		memberNode: make([]flow.Node, len(d.members)),
		teamNode:   make([]flow.Node, len(d.teams)),
		zoneNodes:  make([][]zoneNode, len(d.teams)),
		subscribes: make([]bool, len(d.teams)),
		tallies:    make([]tally, len(d.members)),
		holders:    make([]int32, 0, len(d.members)),
	}
	var zones numbering[string]
	zones.number("") // nowhere
	p.memberZone, p.queueZone = d.numberZones(&zones)
	p.lotIn = make([]*lot, slices.Max(p.memberZone)+1)
	for i, zone := range p.queueZone {
		if int(zone) >= len(p.lotIn) {
			p.queueZone[i] = nowhere
		}
	}
	return p
}

func (p *placer) place(t tier) {
	// Spares that nothing else decides go by this order: strongest claim first, starting at a member that depends on the
	// queues, so that the zones of Nearby do not all favour the same one.
	q := p.queue(t.audiences[0].topics[0].from)
	start := mix(hashText(q.Topic, q.Broker)+uint64(q.ID)) % uint64(len(t.quotas))
	t.quotas = slices.Concat(t.quotas[start:], t.quotas[:start])
	slices.SortStableFunc(t.quotas, func(a, b quota) int { return cmp.Compare(b.claim, a.claim) })

	if len(t.audiences) == 1 && len(t.audiences[0].teams) == len(t.teams) && slices.Max(p.queueZone) == nowhere {
		p.placeOneLot(t)
	} else {
		p.placeByFlow(t)
	}
}

// placeOneLot needs no network. When all queues are alike, the only choice is who gets the spares, and a spare saves a
// move if it goes to a member that already holds more than its base.
func (p *placer) placeOneLot(t tier) {
	l := &lot{size: t.queues(), rows: t.audiences[0].topics, stays: make([]stay, len(t.quotas))}
	holders, spares := p.countHeld(l), t.spares()
	for i, q := range t.quotas {
		held := p.tallies[q.member].held
		kept := min(int(held), q.most(), q.base+spares)
		l.stays[i] = stay{member: q.member, held: held, kept: int32(kept)}
		spares -= max(kept-q.base, 0)
	}
	for _, m := range holders {
		p.tallies[m].held = 0
	}
	var parts []part
	for i, q := range t.quotas {
		due, kept := q.base, int(l.stays[i].kept)
		if kept <= due && due < q.most() && spares > 0 {
			due, spares = due+1, spares-1
		}
		if due > kept {
			parts = append(parts, part{q.member, due - kept})
		}
	}
	rows := p.keep(l)
	for i, m := range deal(parts, len(rows)) {
		p.owner[rows[i]] = m
	}
}

func (p *placer) placeByFlow(t tier) {
	p.net, p.lots = flow.Network{}, nil
	p.net.Grow(4 * len(t.quotas))
	p.stops = append(make([]stop, 0, len(t.quotas)+16), stop{member: none}, stop{member: none})
	p.addMembers(t)
	for _, a := range t.audiences {
		p.addAudience(a)
	}
	p.net.Solve()
	for _, l := range p.lots {
		for i := range l.stays {
			_, kept := p.net.Flow(l.stays[i].edge)
			l.stays[i].kept = int32(kept)
		}
		p.stops[l.node].rows = p.keep(l)
	}
	// Every edge that carries rows leads to an older node.
	for node := len(p.stops) - 1; node >= 0; node-- {
		if s := p.stops[node]; len(s.rows) > 0 {
			p.passOn(s)
		}
	}
}

func (p *placer) addNode(member int32) flow.Node {
	p.stops = append(p.stops, stop{member: member})
	return p.net.AddNode()
}

func (p *placer) connect(from, to flow.Node, cost int64) {
	p.stops[from].edges = append(p.stops[from].edges, p.net.AddEdge(from, to, flow.Unlimited, cost))
}

func (p *placer) addMembers(t tier) {
	spareNode := p.addNode(none)
	for _, q := range t.quotas {
		node := p.addNode(q.member)
		p.memberNode[q.member] = node
		p.net.AddEdge(node, flow.Sink, q.base, 0)
		p.net.AddEdge(node, spareNode, q.most()-q.base, 0)
	}
	p.net.AddEdge(spareNode, flow.Sink, t.spares(), 0)

	for _, tm := range t.teams {
		p.teamNode[tm] = p.addNode(none)
		p.stops[p.teamNode[tm]].edges = make([]flow.Edge, 0, len(p.teams[tm].members))
	}
	type teamInZone struct{ team, zone int32 }
	nodes := map[teamInZone]flow.Node{}
	for _, q := range t.quotas {
		key := teamInZone{p.teamOf[q.member], p.memberZone[q.member]}
		p.connect(p.teamNode[key.team], p.memberNode[q.member], 0)
		if key.zone == nowhere {
			continue
		}
		node, known := nodes[key]
		if !known {
			node = p.addNode(none)
			nodes[key] = node
			p.zoneNodes[key.team] = append(p.zoneNodes[key.team], zoneNode{key.zone, node})
		}
		p.connect(node, p.memberNode[q.member], 0)
	}
}

func (p *placer) addAudience(a audience) {
	anywhere := p.addNode(none)
	lots := p.addLots(a)
	for _, tm := range a.teams {
		p.subscribes[tm] = true
		p.connect(anywhere, p.teamNode[tm], 0)
		for _, in := range p.zoneNodes[tm] {
			if l := p.lotIn[in.zone]; l != nil {
				p.connect(l.node, in.node, 1)
			}
		}
	}
	for _, l := range lots {
		p.net.AddEdge(flow.Source, l.node, l.size, 0)
		p.connect(l.node, anywhere, p.distance(l, nowhere)+1)
		p.addStays(l)
		p.lotIn[l.zone] = nil
	}
	for _, tm := range a.teams {
		p.subscribes[tm] = false
	}
}

// distance is the cost of giving a queue of l to a member in zone. A lot that nobody is near pays nothing: it would pay
// the same on every way.
func (p *placer) distance(l *lot, zone int32) int64 {
	if l.zone == nowhere || l.zone == zone {
		return 0
	}
	return p.remoteCost
}

// addLots divides the queues of a by zone, and enters the lots in lotIn.
func (p *placer) addLots(a audience) []*lot {
	first := len(p.lots)
	for _, t := range a.topics {
		step := int32(1)
		if len(p.lotIn) == 1 || p.zoneOf == nil {
			step = t.to - t.from
		}
		for from := t.from; from < t.to; from += step {
			zone := p.queueZone[p.zone(from)]
			l := p.lotIn[zone]
			if l == nil {
				l = &lot{node: p.addNode(none), zone: zone}
				p.lotIn[zone], p.lots = l, append(p.lots, l)
			}
			l.rows, l.size = push(l.rows, stretch{from, from + step}), l.size+int(step)
		}
	}
	return p.lots[first:]
}

func (p *placer) addStays(l *lot) {
	holders := p.countHeld(l)
	l.stays = make([]stay, 0, len(holders))
	for _, m := range holders {
		if held := p.tallies[m].held; p.subscribes[p.teamOf[m]] {
			edge := p.net.AddEdge(l.node, p.memberNode[m], int(held), p.distance(l, p.memberZone[m]))
			l.stays = append(l.stays, stay{member: m, held: held, edge: edge})
		}
		p.tallies[m].held = 0
	}
}

// passOn sends the rows at a stop along its edges.
func (p *placer) passOn(s stop) {
	var parts []part
	for _, e := range s.edges {
		if to, units := p.net.Flow(e); units > 0 {
			parts = append(parts, part{to, units})
		}
	}
	for i, node := range deal(parts, len(s.rows)) {
		if next := &p.stops[node]; next.member == none {
			next.rows = append(next.rows, s.rows[i])
		} else {
			p.owner[s.rows[i]] = next.member
		}
	}
}
