package allocate

import (
	"cmp"
	"slices"

	"github.com/evenkeel/evenkeel/core/allocate/internal/flow"
)

// subscribers is the members of a tier that read the same topics.
type subscribers struct {
	byWeight         []flow.Node // heaviest first
	weight, heaviest int64
	pools            map[int32]flow.Pool // by zone; all are in that of nowhere
}

type topic struct {
	*subscribers
	size    int64
	batches []batch // sorted by zone; the first is that of nowhere, even if it is empty
	sharers nodeSet // the members that have edges for a share
}

// batch is the queues of one topic in one zone.
type batch struct {
	node flow.Node
	zone int32
	rows []int32
}

// link is what an edge means.
type link struct {
	member int32 // that it leads to, or none
	held   int32 // so many of its units are queues that the member had
	share        // for a convex edge
}

// build makes the network, with room for the shares of so many queues.
func (p *placer) build(t tier, queues int) {
	topics, shares := 0, 0
	for _, a := range t.topicClasses {
		topics += len(a.topics)
		shares += min(a.queues, len(a.topics)*len(p.quotas))
	}
	shares = min(shares, queues+len(p.quotas))
	nodes, edges := len(p.quotas)+topics+1, len(p.quotas)+shares
	if p.zoned {
		nodes, edges = nodes+shares+topics, edges+3*shares
	}
	p.net = flow.Network{Model: p}
	p.net.Grow(nodes, edges)
	p.links, p.topics, p.topicOf = make([]link, 0, edges), make([]topic, 0, topics), nil
	p.edgesPerQueue = float64(edges-len(p.quotas)) / float64(t.queues())

	for _, q := range p.quotas {
		p.memberNode[q.member] = p.net.AddNode(-q.base, q.most()*shares/t.queues()+2)
	}
	for _, a := range t.topicClasses {
		p.addTopicClass(a)
	}
	node := p.net.AddNode(-t.spares(), len(p.quotas))
	for m, units := range p.allotSpares(t.spares(), func(m flow.Node) bool { return p.net.Excess(m) > 0 }) {
		p.addEdge(flow.Node(m), node, link{member: none}, units, int32(p.quotas[m].most()-p.quotas[m].base), 0)
	}
}

func (p *placer) addEdge(from, to flow.Node, l link, units, capacity int32, cost int64) {
	p.links = append(p.links, l)
	p.net.AddEdge(from, to, units, capacity, cost)
}

func (p *placer) addTopicClass(a topicClass) {
	s := &subscribers{pools: map[int32]flow.Pool{}}
	inZone := map[int32][]flow.Node{}
	for _, class := range a.memberClasses {
		for _, m := range p.memberClasses[class].members {
			p.subscribes[m] = true
			s.byWeight, s.weight = append(s.byWeight, p.memberNode[m]), s.weight+int64(p.members[m].Weight)
			if zone := p.memberZone[m]; zone != nowhere {
				inZone[zone] = append(inZone[zone], p.memberNode[m])
			}
		}
	}
	slices.Sort(s.byWeight)
	slices.SortStableFunc(s.byWeight, func(a, b flow.Node) int { return cmp.Compare(p.weights[b], p.weights[a]) })
	inZone[nowhere], s.heaviest = s.byWeight, p.weights[s.byWeight[0]]

	for _, rows := range a.topics {
		t := p.addTopic(s, p.order[rows.from:rows.to])
		for _, b := range t.batches {
			if t.sharers.len < len(s.byWeight) && len(inZone[b.zone]) > 0 {
				if _, made := s.pools[b.zone]; !made {
					s.pools[b.zone] = p.net.AddPool(inZone[b.zone])
				}
				p.net.AddFan(b.node, s.pools[b.zone], moveCost)
			}
		}
	}
	for _, node := range s.byWeight {
		p.subscribes[p.quotas[node].member] = false
	}
}

func (p *placer) addTopic(s *subscribers, rows []int32) *topic {
	p.topics = append(p.topics, topic{
		subscribers: s,
		size:        int64(len(rows)),
		batches:     p.batchesOf(rows),
		sharers:     newNodeSet(len(rows), len(p.quotas)),
	})
	t := &p.topics[len(p.topics)-1]
	for i := range t.batches {
		b := &t.batches[i]
		b.node = p.net.AddNode(len(b.rows), min(int(p.edgesPerQueue*float64(cmp.Or(len(b.rows), len(rows)))/2), len(s.byWeight))+1)
		for int(b.node) >= len(p.topicOf) {
			p.topicOf = push(p.topicOf, int32(len(p.topics)-1))
		}
		if i > 0 {
			p.addEdge(b.node, t.batches[0].node, link{member: none}, 0, flow.Unlimited, p.remoteCost)
		}
	}
	if len(t.batches) == 1 {
		p.addPlainShares(t)
	} else {
		p.addZonedShares(t)
	}
	return t
}

// batchesOf sorts a topic's rows by zone, and divides them.
func (p *placer) batchesOf(rows []int32) []batch {
	if !p.zoned {
		return []batch{{rows: rows}}
	}
	zoneOf := func(row int32) int32 { return p.queueZone[p.zone(row)] }
	slices.SortFunc(rows, func(a, b int32) int { return cmp.Or(cmp.Compare(zoneOf(a), zoneOf(b)), cmp.Compare(a, b)) })
	batches := []batch{{rows: rows[:0]}}
	for i, row := range rows {
		if zone := zoneOf(row); zone != batches[len(batches)-1].zone {
			batches = append(batches, batch{zone: zone, rows: rows[i:i]})
		}
		b := &batches[len(batches)-1]
		b.rows = b.rows[:len(b.rows)+1]
	}
	return batches
}

// membersDueOneQueue returns the members whose share of t is one queue or more.
func (p *placer) membersDueOneQueue(t *topic) []flow.Node {
	n := 0
	for n < len(t.byWeight) && t.size*p.weights[t.byWeight[n]] >= t.weight {
		n++
	}
	return t.byWeight[:n]
}

func (p *placer) addPlainShares(t *topic) {
	var (
		s       share
		weight  int64 // that s is for
		settled int32
	)
	for _, m := range p.countHeld(t.batches[0].rows) {
		node, held := p.memberNode[m], p.tallies[m].held
		if p.tallies[m].held = 0; p.weights[node] != weight {
			s, weight = p.shareOf(t, m), p.weights[node]
		}
		if p.givesNothing != nil && p.givesNothing[m] && held == s.most() {
			t.sharers.add(node)
			p.net.Supply(node, held)
			settled += held
		} else {
			p.addPlainShare(t, m, held, 0)
		}
	}
	p.net.Supply(t.batches[0].node, -settled)
	for _, node := range p.membersDueOneQueue(t) {
		if !t.sharers.has(node) {
			p.addPlainShare(t, p.quotas[node].member, 0, 0)
		}
	}
}

// addPlainShare adds one edge that charges for both moves and unevenness. It carries at least atLeast.
func (p *placer) addPlainShare(t *topic, m, held, atLeast int32) {
	s := p.shareOf(t, m)
	t.sharers.add(p.memberNode[m])
	p.links = append(p.links, link{m, held, s})
	p.net.AddConvexEdge(t.batches[0].node, p.memberNode[m], max(s.clamp(held), atLeast))
}

func (p *placer) addZonedShares(t *topic) {
	var sharers []int32
	share := func(m int32) flow.Node {
		if p.shareNode[m] == 0 {
			p.shareNode[m], sharers = p.net.AddNode(0, 4), append(sharers, m)
		}
		return p.shareNode[m]
	}
	for _, b := range t.batches {
		for _, m := range p.countHeld(b.rows) {
			held := p.tallies[m].held
			units, cost := held, int64(0)
			if b.zone != nowhere && b.zone != p.memberZone[m] {
				units, cost = 0, p.remoteCost
			}
			p.addEdge(b.node, share(m), link{member: m, held: held}, units, held, cost)
			p.tallies[m].held = 0
		}
	}
	for _, node := range p.membersDueOneQueue(t) {
		share(p.quotas[node].member)
	}
	for _, m := range sharers {
		p.connectShare(t, m, p.shareNode[m], none)
		p.shareNode[m] = 0
	}
}

// connectShare adds the edges for moves to a share's node, with one unit on that from the batch at sender, and the edge
// on to the member.
func (p *placer) connectShare(t *topic, m int32, node, sender flow.Node) {
	t.sharers.add(p.memberNode[m])
	from := []flow.Node{t.batches[0].node}
	if i, near := slices.BinarySearchFunc(t.batches, p.memberZone[m], func(b batch, zone int32) int {
		return cmp.Compare(b.zone, zone)
	}); near && i > 0 {
		from = append(from, t.batches[i].node)
	}
	for _, b := range from {
		var units int32
		if b == sender {
			units = 1
		}
		p.addEdge(b, node, link{member: m}, units, flow.Unlimited, moveCost)
	}
	s := p.shareOf(t, m)
	p.links = append(p.links, link{m, flow.Unlimited, s})
	p.net.AddConvexEdge(node, p.memberNode[m], s.clamp(int32(p.net.Excess(node))))
}

func (p *placer) shareOf(t *topic, m int32) share {
	return newShare(t.size, p.weights[p.memberNode[m]], t.weight, t.heaviest)
}

// UnitCost implements flow.Model.
func (p *placer) UnitCost(e flow.Edge, n int32) int64 {
	return p.ofUnit(p.links[e].share, p.links[e].held, n)
}

// Linked implements flow.Model.
func (p *placer) Linked(batch, member flow.Node) bool {
	return p.topics[p.topicOf[batch]].sharers.has(member)
}

// Link implements flow.Model.
func (p *placer) Link(batch, member flow.Node) {
	t, m := &p.topics[p.topicOf[batch]], p.quotas[member].member
	if len(t.batches) == 1 {
		p.addPlainShare(t, m, 0, 1)
	} else {
		p.connectShare(t, m, p.net.AddNode(0, 3), batch)
	}
}
