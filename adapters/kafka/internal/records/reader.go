package records

import (
	"bytes"
	"errors"
	"fmt"
	"hash/crc32"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/internal/kafka/client"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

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

// Room is what a read may still take. It takes at least one message.
type Room struct{ Messages, Bytes int }

// Left reports whether there is room for another message.
func (r Room) Left() bool { return r.Messages > 0 && r.Bytes > 0 }

func (r *Room) take(bytes int) { r.Messages, r.Bytes = r.Messages-1, r.Bytes-bytes }

// Reader decodes one batch a few messages at a time, so that a large batch never exists as messages all at once. Its
// zero value is closed.
type Reader struct {
	// header has the records that are still to be read, unpacked, and their number.
	header   kmsg.RecordBatch
	end      int64
	unpacked []byte // nil if the records lie in the batch itself
}

var errDamaged = errors.New("a record is damaged")

// Open starts on a batch, which must not change until Close.
func (r *Reader) Open(d Decoder, batch Batch) error {
	r.Close()
	r.end = batch.End()
	open := r.openModern
	if batch[magicAt] != 2 {
		open = r.openOld
	}
	err := open(d, batch)
	if errors.Is(err, kgo.ErrMaxDecompress) {
		err = fmt.Errorf("it unpacks to more than %d MiB", client.MaxBatchBytes>>20)
	}
	if err != nil {
		return r.fail(batch.offset(), err)
	}
	return nil
}

func (r *Reader) openModern(d Decoder, batch Batch) (err error) {
	h := &r.header
	if h.ReadFrom(batch) != nil || h.NumRecords < 0 {
		return errDamaged
	}
	if sum := crc32.Checksum(batch[checksumEnd:], castagnoli); sum != uint32(h.CRC) {
		return fmt.Errorf("its crc is %x, but its bytes give %x", uint32(h.CRC), sum)
	}
	if batch.Packed() {
		r.unpacked, err = d.decompressor.Decompress(h.Records, kgo.CompressionCodecType(h.Attributes&codecBits))
		if cap(r.unpacked) > 4*len(r.unpacked) { // from the pool, and left by a much larger batch
			large := r.unpacked
			r.unpacked = bytes.Clone(large)
			bufferPool{}.PutDecompressBytes(large)
		}
		h.Records = r.unpacked
	}
	return err
}

// openOld has franz-go read a format from before Kafka 0.11, and rewrites the result as today's records.
func (r *Reader) openOld(d Decoder, batch Batch) error {
	answer := kmsg.FetchResponseTopicPartition{RecordBatches: batch}
	fetched, next := kgo.ProcessFetchPartition(kgo.ProcessFetchPartitionOpts{}, &answer, d.decompressor, nil)
	if fetched.Err == nil && next < batch.End() {
		return errDamaged
	}
	for _, old := range fetched.Records {
		record := kmsg.Record{OffsetDelta: int32(old.Offset - batch.offset()), TimestampDelta64: old.Timestamp.UnixMilli(), Key: old.Key, Value: old.Value}
		record.Length = length(&record)
		r.unpacked = record.AppendTo(r.unpacked)
	}
	r.header = kmsg.RecordBatch{FirstOffset: batch.offset(), NumRecords: int32(len(fetched.Records)), Records: r.unpacked}
	return fetched.Err
}

func (r *Reader) fail(offset int64, err error) error {
	r.Close()
	return fmt.Errorf("the batch at offset %d cannot be read: %w", offset, err)
}

// More reports whether records are left.
func (r *Reader) More() bool { return r.header.NumRecords > 0 }

// Unpacked returns how many bytes the reader holds beside the batch.
func (r *Reader) Unpacked() int { return cap(r.unpacked) }

// Close gives those back.
func (r *Reader) Close() {
	if r.unpacked != nil {
		bufferPool{}.PutDecompressBytes(r.unpacked)
	}
	*r = Reader{}
}

// Read adds the messages from offset to.Next on while there is room, and moves to.Next past them. They share no memory
// with the batch, so one that is kept holds at most slabSize more bytes alive. An error closes the reader.
func (r *Reader) Read(to *driver.Fetched, queue driver.Queue, room *Room) error {
	h := &r.header
	var record kmsg.Record
	for r.More() && room.Left() {
		size := recordSize(h.Records)
		if size == 0 {
			return r.fail(h.FirstOffset, errDamaged)
		}
		// The next records are taken to be like this one. Measuring them first would wait for memory at each.
		alike := max(min(slabSize, room.Bytes)/size, 1)
		slab := bytes.Clone(h.Records[:min(min(alike, room.Messages)*size, len(h.Records))])
		for ; size > 0 && r.More() && room.Left(); size = recordSize(slab) {
			if record.ReadFrom(slab[:size]) != nil || h.FirstOffset+int64(record.OffsetDelta) >= r.end {
				return r.fail(h.FirstOffset, errDamaged)
			}
			slab, h.Records, h.NumRecords = slab[size:], h.Records[size:], h.NumRecords-1
			if h.FirstOffset+int64(record.OffsetDelta) >= to.Next {
				r.add(to, queue, &record)
				room.take(size)
			}
		}
	}
	return nil
}

// slabSize is how much small messages share of one allocation.
const slabSize = 2 << 10

// recordSize returns the size of the first record, or 0 if that is not whole.
func recordSize(records []byte) int {
	length, used := kbin.Varint(records)
	if used <= 0 || length < 0 || int(length) > len(records)-used {
		return 0
	}
	return used + int(length)
}

func (r *Reader) add(to *driver.Fetched, queue driver.Queue, record *kmsg.Record) {
	h := &r.header
	made := h.FirstTimestamp + record.TimestampDelta64
	if h.Attributes&logAppendTime != 0 {
		made = h.MaxTimestamp
	}
	to.Messages = append(to.Messages, driver.Message{})
	msg := &to.Messages[len(to.Messages)-1]
	msg.Topic, msg.Key, msg.Value, msg.Time = queue.Topic, record.Key, record.Value, time.UnixMilli(made)
	msg.Origin.Queue, msg.Origin.Offset = queue.ID, h.FirstOffset+int64(record.OffsetDelta)
	if len(record.Headers) > 0 {
		msg.Headers = make([]driver.Header, len(record.Headers))
		for i, header := range record.Headers {
			msg.Headers[i] = driver.Header(header)
		}
	}
	to.Next = msg.Origin.Offset + 1
}

type bufferPool struct{}

var buffers = sync.Pool{New: func() any { return new([]byte) }}

func (bufferPool) GetDecompressBytes([]byte, kgo.CompressionCodecType) []byte {
	buffer, _ := buffers.Get().(*[]byte)
	return (*buffer)[:cap(*buffer)]
}

func (bufferPool) PutDecompressBytes(buffer []byte) { buffers.Put(&buffer) }
