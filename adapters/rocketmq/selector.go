package rocketmq

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"

	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"

	"github.com/evenkeel/evenkeel/adapters/rocketmq/internal/cluster"
	queueselector "github.com/evenkeel/evenkeel/adapters/rocketmq/internal/selector"
	"github.com/evenkeel/evenkeel/core/route"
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
type Selector struct{ inner *queueselector.Selector }

var _ producer.QueueSelector = (*Selector)(nil)

// NewSelector returns a QueueSelector that routes with selector.
func NewSelector(selector route.Selector, cfg SelectorConfig) (*Selector, error) {
	if selector == nil {
		return nil, errors.New("rocketmq: the selector is nil")
	}
	asTyped := func(topic string) (string, error) { return topic, nil }
	layouts, err := cluster.NewLayouts("Layout", cfg.Layout, "Topics", cfg.Topics, asTyped)
	if err != nil {
		return nil, fmt.Errorf("rocketmq: SelectorConfig.%w", err)
	}
	return &Selector{queueselector.New(selector, layouts, cmp.Or(cfg.Logger, slog.Default()))}, nil
}

// Option installs the selector in a producer. Unlike producer.WithQueueSelector
// alone, it makes a send with a bad key or a mixed batch return the cause, where
// the client would claim that the topic has no route.
func (s *Selector) Option() producer.Option {
	return bothOptions(producer.WithQueueSelector(s), producer.WithInterceptor(s.inner.ExplainRefusal))
}

// bothOptions is generic because the client does not export the types its options take.
func bothOptions[Options any](first, second func(Options)) func(Options) {
	return func(options Options) {
		first(options)
		second(options)
	}
}

// Select implements producer.QueueSelector. To refuse a message it logs the
// cause and returns nil, which fails the send.
func (s *Selector) Select(msg *primitive.Message, queues []*primitive.MessageQueue, _ string) *primitive.MessageQueue {
	return s.inner.Select(msg, queues)
}
