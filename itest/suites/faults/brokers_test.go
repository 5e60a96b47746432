//go:build containers && unix

package faults_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/cenkalti/backoff/v5"
	kafkago "github.com/segmentio/kafka-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit"
	"github.com/evenkeel/evenkeel/adapters/rocketmq"
	"github.com/evenkeel/evenkeel/itest"
	"github.com/evenkeel/evenkeel/itest/internal/faults"
	"github.com/evenkeel/evenkeel/itest/internal/faults/stock"
	"github.com/evenkeel/evenkeel/itest/internal/harness"
)

// A long backlog is more than a consumer's buffer holds, and a short one is well within a RabbitMQ prefetch.
const longBacklog, shortBacklog = 6000, 20

// client is called in this process and in every consumer's.
func client(target faults.Target) faults.Client {
	switch addrs := target.Addrs; target.Name {
	case "kafka":
		return faults.Orderly(harness.KafkaAt(addrs, harness.Session))
	case "kafka-stock":
		return stock.Kafka(addrs, harness.Session)
	case "rabbitmq":
		return faults.Orderly(harness.RabbitAt(addrs, rabbit.Quorum))
	case "rabbitmq-stock":
		return stock.Rabbit(addrs[0], harness.Session)
	case "rocketmq":
		return faults.Orderly(harness.RocketMQAt(addrs[0], rocketMQBrokers, rocketMQLock))
	case "rocketmq-replicated":
		return faults.Orderly(harness.RocketMQAt(addrs[0], rocketMQBrokers[:1], rocketMQLock))
	case "rocketmq-stock":
		return stock.RocketMQ(addrs[0], addrs[1:])
	default:
		panic("no such target: " + target.Name)
	}
}

func configFor(t *testing.T, name string, addrs ...string) faults.Config {
	must(t, itest.RequireLoopback(addrs...))
	if *useStock {
		name += "-stock"
	}
	target := faults.Target{Name: name, Addrs: addrs}
	return faults.Config{Target: target, Client: client(target), Session: harness.Session}
}

// restart stops the node cleanly for one number of the three, and kills it for the others.
func restart(ctx context.Context, node *itest.Node, number int) error {
	end := node.Kill
	if number == 0 {
		end = node.Stop
	}
	if err := end(ctx); err != nil {
		return err
	}
	return node.Start(ctx)
}

func startKafka(t *testing.T) faults.Config {
	cluster, err := itest.StartKafka(t.Context(), itest.KafkaConfig{
		Nodes: 3, Settings: map[string]string{
			"broker.session.timeout.ms": fmt.Sprint(harness.Session.Milliseconds()),
			// This would move the group's coordinator every five minutes, in the midst of faults that allow no repeat.
			"auto.leader.rebalance.enable": "false",
		},
	})
	must(t, err)
	t.Cleanup(func() { must(t, cluster.Close()) })
	cfg := configFor(t, "kafka", cluster.Addrs()...)
	cfg.Client.CreateTopic = harness.Kafka(cluster).CreateTopic
	if !*useStock {
		cfg.KeyBacklog, cfg.SavesGaps = longBacklog, true
		admin := newKafkaAdmin(t, cluster)
		cfg.DeleteTopic, cfg.Growth = admin.deleteTopic, &faults.Growth{Step: 1, Grow: cluster.GrowTopic, AwaitUse: admin.awaitUse}
	}
	cfg.BrokerFaults = []faults.BrokerFault{{
		Name: "kill a leader",
		Inject: func(ctx context.Context, topic string, _ int, carryOn func()) error {
			leaders, err := leadersOnceInSync(ctx, cluster, topic)
			if err != nil {
				return err
			}
			// The first to go is node 0, which clients are given first, and which some would ask for ever.
			node := cluster.Nodes()[slices.Min(leaders)]
			if err := node.Kill(ctx); err != nil {
				return err
			}
			carryOn()
			if err := node.Start(ctx); err != nil {
				return err
			}
			_, err = leadersOnceInSync(ctx, cluster, topic)
			return err
		},
	}}
	return cfg
}

// leadersOnceInSync waits until every replica of the topic is in sync, and returns each partition's leader.
func leadersOnceInSync(ctx context.Context, cluster *itest.Kafka, topic string) ([]int, error) {
	return backoff.Retry(ctx, func() ([]int, error) {
		conn, err := kafkago.DialContext(ctx, "tcp", cluster.Addrs()[0])
		if err != nil {
			return nil, err
		}
		defer conn.Close()
		if err := conn.SetDeadline(time.Now().Add(10 * time.Second)); err != nil {
			return nil, err
		}
		partitions, err := conn.ReadPartitions(topic)
		var leaders []int
		for _, p := range partitions {
			if leaders = append(leaders, p.Leader.ID); len(p.Isr) < len(cluster.Addrs()) {
				err = errors.Join(err, fmt.Errorf("partition %d has %d replicas in sync", p.ID, len(p.Isr)))
			}
		}
		return leaders, err
	}, backoff.WithBackOff(backoff.NewConstantBackOff(200*time.Millisecond)))
}

const rocketMQLock = 2 * harness.Session

var rocketMQBrokers = []string{"broker-a", "broker-b"}

func startRocketMQ(t *testing.T) faults.Config {
	config, session, patience := harness.RocketMQConfig(rocketMQLock), rocketMQLock, time.Duration(0)
	if *useStock {
		// The stock client's timers are fixed, and fit only the broker's defaults.
		config, session, patience = itest.RocketMQConfig{}, time.Minute, 4*time.Minute
	}
	config.BrokerNames = rocketMQBrokers
	cluster, err := itest.StartRocketMQ(t.Context(), config)
	must(t, err)
	t.Cleanup(func() { must(t, cluster.Close()) })
	cfg := configFor(t, "rocketmq", append(cluster.NameServers(), cluster.BrokerAddrs()...)...)
	cfg.Session, cfg.Patience = session, patience
	if !*useStock {
		admin, err := rocketmq.NewAdmin(rocketmq.AdminConfig{NameServers: cluster.NameServers()})
		must(t, err)
		t.Cleanup(func() { must(t, admin.Close()) })
		cfg.KeyBacklog = longBacklog
		cfg.DeleteTopic = func(ctx context.Context, topic string, _ int, _ string) error { return admin.DeleteTopic(ctx, topic) }
		if *long { // RocketMQ's run is the longest of the three as it is.
			cfg.Growth = rocketMQGrowth(cluster)
		}
	}
	cfg.Client.CreateTopic = harness.RocketMQ(cluster, session).CreateTopic
	cfg.BrokerFaults = []faults.BrokerFault{{
		Name: "restart a broker",
		Inject: func(ctx context.Context, _ string, number int, _ func()) error {
			return restart(ctx, cluster.Brokers()[number%len(rocketMQBrokers)], number)
		},
	}}
	return cfg
}

func startRabbitMQ(t *testing.T) faults.Config {
	broker, err := itest.StartRabbitMQ(t.Context(), itest.RabbitMQConfig{})
	must(t, err)
	t.Cleanup(func() { must(t, broker.Close()) })
	cfg := configFor(t, "rabbitmq", broker.URL())
	if !*useStock {
		cfg.KeyBacklog = shortBacklog
		if *long {
			cfg.DeleteTopic = rabbitMQDeletion(broker)
		}
	}
	cfg.BrokerFaults = []faults.BrokerFault{{
		Name: "restart the broker",
		Inject: func(ctx context.Context, _ string, number int, _ func()) error {
			return restart(ctx, broker.Node, number)
		},
	}}
	return cfg
}
