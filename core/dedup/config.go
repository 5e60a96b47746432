package dedup

import (
	"cmp"
	"fmt"
	"log/slog"
	"math"
	"time"

	"github.com/evenkeel/evenkeel/internal/flap"
	"github.com/evenkeel/evenkeel/internal/retry"
)

const (
	defaultCapacity = 1 << 20
	maxWorkers      = 1 << 16
)

// Config tunes a Queue. The zero Config only merges: one worker, and no waiting.
type Config struct {
	// Pace is the least time between the starts of two deliveries, across all workers. Retries count.
	Pace time.Duration
	// Quiet is how long a key must go without a change before it is delivered.
	Quiet time.Duration
	// MaxDelay ends the wait for Quiet, counted from the key's oldest undelivered change. Default: 10 times Quiet.
	MaxDelay time.Duration
	// Damping holds back keys that change often. Nil turns it off; &Damping{} has defaults.
	Damping *Damping

	// Capacity is the most keys that are pending or being handled. Add of a further key waits. Default: 1,048,576.
	Capacity int
	// Workers is the most handlers that run at once, up to 65,536. Default: 1.
	Workers int

	// RetryMin and RetryMax bound the back-off after a failed delivery. Defaults: 100 ms and 10 s.
	RetryMin, RetryMax time.Duration
	// Logger is told of failed deliveries, with their keys but not their values. Default: [slog.Default].
	Logger *slog.Logger
}

// Damping tells flapping keys from calm ones. Each change adds 1 to its key's penalty, which decays exponentially.
// A key is suppressed from the change that takes its penalty to Suppress until the penalty has decayed to Reuse.
type Damping struct {
	// HalfLife is the time in which a penalty halves. Default: 5 s.
	HalfLife time.Duration
	// Suppress must be above 1, so that a calm key's first change is never held. Default: 3.
	Suppress float64
	// Reuse must be below Suppress. Default: a third of Suppress.
	Reuse float64
	// MaxHold is the longest that damping holds a change. A key that never calms is delivered this often.
	// Default: 6 times HalfLife.
	MaxHold time.Duration
}

// complete checks the fields that are not about timing, and fills in their defaults.
func (c *Config) complete() error {
	switch {
	case c.Capacity < 0:
		return fmt.Errorf("dedup: Config.Capacity is %d; it must not be negative", c.Capacity)
	case c.Workers < 0 || c.Workers > maxWorkers:
		return fmt.Errorf("dedup: Config.Workers is %d; it must be between 0 and %d", c.Workers, maxWorkers)
	case c.RetryMin < 0:
		return fmt.Errorf("dedup: Config.RetryMin is %v; it must not be negative", c.RetryMin)
	case c.RetryMax < 0 || c.RetryMax != 0 && c.RetryMax < c.RetryMin:
		return fmt.Errorf("dedup: Config.RetryMax is %v; it must not be below RetryMin, which is %v", c.RetryMax, c.RetryMin)
	}
	c.RetryMax = min(cmp.Or(c.RetryMax, max(retry.DefaultMax, c.RetryMin)), flap.Longest)
	c.RetryMin = min(cmp.Or(c.RetryMin, retry.DefaultMin), c.RetryMax)
	c.Capacity = min(cmp.Or(c.Capacity, defaultCapacity), math.MaxInt32-1)
	c.Workers = cmp.Or(c.Workers, 1)
	c.Logger = cmp.Or(c.Logger, slog.Default())
	return nil
}

// Stats is a consistent snapshot of a Queue's counters. Added = Merged + Delivered + Pending + Running.
type Stats struct {
	Added      uint64 // calls of Add that returned nil
	Merged     uint64 // values that were replaced by, or merged with, a newer one, or that NewDistinct had no need to deliver
	Unchanged  uint64 // of those, values that equalled their key's latest
	Suppressed uint64 // adds that found their key held by damping, or made it so
	Delivered  uint64 // handler calls that returned nil
	Failed     uint64 // handler calls that returned an error or panicked, before Run's context ended
	Pending    int    // keys with a value that waits
	Running    int    // keys with a worker
}
