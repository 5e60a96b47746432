package route

import (
	"encoding/binary"
	"hash/crc32"
	"hash/fnv"
	"math/bits"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/cespare/xxhash/v2"
)

// JavaHash routes as RocketMQ's Java SelectMessageQueueByHash does for a String
// argument. The key is read as UTF-8, and each invalid byte counts as U+FFFD, so
// binary keys spread better under another selector.
func JavaHash(key []byte, queues int) (int, error) {
	var hash int32
	for len(key) > 0 {
		char, size := utf8.DecodeRune(key)
		key = key[size:]
		if utf16.RuneLen(char) == 2 {
			var lead rune
			lead, char = utf16.EncodeRune(char)
			hash = 31*hash + lead
		}
		hash = 31*hash + char
	}
	return remainder(magnitude(hash), queues)
}

// Murmur2 routes as Kafka's Java producer and franz-go do by default, and as
// kafka-go's Murmur2Balancer and librdkafka's "murmur2" partitioner do.
func Murmur2(key []byte, queues int) (int, error) {
	const (
		kafkaSeed  = 0x9747b28c
		multiplier = 0x5bd1e995
	)
	hash := kafkaSeed ^ uint32(len(key))
	for ; len(key) >= 4; key = key[4:] {
		word := binary.LittleEndian.Uint32(key) * multiplier
		hash = hash*multiplier ^ (word^word>>24)*multiplier
	}
	if len(key) > 0 {
		for i, char := range key {
			hash ^= uint32(char) << (8 * i)
		}
		hash *= multiplier
	}
	hash = (hash ^ hash>>13) * multiplier
	return remainder((hash^hash>>15)&^(1<<31), queues)
}

// KafkaGoFNV routes as kafka-go's Hash balancer does: FNV-1a, read as a signed
// number.
func KafkaGoFNV(key []byte, queues int) (int, error) {
	return remainder(magnitude(int32(fnv1a(key))), queues)
}

// RocketMQGoFNV routes as rocketmq-client-go's hash selector does on a 64-bit
// machine: FNV-1a, read as an unsigned number. That client scatters messages
// with an empty key at random; here the empty key has a queue like any other.
func RocketMQGoFNV(key []byte, queues int) (int, error) {
	return remainder(fnv1a(key), queues)
}

// CRC32 routes as librdkafka's "consistent" partitioner and kafka-go's
// CRC32Balancer do. For a key that is not empty, that is librdkafka's default.
func CRC32(key []byte, queues int) (int, error) {
	return remainder(crc32.ChecksumIEEE(key), queues)
}

// Jump moves the fewest keys when a topic grows: from n queues to m, the share
// (m-n)/m, and all of them to the added queues. It is Lamping and Veach's jump
// consistent hash of the key's XXH64, and agrees with no client's default.
func Jump(key []byte, queues int) (int, error) {
	if queues < 1 {
		return 0, noQueues(queues)
	}
	const multiplier = 2862933555777941757
	state, queue := xxhash.Sum64(key), uint64(0)
	for {
		state = state*multiplier + 1
		// Whole numbers make the result the same on every architecture.
		high, low := bits.Mul64(queue+1, 1<<31)
		divisor := state>>33 + 1
		if high >= divisor {
			return int(queue), nil
		}
		next, _ := bits.Div64(high, low, divisor)
		if next >= uint64(queues) {
			return int(queue), nil
		}
		queue = next
	}
}

func fnv1a(key []byte) uint32 {
	hash := fnv.New32a()
	_, _ = hash.Write(key) // a hash.Hash never fails
	return hash.Sum32()
}

// magnitude is the absolute value, in a type that has room for that of MinInt32.
func magnitude(hash int32) uint32 {
	return uint32(max(int64(hash), -int64(hash)))
}
