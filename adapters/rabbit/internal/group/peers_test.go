package group

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/evenkeel/evenkeel/core/allocate"
)

var start = time.Unix(1000, 0)

func beat(id string, started int64, warm bool) Heartbeat {
	return Heartbeat{
		ID: id, Session: fmt.Sprint(id, started), Started: started, Warm: warm, Timeout: 10_000,
		Strategy: "stable", Shards: map[string]int{"orders": 12},
	}
}

func hearing(beats ...Heartbeat) *Peers {
	var r Peers
	for _, b := range beats {
		r.Record(b, start)
	}
	return &r
}

func shareSize(t *testing.T, r *Peers, self Heartbeat) int {
	t.Helper()
	shards, _, err := r.Share(self, allocate.Stable())
	if err != nil {
		t.Fatal(err)
	}
	return len(shards)
}

func TestWhoCounts(t *testing.T) {
	heavy := beat("b", 2, true)
	heavy.Weight = 3
	for name, c := range map[string]struct {
		self  Heartbeat
		peers []Heartbeat
		want  int
	}{
		"alone and cold":          {beat("a", 1, false), nil, 12},
		"oldest of the cold":      {beat("z", 1, false), []Heartbeat{beat("b", 2, false)}, 12},
		"younger of the cold":     {beat("a", 3, false), []Heartbeat{beat("b", 2, false)}, 0},
		"cold beside a warm":      {beat("a", 1, false), []Heartbeat{beat("b", 2, true)}, 0},
		"warm beside a cold":      {beat("a", 3, true), []Heartbeat{beat("b", 2, false)}, 12},
		"both warm":               {beat("a", 1, true), []Heartbeat{beat("b", 2, true)}, 6},
		"weights":                 {beat("a", 1, true), []Heartbeat{heavy}, 3},
		"a peer that came back":   {beat("a", 1, true), []Heartbeat{beat("b", 9, false), beat("b", 2, true)}, 12},
		"its own earlier session": {beat("a", 9, false), []Heartbeat{beat("a", 1, true), beat("b", 2, true)}, 0},
	} {
		if got := shareSize(t, hearing(c.peers...), c.self); got != c.want {
			t.Errorf("%s: %d shards, want %d", name, got, c.want)
		}
	}
}

func TestDepartures(t *testing.T) {
	self, b, c := beat("a", 1, true), beat("b", 2, true), beat("c", 3, true)
	c.Timeout = 3000
	r := hearing(b, c)
	if changed, isNew := r.Record(c, start.Add(time.Second)); changed || isNew {
		t.Error("a repeated beat was news")
	}
	due := start.Add(4 * time.Second)
	if changed, next := r.Expire(due.Add(-1)); changed || !next.Equal(due) || shareSize(t, r, self) != 4 {
		t.Errorf("before the timeout: changed %v, next %v", changed, next)
	}
	if changed, _ := r.Expire(due); !changed || shareSize(t, r, self) != 6 {
		t.Error("c outlived its timeout")
	}
	b.Leaving = true
	if changed, _ := r.Record(b, due); !changed || shareSize(t, r, self) != 12 {
		t.Error("b still counts after leaving")
	}
}

func TestEveryShardHasOneOwner(t *testing.T) {
	topics := map[string]int{"a": 1, "b": 5, "c": 16}
	strategies := []allocate.Strategy{allocate.Stable(), allocate.Circle(), allocate.Average()}
	for seed := range uint64(200) {
		r := rand.New(rand.NewPCG(seed, 3))
		beats, uses := make([]Heartbeat, 1+r.IntN(5)), map[string]allocate.Strategy{}
		mixed, wanted := r.IntN(3) == 0, map[string]int{}
		for i := range beats {
			b := beat(fmt.Sprint("m", i), r.Int64N(3), r.IntN(2) == 0)
			uses[b.ID] = strategies[seed%3]
			if mixed {
				uses[b.ID] = strategies[r.IntN(3)]
			}
			b.Strategy, b.Weight, b.Shards = uses[b.ID].Name(), r.IntN(3), map[string]int{}
			for range 1 + r.IntN(3) {
				topic := string(rune('a' + r.IntN(3)))
				b.Shards[topic], wanted[topic] = topics[topic], topics[topic]
			}
			beats[i] = b
		}
		owners := map[allocate.Queue]int{}
		for i, self := range beats {
			shards, _, _ := hearing(slices.Delete(slices.Clone(beats), i, i+1)...).Share(self, uses[self.ID])
			for _, q := range shards {
				owners[q]++
			}
		}
		for _, q := range queuesOf(wanted) {
			if owners[q] != 1 {
				t.Fatalf("seed %d: %v has %d owners among %+v", seed, q, owners[q], beats)
			}
		}
	}
}

func TestAColdMembersStrategyMovesNothing(t *testing.T) {
	self, peer, cold := beat("a", 1, true), beat("b", 2, true), beat("c", 3, false)
	self.Strategy, peer.Strategy = "circle", "circle"
	want, _, _ := hearing(peer).Share(self, allocate.Circle())
	if got, _, err := hearing(peer, cold).Share(self, allocate.Circle()); err != nil || !slices.Equal(got, want) {
		t.Fatalf("got %v, %v; want %v", got, err, want)
	}
}

type broken struct{ allocate.Strategy }

func (broken) Allocate(allocate.Group) (allocate.Plan, error) {
	return allocate.Plan{}, errors.New("no plan")
}

type panicking struct{ allocate.Strategy }

func (panicking) Allocate(allocate.Group) (allocate.Plan, error) { panic("no plan") }

func TestAFailedStrategyLeavesNoShardOut(t *testing.T) {
	for _, strategy := range []allocate.Strategy{broken{allocate.Stable()}, panicking{allocate.Stable()}} {
		shards, _, err := hearing(beat("b", 2, true)).Share(beat("a", 1, true), strategy)
		if len(shards) != 12 || err == nil || !strings.Contains(err.Error(), "no plan") {
			t.Fatalf("%d shards, error %v", len(shards), err)
		}
	}
}

func TestSingleQueuesAreSpreadEvenly(t *testing.T) {
	for _, strategy := range []allocate.Strategy{allocate.Stable(), allocate.Average(), allocate.Circle()} {
		a, b := beat("a", 1, true), beat("b", 2, true)
		a.Shards = map[string]int{"q0": 1, "q1": 1, "q2": 1, "q3": 1}
		b.Shards = a.Shards
		ofA, _, errA := hearing(b).Share(a, Pool(strategy))
		ofB, _, errB := hearing(a).Share(b, Pool(strategy))
		if errors.Join(errA, errB) != nil || len(ofA) != 2 || len(ofB) != 2 || slices.Contains(ofA, ofB[0]) || slices.Contains(ofA, ofB[1]) {
			t.Errorf("%s: %v and %v, %v", strategy.Name(), ofA, ofB, errors.Join(errA, errB))
		}
	}
}

const golden = `{"v":1,"id":"web-1","session":"S","started":1700000000000,"warm":true,"leaving":true,"timeout":10000,` +
	`"strategy":"stable","weight":2,"shards":{"orders":16,"stock":4}}`

func TestGoldenBeat(t *testing.T) {
	b := Heartbeat{
		Version: 1, ID: "web-1", Session: "S", Started: 1700000000000, Warm: true, Leaving: true, Timeout: 10000,
		Strategy: "stable", Weight: 2, Shards: map[string]int{"stock": 4, "orders": 16},
	}
	if got := string(b.Encode()); got != golden {
		t.Errorf("got %s", got)
	}
	later := strings.Replace(golden, "{", `{"new":[1],`, 1)
	if got, err := Decode([]byte(later)); err != nil || !reflect.DeepEqual(got, b) {
		t.Errorf("got %+v, %v", got, err)
	}
	for _, edit := range [][2]string{{`"v":1`, `"v":2`}, {"web-1", ""}, {":16", ":1025"}, {":10000", ":0"}, {":2,", ":-2,"}, {"}}", "}"}} {
		if _, err := Decode([]byte(strings.Replace(golden, edit[0], edit[1], 1))); err == nil {
			t.Errorf("%s for %s was accepted", edit[1], edit[0])
		}
	}
}

func FuzzDecodeBeat(f *testing.F) {
	f.Add([]byte(golden))
	f.Add(beat("b", 2, true).Encode())
	f.Fuzz(func(t *testing.T, data []byte) {
		b, err := Decode(data)
		if err != nil {
			return
		}
		if again, err := Decode(b.Encode()); err != nil || !reflect.DeepEqual(again, b) {
			t.Fatalf("%+v came back as %+v, %v", b, again, err)
		}
		shards, _, _ := hearing(b).Share(beat("a", 1, true), allocate.Stable())
		for _, q := range shards {
			if q.Topic != "orders" || q.ID >= 12 {
				t.Fatalf("was given %v", q)
			}
		}
	})
}
