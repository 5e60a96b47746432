package orderly

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"time"

	"golang.org/x/time/rate"

	"github.com/evenkeel/evenkeel/orderly/driver"
	"github.com/evenkeel/evenkeel/orderly/internal/schedule"
)

// Order says which messages must be handled one after another. The zero Order means ByKey, unless an adapter says otherwise.
type Order = driver.Order

const (
	// ByKey keeps the order of each key within its queue. Messages with no key keep queue order among themselves.
	ByKey = driver.ByKey
	// ByQueue keeps the order of each queue.
	ByQueue = driver.ByQueue
	// Unordered handles any messages at once.
	Unordered = driver.Unordered
)

// ConsumerConfig tunes [Consume] and [ConsumeBatches]. The zero value is ready to use.
type ConsumerConfig struct {
	// Workers is the most handlers that run at once. Default 256, or 8 for batches.
	Workers int
	// BatchSize is the most messages in a batch. Default 500. Consume ignores it, and BatchWait too.
	BatchSize int
	// BatchWait is how long a message may wait for its batch to fill. Default 0: a free worker takes what is there.
	BatchWait time.Duration

	// Buffer is the most messages that wait for a handler, though each queue may hold one. Default 4,096, or four
	// batches if that is more. On RabbitMQ the prefetch applies instead.
	Buffer int
	// BufferBytes bounds them by size, together with the messages of keys that are set aside. Default 64 MiB.
	BufferBytes int
	// MaxAhead is how many messages of a queue may be read past its oldest unfinished one. Where the broker saves only
	// that offset, as RocketMQ does, it bounds what a crash replays, and defaults to 100,000, or Buffer if that is
	// more. Elsewhere the default is no limit.
	MaxAhead int

	// Order defaults to ByKey.
	Order Order
	// KeylessUnordered lets messages with no key run side by side.
	KeylessUnordered bool
	// Latest, if set, skips every message that a newer one of its key supersedes. It needs ByKey.
	Latest *LatestConfig

	// RetryMin and RetryMax bound the wait before a failed message is tried again. Defaults 100 ms and 10 s.
	RetryMin, RetryMax time.Duration
	// DeadLetter stores a message whose error is [Permanent], or that has used up MaxAttempts; see
	// [Producer.DeadLetter]. It is retried until it returns nil, and then the key goes on.
	DeadLetter func(ctx context.Context, msg Message, cause error) error
	// MaxAttempts is how often the handler may fail before the message goes to DeadLetter. Default: no limit. With a
	// limit, an outage of what the handler writes to sends good messages there too.
	MaxAttempts int
	// HandlerTimeout ends the context of a call that takes this long. The key still waits for the call to return, and
	// what it returns counts. Default: none.
	HandlerTimeout time.Duration
	// DrainTimeout is how long a stop or a rebalance waits for handlers before it cancels them. Default 20 s.
	DrainTimeout time.Duration

	// Limiter, if set, bounds the messages a second that go to the handler, retries included. Waiting for it uses no
	// worker, no HandlerTimeout and no drain time. Its rate may be changed at any time.
	Limiter *rate.Limiter
	// Control, if set, can pause queues and skip messages while the consumer runs.
	Control *Control
	// Monitor, if set, can be asked for the consumer's state while it runs.
	Monitor *Monitor
	// Logger defaults to slog.Default().
	Logger *slog.Logger
}

func (c *ConsumerConfig) check() error {
	err := errors.Join(
		notNegative("ConsumerConfig.Workers", c.Workers),
		notNegative("ConsumerConfig.BatchSize", c.BatchSize),
		notNegative("ConsumerConfig.BatchWait", c.BatchWait),
		notNegative("ConsumerConfig.Buffer", c.Buffer),
		notNegative("ConsumerConfig.BufferBytes", c.BufferBytes),
		notNegative("ConsumerConfig.MaxAhead", c.MaxAhead),
		notNegative("ConsumerConfig.MaxAttempts", c.MaxAttempts),
		notNegative("ConsumerConfig.HandlerTimeout", c.HandlerTimeout),
		notNegative("ConsumerConfig.DrainTimeout", c.DrainTimeout),
		fillRetryBounds("ConsumerConfig", &c.RetryMin, &c.RetryMax),
	)
	switch {
	case err != nil:
		return err
	case c.Order < 0 || c.Order > Unordered:
		return fmt.Errorf("orderly: ConsumerConfig.Order is %d; use ByKey, ByQueue or Unordered", c.Order)
	case c.Latest != nil && cmp.Or(c.Order, ByKey) != ByKey:
		return errors.New("orderly: ConsumerConfig.Latest needs Order to be ByKey")
	case c.MaxAttempts > 0 && c.DeadLetter == nil:
		return errors.New("orderly: ConsumerConfig.MaxAttempts needs DeadLetter, or the message would be lost")
	case c.Limiter != nil && c.Limiter.Burst() < 1 && c.Limiter.Limit() != rate.Inf:
		return fmt.Errorf("orderly: ConsumerConfig.Limiter has a burst of %d, and so lets nothing through; use 1 or more", c.Limiter.Burst())
	}
	return nil
}

func (c ConsumerConfig) withDefaults(batches bool) (ConsumerConfig, error) {
	if err := c.check(); err != nil {
		return c, err
	}
	if batches {
		c.Workers, c.BatchSize, c.BatchWait = cmp.Or(c.Workers, 8), capped(cmp.Or(c.BatchSize, 500)), capped(c.BatchWait)
	} else {
		c.Workers, c.BatchSize, c.BatchWait = cmp.Or(c.Workers, 256), 1, 0
	}
	c.Workers = capped(c.Workers)
	c.Order = cmp.Or(c.Order, ByKey)
	c.Buffer = capped(cmp.Or(c.Buffer, max(4096, 4*c.BatchSize)))
	c.BufferBytes = capped(cmp.Or(c.BufferBytes, 64<<20))
	c.MaxAhead = capped(c.MaxAhead)
	c.HandlerTimeout = capped(c.HandlerTimeout)
	c.DrainTimeout = capped(cmp.Or(c.DrainTimeout, 20*time.Second))
	c.Logger = cmp.Or(c.Logger, slog.Default())
	return c, nil
}

// newScheduler needs the defaults to be filled in.
func (c *ConsumerConfig) newScheduler(epoch time.Time) (*schedule.Scheduler, error) {
	latest, err := c.Latest.timing(c.Buffer)
	if err != nil {
		return nil, err
	}
	return schedule.New(schedule.Config{
		Epoch: epoch, Seed: rand.Uint64(), Workers: c.Workers, BatchSize: c.BatchSize, BatchWait: c.BatchWait,
		Buffer: c.Buffer, BufferBytes: c.BufferBytes, MaxAhead: c.MaxAhead,
		Order: c.Order, KeylessUnordered: c.KeylessUnordered, Latest: latest, Limiter: c.Limiter,
		RetryMin: c.RetryMin, RetryMax: c.RetryMax, MaxAttempts: c.MaxAttempts, HasDeadLetter: c.DeadLetter != nil,
		DrainTimeout: c.DrainTimeout,
	}), nil
}
