package remoting

import (
	"bytes"
	"compress/zlib"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"maps"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"
)

func jsonFrame(header, body string) []byte {
	return append(binary.BigEndian.AppendUint32(nil, uint32(len(header))), header+body...)
}

func TestJSONHeader(t *testing.T) {
	got, err := decodeFrame(jsonFrame(`{"code":17,"opaque":-2,"flag":1,"remark":"no","extFields":{"a":"b"},"language":"JAVA"}`, "body"))
	want := &Command{Code: 17, Opaque: 1<<32 - 2, Flag: 1, Remark: "no", Fields: Fields{"a": "b"}, Body: []byte("body")}
	if err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v and %v, want %+v", got, err, want)
	}
}

func TestAnotherProtocolIsNamed(t *testing.T) {
	if _, err := ReadCommand(strings.NewReader("HTTP/1.1 400 Bad Request")); err == nil || !strings.Contains(err.Error(), "RocketMQ port") {
		t.Errorf("got %v", err)
	}
}

// The signature is from: printf 'akst12body' | openssl dgst -sha1 -hmac sk -binary | base64
func TestSignatureCoversTheToken(t *testing.T) {
	c := Command{Fields: Fields{"b": "2", "a": "1"}, Body: []byte("body")}
	c.sign(Credentials{AccessKey: "ak", SecretKey: "sk", SecurityToken: "st"})
	if want := (Fields{"a": "1", "b": "2", "AccessKey": "ak", "SecurityToken": "st", "Signature": "AjJ22uavabIhyFfus0fjByvIzBg="}); !maps.Equal(c.Fields, want) {
		t.Errorf("got %v, want %v", c.Fields, want)
	}
}

func FuzzFrame(f *testing.F) {
	f.Add((&Command{Code: 11, Opaque: 7, Remark: "r", Fields: Fields{"a": "b"}}).AppendHead(nil)[4:])
	f.Add(jsonFrame(`{"code":1}`, "body"))
	f.Fuzz(func(t *testing.T, frame []byte) {
		first, err := decodeFrame(frame)
		if err != nil || frame[0] != headerBinary {
			return
		}
		first.Version = version494
		second, err := ReadCommand(bytes.NewReader(append(first.AppendHead(nil), first.Body...)))
		if err != nil || !reflect.DeepEqual(first, second) {
			t.Errorf("%+v came back as %+v, %v", first, second, err)
		}
	})
}

const sampleRoute = `{"brokerDatas":[{"brokerAddrs":{0:"[::1]:10911",1:"::1:10921"},"brokerName":"a"},{"brokerAddrs":{"1":"h:3"},"brokerName":"b"}],
"queueDatas":[{"brokerName":"a","perm":6,"readQueueNums":4,"writeQueueNums":2},{"brokerName":"b","perm":4,"readQueueNums":1,"writeQueueNums":1}]}`

func TestRoute(t *testing.T) {
	got, err := decodeRoute([]byte(sampleRoute))
	want := Route{
		"a": {Master: "[::1]:10911", Replicas: []string{"[::1]:10921"}, ReadQueues: 4, WriteQueues: 2, Readable: true, Writable: true},
		"b": {Replicas: []string{"h:3"}, ReadQueues: 1, WriteQueues: 1, Readable: true},
	}
	if err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %v and %v, want %v", got, err, want)
	}
}

func FuzzRoute(f *testing.F) {
	f.Add([]byte(sampleRoute))
	f.Add([]byte(`{"queueDatas":[{"readQueueNums":2000000000}]}`))
	f.Fuzz(func(t *testing.T, body []byte) {
		route, _ := decodeRoute(body)
		for _, p := range route {
			if p.ReadQueues < 0 || p.ReadQueues > MaxQueues {
				t.Errorf("accepted %+v", p)
			}
		}
	})
}

func FuzzMasters(f *testing.F) {
	f.Add([]byte(`{"brokerAddrTable":{"a":{"brokerAddrs":{0:"h:1"}},"b":{"brokerAddrs":{1:"h:2"}}}}`))
	f.Fuzz(func(t *testing.T, body []byte) {
		if masters, _ := decodeMasters(body); slices.Contains(slices.Collect(maps.Values(masters)), "") {
			t.Errorf("a master has no address: %v", masters)
		}
	})
}

// stored lays a message out as a broker does, at offset 5 and born at 6.
func stored(magic uint32, flags int, body []byte) []byte {
	be := binary.BigEndian
	b := append(be.AppendUint32(make([]byte, 4), magic), make([]byte, 12)...)
	b = be.AppendUint64(be.AppendUint64(b, 5), 0)
	b = be.AppendUint64(be.AppendUint32(b, uint32(flags)), 6)
	b = append(b, make([]byte, 36+12*(flags>>4&1+flags>>5&1))...)
	b = append(be.AppendUint32(b, uint32(len(body))), body...)
	if magic == magicLongTopic {
		b = append(b, 0)
	}
	b = append(b, "\x01t\x00\x03a\x01b"...)
	be.PutUint32(b, uint32(len(b)))
	return b
}

func compressed[W io.WriteCloser](newWriter func(io.Writer) W, body []byte) []byte {
	var out bytes.Buffer
	w := newWriter(&out)
	_, _ = w.Write(body)
	_ = w.Close()
	return out.Bytes()
}

func storedSamples() map[string][]byte {
	body := []byte("body")
	newZstd := func(w io.Writer) *zstd.Encoder {
		encoder, _ := zstd.NewWriter(w)
		return encoder
	}
	return map[string][]byte{
		"plain":      stored(magicShortTopic, 0, body),
		"long topic": stored(magicLongTopic, 0, body),
		"IPv6":       stored(magicShortTopic, flagBornHostV6|flagStoreHostV6, body),
		"old zlib":   stored(magicShortTopic, 0x001, compressed(zlib.NewWriter, body)),
		"lz4":        stored(magicShortTopic, 0x101, compressed(lz4.NewWriter, body)),
		"zstd":       stored(magicShortTopic, 0x201, compressed(newZstd, body)),
		"zlib":       stored(magicShortTopic, 0x301, compressed(zlib.NewWriter, body)),
		"batch":      stored(magicShortTopic, flagInnerBatch, AppendEntry(nil, body, []byte("a\x01b"))),
	}
}

func readAll(data []byte) (read []string, _ error) {
	for record, err := range ReadRecords(data) {
		if err != nil {
			return read, err
		}
		text := fmt.Sprintf("%d %d %s", record.Offset, record.Born, record.Body)
		for name, value := range Properties(record.Properties) {
			text += fmt.Sprintf(" %s=%s", name, value)
		}
		read = append(read, text)
	}
	return read, nil
}

func TestRecords(t *testing.T) {
	for name, data := range storedSamples() {
		if got, err := readAll(data); err != nil || !slices.Equal(got, []string{"5 6 body a=b"}) {
			t.Errorf("%s: got %q and %v", name, got, err)
		}
		for cut := 1; cut < len(data); cut++ {
			if got, err := readAll(slices.Concat(data, data[:cut])); err == nil || len(got) != 1 {
				t.Fatalf("%s, then its first %d bytes: got %q and %v", name, cut, got, err)
			}
		}
	}
}

func TestZstdWindowIsNotAllocated(t *testing.T) {
	var frame bytes.Buffer
	encoder, _ := zstd.NewWriter(&frame, zstd.WithWindowSize(32<<20))
	_, _ = encoder.Write([]byte("body"))
	_ = encoder.Flush() // so that the frame declares its window instead of its size
	_ = encoder.Close()
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	body, err := expand(2, frame.Bytes())
	runtime.ReadMemStats(&after)
	if allocated := after.TotalAlloc - before.TotalAlloc; err != nil || string(body) != "body" || allocated > 1<<20 {
		t.Errorf("got %q and %v for %d bytes allocated", body, err, allocated)
	}
}

func TestBodyPastTheLimitIsRefused(t *testing.T) {
	encoder, _ := zstd.NewWriter(nil)
	megabyte := encoder.EncodeAll(make([]byte, 1<<20), nil)
	if _, err := expand(2, bytes.Repeat(megabyte, maxFrame>>20+1)); !errors.Is(err, zstd.ErrDecoderSizeExceeded) {
		t.Errorf("got %v", err)
	}
}

func TestEntriesOfAStoredBatchCountUp(t *testing.T) {
	batch := AppendEntry(AppendEntry(nil, []byte("x"), nil), []byte("y"), nil)
	if got, err := readAll(stored(magicShortTopic, flagInnerBatch, batch)); err != nil || !slices.Equal(got, []string{"5 6 x", "6 6 y"}) {
		t.Errorf("got %q and %v", got, err)
	}
}

func TestEntryIsAsTheStockClientWritesIt(t *testing.T) {
	want := primitive.NewMessage("t", []byte("body")).WithTag("x").Marshal()
	if got := AppendEntry(nil, []byte("body"), []byte("TAGS\x01x\x02")); !bytes.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestUnreadableRecordKeepsItsBodyAndEndsNothing(t *testing.T) {
	for _, flags := range []int{0x101, 0x201, 0x301, 0x701, flagInnerBatch} {
		var got []string
		for record, err := range ReadRecords(slices.Concat(stored(magicShortTopic, flags, []byte("not packed")), stored(magicShortTopic, 0, []byte("next")))) {
			got = append(got, fmt.Sprintf("%s %t %v", record.Body, record.Unreadable != nil, err))
		}
		if want := []string{"not packed true <nil>", "next false <nil>"}; !slices.Equal(got, want) {
			t.Errorf("flags %#x: got %q, want %q", flags, got, want)
		}
	}
}

var resetSamples = []string{
	`{"offsetTable":{{"brokerName":"a","queueId":0,"topic":"t"}:7,{"brokerName":"a","queueId":1,"topic":"t"}:0}}`,
	`{"offsetTable":[{"brokerName":"a","offset":7,"queueId":0,"topic":"t"},{"brokerName":"a","offset":0,"queueId":1,"topic":"t"}]}`,
}

func TestResets(t *testing.T) {
	for _, body := range resetSamples {
		if got, want := decodeResets([]byte(body)), (map[Queue]int64{{"t", "a", 0}: 7, {"t", "a", 1}: 0}); !maps.Equal(got, want) {
			t.Errorf("%s: got %v", body, got)
		}
	}
}

func FuzzResets(f *testing.F) {
	for _, body := range resetSamples {
		f.Add([]byte(body))
	}
	f.Fuzz(func(t *testing.T, body []byte) {
		for queue, offset := range decodeResets(body) {
			if offset < 0 {
				t.Errorf("%v was reset to %d", queue, offset)
			}
		}
	})
}

func FuzzRecords(f *testing.F) {
	for _, data := range storedSamples() {
		f.Add(data)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		for record, err := range ReadRecords(data) {
			for _, value := range Properties(record.Properties) {
				if err == nil && cap(value) > len(value) {
					t.Error("an append to a property would overwrite the next")
				}
			}
		}
	})
}
