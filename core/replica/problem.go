package replica

import (
	"fmt"
	"slices"
)

// problem holds the partitions that a plan may change, numbered from 0 across topics, in broker indices.
type problem struct {
	*cluster
	topics []Topic

	current table   // a replica on a broker that has left or is cordoned holds nowhere
	shape   *shape  // of the result
	origin  []int32 // by partition: its number in its topic
	// By topic that is not fixed, and one more for the end of the last: its first partition and slot.
	firstPartition, firstSlot []int32

	// What the plan counts but does not change. The first two are by topic that is not fixed, the others by broker.
	outsideReplicas, outsideLeaders [][]int32
	baseReplicas, baseLeaders       []int
	outsideSuccessors               [][]int32 // the second replicas of the partitions that the broker leads

	minimal   bool // keep every replica and leader that can stay, even where that leaves the result uneven
	uncreated bool // the partitions do not exist yet, so any replica may move for free
	sized     bool // partitions differ in size, so one cannot stand in for another

	rackSeen []bool // scratch space
}

// A widthFunc returns how many replicas a partition should end with, or 0 to leave it as it is.
type widthFunc func(topic, partition int, ids []int) int

func widthIf(changes bool, ids []int) int {
	if changes {
		return len(ids)
	}
	return 0
}

func newProblem(c *cluster, topics []Topic, width widthFunc) (*problem, error) {
	n := len(c.brokers)
	pr := &problem{
		cluster: c, topics: topics, firstPartition: []int32{0}, firstSlot: []int32{0}, rackSeen: make([]bool, c.racks),
		baseReplicas: make([]int, n), baseLeaders: make([]int, n), outsideSuccessors: make([][]int32, n),
	}
	var before, after []int32 // widths
	slots := 0
	for t, topic := range topics {
		if err := topic.Layout.Validate(); err != nil {
			return nil, inTopic(err, t, len(topics))
		}
		var replicas, leaders []int32
		for p, ids := range topic.Layout {
			w := 0
			if !topic.Fixed {
				w = width(t, p, ids)
			}
			if w == 0 {
				replicas, leaders = pr.countOutside(ids, replicas, leaders)
				continue
			}
			if w > n {
				return nil, inTopic(fmt.Errorf("replica: partition %d has %d replicas, more than the %s", p, w, c.size()), t, len(topics))
			}
			if slots += w; max(slots, len(pr.current.at)) > maxReplicas {
				return nil, fmt.Errorf("replica: the topics have more than %d replicas", maxReplicas)
			}
			for _, id := range ids {
				pr.current.at = append(pr.current.at, c.indexOf(id))
			}
			before, after, pr.origin = append(before, int32(len(ids))), append(after, int32(w)), append(pr.origin, int32(p))
		}
		if topic.Fixed {
			tally(pr.baseReplicas, replicas)
			tally(pr.baseLeaders, leaders)
			continue
		}
		pr.outsideReplicas, pr.outsideLeaders = append(pr.outsideReplicas, replicas), append(pr.outsideLeaders, leaders)
		pr.firstPartition, pr.firstSlot = append(pr.firstPartition, int32(len(after))), append(pr.firstSlot, int32(slots))
	}
	pr.current.shape, pr.shape = newShape(before), newShape(after)
	return pr, nil
}

func inTopic(err error, topic, topics int) error {
	if topics == 1 {
		return err
	}
	return fmt.Errorf("%w, in topic %d", err, topic)
}

func (pr *problem) countOutside(ids []int, replicas, leaders []int32) (moreReplicas, moreLeaders []int32) {
	leader := pr.indexOf(ids[0])
	if leader != nowhere {
		replicas, leaders = append(replicas, leader), append(leaders, leader)
	}
	for i, id := range ids[1:] {
		b := pr.indexOf(id)
		if b == nowhere {
			continue
		}
		if replicas = append(replicas, b); i == 0 && leader != nowhere {
			pr.outsideSuccessors[leader] = append(pr.outsideSuccessors[leader], b)
		}
	}
	return replicas, leaders
}

// onePartition reports whether a topic that is not fixed has only one, and so cannot be uneven.
func (pr *problem) onePartition(topic int) bool {
	return pr.firstPartition[topic+1]-pr.firstPartition[topic] == 1 && len(pr.outsideReplicas[topic]) == 0
}

func tally(load []int, brokers []int32) {
	for _, b := range brokers {
		if b != nowhere {
			load[b]++
		}
	}
}

// layouts returns every topic's layout, with the problem's partitions as placed.
func (pr *problem) layouts(placed table) []Layout {
	layouts := make([]Layout, len(pr.topics))
	next, changing := int32(0), 0
	for t, topic := range pr.topics {
		if !topic.Fixed {
			changing++
		}
		layouts[t] = make(Layout, len(topic.Layout))
		var ids []int
		for p, was := range topic.Layout {
			// Rows share an array, because a cluster can have millions.
			if ids = ids[len(ids):]; cap(ids) == 0 {
				ids = make([]int, 0, min(len(was)*(len(topic.Layout)-p), 4096))
			}
			if next < pr.firstPartition[changing] && int(pr.origin[next]) == p {
				for _, b := range placed.row(next) {
					ids = append(ids, pr.brokers[b].ID)
				}
				next++
			} else {
				ids = append(ids, was...)
			}
			layouts[t][p] = slices.Clip(ids)
		}
	}
	return layouts
}

// table holds a broker index for every replica of every partition. A replica's place in it is its slot.
type table struct {
	*shape
	at []int32 // by slot
}

func (t table) row(p int32) []int32 { return t.at[t.first(p):t.first(p+1)] }

// shape maps slots to partitions and back.
type shape struct {
	partitions int32
	// width is the replication factor if there is only one. Then arithmetic stands in for the two slices, which would
	// cost two cache misses for each slot that is visited.
	width int32
	start []int32 // by partition: its first slot, and one more for the end of the last
	owner []int32 // by slot: its partition
}

func newShape(widths []int32) *shape {
	s := &shape{partitions: int32(len(widths))}
	if len(widths) > 0 && slices.Min(widths) == slices.Max(widths) {
		s.width = widths[0]
		return s
	}
	s.start = make([]int32, 1, len(widths)+1)
	for p, width := range widths {
		for range width {
			s.owner = append(s.owner, int32(p))
		}
		s.start = append(s.start, int32(len(s.owner)))
	}
	return s
}

func (s *shape) first(p int32) int32 {
	if s.width > 0 {
		return p * s.width
	}
	return s.start[p]
}

func (s *shape) partition(slot int32) int32 {
	if s.width > 0 {
		return slot / s.width
	}
	return s.owner[slot]
}
