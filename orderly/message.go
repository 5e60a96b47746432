package orderly

import (
	"context"

	"github.com/evenkeel/evenkeel/orderly/driver"
)

// Message is one message, to send or as consumed. A sender sets Topic, Key and Value, and may set Headers and Time. A
// consumed one also has its Attempt, and its place in Origin, as in Origin.Offset. [driver.Message] describes each field.
type Message = driver.Message

// Header is a named value that travels with a message: Key and Value.
type Header = driver.Header

// Origin is a message's place in its topic: Broker (on RocketMQ), Queue and Offset.
type Origin = driver.Origin

// Queue identifies a partition, queue or shard: Topic, Broker (on RocketMQ) and ID.
type Queue = driver.Queue

// Source is where [Consume] reads from. Each adapter has one.
type Source = driver.Source

// Sink is where a [Producer] writes to. Each adapter has one.
type Sink = driver.Sink

// Handler processes one message. It may keep the message's slices, but must not change them. An error or a panic
// means that the same message comes again, before any later one of its key.
type Handler func(context.Context, Message) error
