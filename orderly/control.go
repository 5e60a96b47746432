package orderly

import (
	"errors"
	"fmt"
	"maps"
)

// Control steers the consumers that have it in their config, from any goroutine. Its zero value is ready to use, and a
// pause may be set before they start. It acts on this process alone: a queue that moves to another member is not paused
// there.
type Control struct {
	consumers consumers
	paused    pauses // under consumers.mu
}

// pauses says which queues are paused. A value is never changed, so consumers can share it.
type pauses struct {
	all    bool
	except map[Queue]struct{} // the queues for which the opposite of all holds
}

func (p pauses) has(queue Queue) bool {
	_, excepted := p.except[queue]
	return p.all != excepted
}

func (p pauses) with(paused bool, queues []Queue) pauses {
	if len(queues) == 0 {
		return pauses{all: paused}
	}
	except := map[Queue]struct{}{}
	maps.Copy(except, p.except)
	for _, queue := range queues {
		if paused == p.all {
			delete(except, queue)
		} else {
			except[queue] = struct{}{}
		}
	}
	return pauses{p.all, except}
}

// Pause lets no more handlers start for the queues, even if they are assigned later. With no arguments it pauses all.
// Running handlers finish. The member stays in its group, and hands paused queues over at once.
func (ctl *Control) Pause(queues ...Queue) { ctl.set(true, queues) }

// Resume undoes Pause for the queues, or with no arguments for all.
func (ctl *Control) Resume(queues ...Queue) { ctl.set(false, queues) }

func (ctl *Control) set(paused bool, queues []Queue) {
	ctl.consumers.mu.Lock()
	defer ctl.consumers.mu.Unlock()
	ctl.paused = ctl.paused.with(paused, queues)
	ctl.consumers.each(func(c *consumer) {
		c.paused = ctl.paused
		for q, l := range c.leases {
			c.sched.Pause(q, c.paused.has(l.Queue))
		}
	})
}

func (ctl *Control) attach(c *consumer) (detach func()) {
	return ctl.consumers.add(c, func() { c.update(func() { c.paused = ctl.paused }) })
}

// Skip gives up one message of those in [QueueState.Failing], so that its key goes on. The message goes to the dead letter
// if there is one, and is otherwise logged and dropped. If it is in a handler now, that happens once the call has failed.
// Skip returns an error if the message is not failing, or the queue is another member's.
func (ctl *Control) Skip(queue Queue, offset int64) error {
	ctl.consumers.mu.Lock()
	defer ctl.consumers.mu.Unlock()
	err := errors.New("this member does not own the queue")
	ctl.consumers.each(func(c *consumer) {
		for q, l := range c.leases {
			if l.Queue == queue && err != nil {
				err = c.sched.Skip(q, offset)
			}
		}
	})
	if err != nil {
		return fmt.Errorf("orderly: cannot skip offset %d of %v: %w", offset, queue, err)
	}
	return nil
}
