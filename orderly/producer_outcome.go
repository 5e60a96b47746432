package orderly

import (
	"runtime/debug"
	"sync/atomic"

	"github.com/evenkeel/evenkeel/orderly/internal/outbox"
)

// receipt says who hears of a message's outcome: a Send that still waits, or the caller of SendAsync.
type receipt struct {
	flush *flushGroup
	call  *sendCall
	index int
	done  func(error)
}

func (r *receipt) queuedIn(q *sendQueue) {
	switch c := r.call; {
	case c == nil || c.firstQueue == q:
	case c.firstQueue == nil:
		c.firstQueue = q
	case c.otherQueues == nil:
		c.otherQueues = map[*sendQueue]struct{}{q: {}}
	default:
		c.otherQueues[q] = struct{}{}
	}
}

// sendCall is one blocking Send. The Producer's lock guards it until done is closed.
type sendCall struct {
	results []Result
	open    int
	failed  map[outbox.Key]struct{}
	done    chan struct{}

	// Most calls send one message, which then needs no more allocations.
	oneResult   [1]Result
	firstQueue  *sendQueue
	otherQueues map[*sendQueue]struct{}
}

func newSendCall(messages int) *sendCall {
	c := &sendCall{open: messages, done: make(chan struct{})}
	c.results = c.oneResult[:]
	if messages != 1 {
		c.results = make([]Result, messages)
	}
	if messages == 0 {
		close(c.done)
	}
	return c
}

func (c *sendCall) hasFailed(msg *Message) bool {
	if c.failed == nil {
		return false
	}
	_, failed := c.failed[outbox.KeyOf(msg)]
	return failed
}

func (c *sendCall) record(index int, msg *Message, result Result) {
	c.results[index] = result
	if result.Err != nil {
		if c.failed == nil {
			c.failed = map[outbox.Key]struct{}{}
		}
		c.failed[outbox.KeyOf(msg)] = struct{}{}
	}
	if c.open--; c.open == 0 {
		close(c.done)
	}
}

func (c *sendCall) err() error {
	if c.failed == nil {
		return nil
	}
	return &SendError{Results: c.results}
}

// withdraw ends a Send whose context has ended.
func (p *Producer) withdraw(c *sendCall, cause error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if c.open == 0 {
		return
	}
	own := func(r *receipt) bool { return r.call == c }
	written := func(msg *Message, r *receipt, cause error) {
		c.record(r.index, msg, Result{Unknown, cause})
		r.call = nil
	}
	c.firstQueue.Withdraw(cause, own, written)
	for q := range c.otherQueues {
		q.Withdraw(cause, own, written)
	}
	p.announceChange()
	p.startCallbacks()
}

// settled passes a message's outcome on. It needs the lock.
func (p *Producer) settled(msg *Message, r *receipt, err error, inDoubt bool) {
	result := Result{Stored, nil}
	if err != nil {
		if result = (Result{NotStored, err}); inDoubt {
			result.Outcome = Unknown
		}
	}
	switch {
	case r.done != nil:
		if p.callbacks == nil {
			p.callbacks = make([]callback, 0, p.lastCallbacks)
		}
		p.callbacks = append(p.callbacks, callback{r.done, result.sendError(), r.flush})
		return
	case r.call != nil:
		r.call.record(r.index, msg, result)
	case err != nil && !p.buffer.Ordered(msg):
		// It pauses no key, so nothing else would tell of it.
		p.unreported = result.sendError()
	}
	r.flush.release()
}

// callback is a call of a done function.
type callback struct {
	done  func(error)
	err   error
	flush *flushGroup
}

// startCallbacks makes the calls that are due, in order, on a goroutine of their own, so that what they do harms none of
// ours. It returns a channel that is closed after the last, or nil if there are none. It needs the lock.
func (p *Producer) startCallbacks() <-chan struct{} {
	if len(p.callbacks) == 0 {
		return nil
	}
	called := make(chan struct{})
	go p.runCallbacks(p.callbacks, called)
	p.callbacks, p.lastCallbacks = nil, len(p.callbacks)
	return called
}

func (p *Producer) runCallbacks(rest []callback, called chan<- struct{}) {
	defer func() {
		if len(rest) == 0 {
			close(called)
			return
		}
		if cause := recover(); p.logLimit.Allow() {
			p.cfg.Logger.Error("orderly: a done function panicked or ended its goroutine", "panic", cause, "stack", string(debug.Stack()))
		}
		rest[0].flush.release()
		go p.runCallbacks(rest[1:], called)
	}()
	for ; len(rest) > 0; rest = rest[1:] {
		rest[0].done(rest[0].err)
		rest[0].flush.release()
	}
}

// flushGroup is the messages accepted between two flushes.
type flushGroup struct {
	// open counts its unfinished messages, plus one until it is sealed, plus one until the group before it is done.
	open atomic.Int64
	next *flushGroup
	done chan struct{}
}

func newFlushGroup(open int64) *flushGroup {
	g := &flushGroup{done: make(chan struct{})}
	g.open.Store(open)
	return g
}

func (g *flushGroup) join() *flushGroup {
	g.open.Add(1)
	return g
}

// seal ends the group's intake and returns its successor.
func (g *flushGroup) seal() *flushGroup {
	next := newFlushGroup(2)
	g.next = next
	g.release()
	return next
}

func (g *flushGroup) release() {
	for ; g.open.Add(-1) == 0; g = g.next {
		close(g.done)
	}
}
