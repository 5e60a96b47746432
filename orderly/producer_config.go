package orderly

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"github.com/evenkeel/evenkeel/core/route"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// ProducerConfig tunes a [Producer]. The zero value is ready to use.
type ProducerConfig struct {
	// Selector maps a key to a queue. The default is what the broker's Java client uses; see the adapter.
	Selector route.Selector
	// Queues fixes how many queues of a topic are used, so that keys stay put when the topic grows. Otherwise a
	// Producer on Kafka follows the topic's count, and [Consume] keeps each key's order across the change.
	Queues map[string]int
	// KeylessUnordered says that messages with no key need no order. They then go in turn to the queues that are up,
	// and the failure of one holds back no other. By default they count as one key.
	KeylessUnordered bool

	// Buffer is the most messages, and paused keys, that are held before a send waits. A quarter of it is kept
	// for queues whose writes succeed. Default 65,536.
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
	if c.Queues, err = trimQueues(c.Queues); err != nil {
		return c, err
	}
	if c.Selector == nil {
		c.Selector = traits.Selector
	}
	if c.Selector == nil {
		return c, errors.New("orderly: ProducerConfig.Selector is nil, and the sink has no default")
	}
	c.Buffer = cmp.Or(c.Buffer, 1<<16)
	c.BufferBytes = cmp.Or(c.BufferBytes, 64<<20)
	c.Logger = cmp.Or(c.Logger, slog.Default())
	return c, nil
}

func trimQueues(given map[string]int) (map[string]int, error) {
	trimmed := make(map[string]int, len(given))
	for key, count := range given {
		topic := strings.TrimSpace(key)
		switch other := trimmed[topic]; {
		case topic == "":
			return nil, errors.New("orderly: ProducerConfig.Queues has an empty topic name")
		case count < 1:
			return nil, fmt.Errorf("orderly: ProducerConfig.Queues[%q] is %d; it must be at least 1", key, count)
		case other != 0 && other != count:
			return nil, fmt.Errorf("orderly: ProducerConfig.Queues gives topic %q both %d and %d", topic, min(count, other), max(count, other))
		}
		trimmed[topic] = count
	}
	return trimmed, nil
}
