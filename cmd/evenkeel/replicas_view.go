package main

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/evenkeel/evenkeel/core/replica"
)

// clusterView describes the chosen topics. Sizes are those of all topics, since all fill the disks.
type clusterView struct {
	Brokers []brokerView `json:"brokers"`
	Topics  []topicView  `json:"topics"`
	// RackViolations names the partitions that could be on more racks.
	RackViolations []string    `json:"rack_violations"`
	Outage         *outageView `json:"outage,omitempty"`
}

type brokerView struct {
	ID       int    `json:"id"`
	Rack     string `json:"rack,omitempty"`
	State    string `json:"state,omitempty"`
	Replicas int    `json:"replicas"`
	Leaders  int    `json:"leaders"`
	Bytes    *int64 `json:"bytes,omitempty"`
	// Failover counts, by broker id, the leaderships that each would take over from this one.
	Failover map[int]int `json:"failover"`
	// Offline counts the partitions that have no other replica.
	Offline int `json:"offline"`
}

type topicView struct {
	Name string `json:"name"`
	// The fewest and the most on any broker, leaving out brokers that hold nothing because they are down or cordoned.
	Replicas   [2]int          `json:"replicas_per_broker"`
	Leaders    [2]int          `json:"leaders_per_broker"`
	Partitions []partitionView `json:"partitions"`
}

type partitionView struct {
	ID       int   `json:"partition"`
	Replicas []int `json:"replicas"`
}

type outageView struct {
	Failed  []int    `json:"failed"`
	Offline []string `json:"offline"`
	// Failover counts, by broker id, the leaderships that each would take over.
	Failover map[int]int `json:"failover"`
}

// view describes the chosen topics, or all if none is chosen. Ranges leave out the brokers that a plan empties.
func (c *cluster) view(topics layouts, chosen []string, failed, emptied []int) (*clusterView, error) {
	if chosen = slices.Compact(slices.Sorted(slices.Values(chosen))); len(chosen) == 0 {
		chosen = slices.Sorted(maps.Keys(topics))
	}
	v := &clusterView{Brokers: c.brokerViews(), Topics: []topicView{}}
	index, inUse := map[int]int{}, make([]bool, len(v.Brokers))
	for i, b := range v.Brokers {
		index[b.ID], inUse[i] = i, b.State == "" && !slices.Contains(emptied, b.ID)
	}
	var joined replica.Layout
	var firstRow []int // by topic
	replicas, leaders := make([]int, len(v.Brokers)), make([]int, len(v.Brokers))
	for _, name := range chosen {
		layout, exists := topics[name]
		if !exists {
			return nil, unknownTopic(topics, name)
		}
		t := topicView{Name: name, Partitions: make([]partitionView, len(layout))}
		clear(replicas)
		clear(leaders)
		for row, ids := range layout {
			t.Partitions[row] = partitionView{c.partitionID(name, row), ids}
			for _, id := range ids {
				replicas[index[id]]++
				v.Brokers[index[id]].Replicas++
			}
			leaders[index[ids[0]]]++
			v.Brokers[index[ids[0]]].lead(ids)
		}
		t.Replicas, t.Leaders = span(replicas, inUse), span(leaders, inUse)
		v.Topics, firstRow, joined = append(v.Topics, t), append(firstRow, len(joined)), append(joined, layout...)
	}
	for name, sizes := range c.Sizes {
		for row, ids := range topics[name][:min(len(sizes), len(topics[name]))] {
			for _, id := range ids {
				*v.Brokers[index[id]].Bytes += sizes[row]
			}
		}
	}
	return v, v.inspect(c, joined, failed, func(rows []int) []string {
		names := make([]string, len(rows))
		for i, row := range rows {
			after, _ := slices.BinarySearch(firstRow, row+1)
			t := v.Topics[after-1]
			names[i] = fmt.Sprintf("%s-%d", t.Name, t.Partitions[row-firstRow[after-1]].ID)
		}
		return names
	})
}

func (c *cluster) brokerViews() (views []brokerView) {
	for i, b := range slices.Concat(c.Brokers, c.Down) {
		v := brokerView{ID: b.ID, Rack: b.Rack, Failover: map[int]int{}}
		if i >= len(c.Brokers) {
			v.State = "down"
		} else if b.Cordoned {
			v.State = "cordoned"
		}
		if c.Sizes != nil {
			v.Bytes = new(int64)
		}
		views = append(views, v)
	}
	slices.SortFunc(views, func(a, b brokerView) int { return a.ID - b.ID })
	return views
}

func (b *brokerView) lead(ids []int) {
	if b.Leaders++; len(ids) > 1 {
		b.Failover[ids[1]]++
	} else {
		b.Offline++
	}
}

// span returns the least and the greatest count, leaving out the zeros of brokers that are not in use.
func span(counts []int, inUse []bool) (span [2]int) {
	first := true
	for i, n := range counts {
		if n == 0 && !inUse[i] {
			continue
		}
		if first {
			span[0], first = n, false
		}
		span = [2]int{min(span[0], n), max(span[1], n)}
	}
	return span
}

// inspect adds the rack violations and the outage. name names rows of the joined layout.
func (v *clusterView) inspect(c *cluster, joined replica.Layout, failed []int, name func(rows []int) []string) error {
	// Inspect wants racks on all brokers or none, and a broker that is down may not show its rack.
	brokers := slices.Concat(c.Brokers, slices.DeleteFunc(slices.Clone(c.Down), func(b replica.Broker) bool { return b.Rack == "" }))
	if slices.ContainsFunc(brokers, func(b replica.Broker) bool { return b.Rack == "" }) {
		for i := range brokers {
			brokers[i].Rack = ""
		}
	}
	report, err := replica.Inspect(brokers, joined)
	if err != nil {
		return err
	}
	if v.RackViolations = name(report.RackViolations); len(failed) == 0 {
		return nil
	}
	if _, err := c.Without(failed...); err != nil {
		return err
	}
	// Inspect does not know a broker that is down and holds none of these partitions.
	outage, err := report.Outage(slices.DeleteFunc(slices.Clone(failed), func(id int) bool {
		return !slices.ContainsFunc(report.Loads, func(l replica.Load) bool { return l.ID == id })
	})...)
	v.Outage = &outageView{failed, name(outage.Offline), map[int]int{}}
	for _, f := range outage.Failovers {
		v.Outage.Failover[f.To] += len(f.Partitions)
	}
	return err
}

func unknownTopic(topics layouts, name string) error {
	names := slices.Sorted(maps.Keys(topics))
	if i := slices.IndexFunc(names, func(other string) bool { return strings.EqualFold(other, name) }); i >= 0 {
		return fmt.Errorf("topic %q does not exist, though %q does", name, names[i])
	}
	return fmt.Errorf("topic %.300q does not exist; there are %s: %s", name, counted(len(names), "topic"), someOf(names))
}
