package orderly

import "time"

// stallCheckEvery is how often the consumer looks for stalls.
const stallCheckEvery = 30 * time.Second

// reportStalls logs what has come to a stop without an event that would say so, until done is closed.
func (c *consumer) reportStalls(done <-chan struct{}) {
	ticker := time.NewTicker(stallCheckEvery)
	defer ticker.Stop()
	for {
		select {
		case <-done:
			return
		case <-ticker.C:
		}
		var hung []callName
		var stalled []Queue
		c.update(func() { hung, stalled = c.hungCalls(), c.stalledQueues() })
		if len(stalled) > 0 {
			c.cfg.Logger.Warn("orderly: failing keys hold up a whole queue, until they succeed or are skipped",
				"queue", names(stalled), "queues", len(stalled))
		}
		for _, name := range hung {
			if c.logLimit.Allow() {
				c.cfg.Logger.Warn("orderly: a key is stuck in a handler that has not returned", name.attr())
			}
		}
	}
}

// hungCalls returns the calls that were already running at the last check. It needs the lock.
func (c *consumer) hungCalls() (hung []callName) {
	for _, w := range c.workers {
		if w.inCall && w.seen {
			hung = append(hung, w.name)
		}
		w.seen = true
	}
	return hung
}

// stalledQueues needs the lock.
func (c *consumer) stalledQueues() (stalled []Queue) {
	for q, l := range c.leases {
		if q.Stalled() {
			stalled = append(stalled, l.Queue)
		}
	}
	return stalled
}
