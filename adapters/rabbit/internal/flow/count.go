package flow

import (
	"slices"
	"time"
)

const (
	// An adaptive window counts its queue soon after subscribing, and then ever less often. Acks wait meanwhile, so
	// counts are also tripsPerCount round trips apart.
	firstCount, tripsPerCount = 50 * time.Millisecond, 10
	// maxRefill bounds what the queue may add to a round trip. A broker that cannot keep up makes round trips grow with
	// the window, which would otherwise grow with them.
	maxRefill = 250 * time.Millisecond
	// checkEvery is how often an adaptive window looks for deliveries that have waited too long.
	checkEvery = 100 * time.Millisecond
)

// Count is what the broker says of a queue.
type Count struct {
	// Ready is how many messages no consumer holds.
	Ready int
	// Consumers is zero if the user may not ask.
	Consumers int
	// Doubtful says that the numbers may be made up.
	Doubtful bool
}

// count is the latest Count.
type count struct {
	ready    int
	onlyOwn  bool // it showed no consumers but the window's own
	alone    bool // it did, or the one before it
	at       time.Time
	trip     time.Duration
	interval time.Duration

	// The acks that were timed since then, and the sum of their round trips.
	refills   int
	refilling time.Duration
}

// Counted records a count that was answered now, and took trip.
func (w *Window[T]) Counted(c Count, now time.Time, trip time.Duration) {
	// From an ack to its replacement is the whole round trip, a quorum queue's replication included. But without a
	// backlog throughout, it shows only how seldom messages are published.
	w.sample.RoundTrip = trip
	last := w.count
	if last.ready > 0 && c.Ready > 0 && last.refills > 0 {
		w.sample.RoundTrip = min(last.refilling/time.Duration(last.refills), trip+maxRefill)
	}
	own := 0
	for _, c := range w.consumers {
		if !c.cancelled || !w.cfg.Classic && c.held() > 0 { // as each type of queue counts
			own++
		}
	}
	w.count = count{ready: c.Ready, at: now, trip: trip, interval: min(2*last.interval, w.cfg.CountEvery)}
	if c.Doubtful {
		w.count.ready, w.count.alone, w.count.onlyOwn = last.ready, last.alone, last.onlyOwn
		return
	}
	// A quorum queue counts a cancelled consumer until it has applied its last ack, so one count too many proves nothing.
	w.count.onlyOwn = c.Consumers > 0 && c.Consumers <= own
	w.count.alone = w.count.onlyOwn || last.onlyOwn
}

// NextCount returns when the queue should be counted.
func (w *Window[T]) NextCount() time.Time {
	wait := w.cfg.CountEvery
	switch {
	case w.cfg.Controller == nil:
	case w.retiring():
		wait = max(w.count.trip, gatherFor)
	case w.overdue:
		wait = 2 * checkEvery
	default:
		wait = max(w.count.interval, min(tripsPerCount*w.count.trip, wait))
	}
	return w.count.at.Add(wait)
}

// NextDeadline returns when to ask the window for its decisions again, if nothing else happens.
func (w *Window[T]) NextDeadline(now time.Time) time.Time {
	next := w.NextCount()
	if check := now.Add(checkEvery); w.cfg.Controller != nil && check.Before(next) {
		next = check
	}
	if !w.ackAt.IsZero() && w.ackAt.Before(next) {
		next = w.ackAt
	}
	return next
}

// Still reports whether no delivery is likely to be in transit, given that no ack has been sent after since.
func (w *Window[T]) Still(since time.Time) bool {
	return !slices.ContainsFunc(w.consumers, func(c *Consumer) bool { return !c.cancelled && !w.still(c, since) })
}

// still needs a full consumer, or else an empty queue and a few silent round trips. Then only a message that is
// published at this very moment can be in transit.
func (w *Window[T]) still(c *Consumer, since time.Time) bool {
	const silentTrips = 3
	if c.lastArrival.After(since) {
		since = c.lastArrival
	}
	return c.full() || w.count.ready == 0 && w.count.at.Sub(since) >= silentTrips*max(w.count.trip, gatherFor/2)
}
