package records

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"slices"
	"time"

	"github.com/klauspost/compress/snappy/xerial"
	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/orderly"
)

// maxUnpacked bounds what one compressed batch may grow to.
const maxUnpacked = 256 << 20

// slabSize is how much small messages share of one allocation.
const slabSize = 2 << 10

// Aborted is a transaction that was rolled back, as a fetch lists it.
type Aborted = kmsg.FetchResponseTopicPartitionAbortedTransaction

// Whole returns the whole batches at the start of data, and the offset that follows them. A broker may cut the last
// batch of an answer short.
func Whole(data []byte) (whole []byte, next int64, err error) {
	rest := data
	for len(rest) > magicAt {
		first := int64(binary.BigEndian.Uint64(rest))
		size := lengthEnd + int64(binary.BigEndian.Uint32(rest[lengthAt:]))
		if rest[magicAt] != 2 {
			return nil, 0, fmt.Errorf("the batch at offset %d has format %d; only format 2 (Kafka 0.11 and later) can be read", first, rest[magicAt])
		}
		if size < headerSize {
			return nil, 0, fmt.Errorf("the batch at offset %d is corrupt: it claims to have %d bytes", first, size)
		}
		if size > int64(len(rest)) {
			break
		}
		next = first + int64(binary.BigEndian.Uint32(rest[lastOffsetDeltaAt:])) + 1
		rest = rest[size:]
	}
	return data[:len(data)-len(rest)], next, nil
}

// Reader decodes one partition's fetched batches, a few messages at a time, and leaves out transaction markers and
// aborted records.
type Reader struct {
	Topic     string
	Partition int

	batches  []byte
	aborted  []Aborted          // not yet reached, in order
	aborting map[int64]struct{} // producers that are inside an aborted transaction

	batch   kmsg.RecordBatch
	records []byte // what is left of batch
	record  kmsg.Record
	slab    []byte // the unused end of the last allocation
}

// Reset starts on batches, which came from [Whole], and takes aborted over.
func (r *Reader) Reset(batches []byte, aborted []Aborted) {
	slices.SortFunc(aborted, func(a, b Aborted) int { return cmp.Compare(a.FirstOffset, b.FirstOffset) })
	*r = Reader{Topic: r.Topic, Partition: r.Partition, batches: batches, aborted: aborted}
}

// Done reports whether everything has been read.
func (r *Reader) Done() bool { return len(r.batches) == 0 && len(r.records) == 0 }

// Read appends messages from offset from on, until msgs has limit of them or the data ends. They share no memory with
// the batches, so one that is kept holds at most slabSize more bytes alive.
func (r *Reader) Read(msgs []orderly.Message, from int64, limit int) ([]orderly.Message, error) {
	for len(msgs) < limit && !r.Done() {
		var err error
		if len(r.records) == 0 {
			err = r.openBatch()
		} else if err = r.nextRecord(); err == nil && r.batch.FirstOffset+int64(r.record.OffsetDelta) >= from {
			msgs = append(msgs, orderly.Message{})
			r.fill(&msgs[len(msgs)-1])
		}
		if err != nil {
			return msgs, fmt.Errorf("the batch at offset %d cannot be read: %w", r.batch.FirstOffset, err)
		}
	}
	return msgs, nil
}

func (r *Reader) openBatch() error {
	if err := r.batch.ReadFrom(r.batches); err != nil {
		return err
	}
	size := lengthEnd + int(r.batch.Length)
	if crc32.Checksum(r.batches[checksumEnd:size], castagnoli) != uint32(r.batch.CRC) {
		return errors.New("its checksum is wrong")
	}
	r.batches = r.batches[size:]
	if r.hidden() {
		return nil
	}
	compression := kafkago.Compression(r.batch.Attributes & codecMask)
	if compression == 0 || len(r.batch.Records) == 0 {
		r.records = r.batch.Records
		return nil
	}
	var err error
	r.records, err = unpack(compression, r.batch.Records)
	return err
}

// hidden reports whether the batch is a marker or part of an aborted transaction.
func (r *Reader) hidden() bool {
	b := &r.batch
	for ; len(r.aborted) > 0 && r.aborted[0].FirstOffset <= b.FirstOffset+int64(b.LastOffsetDelta); r.aborted = r.aborted[1:] {
		if r.aborting == nil {
			r.aborting = map[int64]struct{}{}
		}
		r.aborting[r.aborted[0].ProducerID] = struct{}{}
	}
	if b.Attributes&control != 0 {
		// A marker's key is a version and a type, and type 0 is an abort.
		if r.record.ReadFrom(b.Records) == nil && len(r.record.Key) >= 4 && binary.BigEndian.Uint16(r.record.Key[2:]) == 0 {
			delete(r.aborting, b.ProducerID)
		}
		return true
	}
	_, aborting := r.aborting[b.ProducerID]
	return aborting && b.Attributes&transactional != 0
}

func unpack(compression kafkago.Compression, packed []byte) ([]byte, error) {
	if compression == kafkago.Snappy {
		return unpackSnappy(packed)
	}
	codec := compression.Codec()
	if codec == nil {
		return nil, fmt.Errorf("compression codec %d is unknown", compression)
	}
	reader := codec.NewReader(bytes.NewReader(packed))
	unpacked := bytes.NewBuffer(make([]byte, 0, 4*len(packed)))
	_, err := unpacked.ReadFrom(io.LimitReader(reader, maxUnpacked+1))
	if err := errors.Join(err, reader.Close()); err != nil {
		return nil, fmt.Errorf("%v: %w", compression, err)
	}
	if unpacked.Len() > maxUnpacked {
		return nil, fmt.Errorf("it unpacks to more than %d MiB", maxUnpacked>>20)
	}
	return unpacked.Bytes(), nil
}

// unpackSnappy does without kafka-go's reader, which allocates whatever size a damaged frame claims.
func unpackSnappy(packed []byte) (unpacked []byte, err error) {
	// Four times is usually enough room, and snappy cannot pack more than about 22 times.
	for _, ratio := range []int{4, 32} {
		unpacked, err = xerial.DecodeCapped(make([]byte, 0, min(ratio*len(packed), maxUnpacked)), packed)
		if err == nil {
			return unpacked, nil
		}
	}
	return nil, fmt.Errorf("snappy: it is damaged, or unpacks to more than %d MiB: %w", maxUnpacked>>20, err)
}

func (r *Reader) nextRecord() error {
	length, used := binary.Varint(r.records)
	if used <= 0 || length < 0 || length > int64(len(r.records)-used) {
		return errors.New("a record's length is wrong")
	}
	size := used + int(length)
	err := r.record.ReadFrom(r.records[:size])
	r.records = r.records[size:]
	return err
}

func (r *Reader) fill(msg *orderly.Message) {
	record := &r.record
	size := len(record.Key) + len(record.Value)
	for _, h := range record.Headers {
		size += len(h.Value)
	}
	if size > len(r.slab) || r.slab == nil {
		r.slab = make([]byte, max(size, min(slabSize, size+len(r.records))))
	}
	keep := func(b []byte) []byte {
		if b == nil {
			return nil
		}
		n := copy(r.slab, b)
		b, r.slab = r.slab[:n:n], r.slab[n:]
		return b
	}
	msg.Topic, msg.Key, msg.Value = r.Topic, keep(record.Key), keep(record.Value)
	if len(record.Headers) > 0 {
		msg.Headers = make([]orderly.Header, len(record.Headers))
		for i, h := range record.Headers {
			msg.Headers[i] = orderly.Header{Key: h.Key, Value: keep(h.Value)}
		}
	}
	msg.Origin = orderly.Origin{Queue: r.Partition, Offset: r.batch.FirstOffset + int64(record.OffsetDelta)}
	if r.batch.Attributes&logAppendTime != 0 {
		msg.Time = time.UnixMilli(r.batch.MaxTimestamp)
	} else {
		msg.Time = time.UnixMilli(r.batch.FirstTimestamp + record.TimestampDelta64)
	}
}
