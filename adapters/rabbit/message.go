package rabbit

import (
	"fmt"
	"slices"
	"strings"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/orderly"
)

// The AMQP headers of a message. A table keeps neither order nor repeated names, and the broker acts on some names,
// such as CC, so the user's headers travel in a list of names and values.
const (
	headerKey  = "evenkeel-key"
	headerTime = "evenkeel-time"
	headerList = "evenkeel-headers"
)

// propertiesSize bounds the frame that holds all of a message but its value.
func propertiesSize(msg *orderly.Message) int {
	const fixed, perHeader = 256, 10
	size := fixed + len(msg.Key)
	for _, h := range msg.Headers {
		size += perHeader + len(h.Key) + len(h.Value)
	}
	return size
}

// checkProperties refuses what would make the broker close the whole connection.
func checkProperties(msg *orderly.Message, frameSize int) error {
	if size := propertiesSize(msg); frameSize > 0 && size > frameSize {
		return fmt.Errorf("rabbit: the key and headers take %d bytes, and must fit in one frame of %d", size, frameSize)
	}
	return nil
}

// encode reuses table, which the client has written out by the time that a publish returns.
func encode(msg *orderly.Message, table amqp.Table) amqp.Publishing {
	clear(table)
	table[headerKey] = string(msg.Key)
	p := amqp.Publishing{Headers: table, DeliveryMode: amqp.Persistent, MessageId: msg.ID, Body: msg.Value}
	table[headerTime] = nil // present on all that a Sink sends, even if the time is out of range
	if nanos := msg.Time.UnixNano(); time.Unix(0, nanos).Equal(msg.Time) {
		table[headerTime] = nanos
	}
	if msg.Time.Unix() > 0 {
		p.Timestamp = msg.Time
	}
	if len(msg.Headers) > 0 {
		list := make([]any, 0, 2*len(msg.Headers))
		for _, h := range msg.Headers {
			list = append(list, h.Key, string(h.Value))
		}
		table[headerList] = list
	}
	return p
}

// decode also reads messages of other publishers. Their headers come first, sorted by name and as text; tables and
// lists are left out.
func decode(d *amqp.Delivery) orderly.Message {
	msg := orderly.Message{Value: d.Body, Time: d.Timestamp}
	for name, value := range d.Headers {
		switch name {
		case headerKey:
			msg.Key, _ = text(value)
		case headerTime:
			if nanos, ok := value.(int64); ok {
				msg.Time = time.Unix(0, nanos)
			}
		case headerList, headerReturns, headerAcquired:
		default:
			if value, ok := text(value); ok {
				msg.Headers = append(msg.Headers, orderly.Header{Key: name, Value: value})
			}
		}
	}
	slices.SortFunc(msg.Headers, func(a, b orderly.Header) int { return strings.Compare(a.Key, b.Key) })
	list, _ := d.Headers[headerList].([]any)
	for ; len(list) >= 2; list = list[2:] {
		name, _ := list[0].(string)
		value, _ := text(list[1])
		msg.Headers = append(msg.Headers, orderly.Header{Key: name, Value: value})
	}
	return msg
}

// decodeShard also sets the ID by which copies are dropped. Other publishers may give one id to many messages, so
// theirs is not used.
func decodeShard(d *amqp.Delivery) orderly.Message {
	msg := decode(d)
	if _, ours := d.Headers[headerTime]; ours {
		msg.ID = d.MessageId
	}
	return msg
}

func text(field any) ([]byte, bool) {
	switch v := field.(type) {
	case string:
		return []byte(v), true
	case []byte:
		return v, true
	case nil:
		return nil, true
	case time.Time:
		return v.UTC().AppendFormat(nil, time.RFC3339), true
	case amqp.Decimal:
		return fmt.Appendf(nil, "%de-%d", v.Value, v.Scale), true
	case amqp.Table, []any:
		return nil, false
	default:
		return fmt.Append(nil, v), true
	}
}
