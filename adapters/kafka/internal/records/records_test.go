package records

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	kafkago "github.com/segmentio/kafka-go"

	"github.com/evenkeel/evenkeel/orderly"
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

func decode(data []byte, from int64) (msgs []orderly.Message, err error) {
	whole, _, err := Whole(data)
	reader := Reader{Topic: "t"}
	for reader.Reset(whole, nil); err == nil && !reader.Done(); {
		msgs, err = reader.Read(msgs, from, len(msgs)+2)
	}
	return msgs, err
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

func TestDamageIsNamed(t *testing.T) {
	for at, want := range map[int]string{magicAt: "format 3", headerSize + 20: "checksum"} {
		batch := encode(t, sample(), 0)
		batch[at]++
		if _, err := decode(batch, 0); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func TestSnappyFrameCannotClaimGigabytes(t *testing.T) {
	for _, packed := range []string{"\x82SNAPPY\x00\x00\x00\x00\x01\x00\x00\x00\x01\xff\x00\x00\x1e", "\xff\xff\xff\xff\x07\x00"} {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, err := unpack(kafkago.Snappy, []byte(packed))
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
			binary.BigEndian.PutUint32(data[lengthAt:], uint32(len(data)-lengthEnd))
			binary.BigEndian.PutUint32(data[checksumAt:], crc32.Checksum(data[checksumEnd:], castagnoli))
		}
		msgs, _ := decode(data, 1)
		for _, m := range msgs {
			if m.Origin.Offset < 1 {
				t.Fatalf("offset %d is below the start", m.Origin.Offset)
			}
		}
	})
}
