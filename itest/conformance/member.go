package conformance

import (
	"cmp"
	"context"
	"errors"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/itest/proxy"
	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// role says how a member behaves. The zero value joins the trial's group and handles every message at once.
type role struct {
	topic, group string
	cfg          orderly.ConsumerConfig
	// work is the body of the handler.
	work func(ctx context.Context, m *member, msg orderly.Message) error
	// batch, if set, is the body of a batch handler. What it does takes effect only as far as its result says.
	batch func(ctx context.Context, msgs []orderly.Message) error
	// unchecked keeps the member's calls from the trial's checker.
	unchecked bool
	// stopOnFetch stops the member as soon as a fetch has messages.
	stopOnFetch bool
	// shortSession is for a member that the case cuts off, or watches for longer than Harness.Session.
	shortSession bool
}

// member is a running call of Consume, with a network of its own.
type member struct {
	role
	t      *trial
	id     int
	via    *proxy.Network
	source Source
	cancel context.CancelFunc

	handled atomic.Int64
	// strays counts the handlers that started for a queue that no lease held.
	strays  atomic.Int64
	monitor orderly.Monitor
	// prefetches says that the broker bounds what a queue has unsettled.
	prefetches atomic.Bool

	finished atomic.Bool
	err      error // what Consume returned, once finished

	mu     sync.Mutex
	leased map[orderly.Queue]int
}

func (t *trial) join(r role) *member {
	m, err := t.tryJoin(r)
	t.must("making a source", err)
	return m
}

func (t *trial) tryJoin(r role) (*member, error) {
	t.members++
	m := &member{role: r, t: t, id: t.members, via: t.network(), leased: map[orderly.Queue]int{}}
	newSource := t.NewLongSessionSource
	if newSource == nil || r.shortSession {
		newSource = t.NewSource
	}
	var err error
	if m.source, err = newSource(m.via, cmp.Or(r.group, t.group), cmp.Or(r.topic, t.topic)); err != nil {
		return nil, err
	}
	m.cfg.Logger, m.cfg.Monitor = t.log.logger(m.name()), &m.monitor
	m.cfg.RetryMin = cmp.Or(m.cfg.RetryMin, 5*time.Millisecond)
	m.cfg.RetryMax = cmp.Or(m.cfg.RetryMax, max(m.cfg.RetryMin, 200*time.Millisecond))
	var ctx context.Context
	ctx, m.cancel = context.WithCancel(t.ctx)
	go func() {
		defer m.finished.Store(true)
		m.err = errors.Join(m.consume(ctx), m.source.Close())
	}()
	t.cleanup(func() { _ = m.end() })
	return m, nil
}

func (m *member) consume(ctx context.Context) error {
	switch {
	case m.batch != nil:
		return orderly.ConsumeBatches(ctx, m, m.handleBatch, m.cfg)
	case m.t.inBatches:
		cfg := m.cfg
		cfg.BatchSize = 4 // The times of a case's calls add up.
		return orderly.ConsumeBatches(ctx, m, m.handleEach, cfg)
	}
	return orderly.Consume(ctx, m, m.handle, m.cfg)
}

func (m *member) name() string { return "member-" + strconv.Itoa(m.id) }

// Run runs the source, and keeps track of the leases that it gives out.
func (m *member) Run(ctx context.Context, host driver.Host) error {
	serve := host.Serve
	host.Serve = func(lease driver.Lease) {
		fetch := lease.Fetch
		lease.Fetch = func(ctx context.Context) (driver.Fetched, error) {
			fetched, err := fetch(ctx)
			if m.stopOnFetch && len(fetched.Messages) > 0 {
				// The stop races with the dispatch, and odd members let a little of it happen.
				time.AfterFunc(time.Duration(m.id%2*m.id)*time.Millisecond, m.cancel)
			}
			return fetched, err
		}
		m.prefetches.Store(lease.Window != nil)
		m.count(lease, 1)
		defer m.count(lease, -1)
		serve(lease)
	}
	return m.source.Run(ctx, host)
}

func (m *member) count(lease driver.Lease, change int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.leased[lease.Queue] += change
}

func (m *member) holds(msg orderly.Message) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.leased[msg.Queue()] > 0
}

func (m *member) handle(ctx context.Context, msg orderly.Message) (err error) {
	if !m.holds(msg) {
		m.strays.Add(1)
	}
	succeeded := false // A panic leaves it so.
	if !m.unchecked {
		call := m.t.check.Begin(m.id, msg.Key, ordercheck.Seq(msg.Value))
		defer func() { call.End(succeeded) }()
	}
	if m.work != nil {
		err = m.work(ctx, m, msg)
	}
	if succeeded = err == nil; succeeded {
		m.handled.Add(1)
	}
	return err
}

func (m *member) handleEach(ctx context.Context, msgs []orderly.Message) error {
	for i, msg := range msgs {
		if err := m.handle(ctx, msg); err != nil {
			return &orderly.BatchError{Index: i, Err: err}
		}
	}
	return nil
}

// handleBatch keeps a call open for each key of the batch, so that the checker sees a key that is in two at once.
func (m *member) handleBatch(ctx context.Context, msgs []orderly.Message) error {
	calls, keys := map[int]ordercheck.Call{}, map[string]bool{}
	for i, msg := range msgs {
		if !keys[string(msg.Key)] {
			keys[string(msg.Key)], calls[i] = true, m.t.check.Begin(m.id, msg.Key, ordercheck.Seq(msg.Value))
		}
	}
	done := 0 // A panic leaves it so.
	defer func() {
		for i, msg := range msgs {
			if call, first := calls[i]; first {
				call.End(i < done)
			} else if i < done {
				m.t.check.Handle(m.id, msg.Key, ordercheck.Seq(msg.Value))
			}
		}
		m.handled.Add(int64(done))
	}()
	err := m.batch(ctx, msgs)
	if partial, ok := errors.AsType[*orderly.BatchError](err); ok {
		done = partial.Index
	} else if err == nil {
		done = len(msgs)
	}
	return err
}

func (m *member) awaitQueues(n int) {
	m.t.await(m.name()+" to own "+strconv.Itoa(n)+" queues", func() bool { return len(m.monitor.Snapshot()) == n })
}

// buffered returns how many messages wait in the member's buffer.
func (m *member) buffered() (n int) {
	for _, q := range m.monitor.Snapshot() {
		n += q.Buffered
	}
	return n
}

func (m *member) awaitWork() {
	before := m.handled.Load()
	m.t.await(m.name()+" to handle a message", func() bool { return m.handled.Load() > before || m.finished.Load() })
	if m.finished.Load() {
		m.t.fatalf("%s ended by itself: %v", m.name(), m.err)
	}
}

// end stops the member and returns what Consume and Close did.
func (m *member) end() error {
	m.cancel()
	m.t.awaitAnyway(m.name()+" to stop", m.finished.Load)
	return m.err
}

// stop expects a clean stop.
func (m *member) stop() {
	m.t.must("stopping "+m.name(), m.end())
	if n := m.strays.Load(); n > 0 {
		m.t.errorf("%s started %d handlers for queues that it did not hold", m.name(), n)
	}
}

// takes returns the work of a handler that needs some time.
func takes(d time.Duration) func(context.Context, *member, orderly.Message) error {
	return func(context.Context, *member, orderly.Message) error {
		time.Sleep(d)
		return nil
	}
}
