package remoting

import (
	"bytes"
	"compress/zlib"
	"encoding/binary"
	"fmt"
	"io"
	"iter"
	"slices"
	"sync"

	"github.com/cespare/xxhash/v2"
	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"
)

const (
	magicShortTopic = 0xdaa320a7
	magicLongTopic  = 0xdaa320ab

	flagCompressed  = 1
	flagBornHostV6  = 1 << 4
	flagStoreHostV6 = 1 << 5
	flagInnerBatch  = 1 << 6

	// NameEnd follows each property's name. Nothing escapes it.
	NameEnd = 1
	// ValueEnd follows each property's value, likewise.
	ValueEnd = 2

	// EntryOverhead is what a batch entry takes beyond its body and properties.
	EntryOverhead = 22
	// recordOverhead is the same for a record in a broker's commit log.
	recordOverhead = 91
)

// Record is one stored message.
type Record struct {
	Offset int64
	// Born is the time that its sender gave, in Unix milliseconds.
	Born             int64
	Body, Properties []byte
	Fingerprint      Fingerprint
	// Unreadable, if set, says why Body is left as it was stored.
	Unreadable error
}

// Fingerprint tells a stored message from any other that has had its offset. It is the same on every replica.
type Fingerprint struct {
	Position int64  // in the commit log, which all of a broker's topics share
	Stored   int64  // by the broker's clock, in Unix milliseconds
	Host     uint64 // a hash of that broker's address
	batch    bool   // many messages share the record
}

// AtOrBefore reports whether one broker has stored both messages, and s no later than other.
func (s Fingerprint) AtOrBefore(other Fingerprint) bool {
	return s.Host == other.Host && s.Position <= other.Position
}

// RulesOutRecreation reports whether the queue cannot have been deleted and created again between the messages earlier
// and s, which is at offset. A new queue starts at 0, so the commit log between the two would need room for that many
// messages. It says nothing about a log that has lost its tail.
func (s Fingerprint) RulesOutRecreation(earlier Fingerprint, offset int64) bool {
	least := int64(recordOverhead)
	if s.batch {
		least = EntryOverhead
	}
	return earlier.AtOrBefore(s) && (s.Position-earlier.Position)/least < offset
}

// AppendEntry appends one message to a batch.
func AppendEntry(batch, body, properties []byte) []byte {
	be := binary.BigEndian
	batch = be.AppendUint32(batch, uint32(EntryOverhead+len(body)+len(properties)))
	batch = append(batch, make([]byte, 12)...) // magic, checksum and flag, which the broker fills in
	batch = append(be.AppendUint32(batch, uint32(len(body))), body...)
	return append(be.AppendUint16(batch, uint16(len(properties))), properties...)
}

// CutEntry splits the first entry off a batch, and reports whether it was whole.
func CutEntry(batch []byte) (body, properties, rest []byte, whole bool) {
	in := decoder{rest: batch}
	in.take(16) // size, magic, checksum and flag
	body, properties = in.sized(4), in.sized(2)
	return body, properties, in.rest, !in.short
}

// ReadRecords yields the messages of a pull, expanded. It ends with an error at the first whose frame cannot be read.
func ReadRecords(data []byte) iter.Seq2[Record, error] {
	return func(yield func(Record, error) bool) {
		for in := (decoder{rest: data}); len(in.rest) > 0; {
			record, flags, err := readRecord(&in)
			if err != nil {
				yield(Record{}, err)
				return
			}
			if flags&flagCompressed != 0 {
				if body, err := expand(flags>>8&7, record.Body); err != nil {
					record.Unreadable = fmt.Errorf("expanding its body: %w", err)
				} else {
					record.Body = body
				}
			}
			if flags&flagInnerBatch != 0 && record.Unreadable == nil {
				if !yieldEntries(record, yield) {
					return
				}
			} else if !yield(record, nil) {
				return
			}
		}
	}
}

func readRecord(records *decoder) (record Record, flags int64, err error) {
	in := decoder{rest: records.take(records.number(4) - 4)}
	magic := in.number(4)
	in.take(12) // checksum, queue, application flag
	record.Offset, record.Fingerprint.Position = in.number(8), in.number(8)
	flags = in.number(4)
	record.Fingerprint.batch = flags&flagInnerBatch != 0
	record.Born = in.number(8)
	in.take(hostSize(flags & flagBornHostV6))
	record.Fingerprint.Stored = in.number(8)
	record.Fingerprint.Host = xxhash.Sum64(in.take(hostSize(flags & flagStoreHostV6)))
	in.take(12) // retries, transaction
	record.Body = in.sized(4)
	switch magic {
	case magicShortTopic:
		in.sized(1)
	case magicLongTopic:
		in.sized(2)
	default:
		return record, 0, fmt.Errorf("%w: a message of unknown form %#x", errMalformed, magic)
	}
	record.Properties = in.sized(2)
	if in.short {
		return record, 0, fmt.Errorf("%w: a message is cut short", errMalformed)
	}
	return record, flags, nil
}

func hostSize(v6 int64) int64 {
	if v6 != 0 {
		return 16 + 4
	}
	return 4 + 4
}

// yieldEntries yields the entries of a batch that was stored as one message, as on topics whose queue type is BatchCQ.
func yieldEntries(batch Record, yield func(Record, error) bool) bool {
	for rest := batch.Body; len(rest) > 0; batch.Offset++ {
		body, properties, next, whole := CutEntry(rest)
		if !whole {
			body, batch.Unreadable = rest, fmt.Errorf("%w: a batch entry is cut short", errMalformed)
		}
		batch.Body, batch.Properties, rest = body, properties, next
		if !yield(batch, nil) {
			return false
		}
	}
	return true
}

// zstdDecoder reads whole bodies. Read as a stream, each would cost the window that its frame declares, which is
// megabytes from a sender that compresses as a stream. It has no goroutines.
var zstdDecoder = sync.OnceValues(func() (*zstd.Decoder, error) {
	return zstd.NewReader(nil, zstd.WithDecoderConcurrency(0), zstd.WithDecoderMaxMemory(maxFrame))
})

func expand(codec int64, body []byte) ([]byte, error) {
	var in io.Reader = bytes.NewReader(body)
	switch codec {
	case 0, 3: // clients from before there was a choice leave it at 0
		var err error
		if in, err = zlib.NewReader(in); err != nil {
			return nil, err
		}
	case 1:
		in = lz4.NewReader(in)
	case 2:
		decoder, err := zstdDecoder()
		if err != nil {
			return nil, err
		}
		return decoder.DecodeAll(body, nil)
	default:
		return nil, fmt.Errorf("unknown compression %d", codec)
	}
	expanded, err := io.ReadAll(io.LimitReader(in, maxFrame+1))
	if len(expanded) > maxFrame {
		return nil, fmt.Errorf("it is larger than %d bytes", maxFrame)
	}
	return expanded, err
}

// Properties yields each name and value.
func Properties(data []byte) iter.Seq2[[]byte, []byte] {
	return func(yield func(name, value []byte) bool) {
		for property := range bytes.SplitSeq(data, []byte{ValueEnd}) {
			if i := bytes.IndexByte(property, NameEnd); i > 0 && !yield(property[:i], slices.Clip(property[i+1:])) {
				return
			}
		}
	}
}
