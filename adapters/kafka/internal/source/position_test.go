package source

import (
	"math/rand/v2"
	"testing"

	"github.com/evenkeel/evenkeel/internal/kafka/commitmeta"
)

// endOf answers as a broker does about a log that is given as each offset's epoch.
func endOf(log []int32) func(int32) (epochEnd, error) {
	return func(epoch int32) (answer epochEnd, _ error) {
		for offset, e := range log {
			if e <= epoch {
				answer = epochEnd{e, int64(offset) + 1}
			}
		}
		return answer, nil
	}
}

// Two logs share a prefix, and then have epochs that the other lacks. The reader may have started anywhere.
func TestResumingNeverPassesWhereTheLogsPart(t *testing.T) {
	exact := 0
	for seed := range uint64(3000) {
		r := rand.New(rand.NewPCG(seed, 0))
		extend := func(log []int32, epoch, step int32) []int32 {
			for range r.IntN(30) {
				if r.IntN(4) == 0 {
					epoch += step
				}
				log = append(log, epoch)
			}
			return log
		}
		shared := extend([]int32{0}, 0, 2)
		last := shared[len(shared)-1]
		read := extend(append([]int32{}, shared...), last+int32(2*r.IntN(2)), 2)
		now := extend(append([]int32{}, shared...), last+1, 2)

		var h history
		for offset := int64(r.IntN(len(read))); offset < int64(len(read)); offset++ {
			if !h.observe(read[offset], offset, offset+1) || h.at(offset) != read[offset] {
				t.Fatalf("seed %d: offset %d of %v gave %v", seed, offset, read, h)
			}
		}
		got, _ := h.agreesUpTo(endOf(now))
		if got > int64(len(shared)) || got >= 0 && got < int64(len(shared)) {
			t.Fatalf("seed %d: %v and %v part at %d, not %d", seed, read, now, len(shared), got)
		}
		if got >= 0 {
			exact++
		}
		if same, _ := h.agreesUpTo(endOf(read)); same != h.end {
			t.Fatalf("seed %d: an unchanged log agrees only up to %d", seed, same)
		}
	}
	if exact < 1000 {
		t.Errorf("only %d cases could resume where the logs part", exact)
	}
}

func TestRereadBatchOfAnotherEpochIsNoticed(t *testing.T) {
	h := history{[]commitmeta.Epoch{{Number: 3, From: 10}}, 50}
	if !h.observe(2, 0, 10) || !h.observe(3, 10, 20) || h.observe(4, 20, 30) {
		t.Error("only the last batch contradicts the history")
	}
}

func TestTruncateTakesBackAllThatIsBeyond(t *testing.T) {
	c := truncate(commitmeta.Commit{
		Next: 10, Done: []commitmeta.Span{{From: 12, To: 30}, {From: 40, To: 50}}, ReadTo: 60,
		SetAside: []commitmeta.SetAside{{Hash: 1, From: 5}, {Hash: 2, From: 20}},
		Epochs:   []commitmeta.Epoch{{Number: 1}, {Number: 2, From: 20}},
	}, 20)
	if c.Next != 10 || len(c.Done) != 1 || c.Done[0].To != 20 || len(c.SetAside) != 1 || len(c.Epochs) != 1 || c.ReadTo != 20 {
		t.Errorf("got %+v", c)
	}
}

func TestWhichPartitionsExistedAtTheFirstRun(t *testing.T) {
	const now, earlier = 1, 2
	for name, c := range map[string]struct {
		topic    string // of the one commit that the group has
		run      commitmeta.FirstRun
		current  bool
		replaced bool
		want     int32
	}{
		"the group is new":                    {want: 8},
		"only another client has committed":   {topic: "t", current: true, want: 8},
		"the topic has grown":                 {"t", commitmeta.FirstRun{Partitions: 4, Digest: earlier}, true, false, 4},
		"a peer has saved only another topic": {"u", commitmeta.FirstRun{Partitions: 2, Digest: now}, true, false, 8},
		"the topic is new to the group":       {"u", commitmeta.FirstRun{Partitions: 2, Digest: earlier}, true, false, 0},
		"the commit is an earlier topic's":    {"t", commitmeta.FirstRun{Partitions: 4, Digest: earlier}, false, false, 0},
		"the member saw the topic replaced":   {replaced: true, want: 0},
	} {
		runs := firstRuns{now: now}
		runs.add(c.topic, c.run, c.current)
		if got := runs.of("t", 8, c.replaced); got.Partitions != c.want || got.Digest == 0 {
			t.Errorf("%s: got %+v, want %d partitions", name, got, c.want)
		}
	}
}
