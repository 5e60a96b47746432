package driver

import (
	"context"

	"github.com/evenkeel/evenkeel/core/route"
)

// Sink is the sending side of an adapter. It makes single attempts; the Producer batches, orders and retries.
type Sink interface {
	// Traits describes the sink. It is called once per Producer.
	Traits() Traits

	// Queues returns how many queues the topic has now. A Producer asks every two seconds while it sends to the topic.
	// If the count falls, it routes by the new one, so a write to
	// a queue that is gone should be a [Retry]. An error is final, unless it is a *[SinkError] whose Remedy is [Retry].
	Queues(ctx context.Context, topic string) (int, error)

	// Writer returns what one Producer stores one queue's batches with. It does no I/O, and the result needs no closing.
	Writer(topic string, queue int) Writer
}

// Writer tries once to store a batch, in order, and returns what failed: nothing means that the broker has given its
// strongest acknowledgement for all of it. It returns promptly when ctx ends, times out by itself, and neither keeps
// nor changes the batch. Calls of one Writer never overlap; those of different Writers do.
type Writer func(ctx context.Context, batch Batch) []SinkError

// Traits are the facts about a broker that a Producer needs.
type Traits struct {
	// Selector is the default for ProducerConfig.Selector.
	Selector route.Selector
	// MessageBytes is the most that one message's key, value and headers may add up to.
	MessageBytes int
	// BatchMessages and BatchBytes bound a batch. A message that is larger than BatchBytes goes alone.
	BatchMessages, BatchBytes int
	// OnePerKey keeps two messages of a key out of one batch. A sink needs it if a batch can fail in part.
	OnePerKey bool
	// NeedsID has Message.ID set, to at most 40 letters, digits and dashes, and the same on every attempt. A sink needs
	// it if a retry can store a copy.
	NeedsID bool
	// Check, if set, returns why the broker could not store the message as it is. Such a message fails alone.
	Check func(Message) error
	// CheckPin, if set, returns why using only so many of a topic's queues would not keep its keys in place.
	CheckPin func(topic string, queues int) error
}

// Batch is messages for one queue.
type Batch struct {
	Messages []Message
	// Again says that an earlier attempt may have stored these messages. Those that did not fail have been taken out;
	// otherwise the batch is just as it was.
	Again bool
}

// SinkError is a failed attempt to store some messages.
type SinkError struct {
	Err error
	// Indexes lists the messages of the batch that failed. Nil means all.
	Indexes []int
	// MaybeStored is false only if this attempt is sure to have stored none of them.
	MaybeStored bool
	Remedy      Remedy
}

// Error returns the cause's text.
func (e *SinkError) Error() string { return e.Err.Error() }

// Unwrap returns the cause.
func (e *SinkError) Unwrap() error { return e.Err }

// Remedy is what a Producer does about a [SinkError].
type Remedy int

const (
	// GiveUp fails the messages.
	GiveUp Remedy = iota
	// Retry writes them again, after a back-off.
	Retry
	// Split writes them again in smaller batches, because the whole batch was refused for its size or for one of its
	// messages. A message that is refused alone fails.
	Split
)
