// Package codec turns messages into AMQP publishings, and deliveries into messages. docs/formats.md has the format.
package codec

import (
	"fmt"
	"math/big"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/orderly/driver"
)

const (
	headerKey  = "evenkeel-key"
	headerTime = "evenkeel-time"
	// headerList holds, as names and values in turn, the headers that cannot be plain ones.
	headerList = "evenkeel-headers"
	// headerOrder lists the names of all headers, since a table keeps no order.
	headerOrder = "evenkeel-order"

	// headerReturns is how often a quorum queue has had a message back. Later brokers also set headerAcquired.
	headerReturns, headerAcquired = "x-delivery-count", "x-acquired-count"
	headerDeath                   = "x-death"
)

// reserved are the names, and reservedPrefixes the starts of names, that this package or the broker acts on.
var (
	reserved         = []string{"CC", "BCC", headerDeath, "x-delay", headerKey, headerTime, headerList, headerOrder, headerMoved, headerReturns, headerAcquired}
	reservedPrefixes = []string{"x-first-death-", "x-last-death-", "x-stream-", "x-received-from", "x-shovelled", "x-amqp-1.0-", "x-deduplication-"}
)

// CheckSize refuses what would make the broker close the whole connection: all but the value must fit in one frame.
func CheckSize(msg *driver.Message, frameSize int) error {
	const fixed, perHeader = 256, 15
	size := fixed + len(msg.Key)
	for _, h := range msg.Headers {
		size += perHeader + 2*len(h.Key) + len(h.Value)
	}
	if frameSize > 0 && size > frameSize {
		return fmt.Errorf("rabbit: the key and headers take %d bytes, and must fit in one frame of %d", size, frameSize)
	}
	return nil
}

// Encode reuses table, which the client has written out by the time that a publish returns.
func Encode(msg *driver.Message, table amqp.Table) amqp.Publishing {
	clear(table)
	encodeHeaders(msg.Headers, table)
	table[headerKey] = string(msg.Key)
	p := amqp.Publishing{Headers: table, DeliveryMode: amqp.Persistent, MessageId: msg.ID, Body: msg.Value}
	table[headerTime] = nil // present on all that a Sink sends, even if the time is out of range
	if nanos := msg.Time.UnixNano(); time.Unix(0, nanos).Equal(msg.Time) {
		table[headerTime] = nanos
	}
	if msg.Time.Unix() > 0 {
		p.Timestamp = msg.Time
	}
	return p
}

// encodeHeaders makes a plain header of the first of each name, where the name allows.
func encodeHeaders(headers []driver.Header, table amqp.Table) {
	var list []any
	asDecoded := true // so far the plain ones come first, sorted by name
	for i, h := range headers {
		if _, repeated := table[h.Key]; repeated || !canBePlain(h.Key) {
			list = append(list, h.Key, string(h.Value))
			continue
		}
		asDecoded = asDecoded && len(list) == 0 && (i == 0 || headers[i-1].Key < h.Key)
		if utf8.Valid(h.Value) {
			table[h.Key] = string(h.Value)
		} else {
			table[h.Key] = h.Value // other clients decode a long string as UTF-8
		}
	}
	if len(list) > 0 {
		table[headerList] = list
	}
	if !asDecoded {
		order := make([]any, len(headers))
		for i, h := range headers {
			order[i] = h.Key
		}
		table[headerOrder] = order
	}
}

func canBePlain(name string) bool {
	const longest = 128 // AMQP's limit on a field's name
	return name != "" && len(name) <= longest && utf8.ValidString(name) && !slices.Contains(reserved, name) &&
		!slices.ContainsFunc(reservedPrefixes, func(prefix string) bool { return strings.HasPrefix(name, prefix) })
}

// Decode also reads messages of other publishers. Their headers are sorted by name, as text; tables and arrays are
// left out.
func Decode(d *amqp.Delivery) driver.Message {
	msg := driver.Message{Value: d.Body, Time: d.Timestamp}
	if len(d.Headers) == 0 {
		return msg
	}
	for name, value := range d.Headers {
		switch name {
		case headerKey:
			msg.Key, _ = Text(value)
		case headerTime:
			if nanos, ok := value.(int64); ok {
				msg.Time = time.Unix(0, nanos)
			}
		case headerList, headerOrder, headerReturns, headerAcquired:
		default:
			if value, ok := Text(value); ok {
				msg.Headers = append(msg.Headers, driver.Header{Key: name, Value: value})
			}
		}
	}
	slices.SortFunc(msg.Headers, func(a, b driver.Header) int { return strings.Compare(a.Key, b.Key) })
	list, _ := d.Headers[headerList].([]any)
	for ; len(list) >= 2; list = list[2:] {
		name, _ := list[0].(string)
		value, _ := Text(list[1])
		msg.Headers = append(msg.Headers, driver.Header{Key: name, Value: value})
	}
	if order, ok := d.Headers[headerOrder].([]any); ok {
		msg.Headers = arrange(msg.Headers, order)
	}
	return msg
}

// arrange puts headers in the order of names. Those that it does not name, which the broker may have added, come first.
func arrange(headers []driver.Header, names []any) []driver.Header {
	places := make(map[string][]int, len(names))
	for i, name := range names {
		name, _ := name.(string)
		places[name] = append(places[name], i)
	}
	var arranged []driver.Header
	named := make([]*driver.Header, len(names))
	for i, h := range headers {
		if free := places[h.Key]; len(free) > 0 {
			named[free[0]], places[h.Key] = &headers[i], free[1:]
		} else {
			arranged = append(arranged, h)
		}
	}
	for _, h := range named {
		if h != nil {
			arranged = append(arranged, *h)
		}
	}
	return arranged
}

// DecodeWithID also sets the ID by which copies are dropped. Other publishers may give one id to many messages, so
// theirs is not used. Nor is that of a dead letter, which is no copy if it is sent back.
func DecodeWithID(d *amqp.Delivery) driver.Message {
	msg := Decode(d)
	if _, ours := d.Headers[headerTime]; ours && d.Headers[headerDeath] == nil {
		msg.ID = d.MessageId
	}
	return msg
}

// Returns is how often a message went back to its quorum queue before this delivery.
func Returns(d *amqp.Delivery) int64 {
	if !d.Redelivered {
		return 0
	}
	digits, _ := Text(d.Headers[headerReturns])
	n, _ := strconv.ParseInt(string(digits), 10, 64)
	return max(n, 0)
}

// Text returns a header's value as text, with a number in decimal whatever its type. It fails for a table or an array.
func Text(field any) ([]byte, bool) {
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
		scale := new(big.Int).Exp(big.NewInt(10), big.NewInt(int64(v.Scale)), nil)
		return []byte(new(big.Rat).SetFrac(big.NewInt(int64(v.Value)), scale).FloatString(int(v.Scale))), true
	case float32:
		return strconv.AppendFloat(nil, float64(v), 'f', -1, 32), true
	case float64: // as JavaScript clients send a large integer
		return strconv.AppendFloat(nil, v, 'f', -1, 64), true
	case amqp.Table, []any:
		return nil, false
	default:
		return fmt.Append(nil, v), true
	}
}
