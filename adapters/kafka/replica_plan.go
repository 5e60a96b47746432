package kafka

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	kafkago "github.com/segmentio/kafka-go"

	"github.com/evenkeel/evenkeel/core/replica"
	"github.com/evenkeel/evenkeel/internal/kafka/client"
)

// ErrBrokerDown is wrapped by the error of a plan that would treat a broker that is down as gone for good.
var ErrBrokerDown = errors.New("a broker is down")

// Cluster is what [Admin.Cluster] read. Its methods only compute: they change neither it nor the real cluster.
//
// A plan that returns a [Reassignment] covers the given topics, or all if none is given. It fails with [ErrBrokerDown]
// if a broker that is down holds any of their replicas or might have given them more racks, unless that broker is the
// one to drain or replace. No plan puts anything on a cordoned broker: see [replica.Broker].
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
	// Sizes holds the bytes of one replica, by topic and partition. It is nil until you set it from [Admin.Sizes].
	// [Cluster.PlanBytes] needs it, and with it every [Reassignment] says how many bytes it copies.
	Sizes map[string][]int64

	movesUnknown error
}

// Without returns the cluster less the given brokers, live or down. Plans made from it put nothing on them, and a
// rebalance drains them. The result shares Topics with c.
func (c *Cluster) Without(ids ...int) (*Cluster, error) {
	if err := c.checkKnown(ids...); err != nil {
		return nil, err
	}
	leaves := func(b replica.Broker) bool { return slices.Contains(ids, b.ID) }
	rest := *c
	rest.Brokers = slices.DeleteFunc(slices.Clone(c.Brokers), leaves)
	rest.Down = slices.DeleteFunc(slices.Clone(c.Down), leaves)
	return &rest, nil
}

func (c *Cluster) checkKnown(ids ...int) error {
	known := idsOfBrokers(slices.Concat(c.Brokers, c.Down))
	for _, id := range ids {
		if !slices.Contains(known, id) {
			return fmt.Errorf("kafka: the cluster has no broker %d; it has %v", id, known)
		}
	}
	return nil
}

// PlanTopic places a new topic on the live brokers with [replica.Place], so that it is even by itself. It fails with
// [ErrBrokerDown] if the brokers that are down might have given it more racks.
func (c *Cluster) PlanTopic(topic string, partitions, replicas int) (TopicPlan, error) {
	err := client.CheckTopicName(topic)
	if _, exists := c.Topics[topic]; exists {
		err = kafkago.TopicAlreadyExists
	}
	if err == nil {
		err = c.checkSpread(replicas)
	}
	plan := TopicPlan{Topic: topic}
	if err == nil {
		plan.Layout, err = replica.Place(c.Brokers, replica.Spec{Partitions: partitions, Replicas: replicas}, c.layoutsBut(topic)...)
	}
	if err != nil {
		return TopicPlan{}, fmt.Errorf("kafka: plan topic %.300q: %w", topic, err)
	}
	return plan, nil
}

// PlanPartitions places the partitions that bring a topic up to total, with [replica.Grow].
func (c *Cluster) PlanPartitions(topic string, total int) (TopicPlan, error) {
	current, err := c.settledLayout(topic)
	if err == nil && total <= len(current) {
		err = fmt.Errorf("topic %q has %d partitions, so a total of %d adds none", topic, len(current), total)
	}
	if err == nil {
		err = c.checkSpread(len(current[0]))
	}
	plan := TopicPlan{Topic: topic, FirstPartition: len(current)}
	if err == nil {
		plan.Layout, err = replica.Grow(c.Brokers, current, total-len(current), c.layoutsBut(topic)...)
	}
	if err != nil {
		return TopicPlan{}, fmt.Errorf("kafka: plan partitions: %w", err)
	}
	return plan, nil
}

func (c *Cluster) layoutsBut(topic string) (layouts []replica.Layout) {
	for _, name := range slices.Sorted(maps.Keys(c.Topics)) {
		if name != topic {
			layouts = append(layouts, c.Topics[name])
		}
	}
	return layouts
}

// PlanRebalance evens out each topic, and then their sum, with [replica.RebalanceTopics]. It does not count other topics.
func (c *Cluster) PlanRebalance(topics ...string) (Reassignment, error) {
	return c.reassign(topics, planner{name: "a rebalance", plan: replica.RebalanceTopics})
}

// PlanLeaders evens out the leaders and copies nothing, with [replica.BalanceLeaders]. It does not count other topics.
func (c *Cluster) PlanLeaders(topics ...string) (Reassignment, error) {
	return c.reassign(topics, planner{name: "leaders", plan: replica.BalanceLeaders})
}

// PlanBytes evens out the bytes that the brokers hold, those of other topics included, with [replica.BalanceBytes]. It
// needs Sizes.
func (c *Cluster) PlanBytes(topics ...string) (Reassignment, error) {
	if c.Sizes == nil {
		return nil, errors.New("kafka: plan a balance by bytes: Cluster.Sizes is not set; read it with Admin.Sizes")
	}
	return c.reassign(topics, planner{name: "a balance by bytes", plan: replica.BalanceBytes, countsOthers: true})
}

// PlanDrain moves the replicas of the given brokers, live or down, and no others, with [replica.Drain].
func (c *Cluster) PlanDrain(brokers []int, topics ...string) (Reassignment, error) {
	rest, err := c.Without(brokers...)
	if err != nil {
		return nil, err
	}
	return rest.reassign(topics, planner{name: "a drain", plan: replica.Drain, countsOthers: true})
}

// PlanReplace gives the replicas and leaderships of broker from, live or down, to broker to, with [replica.Replace].
func (c *Cluster) PlanReplace(from, to int, topics ...string) (Reassignment, error) {
	rest, err := c.Without(from)
	if err == nil {
		err = c.checkKnown(to)
	}
	if err != nil {
		return nil, err
	}
	if slices.Contains(idsOfBrokers(rest.Down), to) {
		return nil, fmt.Errorf("kafka: plan a replacement: %w: broker %d, the replacement", ErrBrokerDown, to)
	}
	plan := func(brokers []replica.Broker, topics []replica.Topic) ([]replica.Layout, error) {
		return replica.Replace(brokers, topics, from, to)
	}
	return rest.reassign(topics, planner{name: "a replacement", plan: plan, countsOthers: true})
}

// PlanReplicas changes the replication factor, with [replica.SetReplicas]. It does not look at min.insync.replicas: a
// topic with fewer replicas than that may refuse writes.
func (c *Cluster) PlanReplicas(replicas int, topics ...string) (Reassignment, error) {
	plan := func(brokers []replica.Broker, topics []replica.Topic) ([]replica.Layout, error) {
		return replica.SetReplicas(brokers, topics, replicas)
	}
	return c.reassign(topics, planner{name: "a replication factor", plan: plan, countsOthers: true, replicas: &replicas})
}

type planner struct {
	name         string
	plan         func([]replica.Broker, []replica.Topic) ([]replica.Layout, error)
	countsOthers bool
	replicas     *int // nil keeps each partition's number
}

func (c *Cluster) reassign(chosen []string, p planner) (Reassignment, error) {
	all := slices.Sorted(maps.Keys(c.Topics))
	if chosen = slices.Compact(slices.Sorted(slices.Values(chosen))); len(chosen) == 0 {
		chosen = all
	}
	var topics []replica.Topic
	for _, name := range chosen {
		topics = append(topics, replica.Topic{Layout: c.Topics[name], Bytes: c.sizesOf(name)})
	}
	for _, name := range all {
		if _, isChosen := slices.BinarySearch(chosen, name); !isChosen && p.countsOthers {
			topics = append(topics, replica.Topic{Layout: c.Topics[name], Bytes: c.sizesOf(name), Fixed: true})
		}
	}
	var layouts []replica.Layout
	err := c.checkMovable(chosen, p.replicas)
	if err == nil {
		layouts, err = p.plan(c.Brokers, topics)
	}
	if err != nil {
		return nil, fmt.Errorf("kafka: plan %s: %w", p.name, err)
	}
	var moves Reassignment
	for t, name := range chosen {
		for partition, from := range topics[t].Layout {
			if to := layouts[t][partition]; !slices.Equal(from, to) {
				moves = append(moves, PartitionMove{name, partition, slices.Clone(from), to, topics[t].Bytes[partition]})
			}
		}
	}
	return moves, nil
}

// sizesOf counts a partition that Sizes lacks as empty, since it was created after they were read.
func (c *Cluster) sizesOf(topic string) []int64 {
	sizes := make([]int64, len(c.Topics[topic]))
	copy(sizes, c.Sizes[topic])
	return sizes
}

// checkMovable refuses what core/replica would misread, or could not name the topic for.
func (c *Cluster) checkMovable(topics []string, replicas *int) error {
	widest := 0
	for _, topic := range topics {
		layout, err := c.settledLayout(topic)
		if err != nil {
			return err
		}
		for p, ids := range layout {
			if i := slices.IndexFunc(c.Down, func(b replica.Broker) bool { return slices.Contains(ids, b.ID) }); i >= 0 {
				return fmt.Errorf("%w: broker %d holds partition %d of %q; wait for it, or drain it if it is gone for good",
					ErrBrokerDown, c.Down[i].ID, p, topic)
			}
			if replicas == nil && len(ids) > len(c.Brokers) && len(c.Down) == 0 {
				return fmt.Errorf("partition %d of %q has %d replicas, more than the %d brokers", p, topic, len(ids), len(c.Brokers))
			}
			widest = max(widest, len(ids))
		}
	}
	return c.checkSpread(*cmp.Or(replicas, &widest))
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
	racks, open := map[string]bool{}, 0
	for _, b := range c.Brokers {
		if !b.Cordoned {
			racks[b.Rack] = true
			open++
		}
	}
	for _, b := range c.Down {
		mayAddRack := !racks[""] && !racks[b.Rack]
		if replicas > open || mayAddRack && replicas > len(racks) {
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
