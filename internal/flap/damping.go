package flap

import (
	"cmp"
	"fmt"
	"math"
	"time"

	"github.com/evenkeel/evenkeel/internal/recent"
)

// Damping is documented for users as dedup.Damping, which converts to it.
type Damping struct {
	HalfLife        time.Duration
	Suppress, Reuse float64
	MaxHold         time.Duration
}

// negligible is the penalty below which a key counts as never having changed.
const negligible = 1.0 / 64

// penalty is a key's score just after its last change.
type penalty struct {
	at         time.Duration
	score      float64
	suppressed bool
}

type damper[K comparable] struct {
	Damping
	ceiling float64       // keeps a key that has calmed from being suppressed for much longer than MaxHold
	floor   float64       // lower scores count as zero
	life    time.Duration // the time in which ceiling decays to floor

	penalties recent.Map[K, penalty]
	aged      time.Duration // when penalties last aged
}

func newDamper[K comparable](d Damping, limit int) (*damper[K], error) {
	if err := checkDurations(field{"Damping.HalfLife", &d.HalfLife}, field{"Damping.MaxHold", &d.MaxHold}); err != nil {
		return nil, err
	}
	d.HalfLife = cmp.Or(d.HalfLife, 5*time.Second)
	d.MaxHold = cmp.Or(d.MaxHold, min(6*d.HalfLife, Longest))
	d.Suppress = cmp.Or(d.Suppress, 3)
	d.Reuse = cmp.Or(d.Reuse, d.Suppress/3)
	if math.IsNaN(d.Suppress) || math.IsInf(d.Suppress, 0) || d.Suppress <= 1 {
		return nil, fmt.Errorf("Damping.Suppress is %v; it must be finite and above 1, the penalty of one change", d.Suppress)
	}
	if math.IsNaN(d.Reuse) || d.Reuse <= 0 || d.Reuse >= d.Suppress {
		return nil, fmt.Errorf("Damping.Reuse is %v; it must be above 0 and below Damping.Suppress, which is %v", d.Reuse, d.Suppress)
	}
	halvings := min(float64(d.MaxHold)/float64(d.HalfLife), 64)
	p := &damper[K]{Damping: d, penalties: recent.Map[K, penalty]{Limit: limit}}
	p.ceiling = max(d.Reuse*math.Exp2(halvings), d.Suppress)
	p.floor = min(d.Reuse, negligible)
	p.life = p.decayTime(p.ceiling, p.floor)
	return p, nil
}

// charge adds one change to key's penalty. For a suppressed key it returns when the penalty will be down to Reuse.
func (d *damper[K]) charge(key K, now time.Duration) (reuseAt time.Duration, suppressed bool) {
	d.age(now)
	p, _ := d.penalties.Get(key)
	score := p.score * math.Exp2(float64(p.at-now)/float64(d.HalfLife))
	if score <= d.floor {
		score = 0
	}
	suppressed = p.suppressed && score > d.Reuse || score+1 >= d.Suppress
	score = min(score+1, d.ceiling)
	if d.penalties.Set(key, penalty{at: now, score: score, suppressed: suppressed}) {
		d.aged = now
	}
	if !suppressed {
		return 0, false
	}
	return now + d.decayTime(score, d.Reuse), true
}

func (d *damper[K]) decayTime(from, to float64) time.Duration {
	return time.Duration(min(math.Ceil(math.Log2(from/to)*float64(d.HalfLife)), float64(Longest)))
}

func (d *damper[K]) age(now time.Duration) {
	if now-d.aged > d.life {
		d.penalties.Age()
		d.aged = now
	}
}
