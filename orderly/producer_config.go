package orderly

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"time"

	"github.com/evenkeel/evenkeel/core/route"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// ProducerConfig tunes a [Producer]. The zero value is ready to use.
type ProducerConfig struct {
	// Selector maps a key to a queue. The default is what the broker's Java client uses; see the adapter.
	Selector route.Selector
	// Queues fixes how many queues of a topic are used, so that keys stay put when the topic grows. For other topics
	// the count at first sight holds for the life of the Producer.
	Queues map[string]int

	// Buffer is the most messages, and paused keys, that are held before a send waits. Default 65,536.
	Buffer int
	// BufferBytes is the same by size; the last message let in may pass it. Default 64 MiB.
	BufferBytes int

	// RetryMin and RetryMax bound the wait before a failed write is tried again. Defaults 100 ms and 10 s.
	RetryMin, RetryMax time.Duration

	// Logger defaults to slog.Default().
	Logger *slog.Logger
}

func (c ProducerConfig) withDefaults(traits driver.Traits) (ProducerConfig, error) {
	err := errors.Join(
		notNegative("ProducerConfig.Buffer", c.Buffer),
		notNegative("ProducerConfig.BufferBytes", c.BufferBytes),
		fillRetryBounds("ProducerConfig", &c.RetryMin, &c.RetryMax),
	)
	if err != nil {
		return c, err
	}
	for topic, n := range c.Queues {
		if n < 1 {
			return c, fmt.Errorf("orderly: ProducerConfig.Queues[%q] is %d; it must be at least 1", topic, n)
		}
	}
	if c.Selector == nil {
		c.Selector = traits.Selector
	}
	if c.Selector == nil {
		return c, errors.New("orderly: ProducerConfig.Selector is nil, and the sink has no default")
	}
	c.Queues = maps.Clone(c.Queues)
	c.Buffer = cmp.Or(c.Buffer, 1<<16)
	c.BufferBytes = cmp.Or(c.BufferBytes, 64<<20)
	c.Logger = cmp.Or(c.Logger, slog.Default())
	return c, nil
}
