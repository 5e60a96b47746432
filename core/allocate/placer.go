package allocate

import (
	"cmp"
	"slices"

	"github.com/evenkeel/evenkeel/core/allocate/internal/flow"
)

// nowhere is the zone of a member without one, and of a queue that no member is near.
const nowhere int32 = 0

// placer meets the quotas of a tier with a cheapest flow, in which queues that are alike flow together:
//
//	a topic's queues in one zone (a batch) -> a member's share of the topic -> the member -> the spares
//
// A batch leads to its previous owners, to the members in its zone, and to the topic's batch of no zone, which leads to
// every subscriber. A topic with only that batch needs no nodes for shares. Shares that would start empty are left to
// fans, so the network grows with the queues, and not with topics times members.
type placer struct {
	*draft
	prices
	memberZone []int32 // by member
	queueZone  []int32 // by entry of draft.zones
	zoned      bool    // some queue has a member near it
	order      []int32 // rows, sorted by topic and zone

	// No member is in two tiers, so this needs no clearing in between.
	memberNode []flow.Node

	// Scratch space, zero between uses.
	subscribes []bool      // by member
	tallies    []tally     // by member
	shareNode  []flow.Node // by member
	holders    []int32

	// These belong to the tier being placed. Its members are the first nodes, in the order of quotas.
	quotas  []quota
	weights []int64 // parallel to quotas
	net     flow.Network
	links   []link // by edge
	topics  []topic
	topicOf []int32 // by node, for batches
	// givesNothing is by member, and nil outside tryFewestMoves.
	givesNothing  []bool
	edgesPerQueue float64 // a guess
}

func newPlacer(d *draft) *placer {
	p := &placer{
		draft:      d,
		prices:     newPrices(d.rows()),
		order:      upTo(d.rows()),
		memberNode: make([]flow.Node, len(d.members)),
		subscribes: make([]bool, len(d.members)),
		tallies:    make([]tally, len(d.members)),
		shareNode:  make([]flow.Node, len(d.members)),
	}
	var zones numbering[string]
	zones.number("") // nowhere
	p.memberZone, p.queueZone = d.numberZones(&zones)
	last := slices.Max(p.memberZone)
	for i, zone := range p.queueZone {
		if zone > last {
			p.queueZone[i] = nowhere
		}
		p.zoned = p.zoned || p.queueZone[i] != nowhere
	}
	return p
}

func (p *placer) place(t tier) {
	// Spares that nothing else decides go by this order: strongest claim first, starting at a member that depends on the
	// queues, so that the zones of Nearby do not all favour the same one.
	q := p.queue(t.topicClasses[0].topics[0].from)
	start := mix(hashText(q.Topic, q.Broker)+uint64(q.ID)) % uint64(len(t.quotas))
	p.quotas = slices.Concat(t.quotas[start:], t.quotas[:start])
	slices.SortStableFunc(p.quotas, func(a, b quota) int { return cmp.Compare(b.claim, a.claim) })

	p.weights = make([]int64, len(p.quotas))
	for m, q := range p.quotas {
		p.weights[m] = int64(p.members[q.member].Weight)
	}

	if !p.zoned && len(t.topicClasses) == 1 && p.tryFewestMoves(t) {
		p.settle()
		return
	}
	p.build(t, t.queues())
	p.solve()
	p.settle()
}

// tryFewestMoves is the quick way for a group that was even before a small change. It leaves out of the network the
// full shares of members that need not give anything up, and reports whether that gave even topics with no more moves
// than the totals alone call for. No plan can be better than that.
func (p *placer) tryFewestMoves(t tier) bool {
	held := make([]int, len(p.members))
	for _, rows := range t.topicClasses[0].topics {
		for _, m := range p.previous[rows.from:rows.to] {
			if m != none {
				held[m]++
			}
		}
	}
	spares := p.allotSpares(t.spares(), func(m flow.Node) bool { return held[p.quotas[m].member] > p.quotas[m].base })
	p.givesNothing = make([]bool, len(p.members))
	defer func() { p.givesNothing = nil }()
	moves, open := 0, t.queues()
	for m, q := range p.quotas {
		surplus := held[q.member] - q.base - int(spares[m])
		if moves += max(surplus, 0); surplus <= 0 {
			p.givesNothing[q.member], open = true, open-held[q.member]
		}
	}
	if p.build(t, open); p.net.Solve(easyRounds) != flow.Done {
		return false
	}
	for i := range p.topics {
		for e, units := range p.net.Flows(p.topics[i].batches[0].node) {
			if p.links[e].clamp(units) != units {
				return false
			}
			moves -= int(max(p.links[e].held-units, 0))
		}
	}
	return moves == 0
}

// easyRounds is enough for a flow unless members are forced far off their shares of topics.
const easyRounds = 20

// solve takes a round for each distinct price. Where that proves many, it starts with coarse prices and refines them.
func (p *placer) solve() {
	if p.net.Solve(easyRounds) == flow.Done {
		return
	}
	p.grain = 1
	// These two were the quickest on large groups with mixed subscriptions.
	const step, stepsInShare = 8, 32
	for _, t := range p.topics {
		for p.grain*stepsInShare < t.size/int64(len(t.byWeight)) {
			p.grain *= step
		}
	}
	for ; ; p.grain /= step {
		p.net.Reprice()
		if p.net.Solve(flow.Unlimited); p.grain == 1 {
			return
		}
	}
}

// allotSpares returns 1 for each member that gets a spare: first those that hold one, then by the order of quotas.
func (p *placer) allotSpares(spares int, holds func(flow.Node) bool) []int32 {
	allotted := make([]int32, len(p.quotas))
	for _, holding := range []bool{true, false} {
		for m, q := range p.quotas {
			if spares > 0 && q.claim > 0 && holds(flow.Node(m)) == holding {
				allotted[m], spares = 1, spares-1
			}
		}
	}
	return allotted
}
