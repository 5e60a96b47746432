package orderly

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"unicode"
)

// The headers that [Producer.DeadLetter] adds. Their values are text.
const (
	// HeaderDeadQueue is where the message was read, as [Queue.String] gives it.
	HeaderDeadQueue = "evenkeel-dead-queue"
	// HeaderDeadOffset is its offset there.
	HeaderDeadOffset = "evenkeel-dead-offset"
	// HeaderDeadAttempts is how often the handler failed.
	HeaderDeadAttempts = "evenkeel-dead-attempts"
	// HeaderDeadError is the last error, cut to 1,024 characters, with a space for each control character.
	HeaderDeadError = "evenkeel-dead-error"
)

// DeadLetter returns a ConsumerConfig.DeadLetter that sends each message to topic, with its key, value and headers,
// and with headers that say where it came from and why. A message that would be too large with those goes without.
func (p *Producer) DeadLetter(topic string) func(context.Context, Message, error) error {
	return func(ctx context.Context, msg Message, cause error) error {
		added := []Header{
			{Key: HeaderDeadQueue, Value: []byte(msg.Queue().String())},
			{Key: HeaderDeadOffset, Value: strconv.AppendInt(nil, msg.Origin.Offset, 10)},
			{Key: HeaderDeadAttempts, Value: strconv.AppendInt(nil, int64(msg.Attempt), 10)},
			{Key: HeaderDeadError, Value: printable(cause)},
		}
		// A message that is replayed from a dead-letter topic and fails again has the headers already.
		kept := slices.DeleteFunc(slices.Clone(msg.Headers), func(h Header) bool {
			return slices.ContainsFunc(added, func(a Header) bool { return a.Key == h.Key })
		})
		// Kafka's retention goes by the message's time, so an old one's letter could be deleted at once.
		letter := Message{Topic: topic, Key: msg.Key, Value: msg.Value, Headers: append(kept, added...)}
		err := p.Send(ctx, letter)
		if errors.Is(err, ErrTooLarge) {
			letter.Headers = kept
			return p.Send(ctx, letter)
		}
		return err
	}
}

// printable makes an error's text safe for a header on any broker: RocketMQ uses control characters as separators.
func printable(err error) []byte {
	return bytes.Map(func(r rune) rune {
		if unicode.IsControl(r) {
			return ' '
		}
		return r
	}, fmt.Appendf(nil, "%.1024s", cmp.Or(err.Error(), "no message")))
}
