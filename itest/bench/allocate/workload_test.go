package allocate_test

import (
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/core/allocate"
	"github.com/evenkeel/evenkeel/itest/bench/internal/measure"
)

// workload is a settled group that one more member joins.
type workload struct {
	members, topics, partitions int // partitions is for each topic

	shuffled bool // partitions are listed in no order within their topic
}

func (w workload) String() string {
	return fmt.Sprintf("%dx%dx%d", w.members, w.topics, w.partitions)
}

type member struct {
	id     string
	topics []string
	config kafka.BalancerConfig
}

// group is a workload spelled out. Its members are sorted by id, as franz-go expects, and the newcomer is in the middle.
type group struct {
	members    []member
	partitions []kafkago.Partition
	sizes      map[string]int32
	withheld   int // the most partitions that a cooperative round may leave without an owner
}

func (w workload) group() group {
	random := rand.New(rand.NewPCG(1, 2))
	brokers := make([]kafkago.Broker, 12)
	for id := range brokers {
		brokers[id] = kafkago.Broker{ID: id, Host: fmt.Sprint("broker-", id)}
	}
	g := group{sizes: map[string]int32{}}
	var topics []string
	for t := range w.topics {
		topic := fmt.Sprintf("topic-%03d", t)
		topics, g.sizes[topic] = append(topics, topic), int32(w.partitions)
		ids := random.Perm(w.partitions)
		if !w.shuffled {
			slices.Sort(ids)
		}
		for _, id := range ids {
			replicas := []kafkago.Broker{brokers[(t+id)%12], brokers[(t+id+1)%12], brokers[(t+id+2)%12]}
			g.partitions = append(g.partitions, kafkago.Partition{Topic: topic, ID: id, Leader: replicas[0], Replicas: replicas})
		}
	}
	for i := range w.members + 1 {
		m := member{id: fmt.Sprintf("consumer-%06d-%016x", i, random.Uint64()), topics: topics}
		m.config = kafka.BalancerConfig{Logger: slog.New(slog.DiscardHandler)}
		g.members = append(g.members, m)
	}
	return g
}

func (g group) settled() []member {
	return slices.Delete(slices.Clone(g.members), len(g.members)/2, len(g.members)/2+1)
}

// owners holds, by topic, the member that owns each partition.
type owners map[string][]string

func ownersOf[ID int | int32](b *testing.B, g group, plan map[string]map[string][]ID) owners {
	o, assigned := owners{}, 0
	for topic, size := range g.sizes {
		o[topic] = make([]string, size)
	}
	for member, topics := range plan {
		for topic, ids := range topics {
			for _, id := range ids {
				if o[topic][id] != "" {
					b.Fatalf("partition %d of %s has two owners", id, topic)
				}
				o[topic][id] = member
				assigned++
			}
		}
	}
	if assigned < len(g.partitions)-g.withheld {
		b.Fatalf("%d of %d partitions have an owner", assigned, len(g.partitions))
	}
	return o
}

func (o owners) movesTo(next owners) (moves float64) {
	for topic, members := range o {
		for id, member := range members {
			if next[topic][id] != member {
				moves++
			}
		}
	}
	return moves
}

// contender times rebalance, after an untimed prepare. It also checks one result, and reports how many partitions that moved.
func contender[ID int | int32](
	b *testing.B, name string, g group, before owners, prepare func(), rebalance func() map[string]map[string][]ID,
) measure.Contender {
	prepare()
	b.ReportMetric(before.movesTo(ownersOf(b, g, rebalance())), name+"-moves")
	return measure.Contender{Name: name, Run: func() float64 {
		prepare()
		start := time.Now()
		rebalance()
		return time.Since(start).Seconds() * 1000
	}}
}

// viaKafkaGo runs a kafka-go GroupBalancer. Every member reports what it owns, and the leader is new and remembers nothing.
// kafka-go unpacks subscriptions before it calls the hook, while franz-go's balancer does so itself. To compare like with
// like, the time here includes unpacking them with franz-go's decoder.
func viaKafkaGo(b *testing.B, name string, g group, newBalancer func(kafka.BalancerConfig) kafkago.GroupBalancer) measure.Contender {
	joins := func(members []member, owned kafkago.GroupMemberAssignments) []kmsg.JoinGroupResponseMember {
		joins := make([]kmsg.JoinGroupResponseMember, len(members))
		for i, m := range members {
			balancer := newBalancer(m.config)
			if ours, ok := balancer.(*kafka.Balancer); ok && owned[m.id] != nil {
				generation := &kafkago.Generation{ID: 1, Assignments: map[string][]kafkago.PartitionAssignment{}}
				for topic, ids := range owned[m.id] {
					for _, id := range ids {
						generation.Assignments[topic] = append(generation.Assignments[topic], kafkago.PartitionAssignment{ID: id})
					}
				}
				ours.Observe(generation)
			}
			userData, err := balancer.UserData()
			if err != nil {
				b.Fatal(err)
			}
			subscription := kmsg.ConsumerMemberMetadata{Topics: m.topics, UserData: userData}
			joins[i] = kmsg.JoinGroupResponseMember{MemberID: m.id, ProtocolMetadata: subscription.AppendTo(nil)}
		}
		return joins
	}
	leader := newBalancer(g.members[0].config)
	newLeader := func() { leader = newBalancer(g.members[0].config) }
	assign := func(joins []kmsg.JoinGroupResponseMember) map[string]map[string][]int {
		members := make([]kafkago.GroupMember, len(joins))
		for i, join := range joins {
			var subscription kmsg.ConsumerMemberMetadata
			if err := subscription.ReadFrom(join.ProtocolMetadata); err != nil {
				b.Fatal(err)
			}
			members[i] = kafkago.GroupMember{ID: join.MemberID, Topics: subscription.Topics, UserData: subscription.UserData}
		}
		return leader.AssignGroups(members, g.partitions)
	}
	first := assign(joins(g.settled(), nil))
	next := joins(g.members, first)
	return contender(b, name, g, ownersOf(b, g, first), newLeader, func() map[string]map[string][]int { return assign(next) })
}

func evenkeel(b *testing.B, g group, strategy allocate.Strategy) measure.Contender {
	return viaKafkaGo(b, "evenkeel", g, func(cfg kafka.BalancerConfig) kafkago.GroupBalancer {
		return kafka.NewBalancer(strategy, cfg)
	})
}

func roundRobin(b *testing.B, g group) measure.Contender {
	return viaKafkaGo(b, "roundrobin", g, func(kafka.BalancerConfig) kafkago.GroupBalancer {
		return kafkago.RoundRobinGroupBalancer{}
	})
}

// franzGo runs franz-go's eager sticky balancer.
func franzGo(b *testing.B, g group) measure.Contender {
	return viaFranzGo(b, "franz", g, kgo.StickyBalancer)
}

// viaFranzGo runs a franz-go balancer, from the members' bytes to its plan. It is not charged for encoding the answer.
func viaFranzGo(b *testing.B, name string, g group, newBalancer func() kgo.GroupBalancer) measure.Contender {
	joins := func(members []member, owned map[string]map[string][]int32) []kmsg.JoinGroupResponseMember {
		joins := make([]kmsg.JoinGroupResponseMember, len(members))
		for i, m := range members {
			joins[i] = kmsg.JoinGroupResponseMember{MemberID: m.id, ProtocolMetadata: newBalancer().JoinGroupMetadata(m.topics, owned[m.id], 1)}
		}
		return joins
	}
	leader := newBalancer()
	assign := func(joins []kmsg.JoinGroupResponseMember) map[string]map[string][]int32 {
		members, _, err := leader.MemberBalancer(joins)
		if err != nil {
			b.Fatal(err)
		}
		plan, err := members.(kgo.GroupMemberBalancerOrError).BalanceOrError(g.sizes)
		if err != nil {
			b.Fatal(err)
		}
		return plan.(*kgo.BalancePlan).AsMemberIDMap()
	}
	first := assign(joins(g.settled(), nil))
	next := joins(g.members, first)
	return contender(b, name, g, ownersOf(b, g, first), func() { leader = newBalancer() }, func() map[string]map[string][]int32 {
		return assign(next)
	})
}
