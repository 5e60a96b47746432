package level

import "math/bits"

// Nowhere stands for a broker index where there is no broker.
const Nowhere = -1

// Set is a bit set of broker indices.
type Set []uint64

// NewSet returns an empty set with room for the given number of brokers.
func NewSet(brokers int) Set { return make(Set, (brokers+63)/64) }

// FullSet returns the set of all brokers.
func FullSet(brokers int) Set {
	s := NewSet(brokers)
	for b := range int32(brokers) {
		s.Add(b)
	}
	return s
}

// Has reports whether b is in the set.
func (s Set) Has(b int32) bool { return s[b>>6]>>(b&63)&1 != 0 }

// Add puts b in the set.
func (s Set) Add(b int32) { s[b>>6] |= 1 << (b & 63) }

// Remove takes b out of the set.
func (s Set) Remove(b int32) { s[b>>6] &^= 1 << (b & 63) }

// NextShared returns the lowest broker, from the given one on, that is in both sets, or Nowhere.
func (s Set) NextShared(other Set, from int32) int32 {
	mask := ^uint64(0) << (from & 63)
	for w := int(from >> 6); w < len(s); w++ {
		if shared := s[w] & other[w] & mask; shared != 0 {
			return int32(w<<6 + bits.TrailingZeros64(shared))
		}
		mask = ^uint64(0)
	}
	return Nowhere
}

// rank counts the members below b.
func (s Set) rank(b int32) int {
	n := bits.OnesCount64(s[b>>6] & (1<<(b&63) - 1))
	for _, word := range s[:b>>6] {
		n += bits.OnesCount64(word)
	}
	return n
}
