// Package flow finds cheapest maximum flows. The result depends only on the edges and the order they were added in, and
// where several results are as cheap it leans towards the edges that were added first.
package flow

import (
	"math"
	"slices"

	"github.com/evenkeel/evenkeel/core/allocate/internal/minheap"
)

// Node is a node's number. They count from 0 in the order added.
type Node = int32

// Edge is an edge's number.
type Edge = int32

// Every network has these two nodes.
const (
	Source Node = iota
	Sink
)

// Unlimited is the capacity of an edge that has no limit.
const Unlimited = math.MaxInt32

// Network is a directed graph with capacities and costs. Add all nodes and edges, then call Solve once.
// The zero value has only Source and Sink.
type Network struct {
	added int32 // nodes besides Source and Sink
	edges []edge

	// Solve lays each edge out as two arcs, one each way, so that the arcs out of a node are side by side.
	arcs  []arc
	first []int32 // the arcs out of v are arcs[first[v]:first[v+1]]
	level []int32 // steps from Source at the latest search, or -1
	next  []int32 // the first arc out of each node that may still lead to Sink
}

type edge struct {
	from, to Node
	capacity int32
	arc      int32
	cost     int64
}

type arc struct {
	to      Node
	room    int32
	reverse int32
	// cost is reduced by the distances found so far. So it is never negative where there is room, and it is zero along
	// the cheapest paths.
	cost int64
}

// AddNode adds a node.
func (n *Network) AddNode() Node {
	n.added++
	return Sink + n.added
}

// Grow makes room for more edges.
func (n *Network) Grow(edges int) { n.edges = slices.Grow(n.edges, edges) }

// AddEdge adds an edge that carries up to capacity units, at a cost for each that is not negative.
func (n *Network) AddEdge(from, to Node, capacity int, cost int64) Edge {
	if len(n.edges) == cap(n.edges) {
		n.Grow(len(n.edges)) // append would grow a long slice by only a quarter
	}
	n.edges = append(n.edges, edge{from: from, to: to, capacity: int32(capacity), cost: cost})
	return Edge(len(n.edges) - 1)
}

// Flow returns where an edge leads and how much it carries, after Solve.
func (n *Network) Flow(e Edge) (to Node, units int) {
	ed := &n.edges[e]
	return ed.to, int(ed.capacity - n.arcs[ed.arc].room)
}

// Reaches reports whether Source could still send more to v, after Solve. Such nodes are one side of a minimum cut.
func (n *Network) Reaches(v Node) bool { return n.level[v] >= 0 }

// Solve sends as much as it can from Source to Sink, at the least cost, and returns the amount.
// It is the primal-dual method: one maximum flow, by Dinic's algorithm, for each distinct path cost.
func (n *Network) Solve() (units int) {
	n.layOut()
	for {
		for n.findLevels() {
			copy(n.next, n.first)
			units += int(n.push(Source, Unlimited))
		}
		if !n.reprice() {
			return units
		}
	}
}

func (n *Network) layOut() {
	nodes := int(n.added) + 2
	n.first, n.level, n.next = make([]int32, nodes+1), make([]int32, nodes), make([]int32, nodes)
	for i := range n.edges {
		n.first[n.edges[i].from+1]++
		n.first[n.edges[i].to+1]++
	}
	for v := range nodes {
		n.first[v+1] += n.first[v]
	}
	copy(n.next, n.first)
	n.arcs = make([]arc, 2*len(n.edges))
	for i := range n.edges {
		e := &n.edges[i]
		forth, back := n.next[e.from], n.next[e.to]
		n.next[e.from]++
		n.next[e.to]++
		e.arc = forth
		n.arcs[forth] = arc{to: e.to, room: e.capacity, reverse: back, cost: e.cost}
		n.arcs[back] = arc{to: e.from, reverse: forth, cost: -e.cost}
	}
}

func (n *Network) out(v Node) []arc { return n.arcs[n.first[v]:n.first[v+1]] }

// findLevels searches along free arcs, and reports whether they reach Sink.
func (n *Network) findLevels() bool {
	for v := range n.level {
		n.level[v] = -1
	}
	n.level[Source] = 0
	queue := append(n.next[:0], Source) // next is idle between pushes
	for i := 0; i < len(queue) && n.level[Sink] < 0; i++ {
		v := queue[i]
		for _, a := range n.out(v) {
			if a.room > 0 && a.cost == 0 && n.level[a.to] < 0 {
				n.level[a.to] = n.level[v] + 1
				queue = append(queue, a.to)
			}
		}
	}
	return n.level[Sink] >= 0
}

// push sends up to limit units from v to Sink along free arcs, one level at a time.
func (n *Network) push(v Node, limit int32) (sent int32) {
	if v == Sink {
		return limit
	}
	if n.level[v] >= n.level[Sink] {
		return 0
	}
	for ; n.next[v] < n.first[v+1]; n.next[v]++ {
		a := &n.arcs[n.next[v]]
		if a.room == 0 || a.cost != 0 || n.level[a.to] != n.level[v]+1 {
			continue
		}
		units := n.push(a.to, min(limit-sent, a.room))
		a.room -= units
		n.arcs[a.reverse].room += units
		if sent += units; sent == limit {
			break
		}
	}
	return sent
}

// reprice makes the cheapest paths to Sink free, and reports whether there is any.
// If not, it leaves a level on exactly the nodes that Source reaches.
func (n *Network) reprice() bool {
	distance := make([]int64, len(n.level))
	// Most steps are free, so nodes as near as the nearest bypass the heap.
	nearest, farther := n.next[:0], minheap.Heap(nil)
	for v, level := range n.level {
		if level >= 0 {
			nearest = append(nearest, Node(v))
		} else {
			distance[v] = math.MaxInt64
		}
	}
	for reached := int64(0); reached < distance[Sink] && len(nearest)+len(farther) > 0; {
		if len(nearest) == 0 {
			if e := farther.Pop(); e.Key == distance[e.Item] {
				reached, nearest = e.Key, append(nearest, e.Item)
			}
			continue
		}
		v := nearest[len(nearest)-1]
		nearest, n.level[v] = nearest[:len(nearest)-1], 0
		for _, a := range n.out(v) {
			if d := reached + a.cost; a.room > 0 && d < distance[a.to] {
				if distance[a.to] = d; d == reached {
					nearest = append(nearest, a.to)
				} else {
					farther.Push(minheap.Entry{Key: d, Item: a.to})
				}
			}
		}
	}
	limit := distance[Sink]
	if limit == math.MaxInt64 {
		return false
	}
	for v := range distance {
		out := n.out(Node(v))
		for i := range out {
			out[i].cost += min(distance[v], limit) - min(distance[out[i].to], limit)
		}
	}
	return true
}
