package rocketmq

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"
	"golang.org/x/time/rate"

	"github.com/evenkeel/evenkeel/core/route"
	"github.com/evenkeel/evenkeel/internal/remoting"
)

// SelectorConfig configures a [Selector]. It needs Layout, Topics or both.
type SelectorConfig struct {
	// Layout holds for every topic that Topics does not list.
	Layout Layout
	// Topics gives single topics a layout of their own. Under a namespace,
	// topics are named "<namespace>%<topic>".
	Topics map[string]Layout
	// Logger hears of refused messages, and of routes that differ from their
	// layout. The default is slog.Default().
	Logger *slog.Logger
}

// A Selector routes the messages of a rocketmq-client-go producer by their
// sharding key. A key's queue depends on the layout alone: while its broker is
// down, sending fails and the key does not move. A batch goes where its keys
// belong, and is refused if they belong to different queues.
//
// A message whose Queue is set goes there. Messages with no key take turns
// among the live queues that the selector can choose.
//
// It is safe for concurrent use.
type Selector struct {
	selector route.Selector
	layout   *queueLayout // nil if only listed topics can be routed
	topics   map[string]*queueLayout
	logger   *slog.Logger

	turn               atomic.Uint64
	refusals, mismatch rate.Sometimes
}

var _ producer.QueueSelector = (*Selector)(nil)

// NewSelector returns a QueueSelector that routes with selector.
func NewSelector(selector route.Selector, cfg SelectorConfig) (*Selector, error) {
	if selector == nil {
		return nil, errors.New("rocketmq: the selector is nil")
	}
	s := &Selector{
		selector: selector,
		topics:   make(map[string]*queueLayout, len(cfg.Topics)),
		logger:   cmp.Or(cfg.Logger, slog.Default()),
		refusals: rate.Sometimes{Interval: time.Second},
		mismatch: rate.Sometimes{Interval: time.Minute},
	}
	var err error
	if len(cfg.Layout) > 0 || len(cfg.Topics) == 0 {
		if s.layout, err = newQueueLayout(cfg.Layout); err != nil {
			return nil, fmt.Errorf("rocketmq: SelectorConfig.Layout: %w", err)
		}
	}
	for topic, layout := range cfg.Topics {
		if s.topics[strings.TrimSpace(topic)], err = newQueueLayout(layout); err != nil {
			return nil, fmt.Errorf("rocketmq: SelectorConfig.Topics[%q]: %w", topic, err)
		}
	}
	return s, nil
}

// Option installs the selector in a producer. Unlike producer.WithQueueSelector
// alone, it makes a send with a bad key or a mixed batch return the cause, where
// the client would claim that the topic has no route.
func (s *Selector) Option() producer.Option {
	return bothOptions(producer.WithQueueSelector(s), producer.WithInterceptor(s.explain))
}

// bothOptions is generic because the client does not export the types its options take.
func bothOptions[Options any](first, second func(Options)) func(Options) {
	return func(options Options) {
		first(options)
		second(options)
	}
}

func (s *Selector) explain(ctx context.Context, request, reply any, next primitive.Invoker) error {
	err := next(ctx, request, reply)
	if msg, ok := request.(*primitive.Message); ok && err != nil {
		if _, _, cause := s.index(msg); cause != nil {
			return fmt.Errorf("rocketmq: topic %q: %w", msg.Topic, cause)
		}
	}
	return err
}

// Select implements producer.QueueSelector. To refuse a message it logs the
// cause and returns nil, which fails the send.
func (s *Selector) Select(msg *primitive.Message, queues []*primitive.MessageQueue, _ string) *primitive.MessageQueue {
	if msg == nil {
		return nil
	}
	queue, err := s.choose(msg, queues)
	if err != nil {
		s.refusals.Do(func() { s.logger.Error("rocketmq: message refused", "topic", msg.Topic, "error", err) })
	}
	return queue
}

func (s *Selector) choose(msg *primitive.Message, queues []*primitive.MessageQueue) (*primitive.MessageQueue, error) {
	layout, index, err := s.index(msg)
	if err != nil {
		return nil, err
	}
	if msg.Queue != nil {
		return msg.Queue, nil
	}
	if len(queues) != layout.size() {
		s.mismatch.Do(func() {
			s.logger.Warn("rocketmq: keys keep to the layout", "topic", msg.Topic, "error", layout.check(routeLayout(queues)))
		})
	}
	var queue *primitive.MessageQueue
	if index != noKeyIndex {
		queue = findRouted(queues, layout, index)
	}
	// Routing a counter leaves the spread to the selector, so Single keeps its one order.
	const spareTries = 64 // a hash, unlike Modulo, does not reach every queue in one round
	for tries := layout.size() + spareTries; queue == nil && index == noKeyIndex && tries > 0; tries-- {
		next, err := s.selector.Select(strconv.AppendUint(nil, s.turn.Add(1), 10), layout.size())
		if err != nil {
			return nil, fmt.Errorf("the message has no sharding key: %w", err)
		}
		queue = findRouted(queues, layout, next)
	}
	if queue == nil {
		return nil, errors.Join(errors.New("its queue is not available"), layout.check(routeLayout(queues)))
	}
	return queue, nil
}

// noKeyIndex stands for the queue of a message that has no key.
const noKeyIndex = -1

// index returns the topic's layout, and the place in it of the message's keys.
func (s *Selector) index(msg *primitive.Message) (*queueLayout, int, error) {
	layout := cmp.Or(s.topics[msg.Topic], s.layout)
	if layout == nil {
		return nil, 0, errors.New("the topic is not in SelectorConfig.Topics, and SelectorConfig.Layout is empty")
	}
	keys := [][]byte{[]byte(shardingKeyOf(msg))}
	if msg.Batch {
		var err error
		if keys, err = batchKeys(msg.Body); err != nil {
			return nil, 0, err
		}
	}
	index, previous := noKeyIndex, []byte(nil)
	for _, key := range keys {
		if len(key) == 0 || bytes.Equal(key, previous) {
			continue
		}
		next, err := s.selector.Select(key, layout.size())
		if err != nil {
			return nil, 0, err
		}
		if index != noKeyIndex && next != index {
			return nil, 0, fmt.Errorf("a batch goes to one queue, but its keys %.64q and %.64q belong to different ones", previous, key)
		}
		index, previous = next, key
	}
	return layout, index, nil
}

// shardingKeyOf also reads the Java client's property, which a forwarded message may carry.
func shardingKeyOf(msg *primitive.Message) string {
	if key := msg.GetShardingKey(); key != "" {
		return key
	}
	return msg.GetProperty(propertyJavaKey)
}

// shardingKeyIn is shardingKeyOf for encoded properties. The client's decoder would allocate a map for each message.
func shardingKeyIn(properties []byte) (key []byte) {
	for name, value := range remoting.Properties(properties) {
		switch string(name) {
		case primitive.PropertyShardingKey:
			return value
		case propertyJavaKey:
			key = value
		}
	}
	return key
}

// batchKeys recovers the keys of a batch, which reaches a selector already encoded.
func batchKeys(batch []byte) ([][]byte, error) {
	var keys [][]byte
	for len(batch) > 0 {
		_, properties, rest, whole := remoting.CutEntry(batch)
		if !whole {
			return nil, errors.New("the message is marked as a batch, but its body is not one")
		}
		keys, batch = append(keys, shardingKeyIn(properties)), rest
	}
	return keys, nil
}

// findRouted returns the client's entry for a queue of the layout, or nil.
func findRouted(queues []*primitive.MessageQueue, layout *queueLayout, index int) *primitive.MessageQueue {
	want := layout.at(index)
	matches := func(queue *primitive.MessageQueue) bool {
		return queue != nil && queue.QueueId == want.id && queue.BrokerName == want.broker
	}
	// While every broker is up, the client's order is the layout's.
	if index >= len(queues) || !matches(queues[index]) {
		if index = slices.IndexFunc(queues, matches); index < 0 {
			return nil
		}
	}
	return queues[index]
}

func routeLayout(queues []*primitive.MessageQueue) Layout {
	layout := Layout{}
	for _, queue := range queues {
		if queue != nil {
			layout[queue.BrokerName]++
		}
	}
	return layout
}
