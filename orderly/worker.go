package orderly

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"
	"slices"
	"time"

	"github.com/evenkeel/evenkeel/orderly/internal/schedule"
)

// worker takes one job at a time from the scheduler, and calls the handler or the dead letter.
type worker struct {
	c      *consumer
	job    schedule.Job
	leases []*lease  // one for each of job.Parts
	batch  *batchRun // nil unless there are several
	name   callName
	// seen says that the check for hung handlers has seen this call.
	inCall, seen bool
}

// callName is a call's first message, kept apart because a batch handler may reuse its slice.
type callName struct {
	lease  *lease
	offset int64
	key    []byte
}

func (n callName) attr() slog.Attr { return about(n.lease.Queue, n.offset, n.key) }

var errGoexit = errors.New("the handler ended its goroutine without returning")

func (w *worker) run() {
	c := w.c
	defer w.afterGoexit()
	c.mu.Lock()
	defer func() {
		if !w.inCall {
			c.mu.Unlock()
		}
	}()
	c.waking = false
	for {
		if c.timed {
			c.advance()
		}
		took := w.take()
		c.act()
		if !took {
			if c.stopped {
				return
			}
			w.forget()
			c.awaitWork()
			continue
		}
		c.mu.Unlock()
		outcome := w.attempt()
		c.mu.Lock()
		w.settle(outcome)
	}
}

// afterGoexit settles a call that ended in runtime.Goexit, as t.Fatal does. Its key must not be stuck for good.
func (w *worker) afterGoexit() {
	if w.inCall {
		w.c.update(func() {
			w.settle(schedule.Outcome{Err: errGoexit})
			w.c.dropWorker(w)
		})
	}
}

// take gets the next job. It needs the lock.
func (w *worker) take() bool {
	c, job := w.c, &w.job
	if c.handleBatch != nil {
		job.Messages = nil // the handler may keep it
	}
	if !c.sched.Take(job) {
		return false
	}
	if len(job.Parts) > 1 || len(w.leases) != 1 || w.leases[0].q != job.Parts[0].Queue {
		w.leases = w.leases[:0]
		for _, part := range job.Parts {
			w.leases = append(w.leases, c.leases[part.Queue])
		}
	}
	if len(w.leases) > 1 {
		w.batch = newBatchRun(c.stop, w.leases)
	}
	first := &job.Messages[0]
	w.name = callName{w.leases[0], first.Origin.Offset, first.Key}
	w.inCall, w.seen = true, false
	return true
}

// forget keeps an idle worker from holding on to its last job's memory.
func (w *worker) forget() {
	clear(w.job.Messages[:min(1, cap(w.job.Messages))])
	w.name.key = nil
}

// panicError keeps the stack out of the text, which may end up in a dead letter's header.
type panicError struct{ text, stack string }

func (e *panicError) Error() string { return "panic: " + e.text }

// attempt does the job, without the lock. The error's own methods are the user's code too, and may panic.
func (w *worker) attempt() (outcome schedule.Outcome) {
	defer func() {
		if value := recover(); value != nil {
			outcome = schedule.Outcome{Err: &panicError{fmt.Sprint(value), string(debug.Stack())}}
		}
	}()
	if err := w.call(); err != nil {
		return outcomeOf(err, len(w.job.Messages), w.c.handleBatch != nil && w.job.GivenUp == nil)
	}
	return outcome
}

func (w *worker) call() error {
	c, job, l := w.c, &w.job, w.leases[0]
	switch {
	case job.GivenUp != nil:
		return w.giveUp(l)
	case job.Unreadable != nil:
		return Permanent(job.Unreadable)
	case l.Claim != nil && !l.Claim(w.name.offset):
		return nil
	}
	ctx := l.handlers
	if w.batch != nil {
		ctx = w.batch.ctx
	}
	if attempt := job.Messages[0].Attempt; attempt > 1 {
		ctx = withCall(ctx, Draining(ctx), attempt)
	}
	if c.cfg.HandlerTimeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, c.cfg.HandlerTimeout)
		defer cancel()
	}
	if l.Observe != nil {
		defer w.observe(time.Now())
	}
	if c.handleBatch != nil {
		return c.handleBatch(ctx, job.Messages)
	}
	return c.handle(ctx, job.Messages[0])
}

// observe divides a call's time among its queues.
func (w *worker) observe(start time.Time) {
	each := time.Since(start) / time.Duration(len(w.job.Messages))
	for i, l := range w.leases {
		if n := w.job.Parts[i].Messages; l.Observe != nil {
			l.Observe(n, each*time.Duration(n))
		}
	}
}

// giveUp stores the job's message as a dead letter. With no DeadLetter, only an operator's skip comes here.
func (w *worker) giveUp(l *lease) error {
	c, msg, cause := w.c, w.job.Messages[0], w.job.GivenUp
	event := "orderly: message was skipped by an operator"
	if c.cfg.DeadLetter != nil {
		if err := c.cfg.DeadLetter(withCall(l.handlers, l.fetching.Done(), msg.Attempt), msg, cause); err != nil {
			return err
		}
		c.totals.deadLetters.Add(1)
		event = "orderly: message went to the dead letter"
	}
	if w.job.Skipped {
		c.totals.skipped.Add(1)
	}
	c.cfg.Logger.Error(event, w.name.attr(), "attempts", msg.Attempt, "error", cause)
	return nil
}

// settle tells the scheduler how the call ended. It needs the lock, and lets go of it to report a failure.
func (w *worker) settle(outcome schedule.Outcome) {
	c := w.c
	w.inCall = false
	if w.batch != nil {
		w.batch.end(w.leases)
		w.batch = nil
	}
	if outcome.Err == nil {
		if c.timed {
			c.advance()
		}
		c.sched.Settle(&w.job, outcome)
		return
	}
	c.advance()
	for _, l := range w.leases {
		if l.ending() {
			c.sched.StopFetching(l.q)
		}
	}
	c.sched.Settle(&w.job, outcome)
	c.act()
	c.mu.Unlock()
	defer c.mu.Lock()
	w.reportFailure(outcome.Err)
}

func (w *worker) reportFailure(err error) {
	c, job := w.c, &w.job
	level, event := slog.LevelWarn, "orderly: batch failed; retrying it in halves"
	attrs := []slog.Attr{w.name.attr(), slog.Int("batch", len(job.Messages))}
	for i, failed := range job.Failed {
		l := w.leases[slices.IndexFunc(w.leases, func(l *lease) bool { return l.q == failed.Queue })]
		if l.Window != nil {
			l.Window.Failed(failed.Offset)
		}
		if i > 0 {
			continue
		}
		attrs = []slog.Attr{about(l.Queue, failed.Offset, failed.Key), slog.Int("attempt", failed.Attempt)}
		switch {
		case job.GivenUp != nil:
			event = "orderly: dead letter failed"
		case failed.Stuck:
			level, event = slog.LevelError, "orderly: message failed for good, and there is no DeadLetter; its key waits until it is skipped"
		default:
			event = "orderly: handler failed"
		}
	}
	if len(job.Failed) == 0 && len(job.Messages) == 1 {
		event = "orderly: handler failed" // after its lease
	}
	if job.GivenUp == nil {
		c.totals.failures.Add(1)
	}
	if level < slog.LevelError && !c.logLimit.Allow() {
		return
	}
	attrs = append(attrs, slog.Any("error", err))
	if panicked, ok := errors.AsType[*panicError](err); ok {
		attrs = append(attrs, slog.String("stack", panicked.stack))
	}
	c.cfg.Logger.LogAttrs(w.leases[0].handlers, level, event, attrs...)
}
