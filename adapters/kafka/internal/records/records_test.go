package records

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

func sample() []orderly.Message {
	msgs := []orderly.Message{
		{Key: []byte("订单"), Value: bytes.Repeat([]byte("v"), 70_000), Headers: []orderly.Header{{Key: "h", Value: []byte("1")}, {Key: "h"}}},
		{Key: []byte{}, Value: nil},
		{Key: nil, Value: []byte{}},
	}
	for size := 50; size < 70; size++ { // across the edge where a length needs a second byte
		msgs = append(msgs, orderly.Message{Value: make([]byte, size)})
	}
	for i := range msgs {
		msgs[i].Topic, msgs[i].Origin.Offset, msgs[i].Time = "t", int64(i), time.UnixMilli(1e12-int64(i%3)*1e6)
	}
	return msgs
}

func encode(t testing.TB, msgs []orderly.Message, compression kafkago.Compression) []byte {
	batch, err := Encode(nil, msgs, Stamp{Producer: 7}, compression)
	if err != nil {
		t.Fatal(err)
	}
	return batch
}

var decoder = sync.OnceValue(func() Decoder {
	client, err := kgo.NewClient(append(DecoderOptions(), kgo.SeedBrokers("127.0.0.1:1"))...)
	if err != nil {
		panic(err)
	}
	defer client.Close()
	return NewDecoder(client)
})

// decode reads two messages at a time, so that every batch is resumed.
func decode(data []byte, from int64) ([]orderly.Message, error) {
	read := driver.Fetched{Next: from}
	for {
		batch, rest, err := Cut(data)
		if data = rest; batch == nil {
			return read.Messages, err
		}
		if batch.Hide(new([]Aborted)) {
			continue
		}
		var r Reader
		for err = r.Open(decoder(), batch); err == nil && r.More(); {
			err = r.Read(&read, orderly.Queue{Topic: "t"}, &Room{Messages: 2, Bytes: 1 << 20})
		}
		if r.Close(); err != nil {
			return read.Messages, err
		}
	}
}

func seal(batch []byte) []byte {
	binary.BigEndian.PutUint32(batch[lengthAt:], uint32(len(batch)-lengthEnd))
	binary.BigEndian.PutUint32(batch[checksumAt:], crc32.Checksum(batch[checksumEnd:], castagnoli))
	return batch
}

func TestOldFormatIsRead(t *testing.T) {
	old := kmsg.MessageV1{Offset: 7, Magic: 1, Value: []byte("v")}
	old.MessageSize = int32(len(old.AppendTo(nil)) - lengthEnd)
	old.CRC = int32(crc32.ChecksumIEEE(old.AppendTo(nil)[magicAt:]))
	if got, err := decode(old.AppendTo(nil), 0); err != nil || len(got) != 1 || got[0].Origin.Offset != 7 || string(got[0].Value) != "v" {
		t.Errorf("got %v, %v", got, err)
	}
}

func TestRoundTripInEveryCodec(t *testing.T) {
	for compression := range kafkago.Zstd + 1 {
		batch := encode(t, sample(), compression)
		withCutTail := append(slices.Clone(batch), batch[:len(batch)-1]...)
		for _, from := range []int64{0, 2} {
			if got, err := decode(withCutTail, from); err != nil || !reflect.DeepEqual(got, sample()[from:]) {
				t.Errorf("%v from %d: %d messages, %v", compression, from, len(got), err)
			}
		}
	}
}

// franz-go's decoder is the oracle, on batches with holes as compaction leaves them, and with either kind of time.
func TestReaderAgreesWithFranz(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	field := func() []byte {
		return [][]byte{nil, {}, make([]byte, random.IntN(30)), make([]byte, random.IntN(3000))}[random.IntN(4)]
	}
	for range 300 {
		header := kmsg.RecordBatch{FirstOffset: 100, Magic: 2, Attributes: int16(random.IntN(2) * logAppendTime), FirstTimestamp: 1e12, MaxTimestamp: 2e12}
		for ; header.LastOffsetDelta < int32(random.IntN(200)); header.LastOffsetDelta++ {
			record := kmsg.Record{OffsetDelta: header.LastOffsetDelta, TimestampDelta64: random.Int64N(1e6) - 5e5, Key: field(), Value: field()}
			for range random.IntN(3) {
				record.Headers = append(record.Headers, kmsg.Header{Key: "h", Value: field()})
			}
			if record.Length = length(&record); random.IntN(3) > 0 {
				header.Records, header.NumRecords = record.AppendTo(header.Records), header.NumRecords+1
			}
		}
		batch, from := seal(header.AppendTo(nil)), 95+random.Int64N(20)
		fetched, _ := kgo.ProcessFetchPartition(kgo.ProcessFetchPartitionOpts{Offset: from}, &kmsg.FetchResponseTopicPartition{RecordBatches: batch}, nil, nil)
		var want []orderly.Message
		for _, r := range fetched.Records {
			msg := orderly.Message{Topic: "t", Key: r.Key, Value: r.Value, Time: r.Timestamp, Origin: orderly.Origin{Offset: r.Offset}}
			for _, h := range r.Headers {
				msg.Headers = append(msg.Headers, orderly.Header(h))
			}
			want = append(want, msg)
		}
		if got, err := decode(batch, from); err != nil || !reflect.DeepEqual(got, want) {
			t.Fatalf("from %d: got %d messages and %v, want %d", from, len(got), err, len(want))
		}
	}
}

func TestMessagesShareNothingWithTheBatch(t *testing.T) {
	batch := encode(t, sample(), 0)
	got, err := decode(batch, 0)
	clear(batch)
	if err != nil || !reflect.DeepEqual(got, sample()) {
		t.Errorf("the messages changed with the batch, or %v", err)
	}
}

func TestDamageIsNamed(t *testing.T) {
	for at, want := range map[int]string{magicAt: "magic 3", headerSize + 20: "crc"} {
		batch := encode(t, sample(), 0)
		batch[at]++
		if _, err := decode(batch, 0); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
	batch := encode(t, sample(), 0)
	if _, err := decode(seal(batch[:len(batch)-1]), 0); !strings.Contains(fmt.Sprint(err), "damaged") {
		t.Errorf("a batch whose last record is cut gave %v", err)
	}
}

func TestSnappyFrameCannotClaimGigabytes(t *testing.T) {
	for _, packed := range []string{"\x82SNAPPY\x00\x00\x00\x00\x01\x00\x00\x00\x01\xff\x00\x00\x1e", "\xff\xff\xff\xff\x07\x00"} {
		batch := seal(append(encode(t, sample(), kafkago.Snappy)[:headerSize], packed...))
		decoder()
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, err := decode(batch, 0)
		runtime.ReadMemStats(&after)
		if allocated := after.TotalAlloc - before.TotalAlloc; err == nil || allocated > 1<<20 {
			t.Errorf("%q allocated %d bytes and gave %v", packed, allocated, err)
		}
	}
}

func FuzzReader(f *testing.F) {
	for compression := range kafkago.Zstd + 1 {
		f.Add(encode(f, sample()[1:4], compression))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		if data = slices.Clone(data); len(data) > headerSize { // or nearly every input would end at the checksum
			seal(data)
		}
		msgs, _ := decode(data, 1)
		for _, m := range msgs {
			if m.Origin.Offset < 1 {
				t.Fatalf("offset %d is below the start", m.Origin.Offset)
			}
		}
	})
}
