package source

import (
	"context"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/evenkeel/evenkeel/adapters/internal/load"
	"github.com/evenkeel/evenkeel/internal/kafka/commitmeta"
	"github.com/evenkeel/evenkeel/internal/retry"
)

func loadIn(c commitmeta.Commit) float64 { return load.Decode(c.Load) }

func withLoad(c commitmeta.Commit, value float64) commitmeta.Commit {
	c.Load = load.Append(nil, value)
	return c
}

// meter measures one lease's partition, and keeps the result in its commit.
type meter struct {
	lease *lease
	busy  atomic.Int64 // handler time so far
	// saving keeps a commit that only renews the load from overtaking one that has more progress.
	saving *semaphore.Weighted

	mu       sync.Mutex
	estimate *load.Meter
	last     commitmeta.Commit // that was sent
	busyThen time.Duration
	recent   bool // the lease has saved since the last reading
}

// measure gives the lease a meter. stop returns once the meter can commit no more.
func (w *loadWatch) measure(l *lease) (stop func()) {
	m := &meter{lease: l, saving: semaphore.NewWeighted(1), estimate: load.NewMeter(loadIn(l.begin)), last: l.begin}
	l.meter = m
	w.meters.Store(l.owner.queue, m)
	ctx, cancel := context.WithCancel(l.owner.wanted)
	var running sync.WaitGroup
	running.Go(func() {
		// Readings fall on the same moments for all partitions, so that their requests are merged.
		for m.read(ctx); retry.Sleep(ctx, time.Until(time.Now().Truncate(load.Interval).Add(load.Interval))); {
			m.read(ctx)
		}
	})
	return func() {
		cancel()
		running.Wait()
		w.meters.CompareAndDelete(l.owner.queue, m)
	}
}

func (m *meter) observe(_ int, took time.Duration) { m.busy.Add(int64(took)) }

// save commits progress with the latest load.
func (m *meter) save(ctx context.Context, c commitmeta.Commit) error {
	busy := time.Duration(m.busy.Load())
	if err := m.saving.Acquire(ctx, 1); err != nil {
		return err
	}
	defer m.saving.Release(1)
	m.mu.Lock()
	c = withLoad(c, m.estimate.Latest())
	m.last, m.busyThen, m.recent = c, busy, true
	m.mu.Unlock()
	return m.lease.commits.save(ctx, m.lease.owner, c)
}

// read ignores faults: fetches and saves meet and report the same ones, and a missed reading only lengthens a sample.
func (m *meter) read(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, load.Interval)
	defer cancel()
	end, err := m.lease.logs.offset(ctx, m.lease.owner.queue, newest)
	if err != nil {
		return
	}
	m.mu.Lock()
	m.estimate.Add(load.Reading{At: time.Now(), End: end, Finished: end - m.last.Unfinished(end), Busy: m.busyThen})
	quiet := !m.recent
	m.recent = false
	m.mu.Unlock()
	if quiet && m.saving.TryAcquire(1) {
		defer m.saving.Release(1)
		m.renew(ctx)
	}
}

// renew repeats the last commit if its load is out of date. A partition that makes no progress saves nothing by itself.
func (m *meter) renew(ctx context.Context) {
	m.mu.Lock()
	c, now := m.last, m.estimate.Latest()
	m.mu.Unlock()
	if math.Abs(loadIn(c)-now) <= now/20 {
		return
	}
	if c = withLoad(c, now); m.lease.commits.save(ctx, m.lease.owner, c) == nil {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.last = c
	}
}
