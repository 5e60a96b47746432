package flow

import (
	"math"

	"github.com/evenkeel/evenkeel/core/allocate/internal/minheap"
)

// Outcome is how far Solve got.
type Outcome int

const (
	// Done means that the supply or the demand is used up. If both are, the flow is the cheapest.
	Done Outcome = iota
	// Blocked means that what is left of the supply cannot reach what is left of the demand.
	Blocked
	// Unfinished means that the rounds ran out. Solve may be called again.
	Unfinished
)

// Solve meets as much of the demand as it can in so many rounds.
//
// It is the primal-dual method. Each round finds the shortest paths from the excesses to every demand, makes them free
// by moving the potentials, and fills them by depth-first search.
func (n *Network) Solve(rounds int) Outcome {
	n.sortPools()
	for s := (search{Network: n}); ; rounds-- {
		sources, demands := s.start()
		if sources == 0 || demands == 0 {
			return Done
		}
		if rounds == 0 {
			return Unfinished
		}
		if s.run(); s.demands == demands {
			return Blocked
		}
		for i := range n.nodes {
			v := &n.nodes[i]
			v.potential += min(v.distance, s.reached)
			v.passed, v.next = !v.passed, 0
		}
		n.sortPools()
		n.rewindFans()
		for _, v := range s.queue[:sources] {
			sent := n.push(v, n.nodes[v].excess)
			n.nodes[v].excess -= sent
		}
	}
}

// Reprice takes in new costs of convex edges. It keeps the potentials, so if the costs are near the old ones, the next
// Solve has little to do.
func (n *Network) Reprice() {
	for e, ed := range n.edges {
		if ed.capacity != convex {
			continue
		}
		flow, gain := ed.flow, n.nodes[ed.to].potential-n.nodes[ed.from].potential
		for n.Model.UnitCost(Edge(e), flow+1) < gain {
			flow++
		}
		for flow > 0 && n.Model.UnitCost(Edge(e), flow) > gain {
			flow--
		}
		n.Supply(ed.from, ed.flow-flow)
		n.Supply(ed.to, flow-ed.flow)
		n.setFlow(Edge(e), flow)
	}
}

// Reaches reports whether what was left of the supply could get to v, after Solve was Blocked.
// Such nodes are one side of a minimum cut.
func (n *Network) Reaches(v Node) bool { return n.nodes[v].passed }

// search is Dijkstra's algorithm. Most steps are free, so nodes as near as the nearest bypass the heap.
type search struct {
	*Network
	queue   []Node       // settled, in order
	reached int64        // the distance of the nodes at the end of the queue
	farther minheap.Heap // nodes, and the complements of fans' indexes
	demands int          // nodes with a demand that are not settled yet
}

func (s *search) start() (sources, demands int) {
	s.queue, s.farther, s.reached, s.demands = s.queue[:0], s.farther[:0], 0, 0
	s.rewindFans()
	for i := range s.nodes {
		v := &s.nodes[i]
		v.distance, v.passed = math.MaxInt64, false
		if v.excess > 0 {
			s.settle(Node(i))
		} else if v.excess < 0 {
			s.demands++
		}
	}
	return len(s.queue), s.demands
}

func (s *search) settle(v Node) {
	nd := &s.nodes[v]
	nd.distance, nd.turn, nd.passed = s.reached, int32(len(s.queue)), true
	if s.queue = append(s.queue, v); nd.excess < 0 {
		s.demands--
	}
}

func (s *search) run() {
	for i := 0; s.demands > 0; {
		switch {
		case i < len(s.queue):
			s.scan(s.queue[i])
			i++
		case len(s.farther) > 0:
			s.advance()
		default:
			return
		}
	}
}

func (s *search) scan(v Node) {
	base := s.reached + s.nodes[v].potential
	for _, a := range s.arcs[v] {
		to := &s.nodes[a.to]
		if a.cost == closed || to.passed {
			continue
		}
		if distance := base + a.cost - to.potential; distance == s.reached {
			s.settle(a.to)
		} else if distance < to.distance {
			to.distance = distance
			s.farther.Push(minheap.Entry{Key: distance, Item: a.to})
		}
	}
	if f := s.nodes[v].fan; f >= 0 {
		s.scanFan(f)
	}
}

// scanFan settles the fan's nodes that are no farther than reached, and leaves the fan in the heap for the others.
func (s *search) scanFan(index int32) {
	f := &s.fans[index]
	from := &s.nodes[f.from]
	for {
		to, ok := s.peek(f, math.MinInt64)
		if !ok {
			return
		}
		if distance := from.distance + from.potential + f.cost - s.nodes[to].potential; distance > s.reached {
			s.farther.Push(minheap.Entry{Key: distance, Item: ^index})
			return
		}
		s.settle(to)
	}
}

// advance settles everything at the next distance.
func (s *search) advance() {
	for s.reached = s.farther[0].Key; len(s.farther) > 0 && s.farther[0].Key == s.reached; {
		if item := s.farther.Pop().Item; item < 0 {
			s.scanFan(^item)
		} else if !s.nodes[item].passed {
			s.settle(item)
		}
	}
}

// nextFree returns the first arc out of v that push may still take.
func (n *Network) nextFree(v Node) (arc, bool) {
	from := &n.nodes[v]
	for i, a := range n.arcs[v][from.next:] {
		if a.cost == closed {
			continue
		}
		if to := &n.nodes[a.to]; a.cost == to.potential-from.potential && !to.passed && to.turn > from.turn {
			from.next += int32(i)
			return a, true
		}
	}
	from.next = int32(len(n.arcs[v]))
	return arc{}, false
}

// push sends up to limit units from v to demands, along free arcs to nodes that were settled later.
// Fans add nodes and arcs meanwhile, so it keeps no pointer to either.
func (n *Network) push(v Node, limit int32) (sent int32) {
	if demand := -n.nodes[v].excess; demand > 0 {
		sent = min(limit, demand)
		n.nodes[v].excess += sent
	}
	for sent < limit {
		a, ok := n.nextFree(v)
		if !ok {
			break
		}
		e := a.edge / 2
		room, sign := n.edges[e].capacity-n.edges[e].flow, int32(1)
		if a.edge%2 == 1 {
			room, sign = n.edges[e].flow, -1
		}
		if n.edges[e].capacity == convex {
			room = 1
		}
		if units := n.push(a.to, min(limit-sent, room)); units > 0 {
			n.setFlow(e, n.edges[e].flow+sign*units)
			sent += units
		}
	}
	if f := n.nodes[v].fan; sent < limit && f >= 0 {
		sent += n.pushFan(&n.fans[f], limit-sent)
	}
	n.nodes[v].passed = sent < limit
	return sent
}
