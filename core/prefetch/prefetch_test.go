package prefetch_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/evenkeel/evenkeel/core/prefetch"
)

const ms = time.Millisecond

// consumer plays a backlog against a controller. Each delivery takes a round trip and a handler call, so the window
// bounds the rate just as the workers do.
type consumer struct {
	*prefetch.Controller
	workers int
	trip    time.Duration
	size    int
}

func newConsumer(t *testing.T, cfg prefetch.Config, trip time.Duration) *consumer {
	t.Helper()
	c, err := prefetch.New(cfg)
	if err != nil {
		t.Fatal(err)
	}
	return &consumer{Controller: c, workers: max(cfg.Workers, 1), trip: trip}
}

// run returns the windows that were used, without repeats, and the share of the time that workers were busy.
func (c *consumer) run(length time.Duration, handler func() time.Duration) (windows []int, utilisation float64) {
	windows = []int{c.Window()}
	var clock, busy time.Duration
	for clock < length {
		s := prefetch.Sample{RoundTrip: c.trip}
		for s.Elapsed < ms {
			took := handler()
			s.Elapsed += max(took/time.Duration(c.workers), (took+c.trip)/time.Duration(c.Window()))
			s.Busy += took
			s.Finished++
			s.Bytes += c.size
		}
		clock, busy = clock+s.Elapsed, busy+s.Busy
		if w := c.Update(s); w != windows[len(windows)-1] {
			windows = append(windows, w)
		}
	}
	return windows, float64(busy) / float64(clock) / float64(c.workers)
}

func constant(d time.Duration) func() time.Duration { return func() time.Duration { return d } }

func TestWorkersStayBusyAndLittleIsHoarded(t *testing.T) {
	for _, workers := range []int{1, 8, 256} {
		for _, trip := range []time.Duration{100 * time.Microsecond, 5 * ms, 80 * ms} {
			for _, handler := range []time.Duration{ms, 20 * ms, 500 * ms, 30 * time.Second} {
				t.Run(fmt.Sprint(workers, "/", trip, "/", handler), func(t *testing.T) {
					c := newConsumer(t, prefetch.Config{Workers: workers, Max: 65535}, trip)
					rampUp, _ := c.run(max(time.Second, 5*handler), constant(handler))
					windows, utilisation := c.run(max(100*ms, 5*handler), constant(handler))
					if utilisation < 0.9 || len(windows) > 1 {
						t.Errorf("after %v, windows %v kept workers %.0f%% busy", rampUp, windows, 100*utilisation)
					}
					waiting := time.Duration(c.Window()-workers-1) * handler / time.Duration(workers)
					if waiting > 2*trip+20*ms {
						t.Errorf("window %d holds %v of work beyond one spare delivery", c.Window(), waiting)
					}
				})
			}
		}
	}
}

func TestLongJobsAreNotBuffered(t *testing.T) {
	c := newConsumer(t, prefetch.Config{Workers: 3}, ms)
	if windows, _ := c.run(time.Hour, constant(5*time.Second)); len(windows) != 1 || windows[0] != 3 {
		t.Fatalf("windows %v, want only 3", windows)
	}
}

func TestFollowsChangesInOneDirection(t *testing.T) {
	c := newConsumer(t, prefetch.Config{}, 5*ms)
	for _, step := range []struct {
		handler, trip, within time.Duration
		least, most           int
	}{
		{100 * time.Microsecond, 5 * ms, 200 * ms, 200, 301},
		{5 * ms, 5 * ms, 2 * time.Second, 7, 19},
		{100 * time.Microsecond, 5 * ms, 2 * time.Second, 200, 301},
		{100 * time.Microsecond, 50 * ms, 2 * time.Second, 800, 1201},
		{100 * time.Microsecond, ms, 2 * time.Second, 221, 661},
		{time.Second, ms, time.Minute, 1, 1},
	} {
		c.trip = step.trip
		windows, _ := c.run(step.within, constant(step.handler))
		if w := c.Window(); w < step.least || w > step.most {
			t.Errorf("%+v: windows %v", step, windows)
		}
		if turns(windows) > 0 {
			t.Errorf("%+v: windows %v changed direction", step, windows)
		}
	}
}

func turns(windows []int) (n int) {
	for i := 2; i < len(windows); i++ {
		if (windows[i] > windows[i-1]) != (windows[i-1] > windows[i-2]) {
			n++
		}
	}
	return n
}

func TestNoiseDoesNotMakeItOscillate(t *testing.T) {
	for seed := range uint64(4) {
		r := rand.New(rand.NewPCG(seed, 1))
		rarely := func(usual, slow time.Duration, oneIn int) func() time.Duration {
			return func() time.Duration {
				if r.IntN(oneIn) == 0 {
					return slow
				}
				return usual
			}
		}
		for name, c := range map[string]struct {
			handler func() time.Duration
			most    int
		}{
			"exponential":   {func() time.Duration { return time.Duration(r.ExpFloat64() * float64(2*ms)) }, 1},
			"log-normal":    {func() time.Duration { return time.Duration(math.Exp(r.NormFloat64()) * float64(5*ms)) }, 2},
			"1% at 100x":    {rarely(ms, 100*ms, 100), 6},
			"a rare second": {rarely(500*time.Microsecond, time.Second, 4000), 16},
		} {
			sim := newConsumer(t, prefetch.Config{}, 5*ms)
			sim.run(20*time.Second, c.handler)
			if windows, utilisation := sim.run(time.Minute, c.handler); turns(windows) > c.most || utilisation < 0.85 {
				t.Errorf("%s, seed %d: windows %v in a minute, workers %.0f%% busy", name, seed, windows, 100*utilisation)
			}
		}
	}
}

func TestOneQuickMessageDoesNotOpenTheWindow(t *testing.T) {
	c := newConsumer(t, prefetch.Config{}, ms)
	if w := c.Update(prefetch.Sample{Elapsed: ms, Finished: 1, Busy: 100, RoundTrip: ms}); w > 17 {
		t.Fatalf("window %d", w)
	}
}

func TestQuickFailuresDoNotOpenTheWindow(t *testing.T) {
	c := newConsumer(t, prefetch.Config{}, ms)
	for range 1000 {
		if w := c.Update(prefetch.Sample{Elapsed: 100 * ms, Busy: time.Microsecond}); w != 1 {
			t.Fatalf("window %d", w)
		}
	}
}

func TestRetriesGetRoom(t *testing.T) {
	c := newConsumer(t, prefetch.Config{Max: 100}, ms)
	want := func(retrying, window int) {
		t.Helper()
		if c.SetRetrying(retrying); c.Window() != window {
			t.Errorf("with %d retrying the window is %d, want %d", retrying, c.Window(), window)
		}
	}
	want(1, 2)
	want(1000, 65)
	want(-1, 1)
	c.run(time.Second, constant(300*time.Microsecond))
	want(0, 75)
	want(5, 75)
	want(60, 100)
}

func TestOneSlowRoundTripIsIgnored(t *testing.T) {
	c := newConsumer(t, prefetch.Config{}, ms)
	c.run(time.Second, constant(ms))
	before := c.Window()
	if w := c.Update(prefetch.Sample{Elapsed: ms, Finished: 1, Busy: ms, RoundTrip: time.Second}); w != before {
		t.Fatalf("window went from %d to %d", before, w)
	}
}

func TestBounds(t *testing.T) {
	for name, c := range map[string]struct {
		cfg         prefetch.Config
		trip        time.Duration
		least, most int
	}{
		"default":           {prefetch.Config{}, 5 * time.Second, prefetch.DefaultMax, prefetch.DefaultMax},
		"Max":               {prefetch.Config{Max: 10}, ms, 10, 10},
		"Max under Workers": {prefetch.Config{Workers: 8, Max: 2}, ms, 2, 2},
		"MaxBytes":          {prefetch.Config{MaxBytes: 10_000}, 50 * ms, 5, 11},
		"AckTimeout":        {prefetch.Config{AckTimeout: time.Second}, 400 * ms, 100, 251},
	} {
		sim := newConsumer(t, c.cfg, c.trip)
		sim.size = 1000
		if windows, _ := sim.run(time.Minute, constant(ms)); sim.Window() < c.least || sim.Window() > c.most || turns(windows) > 0 {
			t.Errorf("%s: windows %v, want to end from %d to %d", name, windows, c.least, c.most)
		}
	}
}

func TestBadConfig(t *testing.T) {
	for field, cfg := range map[string]prefetch.Config{
		"Workers": {Workers: -1}, "Max": {Max: -1}, "MaxBytes": {MaxBytes: -1}, "AckTimeout": {AckTimeout: -1},
	} {
		if _, err := prefetch.New(cfg); err == nil || !strings.Contains(err.Error(), "Config."+field+" ") {
			t.Errorf("%s: %v", field, err)
		}
	}
}

func FuzzWindowStaysInRange(f *testing.F) {
	f.Add(1, 0, int64(ms), 5, 100, int64(ms), int64(ms))
	f.Add(math.MaxInt, 3, int64(math.MaxInt64), math.MaxInt, math.MaxInt, int64(0), int64(math.MaxInt64))
	f.Add(0, math.MaxInt, int64(-1), math.MaxInt, -1, int64(-1), int64(math.MaxInt64))
	f.Fuzz(func(t *testing.T, workers, most int, elapsed int64, finished, bytes int, busy, trip int64) {
		c, err := prefetch.New(prefetch.Config{Workers: workers, Max: most, MaxBytes: 1 << 20})
		if err != nil {
			return
		}
		if most == 0 {
			most = max(prefetch.DefaultMax, workers)
		}
		for i := range int64(8) {
			s := prefetch.Sample{
				Elapsed: time.Duration(elapsed), Finished: finished >> i, Bytes: bytes,
				Busy: time.Duration(busy << i), RoundTrip: time.Duration(trip),
			}
			if w := c.Update(s); w < 1 || w > most {
				t.Fatalf("window %d", w)
			}
		}
	})
}

func Example() {
	controller, err := prefetch.New(prefetch.Config{Workers: 4})
	if err != nil {
		fmt.Println(err)
		return
	}
	fmt.Println(controller.Window())
	// In a second, four workers finished 400 messages of 10 ms each.
	fmt.Println(controller.Update(prefetch.Sample{
		Elapsed: time.Second, Finished: 400, Busy: 4 * time.Second, RoundTrip: 4 * time.Millisecond,
	}))
	// Output:
	// 4
	// 16
}

func TestTheWindowHoldsABatchForEachWorker(t *testing.T) {
	c := newConsumer(t, prefetch.Config{Workers: 8, BatchSize: 500}, ms)
	if windows, _ := c.run(10*time.Second, constant(10*ms)); windows[0] != 8 || c.Window() < 4000*2/3 || c.Window() > 4000 {
		t.Errorf("windows %v, want from 8 to about 4,000", windows)
	}
	c = newConsumer(t, prefetch.Config{Workers: 8, BatchSize: 500, MaxBytes: 100 << 20}, ms)
	c.size = 1 << 20
	if windows, _ := c.run(10*time.Second, constant(10*ms)); c.Window() > 108 {
		t.Errorf("windows %v hold more than MaxBytes", windows)
	}
}

func TestRareLongCallsDoNotStarveAConsumerThatGivesBack(t *testing.T) {
	c, calls := newConsumer(t, prefetch.Config{GivesBack: true}, 5*ms), 0
	windows, utilisation := c.run(time.Minute, func() time.Duration {
		if calls++; calls%500 == 0 {
			return time.Second
		}
		return ms
	})
	if turns(windows) > 0 || utilisation < 0.95 {
		t.Errorf("windows %v kept the worker %.0f%% busy", windows, 100*utilisation)
	}
	if windows, _ = c.run(time.Minute, constant(time.Second)); c.Window() != 1 {
		t.Errorf("windows %v once all calls are long", windows)
	}
}
