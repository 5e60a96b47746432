package orderly

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// Order says which messages must be handled one after another.
type Order = driver.Order

const (
	// ByKey keeps the order of each key within its queue. Messages with no key keep queue order among themselves.
	ByKey = driver.ByKey
	// ByQueue keeps the order of each queue.
	ByQueue = driver.ByQueue
	// Unordered handles any messages at once.
	Unordered = driver.Unordered
)

// ConsumerConfig tunes [Consume]. The zero value is ready to use.
type ConsumerConfig struct {
	// Workers is the most handlers that run at once. Default 256.
	Workers int
	// Buffer is the most messages that are held, in equal shares per queue; a share is at least one message. Up to
	// Workers more are let in while handlers are free for them. Default 4,096. On RabbitMQ the prefetch applies instead.
	Buffer int
	// BufferBytes bounds the messages that wait for a handler in the same way, by size. Default 64 MiB.
	BufferBytes int
	// MaxAhead is how many messages of a queue may be read past its saved position, which bounds what a crash behind a
	// stuck key replays. Default 100,000, or Buffer if that is more.
	MaxAhead int

	// Order defaults to ByKey.
	Order Order
	// Latest, if set, skips every message that a newer one of its key supersedes. It needs ByKey.
	Latest *LatestConfig

	// RetryMin and RetryMax bound the wait before a failed message is tried again. Defaults 100 ms and 10 s.
	RetryMin, RetryMax time.Duration
	// MaxAttempts is how often the handler may fail before the message goes to DeadLetter. Default: no limit.
	MaxAttempts int
	// DeadLetter stores a message that has used up MaxAttempts; see [Producer.DeadLetter]. It is retried until it
	// returns nil, and then the key goes on. Set both fields or neither.
	DeadLetter func(ctx context.Context, msg Message, cause error) error
	// HandlerTimeout ends the context of a call that takes this long. The key still waits for the call to return, and
	// what it returns counts. Default: none.
	HandlerTimeout time.Duration

	// DrainTimeout is how long a stop or a rebalance waits for handlers before it cancels them. Default 20 s.
	DrainTimeout time.Duration

	// Logger defaults to slog.Default().
	Logger *slog.Logger
	// Monitor, if set, can be asked for the consumer's state while it runs.
	Monitor *Monitor
}

func (c ConsumerConfig) withDefaults() (ConsumerConfig, error) {
	err := errors.Join(
		notNegative("ConsumerConfig.Workers", c.Workers),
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
		return c, err
	case c.Order < 0 || c.Order > Unordered:
		return c, fmt.Errorf("orderly: ConsumerConfig.Order is %d; use ByKey, ByQueue or Unordered", c.Order)
	case c.MaxAttempts > 0 && c.DeadLetter == nil:
		return c, errors.New("orderly: ConsumerConfig.MaxAttempts needs DeadLetter, or the message would be lost")
	case c.MaxAttempts == 0 && c.DeadLetter != nil:
		return c, errors.New("orderly: ConsumerConfig.DeadLetter needs MaxAttempts, or it would never be called")
	}
	c.Order = cmp.Or(c.Order, ByKey)
	c.Workers = cmp.Or(c.Workers, 256)
	c.Buffer = cmp.Or(c.Buffer, 4096)
	c.BufferBytes = cmp.Or(c.BufferBytes, 64<<20)
	c.MaxAhead = cmp.Or(c.MaxAhead, max(100_000, c.Buffer))
	c.DrainTimeout = cmp.Or(c.DrainTimeout, 20*time.Second)
	c.Logger = cmp.Or(c.Logger, slog.Default())
	return c, nil
}

func notNegative[T int | time.Duration](field string, value T) error {
	if value < 0 {
		return fmt.Errorf("orderly: %s is %v; it must not be negative", field, value)
	}
	return nil
}

// fillRetryBounds lets a default yield to the bound that was set.
func fillRetryBounds(config string, shortest, longest *time.Duration) error {
	if err := errors.Join(notNegative(config+".RetryMin", *shortest), notNegative(config+".RetryMax", *longest)); err != nil {
		return err
	}
	*longest = cmp.Or(*longest, max(retry.DefaultMax, *shortest))
	*shortest = cmp.Or(*shortest, min(retry.DefaultMin, *longest))
	if *shortest > *longest {
		return fmt.Errorf("orderly: %s.RetryMin (%v) is above RetryMax (%v)", config, *shortest, *longest)
	}
	return nil
}
