package commitmeta

import (
	"encoding/base64"
	"reflect"
	"slices"
	"testing"
)

const (
	golden1 = "evenkeel1:6AcBAgXgBQ"
	golden2 = "evenkeel2:kAMBEAEAAAAAAAAAAAAAAAAAAAICBQzvm68FAwjQDwPsDgWgBgYFcm91dGUHAj-ABBfYBP7cuph2VDIQAAcAAAAAAAAAAcwIAAUFAQIF4AU"
)

var sample = Commit{
	Version: 2, TopicID: [16]byte{1, 15: 2}, FirstRun: FirstRun{12, 0xabcdef}, Epochs: []Epoch{{3, 100}, {5, 1200}}, ReadTo: 2000,
	Next: 1000, Done: []Span{{1001, 1003}, {1008, 1744}}, SetAside: []SetAside{{0xfedcba9876543210, 400, 7}, {1, 1500, 0}},
	Routing: []byte("route"), Load: []byte{0x3f, 0x80},
}

func TestCommitMetadataGolden(t *testing.T) {
	if got, whole := sample.Encode(4096); got != golden2 || !whole {
		t.Errorf("encoded %q, whole %v", got, whole)
	}
	if got := Decode(400, golden2); !reflect.DeepEqual(got, sample) {
		t.Errorf("decoded %+v", got)
	}
	if got := Decode(1000, golden1); !reflect.DeepEqual(got, Commit{Version: 1, Next: 1000, Done: sample.Done}) {
		t.Errorf("version 1 decoded as %+v", got)
	}
	if got := sample.Unfinished(2000); got != 1000-2-736+7 {
		t.Errorf("%d unfinished", got)
	}
}

func TestUnknownFieldIsSkipped(t *testing.T) {
	data := appendField(appendField(appendNumbers(nil, 7), 100, []byte("later")), tagDone, []byte{1, 2})
	got := Decode(7, prefix2+base64.RawURLEncoding.EncodeToString(data))
	if !reflect.DeepEqual(got, Commit{Version: 2, Next: 7, Done: []Span{{8, 10}}}) {
		t.Errorf("decoded %+v", got)
	}
}

func TestWhatIsCutIsSafeToCut(t *testing.T) {
	c := sample
	c.Done = nil
	for i := range int64(3000) {
		c.Done = append(c.Done, Span{c.Next + 3*i + 1, c.Next + 3*i + 3})
	}
	kept := 0
	for limit := 0; limit < 9000; limit += 1 + limit/50 {
		text, whole := c.Encode(limit)
		got := Decode(c.Offset(), text)
		onlyOffset := got.Next == c.Offset() && got.Done == nil && got.SetAside == nil
		prefix := got.Next == c.Next && slices.Equal(got.SetAside, c.SetAside) && slices.Equal(got.Done, c.Done[:len(got.Done)])
		if len(text) > limit || !onlyOffset && !prefix || len(got.Done) < kept || whole != (len(got.Done) == len(c.Done)) {
			t.Fatalf("limit %d: %d bytes, next %d, %d spans, whole %v", limit, len(text), got.Next, len(got.Done), whole)
		}
		kept = len(got.Done)
	}
	if kept != len(c.Done) {
		t.Errorf("%d spans fit", kept)
	}
}

func TestForeignTextIsIgnored(t *testing.T) {
	for _, text := range []string{"", "host-7", "evenkeel3:6AcBAgXgBQ", "evenkeel1:", "evenkeel2:!!", golden1[:len(golden1)-3], golden2} {
		if got := Decode(1000, text); !reflect.DeepEqual(got, Commit{Next: 1000}) {
			t.Errorf("%q gave %+v", text, got)
		}
	}
}

func FuzzDecode(f *testing.F) {
	f.Add(int64(1000), golden1)
	f.Add(int64(400), golden2)
	f.Fuzz(func(t *testing.T, offset int64, text string) {
		c := Decode(offset, text)
		if c.Offset() != offset {
			t.Fatalf("the offset became %d", c.Offset())
		}
		if c.Version == 0 {
			return
		}
		c.Version = 2
		if again, _ := c.Encode(1 << 30); !reflect.DeepEqual(Decode(offset, again), c) {
			t.Errorf("%+v came back as %+v", c, Decode(offset, again))
		}
	})
}
