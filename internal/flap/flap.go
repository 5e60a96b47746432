// Package flap decides when a changed key may be delivered: after a quiet time, by a deadline, past a damping hold and
// at a pace. It has no clock, lock or goroutine. Callers pass the time, as a duration since an epoch of their own, and
// never let it run backwards.
package flap

import (
	"fmt"
	"math"
	"time"
)

// Never is later than any time that this package computes.
const Never time.Duration = math.MaxInt64

// Longest caps every setting (at 18 years), so that no sum of times overflows.
const Longest = Never / 16

// Timing is what the user asked for. The zero Timing delays nothing.
type Timing struct {
	Pace     time.Duration // least time between deliveries
	Quiet    time.Duration // how long a key must go unchanged
	MaxDelay time.Duration // bounds the wait for Quiet; 0 means 10 times Quiet
	Damping  *Damping      // nil turns damping off
}

// Wait is the span from a key's oldest undelivered change to the time at which it may be delivered.
// Due never moves back, so a scheduler may look at a key again when its old Due comes instead of sorting it anew.
type Wait struct {
	First, Due time.Duration
}

// Begin returns the Wait of a key that had nothing undelivered. Pass it to [Policy.Change] next.
func Begin(now time.Duration) Wait { return Wait{First: now, Due: now} }

// Policy applies a Timing to keys of type K. The zero Policy delays nothing.
type Policy[K comparable] struct {
	pace, quiet, maxDelay time.Duration
	nextSlot              time.Duration
	damper                *damper[K]
}

// NewPolicy checks t and fills in its defaults. Damping remembers at least the `keys` most recently changed keys, and
// at most twice as many. An error starts with the name of the field at fault.
func NewPolicy[K comparable](t Timing, keys int) (Policy[K], error) {
	if err := checkDurations(field{"Pace", &t.Pace}, field{"Quiet", &t.Quiet}, field{"MaxDelay", &t.MaxDelay}); err != nil {
		return Policy[K]{}, err
	}
	p := Policy[K]{pace: t.Pace, quiet: t.Quiet, maxDelay: t.MaxDelay}
	if p.maxDelay == 0 {
		p.maxDelay = 10 * p.quiet
	}
	if t.Damping == nil {
		return p, nil
	}
	var err error
	p.damper, err = newDamper[K](*t.Damping, keys)
	return p, err
}

type field struct {
	name  string
	value *time.Duration
}

// checkDurations refuses negative fields and caps the others at Longest.
func checkDurations(fields ...field) error {
	for _, f := range fields {
		if *f.value < 0 {
			return fmt.Errorf("%s is %v; it must not be negative", f.name, *f.value)
		}
		*f.value = min(*f.value, Longest)
	}
	return nil
}

// Holds reports whether a change can delay its key. If not, Change need not be called.
func (p *Policy[K]) Holds() bool { return p.quiet > 0 || p.damper != nil }

// Paces reports whether deliveries are spaced. If not, Slot and Delivering need not be called.
func (p *Policy[K]) Paces() bool { return p.pace > 0 }

// LeastWait is the shortest time from a Wait's First to its Due.
func (p *Policy[K]) LeastWait() time.Duration { return min(p.quiet, p.maxDelay) }

// Change records that key changed at now and moves w.Due accordingly. It reports whether damping holds the key.
func (p *Policy[K]) Change(key K, w *Wait, now time.Duration) (suppressed bool) {
	w.Due = max(w.Due, min(now+p.quiet, w.First+p.maxDelay))
	if p.damper == nil {
		return false
	}
	reuseAt, suppressed := p.damper.charge(key, now)
	if suppressed {
		w.Due = max(w.Due, min(reuseAt, w.First+p.damper.MaxHold))
	}
	return suppressed
}

// Slot is the earliest time at which the next delivery, of any key, may start. It is zero without a pace.
func (p *Policy[K]) Slot() time.Duration { return p.nextSlot }

// Delivering records that a delivery starts at now.
func (p *Policy[K]) Delivering(now time.Duration) {
	if p.Paces() {
		p.nextSlot = now + p.pace
	}
}

// Remembered counts the penalties held, some keys twice. While it is not zero, call Forget from time to time.
func (p *Policy[K]) Remembered() int {
	if p.damper == nil {
		return 0
	}
	return p.damper.penalties.Len()
}

// Forget releases penalties that have decayed to nothing. It changes no decision.
func (p *Policy[K]) Forget(now time.Duration) {
	if p.damper != nil {
		p.damper.age(now)
	}
}
