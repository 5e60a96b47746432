package flow

import "time"

// Role is what a consumer is for.
type Role uint8

const (
	// Primary consumers hold a delivery for each worker.
	Primary Role = iota
	// Buffer consumers hold what waits for a worker.
	Buffer
	// Placeholder is the one consumer that stays while all workers are stuck, since the broker may delete a queue that
	// has none.
	Placeholder
)

// Priority is the role's x-priority. It sends a message to a free worker anywhere before it is buffered.
func (r Role) Priority() int32 { return -int32(r) }

// Consumer is the account of one basic.consume, whose prefetch is fixed for life.
type Consumer struct {
	Role     Role
	Prefetch int

	received, settled int
	lastArrival       time.Time
	retiredAt         time.Time // when it was chosen to be cancelled
	cancelled         bool

	// One ack at a time is timed, until the arrival of the delivery for which it made room.
	awaited int
	ackedAt time.Time
}

func (c *Consumer) held() int      { return c.received - c.settled }
func (c *Consumer) full() bool     { return c.held() == c.Prefetch && c.Prefetch > 0 }
func (c *Consumer) active() bool   { return c.retiredAt.IsZero() }
func (c *Consumer) retiring() bool { return !c.active() && !c.cancelled }

// most is how many deliveries the consumer can come to hold.
func (c *Consumer) most() int {
	if c.cancelled {
		return c.held()
	}
	return c.Prefetch
}

func (c *Consumer) retire(now time.Time) {
	if c.active() {
		c.retiredAt = now
	}
}

func (c *Consumer) settle(now time.Time) {
	c.settled++
	if c.received >= c.awaited {
		c.awaited, c.ackedAt = c.settled+c.Prefetch, now
	}
}
