package harness

import (
	"context"
	"net"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit"
	"github.com/evenkeel/evenkeel/itest/conformance"
	"github.com/evenkeel/evenkeel/itest/proxy"
	"github.com/evenkeel/evenkeel/orderly"
)

// RabbitAt returns the harness for the cluster at brokers, with queues of the given type.
func RabbitAt(brokers []string, queueType rabbit.QueueType) conformance.Harness {
	const brokerLimit = 16 << 20
	sources := func(timeout time.Duration) SourceFunc {
		return func(via *proxy.Network, group, topic string) (conformance.Source, error) {
			return rabbit.NewSource(rabbit.SourceConfig{
				Brokers: brokers, Client: rabbitClient(via, timeout), Group: group, Topics: []string{topic},
				HeartbeatTimeout: timeout, HeartbeatInterval: Session / 10, WarmUp: 500 * time.Millisecond,
			})
		}
	}
	return conformance.Harness{
		CreateTopic: func(ctx context.Context, topic string, queues int, groups []string) error {
			for _, group := range groups {
				if err := rabbit.Declare(ctx, rabbit.DeclareConfig{
					Brokers: brokers, Group: group, Topics: []string{topic},
					Topology: rabbit.Topology{Shards: queues, QueueType: queueType},
				}); err != nil {
					return err
				}
			}
			return nil
		},
		NewSink: func(via *proxy.Network, _ int) (conformance.Sink, error) {
			return rabbit.NewSink(rabbit.SinkConfig{Brokers: brokers, Client: rabbitClient(via, Session), MessageBytes: brokerLimit + 1<<20})
		},
		NewSource:            sources(Session),
		NewLongSessionSource: sources(LongSession),
		Spoil:                func(msg *orderly.Message) { pad(msg, brokerLimit) },
		SavesGaps:            true,
		LosesLastAcks:        queueType != rabbit.Classic,
		DeclaresTopics:       true,
		Session:              Session,
	}
}

func rabbitClient(via *proxy.Network, session time.Duration) amqp.Config {
	return amqp.Config{
		Heartbeat: session / 2,
		Dial:      func(network, addr string) (net.Conn, error) { return via.Dial(context.Background(), network, addr) },
	}
}
