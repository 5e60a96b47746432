package kafka

import (
	"slices"
	"testing"

	"github.com/evenkeel/evenkeel/orderly/driver"
)

const goldenDone = "evenkeel1:6AcBAgXgBQ"

var goldenProgress = driver.Progress{Next: 1000, Done: []driver.Span{{From: 1001, To: 1003}, {From: 1008, To: 1744}}}

func TestCommitMetadataGolden(t *testing.T) {
	if got, whole := encodeDone(goldenProgress, 4096); got != goldenDone || !whole {
		t.Errorf("encoded %q, whole %v", got, whole)
	}
	if got := decodeDone(1000, goldenDone); !slices.Equal(got, goldenProgress.Done) {
		t.Errorf("decoded %v", got)
	}
}

func TestCommitMetadataIsCutFromTheTop(t *testing.T) {
	p := driver.Progress{Next: 1 << 40}
	for i := range int64(3000) {
		p.Done = append(p.Done, driver.Span{From: p.Next + 3*i + 1, To: p.Next + 3*i + 3})
	}
	for limit, spans := range map[int]int{0: 0, 20: 0, 21: 1, 4096: 1529, 9000: 3000} {
		metadata, whole := encodeDone(p, limit)
		if got := decodeDone(p.Next, metadata); len(metadata) > limit || !slices.Equal(got, p.Done[:spans]) || whole != (spans == 3000) {
			t.Errorf("limit %d: %d bytes, %d spans, whole %v", limit, len(metadata), len(got), whole)
		}
	}
}

func TestForeignCommitMetadataIsIgnored(t *testing.T) {
	for _, metadata := range []string{"", "host-7", "evenkeel2:6AcBAgXgBQ", "evenkeel1:", "evenkeel1:!!", goldenDone[:len(goldenDone)-3]} {
		if got := decodeDone(1000, metadata); got != nil {
			t.Errorf("%q gave %v", metadata, got)
		}
	}
	if got := decodeDone(5, goldenDone); got != nil {
		t.Errorf("the list outlived a move of the offset: %v", got)
	}
}

func FuzzDecodeDone(f *testing.F) {
	f.Add(int64(1000), goldenDone)
	f.Fuzz(func(t *testing.T, next int64, metadata string) {
		end := next
		for _, span := range decodeDone(next, metadata) {
			if span.From <= end || span.To <= span.From {
				t.Fatalf("span %v follows %d", span, end)
			}
			end = span.To
		}
	})
}
