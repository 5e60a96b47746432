//go:build containers

package rocketmq_test

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/evenkeel/evenkeel/adapters/rocketmq"
	"github.com/evenkeel/evenkeel/itest/proxy"
	"github.com/evenkeel/evenkeel/orderly"
)

// BenchmarkFilter has a consumer keep up with a topic of which it wants one message in 25, so that its pulls are held
// while others pass. It counts all that the consumer reads against the values that it wants. Target, as x-wanted: 1.1
// at most.
func BenchmarkFilter(b *testing.B) {
	const messages, every, size = 3000, 25, 32 << 10
	topic := newTopic(b)
	var read, wanted atomic.Int64
	source, err := rocketmq.NewSource(rocketmq.SourceConfig{
		NameServers: broker.NameServers(), Group: topic, Topics: []string{topic}, Tags: map[string]string{topic: "paid"},
		Client: rocketmq.ClientConfig{Dial: proxy.CountReads(&read)},
	})
	must(b, err)
	stop := consume(b, source, func(_ int, _, value []byte) { wanted.Add(int64(len(value))) })
	defer stop()
	p, finish := newProducer(b, orderly.ProducerConfig{})
	defer finish()
	value := make([]byte, size)
	for i := range messages {
		tag := "other"
		if i%every == 0 {
			tag = "paid"
		}
		msg := orderly.Message{Topic: topic, Key: keyOf(i), Value: value, Headers: []orderly.Header{{Key: rocketmq.HeaderTag, Value: []byte(tag)}}}
		must(b, p.SendAsync(b.Context(), msg, nil))
		time.Sleep(2 * time.Millisecond)
	}
	for deadline := time.Now().Add(patience); wanted.Load() < messages/every*size; time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			b.Fatal("not every message came")
		}
	}
	b.ReportMetric(float64(read.Load())/float64(wanted.Load()), "x-wanted")
	b.ReportMetric(0, "ns/op")
}
