package replica

import (
	"cmp"
	"slices"
)

// Classic returns Kafka's staggered assignment, as the reassignment tool and ZooKeeper mode of Kafka 3.8 compute it.
// Leaders go round the brokers, and each round shifts the followers one step further. Element i of the result is
// partition spec.FirstPartition+i.
//
// As in Kafka, the order of brokers matters only when they have no racks.
func Classic(brokers []Broker, spec Spec) (Layout, error) {
	c, err := newOpenCluster(brokers)
	if err != nil {
		return nil, err
	}
	if err := spec.validate(c); err != nil {
		return nil, err
	}
	ring, stride := c.alternateRacks(), c.racks
	if brokers[0].Rack == "" {
		stride = 1
		ring = ring[:0]
		for _, b := range brokers {
			if !b.Cordoned {
				ring = append(ring, c.index[b.ID])
			}
		}
	}

	n := len(ring)
	others := max(n-1, 1)
	offset := int(int64(spec.StartIndex%others) * int64(stride) % int64(others))
	// These hold the last row, from 1, to use each broker and rack, so that nothing is cleared between rows.
	brokerUsed, rackUsed := make([]int, n), make([]int, c.racks)
	ids := make([]int, spec.Partitions*spec.Replicas)
	layout := make(Layout, spec.Partitions)
	for i := range layout {
		p, row := spec.FirstPartition+i, i+1
		if p > 0 && p%n == 0 {
			offset = (offset + stride) % others
		}
		leader := (p%n + spec.StartIndex%n) % n
		chosen := ids[i*spec.Replicas:][:0:spec.Replicas]
		for at, step := leader, offset; len(chosen) < spec.Replicas; step++ {
			b := ring[at]
			if brokerUsed[b] != row && (rackUsed[c.rack[b]] != row || len(chosen) >= c.racks) {
				brokerUsed[b], rackUsed[c.rack[b]] = row, row
				chosen = append(chosen, c.brokers[b].ID)
			}
			at = (leader + 1 + step%others) % n
		}
		layout[i] = chosen
	}
	return layout, nil
}

// alternateRacks lists the first broker of every rack, then the second of every rack that has one, and so on.
func (c *cluster) alternateRacks() []int32 {
	ring := make([]int32, len(c.brokers))
	for b := range ring {
		ring[b] = int32(b)
	}
	slices.SortStableFunc(ring, func(a, b int32) int {
		return cmp.Compare(a-c.rackStart[c.rack[a]], b-c.rackStart[c.rack[b]])
	})
	return ring
}
