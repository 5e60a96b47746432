package ordercheck_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	oc "github.com/evenkeel/evenkeel/itest/ordercheck"
)

type counts = map[oc.Kind]uint64

func found(r oc.Report) counts {
	all := counts{}
	for kind := oc.Lost; kind <= oc.Overlapped; kind++ {
		if n := r.Count(kind); n > 0 {
			all[kind] = n
		}
	}
	return all
}

// events reads a script: "a3" is owner a handling 3, "a3(" its start, "a3)" its success, "a3!" its failure, and "a0x"
// the owner's death.
func events(script string) (all []oc.Event) {
	for word := range strings.FieldsSeq(script) {
		steps := map[string][]oc.Step{
			"": {oc.Began, oc.Succeeded}, "(": {oc.Began}, ")": {oc.Succeeded}, "!": {oc.Failed}, "x": {oc.Died},
		}[word[2:]]
		for _, step := range steps {
			all = append(all, oc.Event{Step: step, Owner: int(word[0] - 'a'), Key: "k \n\xff.", Seq: uint64(word[1] - '0')})
		}
	}
	return all
}

var scripts = []struct {
	name, script string
	want         counts
}{
	{"in order", "a1 a2 b3 a4", counts{}},
	{"retried in place", "a1 a2( a2! a2( a2! a2 a3 a4", counts{}},
	{"last lost", "a1 a2 a3", counts{oc.Lost: 1}},
	{"all lost", "", counts{oc.Lost: 4}},
	{"middle lost", "a1 a4", counts{oc.Lost: 2, oc.Skipped: 1}},
	{"failure is not handling", "a1 a2 a3 a4( a4!", counts{oc.Lost: 1}},
	{"went on past a failure", "a1 a2( a2! a3( a3! a2 a3 a4", counts{oc.Skipped: 1}},
	{"repeated", "a1 a2 a2 a3 a4", counts{oc.Repeated: 1}},
	{"replayed run", "a1 a2 a3 a2 a3 a4", counts{oc.Repeated: 2}},
	{"replay of a replay", "a1 a2 a3 b1 b2 c1 c2 c3 c4", counts{oc.Repeated: 5}},
	{"inverted", "a1 a3 a2 a4", counts{oc.Skipped: 1, oc.Inverted: 1}},
	{"inverted across owners", "a1 b3 b4 a2", counts{oc.Skipped: 1, oc.Inverted: 1}},
	{"reversed", "a4 a3 a2 a1", counts{oc.Skipped: 1, oc.Inverted: 3}},
	{"late copy", "a1 a2 a1 a3 a4", counts{oc.Repeated: 1, oc.Stale: 1}},
	{"replay with a hole", "a1 a2 a3 b1 b3 b4", counts{oc.Repeated: 2, oc.Stale: 1}},
	{"cut-off owner goes on", "a1 b1 b2 b3 a2 b4", counts{oc.Repeated: 2}},
	{"overlap of neighbours", "a1( a2( a1) a2) a3 a4", counts{oc.Overlapped: 1, oc.Skipped: 1}},
	{"overlap of owners", "a1 a2( b2( a2! b2) b3 b4", counts{oc.Overlapped: 1}},
	{"the dead overlap nothing", "a1 a2( a0x b2 b3 b4", counts{}},
}

func TestFindings(t *testing.T) {
	for _, tc := range scripts {
		t.Run(tc.name, func(t *testing.T) {
			told := counts{}
			c := oc.Checker{OnFinding: func(f oc.Finding) { told[f.Kind]++ }}
			c.Expect([]byte(events("a1")[0].Key), 4)
			for _, e := range events(tc.script) {
				c.Apply(e)
			}
			r := c.Report()
			if !maps.Equal(found(r), tc.want) {
				t.Errorf("found %v, want %v", found(r), tc.want)
			}
			if lost := r.Count(oc.Lost); lost > 0 {
				told[oc.Lost] = lost
			}
			if !maps.Equal(told, tc.want) {
				t.Errorf("OnFinding was told %v, want %v", told, tc.want)
			}
			if (r.Err() == nil) != (len(tc.want) == 0) {
				t.Errorf("Err() = %v with findings %v", r.Err(), tc.want)
			}
		})
	}
}

func TestCountsMatchAnOracleThatKeepsEveryMessage(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 500 {
		var c oc.Checker
		key := []byte("k")
		c.Expect(key, 20)
		want, seen, highest := counts{}, map[uint64]bool{}, uint64(0)
		for range random.IntN(40) {
			seq := 1 + random.Uint64N(20)
			c.Handle(0, key, seq)
			switch {
			case seen[seq]:
				want[oc.Repeated]++
			case seq < highest:
				want[oc.Inverted]++
			case seq > highest+1:
				want[oc.Skipped]++
			}
			seen[seq], highest = true, max(highest, seq)
		}
		if len(seen) < 20 {
			want[oc.Lost] = uint64(20 - len(seen))
		}
		got := found(c.Report())
		delete(got, oc.Stale)
		if !maps.Equal(got, want) {
			t.Fatalf("found %v, want %v", got, want)
		}
	}
}

func TestManyWorkersAndOneFault(t *testing.T) {
	var c oc.Checker
	var workers sync.WaitGroup
	for w := range 256 {
		workers.Go(func() {
			key := []byte(strconv.Itoa(w))
			for range 100 {
				if seq := c.Next(key); w != 77 || seq != 50 {
					c.Handle(0, key, seq)
				}
			}
		})
	}
	workers.Wait()
	err := c.Report().Err(oc.Skipped)
	if want := `ordercheck: 1 lost, such as key "77": 50 was never handled`; err == nil || err.Error() != want {
		t.Errorf("got %v, want %s", err, want)
	}
}

func TestKnownKeysCostNoMemory(t *testing.T) {
	var c oc.Checker
	key := []byte("a key that is too long for a buffer on the stack")
	if n := testing.AllocsPerRun(1000, func() { c.Handle(0, key, c.Next(key)) }); n != 0 {
		t.Errorf("%v allocations per message", n)
	}
}

func TestWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var c oc.Checker
		seq := c.Next(nil)
		time.AfterFunc(2*time.Second, func() { c.Handle(0, nil, seq) })
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if err := c.Wait(ctx); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("Wait = %v with a message missing", err)
		}
		if err := c.Wait(t.Context()); err != nil || c.Highest(nil) != 1 {
			t.Errorf("Wait = %v with %d handled", err, c.Highest(nil))
		}
	})
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func TestJournalJoinsWritersInOrder(t *testing.T) {
	for _, tc := range scripts {
		path := filepath.Join(t.TempDir(), "journal")
		journals := []*oc.Journal{must(oc.OpenJournal(path)), must(oc.OpenJournal(path)), must(oc.OpenJournal(path))}
		var c oc.Checker
		c.Expect([]byte(events("a1")[0].Key), 4)
		var errs []error
		for _, e := range events(tc.script) {
			errs = append(errs, journals[e.Owner].Record(e), journals[0].Read(c.Apply))
		}
		for _, j := range journals {
			errs = append(errs, j.Close())
		}
		if got := found(c.Report()); errors.Join(errs...) != nil || !maps.Equal(got, tc.want) {
			t.Errorf("%s: found %v, want %v; errors: %v", tc.name, got, tc.want, errors.Join(errs...))
		}
	}
}

func TestJournalWaitsForASlowWriteAndDropsATornOne(t *testing.T) {
	path := filepath.Join(t.TempDir(), "journal")
	journal := must(oc.OpenJournal(path))
	raw := must(os.OpenFile(path, os.O_WRONLY|os.O_APPEND, 0))
	var got []uint64
	for _, piece := range []string{"\nS 1 0 1", "2 \"k.", "\".", "\nS 1 0 3 \"k", "\nS 1 0 45 \"k\"."} {
		must(raw.WriteString(piece))
		if err := journal.Read(func(e oc.Event) { got = append(got, e.Seq) }); err != nil {
			t.Fatal(err)
		}
	}
	if err := errors.Join(raw.Close(), journal.Close()); err != nil || fmt.Sprint(got) != "[12 45]" {
		t.Errorf("read %v, want [12 45]; error: %v", got, err)
	}
}

func TestJournalReadEndsThoughWritersGoOn(t *testing.T) {
	journal := must(oc.OpenJournal(filepath.Join(t.TempDir(), "journal")))
	errs := []error{journal.Record(oc.Event{Step: oc.Began})}
	for read := range 3 {
		seen := 0
		errs = append(errs, journal.Read(func(e oc.Event) {
			if seen++; seen < 10 {
				errs = append(errs, journal.Record(e))
			}
		}))
		if seen != 1 {
			t.Errorf("read %d saw %d events, want 1", read, seen)
		}
	}
	if err := errors.Join(append(errs, journal.Close())...); err != nil {
		t.Error(err)
	}
}

func BenchmarkHandle(b *testing.B) {
	var c oc.Checker
	var workers atomic.Int64
	b.SetParallelism(128)
	b.RunParallel(func(pb *testing.PB) {
		keys := make([][]byte, 40)
		for i, w := 0, workers.Add(1); i < len(keys); i++ {
			keys[i] = fmt.Appendf(nil, "%d-%d", w, i)
		}
		for i := 0; pb.Next(); i++ {
			c.Handle(0, keys[i%len(keys)], uint64(i/len(keys)+1))
		}
	})
	if err := c.Report().Err(); err != nil {
		b.Fatal(err)
	}
}
