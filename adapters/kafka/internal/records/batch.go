package records

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/twmb/franz-go/pkg/kmsg"
)

// Batch is one batch as it was fetched. Batches are unpacked one at a time, because a whole answer can
// unpack to thousands of times its size.
type Batch []byte

// Cut splits off the first batch of data. It returns nil if that is not whole: a broker may cut an answer short.
func Cut(data []byte) (first Batch, rest []byte, err error) {
	if len(data) <= magicAt {
		return nil, data, nil
	}
	size := lengthEnd + int64(binary.BigEndian.Uint32(data[lengthAt:]))
	if size <= magicAt || Batch(data).modern() && size < headerSize {
		return nil, nil, fmt.Errorf("the batch at offset %d is corrupt: it claims to have %d bytes", Batch(data).offset(), size)
	}
	if size > int64(len(data)) {
		return nil, data, nil
	}
	return data[:size], data[size:], nil
}

// modern is false for the formats before Kafka 0.11.
func (b Batch) modern() bool { return b[magicAt] >= 2 }

// offset is that of a modern batch's first record, and of an old one's last.
func (b Batch) offset() int64 { return int64(binary.BigEndian.Uint64(b)) }

func (b Batch) has(attribute uint16) bool {
	return b.modern() && binary.BigEndian.Uint16(b[attributesAt:])&attribute != 0
}

// Packed reports whether opening the batch takes memory of its own.
func (b Batch) Packed() bool { return !b.modern() || b.has(codecBits) }

// End returns the offset that follows the batch.
func (b Batch) End() int64 {
	if !b.modern() {
		return b.offset() + 1
	}
	return b.offset() + int64(binary.BigEndian.Uint32(b[lastOffsetDeltaAt:])) + 1
}

// Epoch returns the epoch of the leader that wrote the batch. It is negative if unknown.
func (b Batch) Epoch() int32 {
	if !b.modern() {
		return -1
	}
	return int32(binary.BigEndian.Uint32(b[epochAt:]))
}

// Aborted is a transaction that was rolled back, as a fetch lists it.
type Aborted = kmsg.FetchResponseTopicPartitionAbortedTransaction

// Hide reports whether the batch is a marker or part of an aborted transaction. Given a fetch's batches in order, it
// removes from aborted the transactions that have ended.
func (b Batch) Hide(aborted *[]Aborted) bool {
	if !b.has(transactional | control) {
		return false
	}
	producer := int64(binary.BigEndian.Uint64(b[producerAt:]))
	open := func(a Aborted) bool { return a.ProducerID == producer && a.FirstOffset <= b.offset() }
	if b.has(control) {
		*aborted = slices.DeleteFunc(*aborted, open)
		return true
	}
	return slices.ContainsFunc(*aborted, open)
}
