//go:build containers

// Package rocketmq_test compares the RocketMQ adapter with rocketmq-client-go on one real broker.
package rocketmq_test

import (
	"context"
	"flag"
	"fmt"
	"log/slog"
	"os"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/apache/rocketmq-client-go/v2/rlog"

	"github.com/evenkeel/evenkeel/adapters/rocketmq"
	"github.com/evenkeel/evenkeel/itest"
	"github.com/evenkeel/evenkeel/itest/bench/internal/measure"
	"github.com/evenkeel/evenkeel/itest/bench/internal/peer"
	"github.com/evenkeel/evenkeel/orderly"
)

const (
	queues, keys = 4, 10_000
	valueSize    = 100
	rounds       = 3
	// window is how long one round of a rate lasts.
	window   = time.Second
	patience = 3 * time.Minute
)

var version = flag.String("version", "5.5.1", "of RocketMQ; the kit also has 4.9.7 and 5.3.3")

var broker *itest.RocketMQ

var start = sync.OnceValue(func() (err error) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	if broker, err = itest.StartRocketMQ(ctx, itest.RocketMQConfig{Version: *version, FullSpeed: true}); err != nil {
		return err
	}
	return itest.RequireLoopback(append(broker.NameServers(), broker.BrokerAddrs()...)...)
})

func TestMain(m *testing.M) {
	rlog.SetLogLevel("fatal")
	slog.SetLogLoggerLevel(slog.LevelWarn)
	code := m.Run()
	if broker != nil {
		if err := broker.Close(); err != nil {
			fmt.Fprintln(os.Stderr, err)
			code = 1
		}
	}
	os.Exit(code)
}

func must(b *testing.B, err error) {
	b.Helper()
	if err != nil {
		b.Fatal(err)
	}
}

// compareRates also reports each contender's peak memory.
func compareRates(b *testing.B, ours, peer measure.Contender) {
	withPeak := func(c measure.Contender) measure.Contender {
		var peak uint64
		return measure.Contender{Name: c.Name, Run: func() (rate float64) {
			peak = max(peak, measure.Using(func() { rate = c.Run() }).PeakBytes)
			b.ReportMetric(float64(peak>>20), c.Name+"-MiB")
			return rate
		}}
	}
	measure.Rates(b, "msg/s", rounds, withPeak(ours), withPeak(peer))
}

func newTopic(b *testing.B) string {
	must(b, start())
	topic := peer.NewName()
	must(b, broker.CreateTopic(b.Context(), itest.RocketMQTopic{Name: topic, Queues: queues}))
	return topic
}

func keyOf(i int) []byte { return strconv.AppendInt(nil, int64(i%keys), 10) }

// newProducer returns a producer, and a function that flushes and closes it.
func newProducer(b *testing.B, cfg orderly.ProducerConfig) (*orderly.Producer, func()) {
	sink, err := rocketmq.NewSink(rocketmq.SinkConfig{NameServers: broker.NameServers(), Layout: rocketmq.Layout{"broker-a": queues}})
	must(b, err)
	producer, err := orderly.NewProducer(sink, cfg)
	must(b, err)
	return producer, func() {
		must(b, producer.Close(b.Context()))
		must(b, sink.Close())
	}
}
