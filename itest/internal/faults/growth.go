//go:build unix

package faults

import "time"

// growAndKill kills a consumer just after keys have moved, while slow calls keep the queues waiting for each other.
func growAndKill(r *run, place int, _ func()) {
	for _, c := range r.consumers {
		c.tell(order{Linger: 7 * time.Second})
	}
	r.queues++
	r.must(r.GrowTopic(r.ctx, r.topic, r.queues))
	kill(r, place, nothing)
}
