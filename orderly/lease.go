package orderly

import (
	"context"
	"errors"
	"math"
	"sync"
	"time"

	"github.com/evenkeel/evenkeel/orderly/driver"
)

var errLost = errors.New("orderly: the queue was lost, and may have another owner")

// lease is a Lease that is being served.
type lease struct {
	driver.Lease
	c     *consumer
	feeds []*feed

	intake   context.Context // ends when the lease begins to end
	handlers context.Context // ends when it is lost, or at the drain timeout

	active int  // items that are ready or running
	ending bool // nothing more is let in
	closed bool // Serve is done with it, though a cancelled handler may still run

	quiet            chan struct{} // active has reached 0 during the drain
	unsaved, saveNow chan struct{}
}

// serve is Host.Serve.
func (c *consumer) serve(terms driver.Lease) {
	// held ends when nothing more may be done for the lease.
	held, release := context.WithCancelCause(context.WithoutCancel(c.stop))
	handlers, cancelHandlers := context.WithCancelCause(held)
	intake, stopIntake := context.WithCancel(c.stop)
	l := &lease{
		Lease: terms, c: c, intake: intake, handlers: handlers,
		quiet: make(chan struct{}, 1), unsaved: make(chan struct{}, 1), saveNow: make(chan struct{}, 1),
	}
	var helpers, saver sync.WaitGroup
	defer func() {
		l.close()
		cancelHandlers(nil)
		release(nil)
		helpers.Wait()
	}()
	l.open()
	if isClosed(l.Lost) || isClosed(l.Revoked) {
		stopIntake()
	}
	for _, f := range l.feeds {
		helpers.Go(f.run)
	}
	helpers.Go(func() {
		select {
		case <-l.Lost:
			stopIntake()
			l.freeze()
			release(errLost)
		case <-held.Done():
		}
	})
	saving, stopSaving := context.WithCancel(held)
	saver.Go(func() { l.keepSaving(held, saving) })

	l.awaitEnd()
	stopIntake()

	deadline := time.Now().Add(c.cfg.DrainTimeout)
	cutOff := time.AfterFunc(c.cfg.DrainTimeout+driver.SaveTimeout, func() { release(context.DeadlineExceeded) })
	defer cutOff.Stop()
	drainErr := l.drain(held, deadline)
	l.freeze()
	cancelHandlers(drainErr)
	stopSaving()
	saver.Wait()
	l.report(errors.Join(drainErr, l.saveLast(held)))
}

func isClosed(ch <-chan struct{}) bool {
	select {
	case <-ch:
		return true
	default:
		return false
	}
}

func (l *lease) open() {
	c := l.c
	c.mu.Lock()
	defer c.mu.Unlock()
	for i := range 1 {
		f := newFeed(l, i)
		l.feeds = append(l.feeds, f)
		c.feeds[f] = struct{}{}
	}
	c.reshare()
}

// stuckAfter is how often each queue is checked for a handler that has not returned since the last check.
const stuckAfter = 30 * time.Second

// awaitEnd returns when the lease should end. Until then it logs handlers that hang, which nothing else would.
func (l *lease) awaitEnd() {
	ticker := time.NewTicker(stuckAfter)
	defer ticker.Stop()
	oldest := map[*feed]int64{}
	for {
		select {
		case <-l.intake.Done():
			return
		case <-l.Revoked:
			return
		case <-ticker.C:
		}
		var stuck []Message
		l.c.mu.Lock()
		for _, f := range l.feeds {
			it := f.ledger.first
			// What is ahead of a queue's oldest item is a handler that outlived an earlier lease.
			if it == nil || it.state != stateRunning && it.ahead == nil {
				continue
			}
			if seq, ok := oldest[f]; ok && seq == it.seq {
				stuck = append(stuck, it.msg)
			}
			oldest[f] = it.seq
		}
		l.c.mu.Unlock()
		for i := range stuck {
			l.c.cfg.Logger.Warn("orderly: a key is stuck in a handler that has not returned", about(&stuck[i]))
		}
	}
}

// replanEvery is how often a drain looks again at what it needs: each handler that finishes changes the gaps.
const replanEvery = 50 * time.Millisecond

// drain returns once no handler runs and no buffered message is needed for saving.
func (l *lease) drain(held context.Context, deadline time.Time) error {
	timeout := time.NewTimer(time.Until(deadline))
	defer timeout.Stop()
	ticker := time.NewTicker(replanEvery)
	defer ticker.Stop()
	for l.plan() {
		select {
		case <-l.quiet:
		case <-ticker.C:
		case <-timeout.C:
			return ErrDrainTimeout
		case <-held.Done():
			return context.Cause(held)
		}
	}
	return nil
}

// plan lets only those messages start that progress cannot be saved without, and reports whether there is work left.
func (l *lease) plan() bool {
	l.c.mu.Lock()
	defer l.c.mu.Unlock()
	l.ending = true
	for _, f := range l.feeds {
		limit := int64(math.MinInt64)
		if l.Window == nil && !isClosed(l.Lost) {
			if p := f.ledger.progress(); len(p.Done) > 0 && (l.Fits == nil || !l.Fits(p)) {
				limit = p.Done[len(p.Done)-1].From
			}
		}
		if l.c.holds != nil {
			limit = l.c.holds.drain(f, limit)
		}
		f.setLimit(limit)
	}
	l.c.wakeWorker()
	return l.active > 0
}

// freeze lets no more handlers start.
func (l *lease) freeze() {
	l.c.mu.Lock()
	defer l.c.mu.Unlock()
	l.ending = true
	for _, f := range l.feeds {
		f.setLimit(math.MinInt64)
	}
}

func (f *feed) setLimit(limit int64) {
	if limit == f.limit {
		return
	}
	f.limit = limit
	f.unblock()
	for it := f.ledger.first; it != nil; it = it.later {
		if it.state == stateReady || it.state == stateParked {
			f.c.schedule(it)
		}
	}
}

// close empties the frozen lease's part of the buffer. A handler that still runs removes its item when it returns.
func (l *lease) close() {
	c := l.c
	c.mu.Lock()
	defer c.mu.Unlock()
	l.closed = true
	for _, f := range l.feeds {
		for it := f.ledger.first; it != nil; {
			later := it.later
			if it.state != stateRunning {
				c.remove(it)
			}
			it = later
		}
		delete(c.feeds, f)
	}
	c.reshare()
	c.wakeWorker()
}

// report logs what spoiled the handover, and keeps it for Consume to return if this was the stop.
func (l *lease) report(err error) {
	if err == nil {
		return
	}
	c := l.c
	queues := make([]string, len(l.feeds))
	for i, f := range l.feeds {
		queues[i] = f.queue.String()
	}
	c.cfg.Logger.Error("orderly: the handover was not clean; some messages will be handled again", "queues", queues, "error", err)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.stop.Err() != nil && c.unclean == nil {
		c.unclean = err
	}
}
