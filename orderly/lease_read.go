package orderly

import (
	"context"
	"errors"

	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/orderly/driver"
	"github.com/evenkeel/evenkeel/orderly/internal/schedule"
)

// fetch is the main cursor. It reads until the lease begins to end.
func (l *lease) fetch() {
	c, ctx := l.c, l.fetching
	var in schedule.Input
	var copies schedule.CopyFilter
	for l.read(ctx, &in, l.Fetch) {
		copies.Mark(&in, int(c.queues.Load()))
		c.update(func() { c.sched.Fetched(l.q, &in) })
		select {
		case <-l.admitted:
		case <-ctx.Done():
			return
		}
	}
}

var errNoHeadway = errors.New("reading the queue again made no headway")

// reread is the second cursor. It reads while a key that is set aside is due.
func (l *lease) reread() {
	c := l.c
	var in schedule.Input
	var from, to int64
	next := func() bool {
		from, to, l.rereading = c.sched.NextReread(l.q)
		return l.rereading
	}
	stretch := func(ctx context.Context) (driver.Fetched, error) {
		fetched, err := l.Reread(ctx, from, to)
		if err == nil && fetched.Next <= from {
			err = errNoHeadway
		}
		return fetched, err
	}
	var due bool
	c.update(func() { due = next() })
	for due && l.read(l.handlers, &in, stretch) {
		c.update(func() {
			c.sched.Reread(l.q, from, &in)
			due = next()
		})
	}
}

// read replaces the input with the next stretch, and retries until it has one. It reports false if ctx ends first.
func (l *lease) read(ctx context.Context, in *schedule.Input, stretch func(context.Context) (driver.Fetched, error)) bool {
	driver.Recycle(in.Messages)
	in.Messages = nil
	var pause *retry.Backoff
	for ctx.Err() == nil {
		fetched, err := stretch(ctx)
		if ctx.Err() != nil {
			break
		}
		if err == nil {
			in.Set(fetched)
			return true
		}
		if l.c.logLimit.Allow() {
			l.c.cfg.Logger.Warn("orderly: fetch failed; retrying", "queue", l.Queue.String(), "error", err)
		}
		if pause == nil {
			pause = retry.Default()
		}
		pause.Wait(ctx)
	}
	return false
}
