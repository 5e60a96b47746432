package rocketmq

import (
	"bytes"

	"github.com/evenkeel/evenkeel/adapters/rocketmq/internal/codec"
	"github.com/evenkeel/evenkeel/orderly"
)

// Headers are RocketMQ's properties. These two mean something to the broker.
const (
	// HeaderTag is the message's tag, which SourceConfig.Tags filters by.
	HeaderTag = codec.PropertyTag
	// HeaderKeys holds the message keys, separated by spaces, which the broker indexes for look-up.
	HeaderKeys = "KEYS"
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
