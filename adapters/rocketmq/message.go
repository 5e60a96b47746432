package rocketmq

import (
	"bytes"
	"encoding/base64"
	"fmt"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/apache/rocketmq-client-go/v2/primitive"

	"github.com/evenkeel/evenkeel/internal/remoting"
	"github.com/evenkeel/evenkeel/orderly"
)

// Headers are RocketMQ's properties. These two mean something to the broker.
const (
	// HeaderTag is the message's tag, which SourceConfig.Tags filters by.
	HeaderTag = primitive.PropertyTags
	// HeaderKeys holds the message keys, separated by spaces, which the broker indexes for look-up.
	HeaderKeys = primitive.PropertyKeys
)

// MessageKeys is a SourceConfig.Key for producers that put the unit of order in the message keys. It returns the
// sharding key if there is one, and otherwise the first message key.
func MessageKeys(msg orderly.Message) []byte {
	if len(msg.Key) > 0 {
		return msg.Key
	}
	keys, _ := msg.Header(HeaderKeys)
	for key := range bytes.FieldsSeq(keys) {
		return key
	}
	return nil
}

const (
	propertyGoKey   = primitive.PropertyShardingKey
	propertyJavaKey = "__SHARDINGKEY"
	propertyID      = primitive.PropertyUniqueClientMessageIdKeyIndex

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
	case propertyGoKey, propertyJavaKey, propertyID, "__CRC32#", "WAIT", "CLUSTER", "MSG_REGION", "TRACE_ON", "DUP_INFO",
		"DELAY", "REAL_TOPIC", "REAL_QID", "TRAN_MSG", "PGROUP", "POP_CK", primitive.PropertyRetryTopic,
		"INNER_NUM", "INNER_BASE", "INNER_MULTI_DISPATCH", "INNER_MULTI_QUEUE_OFFSET",
		"TIMER_DELAY_SEC", "TIMER_DELAY_MS", "TIMER_DELAY_LEVEL", "TIMER_DELIVER_MS", "TIMER_ENQUEUE_MS",
		"TIMER_DEQUEUE_MS", "TIMER_ROLL_TIMES", "TIMER_OUT_MS", "TIMER_DEL_UNIQKEY":
		return true
	}
	return strings.HasPrefix(name, "EVENKEEL_")
}

// fitsProperty reports whether every client would read the text back as it is.
func fitsProperty(text []byte) bool {
	return len(text) > 0 && utf8.Valid(text) &&
		bytes.IndexByte(text, remoting.NameEnd) < 0 && bytes.IndexByte(text, remoting.ValueEnd) < 0
}

func checkMessage(msg orderly.Message) error {
	size := len(msg.Key)
	for _, h := range msg.Headers {
		if reserved(h.Key) {
			return fmt.Errorf("rocketmq: the header %.100q is reserved; the sharding key is Message.Key, "+
				"and delays and transactions do not keep order", h.Key)
		}
		size += len(h.Key) + len(h.Value)
	}
	// The allowance covers the id, the times and their names. Most messages are far too small to need measuring.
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

func appendProperties(b []byte, msg *orderly.Message, born int64) []byte {
	var digits [20]byte
	if msg.ID != "" {
		b = appendProperty(b, propertyID, msg.ID)
		b = appendProperty(b, propertyBorn, strconv.AppendInt(digits[:0], born, 10))
	}
	if made := msg.Time.UnixMilli(); made != born {
		b = appendProperty(b, propertyTime, strconv.AppendInt(digits[:0], made, 10))
	}
	if key := msg.Key; len(key) > 0 {
		if !fitsProperty(key) {
			key = base64.StdEncoding.AppendEncode(nil, key)
			b = appendProperty(b, propertyRawKey, "1")
		}
		b = appendProperty(appendProperty(b, propertyGoKey, key), propertyJavaKey, key)
	}
	for i, h := range msg.Headers {
		if name := []byte(h.Key); fitsProperty(name) && fitsProperty(h.Value) {
			b = appendProperty(b, h.Key, h.Value)
		} else {
			raw := append(base64.StdEncoding.AppendEncode(nil, name), ':')
			b = appendProperty(b, propertyRawHeader+strconv.Itoa(i), base64.StdEncoding.AppendEncode(raw, h.Value))
		}
	}
	return b
}

// encodeBatch returns the body of a request that stores msgs, and the time of birth to send with it.
func encodeBatch(msgs []orderly.Message, again bool) (batch []byte, born int64) {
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

// history is what a record says beyond its message.
type history struct {
	firstTopic []byte // of a message that the broker has moved to a retry topic
	sentAgain  bool
}

// decodeMessage fills in what the record says. What cannot be read of our own properties is taken as absent.
func decodeMessage(msg *orderly.Message, record remoting.Record) (past history) {
	msg.Value, msg.Origin.Offset, msg.Time = record.Body, record.Offset, time.UnixMilli(record.Born)
	var id, made, javaKey []byte
	var ours, rawKey bool
	for name, value := range remoting.Properties(record.Properties) {
		switch string(name) {
		case propertyGoKey:
			msg.Key = value
		case propertyJavaKey:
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
		case primitive.PropertyRetryTopic:
			past.firstTopic = value
		case propertyAgain:
			past.sentAgain = true
		default:
			if !reserved(string(name)) {
				msg.Headers = append(msg.Headers, orderly.Header{Key: string(name), Value: value})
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
	// A redelivery through the retry topic keeps its id, but is no copy: the earlier one failed.
	if past.firstTopic != nil {
		past.sentAgain = false
	} else if ours {
		msg.ID = string(id)
	}
	if ours && made != nil {
		if ms, err := strconv.ParseInt(string(made), 10, 64); err == nil {
			msg.Time = time.UnixMilli(ms)
		}
	}
	return past
}

func decodeRawHeader(property, raw []byte) (orderly.Header, bool) {
	if !bytes.HasPrefix(property, []byte(propertyRawHeader)) {
		return orderly.Header{}, false
	}
	name, value, found := bytes.Cut(raw, []byte{':'})
	name, nameErr := base64.StdEncoding.AppendDecode(nil, name)
	value, valueErr := base64.StdEncoding.AppendDecode([]byte{}, value)
	return orderly.Header{Key: string(name), Value: value}, found && nameErr == nil && valueErr == nil && !reserved(string(name))
}
