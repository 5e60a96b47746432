package harness

import (
	"context"
	"strconv"
	"time"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/itest"
	"github.com/evenkeel/evenkeel/itest/conformance"
	"github.com/evenkeel/evenkeel/itest/proxy"
	"github.com/evenkeel/evenkeel/orderly"
)

// Kafka returns the harness for a cluster. With three nodes or more, its topics survive the loss of one.
func Kafka(cluster *itest.Kafka) conformance.Harness {
	h := KafkaAt(cluster.Addrs(), Session)
	replicas := min(len(cluster.Addrs()), 3)
	h.CreateTopic = func(ctx context.Context, topic string, queues int, _ []string) error {
		return cluster.CreateTopic(ctx, itest.KafkaTopic{
			Name: topic, Partitions: queues, Replicas: replicas,
			Configs: map[string]string{"min.insync.replicas": strconv.Itoa(replicas/2 + 1)},
		})
	}
	h.GrowTopic = cluster.GrowTopic
	return h
}

// KafkaAt returns the harness for the given brokers.
func KafkaAt(brokers []string, session time.Duration) conformance.Harness {
	sources := func(timeout time.Duration) SourceFunc {
		return func(via *proxy.Network, group, topic string) (conformance.Source, error) {
			return kafka.NewSource(kafka.SourceConfig{
				Brokers: brokers, Dial: via.Dial, Group: group, Topics: []string{topic},
				SessionTimeout: timeout, HeartbeatInterval: session / 20,
			})
		}
	}
	return conformance.Harness{
		NewSink: func(via *proxy.Network, _ int) (conformance.Sink, error) {
			return kafka.NewSink(kafka.SinkConfig{Brokers: brokers, Dial: via.Dial})
		},
		NewSource:            sources(session),
		NewLongSessionSource: sources(LongSession),
		// A broker takes times up to an hour ahead.
		Spoil:     func(msg *orderly.Message) { msg.Time = time.Now().Add(48 * time.Hour) },
		SavesGaps: true,
		Session:   session,
	}
}
