package orderly

import (
	"slices"
	"sync"
)

// pool is a consumer's workers. They are started as they are needed.
type pool struct {
	work    sync.Cond
	workers []*worker
	idle    int
	waking  bool // a worker is on its way to the scheduler, and will wake the next if there is more
	stopped bool
	running sync.WaitGroup
}

// wakeWorker sends for one worker, and that one sends for the next. Quick handlers thus keep few goroutines busy, and
// slow ones fill the pool. It needs the lock.
func (c *consumer) wakeWorker() {
	if c.waking || !c.sched.Runnable() {
		return
	}
	if c.idle > 0 {
		c.idle--
		c.waking = true
		c.work.Signal()
	} else if len(c.workers) < c.cfg.Workers {
		w := &worker{c: c}
		c.workers = append(c.workers, w)
		c.waking = true
		c.running.Go(w.run)
	}
}

// awaitWork returns when the worker is sent for. It needs the lock, and lets go of it while it waits.
func (c *consumer) awaitWork() {
	c.idle++
	c.work.Wait()
	c.waking = false
}

// dropWorker forgets a worker whose goroutine is ending. It needs the lock.
func (c *consumer) dropWorker(w *worker) {
	c.workers = slices.DeleteFunc(c.workers, func(other *worker) bool { return other == w })
}

func (c *consumer) stopWorkers() {
	c.update(func() {
		c.stopped = true
		c.work.Broadcast()
	})
	c.running.Wait()
}
