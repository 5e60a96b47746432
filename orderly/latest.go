package orderly

import (
	"fmt"
	"time"

	"github.com/evenkeel/evenkeel/core/dedup"
	"github.com/evenkeel/evenkeel/internal/flap"
	"github.com/evenkeel/evenkeel/orderly/internal/schedule"
)

// LatestConfig turns on latest-only consuming, for messages that carry a key's whole state. The zero value only merges.
//
// A message that is in no handler is settled unhandled as soon as a newer one of its key is buffered, and the newer one
// takes its turn. A key's newest message is settled last, so a crash neither loses a key's final state nor ends on a
// stale one. Messages with no key are never merged, and only Pace holds them.
//
// Every hold ends at a drain, and before the broker would time out. Quiet and Damping also let a queue's oldest held
// message go early rather than stall the queue: when held messages fill three quarters of its share of the buffer (on
// RabbitMQ, of its prefetch), or when that message is half of MaxAhead behind.
type LatestConfig struct {
	// Pace is the least time between the starts of two handler calls, across all queues and workers of this consumer.
	Pace time.Duration
	// Quiet is how long a key must go without a new message before it is handled.
	Quiet time.Duration
	// MaxDelay ends the wait for Quiet, counted from the key's oldest unhandled change. Default: 10 times Quiet.
	MaxDelay time.Duration
	// Damping holds back keys that change often. Nil turns it off. A backlog that is there at the start earns none of
	// its penalties.
	Damping *dedup.Damping
}

// dampedKeys is the least number of keys whose penalties a consumer remembers.
const dampedKeys = 1 << 16

// timing checks the config, and returns nil if that is nil.
func (c *LatestConfig) timing(buffer int) (*schedule.Latest, error) {
	if c == nil {
		return nil, nil
	}
	timing := flap.Timing{Pace: c.Pace, Quiet: c.Quiet, MaxDelay: c.MaxDelay, Damping: (*flap.Damping)(c.Damping)}
	latest, err := schedule.NewLatest(timing, max(dampedKeys, buffer))
	if err != nil {
		return nil, fmt.Errorf("orderly: ConsumerConfig.Latest.%w", err)
	}
	return latest, nil
}
