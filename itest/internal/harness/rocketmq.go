package harness

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/evenkeel/evenkeel/adapters/rocketmq"
	"github.com/evenkeel/evenkeel/itest"
	"github.com/evenkeel/evenkeel/itest/conformance"
	"github.com/evenkeel/evenkeel/itest/proxy"
	"github.com/evenkeel/evenkeel/orderly"
)

// RocketMQConfig returns what the brokers of [RocketMQ] must be started with: they keep a lock, and a silent member, for
// the given time. A source trusts a lock for half as long.
func RocketMQConfig(lock time.Duration) itest.RocketMQConfig {
	return itest.RocketMQConfig{
		JavaFlags: []string{fmt.Sprint("-Drocketmq.broker.rebalance.lockMaxLiveTime=", lock.Milliseconds())},
		Settings:  map[string]string{"channelExpiredTimeout": fmt.Sprint(lock.Milliseconds())},
	}
}

// RocketMQ returns the harness for a cluster. A topic is spread over all brokers if its queues divide evenly.
func RocketMQ(cluster *itest.RocketMQ, lock time.Duration) conformance.Harness {
	h := RocketMQAt(cluster.NameServers()[0], cluster.BrokerNames(), lock)
	h.CreateTopic = func(ctx context.Context, topic string, queues int, _ []string) error {
		brokers := slices.Collect(maps.Keys(layout(cluster.BrokerNames(), queues)))
		return cluster.CreateTopic(ctx, itest.RocketMQTopic{Name: topic, Queues: queues / len(brokers), Brokers: brokers})
	}
	h.GrowTopic = func(ctx context.Context, topic string, queues int) error {
		return h.CreateTopic(ctx, topic, queues, nil)
	}
	return h
}

// RocketMQAt returns the harness for a name server and the names of its brokers.
func RocketMQAt(nameServer string, brokers []string, lock time.Duration) conformance.Harness {
	const brokerLimit = 4 << 20
	sources := func(lockTimeout, timeout time.Duration) func(*proxy.Network, string, string) (conformance.Source, error) {
		return func(via *proxy.Network, group, topic string) (conformance.Source, error) {
			return rocketmq.NewSource(rocketmq.SourceConfig{
				NameServers: []string{nameServer}, Client: rocketmq.ClientConfig{Dial: via.Dial, Timeout: timeout},
				Group: group, Topics: []string{topic}, LockTimeout: lockTimeout,
			})
		}
	}
	return conformance.Harness{
		NewSink: func(via *proxy.Network, queues int) (conformance.Sink, error) {
			return rocketmq.NewSink(rocketmq.SinkConfig{
				NameServers: []string{nameServer}, Client: rocketmq.ClientConfig{Dial: via.Dial}, Layout: layout(brokers, queues),
				MaxMessageSize: brokerLimit + 1<<20,
			})
		},
		NewGrownSink: func(via *proxy.Network, topic string, before, queues int) (conformance.Sink, error) {
			return rocketmq.NewSink(rocketmq.SinkConfig{
				NameServers: []string{nameServer}, Client: rocketmq.ClientConfig{Dial: via.Dial}, Layout: layout(brokers, queues),
				PreviousLayouts: map[string]rocketmq.Layout{topic: layout(brokers, before)},
			})
		},
		NewSource: sources(lock, 0),
		// The brokers fix how long a lock lasts, so these members only trust it for all of that time, not for half.
		NewLongSessionSource: sources(2*lock, lock),
		Spoil:                func(msg *orderly.Message) { pad(msg, brokerLimit) },
		Session:              lock,
	}
}

func layout(brokers []string, queues int) rocketmq.Layout {
	if queues%len(brokers) != 0 {
		brokers = brokers[:1]
	}
	l := rocketmq.Layout{}
	for _, broker := range brokers {
		l[broker] = queues / len(brokers)
	}
	return l
}
