//go:build containers

package wide_test

import (
	"context"
	"testing"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/adapters/rabbit"
	"github.com/evenkeel/evenkeel/adapters/rocketmq"
	"github.com/evenkeel/evenkeel/itest"
	"github.com/evenkeel/evenkeel/itest/conformance"
)

// broker makes a topic, and returns a sink and a source for it with default settings.
type broker func(b *testing.B, topic string, queues int) (conformance.Sink, conformance.Source)

func must(b *testing.B, err error) {
	if err != nil {
		b.Helper() // only here, since it costs as much as a send
		b.Fatal(err)
	}
}

func startKafka(b *testing.B) broker {
	cluster, err := itest.StartKafka(context.Background(), itest.KafkaConfig{FullSpeed: true})
	must(b, err)
	b.Cleanup(func() { must(b, cluster.Close()) })
	return func(b *testing.B, topic string, queues int) (conformance.Sink, conformance.Source) {
		must(b, cluster.CreateTopic(b.Context(), itest.KafkaTopic{Name: topic, Partitions: queues}))
		sink, err := kafka.NewSink(kafka.SinkConfig{Brokers: cluster.Addrs()})
		must(b, err)
		source, err := kafka.NewSource(kafka.SourceConfig{Brokers: cluster.Addrs(), Group: topic, Topics: []string{topic}})
		must(b, err)
		return sink, source
	}
}

func startRocketMQ(b *testing.B) broker {
	cluster, err := itest.StartRocketMQ(context.Background(), itest.RocketMQConfig{FullSpeed: true})
	must(b, err)
	b.Cleanup(func() { must(b, cluster.Close()) })
	return func(b *testing.B, topic string, queues int) (conformance.Sink, conformance.Source) {
		must(b, cluster.CreateTopic(b.Context(), itest.RocketMQTopic{Name: topic, Queues: queues}))
		sink, err := rocketmq.NewSink(rocketmq.SinkConfig{NameServers: cluster.NameServers(), Layout: rocketmq.Layout{cluster.BrokerNames()[0]: queues}})
		must(b, err)
		source, err := rocketmq.NewSource(rocketmq.SourceConfig{NameServers: cluster.NameServers(), Group: topic, Topics: []string{topic}})
		must(b, err)
		return sink, source
	}
}

// startRabbitMQ uses classic queues: a thousand quorum queues are too much for one small node.
func startRabbitMQ(b *testing.B) broker {
	node, err := itest.StartRabbitMQ(context.Background(), itest.RabbitMQConfig{})
	must(b, err)
	b.Cleanup(func() { must(b, node.Close()) })
	urls := []string{node.URL()}
	return func(b *testing.B, topic string, queues int) (conformance.Sink, conformance.Source) {
		topology := rabbit.Topology{Shards: queues, QueueType: rabbit.Classic}
		must(b, rabbit.Declare(b.Context(), rabbit.DeclareConfig{Brokers: urls, Group: topic, Topics: []string{topic}, Topology: topology}))
		sink, err := rabbit.NewSink(rabbit.SinkConfig{Brokers: urls})
		must(b, err)
		source, err := rabbit.NewSource(rabbit.SourceConfig{Brokers: urls, Group: topic, Topics: []string{topic}})
		must(b, err)
		return sink, source
	}
}
