package records

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/internal/kafka/client"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// Batch is one batch as it was fetched, still packed. Batches are unpacked one at a time, because a whole answer can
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

// Decoder unpacks batches. It is safe for concurrent use.
type Decoder struct{ decompressor kgo.Decompressor }

// DecoderOptions returns the options of a client that [NewDecoder] can use.
func DecoderOptions() []kgo.Opt {
	return []kgo.Opt{kgo.MaxDecompressBatchBytes(client.MaxBatchBytes), kgo.WithDecompressor(kgo.DefaultDecompressor(bufferPool{}))}
}

// NewDecoder borrows the client's decompressor, since franz-go bounds no other.
func NewDecoder(c *kgo.Client) Decoder {
	decompressor, _ := c.OptValue(kgo.WithDecompressor).(kgo.Decompressor)
	return Decoder{decompressor}
}

// slabSize is how much small messages share of one allocation.
const slabSize = 2 << 10

// Decode appends the batch's messages from offset from on. They share no memory with the batch, so one that is kept
// holds at most slabSize more bytes alive.
func (d Decoder) Decode(msgs []driver.Message, batch Batch, queue driver.Queue, from int64) ([]driver.Message, error) {
	s, _ := scratches.Get().(*scratch)
	defer s.release()
	s.decompressor, s.answer.RecordBatches = d.decompressor, batch
	fetched, next := kgo.ProcessFetchPartition(kgo.ProcessFetchPartitionOpts{Offset: from, Pools: s.pools}, &s.answer, s, nil)
	err := fetched.Err
	if errors.Is(err, kgo.ErrMaxDecompress) {
		err = fmt.Errorf("it unpacks to more than %d MiB", client.MaxBatchBytes>>20)
	} else if err == nil && next < batch.End() {
		err = errors.New("a record is damaged")
	}
	if err != nil {
		return msgs, fmt.Errorf("the batch at offset %d cannot be read: %w", batch.offset(), err)
	}

	copier := copier{left: max(len(batch), len(s.unpacked))}
	msgs = slices.Grow(msgs, len(fetched.Records))
	for _, record := range fetched.Records {
		msgs = append(msgs, driver.Message{})
		msg := &msgs[len(msgs)-1]
		msg.Topic, msg.Time, msg.Origin.Queue, msg.Origin.Offset = queue.Topic, record.Timestamp, queue.ID, record.Offset
		copier.fill(msg, record)
	}
	return msgs, nil
}

type copier struct {
	slab []byte // the unused end of the last allocation
	left int    // at most this much is still to be copied
}

func (c *copier) fill(msg *driver.Message, record *kgo.Record) {
	size := len(record.Key) + len(record.Value)
	for _, h := range record.Headers {
		size += len(h.Value)
	}
	if size > len(c.slab) || c.slab == nil {
		// A whole number of such messages leaves nothing over.
		c.slab = make([]byte, max(size, min(slabSize-slabSize%max(size, 1), c.left)))
	}
	c.left -= size
	msg.Key, msg.Value = c.keep(record.Key), c.keep(record.Value)
	if len(record.Headers) > 0 {
		msg.Headers = make([]driver.Header, len(record.Headers))
		for i, h := range record.Headers {
			msg.Headers[i] = driver.Header{Key: h.Key, Value: c.keep(h.Value)}
		}
	}
}

func (c *copier) keep(b []byte) []byte {
	if b == nil {
		return nil
	}
	n := copy(c.slab, b)
	b, c.slab = c.slab[:n:n], c.slab[n:]
	return b
}

// scratch lends franz-go the memory for one batch.
type scratch struct {
	decompressor kgo.Decompressor
	pools        []kgo.Pool
	answer       kmsg.FetchResponseTopicPartition
	records      []kgo.Record
	unpacked     []byte
}

var scratches = sync.Pool{New: func() any {
	s := new(scratch)
	s.pools = []kgo.Pool{s}
	return s
}}

func (s *scratch) GetRecords(n int) []kgo.Record {
	s.records = slices.Grow(s.records[:0], n)[:n]
	return s.records
}

func (*scratch) PutRecords([]kgo.Record) {}

func (s *scratch) Decompress(packed []byte, codec kgo.CompressionCodecType) (_ []byte, err error) {
	s.unpacked, err = s.decompressor.Decompress(packed, codec)
	return s.unpacked, err
}

func (s *scratch) release() {
	if s.unpacked != nil {
		bufferPool{}.PutDecompressBytes(s.unpacked)
	}
	s.unpacked, s.answer.RecordBatches = nil, nil
	scratches.Put(s)
}

type bufferPool struct{}

var buffers = sync.Pool{New: func() any { return new([]byte) }}

func (bufferPool) GetDecompressBytes([]byte, kgo.CompressionCodecType) []byte {
	buffer, _ := buffers.Get().(*[]byte)
	return (*buffer)[:cap(*buffer)]
}

func (bufferPool) PutDecompressBytes(buffer []byte) { buffers.Put(&buffer) }
