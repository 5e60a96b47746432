package allocate

import (
	"cmp"
	"crypto/md5" //nolint:gosec // The Java client's choice; it only spreads queues.
	"encoding/binary"
	"fmt"
	"slices"
	"strconv"
)

const (
	defaultVirtualNodes = 10 // as in Java
	maxVirtualNodes     = 10_000
)

// ConsistentHash puts each member at virtualNodes points of a ring and gives a queue to the next point, exactly as Java's
// AllocateMessageQueueConsistentHash does. A join or leave moves only that member's queues, but the shares are uneven:
// prefer [Stable] unless the group has Java members. It ignores zones and weights.
//
// Zero means 10, Java's default, and Allocate refuses a count below 0 or above 10,000. Its name is "hash-" and the count.
func ConsistentHash(virtualNodes int) Strategy {
	return consistentHash{cmp.Or(virtualNodes, defaultVirtualNodes)}
}

type consistentHash struct{ virtualNodes int }

func (s consistentHash) Name() string { return "hash-" + strconv.Itoa(s.virtualNodes) }

func (s consistentHash) Allocate(g Group) (Plan, error) { return allocateGroup(s, g) }

func (s consistentHash) assign(d *draft) error {
	if s.virtualNodes < 0 || s.virtualNodes > maxVirtualNodes {
		return fmt.Errorf("allocate: ConsistentHash takes 0 to %d virtual nodes; got %d", maxVirtualNodes, s.virtualNodes)
	}
	var text []byte
	// A point is its position in the high half and its member, inverted, in the low half. So sorting puts the later
	// member first on a tie, and that is the one that Java's map keeps.
	points := make([]uint64, 0, len(d.members)*s.virtualNodes)
	for m, member := range d.members {
		for n := range s.virtualNodes {
			text = fmt.Appendf(text[:0], "%s-%d", member.ID, n)
			points = append(points, javaPosition(text)|uint64(^uint32(m)))
		}
	}
	var ring []uint64
	for _, a := range d.topicClasses {
		ring = ring[:0]
		for _, m := range d.membersOf(a.memberClasses) {
			ring = append(ring, points[int(m)*s.virtualNodes:][:s.virtualNodes]...)
		}
		slices.Sort(ring)
		for _, t := range a.topics {
			for i := t.from; i < t.to; i++ {
				q := d.queue(i)
				text = fmt.Appendf(text[:0], "MessageQueue [topic=%s, brokerName=%s, queueId=%d]", q.Topic, q.Broker, q.ID)
				next, _ := slices.BinarySearch(ring, javaPosition(text))
				d.owner[i] = int32(^uint32(ring[next%len(ring)]))
			}
		}
	}
	return nil
}

// javaPosition returns the place of text on Java's ring, in the high half.
func javaPosition(text []byte) uint64 {
	sum := md5.Sum(text) //nolint:gosec // See the import.
	return uint64(binary.BigEndian.Uint32(sum[:])) << 32
}
