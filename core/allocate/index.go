package allocate

import (
	"encoding/binary"
	"slices"
)

// none stands in for a missing member, row or zone number.
const none int32 = -1

func fill(numbers []int32, value int32) []int32 {
	if len(numbers) > 0 {
		numbers[0] = value
	}
	for done := 1; done < len(numbers); done *= 2 { // copy is several times faster than a loop
		copy(numbers[done:], numbers[:done])
	}
	return numbers
}

// push is append that always doubles. On a long slice append grows by a quarter, and so copies five times as much.
func push[E int | int32 | float64](s []E, e E) []E {
	if len(s) == cap(s) {
		s = slices.Grow(s, len(s)+8)
	}
	return append(s, e)
}

// upTo returns 0, 1, ... n-1.
func upTo(n int) []int32 {
	numbers := make([]int32, n)
	for i := range numbers {
		numbers[i] = int32(i)
	}
	return numbers
}

// pick returns the values at the given positions. A nil column stays nil.
func pick[E any](column []E, positions []int32) []E {
	if column == nil {
		return nil
	}
	picked := make([]E, len(positions))
	for i, at := range positions {
		picked[i] = column[at]
	}
	return picked
}

// numbering gives each distinct value a number, counting from 0 in order of appearance.
type numbering[V comparable] struct {
	values  []V
	numbers map[V]int32
}

func (n *numbering[V]) number(v V) int32 {
	i, known := n.numbers[v]
	if !known {
		if n.numbers == nil {
			n.numbers = map[V]int32{}
		}
		i = int32(len(n.values))
		n.numbers[v] = i
		n.values = append(n.values, v)
	}
	return i
}

// lookup returns the number that v has been given, or none.
func (n *numbering[V]) lookup(v V) int32 {
	if i, known := n.numbers[v]; known {
		return i
	}
	return none
}

// sorted returns the values in order, and for each number the position of its value among them.
func (n *numbering[V]) sorted(compare func(a, b V) int) (values []V, rank []int32) {
	order := upTo(len(n.values))
	slices.SortFunc(order, func(a, b int32) int { return compare(n.values[a], n.values[b]) })
	values, rank = make([]V, len(order)), make([]int32, len(order))
	for position, i := range order {
		values[position], rank[i] = n.values[i], int32(position)
	}
	return values, rank
}

// listKey turns a list of numbers into a map key.
func listKey(numbers []int32) string {
	key := make([]byte, 0, 4*len(numbers))
	for _, n := range numbers {
		key = binary.LittleEndian.AppendUint32(key, uint32(n))
	}
	return string(key)
}

// grouping lists, for each key, the positions that hold it, in rising order.
type grouping struct {
	items []int32
	start []int32
}

// groupBy groups the positions of keys, which are below n. Positions that hold none are left out.
func groupBy(keys []int32, n int) grouping {
	// Counts sit two places up, so that filling the groups moves each start into its own place.
	start := make([]int32, n+2)
	for _, k := range keys {
		if k != none {
			start[k+2]++
		}
	}
	for k := range n {
		start[k+2] += start[k+1]
	}
	items := make([]int32, start[n+1])
	for i, k := range keys {
		if k != none {
			items[start[k+1]] = int32(i)
			start[k+1]++
		}
	}
	return grouping{items, start[:n+1]}
}

func (g grouping) of(key int32) []int32 { return g.items[g.start[key]:g.start[key+1]] }

// nodeSet is a set of small numbers: a list while it is expected to be sparse, and otherwise a bitmap.
type nodeSet struct {
	len  int
	list []int32
	bits []uint64
}

func newNodeSet(expected, limit int) nodeSet {
	if words := limit/64 + 1; words <= 4*expected {
		return nodeSet{bits: make([]uint64, words)}
	}
	return nodeSet{list: make([]int32, 0, expected)}
}

func (s *nodeSet) add(n int32) {
	if s.len++; s.bits == nil {
		s.list = append(s.list, n)
	} else {
		s.bits[n/64] |= 1 << (n % 64)
	}
}

func (s *nodeSet) has(n int32) bool {
	if s.bits == nil {
		return slices.Contains(s.list, n)
	}
	return s.bits[n/64]>>(n%64)&1 == 1
}
