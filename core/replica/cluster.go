package replica

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"unicode/utf16"

	"github.com/evenkeel/evenkeel/core/replica/internal/level"
)

const nowhere = level.Nowhere

// cluster numbers brokers from 0, by rack and then by id, so that each rack is one run of indices.
type cluster struct {
	brokers []Broker
	index   map[int]int32 // by broker id
	// Without racks each broker is a rack of its own, which makes distinct brokers a case of distinct racks.
	racks     int
	rack      []int32 // by broker
	rackStart []int32 // by rack, and one more for the end of the last

	cordoned map[int]bool // ids that newOpenCluster left out
}

// newOpenCluster leaves out the cordoned brokers.
func newOpenCluster(brokers []Broker) (*cluster, error) {
	if err := validateBrokers(brokers); err != nil {
		return nil, err
	}
	var open []Broker
	cordoned := map[int]bool{}
	for _, b := range brokers {
		if b.Cordoned {
			cordoned[b.ID] = true
		} else {
			open = append(open, b)
		}
	}
	if len(open) == 0 {
		return nil, errors.New("replica: every broker is cordoned")
	}
	c, err := newCluster(open)
	if err == nil {
		c.cordoned = cordoned
	}
	return c, err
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

// namesCordoned reports whether a partition has a replica on a cordoned broker.
func (c *cluster) namesCordoned(ids []int) bool {
	return len(c.cordoned) > 0 && slices.ContainsFunc(ids, func(id int) bool { return c.cordoned[id] })
}

// namesUnlisted reports whether a partition has a replica on a broker that has left.
func (c *cluster) namesUnlisted(ids []int) bool {
	return slices.ContainsFunc(ids, func(id int) bool { return c.indexOf(id) == nowhere && !c.cordoned[id] })
}

// mayChange is false for a partition that only a copy off a cordoned broker would let change.
func (c *cluster) mayChange(ids []int) bool { return !c.namesCordoned(ids) || c.namesUnlisted(ids) }

// size describes the number of brokers, for errors.
func (c *cluster) size() string {
	if len(c.cordoned) > 0 {
		return fmt.Sprintf("%d brokers that are not cordoned", len(c.brokers))
	}
	return fmt.Sprintf("%d brokers", len(c.brokers))
}
