// Package records turns messages into Kafka record batches and back.
package records

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"math/bits"
	"sync"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/orderly/driver"
)

// Places in a batch's header.
const (
	lengthAt          = 8
	lengthEnd         = 12 // the length counts from here
	epochAt           = 12
	magicAt           = 16
	checksumAt        = 17
	checksumEnd       = 21 // the checksum covers from here
	attributesAt      = 21
	lastOffsetDeltaAt = 23
	producerAt        = 43
	headerSize        = 61
)

// Bits of a batch's attributes.
const (
	codecBits     = 0x07
	logAppendTime = 0x08
	transactional = 0x10
	control       = 0x20
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

var (
	compressors = map[kafkago.Compression]kgo.Compressor{
		kafkago.Gzip: newCompressor(kgo.GzipCompression()), kafkago.Snappy: newCompressor(kgo.SnappyCompression()),
		kafkago.Lz4: newCompressor(kgo.Lz4Compression()), kafkago.Zstd: newCompressor(kgo.ZstdCompression()),
	}
	packBuffers = sync.Pool{New: func() any { return new(bytes.Buffer) }}
)

func newCompressor(codec kgo.CompressionCodec) kgo.Compressor {
	c, _ := kgo.DefaultCompressor(codec) // it fails only for an unknown codec
	return c
}

// Stamp is what lets a broker recognise a batch that it has stored already.
type Stamp struct {
	Producer int64
	Epoch    int16
	Sequence int32
}

// Encode builds a batch of the messages, of which there is at least one, in buffer.
func Encode(buffer []byte, msgs []driver.Message, stamp Stamp, compression kafkago.Compression) ([]byte, error) {
	first := msgs[0].Time.UnixMilli()
	header := kmsg.RecordBatch{
		PartitionLeaderEpoch: -1, Magic: 2, Attributes: int16(compression),
		NumRecords: int32(len(msgs)), LastOffsetDelta: int32(len(msgs) - 1), FirstTimestamp: first, MaxTimestamp: first,
		ProducerID: stamp.Producer, ProducerEpoch: stamp.Epoch, FirstSequence: stamp.Sequence,
	}
	batch := append(buffer[:0], make([]byte, headerSize)...)
	var record kmsg.Record
	for i := range msgs {
		msg := &msgs[i]
		made := msg.Time.UnixMilli()
		header.MaxTimestamp = max(header.MaxTimestamp, made)
		record.TimestampDelta64, record.OffsetDelta, record.Key, record.Value = made-first, int32(i), msg.Key, msg.Value
		record.Headers = record.Headers[:0]
		for _, h := range msg.Headers {
			record.Headers = append(record.Headers, kmsg.Header(h))
		}
		record.Length = length(&record)
		batch = record.AppendTo(batch)
	}
	if compression != 0 {
		packed, _ := packBuffers.Get().(*bytes.Buffer)
		defer packBuffers.Put(packed)
		packed.Reset()
		out, used := compressors[compression].Compress(packed, batch[headerSize:])
		if used == kgo.CodecError {
			return nil, fmt.Errorf("the %v codec failed", compression)
		}
		batch = append(batch[:headerSize], out...)
	}
	header.Length = int32(len(batch) - lengthEnd)
	header.AppendTo(batch[:0])
	binary.BigEndian.PutUint32(batch[checksumAt:], crc32.Checksum(batch[checksumEnd:], castagnoli))
	return batch, nil
}

// length is the size of a record after its length field.
func length(r *kmsg.Record) int32 {
	n := 1 + varintSize(r.TimestampDelta64) + varintSize(int64(r.OffsetDelta)) +
		fieldSize(len(r.Key)) + fieldSize(len(r.Value)) + varintSize(int64(len(r.Headers)))
	for _, h := range r.Headers {
		n += fieldSize(len(h.Key)) + fieldSize(len(h.Value))
	}
	return int32(n)
}

func fieldSize(bytes int) int { return varintSize(int64(bytes)) + bytes }

func varintSize(v int64) int { return (bits.Len64(uint64(v<<1^v>>63)|1) + 6) / 7 }
