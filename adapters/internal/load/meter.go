// Package load estimates the work that a queue brings, and decides when a group should rebalance for it. It has no clock,
// lock or I/O: callers take a sample every [Interval].
//
// A load is a number of workers: the handler time needed each second. Zero means unknown.
package load

import (
	"slices"
	"time"
)

const (
	// Interval is the time between samples.
	Interval = 2 * time.Second
	// Idle is the load of a queue that is known to bring no work.
	Idle = 1.0 / (1 << 30)

	// window is how many samples a load must last for to be believed.
	window = 8
	// catchUp is the time in which a backlog should be worked off.
	catchUp = time.Minute
)

// Reading is a queue's counters at one moment.
type Reading struct {
	At time.Time
	// End is the offset of the next message to arrive, and Finished is End less the offsets that are still to do.
	End, Finished int64
	// Busy is the handler time that had been spent when Finished was reached.
	Busy time.Duration
}

// Meter follows one queue. It measures the work that arrives and waits, and not the work that is done, which on a
// saturated member says only how many workers it has.
type Meter struct {
	last       Reading
	progressed time.Time // when Finished last rose
	cost       float64   // seconds of handler time for an offset; zero until known
	samples    []float64 // oldest first
	inherited  float64
}

// NewMeter returns a Meter that reports the previous owner's estimate until it has one of its own.
func NewMeter(inherited float64) *Meter { return &Meter{inherited: inherited} }

// Add takes the next reading.
func (m *Meter) Add(r Reading) {
	last := m.last
	if last.At.IsZero() {
		m.last, m.progressed = r, r.At
	}
	if r.At.Sub(m.last.At) < Interval/2 { // too short to say anything
		return
	}
	m.last = r
	if done := r.Finished - last.Finished; done > 0 {
		m.cost, m.progressed = max((r.Busy-last.Busy).Seconds()/float64(done), Idle), r.At
	}
	arriving := float64(max(r.End-last.End, 0)) / r.At.Sub(last.At).Seconds()
	waiting := float64(max(r.End-r.Finished, 0)) / catchUp.Seconds()
	if waiting == 0 {
		m.progressed = r.At
	}
	sample := m.cost * (arriving + waiting)
	switch stalled := r.At.Sub(m.progressed).Seconds(); {
	case stalled > max((window*Interval).Seconds(), 4*m.cost):
		sample = 0 // paused or stuck: its backlog takes no worker, and would take none elsewhere
	case m.cost == 0 && arriving+waiting > 0:
		return
	}
	m.samples = append(m.samples[max(len(m.samples)+1-window, 0):], max(sample, Idle))
}

// Latest returns the load in the last interval.
func (m *Meter) Latest() float64 {
	if len(m.samples) == 0 {
		return m.inherited
	}
	return m.samples[len(m.samples)-1]
}

// Lasting returns the mean of the middle half of recent samples, which a spike does not reach.
func (m *Meter) Lasting() float64 {
	if len(m.samples) == 0 {
		return m.inherited
	}
	quarter, sum := (len(m.samples)+1)/4, 0.0
	middle := slices.Sorted(slices.Values(m.samples))[quarter : len(m.samples)-quarter]
	for _, sample := range middle {
		sum += sample
	}
	return sum / float64(len(middle))
}
