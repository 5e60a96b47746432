package dedup_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/evenkeel/evenkeel/core/dedup"
	"github.com/evenkeel/evenkeel/itest/bench/internal/measure"
	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// replay is a Source with one queue in memory. It calls done once all its messages are read.
type replay struct {
	keys     [][]byte
	messages int64
	done     func()
}

func (r replay) Run(_ context.Context, host driver.Host) error {
	var next int64
	host.Serve(driver.Lease{
		Queue: orderly.Queue{Topic: "t"},
		Fetch: func(ctx context.Context) (driver.Fetched, error) {
			batch := driver.Spare()
			if next == r.messages {
				r.done()
				<-ctx.Done()
			}
			for ; len(batch) < 256 && next < r.messages; next++ {
				batch = append(batch, orderly.Message{Topic: "t", Key: r.keys[next%int64(len(r.keys))], Origin: orderly.Origin{Offset: next}})
			}
			return driver.Fetched{Messages: batch}, nil
		},
		Save:      func(context.Context, driver.Progress) error { return nil },
		SaveEvery: time.Second,
	})
	return nil
}

// BenchmarkLatest is what latest-only consuming costs per message read, with a handler that does nothing, so that
// skipping saves next to no work. With 100,000 keys nothing can be merged.
func BenchmarkLatest(b *testing.B) {
	const messages = 300_000
	for _, distinct := range []int{1000, 100_000} {
		var keys [][]byte
		for _, key := range makeKeys(distinct) {
			keys = append(keys, []byte(key))
		}
		side := func(name string, latest *orderly.LatestConfig) measure.Contender {
			return measure.Contender{Name: name, Run: func() float64 {
				ctx, stop := context.WithCancel(context.Background())
				defer stop()
				return nanosEach(messages, func() {
					must(orderly.Consume(ctx, replay{keys, messages, stop},
						func(context.Context, orderly.Message) error { return nil }, orderly.ConsumerConfig{Latest: latest}))
				})
			}}
		}
		b.Run(fmt.Sprintf("keys=%d", distinct), func(b *testing.B) {
			measure.Costs(b, "ns/msg", 5, side("merge", &orderly.LatestConfig{}), side("off", nil),
				side("timed", &orderly.LatestConfig{Quiet: time.Second, Damping: &dedup.Damping{}}))
		})
	}
}
