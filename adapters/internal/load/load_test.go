package load_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/evenkeel/evenkeel/adapters/internal/load"
	"github.com/evenkeel/evenkeel/core/allocate"
)

const (
	members, queues = 4, 16
	workers         = 4
	cost            = 10 * time.Millisecond
	capacity        = workers * float64(time.Second/cost) // messages a second, for a member
)

// group simulates members that share their workers fairly among their queues, in virtual time.
type group struct {
	t      *testing.T
	random *rand.Rand
	allocate.Group
	watch    load.Watch
	elapsed  time.Duration
	meters   [queues]*load.Meter
	counters [queues]load.Reading

	rebalances []time.Duration
	moves      int
}

// newGroup starts with Sticky's plan, which gives each member every fourth queue.
func newGroup(t *testing.T, seed uint64) *group {
	g := &group{t: t, random: rand.New(rand.NewPCG(seed, 1))}
	for m := range members {
		g.Members = append(g.Members, allocate.Member{ID: fmt.Sprint("m", m)})
	}
	for id := range queues {
		g.Queues, g.meters[id] = append(g.Queues, allocate.Queue{Topic: "t", ID: id}), load.NewMeter(0)
	}
	g.rebalance()
	return g
}

func (g *group) rebalance() {
	loads := make([]float64, queues)
	for id, meter := range g.meters {
		loads[id] = meter.Lasting()
	}
	load.Prepare(loads)
	for id := range loads {
		g.Queues[id].Load = loads[id]
	}
	plan, err := allocate.ByLoad().Allocate(g.Group)
	if err != nil {
		g.t.Fatal(err)
	}
	for id, q := range g.Queues {
		next, _ := plan.Owner(q)
		if owner, owned := g.Previous.Owner(q); owned && owner != next {
			g.meters[id] = load.NewMeter(g.meters[id].Latest())
			g.moves++
		}
	}
	g.Previous = plan
	g.watch.Follow(allocate.ByLoad(), g.Group)
}

// run lets messages arrive at random, at a rate for each queue.
func (g *group) run(d time.Duration, rate func(id int) float64) {
	for end := g.elapsed + d; g.elapsed < end; {
		g.elapsed += load.Interval
		for id := range g.counters {
			mean := rate(id) * load.Interval.Seconds()
			g.counters[id].End += int64(max(math.Round(mean+g.random.NormFloat64()*math.Sqrt(mean)), 0))
		}
		for _, owned := range g.Previous.All() {
			g.work(owned)
		}
		loads := make([]float64, queues)
		for id, meter := range g.meters {
			g.counters[id].At = time.Unix(1, 0).Add(g.elapsed)
			meter.Add(g.counters[id])
			loads[id] = meter.Latest()
		}
		if now, err := g.watch.Add(loads); err != nil {
			g.t.Fatal(err)
		} else if now {
			g.rebalances = append(g.rebalances, g.elapsed)
			g.rebalance()
		}
	}
}

func (g *group) work(owned []allocate.Queue) {
	backlog := func(q allocate.Queue) int64 { return g.counters[q.ID].End - g.counters[q.ID].Finished }
	slices.SortFunc(owned, func(a, b allocate.Queue) int { return int(backlog(a) - backlog(b)) })
	left := int64(capacity * load.Interval.Seconds())
	for i, q := range owned {
		done := min(backlog(q), left/int64(len(owned)-i))
		left -= done
		g.counters[q.ID].Finished += done
		g.counters[q.ID].Busy += time.Duration(done) * cost
	}
}

func (g *group) backlog() (n int64) {
	for _, c := range g.counters {
		n += c.End - c.Finished
	}
	return n
}

func even(rate float64) func(int) float64 { return func(int) float64 { return rate } }

// hot makes the queues of one member's first plan busy.
func hot(residue int, rate, others float64) func(int) float64 {
	return func(id int) float64 {
		if id%members == residue {
			return rate
		}
		return others
	}
}

func TestALastingImbalanceIsMendedOnce(t *testing.T) {
	for seed := range uint64(3) {
		g := newGroup(t, seed)
		g.run(10*time.Minute, hot(0, 0.8*capacity, 5))
		if len(g.rebalances) != 1 || g.rebalances[0] > 10*time.Second || g.moves > 6 || g.backlog() > 0 {
			t.Errorf("seed %d: rebalances at %v made %d moves, and %d messages wait", seed, g.rebalances, g.moves, g.backlog())
		}
	}
}

func TestAnImbalanceThatComesLaterMustLastLonger(t *testing.T) {
	g := newGroup(t, 1)
	g.run(time.Minute, even(30))
	g.run(time.Minute, hot(1, 0.2*capacity, 5))
	if want := []time.Duration{time.Minute + 16*time.Second}; !slices.Equal(g.rebalances, want) {
		t.Errorf("rebalances at %v, want %v", g.rebalances, want)
	}
}

func TestSteadyLoadMovesNothing(t *testing.T) {
	t.Parallel()
	for seed, rate := range []float64{0, 0.05, 0.3, 1, 3, 10, 90, 200} {
		g := newGroup(t, uint64(seed))
		if g.run(10*time.Minute, even(rate)); len(g.rebalances) > 0 {
			t.Errorf("%v a second: rebalances at %v", rate, g.rebalances)
		}
	}
}

func TestBriefSpikesMoveNothing(t *testing.T) {
	g := newGroup(t, 1)
	for spike := range 20 {
		g.run(time.Minute, even(30))
		if g.run(6*time.Second, hot(spike%members, capacity/2, 30)); g.backlog() == 0 {
			t.Fatal("the spike did not saturate a member")
		}
	}
	if len(g.rebalances) > 0 {
		t.Errorf("rebalances at %v", g.rebalances)
	}
}

// The hot spot jumps to whichever queues are together, so no plan is good for long.
func TestALoadThatKeepsShiftingIsNotChased(t *testing.T) {
	g := newGroup(t, 1)
	shift := func(turn int, d time.Duration) {
		most := g.Previous.Of(g.Members[turn%members].ID)
		g.run(d, func(id int) float64 {
			if slices.ContainsFunc(most, func(q allocate.Queue) bool { return q.ID == id }) {
				return 0.9 * capacity / float64(len(most))
			}
			return 5
		})
	}
	for turn := range 60 {
		shift(turn, time.Minute)
	}
	if n := len(g.rebalances); n == 0 || n > 3 {
		t.Errorf("rebalances at %v", g.rebalances)
	}
	g.run(2*time.Hour, even(0))
	before := len(g.rebalances)
	if shift(0, 20*time.Second); len(g.rebalances) != before+1 {
		t.Error("a calm has not made the group responsive again")
	}
}

func TestABacklogAloneIsLoad(t *testing.T) {
	g := newGroup(t, 1)
	for id := 0; id < queues; id += members {
		g.counters[id].End = 60 * int64(capacity)
	}
	if g.run(80*time.Second, even(0)); g.backlog() > 0 {
		t.Errorf("%d messages wait after rebalances at %v", g.backlog(), g.rebalances)
	}
}

func TestMeter(t *testing.T) {
	for name, c := range map[string]struct {
		arrive, finish int64 // in each interval
		busy           time.Duration
		want           float64
	}{
		"keeping up":                  {200, 200, 2 * time.Second, 1},
		"saturated":                   {600, 200, 2 * time.Second, 3 + 400*16.5*0.01/60},
		"most offsets cost nothing":   {20_000, 20_000, 2 * time.Second, 1},
		"idle":                        {0, 0, 0, load.Idle},
		"paused, with a long backlog": {200, 0, 0, load.Idle},
	} {
		m := load.NewMeter(7)
		for i := range int64(21) {
			if i < 2 && m.Lasting() != 7 {
				t.Errorf("%s: the inherited load is lost", name)
			}
			m.Add(load.Reading{At: time.Unix(1+2*i, 0), End: i * c.arrive, Finished: i * c.finish, Busy: time.Duration(i) * c.busy})
		}
		if got := m.Lasting(); math.Abs(got/c.want-1) > 1e-9 {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}

func TestGoldenLoads(t *testing.T) {
	for want, value := range map[string]float64{"0000": 0, "3080": load.Idle, "3f80": 1, "3dcd": 0.1, "447a": 1000, "5d80": math.MaxFloat64} {
		if got := fmt.Sprintf("%x", load.Append(nil, value)); got != want {
			t.Errorf("%v is %s, want %s", value, got, want)
		}
	}
}

func FuzzDecode(f *testing.F) {
	for _, seed := range []string{"", "\x3f", "\x3f\x80", "\xbf\x80", "\x7f\x80", "\x7f\xc0"} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		if got := load.Decode(data); got < 0 || math.IsInf(got, 0) || load.Decode(load.Append(nil, got)) != got {
			t.Errorf("%x is %v", data, got)
		}
	})
}
