package orderly

import (
	"container/heap"
)

const (
	byWake = iota
	byTurn
)

// holdHeap orders holds by turn, or by wake and then by turn.
type holdHeap struct {
	items []*hold
	which int // byWake or byTurn
}

func (q *holdHeap) first() *hold { return q.items[0] }

func (q *holdHeap) put(o *hold) { heap.Push(q, o) }

func (q *holdHeap) drop(o *hold) {
	if i := o.index[q.which]; i > 0 {
		heap.Remove(q, i-1)
	}
}

func (q *holdHeap) Len() int { return len(q.items) }

func (q *holdHeap) Less(i, j int) bool {
	a, b := q.items[i], q.items[j]
	if q.which == byWake && a.wake != b.wake {
		return a.wake < b.wake
	}
	return a.turn < b.turn
}

func (q *holdHeap) Swap(i, j int) {
	q.items[i], q.items[j] = q.items[j], q.items[i]
	q.items[i].index[q.which], q.items[j].index[q.which] = i+1, j+1
}

func (q *holdHeap) Push(x any) {
	o, _ := x.(*hold)
	q.items = append(q.items, o)
	o.index[q.which] = len(q.items)
}

func (q *holdHeap) Pop() any {
	last := len(q.items) - 1
	o := q.items[last]
	q.items[last], q.items = nil, q.items[:last]
	o.index[q.which] = 0
	return o
}
