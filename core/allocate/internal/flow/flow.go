// Package flow finds cheapest flows from nodes with a supply to nodes with a demand. The result depends only on the
// network and the order it was built in, and of equally cheap results it leans towards what was added first.
package flow

import (
	"iter"
	"math"
	"slices"
)

// Node is a node's number. They count from 0 in the order added.
type Node = int32

// Edge is an edge's number. They count from 0 in the order added.
type Edge = int32

// Unlimited is the capacity of an edge that has no limit.
const Unlimited = math.MaxInt32

// Model describes the parts of a network that are too many to list.
type Model interface {
	// UnitCost returns what a convex edge charges for its nth unit, counting from 1. It never falls as n rises.
	UnitCost(e Edge, n int32) int64
	// Linked reports whether the network already has the real edges that a fan stands for between two nodes.
	Linked(from, to Node) bool
	// Link adds those edges, carrying one unit between the two nodes at the fan's cost.
	Link(from, to Node)
}

// Network is a directed graph. Build it, then call Solve. Each edge starts with a flow that is the cheapest for
// that edge alone; the flows need not add up at the nodes.
type Network struct {
	// Model is needed for convex edges and fans.
	Model Model

	nodes []node
	arcs  [][]arc // by node
	edges []edge
	fans  []fan
	pools []pool
	// pooled is the nodes that are in a pool, and poolsOf, by node, those pools.
	pooled  []Node
	poolsOf [][]Pool

	arena []arc // unused space for arcs
}

type node struct {
	// An arc's cost, plus the potential of its start, less that of its end, is never negative. This keeps the flow
	// the cheapest of all that have the same excesses.
	potential int64
	excess    int32 // what has yet to leave; negative for what has yet to come
	fan       int32 // index into fans, or -1

	// These belong to one round of Solve.
	distance int64
	turn     int32 // how many nodes the search settled before it
	next     int32 // the first arc that may still lead to a demand
	passed   bool  // the search has settled it, or pushing has found it to be a dead end
}

type edge struct {
	from, to    Node
	forth, back int32 // positions among the arcs of from and to
	flow        int32
	capacity    int32 // or convex
	cost        int64
}

const convex = -1

// arc is a way to change an edge's flow by a unit.
type arc struct {
	to   Node
	edge int32 // twice the edge's number, plus 1 for the way back
	cost int64 // or closed
}

const closed = math.MaxInt64

// Grow makes room for more nodes and edges.
func (n *Network) Grow(nodes, edges int) {
	n.nodes, n.arcs, n.edges = slices.Grow(n.nodes, nodes), slices.Grow(n.arcs, nodes), slices.Grow(n.edges, edges)
}

// AddNode adds a node with a supply, or with a demand if that is negative. Degree is a guess at its number of edges.
func (n *Network) AddNode(supply, degree int) Node {
	if len(n.arena) < degree {
		n.arena = make([]arc, max(degree, len(n.edges)/2, cap(n.edges)/4))
	}
	n.nodes, n.arcs = append(n.nodes, node{excess: int32(supply), fan: -1}), append(n.arcs, n.arena[:0:degree])
	n.arena = n.arena[degree:]
	return Node(len(n.nodes) - 1)
}

// Supply adds to a node's supply.
func (n *Network) Supply(v Node, units int32) { n.nodes[v].excess += units }

// AddEdge adds an edge that carries up to capacity units, at the same cost for each.
func (n *Network) AddEdge(from, to Node, flow, capacity int32, cost int64) Edge {
	e := Edge(len(n.edges))
	n.edges = append(n.edges, edge{from, to, int32(len(n.arcs[from])), int32(len(n.arcs[to])), 0, capacity, cost})
	n.arcs[from] = append(n.arcs[from], arc{to: to, edge: 2 * e})
	n.arcs[to] = append(n.arcs[to], arc{to: from, edge: 2*e + 1})
	n.Supply(from, -flow)
	n.Supply(to, flow)
	n.setFlow(e, flow)
	return e
}

// AddConvexEdge adds an edge with no limit, whose costs the Model gives.
func (n *Network) AddConvexEdge(from, to Node, flow int32) Edge {
	return n.AddEdge(from, to, flow, convex, 0)
}

func (n *Network) setFlow(e Edge, flow int32) {
	ed := &n.edges[e]
	ed.flow = flow
	forth, back := ed.cost, -ed.cost
	if ed.capacity == convex {
		forth, back = n.Model.UnitCost(e, flow+1), -n.Model.UnitCost(e, flow)
	}
	if flow == ed.capacity {
		forth = closed
	}
	if flow == 0 {
		back = closed
	}
	n.arcs[ed.from][ed.forth].cost, n.arcs[ed.to][ed.back].cost = forth, back
}

// Excess returns how much more has come to v than has left it, its supply included.
func (n *Network) Excess(v Node) int { return int(n.nodes[v].excess) }

// Flows yields the edges from v, and what each carries.
func (n *Network) Flows(v Node) iter.Seq2[Edge, int32] {
	return func(yield func(Edge, int32) bool) {
		for _, a := range n.arcs[v] {
			if e := a.edge / 2; a.edge%2 == 0 && !yield(e, n.edges[e].flow) {
				return
			}
		}
	}
}
