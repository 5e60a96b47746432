package orderly

import "time"

// When handlers take less time than passing the lock between two cores does, a second worker slows the first down. So a
// worker that is sent for then stands by, and joins in only if the others lose pace.
const (
	quickCall = 2 * time.Microsecond
	// standbyNap is how soon a slow call among quick ones is noticed. Timers may stretch it to a millisecond.
	standbyNap = 100 * time.Microsecond
)

// tempo says whether messages have lately been settled at least one per quickCall.
type tempo struct {
	settled int // since
	since   time.Time
	quick   bool
}

func (t *tempo) isQuick(now time.Time) bool {
	if elapsed := now.Sub(t.since); elapsed >= standbyNap {
		*t = tempo{since: now, quick: elapsed < time.Duration(t.settled)*quickCall}
	}
	return t.quick
}

// standBy returns when the worker that was just woken is of use. It needs the lock, and lets go of it while it waits.
func (c *consumer) standBy() {
	if c.standing {
		return
	}
	// With more at work, a high rate says nothing of how long one call takes.
	for others := c.atWork() - 1; others > 0 && others <= 2 && c.tempo.isQuick(time.Now()); others = c.atWork() - 1 {
		c.standing = true
		c.mu.Unlock()
		time.Sleep(standbyNap)
		c.mu.Lock()
		c.standing = false
	}
}

// atWork counts the workers that are not idle, one that stands by included.
func (c *consumer) atWork() int { return c.workers - c.idle }
