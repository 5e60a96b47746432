package dedup

import (
	"context"
	"errors"
	"fmt"
	"math/bits"
	"runtime/debug"
	"sync"
	"time"

	"github.com/evenkeel/evenkeel/internal/flap"
	"github.com/evenkeel/evenkeel/internal/retry"
)

// trimEvery is how often a queue that holds spare memory looks at whether to release it.
const trimEvery = 10 * time.Second

// run is the state of one call of Run. The queue's lock guards it.
type run struct {
	workers   sync.WaitGroup
	wake      sync.Cond
	timer     *time.Timer   // wakes one worker
	timerAt   time.Duration // flap.Never unless timer is set
	trimTimer *time.Timer   // nil unless set
	trims     int           // a ref from before a trim is stale
}

func (r *run) wakeOne() {
	if r != nil {
		r.wake.Signal()
	}
}

// streak counts a key's failures in a row.
type streak struct {
	failures uint
	backoff  *retry.Backoff
}

// delivery is what a worker holds while the lock is released.
type delivery[K comparable, V any] struct {
	key   K
	value V
	entry ref
	trims int
}

// Run calls handle for each due key, on Config.Workers goroutines. An error or a panic is logged and retried; to give up
// on a value, return nil.
//
// Run returns nil once the queue is closed and everything is delivered. If ctx ends first, it returns ctx.Err() and what
// is undelivered stays in the queue for another Run. Either way, no handler is running when it returns.
// Only one Run may be under way at a time.
func (q *Queue[K, V]) Run(ctx context.Context, handle func(context.Context, K, V) error) error {
	if handle == nil {
		return errors.New("dedup: the handler is nil")
	}
	r, err := q.start()
	if err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() {
		q.mu.Lock()
		defer q.mu.Unlock()
		r.wake.Broadcast()
	})()
	for range q.cfg.Workers {
		r.workers.Go(func() { q.work(ctx, handle) })
	}
	r.workers.Wait()
	if q.stop() {
		return nil
	}
	return ctx.Err()
}

func (q *Queue[K, V]) start() (*run, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.run != nil {
		return nil, errors.New("dedup: Run is already under way; set Config.Workers to handle keys in parallel")
	}
	r := &run{wake: sync.Cond{L: &q.mu}, timerAt: flap.Never}
	r.timer = time.AfterFunc(flap.Longest, func() {
		q.mu.Lock()
		defer q.mu.Unlock()
		r.timerAt = flap.Never
		r.wake.Signal()
	})
	r.timer.Stop()
	q.run = r
	q.scheduleTrim()
	return r, nil
}

func (q *Queue[K, V]) stop() (finished bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.run.timer.Stop()
	if q.run.trimTimer != nil {
		q.run.trimTimer.Stop()
	}
	q.run = nil
	return q.finished()
}

func (q *Queue[K, V]) finished() bool { return q.closed && q.stats.Pending+q.stats.Running == 0 }

// work ends one delivery and starts the next under a single hold of the lock.
func (q *Queue[K, V]) work(ctx context.Context, handle func(context.Context, K, V) error) {
	var d delivery[K, V]
	inHandler := false
	defer func() {
		if inHandler { // it called runtime.Goexit, as t.Fatal does; its key must not be stuck for good
			q.mu.Lock()
			defer q.mu.Unlock()
			q.fail(ctx, &d, errors.New("the handler ended its goroutine without returning"))
			q.run.workers.Go(func() { q.work(ctx, handle) })
		}
	}()
	q.mu.Lock()
	for q.next(ctx, &d) {
		q.mu.Unlock()
		inHandler = true
		err := call(ctx, handle, &d)
		inHandler = false
		q.mu.Lock()
		switch {
		case err == nil:
			q.succeed(&d)
		case ctx.Err() != nil: // not the key's fault, so no back-off
			if r, alone := q.requeue(&d); alone {
				q.keys.restore(r)
			}
		default:
			q.fail(ctx, &d, err)
		}
		d = delivery[K, V]{} // a sleeping worker must not keep a value alive
	}
	q.run.wake.Broadcast()
	q.mu.Unlock()
}

func call[K comparable, V any](ctx context.Context, handle func(context.Context, K, V) error, d *delivery[K, V]) (err error) {
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("handler panicked: %v\n%s", p, debug.Stack())
		}
	}()
	return handle(ctx, d.key, d.value)
}

// next waits for a due key and fills in d. It reports false when the worker should stop.
func (q *Queue[K, V]) next(ctx context.Context, d *delivery[K, V]) bool {
	for ctx.Err() == nil && !q.finished() {
		// Reading the clock costs about as much as the rest of a delivery. Without these three, every time is zero.
		var now time.Duration
		if q.keys.policy.Holds() || q.keys.policy.Paces() || q.streaks != nil {
			now = q.now()
		}
		r, again := q.keys.take(now)
		if r == 0 {
			if again < q.run.timerAt {
				q.run.timerAt = again
				q.run.timer.Reset(again - q.now())
			}
			q.run.wake.Wait()
			continue
		}
		e := q.keys.at(r)
		if e.reverted {
			q.dropReverted(r)
			continue
		}
		if q.distinct != nil {
			q.distinct.delivered.Set(e.key, e.value)
		}
		*d = delivery[K, V]{key: e.key, value: e.value, entry: r, trims: q.run.trims}
		e.value, e.pending, e.running = *new(V), false, true
		q.stats.Pending--
		q.stats.Running++
		if !q.keys.empty() { // another worker must take the next key, or set the timer for it
			q.run.wake.Signal()
		}
		return true
	}
	return false
}

// end takes d's key from its worker.
func (q *Queue[K, V]) end(d *delivery[K, V]) (ref, *entry[K, V]) {
	r := d.entry
	if d.trims != q.run.trims {
		r = q.keys.index[d.key]
	}
	e := q.keys.at(r)
	e.running = false
	q.stats.Running--
	if e.pending {
		q.keys.unpark(r)
	}
	return r, e
}

func (q *Queue[K, V]) succeed(d *delivery[K, V]) {
	q.stats.Delivered++
	if q.streaks != nil {
		if delete(q.streaks, d.key); len(q.streaks) == 0 {
			q.streaks = nil
		}
	}
	if r, e := q.end(d); !e.pending {
		q.keys.remove(r)
		q.admitBlocked()
	}
}

// requeue makes d's value pending again. If no newer value had joined the line, the caller must schedule the entry.
func (q *Queue[K, V]) requeue(d *delivery[K, V]) (r ref, alone bool) {
	r, e := q.end(d)
	if q.distinct != nil {
		q.distinct.delivered.Delete(d.key)
		e.reverted = false
	}
	if e.pending {
		e.value = q.combine(d.value, e.value)
		return r, false
	}
	e.value, e.pending = d.value, true
	q.stats.Pending++
	return r, true
}

// fail schedules a retry. It releases the lock while it logs.
func (q *Queue[K, V]) fail(ctx context.Context, d *delivery[K, V], err error) {
	q.stats.Failed++
	s := q.streaks[d.key]
	if s == nil {
		if q.streaks == nil {
			q.streaks = map[K]*streak{}
		}
		s = &streak{backoff: retry.New(q.cfg.RetryMin, q.cfg.RetryMax)}
		q.streaks[d.key] = s
	}
	s.failures++
	failures, pause := s.failures, s.backoff.Next()
	if bits.OnesCount(failures) == 1 { // the 1st, 2nd, 4th and so on, so that an outage does not flood the log
		q.mu.Unlock()
		q.cfg.Logger.WarnContext(ctx, "dedup: delivery failed", "key", d.key, "failures", failures, "retry_in", pause, "error", err)
		q.mu.Lock()
	}
	r, alone := q.requeue(d)
	wait := &q.keys.at(r).wait
	wait.Due = max(wait.Due, q.now()+pause)
	if alone {
		q.keys.retry(r)
	}
}

// scheduleTrim sets the trim timer if there is memory to watch. An idle, small queue has no timer.
func (q *Queue[K, V]) scheduleTrim() {
	if q.run != nil && q.run.trimTimer == nil && (q.keys.large() || q.keys.policy.Remembered() > 0) {
		q.startTrimTimer(q.run)
	}
}

func (q *Queue[K, V]) startTrimTimer(r *run) {
	r.trimTimer = time.AfterFunc(trimEvery, func() {
		q.mu.Lock()
		defer q.mu.Unlock()
		if q.run != r {
			return
		}
		q.keys.trim()
		q.keys.policy.Forget(q.now())
		r.trims++
		r.trimTimer = nil
		q.scheduleTrim()
	})
}
