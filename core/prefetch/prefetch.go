// Package prefetch decides how many unacknowledged deliveries a consumer should hold.
//
// A window that is too small leaves workers waiting for the network. One that is too large hoards messages that other
// consumers could be handling. A [Controller] aims at one delivery per worker, plus as many as the workers finish in
// two round trips and 20 ms. It has no clock and does no I/O.
package prefetch

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"time"
)

// DefaultMax is the default of Config.Max.
const DefaultMax = 2048

// Config describes a consumer. The zero value is ready to use.
type Config struct {
	// Workers is how many handlers run at once. Default 1.
	Workers int
	// BatchSize is the most messages in one call of a handler. The window grows to a batch for each worker. Default 1.
	BatchSize int
	// Max is the largest window. Default [DefaultMax], or Workers times BatchSize if that is more.
	Max int
	// MaxBytes bounds what waits for a worker, going by the mean size of recent messages. Default: no bound.
	MaxBytes int
	// AckTimeout is how long the broker waits for an ack. The work that waits for a worker is kept under a quarter of
	// it. Default 30 minutes.
	AckTimeout time.Duration
	// GivesBack says that the consumer returns the deliveries that wait behind a long call. The window then follows the
	// usual call, and not a mean that a few long ones dominate.
	GivesBack bool
}

// Sample is what happened since the previous one. Negative figures count as zero.
type Sample struct {
	// Elapsed is the time that the sample covers.
	Elapsed time.Duration
	// Finished counts the messages that were finished, and Bytes adds up their sizes.
	Finished, Bytes int
	// Busy adds up the time of the handler calls that returned, failed ones too.
	Busy time.Duration
	// RoundTrip is how long the broker took to answer an ack with a delivery, or any request with its reply. It is
	// zero if none was timed.
	RoundTrip time.Duration
}

const (
	// slack covers jitter, such as a queue's slower writes and pauses in scheduling, and the gathering of acks.
	slack = 20 * time.Millisecond

	// A sample fades only once it is both this old and this many messages back, so that neither a burst of quick
	// messages nor one slow message passes for a trend.
	memoryTime     = 300 * time.Millisecond
	memoryMessages = 48
	// A run of trendSamples that are all this much slower or quicker than usual replaces the past, once it has also
	// lasted memoryTime, or for quickMessages per worker. Quick runs are common after any slow message, so they must
	// differ more.
	slower, quicker             = 3.0, 12.0
	trendSamples, quickMessages = 6, 32

	// The buffer changes only when it is off by these factors. The gap between them is what stops oscillation.
	growAt, shrinkAt = 1.5, 3
	// A buffer of one is worth having from this need on, and is given up at a third of it.
	leastNeed = 0.25
	// trust is how many deliveries may be buffered for each message that has been timed.
	trust = 16

	maxRetrying = 64

	// After a shrink, growth waits. The wait doubles while shrinks keep coming, as they do for a handler that stalls
	// now and then. A run of slow samples ends it: that is a real change of speed, and so may the next be.
	shortestCalm, longestCalm = 250 * time.Millisecond, 8 * time.Second
)

// Controller sizes one consumer's window. It is not safe for concurrent use.
type Controller struct {
	cfg      Config
	buffer   int // deliveries beyond one per worker
	retrying int

	recent tally   // fades
	timed  float64 // all messages ever finished

	slow, quick trend

	// trips holds the latest round trips. Their median counts, so that a stall or two changes nothing.
	trips    [5]time.Duration
	nextTrip int

	calm, sinceShrink time.Duration
	grew              bool // since the last shrink
}

// tally adds up samples. busy is in nanoseconds.
type tally struct{ finished, bytes, busy float64 }

func (t *tally) add(keep float64, news tally) {
	*t = tally{t.finished*keep + news.finished, t.bytes*keep + news.bytes, t.busy*keep + news.busy}
}

// trend is a run of samples that differ from usual, the mean time per message from before the run.
type trend struct {
	tally
	samples int
	usual   float64
}

// follow extends the run if differs says so of the ratio of the news to usual, and otherwise ends it.
func (t *trend) follow(past, news tally, differs func(ratio float64) bool) {
	if t.samples == 0 {
		t.usual = past.busy / past.finished // NaN at first, from which nothing differs
	}
	if differs(news.busy / news.finished / t.usual) {
		t.add(1, news)
		t.samples++
	} else {
		*t = trend{}
	}
}

// New returns a controller whose window starts at one delivery per worker.
func New(cfg Config) (*Controller, error) {
	switch {
	case cfg.Workers < 0:
		return nil, negative("Workers", cfg.Workers)
	case cfg.BatchSize < 0:
		return nil, negative("BatchSize", cfg.BatchSize)
	case cfg.Max < 0:
		return nil, negative("Max", cfg.Max)
	case cfg.MaxBytes < 0:
		return nil, negative("MaxBytes", cfg.MaxBytes)
	case cfg.AckTimeout < 0:
		return nil, negative("AckTimeout", cfg.AckTimeout)
	}
	cfg.Workers = max(cfg.Workers, 1)
	cfg.BatchSize = min(max(cfg.BatchSize, 1), math.MaxInt/cfg.Workers)
	cfg.Max = cmp.Or(cfg.Max, max(DefaultMax, cfg.Workers*cfg.BatchSize))
	cfg.Workers = min(cfg.Workers, cfg.Max)
	cfg.AckTimeout = cmp.Or(cfg.AckTimeout, 30*time.Minute)
	return &Controller{cfg: cfg}, nil
}

func negative[T int | time.Duration](field string, value T) error {
	return fmt.Errorf("prefetch: Config.%s is %v; it must not be negative", field, value)
}

// Window returns the window to use now, which is from 1 to Config.Max.
func (c *Controller) Window() int {
	spare := c.buffer
	// A buffer has room for a few retries, and is not resized for each.
	if c.retrying > c.buffer/shrinkAt {
		spare += min(c.retrying, c.cfg.Max-c.cfg.Workers-c.buffer)
	}
	return max(c.cfg.Workers+spare, 1)
}

// SetRetrying says how many deliveries wait for another attempt. They use no worker, so the window makes room for up
// to 64 of them. More than that is an outage, which more deliveries would not help.
func (c *Controller) SetRetrying(deliveries int) { c.retrying = min(max(deliveries, 0), maxRetrying) }

// Update takes a sample into account and returns the window.
func (c *Controller) Update(s Sample) int {
	c.record(s)
	if c.recent.finished == 0 {
		return c.Window()
	}
	need, ceiling := c.need()
	have := float64(c.buffer)
	switch {
	case need < have/shrinkAt && (c.buffer > 1 || need < leastNeed/shrinkAt) || have > ceiling:
		c.shrink(min(need, math.Floor(ceiling/growAt)))
	case c.sinceShrink >= c.calm:
		most := float64(c.cfg.Max - c.cfg.Workers)
		next := min(math.Ceil(need), trust*c.timed, math.Floor(ceiling/growAt))
		if need >= leastNeed && min(need, next) > have*growAt && most > have {
			c.buffer, c.grew = c.capped(next), true
		}
	}
	return c.Window()
}

func (c *Controller) record(s Sample) {
	elapsed, finished := max(s.Elapsed, 0), float64(max(s.Finished, 0))
	news := tally{finished, float64(max(s.Bytes, 0)), float64(max(s.Busy, 0))}
	if finished > 0 {
		c.slow.follow(c.recent, news, func(ratio float64) bool { return ratio > slower })
		c.quick.follow(c.recent, news, func(ratio float64) bool { return ratio < 1/quicker })
	}
	if c.slow.samples >= trendSamples {
		c.calm = 0
	}
	if c.cfg.GivesBack && c.recent.finished > 0 {
		news.busy = min(news.busy, slower*finished*max(c.recent.busy/c.recent.finished, float64(time.Microsecond)))
	}
	c.recent.add(math.Exp(-min(float64(elapsed)/float64(memoryTime), finished/memoryMessages)), news)
	switch {
	case c.slow.samples >= trendSamples && c.slow.busy >= float64(memoryTime)*float64(c.cfg.Workers):
		c.recent, c.slow = c.slow.tally, trend{}
	case c.quick.samples >= trendSamples && c.quick.finished >= quickMessages*float64(c.cfg.Workers):
		c.recent, c.quick = c.quick.tally, trend{}
	}
	c.timed += finished
	c.sinceShrink = min(c.sinceShrink+min(elapsed, time.Hour), time.Hour)
	if s.RoundTrip > 0 {
		c.trips[c.nextTrip] = s.RoundTrip
		c.nextTrip = (c.nextTrip + 1) % len(c.trips)
	}
}

// need returns the buffer that keeps the workers busy, and the most that the ack timeout and MaxBytes allow.
func (c *Controller) need() (need, ceiling float64) {
	trips := c.trips
	slices.Sort(trips[:])
	untimed, _ := slices.BinarySearch(trips[:], 1)
	trip := trips[(untimed+len(trips)-1)/2]
	perNanosecond := float64(c.cfg.Workers) * c.recent.finished / max(c.recent.busy, 1)
	ceiling = perNanosecond * float64(c.cfg.AckTimeout) / 4
	if c.cfg.MaxBytes > 0 && c.recent.bytes > 0 {
		ceiling = min(ceiling, float64(c.cfg.MaxBytes)*c.recent.finished/c.recent.bytes)
	}
	batches := float64(c.cfg.Workers) * float64(c.cfg.BatchSize-1)
	return batches + perNanosecond*(2*float64(trip)+float64(slack)), ceiling
}

func (c *Controller) shrink(need float64) {
	c.buffer = 0
	if need >= leastNeed/shrinkAt {
		c.buffer = c.capped(math.Ceil(need))
	}
	switch {
	case c.calm == 0 || c.sinceShrink > 4*longestCalm:
		c.calm = shortestCalm
	case c.grew:
		c.calm = min(2*c.calm, longestCalm)
	}
	c.sinceShrink, c.grew = 0, false
}

func (c *Controller) capped(buffer float64) int {
	if most := c.cfg.Max - c.cfg.Workers; buffer >= float64(most) {
		return most
	}
	return int(buffer)
}
