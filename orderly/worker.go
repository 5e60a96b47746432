package orderly

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"
	"time"

	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/internal/wake"
)

// wakeWorker sends one worker to the ready list, and that one sends the next. Quick handlers thus keep few goroutines
// busy, and slow ones fill the pool. It needs the lock.
func (c *consumer) wakeWorker() {
	if c.waking || c.ready.first == nil || c.standing && c.atWork() > 1 {
		return
	}
	if c.idle > 0 {
		c.idle--
		c.waking = true
		c.work.Signal()
	} else if c.workers < c.cfg.Workers {
		c.workers++
		c.waking = true
		c.running.Go(c.worker)
	}
}

func (c *consumer) stopWorkers() {
	c.mu.Lock()
	c.stopped = true
	c.work.Broadcast()
	c.mu.Unlock()
	c.running.Wait()
}

var errGoexit = errors.New("the handler ended its goroutine without returning")

func (c *consumer) worker() {
	var inHandler *item
	defer func() {
		if inHandler == nil {
			return
		}
		// The handler called runtime.Goexit, as t.Fatal does. Its key must not be stuck for good.
		c.reportFailure(inHandler, errGoexit)
		c.mu.Lock()
		defer c.mu.Unlock()
		c.settle(inHandler, errGoexit)
		c.workers--
		c.wakeWorker()
	}()
	c.mu.Lock()
	c.waking = false
	for {
		it := c.ready.first
		if it == nil {
			if c.stopped {
				c.mu.Unlock()
				return
			}
			c.idle++
			c.work.Wait()
			c.waking = false
			c.standBy()
			continue
		}
		c.setState(it, stateRunning)
		it.feed.offerRoom()
		c.wakeWorker()
		c.mu.Unlock()
		inHandler = it
		err := c.attempt(it)
		inHandler = nil
		if err != nil {
			c.reportFailure(it, err)
		}
		c.mu.Lock()
		c.settle(it, err)
	}
}

// trouble is the history of a message that has failed.
type trouble struct {
	failures int   // of the handler, not counting those during a drain
	cause    error // the last of those
	backoff  *retry.Backoff
	timer    *time.Timer // set while a back-off runs
}

func (t *trouble) stopTimer() {
	if t != nil && t.timer != nil {
		t.timer.Stop()
		t.timer = nil
	}
}

func (it *item) failures() int {
	if it.trouble == nil {
		return 0
	}
	return it.trouble.failures
}

// exhausted reports whether the item's next stop is the dead letter.
func (c *consumer) exhausted(it *item) bool {
	return c.cfg.MaxAttempts > 0 && it.failures() >= c.cfg.MaxAttempts
}

// panicError keeps the stack out of the text, which may end up in a dead letter's header.
type panicError struct{ text, stack string }

func (e *panicError) Error() string { return "panic: " + e.text }

// attempt gives the item to the handler, or to the dead letter if its attempts are used up.
func (c *consumer) attempt(it *item) (err error) {
	defer func() {
		if value := recover(); value != nil {
			err = &panicError{fmt.Sprint(value), string(debug.Stack())}
		}
	}()
	l := it.feed.lease
	ctx, msg := l.handlers, it.msg
	if c.exhausted(it) {
		msg.Attempt = it.failures()
		if err := c.cfg.DeadLetter(ctx, msg, it.trouble.cause); err != nil {
			return err
		}
		c.cfg.Logger.Error("orderly: message went to the dead letter", about(&it.msg),
			"attempts", msg.Attempt, "error", it.trouble.cause)
		return nil
	}
	msg.Attempt = it.failures() + 1
	if c.cfg.HandlerTimeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, c.cfg.HandlerTimeout)
		defer cancel()
	}
	if l.Observe == nil {
		return c.handle(ctx, msg)
	}
	start := time.Now()
	err = c.handle(ctx, msg)
	l.Observe(1, time.Since(start))
	return err
}

func (c *consumer) reportFailure(it *item, err error) {
	if w := it.feed.lease.Window; w != nil {
		w.Failed(it.msg.Origin.Offset)
	}
	if !c.logLimit.Allow() {
		return
	}
	event := "orderly: handler failed"
	if c.exhausted(it) {
		event = "orderly: dead letter failed"
	}
	attrs := []slog.Attr{about(&it.msg), slog.Int("attempt", it.failures()+1), slog.Any("error", err)}
	if panicked, ok := errors.AsType[*panicError](err); ok {
		attrs = append(attrs, slog.String("stack", panicked.stack))
	}
	c.cfg.Logger.LogAttrs(it.feed.lease.handlers, slog.LevelWarn, event, attrs...)
}

// settle acts on the result of an attempt. It needs the lock.
func (c *consumer) settle(it *item, err error) {
	l := it.feed.lease
	c.tempo.settled++
	switch {
	case l.closed:
		c.remove(it)
	case err == nil:
		c.finish(it)
	case c.obsolete(it):
		c.failObsolete(it)
	case l.intake.Err() != nil:
		// The stop or the revoke may be the cause, so this is no attempt. The next owner tries again.
		c.setState(it, stateFailed)
	default:
		c.retryLater(it, err)
	}
	if l.ending && l.active == 0 {
		wake.Up(l.quiet)
	}
}

func (c *consumer) troubleOf(it *item) *trouble {
	if it.trouble == nil {
		it.trouble = &trouble{backoff: retry.New(c.cfg.RetryMin, c.cfg.RetryMax)}
	}
	return it.trouble
}

func (c *consumer) retryLater(it *item, err error) {
	t := c.troubleOf(it)
	if !c.exhausted(it) {
		t.failures++
		t.cause = err
		if c.exhausted(it) {
			t.backoff.Reset()
			c.schedule(it)
			return
		}
	}
	c.backOff(it)
}

// backOff keeps an item that has trouble waiting for its next attempt.
func (c *consumer) backOff(it *item) {
	t := it.trouble
	c.setState(it, stateFailed)
	var timer *time.Timer
	timer = time.AfterFunc(t.backoff.Next(), func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		// A timer that was stopped too late must not touch the item, which may hold another message by now.
		if t.timer == timer && !it.feed.lease.ending {
			c.schedule(it)
			c.wakeWorker()
		}
	})
	t.timer = timer
}
