//go:build containers

package dropins

import (
	"fmt"
	"log/slog"
	"testing"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/sasl/plain"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/core/allocate"
	"github.com/evenkeel/evenkeel/itest"
)

const stickyProtocol = "evenkeel-sticky"

var (
	account = itest.Credentials{User: "tester", Password: "tester-secret"}
	racks   = []string{"east", "west"}
)

func sticky(cfg kafka.BalancerConfig) *kafka.Balancer {
	cfg.Logger = slog.New(slog.DiscardHandler)
	return kafka.NewBalancer(allocate.Sticky(), cfg)
}

func TestKafka(t *testing.T) {
	cluster, err := itest.StartKafka(t.Context(), itest.KafkaConfig{Racks: racks, TLS: true, Credentials: account})
	must(t, err)
	t.Cleanup(func() { must(t, cluster.Close()) })

	t.Run("healthy", func(t *testing.T) {
		for name, test := range map[string]func(*kafkaGroup, *itest.Kafka){
			"zero-config":    leaderRemembers,
			"brokers":        readersOutliveTheirLeader,
			"observe":        consumerGroupsOutliveTheirLeader,
			"rolling-switch": switchFromRangeAndBack,
			"strangers":      strangersInTheGroup,
		} {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				test(newKafkaGroup(t, cluster, name), cluster)
			})
		}
	})
	t.Run("broker-restart", func(t *testing.T) { brokerRestartMovesNothing(newKafkaGroup(t, cluster, "restart"), cluster) })
}

// grow starts members old-0 to old-3 in turn. Each join must move only the newcomer's share.
func grow(g *kafkaGroup, start func(member string), settled func()) {
	for i := range 4 {
		start(fmt.Sprint("old-", i))
		g.expectSticky("a join", partitions/(i+1))
		settled()
	}
}

// restartInTurn replaces members old-<first> to old-3. The first to join, old-0, is the leader.
func restartInTurn(g *kafkaGroup, first int, start func(member string), settled func()) {
	for i := first; i < 4; i++ {
		g.stop(fmt.Sprint("old-", i))
		g.expectSticky("a leave", partitions/4)
		settled()
		start(fmt.Sprint("new-", i))
		g.expectSticky("a return", partitions/4)
		settled()
	}
}

func leaderRemembers(g *kafkaGroup, _ *itest.Kafka) {
	start := func(member string) { g.startReader(member, sticky(kafka.BalancerConfig{})) }
	grow(g, start, func() {})
	restartInTurn(g, 1, start, func() {})
}

func readersOutliveTheirLeader(g *kafkaGroup, cluster *itest.Kafka) {
	balancers := map[string]*askingBalancer{}
	start := func(member string) {
		cfg := kafka.BalancerConfig{
			Brokers: cluster.SecureAddrs(), TLS: cluster.TLS(), SASL: plain.Mechanism{Username: account.User, Password: account.Password},
		}
		if len(balancers)%2 == 0 {
			cfg.Group = g.id // the others search for it
		}
		balancers[member] = newAskingBalancer(g.t, cfg)
		g.startReader(member, balancers[member])
	}
	settled := func() { g.awaitLearned(balancers) }
	grow(g, start, settled)
	restartInTurn(g, 0, start, settled)
}

func consumerGroupsOutliveTheirLeader(g *kafkaGroup, _ *itest.Kafka) {
	start := func(member string) { g.startConsumerGroup(member, sticky(kafka.BalancerConfig{})) }
	grow(g, start, func() {})
	restartInTurn(g, 0, start, func() {})
}

func switchFromRangeAndBack(g *kafkaGroup, _ *itest.Kafka) {
	const members = 4
	for i := range members {
		g.startReader(fmt.Sprint("stock-", i))
	}
	g.settle("range")

	balancers := map[string]*askingBalancer{}
	for i := range members {
		if i < members-1 {
			g.stop(fmt.Sprint("stock-", i))
		} else {
			g.awaitLearned(balancers)
			g.stop(fmt.Sprint("stock-", i))
			g.expectSticky("the switch", partitions/members)
			g.awaitLearned(balancers)
		}
		member := fmt.Sprint("ours-", i)
		balancers[member] = newAskingBalancer(g.t, kafka.BalancerConfig{Brokers: g.brokers, Group: g.id})
		g.startReader(member, balancers[member], kafkago.RangeGroupBalancer{})
		if i < members-1 {
			g.settle("range")
		}
	}
	g.expectSticky("the last return", partitions/members)

	for i := range members {
		g.stop(fmt.Sprint("ours-", i))
		g.startReader(fmt.Sprint("stock-", i))
		g.settle("range")
	}
}

// impostor speaks our protocol's name, but neither its user data nor its strategy.
type impostor struct {
	kafkago.RoundRobinGroupBalancer
	userData string
}

func (impostor) ProtocolName() string        { return stickyProtocol }
func (i impostor) UserData() ([]byte, error) { return []byte(i.userData), nil }

func strangersInTheGroup(g *kafkaGroup, _ *itest.Kafka) {
	other := kafkago.RoundRobinGroupBalancer{}
	g.startReader("ours", sticky(kafka.BalancerConfig{}), other)
	g.expectSticky("the first join", partitions)
	for i, garbage := range []string{"", "\xff\xfe garbage", "ek\x01\x01\x00\x09\x00\x00\xff\xff\xff\xff\x0f"} {
		g.startReader(fmt.Sprint("impostor-", i), impostor{userData: garbage}, other)
		g.expectSticky("an impostor's join", partitions/(i+2))
	}
	g.stop("ours")
	g.settle(stickyProtocol)
	g.startReader("ours-following", sticky(kafka.BalancerConfig{}), other)
	g.settle(stickyProtocol)
	g.startReader("round-robin", other)
	g.settle("roundrobin")
}

func brokerRestartMovesNothing(g *kafkaGroup, cluster *itest.Kafka) {
	t, client := g.t, &kafkago.Client{Addr: kafkago.TCP(g.brokers...), Transport: g.transport}
	// Losing its coordinator would scatter the group, which is not what is tested here.
	candidate := 0
	await(t, func() error {
		candidate++
		g.id = fmt.Sprint(g.topic, "-", candidate)
		found, err := client.FindCoordinator(t.Context(), &kafkago.FindCoordinatorRequest{Key: g.id})
		if err != nil || found.Error != nil || found.Coordinator.NodeID != 0 {
			return fmt.Errorf("node 0 does not coordinate %s: %v, %+v", g.id, err, found)
		}
		return nil
	})
	for i, weight := range []int{1, 1, 2, 2} {
		g.startConsumerGroup(fmt.Sprint(racks[i%2], "-", weight), sticky(kafka.BalancerConfig{Zone: racks[i%2], Weight: weight}))
	}
	g.settle(stickyProtocol)

	metadata, err := client.Metadata(t.Context(), &kafkago.MetadataRequest{Topics: []string{g.topic}})
	must(t, err)
	for _, partition := range metadata.Topics[0].Partitions {
		rack, owner := partition.Replicas[0].Rack, g.owners[partition.ID]
		if share := g.owners.count(owner); owner != fmt.Sprint(rack, "-", share/2) {
			t.Errorf("partition %d of rack %s is read by %s, among %d", partition.ID, rack, owner, share)
		}
	}

	// A member of another topic makes the group rebalance without taking anything.
	must(t, cluster.CreateTopic(t.Context(), itest.KafkaTopic{Name: "bystander", Replicas: 2}))
	must(t, cluster.Nodes()[1].Stop(t.Context()))
	await(t, func() error {
		metadata, err := client.Metadata(t.Context(), &kafkago.MetadataRequest{Topics: []string{g.topic}})
		if err == nil && len(metadata.Brokers) != 1 {
			return fmt.Errorf("the cluster still lists %v", metadata.Brokers)
		}
		return err
	})
	g.startReaderOf("bystander", "bystander", sticky(kafka.BalancerConfig{}))
	if moved := g.settle(stickyProtocol); moved != 0 {
		t.Errorf("a rebalance with a broker down moved %d partitions", moved)
	}
	must(t, cluster.Nodes()[1].Start(t.Context()))
	g.stop("bystander")
	if moved := g.settle(stickyProtocol); moved != 0 {
		t.Errorf("a rebalance after the broker's return moved %d partitions", moved)
	}
}
