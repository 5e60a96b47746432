package codec

import (
	"bytes"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/evenkeel/evenkeel/internal/remoting"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

var separators = strings.NewReplacer("=", "\x01", ";", "\x02")

func TestGoldenProperties(t *testing.T) {
	for want, msg := range map[string]driver.Message{
		"UNIQ_KEY=id-1;EVENKEEL_BORN=1000;SHARDING_KEY=k;__SHARDINGKEY=k;TAGS=paid;": {
			ID: "id-1", Time: time.UnixMilli(1000), Key: []byte("k"), Headers: []driver.Header{{Key: PropertyTag, Value: []byte("paid")}},
		},
		"UNIQ_KEY=id-2;EVENKEEL_BORN=1000;EVENKEEL_TIME=1005;EVENKEEL_KEY64=1;SHARDING_KEY=AAEC;__SHARDINGKEY=AAEC;" +
			"EVENKEEL_HEADER64_0=YWJj:;EVENKEEL_HEADER64_1=YWJj:////;": {
			ID: "id-2", Time: time.UnixMilli(1005), Key: []byte{0, 1, 2},
			Headers: []driver.Header{{Key: "abc"}, {Key: "abc", Value: []byte{255, 255, 255}}},
		},
	} {
		if got := string(appendProperties(nil, &msg, 1000)); got != separators.Replace(want) {
			t.Errorf("got %q, want %s", got, want)
		}
	}
}

func TestGoldenRetry(t *testing.T) {
	batch, _ := EncodeBatch([]driver.Message{{ID: "x", Time: time.UnixMilli(7)}}, true)
	if got, want := string(batch[remoting.EntryOverhead:]), "UNIQ_KEY=x;EVENKEEL_BORN=7;EVENKEEL_AGAIN=1;"; got != separators.Replace(want) {
		t.Errorf("got %q, want %s", got, want)
	}
}

func TestOnlyOurOwnIDsAreTrusted(t *testing.T) {
	for properties, want := range map[string]string{
		"UNIQ_KEY=x;EVENKEEL_BORN=7":               "x",
		"EVENKEEL_BORN=7;UNIQ_KEY=x":               "x",
		"UNIQ_KEY=x":                               "",
		"UNIQ_KEY=x;EVENKEEL_BORN=6":               "",
		"UNIQ_KEY=x;EVENKEEL_BORN=7;RETRY_TOPIC=t": "",
	} {
		var msg driver.Message
		if Decode(&msg, remoting.Record{Born: 7, Properties: []byte(separators.Replace(properties))}); msg.ID != want {
			t.Errorf("%s has the id %q, want %q", properties, msg.ID, want)
		}
		if got := msg.Envelope.MessageID(); got != "x" {
			t.Errorf("the envelope of %s has the id %q", properties, got)
		}
	}
}

func TestMessagesThatCannotBeStoredAreRefused(t *testing.T) {
	for text, msg := range map[string]driver.Message{
		`"DELAY" is reserved`:        {Headers: []driver.Header{{Key: "DELAY", Value: []byte("3")}}},
		`"SHARDING_KEY" is reserved`: {Headers: []driver.Header{{Key: "SHARDING_KEY"}}},
		"stored twice":               {Key: bytes.Repeat([]byte("k"), 16_000)},
		"the limit is 32000":         {Headers: make([]driver.Header, 2000)},
	} {
		if err := Check(msg); err == nil || !strings.Contains(err.Error(), text) {
			t.Errorf("got the error %v, want one that says %q", err, text)
		}
	}
}

func describe(msg driver.Message) string {
	return fmt.Sprintf("%q %q %q %d", msg.ID, msg.Key, msg.Headers, msg.Time.UnixMilli())
}

func FuzzMessageRoundTrip(f *testing.F) {
	f.Add([]byte("k"), "name", []byte("value"), int32(5), uint16(1))
	f.Add([]byte{1, 2}, "", []byte{}, int32(-5), uint16(3))
	f.Add(make([]byte, 9000), "\x02", []byte{0xff}, int32(0), uint16(200))
	f.Fuzz(func(t *testing.T, key []byte, name string, value []byte, ms int32, headers uint16) {
		sent := driver.Message{ID: strings.Repeat("i", 40), Key: key, Time: time.UnixMilli(int64(ms))}
		for range headers % 2048 {
			sent.Headers = append(sent.Headers, driver.Header{Key: name, Value: value})
		}
		if Check(sent) != nil {
			return
		}
		properties := appendProperties(nil, &sent, 5)
		var got driver.Message
		Decode(&got, remoting.Record{Born: 5, Properties: properties})
		if len(properties) > maxProperties || describe(got) != describe(sent) {
			t.Errorf("sent %s in %d bytes, got %s", describe(sent), len(properties), describe(got))
		}
	})
}

// Whatever is read must be fit to send on, or it could never become a dead letter.
func FuzzDecodeMessage(f *testing.F) {
	for _, seed := range []string{"DELAY=1;a=b;__SHARDINGKEY=k", "EVENKEEL_KEY64=1;SHARDING_KEY=!", "EVENKEEL_HEADER64_0=V0FJVA==:;=;;x"} {
		f.Add([]byte(separators.Replace(seed)))
	}
	f.Fuzz(func(t *testing.T, properties []byte) {
		var msg driver.Message
		Decode(&msg, remoting.Record{Properties: properties})
		if err := Check(msg); err != nil && len(properties) < 1000 {
			t.Error(err)
		}
	})
}
