// Package route_test measures the selectors against the stock clients' own that give the same results.
package route_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"
	kafkago "github.com/segmentio/kafka-go"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/adapters/rocketmq"
	"github.com/evenkeel/evenkeel/core/route"
	"github.com/evenkeel/evenkeel/itest/bench/internal/measure"
)

func BenchmarkSelector(b *testing.B) {
	for _, pair := range []struct {
		name   string
		ours   route.Selector
		theirs kafkago.Balancer
	}{
		{"Murmur2", route.Murmur2, kafkago.Murmur2Balancer{Consistent: true}},
		{"FNV", route.KafkaGoFNV, new(kafkago.Hash)},
		{"CRC32", route.CRC32, kafkago.CRC32Balancer{Consistent: true}},
	} {
		for _, size := range []int{10, 1000} {
			b.Run(fmt.Sprint(pair.name, "/", size, "-bytes"), func(b *testing.B) {
				measure.Costs(b, "ns", 5, timed("evenkeel", kafka.NewSelector(pair.ours, kafka.SelectorConfig{}), size), timed("kafka-go", pair.theirs, size))
			})
		}
	}
}

func timed(name string, balancer kafkago.Balancer, keySize int) measure.Contender {
	return measure.Contender{Name: name, Run: func() float64 {
		msg, partitions, calls := kafkago.Message{Key: make([]byte, keySize)}, []int{0, 1, 2, 3, 4, 5, 6}, 50_000_000/(keySize+40)
		began := time.Now()
		for i := range calls {
			msg.Key[0] = byte(i)
			balancer.Balance(msg, partitions...)
		}
		return float64(time.Since(began)) / float64(calls)
	}}
}

func BenchmarkRocketMQSelector(b *testing.B) {
	for _, c := range []struct{ keySize, queues int }{{10, 1}, {10, 1000}, {1000, 8}} {
		b.Run(fmt.Sprint(c.keySize, "-bytes/", c.queues, "-queues"), func(b *testing.B) {
			ours, err := rocketmq.NewSelector(route.RocketMQGoFNV, rocketmq.SelectorConfig{Layout: rocketmq.Layout{"broker-a": c.queues}})
			if err != nil {
				b.Fatal(err)
			}
			queues := make([]*primitive.MessageQueue, c.queues)
			for id := range queues {
				queues[id] = &primitive.MessageQueue{Topic: "t", BrokerName: "broker-a", QueueId: id}
			}
			msg, calls := primitive.NewMessage("t", nil).WithShardingKey(strings.Repeat("k", c.keySize)), 50_000_000/(c.keySize+40)
			side := func(name string, selector producer.QueueSelector) measure.Contender {
				return measure.Contender{Name: name, Run: func() float64 {
					began := time.Now()
					for range calls {
						selector.Select(msg, queues, "")
					}
					return float64(time.Since(began)) / float64(calls)
				}}
			}
			measure.Costs(b, "ns", 5, side("evenkeel", ours), side("stock", producer.NewHashQueueSelector()))
		})
	}
}
