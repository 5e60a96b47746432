package replica

import (
	"errors"
	"fmt"
	"slices"
)

// RebalanceTopics spreads topics over the given brokers, and returns their layouts in the same order. A broker that a
// layout names and the list does not is drained, so list brokers that are only down. In order of priority, the result has:
//
//  1. each partition's replicas, as many as before, on distinct brokers and on as many racks as possible;
//  2. each topic's replica counts as even as the racks allow, which is within 1 without racks; then the brokers' totals;
//  3. each topic's leader counts as even as that allows; then the brokers' totals;
//  4. the fewest replicas copied; then the fewest leaders changed;
//  5. each broker's leaderships failing over as evenly as the replicas allow.
//
// The first two are exact at any size, and so are the copies that they need. Where the leaders call for other copies, the
// search for those is bounded: a large layout may get more copies or leader changes than it needs, and with unequal
// racks, leaders that are even only within each rack.
func RebalanceTopics(brokers []Broker, topics []Topic) ([]Layout, error) {
	pr, err := newRebalance(brokers, topics)
	if err != nil {
		return nil, err
	}
	return pr.finish(pr.optimize()), nil
}

// newRebalance returns the problem in which every partition that may change does so at its present width.
func newRebalance(brokers []Broker, topics []Topic) (*problem, error) {
	c, err := newOpenCluster(brokers)
	if err != nil {
		return nil, err
	}
	return newProblem(c, topics, func(_, _ int, ids []int) int { return widthIf(c.mayChange(ids), ids) })
}

// Rebalance is [RebalanceTopics] for one topic. Given the joined layouts of several, it evens out only their sum.
func Rebalance(brokers []Broker, current Layout) (Layout, error) {
	layouts, err := RebalanceTopics(brokers, []Topic{{Layout: current}})
	if err != nil {
		return nil, err
	}
	return layouts[0], nil
}

// BalanceLeaders copies nothing. It reorders replicas so that each topic's leaders, then the brokers' totals, are as
// even as the replicas allow, with the fewest leaders changed, and so that they fail over evenly. A partition on a broker
// that is not listed stays as it is.
func BalanceLeaders(brokers []Broker, topics []Topic) ([]Layout, error) {
	c, err := newOpenCluster(brokers)
	if err != nil {
		return nil, err
	}
	pr, err := newProblem(c, topics, func(_, _ int, ids []int) int {
		return widthIf(!c.namesCordoned(ids) && !c.namesUnlisted(ids), ids)
	})
	if err != nil {
		return nil, err
	}
	return pr.finish(pr.chooseLeaders(table{pr.shape, slices.Clone(pr.current.at)})), nil
}

// Drain moves the replicas of the brokers that the layouts name and the list does not, and no others. They go where they
// leave each topic, then the brokers' totals, most even. Only partitions that lose their leader get a new one.
func Drain(brokers []Broker, topics []Topic) ([]Layout, error) {
	c, err := newOpenCluster(brokers)
	if err != nil {
		return nil, err
	}
	return resize(c, topics, func(_, _ int, ids []int) int { return widthIf(c.namesUnlisted(ids), ids) })
}

// Replace gives broker to the place of broker from in every partition, leaderships included. Where to already holds the
// partition, or its rack would cost the partition one, that replica goes where [Drain] would put it. The list of brokers
// must have to, and need not have from.
func Replace(brokers []Broker, topics []Topic, from, to int) ([]Layout, error) {
	if from == to {
		return nil, fmt.Errorf("replica: broker %d cannot replace itself", to)
	}
	c, err := newOpenCluster(slices.DeleteFunc(slices.Clone(brokers), func(b Broker) bool { return b.ID == from }))
	switch {
	case err != nil:
		return nil, err
	case c.cordoned[to]:
		return nil, fmt.Errorf("replica: the replacement, broker %d, is cordoned", to)
	case c.indexOf(to) == nowhere:
		return nil, fmt.Errorf("replica: the replacement, broker %d, is not in the list of brokers", to)
	}
	replaced := slices.Clone(topics)
	for t, topic := range topics {
		if err := topic.Layout.Validate(); err != nil {
			return nil, inTopic(err, t, len(topics))
		}
		replaced[t].Layout = slices.Clone(topic.Layout)
		for p, ids := range topic.Layout {
			if i := slices.Index(ids, from); i >= 0 && !topic.Fixed && c.mayJoin(ids, c.indexOf(to)) {
				replaced[t].Layout[p] = slices.Replace(slices.Clone(ids), i, i+1, to)
			}
		}
	}
	return resize(c, replaced, func(t, p int, ids []int) int {
		return widthIf(c.namesUnlisted(ids) || c.namesCordoned(ids) && slices.Contains(topics[t].Layout[p], from), ids)
	})
}

// mayJoin reports whether b is new to a partition, and adds a rack to it if any broker could.
func (c *cluster) mayJoin(ids []int, b int32) bool {
	var racks []int32
	for _, id := range ids {
		if other := c.indexOf(id); other == b {
			return false
		} else if other != nowhere && !slices.Contains(racks, c.rack[other]) {
			racks = append(racks, c.rack[other])
		}
	}
	return len(racks) == c.racks || !slices.Contains(racks, c.rack[b])
}

// SetReplicas changes the replication factor of the topics. It copies only the replicas that it adds, and keeps every
// leader. It adds or drops those that leave each partition on the most racks, and each topic, then the brokers' totals,
// most even. Brokers that are not listed are drained as well.
func SetReplicas(brokers []Broker, topics []Topic, replicas int) ([]Layout, error) {
	c, err := newOpenCluster(brokers)
	if err != nil {
		return nil, err
	}
	if err := (Spec{Partitions: 1, Replicas: replicas}).validate(c); err != nil {
		return nil, err
	}
	return resize(c, topics, func(_, _ int, ids []int) int {
		if len(ids) == replicas && !c.namesUnlisted(ids) {
			return 0
		}
		return replicas
	})
}

// resize brings partitions to the given widths, and keeps every replica and leader that it can.
func resize(c *cluster, topics []Topic, width widthFunc) ([]Layout, error) {
	pr, err := newProblem(c, topics, width)
	if err != nil {
		return nil, err
	}
	pr.minimal = true
	return pr.finish(pr.solve(constraints{})), nil
}

// Place lays out a new topic so that its replicas and leaders are as even as the racks allow. Where it does not divide
// evenly, the remainder goes to the brokers that carry least of the existing layouts. It starts from [Classic] and
// changes what that calls for. Existing replicas on brokers that are not listed are ignored.
func Place(brokers []Broker, spec Spec, existing ...Layout) (Layout, error) {
	return place(brokers, nil, spec, existing)
}

// Grow lays out the given number of new partitions for a topic, so that the topic as a whole is as even as they can make
// it. They have as many replicas as its first partition, as Kafka demands. Otherwise it is like [Place].
func Grow(brokers []Broker, topic Layout, partitions int, others ...Layout) (Layout, error) {
	if len(topic) == 0 {
		return nil, errors.New("replica: the topic to grow has no partitions")
	}
	return place(brokers, topic, Spec{Partitions: partitions, Replicas: len(topic[0]), FirstPartition: len(topic)}, others)
}

func place(brokers []Broker, own Layout, spec Spec, others []Layout) (Layout, error) {
	c, err := newOpenCluster(brokers)
	if err != nil {
		return nil, err
	}
	if err := spec.validate(c); err != nil {
		return nil, err
	}
	topics := make([]Topic, len(others), len(others)+1)
	partitions := 0
	for i, layout := range others {
		if err := layout.Validate(); err != nil {
			return nil, fmt.Errorf("%w, in existing layout %d", err, i)
		}
		topics[i] = Topic{Layout: layout, Fixed: true}
		partitions += len(layout)
	}
	// Carrying the stagger on keeps a run of small topics from pairing up the same brokers.
	spec.StartIndex = spec.StartIndex%maxReplicas + partitions/len(c.brokers)
	start, err := Classic(c.brokers, spec)
	if err != nil {
		return nil, err
	}
	topics = append(topics, Topic{Layout: slices.Concat(own, start)})
	pr, err := newProblem(c, topics, func(_, p int, ids []int) int { return widthIf(p >= len(own), ids) })
	if err != nil {
		return nil, err
	}
	pr.uncreated = true
	return pr.finish(pr.optimize())[len(others)][len(own):], nil
}
