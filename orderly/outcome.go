package orderly

import (
	"fmt"
	"sync/atomic"
)

// call is one blocking Send. The Producer's lock guards it until done is closed.
type call struct {
	results  []Result
	open     int
	failed   map[topicKey]struct{}
	outboxes []*outbox // those that it has queued messages in; some may be listed twice
	done     chan struct{}

	// Most calls send one message, which then needs no more allocations.
	oneResult [1]Result
	oneOutbox [1]*outbox
}

func newCall(messages int) *call {
	c := &call{open: messages, done: make(chan struct{})}
	c.results, c.outboxes = c.oneResult[:], c.oneOutbox[:0]
	if messages != 1 {
		c.results = make([]Result, messages)
	}
	if messages == 0 {
		close(c.done)
	}
	return c
}

func (c *call) uses(o *outbox) {
	if o.lastCall != c {
		o.lastCall = c
		c.outboxes = append(c.outboxes, o)
	}
}

func (c *call) hasFailed(msg *Message) bool {
	if c.failed == nil {
		return false
	}
	_, failed := c.failed[keyOf(msg)]
	return failed
}

func (c *call) record(index int, msg *Message, result Result) {
	c.results[index] = result
	if result.Err != nil {
		if c.failed == nil {
			c.failed = map[topicKey]struct{}{}
		}
		c.failed[keyOf(msg)] = struct{}{}
	}
	if c.open--; c.open == 0 {
		close(c.done)
	}
}

func (c *call) err() error {
	if c.failed == nil {
		return nil
	}
	return &SendError{Results: c.results}
}

func (r Result) sendError() error {
	if r.Err == nil {
		return nil
	}
	return &SendError{Results: []Result{r}}
}

// cohort is the messages accepted between two flushes.
type cohort struct {
	// open counts its unfinished messages, plus one until it is sealed, plus one until the cohort before it is done.
	open atomic.Int64
	next *cohort
	done chan struct{}
}

func newCohort(open int64) *cohort {
	c := &cohort{done: make(chan struct{})}
	c.open.Store(open)
	return c
}

// seal ends the cohort's intake and returns its successor.
func (c *cohort) seal() *cohort {
	next := newCohort(2)
	c.next = next
	c.release()
	return next
}

func (c *cohort) release() {
	for ; c.open.Add(-1) == 0; c = c.next {
		close(c.done)
	}
}

// notices are the calls of done functions that must wait until the lock is free.
type notices []notice

type notice struct {
	done   func(error)
	err    error
	cohort *cohort
}

func (n *notices) deliver() {
	for _, notice := range *n {
		notice.done(notice.err)
		notice.cohort.release()
	}
	clear(*n)
	*n = (*n)[:0]
}

// conclude gives a message its outcome. It needs the lock, and the caller drops the message.
func (p *Producer) conclude(msg *Message, t *ticket, result Result, later *notices) {
	p.held--
	p.heldBytes -= t.size
	p.offerRoom()
	if t.call != nil {
		t.call.record(t.index, msg, result)
	}
	if t.async && result.Err != nil {
		p.pause(msg, result.Err)
	}
	if t.done != nil {
		*later = append(*later, notice{t.done, result.sendError(), t.cohort})
	} else {
		t.cohort.release()
	}
}

// withdraw ends a Send whose context has ended.
func (p *Producer) withdraw(c *call, cause error) {
	var later notices
	defer later.deliver()
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, o := range c.outboxes {
		if c.open == 0 {
			return
		}
		cause := cause
		if o.lastErr != nil {
			cause = fmt.Errorf("%w, after: %w", cause, o.lastErr)
		}
		for i := 0; o.writing != nil && i < len(o.writing.tickets); i++ {
			if t := &o.writing.tickets[i]; t.call == c {
				c.record(t.index, &o.writing.msgs[i], Result{Unknown, cause})
				t.call = nil
			}
		}
		o.failQueued(map[string]error{}, func(t *ticket) error {
			if t.call == c {
				return cause
			}
			return nil
		}, &later)
	}
}
