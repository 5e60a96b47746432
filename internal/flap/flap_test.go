package flap

import (
	"math"
	"math/rand/v2"
	"testing"
	"time"
)

const sec = time.Second

func policy(t *testing.T, timing Timing, keys int) *Policy[int] {
	t.Helper()
	p, err := NewPolicy[int](timing, keys)
	if err != nil {
		t.Fatal(err)
	}
	return &p
}

func TestDue(t *testing.T) {
	damping := &Damping{HalfLife: 10 * sec, Suppress: 4, Reuse: 1, MaxHold: 40 * sec}
	burst := func(n int) []time.Duration { return make([]time.Duration, n) }
	for name, c := range map[string]struct {
		timing  Timing
		changes []time.Duration
		want    time.Duration
	}{
		"no timing":                 {Timing{}, []time.Duration{sec}, sec},
		"quiet restarts":            {Timing{Quiet: 2 * sec}, []time.Duration{0, sec}, 3 * sec},
		"max delay":                 {Timing{Quiet: 2 * sec, MaxDelay: 3 * sec}, []time.Duration{0, sec, 2 * sec}, 3 * sec},
		"default max delay":         {Timing{Quiet: sec}, []time.Duration{0, 20 * sec}, 10 * sec},
		"max delay below quiet":     {Timing{Quiet: 2 * sec, MaxDelay: sec}, burst(1), sec},
		"below suppress":            {Timing{Damping: damping}, burst(3), 0},
		"two half-lives to reuse":   {Timing{Damping: damping}, burst(4), 20 * sec},
		"three half-lives to reuse": {Timing{Damping: damping}, burst(8), 30 * sec},
		"longest hold":              {Timing{Damping: damping}, append(burst(8), 29*sec, 38*sec, 39*sec), 40 * sec},
		"still held below suppress": {Timing{Damping: damping}, append(burst(4), 10*sec), 10*sec + 15849625008},
		"free again after reuse":    {Timing{Damping: damping}, append(burst(4), 21*sec), 20 * sec},
		"damping outlasts MaxDelay": {Timing{Quiet: sec, MaxDelay: sec, Damping: damping}, burst(4), 20 * sec},
		"no overflow":               {Timing{Quiet: math.MaxInt64}, []time.Duration{sec}, sec + Longest},
		"no overflow in damping":    {Timing{Damping: &Damping{HalfLife: math.MaxInt64}}, burst(100), Longest},
	} {
		p, w := policy(t, c.timing, 10), Begin(c.changes[0])
		for _, at := range c.changes {
			p.Change(1, &w, at)
		}
		if w.Due != c.want {
			t.Errorf("%s: due at %v, want %v", name, w.Due, c.want)
		}
	}
}

func TestAKeyThatCalmsIsFreeAfterMaxHold(t *testing.T) {
	p, w := policy(t, Timing{Damping: &Damping{}}, 10), Begin(0)
	for range 100_000 {
		p.Change(1, &w, 0)
	}
	if w = Begin(30 * sec); p.Change(1, &w, 30*sec) {
		t.Errorf("still suppressed, until %v", w.Due)
	}
}

func TestForgettingChangesNoDecision(t *testing.T) {
	timing := Timing{Damping: &Damping{HalfLife: sec, Suppress: 1.5, MaxHold: 2 * sec}}
	forgets, keeps := policy(t, timing, 100), policy(t, timing, 100)
	keeps.damper.life = Never
	random := rand.New(rand.NewPCG(1, 2))
	var now time.Duration
	for range 50_000 {
		now += time.Duration(random.ExpFloat64() * float64(sec) / 2)
		forgets.Forget(now)
		key, got, want := random.IntN(10), Begin(now), Begin(now)
		forgets.Change(key, &got, now)
		keeps.Change(key, &want, now)
		if got != want {
			t.Fatalf("key %d: got %v, want %v", key, got, want)
		}
	}
	forgets.Forget(now + time.Minute)
	forgets.Forget(now + 2*time.Minute)
	if n := forgets.Remembered(); n != 0 {
		t.Errorf("%d penalties are left", n)
	}
}

func TestAFloodOfKeysIsBoundedAndKeepsTheFlapper(t *testing.T) {
	p := policy(t, Timing{Damping: &Damping{}}, 100)
	var w Wait
	for key := 1; key < 10_000; key++ {
		p.Change(key, &w, 0)
		if key%50 == 0 && !p.Change(0, &w, 0) && key >= 150 {
			t.Fatalf("the flapping key was forgotten after %d others", key)
		}
		if n := p.Remembered(); n > 200 {
			t.Fatalf("%d penalties are held", n)
		}
	}
}
