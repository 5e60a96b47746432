package kafka

import (
	"cmp"
	"log/slog"
	"reflect"
	"strconv"
	"sync/atomic"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kgo"
	"golang.org/x/time/rate"

	"github.com/evenkeel/evenkeel/core/route"
)

// SelectorConfig configures a [Selector]. The zero value is ready to use.
type SelectorConfig struct {
	// Logger is told why messages were refused, at most once a second. The default is slog.Default().
	Logger *slog.Logger
}

// A Selector routes the messages of a kafka-go Writer by their key.
//
// A message whose key the selector refuses is not written. A Balancer cannot
// return an error, so the Writer reports that partition -1 was not found, and the
// cause is logged. Messages with a nil key take turns among the partitions that
// the selector can choose. Under route.CRC32 so do those with an empty key, as
// with kafka-go's CRC32Balancer and librdkafka.
//
// It is safe for concurrent use, and Writers of different topics can share one.
type Selector struct {
	selector route.Selector
	logger   *slog.Logger
	// spreadEmpty makes an empty key count as none.
	spreadEmpty bool
	turn        atomic.Uint64
	refusals    rate.Sometimes
}

var _ kafkago.Balancer = (*Selector)(nil)

// NewSelector returns a kafka-go Balancer that routes with selector.
func NewSelector(selector route.Selector, cfg SelectorConfig) *Selector {
	return &Selector{
		selector:    selector,
		spreadEmpty: reflect.ValueOf(selector).Pointer() == reflect.ValueOf(route.CRC32).Pointer(),
		logger:      cmp.Or(cfg.Logger, slog.Default()),
		refusals:    rate.Sometimes{Interval: time.Second},
	}
}

// Balance implements kafka-go's Balancer.
func (s *Selector) Balance(msg kafkago.Message, partitions ...int) int {
	if index := s.index(msg.Key, len(partitions)); index != noPartition {
		return partitions[index]
	}
	return noPartition
}

const noPartition = -1

func (s *Selector) index(key []byte, partitions int) int {
	if key == nil || s.spreadEmpty && len(key) == 0 {
		// Routing a counter leaves the spread to the selector, so Single keeps its one order.
		key = strconv.AppendUint(nil, s.turn.Add(1), 10)
	}
	index, err := s.selector.Select(key, partitions)
	if err != nil {
		s.refusals.Do(func() { s.logger.Error("kafka: message refused", "error", err) })
		return noPartition
	}
	return index
}

// FranzPartitioner returns a franz-go partitioner that routes as a [Selector] does, for kgo.RecordPartitioner. A record
// whose key the selector refuses fails with an invalid partition, and the cause is logged.
func FranzPartitioner(selector route.Selector, cfg SelectorConfig) kgo.Partitioner {
	s := NewSelector(selector, cfg)
	return kgo.BasicConsistentPartitioner(func(string) func(*kgo.Record, int) int {
		return func(record *kgo.Record, partitions int) int { return s.index(record.Key, partitions) }
	})
}
