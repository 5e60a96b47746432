package flow

import (
	"cmp"
	"slices"
)

// Pool is a pool's number.
type Pool = int32

// fan stands for an edge from one node to each node of a pool. Only the edges that come to carry something are made,
// so a network that is nearly complete takes time and memory in proportion to its flow.
type fan struct {
	from Node
	pool Pool
	cost int64
	next int32 // the first position in the pool that is still to be tried
}

type pool struct {
	// nodes is sorted by falling potential, which is the order of their distance from any fan, and then by turn.
	nodes []Node
	// skip[i] is a position from which to go on if nodes[i] has been passed.
	skip []int32
}

// AddPool adds a set of nodes for fans to lead to.
func (n *Network) AddPool(nodes []Node) Pool {
	p := Pool(len(n.pools))
	n.pools = append(n.pools, pool{nodes: make([]Node, len(nodes)), skip: make([]int32, len(nodes))})
	for _, v := range nodes {
		for int(v) >= len(n.poolsOf) {
			n.poolsOf = append(n.poolsOf, nil)
		}
		if n.poolsOf[v] == nil {
			n.pooled = append(n.pooled, v)
		}
		n.poolsOf[v] = append(n.poolsOf[v], p)
	}
	return p
}

// AddFan lets a node send one unit, at cost, to each node of a pool that the Model has not linked it to.
// A node can have one fan.
func (n *Network) AddFan(from Node, to Pool, cost int64) {
	n.nodes[from].fan = int32(len(n.fans))
	n.fans = append(n.fans, fan{from: from, pool: to, cost: cost})
}

// rank orders the nodes of pools.
func (n *Network) rank(v Node, potential int64, turn int32) int {
	return cmp.Or(cmp.Compare(potential, n.nodes[v].potential), cmp.Compare(n.nodes[v].turn, turn))
}

func (n *Network) sortPools() {
	slices.SortFunc(n.pooled, func(a, b Node) int {
		return cmp.Or(n.rank(a, n.nodes[b].potential, n.nodes[b].turn), cmp.Compare(a, b))
	})
	for i := range n.pools {
		n.pools[i].nodes = n.pools[i].nodes[:0]
	}
	for _, v := range n.pooled {
		for _, p := range n.poolsOf[v] {
			n.pools[p].nodes = append(n.pools[p].nodes, v)
		}
	}
}

// rewindFans is due whenever nodes cease to be passed.
func (n *Network) rewindFans() {
	for _, p := range n.pools {
		for i := range p.skip {
			p.skip[i] = int32(i + 1)
		}
	}
	for i := range n.fans {
		n.fans[i].next = 0
	}
}

// peek returns the fan's next node that is neither passed nor linked. It gives up at one whose potential is below least.
func (n *Network) peek(f *fan, least int64) (to Node, ok bool) {
	p := &n.pools[f.pool]
	for ; ; f.next++ {
		from := f.next
		for int(f.next) < len(p.nodes) && n.nodes[p.nodes[f.next]].passed {
			f.next = p.skip[f.next]
		}
		for from < f.next {
			from, p.skip[from] = p.skip[from], f.next
		}
		if int(f.next) == len(p.nodes) || n.nodes[p.nodes[f.next]].potential < least {
			return 0, false
		}
		if to = p.nodes[f.next]; !n.Model.Linked(f.from, to) {
			return to, true
		}
	}
}

// pushFan is push along a node's fan.
func (n *Network) pushFan(f *fan, limit int32) (sent int32) {
	potential, turn := n.nodes[f.from].potential+f.cost, n.nodes[f.from].turn
	if f.next == 0 {
		first, _ := slices.BinarySearchFunc(n.pools[f.pool].nodes, turn+1, func(v Node, turn int32) int {
			return n.rank(v, potential, turn)
		})
		f.next = int32(first)
	}
	for sent < limit {
		to, ok := n.peek(f, potential)
		if !ok {
			break
		}
		if n.push(to, 1) == 0 {
			continue
		}
		sent++
		first := len(n.nodes)
		n.Model.Link(f.from, to)
		// Link has counted the unit at both ends, which push does too.
		n.Supply(f.from, 1)
		n.Supply(to, -1)
		for v := first; v < len(n.nodes); v++ {
			n.nodes[v].potential, n.nodes[v].passed = potential, true
		}
	}
	return sent
}
