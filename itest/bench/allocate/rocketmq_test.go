package allocate_test

import (
	"fmt"
	"log/slog"
	"testing"
	"time"

	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"

	"github.com/evenkeel/evenkeel/adapters/rocketmq"
	"github.com/evenkeel/evenkeel/core/allocate"
	"github.com/evenkeel/evenkeel/itest/bench/internal/measure"
)

// BenchmarkRocketMQHook times what each member of a RocketMQ group computes for a topic every 20 s. The peer is the
// stock strategy that also moves few queues.
func BenchmarkRocketMQHook(b *testing.B) {
	for _, c := range []struct{ members, queues int }{{1, 1}, {8, 32}, {100, 1000}, {1000, 10_000}} {
		b.Run(fmt.Sprint(c.members, "x", c.queues), func(b *testing.B) {
			ours, err := rocketmq.NewStrategy(allocate.Stable(), rocketmq.StrategyConfig{Logger: slog.New(slog.DiscardHandler)})
			if err != nil {
				b.Fatal(err)
			}
			ids, queues := make([]string, c.members), make([]*primitive.MessageQueue, c.queues)
			for i := range ids {
				ids[i] = "127.0.0.1@" + ours.NewInstance()
			}
			for i := range queues {
				queues[i] = &primitive.MessageQueue{Topic: "t", BrokerName: fmt.Sprint("broker-", i/16), QueueId: i % 16}
			}
			side := func(name string, hook consumer.AllocateStrategy) measure.Contender {
				return measure.Contender{Name: name, Run: func() float64 {
					calls, began := max(10_000/c.queues, 1), time.Now()
					for range calls {
						hook("g", ids[0], queues, ids)
					}
					return time.Since(began).Seconds() * 1e6 / float64(calls)
				}}
			}
			measure.Costs(b, "µs", 5, side("evenkeel", ours.Allocate), side("stock-hash", consumer.AllocateByConsistentHash(10)))
		})
	}
}
