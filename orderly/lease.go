package orderly

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/evenkeel/evenkeel/internal/wake"
	"github.com/evenkeel/evenkeel/orderly/driver"
	"github.com/evenkeel/evenkeel/orderly/internal/schedule"
)

var errLost = errors.New("orderly: the queue was lost, and may have another owner")

// lease is a driver.Lease that is being served. While it is idle it has two goroutines: Serve's caller, and fetch.
type lease struct {
	driver.Lease
	c    *consumer
	q    *schedule.Queue
	gate *growthGate

	held     context.Context // ends when nothing more may be done for the lease
	handlers context.Context // ends when it is lost, or once it has drained
	fetching context.Context // ends when it begins to end

	admitted, drained, saveEarly chan struct{} // signals, of capacity 1
	readers, saver               sync.WaitGroup

	// The consumer's lock guards these.
	rereading, saving bool
	incomplete        bool        // the last checkpoint left out finished messages
	frozen            bool        // no goroutine starts any more
	batches           []*batchRun // those that run now and have messages of other queues too
}

// serve is driver.Host.Serve.
func (c *consumer) serve(terms driver.Lease) {
	held, release := context.WithCancelCause(context.WithoutCancel(c.stop))
	handlers, cancelHandlers := context.WithCancelCause(held)
	fetching, stopFetching := context.WithCancel(c.stop)
	l := &lease{
		c: c, held: held, handlers: withCall(handlers, fetching.Done(), 1), fetching: fetching,
		admitted: make(chan struct{}, 1), drained: make(chan struct{}, 1), saveEarly: make(chan struct{}, 1),
	}
	l.Lease, l.gate = c.views.gate(terms, c.cfg.Logger, l.askSave)
	if l.ending() {
		stopFetching()
	}
	c.update(l.open)
	l.readers.Go(l.fetch)

	select {
	case <-fetching.Done():
	case <-l.Revoked:
	case <-l.Lost:
	}
	stopFetching()
	freeze := func(cause error) {
		c.update(func() { l.freeze(cause) })
		cancelHandlers(cause)
	}
	l.readers.Go(func() {
		timeout := time.NewTimer(c.cfg.DrainTimeout + driver.SaveTimeout)
		defer timeout.Stop()
		select {
		case <-l.Lost:
			freeze(errLost)
			release(errLost)
		case <-timeout.C:
			release(context.DeadlineExceeded)
		case <-held.Done():
		}
	})
	drainErr := l.drain()
	freeze(drainErr)
	l.saver.Wait()
	l.report(errors.Join(drainErr, l.saveLast()))
	c.update(l.close)
	release(nil)
	l.readers.Wait()
}

// ending reports whether the lease has been asked to end, whether or not serve has noticed.
func (l *lease) ending() bool {
	return l.fetching.Err() != nil || isClosed(l.Revoked) || isClosed(l.Lost)
}

// open, signal, freeze and close need the lock.

func (l *lease) open() {
	c := l.c
	l.q = c.sched.Open(&l.Lease)
	c.sched.Pause(l.q, c.paused.has(l.Queue))
	c.leases[l.q] = l
	c.queues.Add(1)
	c.totals.assigned.Add(1)
}

func (l *lease) signal(signals schedule.Signal) {
	if signals&schedule.WantsFetch != 0 {
		wake.Up(l.admitted)
	}
	if signals&schedule.WantsDrain != 0 {
		wake.Up(l.drained)
	}
	if signals&schedule.WantsSaveNow != 0 {
		wake.Up(l.saveEarly)
	}
	if signals&schedule.WantsSave != 0 && !l.saving && !l.frozen {
		l.saving = true
		l.saver.Go(l.keepSaving)
	}
	if signals&schedule.WantsReread != 0 && !l.rereading && !l.frozen {
		l.rereading = true
		l.readers.Go(l.reread)
	}
}

// freeze lets no more handlers start, and cancels the batches that the lease has a part in.
func (l *lease) freeze(cause error) {
	l.frozen = true
	l.c.sched.Freeze(l.q)
	for _, b := range l.batches {
		b.drain()
		b.cancel(cause)
	}
}

func (l *lease) close() {
	c := l.c
	c.sched.Close(l.q)
	delete(c.leases, l.q)
	c.queues.Add(-1)
	if isClosed(l.Lost) {
		c.totals.lost.Add(1)
	} else {
		c.totals.revoked.Add(1)
	}
}

// replanEvery is how often a drain looks again at what it needs: each handler that finishes changes the gaps.
const replanEvery = 50 * time.Millisecond

// drain returns once no handler runs and no message is needed for saving.
func (l *lease) drain() error {
	c := l.c
	timeout := time.NewTimer(c.cfg.DrainTimeout)
	defer timeout.Stop()
	ticker := time.NewTicker(replanEvery)
	defer ticker.Stop()
	for {
		var busy bool
		c.update(func() {
			for _, b := range l.batches {
				b.drain()
			}
			if isClosed(l.Lost) {
				busy = c.sched.Freeze(l.q)
			} else {
				busy = c.sched.Drain(l.q)
			}
		})
		if !busy {
			return nil
		}
		select {
		case <-l.drained:
		case <-ticker.C:
		case <-timeout.C:
			return ErrDrainTimeout
		case <-l.held.Done():
			return context.Cause(l.held)
		}
	}
}

// report logs what spoiled the handover, and keeps it for Consume to return if this was the stop.
func (l *lease) report(err error) {
	if err == nil {
		return
	}
	c := l.c
	if c.logLimit.Allow() || !isClosed(l.Lost) {
		c.cfg.Logger.Error("orderly: the handover was not clean; some messages will be handled again", "queue", l.Queue.String(), "error", err)
	}
	c.update(func() {
		if c.stop.Err() != nil && c.unclean == nil {
			c.unclean = err
		}
	})
}
