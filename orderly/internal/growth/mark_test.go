package growth_test

import (
	"encoding/hex"
	"fmt"
	"math"
	"testing"

	"github.com/evenkeel/evenkeel/orderly/driver"
	"github.com/evenkeel/evenkeel/orderly/internal/growth"
)

func TestGoldenMarks(t *testing.T) {
	// XXH64("abc") ends in 0x70999, which is 9vvd in base 36.
	for text, mark := range map[string]growth.Mark{
		"1s6.1.s44we8.9vvd":         {Kind: growth.Steady, Count: 6, Clock: 1, At: 1_700_000_000},
		"1c3uw.gjdgxs.s44we8.9vvd":  {Kind: growth.Switched, Count: 5000, Clock: 1e9, At: 1_700_000_000},
		"1do.-zik0zj.s44we8.9vvd.3": {Kind: growth.Declared, Count: 24, Clock: -math.MaxInt32, At: 1_700_000_000, Brokers: 3},
	} {
		if got := string(mark.Text("abc")); got != text {
			t.Errorf("%+v is written as %s, want %s", mark, got, text)
		}
		if got, ok := growth.ParseMark([]byte(text+".later"), growth.TopicCheck("abc")); !ok || got != mark {
			t.Errorf("%s is read as %+v, %v", text, got, ok)
		}
		if _, ok := growth.ParseMark([]byte(text), growth.TopicCheck("abc-dead")); ok {
			t.Errorf("%s counts in another topic", text)
		}
	}
}

func TestGoldenRouting(t *testing.T) {
	routing := growth.Routing{Read: true, Checked: true, Held: true, Count: 6, At: 300, Lower: 4, LowerAt: 2, Clock: 128}
	data := routing.Bytes()
	if got, want := hex.EncodeToString(data), "010306ac0204028001"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
	if got := growth.ParseRouting(append(data, "later"...)); got != routing {
		t.Errorf("it is read as %+v", got)
	}
	largest := growth.Routing{Read: true, Count: math.MaxInt32, At: math.MaxInt64, Lower: math.MaxInt32, LowerAt: math.MaxInt64, Clock: math.MaxInt64}
	if size := len(largest.Bytes()); size > driver.MaxRouting {
		t.Errorf("the largest has %d bytes", size)
	}
}

func TestStripLeavesTheOldHeadersAlone(t *testing.T) {
	headers := []driver.Header{{Key: driver.MarkHeader, Value: []byte("1")}, {Key: "a"}, {Key: driver.MarkHeader, Value: []byte("2")}, {Key: "b"}}
	before, msg := fmt.Sprint(headers), driver.Message{Headers: headers}
	if text := growth.Strip(&msg); string(text) != "2" || fmt.Sprint(msg.Headers) != "[{a []} {b []}]" || fmt.Sprint(headers) != before {
		t.Errorf("got %q and %v, from what is now %v", text, msg.Headers, headers)
	}
}

func FuzzParse(f *testing.F) {
	f.Add([]byte("1s6.1.s44we8.9vvd"))
	f.Add([]byte{1, 3, 6, 0xac, 2, 4, 2, 0x80, 1})
	check := growth.TopicCheck("abc")
	f.Fuzz(func(t *testing.T, data []byte) {
		if mark, ok := growth.ParseMark(data, check); ok {
			if again, _ := growth.ParseMark(mark.Text("abc"), check); again != mark {
				t.Errorf("%+v comes back as %+v", mark, again)
			}
		}
		if routing := growth.ParseRouting(data); growth.ParseRouting(routing.Bytes()) != routing {
			t.Errorf("%+v does not come back", routing)
		}
	})
}
