package driver

import (
	"slices"
	"strconv"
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
	// Envelope is what else the broker delivered with a consumed message, or nil. A Producer ignores it.
	Envelope Envelope
}

// Envelope is a broker's own record of a consumed message. Its adapter has functions that read the rest of it.
type Envelope interface {
	// MessageID returns the id that the sender gave the message, whichever client that was, or "".
	MessageID() string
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

// Header returns the value of the last header named key.
func (m Message) Header(key string) (value []byte, found bool) {
	for _, h := range slices.Backward(m.Headers) {
		if h.Key == key {
			return h.Value, true
		}
	}
	return nil, false
}

// Queue returns the queue that a consumed message was read from.
func (m Message) Queue() Queue { return Queue{m.Topic, m.Origin.Broker, m.Origin.Queue} }

// Size returns what the message counts against a limit in bytes: its key, value and headers.
func Size(m *Message) int {
	n := len(m.Key) + len(m.Value)
	for _, h := range m.Headers {
		n += len(h.Key) + len(h.Value)
	}
	return n
}

// Queue identifies a partition, queue or shard. Broker is as in [Origin].
type Queue struct {
	Topic, Broker string
	ID            int
}

// String returns "topic/id" or "topic/broker/id".
func (q Queue) String() string {
	if q.Broker == "" {
		return q.Topic + "/" + strconv.Itoa(q.ID)
	}
	return q.Topic + "/" + q.Broker + "/" + strconv.Itoa(q.ID)
}

// Order says which messages must be handled one after another. Package orderly documents the values.
type Order int

// The zero Order means that the user chose none.
const (
	ByKey Order = iota + 1
	ByQueue
	Unordered
)
