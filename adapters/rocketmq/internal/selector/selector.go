// Package selector routes the messages of a stock producer by their sharding key and a fixed layout.
package selector

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/apache/rocketmq-client-go/v2/primitive"
	"golang.org/x/time/rate"

	"github.com/evenkeel/evenkeel/adapters/rocketmq/internal/cluster"
	"github.com/evenkeel/evenkeel/adapters/rocketmq/internal/codec"
	"github.com/evenkeel/evenkeel/core/route"
	"github.com/evenkeel/evenkeel/internal/remoting"
)

// Selector is safe for concurrent use.
type Selector struct {
	selector route.Selector
	layouts  cluster.Layouts
	logger   *slog.Logger

	turn               atomic.Uint64
	refusals, mismatch rate.Sometimes
}

// New returns a Selector that routes with selector.
func New(selector route.Selector, layouts cluster.Layouts, logger *slog.Logger) *Selector {
	return &Selector{
		selector: selector, layouts: layouts, logger: logger,
		refusals: rate.Sometimes{Interval: time.Second}, mismatch: rate.Sometimes{Interval: time.Minute},
	}
}

// ExplainRefusal is an interceptor that replaces the client's error for a refused message with the cause.
func (s *Selector) ExplainRefusal(ctx context.Context, request, reply any, next primitive.Invoker) error {
	err := next(ctx, request, reply)
	if msg, ok := request.(*primitive.Message); ok && err != nil {
		if _, _, cause := s.index(msg); cause != nil {
			return fmt.Errorf("rocketmq: topic %q: %w", msg.Topic, cause)
		}
	}
	return err
}

// Select returns the message's queue. To refuse the message it logs the cause and returns nil.
func (s *Selector) Select(msg *primitive.Message, queues []*primitive.MessageQueue) *primitive.MessageQueue {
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
	if len(queues) != layout.Size() {
		s.mismatch.Do(func() {
			s.logger.Warn("rocketmq: keys keep to the layout", "topic", msg.Topic, "error", layout.Check(routeLayout(queues)))
		})
	}
	var queue *primitive.MessageQueue
	if index != noKeyIndex {
		queue = findRouted(queues, layout, index)
	}
	// Routing a counter leaves the spread to the selector, so Single keeps its one order.
	const spareTries = 64 // a hash, unlike Modulo, does not reach every queue in one round
	for tries := layout.Size() + spareTries; queue == nil && index == noKeyIndex && tries > 0; tries-- {
		next, err := s.selector.Select(strconv.AppendUint(nil, s.turn.Add(1), 10), layout.Size())
		if err != nil {
			return nil, fmt.Errorf("the message has no sharding key: %w", err)
		}
		queue = findRouted(queues, layout, next)
	}
	if queue == nil {
		return nil, errors.Join(errors.New("its queue is not available"), layout.Check(routeLayout(queues)))
	}
	return queue, nil
}

// noKeyIndex stands for the queue of a message that has no key.
const noKeyIndex = -1

// index returns the topic's layout, and the place in it of the message's keys.
func (s *Selector) index(msg *primitive.Message) (*cluster.Layout, int, error) {
	layout := s.layouts.Of(msg.Topic)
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
		next, err := s.selector.Select(key, layout.Size())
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
	return msg.GetProperty(codec.PropertyJavaKey)
}

// shardingKeyIn is shardingKeyOf for encoded properties. The client's decoder would allocate a map for each message.
func shardingKeyIn(properties []byte) (key []byte) {
	for name, value := range remoting.Properties(properties) {
		switch string(name) {
		case codec.PropertyGoKey:
			return value
		case codec.PropertyJavaKey:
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
func findRouted(queues []*primitive.MessageQueue, layout *cluster.Layout, index int) *primitive.MessageQueue {
	want := layout.At(index)
	matches := func(queue *primitive.MessageQueue) bool {
		return queue != nil && queue.QueueId == want.ID && queue.BrokerName == want.Broker
	}
	// While every broker is up, the client's order is the layout's.
	if index >= len(queues) || !matches(queues[index]) {
		if index = slices.IndexFunc(queues, matches); index < 0 {
			return nil
		}
	}
	return queues[index]
}

func routeLayout(queues []*primitive.MessageQueue) map[string]int {
	layout := map[string]int{}
	for _, queue := range queues {
		if queue != nil {
			layout[queue.BrokerName]++
		}
	}
	return layout
}
