// Package orderlytest is a broker in memory, for unit tests of programs that use package orderly.
//
// It has topics, queues and consumer groups that rebalance, and it passes the same conformance suite as the adapters.
// It does no I/O, so it works under testing/synctest, where retries and time-outs take no real time. It keeps every
// message for as long as it lives.
package orderlytest

import (
	"bytes"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/evenkeel/evenkeel/orderly"
)

const maxQueues = 1 << 16

// Broker holds topics and groups. It is safe for concurrent use, and needs no closing. The zero Broker has no topics.
type Broker struct {
	mu      sync.Mutex
	topics  map[string][]*queue
	groups  map[string]*group
	members int // how many have ever joined
}

type queue struct {
	id orderly.Queue
	// messages is only appended to, and a message's index is its offset.
	messages []orderly.Message
	appended signal
}

// NewBroker returns a broker with these topics, of one queue each.
func NewBroker(topics ...string) *Broker {
	b := new(Broker)
	for _, topic := range topics {
		b.createTopic(topic, 1)
	}
	return b
}

// CreateTopic makes a topic with that many queues. It fails if the topic exists.
func (b *Broker) CreateTopic(topic string, queues int) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	switch {
	case queues < 1 || queues > maxQueues:
		return fmt.Errorf("orderlytest: topic %q cannot have %d queues; use 1 to %d", topic, queues, maxQueues)
	case b.topics[topic] != nil:
		return fmt.Errorf("orderlytest: topic %q exists already", topic)
	}
	b.createTopic(topic, queues)
	return nil
}

func (b *Broker) createTopic(topic string, count int) {
	queues := make([]*queue, count)
	for id := range queues {
		queues[id] = &queue{id: orderly.Queue{Topic: topic, ID: id}}
	}
	if b.topics == nil {
		b.topics = map[string][]*queue{}
	}
	b.topics[topic] = queues
}

// Append stores copies of the messages without a Producer, each in the queue that its Topic and Origin.Queue name. If
// one of those does not exist, it stores nothing.
func (b *Broker) Append(msgs ...orderly.Message) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	queues := make([]*queue, len(msgs))
	for i, msg := range msgs {
		var err error
		if queues[i], err = b.queue(msg.Topic, msg.Origin.Queue); err != nil {
			return err
		}
	}
	for i, msg := range cloneAll(msgs) {
		queues[i].append(msg)
	}
	return nil
}

// Messages returns copies of all that the topic holds, queue by queue.
func (b *Broker) Messages(topic string) []orderly.Message {
	b.mu.Lock()
	defer b.mu.Unlock()
	var msgs []orderly.Message
	for _, q := range b.topics[topic] {
		msgs = append(msgs, cloneAll(q.messages)...)
	}
	return msgs
}

func (b *Broker) topic(name string) ([]*queue, error) {
	if queues := b.topics[name]; queues != nil {
		return queues, nil
	}
	return nil, fmt.Errorf("orderlytest: topic %q does not exist; name it in NewBroker or CreateTopic", name)
}

func (b *Broker) queue(topic string, id int) (*queue, error) {
	queues, err := b.topic(topic)
	if err != nil {
		return nil, err
	}
	if id < 0 || id >= len(queues) {
		return nil, fmt.Errorf("orderlytest: topic %q has %d queues, so no queue %d", topic, len(queues), id)
	}
	return queues[id], nil
}

func (q *queue) end() int64 { return int64(len(q.messages)) }

func (q *queue) append(msg orderly.Message) {
	msg.Topic, msg.Origin = q.id.Topic, orderly.Origin{Queue: q.id.ID, Offset: q.end()}
	if msg.Time.IsZero() {
		msg.Time = time.Now()
	}
	q.messages = append(q.messages, msg)
	q.appended.notify()
}

// cloneAll copies what a broker stores of each message.
func cloneAll(msgs []orderly.Message) []orderly.Message {
	msgs = slices.Clone(msgs)
	for i := range msgs {
		msg := &msgs[i]
		msg.Key, msg.Value, msg.Headers = bytes.Clone(msg.Key), bytes.Clone(msg.Value), slices.Clone(msg.Headers)
		for j, h := range msg.Headers {
			msg.Headers[j].Value = bytes.Clone(h.Value)
		}
		msg.Attempt, msg.Envelope = 0, nil
	}
	return msgs
}

// signal wakes all who wait for the next change. The Broker's lock guards it.
type signal struct{ changed chan struct{} }

func (s *signal) next() <-chan struct{} {
	if s.changed == nil {
		s.changed = make(chan struct{})
	}
	return s.changed
}

func (s *signal) notify() {
	if s.changed != nil {
		close(s.changed)
		s.changed = nil
	}
}
