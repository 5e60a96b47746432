// Package route_test measures the selectors against kafka-go's balancers that give the same results.
package route_test

import (
	"fmt"
	"testing"
	"time"

	kafkago "github.com/segmentio/kafka-go"

	"github.com/evenkeel/evenkeel/adapters/kafka"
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
