// Package topology names, declares, inspects and deletes queues and exchanges.
package topology

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

// nameLimit is AMQP's, in bytes.
const nameLimit = 255

// escape keeps a colon in a user's name from passing for a separator.
var escape = strings.NewReplacer("%", "%25", ":", "%3A").Replace

// abridge keeps an exchange's name short enough for the broker's reply to have room for its record; see declareRecord.
func abridge(name string) string {
	const longest, kept, hashBytes = 40, 15, 12
	escaped := escape(name)
	if len(escaped) <= longest {
		return escaped
	}
	hash := sha256.Sum256([]byte(name))
	return strings.ToValidUTF8(escaped[:kept], "") + ":" + hex.EncodeToString(hash[:hashBytes])
}

// TopicExchange names the exchange that a topic's messages are sent to.
func TopicExchange(topic string) string { return "evenkeel:topic:" + abridge(topic) }

// GroupExchange names the exchange for the heartbeats of a group that consumes shards.
func GroupExchange(group string) string { return "evenkeel:group:" + abridge(group) }

// QueueGroupExchange is GroupExchange for a group that consumes the user's own queues.
func QueueGroupExchange(group string) string { return "evenkeel:queues:" + abridge(group) }

// ShardQueue names one of a group's queues.
func ShardQueue(topic, group string, shard int) string {
	return "evenkeel:shard:" + escape(topic) + ":" + escape(group) + ":" + strconv.Itoa(shard)
}

// InboxQueue names the queue in which a member gets heartbeats.
func InboxQueue(session string) string { return "evenkeel:member:" + session }

// RoutingKey holds the count too, so that a sender with the wrong count reaches no queue rather than the wrong one.
func RoutingKey(shard, shards int) string { return strconv.Itoa(shard) + "/" + strconv.Itoa(shards) }

// CheckName takes a user's name, and the longest name on the broker that is made of it.
func CheckName(name, onBroker string) error {
	switch {
	case strings.TrimSpace(name) == "":
		return errors.New("is empty")
	case len(onBroker) > nameLimit:
		return fmt.Errorf("is too long: it makes a name of %d bytes on the broker, which allows %d", len(onBroker), nameLimit)
	case name != strings.TrimSpace(name):
		return fmt.Errorf("is %q, with space around it", name)
	case !utf8.ValidString(name) || strings.ContainsFunc(name, unicode.IsControl):
		return fmt.Errorf("is %q; it must be UTF-8 without control characters", name)
	}
	return nil
}
