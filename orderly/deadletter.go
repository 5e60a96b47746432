package orderly

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
)

// The headers that [Producer.DeadLetter] adds. Their values are text. The first four describe the message as it was
// first read, and stay as they are when a dead letter fails again.
const (
	// HeaderDeadQueue is where the message was read, as [Queue.String] gives it.
	HeaderDeadQueue = "evenkeel-dead-queue"
	// HeaderDeadOffset is its offset there.
	HeaderDeadOffset = "evenkeel-dead-offset"
	// HeaderDeadBroker is its Origin.Broker, if it has one.
	HeaderDeadBroker = "evenkeel-dead-broker"
	// HeaderDeadTime is its Time, as in RFC 3339.
	HeaderDeadTime = "evenkeel-dead-time"
	// HeaderDeadAttempts is how often the handler failed.
	HeaderDeadAttempts = "evenkeel-dead-attempts"
	// HeaderDeadError is the last error, cut to 1,024 characters, with a space for each control character.
	HeaderDeadError = "evenkeel-dead-error"
)

var deadHeaders = []string{HeaderDeadQueue, HeaderDeadOffset, HeaderDeadBroker, HeaderDeadTime, HeaderDeadAttempts, HeaderDeadError}

// DeadLetter returns a ConsumerConfig.DeadLetter that sends each message to topic, with its key, value and headers,
// and with headers that say where it came from and why. A message that would be too large with those goes without.
//
// The function refuses a message that was read from topic, which would go round for ever. Its key then waits.
func (p *Producer) DeadLetter(topic string) func(context.Context, Message, error) error {
	if topic = strings.TrimSpace(topic); topic == "" {
		err := errors.New("orderly: Producer.DeadLetter was given an empty topic name")
		p.cfg.Logger.Error("orderly: no dead letter can be stored", "error", err)
		return func(context.Context, Message, error) error { return err }
	}
	return func(ctx context.Context, msg Message, cause error) (err error) {
		if msg.Topic == topic {
			return fmt.Errorf("orderly: the dead-letter topic %q is the one being consumed; name another", topic)
		}
		own := withoutHeaders(msg.Headers, deadHeaders...)
		withOrigin := slices.Concat(own, originHeaders(msg))
		withCause := slices.Concat(withOrigin, []Header{
			{Key: HeaderDeadAttempts, Value: strconv.AppendInt(nil, int64(msg.Attempt), 10)},
			{Key: HeaderDeadError, Value: printable(cause)},
		})
		for _, headers := range [][]Header{withCause, withOrigin, own} {
			// The letter gets a new time: Kafka's retention goes by it, and could delete an old one at once.
			err = p.sendLetter(ctx, Message{Topic: topic, Key: msg.Key, Value: msg.Value, Headers: headers})
			if !errors.Is(err, ErrTooLarge) {
				break
			}
		}
		return err
	}
}

const letterTimeout = 10 * time.Second

// sendLetter is a Send that does not wait out an outage. Failing frees the worker, and shows the cause in the Monitor.
func (p *Producer) sendLetter(ctx context.Context, letter Message) error {
	timed, cancel := context.WithTimeout(ctx, letterTimeout)
	defer cancel()
	c := newSendCall(1)
	p.submit(timed, c, []Message{letter})
	select {
	case <-c.done:
		return c.err()
	case <-timed.Done():
	}
	// Give up only after a write has failed, and before the next. A letter cannot be withdrawn during one, so each that
	// was given up then would be stored in the end.
	p.mu.Lock()
	for q := c.firstQueue; c.open > 0 && ctx.Err() == nil && (q.InFlight() || !q.Failing()); {
		p.unlockedWait(ctx, p.nextChange(), time.After(time.Second))
	}
	p.mu.Unlock()
	p.withdraw(c, contextError(timed))
	return c.err()
}

func originHeaders(msg Message) []Header {
	if first, ok := restore(msg); ok {
		// A letter that did not record its message's time must not pass its own off as that.
		if _, ok := msg.Header(HeaderDeadTime); !ok {
			first.Time = time.Time{}
		}
		msg = first
	}
	headers := []Header{
		{Key: HeaderDeadQueue, Value: []byte(msg.Queue().String())},
		{Key: HeaderDeadOffset, Value: strconv.AppendInt(nil, msg.Origin.Offset, 10)},
	}
	if msg.Origin.Broker != "" {
		headers = append(headers, Header{Key: HeaderDeadBroker, Value: []byte(msg.Origin.Broker)})
	}
	if !msg.Time.IsZero() {
		headers = append(headers, Header{Key: HeaderDeadTime, Value: msg.Time.UTC().AppendFormat(nil, time.RFC3339Nano)})
	}
	return headers
}

// Redrive wraps a handler for consuming a dead-letter topic. The handler gets each message as it first was: with its
// Topic, Origin and Time, and without the dead letter's headers. One that lacks those headers is passed as it is.
//
// Nothing is published again, so other groups see nothing. The message is older than those of its key that were handled
// after it was given up.
func Redrive(handle Handler) Handler {
	if handle == nil {
		return nil
	}
	return func(ctx context.Context, letter Message) error {
		msg, _ := restore(letter)
		return handle(ctx, msg)
	}
}

// restore returns the message that a dead letter holds, or else its argument and false.
func restore(letter Message) (Message, bool) {
	text := func(key string) string {
		value, _ := letter.Header(key)
		return string(value)
	}
	place := text(HeaderDeadQueue)
	slash := strings.LastIndexByte(place, '/')
	queue, queueErr := strconv.Atoi(place[slash+1:])
	offset, offsetErr := strconv.ParseInt(text(HeaderDeadOffset), 10, 64)
	if slash < 1 || queueErr != nil || offsetErr != nil {
		return letter, false
	}
	msg := letter
	msg.Topic, msg.Origin = place[:slash], Origin{Broker: text(HeaderDeadBroker), Queue: queue, Offset: offset}
	if msg.Origin.Broker != "" {
		msg.Topic = strings.TrimSuffix(msg.Topic, "/"+msg.Origin.Broker)
	} else if letter.Origin.Broker != "" && text(HeaderDeadTime) == "" {
		// A letter of format 1 on RocketMQ, where no topic has a slash.
		msg.Topic, msg.Origin.Broker, _ = strings.Cut(msg.Topic, "/")
	}
	if at, err := time.Parse(time.RFC3339Nano, text(HeaderDeadTime)); err == nil {
		msg.Time = at
	}
	msg.Headers = withoutHeaders(letter.Headers, deadHeaders...)
	return msg, true
}

func withoutHeaders(headers []Header, keys ...string) (kept []Header) {
	for _, h := range headers {
		if !slices.Contains(keys, h.Key) {
			kept = append(kept, h)
		}
	}
	return kept
}

// printable makes an error's text safe for a header on any broker: RocketMQ uses control characters as separators.
func printable(err error) []byte {
	return bytes.Map(func(r rune) rune {
		if unicode.IsControl(r) {
			return ' '
		}
		return r
	}, []byte(cmp.Or(fmt.Sprintf("%.1024v", err), "no message")))
}
