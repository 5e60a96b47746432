package kafka

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	kafkago "github.com/segmentio/kafka-go"

	"github.com/evenkeel/evenkeel/core/replica"
)

// ErrBrokerDown is wrapped by the error of a plan that would treat a broker that is down as gone for good.
var ErrBrokerDown = errors.New("a broker is down")

// Cluster is what [Admin.Cluster] read. Its methods only compute: they change neither it nor the real cluster.
type Cluster struct {
	// Brokers lists the live brokers, by ascending id.
	Brokers []replica.Broker
	// Down lists the brokers that are not live but hold replicas or, from Kafka 4.0, are still registered. Only a
	// registered one's rack is known.
	Down []replica.Broker
	// Topics holds the layout of each topic.
	Topics map[string]replica.Layout
	// Moving lists the topics that are being reassigned. Their layouts show old and new replicas together.
	Moving []string

	movesUnknown error
}

// Without returns the cluster less the given brokers, live or down. Plans made from it put nothing on them, and a
// rebalance drains them. The result shares Topics with c.
func (c *Cluster) Without(ids ...int) (*Cluster, error) {
	known := slices.Concat(c.Brokers, c.Down)
	for _, id := range ids {
		if !slices.ContainsFunc(known, func(b replica.Broker) bool { return b.ID == id }) {
			return nil, fmt.Errorf("kafka: the cluster has no broker %d; it has %v", id, idsOfBrokers(known))
		}
	}
	leaves := func(b replica.Broker) bool { return slices.Contains(ids, b.ID) }
	rest := *c
	rest.Brokers = slices.DeleteFunc(slices.Clone(c.Brokers), leaves)
	rest.Down = slices.DeleteFunc(slices.Clone(c.Down), leaves)
	return &rest, nil
}

// PlanTopic places a new topic on the live brokers with [replica.Place], counting all that they carry. It fails with
// [ErrBrokerDown] if the brokers that are down might have given it more racks.
func (c *Cluster) PlanTopic(topic string, partitions, replicas int) (TopicPlan, error) {
	err := checkTopicName(topic)
	if _, exists := c.Topics[topic]; exists {
		err = kafkago.TopicAlreadyExists
	}
	plan := TopicPlan{Topic: topic}
	if err == nil {
		plan.Layout, err = c.place(replica.Spec{Partitions: partitions, Replicas: replicas})
	}
	if err != nil {
		return TopicPlan{}, fmt.Errorf("kafka: plan topic %.300q: %w", topic, err)
	}
	return plan, nil
}

// PlanPartitions places the partitions that bring a topic up to total, as PlanTopic would.
func (c *Cluster) PlanPartitions(topic string, total int) (TopicPlan, error) {
	current, err := c.settledLayout(topic)
	if err == nil && total <= len(current) {
		err = fmt.Errorf("topic %q has %d partitions, so a total of %d adds none", topic, len(current), total)
	}
	plan := TopicPlan{Topic: topic, FirstPartition: len(current)}
	if err == nil {
		// Kafka wants as many replicas as partition 0 has.
		plan.Layout, err = c.place(replica.Spec{Partitions: total - len(current), Replicas: len(current[0]), FirstPartition: len(current)})
	}
	if err != nil {
		return TopicPlan{}, fmt.Errorf("kafka: plan partitions: %w", err)
	}
	return plan, nil
}

func (c *Cluster) place(spec replica.Spec) (replica.Layout, error) {
	if err := c.checkSpread(spec.Replicas); err != nil {
		return nil, err
	}
	return replica.Place(c.Brokers, spec, slices.Collect(maps.Values(c.Topics))...)
}

// PlanRebalance evens out the given topics, or all if none is given, with [replica.Rebalance]. It evens out their sum,
// and does not count other topics.
//
// It fails with [ErrBrokerDown] if a broker that is down holds any of their replicas or might have given them more
// racks. To drain a broker, up or down, plan on [Cluster.Without] it.
func (c *Cluster) PlanRebalance(topics ...string) (Reassignment, error) {
	moves, err := c.rebalance(topics)
	if err != nil {
		return nil, fmt.Errorf("kafka: plan a rebalance: %w", err)
	}
	return moves, nil
}

func (c *Cluster) rebalance(topics []string) (Reassignment, error) {
	if len(topics) == 0 {
		topics = slices.Collect(maps.Keys(c.Topics))
	}
	var current replica.Layout
	var moves Reassignment
	widest := 0
	for _, topic := range slices.Compact(slices.Sorted(slices.Values(topics))) {
		layout, err := c.settledLayout(topic)
		if err != nil {
			return nil, err
		}
		for p, ids := range layout {
			if i := slices.IndexFunc(c.Down, func(b replica.Broker) bool { return slices.Contains(ids, b.ID) }); i >= 0 {
				return nil, fmt.Errorf("%w: broker %d holds partition %d of %q; wait for it, or remove it by name if it is gone for good",
					ErrBrokerDown, c.Down[i].ID, p, topic)
			}
			if len(ids) > len(c.Brokers) && len(c.Down) == 0 {
				return nil, fmt.Errorf("partition %d of %q has %d replicas, more than the %d brokers", p, topic, len(ids), len(c.Brokers))
			}
			widest = max(widest, len(ids))
			moves = append(moves, PartitionMove{Topic: topic, Partition: p, From: slices.Clone(ids)})
		}
		current = append(current, layout...)
	}
	if err := c.checkSpread(widest); err != nil {
		return nil, err
	}
	target, err := replica.Rebalance(c.Brokers, current)
	if err != nil {
		return nil, err
	}
	for i := range moves {
		moves[i].To = target[i]
	}
	return slices.DeleteFunc(moves, func(m PartitionMove) bool { return slices.Equal(m.From, m.To) }), nil
}

// settledLayout refuses a topic that is being reassigned: its extra replicas would be taken for permanent ones.
func (c *Cluster) settledLayout(topic string) (replica.Layout, error) {
	layout := c.Topics[topic]
	switch {
	case len(layout) == 0:
		for name := range c.Topics {
			if name != topic && strings.EqualFold(name, strings.TrimSpace(topic)) {
				return nil, fmt.Errorf("topic %q does not exist, though %q does: %w", topic, name, kafkago.UnknownTopicOrPartition)
			}
		}
		return nil, fmt.Errorf("topic %.300q does not exist: %w", topic, kafkago.UnknownTopicOrPartition)
	case slices.Contains(c.Moving, topic):
		return nil, fmt.Errorf("topic %q is being reassigned; wait for that or cancel it: %w", topic, kafkago.ReassignmentInProgress)
	}
	return layout, c.movesUnknown
}

// checkSpread refuses to plan partitions that would be short of brokers or racks only because some broker is down.
func (c *Cluster) checkSpread(replicas int) error {
	racks := map[string]bool{}
	for _, b := range c.Brokers {
		racks[b.Rack] = true
	}
	for _, b := range c.Down {
		mayAddRack := !racks[""] && !racks[b.Rack]
		if replicas > len(c.Brokers) || mayAddRack && replicas > len(racks) {
			return fmt.Errorf("%w: %d replicas cannot be spread as well without broker %d; wait for it, or remove it by name if it is gone for good",
				ErrBrokerDown, replicas, b.ID)
		}
	}
	return nil
}

func idsOfBrokers(brokers []replica.Broker) []int {
	ids := make([]int, len(brokers))
	for i, b := range brokers {
		ids[i] = b.ID
	}
	return ids
}
