package feed

import "time"

// consumer is the account of one basic.consume, whose window is fixed for life.
type consumer struct {
	tag     string
	window  int
	retired bool // its end is no loss

	received, settled int
	peak              int // the most that was unsettled

	// One ack at a time is timed, until the arrival of the delivery for which it made room. That is the whole round
	// trip, a quorum queue's replication included, but only while the queue has a backlog.
	awaited   int
	ackedAt   time.Time
	refills   int
	refilling time.Duration
}

func (c *consumer) unsettled() int { return c.received - c.settled }

// receive reports whether the window is now full.
func (c *consumer) receive(now time.Time) bool {
	c.received++
	c.peak = max(c.peak, c.unsettled())
	if c.received == c.awaited {
		c.refills++
		c.refilling += now.Sub(c.ackedAt)
	}
	return c.unsettled() == c.window
}

func (c *consumer) settle(now time.Time) {
	c.settled++
	if c.received >= c.awaited {
		c.awaited, c.ackedAt = c.settled+c.window, now
	}
}

// takeRefill returns the mean of the round trips that were timed since the last call, or zero.
func (c *consumer) takeRefill() time.Duration {
	mean := c.refilling / time.Duration(max(c.refills, 1))
	c.refills, c.refilling = 0, 0
	return mean
}
