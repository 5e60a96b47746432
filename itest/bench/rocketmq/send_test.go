//go:build containers

package rocketmq_test

import (
	"math"
	"testing"

	"github.com/evenkeel/evenkeel/adapters/rocketmq"
	"github.com/evenkeel/evenkeel/itest/bench/internal/measure"
	"github.com/evenkeel/evenkeel/itest/bench/internal/peer"
	"github.com/evenkeel/evenkeel/itest/bench/internal/traffic"
)

// BenchmarkSend counts acknowledged messages: from one goroutine that does not wait, and from many that each wait for
// every send. Target, as x-batches: 2.
func BenchmarkSend(b *testing.B) {
	l := traffic.New(newTopic(b), keys, valueSize)
	for _, c := range []struct {
		name     string
		blocking int
	}{{"async", 0}, {"256-senders", 256}} {
		b.Run(c.name, func(b *testing.B) {
			side := func(name string, open func() (peer.Sender, error)) measure.Side {
				run := func() measure.Result {
					return l.Send(b, traffic.Load{Blocking: c.blocking, Messages: math.MaxInt, For: window}, open)
				}
				run() // warms the broker up
				return measure.Side{Name: name, Run: run}
			}
			measure.Compare(b, rounds,
				side("evenkeel", func() (peer.Sender, error) {
					sink, err := rocketmq.NewSink(rocketmq.SinkConfig{NameServers: broker.NameServers(), Layout: rocketmq.Layout{"broker-a": queues}})
					must(b, err)
					return traffic.Producer(b.Context(), sink)
				}),
				side("batches", func() (peer.Sender, error) {
					return peer.RocketMQ{NameServers: broker.NameServers(), Topic: l.Topic, Broker: "broker-a", Queues: queues}.Sender(false)
				}))
		})
	}
}
