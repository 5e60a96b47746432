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
	"sync"
	"testing"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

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

var decoder = sync.OnceValue(func() Decoder {
	client, err := kgo.NewClient(append(DecoderOptions(), kgo.SeedBrokers("127.0.0.1:1"))...)
	if err != nil {
		panic(err)
	}
	defer client.Close()
	return NewDecoder(client)
})

func decode(data []byte, from int64) (msgs []orderly.Message, err error) {
	for err == nil {
		var batch Batch
		if batch, data, err = Cut(data); batch == nil {
			break
		}
		if !batch.Hide(new([]Aborted)) {
			msgs, err = decoder().Decode(msgs, batch, orderly.Queue{Topic: "t"}, from)
		}
	}
	return msgs, err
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
