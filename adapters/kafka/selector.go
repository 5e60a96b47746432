package kafka

import (
	"cmp"
	"log/slog"
	"strconv"
	"sync/atomic"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"golang.org/x/time/rate"

	"github.com/evenkeel/evenkeel/core/route"
)

// SelectorConfig configures a [Selector]. The zero value is ready to use.
type SelectorConfig struct {
	// Logger hears why messages were refused, at most once a second. The default is slog.Default().
	Logger *slog.Logger
}

// A Selector routes the messages of a kafka-go Writer by their key.
//
// A message whose key the selector refuses is not written. A Balancer cannot
// return an error, so the Writer reports that partition -1 was not found, and the
// cause is logged. Messages with a nil key take turns among the partitions that
// the selector can choose.
//
// It is safe for concurrent use, and Writers of different topics can share one.
type Selector struct {
	selector route.Selector
	logger   *slog.Logger
	turn     atomic.Uint64
	refusals rate.Sometimes
}

var _ kafkago.Balancer = (*Selector)(nil)

// NewSelector returns a kafka-go Balancer that routes with selector.
func NewSelector(selector route.Selector, cfg SelectorConfig) *Selector {
	return &Selector{
		selector: selector,
		logger:   cmp.Or(cfg.Logger, slog.Default()),
		refusals: rate.Sometimes{Interval: time.Second},
	}
}

// Balance implements kafka-go's Balancer.
func (s *Selector) Balance(msg kafkago.Message, partitions ...int) int {
	const noPartition = -1
	key := msg.Key
	if key == nil {
		// Routing a counter leaves the spread to the selector, so Single keeps its one order.
		key = strconv.AppendUint(nil, s.turn.Add(1), 10)
	}
	index, err := s.selector.Select(key, len(partitions))
	if err != nil {
		s.refusals.Do(func() { s.logger.Error("kafka: message refused", "error", err) })
		return noPartition
	}
	return partitions[index]
}
