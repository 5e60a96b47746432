package replica

import (
	"cmp"
	"math/bits"
	"slices"
	"unicode/utf16"
)

// nowhere stands for a broker index where there is no broker.
const nowhere = -1

// cluster numbers brokers from 0, by rack and then by id, so that each rack is one run of indices.
type cluster struct {
	brokers []Broker
	index   map[int]int32 // by broker id
	// Without racks each broker is a rack of its own, which makes distinct brokers a case of distinct racks.
	racks     int
	rack      []int32 // by broker
	rackStart []int32 // by rack, and one more for the end of the last
}

func newCluster(brokers []Broker) (*cluster, error) {
	if err := validateBrokers(brokers); err != nil {
		return nil, err
	}
	c := &cluster{brokers: slices.Clone(brokers), index: make(map[int]int32, len(brokers))}
	slices.SortFunc(c.brokers, func(a, b Broker) int {
		if a.Rack == b.Rack {
			return cmp.Compare(a.ID, b.ID)
		}
		// Java orders strings by UTF-16 unit.
		java := slices.Compare(utf16.Encode([]rune(a.Rack)), utf16.Encode([]rune(b.Rack)))
		return cmp.Or(java, cmp.Compare(a.Rack, b.Rack))
	})
	for i, b := range c.brokers {
		if i == 0 || b.Rack == "" || b.Rack != c.brokers[i-1].Rack {
			c.rackStart = append(c.rackStart, int32(i))
			c.racks++
		}
		c.rack = append(c.rack, int32(c.racks-1))
		c.index[b.ID] = int32(i)
	}
	c.rackStart = append(c.rackStart, int32(len(brokers)))
	return c, nil
}

// indexOf returns nowhere for a broker that is not in the cluster.
func (c *cluster) indexOf(id int) int32 {
	if b, ok := c.index[id]; ok {
		return b
	}
	return nowhere
}

// brokerSet is a bit set of broker indices.
type brokerSet []uint64

func newBrokerSet(brokers int) brokerSet { return make(brokerSet, (brokers+63)/64) }

func (s brokerSet) has(b int32) bool { return s[b>>6]>>(b&63)&1 != 0 }
func (s brokerSet) add(b int32)      { s[b>>6] |= 1 << (b & 63) }
func (s brokerSet) remove(b int32)   { s[b>>6] &^= 1 << (b & 63) }

// nextShared returns the lowest broker, from the given one on, that is in both sets.
func (s brokerSet) nextShared(other brokerSet, from int32) int32 {
	mask := ^uint64(0) << (from & 63)
	for w := int(from >> 6); w < len(s); w++ {
		if shared := s[w] & other[w] & mask; shared != 0 {
			return int32(w<<6 + bits.TrailingZeros64(shared))
		}
		mask = ^uint64(0)
	}
	return nowhere
}
