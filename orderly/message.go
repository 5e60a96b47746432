package orderly

import (
	"context"
	"slices"
	"time"
)

// Message is one message, to send or as consumed.
type Message struct {
	Topic string
	// Key chooses the queue and is the unit of order. Messages with an empty key count as one key.
	Key     []byte
	Value   []byte
	Headers []Header
	// Time is when the message was made. A Producer sets a zero Time to when it first tries to write the message.
	Time time.Time

	// ID names one send, so that a copy stored by a retry can be recognised. A Producer overwrites it, and it is empty
	// on Kafka, which stores no copies.
	ID string
	// Origin is where a consumed message was read. A Producer ignores it.
	Origin Origin
	// Attempt counts this owner's calls of the handler for this message, from 1. A Producer ignores it.
	Attempt int
}

// Header is a named value that travels with a message.
type Header struct {
	Key   string
	Value []byte
}

// Origin is a message's place in its topic.
type Origin struct {
	// Broker is the broker's name on RocketMQ, where each broker numbers its own queues. Elsewhere it is empty.
	Broker string
	// Queue is the Kafka partition, the RocketMQ queue or the RabbitMQ shard.
	Queue int
	// Offset rises along the queue. On RabbitMQ it is the delivery tag, which starts again with each channel.
	Offset int64
}

// Handler processes one message. It may keep the message's slices, but must not change them. An error or a panic
// means that the same message comes again, before any later one of its key.
type Handler func(context.Context, Message) error

// Header returns the value of the last header named key.
func (m Message) Header(key string) (value []byte, found bool) {
	for _, h := range slices.Backward(m.Headers) {
		if h.Key == key {
			return h.Value, true
		}
	}
	return nil, false
}

// size is what the message counts against a limit in bytes.
func (m *Message) size() int {
	n := len(m.Key) + len(m.Value)
	for _, h := range m.Headers {
		n += len(h.Key) + len(h.Value)
	}
	return n
}

func (m *Message) queue() Queue { return Queue{m.Topic, m.Origin.Broker, m.Origin.Queue} }
