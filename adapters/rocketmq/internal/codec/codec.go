// Package codec turns messages into RocketMQ's properties and back. docs/formats.md describes them.
package codec

import (
	"bytes"
	"encoding/base64"
	"fmt"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/evenkeel/evenkeel/internal/remoting"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// Properties that other clients know too.
const (
	PropertyTag     = "TAGS"
	PropertyGoKey   = "SHARDING_KEY"
	PropertyJavaKey = "__SHARDINGKEY"

	propertyID         = "UNIQ_KEY"
	propertyRetryTopic = "RETRY_TOPIC"
)

const (
	// propertyBorn repeats the time of birth that a Sink gave. Only where the two agree is propertyID ours: other
	// clients' ids can repeat, and a program that sends a message on keeps its properties but not that time.
	propertyBorn = "EVENKEEL_BORN"
	// propertyTime is Message.Time where it differs from the time of birth, of which a batch has only one.
	propertyTime = "EVENKEEL_TIME"
	// propertyAgain says that an earlier attempt may have stored the message too.
	propertyAgain = "EVENKEEL_AGAIN"
	// propertyRawKey says that the sharding key is in base64.
	propertyRawKey = "EVENKEEL_KEY64"
	// propertyRawHeader and a number name a header that a property cannot hold, as "base64(name):base64(value)".
	propertyRawHeader = "EVENKEEL_HEADER64_"

	// maxProperties leaves room within the broker's 32,767 bytes for what it adds, which it does not check.
	maxProperties = 32_000
)

// reserved reports whether a property belongs to the transport. Such a one is neither read nor sent as a header.
func reserved(name string) bool {
	switch name {
	case PropertyGoKey, PropertyJavaKey, propertyID, "__CRC32#", "WAIT", "CLUSTER", "MSG_REGION", "TRACE_ON", "DUP_INFO",
		"DELAY", "REAL_TOPIC", "REAL_QID", "TRAN_MSG", "PGROUP", "POP_CK", propertyRetryTopic,
		"INNER_NUM", "INNER_BASE", "INNER_MULTI_DISPATCH", "INNER_MULTI_QUEUE_OFFSET",
		"TIMER_DELAY_SEC", "TIMER_DELAY_MS", "TIMER_DELAY_LEVEL", "TIMER_DELIVER_MS", "TIMER_ENQUEUE_MS",
		"TIMER_DEQUEUE_MS", "TIMER_ROLL_TIMES", "TIMER_OUT_MS", "TIMER_DEL_UNIQKEY":
		return true
	}
	return strings.HasPrefix(name, "EVENKEEL_")
}

// FitsProperty reports whether every client would read the text back as it is.
func FitsProperty(text []byte) bool {
	return len(text) > 0 && utf8.Valid(text) &&
		bytes.IndexByte(text, remoting.NameEnd) < 0 && bytes.IndexByte(text, remoting.ValueEnd) < 0
}

// Check returns why a broker could not store the message.
func Check(msg driver.Message) error {
	size := len(msg.Key)
	for _, h := range msg.Headers {
		if reserved(h.Key) {
			return fmt.Errorf("rocketmq: the header %.100q is reserved; the sharding key is Message.Key, "+
				"and delays and transactions do not keep order", h.Key)
		}
		size += len(h.Key) + len(h.Value)
	}
	// The allowance covers the id, the times, a mark of growth and their names. Most messages are far too small to need measuring.
	const allowance, headerOverhead = 256, 40
	if 3*size+headerOverhead*len(msg.Headers)+allowance < maxProperties {
		return nil
	}
	msg.ID, msg.Time = "", time.UnixMilli(0)
	if size = len(appendProperties(nil, &msg, 0)) + allowance; size > maxProperties {
		return fmt.Errorf("rocketmq: the key, which is stored twice, and the headers take %d bytes; the limit is %d", size, maxProperties)
	}
	return nil
}

func appendProperty[T string | []byte](b []byte, name string, value T) []byte {
	b = append(append(b, name...), remoting.NameEnd)
	return append(append(b, value...), remoting.ValueEnd)
}

func appendProperties(b []byte, msg *driver.Message, born int64) []byte {
	var digits [20]byte
	if msg.ID != "" {
		b = appendProperty(b, propertyID, msg.ID)
		b = appendProperty(b, propertyBorn, strconv.AppendInt(digits[:0], born, 10))
	}
	if made := msg.Time.UnixMilli(); made != born {
		b = appendProperty(b, propertyTime, strconv.AppendInt(digits[:0], made, 10))
	}
	if key := msg.Key; len(key) > 0 {
		if !FitsProperty(key) {
			key = base64.StdEncoding.AppendEncode(nil, key)
			b = appendProperty(b, propertyRawKey, "1")
		}
		b = appendProperty(appendProperty(b, PropertyGoKey, key), PropertyJavaKey, key)
	}
	for i, h := range msg.Headers {
		if name := []byte(h.Key); FitsProperty(name) && FitsProperty(h.Value) {
			b = appendProperty(b, h.Key, h.Value)
		} else {
			raw := append(base64.StdEncoding.AppendEncode(nil, name), ':')
			b = appendProperty(b, propertyRawHeader+strconv.Itoa(i), base64.StdEncoding.AppendEncode(raw, h.Value))
		}
	}
	return b
}

// EncodeBatch returns the body of a request that stores msgs, and the time of birth to send with it.
func EncodeBatch(msgs []driver.Message, again bool) (batch []byte, born int64) {
	const usualProperties = 128
	size := 0
	for i := range msgs {
		size += remoting.EntryOverhead + usualProperties + 2*len(msgs[i].Key) + len(msgs[i].Value)
	}
	batch, born = make([]byte, 0, size), msgs[0].Time.UnixMilli()
	properties := make([]byte, 0, 2*usualProperties)
	for i := range msgs {
		properties = appendProperties(properties[:0], &msgs[i], born)
		if again {
			properties = appendProperty(properties, propertyAgain, "1")
		}
		batch = remoting.AppendEntry(batch, msgs[i].Value, properties)
	}
	return batch, born
}

// envelope is the id that a message's sender gave it.
type envelope string

func (e envelope) MessageID() string { return string(e) }

// Redelivery says whether a record's message may have come before.
type Redelivery struct {
	FirstTopic []byte // of a message that the broker has moved to a retry topic
	SentAgain  bool   // by a Sink, after an attempt that may have stored it
}

// Decode fills in what the record says. What cannot be read of our own properties is taken as absent.
func Decode(msg *driver.Message, record remoting.Record) (redelivery Redelivery) {
	msg.Value, msg.Origin.Offset, msg.Time = record.Body, record.Offset, time.UnixMilli(record.Born)
	var id, made, javaKey []byte
	var ours, rawKey bool
	for name, value := range remoting.Properties(record.Properties) {
		switch string(name) {
		case PropertyGoKey:
			msg.Key = value
		case PropertyJavaKey:
			javaKey = value
		case propertyID:
			id = value
		case propertyBorn:
			born, err := strconv.ParseInt(string(value), 10, 64)
			ours = err == nil && born == record.Born
		case propertyTime:
			made = value
		case propertyRawKey:
			rawKey = true
		case propertyRetryTopic:
			redelivery.FirstTopic = value
		case propertyAgain:
			redelivery.SentAgain = true
		default:
			if !reserved(string(name)) {
				msg.Headers = append(msg.Headers, driver.Header{Key: string(name), Value: value})
			} else if header, ok := decodeRawHeader(name, value); ok {
				msg.Headers = append(msg.Headers, header)
			}
		}
	}
	if len(msg.Key) == 0 {
		msg.Key = javaKey
	}
	if rawKey {
		if key, err := base64.StdEncoding.AppendDecode(nil, msg.Key); err == nil {
			msg.Key = key
		}
	}
	sender := string(id)
	msg.Envelope = envelope(sender)
	// A redelivery through the retry topic keeps its id, but is no copy: the earlier one failed.
	if redelivery.FirstTopic != nil {
		redelivery.SentAgain = false
	} else if ours {
		msg.ID = sender
	}
	if ours && made != nil {
		if ms, err := strconv.ParseInt(string(made), 10, 64); err == nil {
			msg.Time = time.UnixMilli(ms)
		}
	}
	return redelivery
}

func decodeRawHeader(property, raw []byte) (driver.Header, bool) {
	if !bytes.HasPrefix(property, []byte(propertyRawHeader)) {
		return driver.Header{}, false
	}
	name, value, found := bytes.Cut(raw, []byte{':'})
	name, nameErr := base64.StdEncoding.AppendDecode(nil, name)
	value, valueErr := base64.StdEncoding.AppendDecode([]byte{}, value)
	return driver.Header{Key: string(name), Value: value}, found && nameErr == nil && valueErr == nil && !reserved(string(name))
}
