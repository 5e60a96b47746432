//go:build containers

package wide_test

import (
	"context"
	"testing"

	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/rlog"

	"github.com/evenkeel/evenkeel/adapters/rocketmq"
	"github.com/evenkeel/evenkeel/itest"
	"github.com/evenkeel/evenkeel/itest/bench/internal/peer"
	"github.com/evenkeel/evenkeel/itest/bench/internal/traffic"
)

func BenchmarkRocketMQ(b *testing.B) {
	rlog.SetLogLevel("fatal")
	cluster, err := itest.StartRocketMQ(b.Context(), itest.RocketMQConfig{FullSpeed: true})
	must(b, err)
	defer func() { must(b, cluster.Close()) }()
	must(b, itest.RequireLoopback(append(cluster.NameServers(), cluster.BrokerAddrs()...)...))
	runShapes(b, func(b *testing.B, s shape) *topic { return rocketMQTopic(b, cluster, s) }, append(common, compressed, queues1000, queues5000)...)
}

func rocketMQTopic(b *testing.B, cluster *itest.RocketMQ, s shape) *topic {
	t := newTopic(s)
	must(b, cluster.CreateTopic(b.Context(), itest.RocketMQTopic{Name: t.Topic, Queues: t.queues}))
	stock := peer.RocketMQ{NameServers: cluster.NameServers(), Topic: t.Topic, Broker: cluster.BrokerNames()[0], Queues: t.queues}
	t.mostSent = t.messages(400_000)
	if t.compressed { // which only the stock producer can send, and slowly
		t.fill = t.fillOnce(10_000, func(*testing.B) openSender { return func() (peer.Sender, error) { return stock.Sender(true) } })
	} else {
		t.fill = t.fillOnce(t.mostSent, t.producer)
		t.sink = func() (traffic.Sink, error) {
			return rocketmq.NewSink(rocketmq.SinkConfig{NameServers: stock.NameServers, Layout: rocketmq.Layout{stock.Broker: t.queues}})
		}
	}
	t.source = func(*traffic.Run) (source, error) {
		return rocketmq.NewSource(rocketmq.SourceConfig{NameServers: stock.NameServers, Group: peer.NewName(), Topics: []string{t.Topic}})
	}

	t.sender = func(bool) (peer.Sender, error) { return stock.Sender(false) }
	t.consumeRounds = max(*rounds/3, 1) // the stock consumer takes 3 s to start
	t.single = func(ctx context.Context, r *traffic.Run) error {
		return stock.Push(ctx, peer.NewName(), peer.LargestBatch, peer.SplitByKey(func(msgs []*primitive.MessageExt) {
			for _, msg := range msgs {
				r.Value(msg.Body)
			}
		}))
	}
	t.batches = func(ctx context.Context, r *traffic.Run) error {
		return stock.Push(ctx, peer.NewName(), batchSize, r.Messages)
	}
	return t
}
