package orderly

import (
	"math/rand/v2"
	"testing"

	"github.com/evenkeel/evenkeel/orderly/driver"
)

// TestLedgerAgainstASet compares progress with a plain set of unfinished offsets, over queues with holes, and hands
// that progress to a new ledger now and then.
func TestLedgerAgainstASet(t *testing.T) {
	for seed := range uint64(300) {
		random := rand.New(rand.NewPCG(seed, 2))
		var offsets []int64
		unfinished := map[int64]bool{}
		for offset := range int64(80) {
			if random.IntN(4) > 0 {
				offsets, unfinished[offset] = append(offsets, offset), true
			}
		}
		var l ledger
		var open []*item
		read := 0
		for range 300 {
			switch step := random.IntN(20); {
			case step == 0:
				p := l.progress()
				l, open, read = ledger{position: p.Next, inherited: p.Done}, nil, 0
			case step < 12 && read < len(offsets):
				offset := offsets[read]
				if read++; offset < l.position {
					continue
				}
				if l.finishedBefore(offset) {
					l.skip(offset)
					continue
				}
				open = append(open, &item{msg: Message{Origin: Origin{Offset: offset}}})
				l.add(open[len(open)-1])
			case len(open) > 0:
				i := random.IntN(len(open))
				l.remove(open[i])
				delete(unfinished, open[i].msg.Origin.Offset)
				open = append(open[:i], open[i+1:]...)
			}
			checkProgress(t, l.progress(), offsets, unfinished)
		}
	}
}

func checkProgress(t *testing.T, p driver.Progress, offsets []int64, unfinished map[int64]bool) {
	t.Helper()
	end := p.Next
	for _, span := range p.Done {
		if span.From <= end || span.To <= span.From {
			t.Fatalf("spans touch or are out of order: %v", p)
		}
		end = span.To
	}
	for _, offset := range offsets {
		finished := offset < p.Next
		for _, span := range p.Done {
			finished = finished || span.From <= offset && offset < span.To
		}
		if finished == unfinished[offset] {
			t.Fatalf("%v is wrong about offset %d", p, offset)
		}
	}
}
