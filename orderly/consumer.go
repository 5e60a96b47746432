package orderly

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/evenkeel/evenkeel/orderly/internal/schedule"
)

// consumer is the shell around the scheduler. It owns the lock, the clock, the timers and the goroutines, and decides
// nothing: each event goes to the scheduler, and act then does what that asks for.
type consumer struct {
	cfg         ConsumerConfig
	handle      Handler // one of the two is set
	handleBatch BatchHandler
	stop        context.Context
	epoch       time.Time
	timed       bool // the scheduler needs the time at every event
	logLimit    *rate.Limiter
	totals      *totals
	health      atomic.Pointer[error]
	queues      atomic.Int64 // len(leases), for use without the lock
	views       groupViews

	// mu guards all that follows, and the changing fields of every lease and worker. A worker takes it once per call of
	// the handler, and a lease once per fetch.
	mu     sync.Mutex
	sched  *schedule.Scheduler
	leases map[*schedule.Queue]*lease
	paused pauses

	timer   *time.Timer
	timerAt time.Duration

	pool

	unclean error // the first thing that spoiled the stop
}

// start starts the timers. The result waits for all handlers, and stops the timers.
func (c *consumer) start() (stop func()) {
	c.work.L = &c.mu
	c.timerAt = schedule.Never
	c.timer = time.AfterFunc(time.Hour, func() { c.update(func() { c.timerAt = schedule.Never }) })
	c.timer.Stop()
	done := make(chan struct{})
	var watching sync.WaitGroup
	watching.Go(func() { c.reportStalls(done) })
	return func() {
		c.stopWorkers()
		c.timer.Stop()
		close(done)
		watching.Wait()
	}
}

// update tells the scheduler the time and an event, and does what follows.
func (c *consumer) update(event func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.advance()
	event()
	c.act()
}

func (c *consumer) now() time.Duration { return time.Since(c.epoch) }

func (c *consumer) advance() { c.sched.Advance(c.now()) }

// act does what the scheduler asks for. It needs the lock.
func (c *consumer) act() {
	for q, signals := c.sched.NextSignal(); q != nil; q, signals = c.sched.NextSignal() {
		if l := c.leases[q]; l != nil {
			l.signal(signals)
		}
	}
	// A timer that fires early does no harm, so it is only ever brought forward.
	if at := c.sched.Deadline(); at < c.timerAt && !c.stopped {
		c.timerAt = at
		c.timer.Reset(at - c.now())
	}
	c.wakeWorker()
}

// about names a message in the log.
func about(queue Queue, offset int64, key []byte) slog.Attr {
	return slog.Group("message", "queue", queue.String(), "offset", offset, "key", string(key))
}

// consumers lists the running consumers that share a Monitor or a Control. Its lock comes before any consumer's.
type consumers struct {
	mu   sync.Mutex
	list []*consumer
}

// add lists the consumer, after calling prepare under the lock.
func (cs *consumers) add(c *consumer, prepare func()) (remove func()) {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	prepare()
	cs.list = append(cs.list, c)
	return func() {
		cs.mu.Lock()
		defer cs.mu.Unlock()
		cs.list = slices.DeleteFunc(cs.list, func(other *consumer) bool { return other == c })
	}
}

// each calls event for every consumer, under its lock. It needs cs.mu.
func (cs *consumers) each(event func(*consumer)) {
	for _, c := range cs.list {
		c.update(func() { event(c) })
	}
}
