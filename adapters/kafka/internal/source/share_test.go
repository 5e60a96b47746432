package source

import (
	"math"
	"testing"
	"time"
)

func TestShareFollowsThePace(t *testing.T) {
	const kB, mB, budget = 1 << 10, 1 << 20, 32 << 20
	for name, c := range map[string]struct{ behind, bytesPerSecond, want int }{
		"slow handlers hold little":              {4, 1 * mB, 1 * mB},
		"quick ones hold up to half the budget":  {8, 400 * mB, 2 * mB},
		"many slow partitions each hold a bit":   {5000, 1 * mB, 16 * kB},
		"many quick partitions take large turns": {1024, 256 * mB, 256 * kB},
	} {
		if got := shareOf(budget, c.behind, c.bytesPerSecond); got != c.want {
			t.Errorf("%s: got %d, want %d", name, got, c.want)
		}
	}
}

func TestPaceIsTheRecentRate(t *testing.T) {
	var p pace
	now := time.Now()
	for range 1000 {
		now = now.Add(time.Millisecond)
		p.add(1000, now)
	}
	if steady, later := p.at(now), p.at(now.Add(time.Second)); math.Abs(steady-1e6) > 1e4 || later > 1e4 {
		t.Errorf("a million bytes a second read as %.0f, and as %.0f after a second of none", steady, later)
	}
}
