package source

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/evenkeel/evenkeel/internal/remoting"
	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/internal/wake"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// claim is one queue that is assigned to the member. One goroutine locks, serves and unlocks it, in that order.
type claim struct {
	member       *member
	queue        remoting.Queue
	name         driver.Queue
	subscription *subscription
	history      *history

	wanted, finished bool // under the member's claimsMu
	revoke           context.CancelFunc
	lease            atomic.Pointer[lease]
	// reset is an operator's offset, until it has been saved.
	reset atomic.Pointer[int64]

	// lockedAt is the address at which the lock may be held. It is set before a lock is asked for, because a request
	// with no reply may have been granted.
	lockedAt string
	// keepLockUntil gives the handlers of a lease that was lost, perhaps to a switch of masters, time to return before
	// another member can have the lock.
	keepLockUntil time.Time
}

func (m *member) startClaim(ctx context.Context, queue remoting.Queue) *claim {
	if m.histories[queue] == nil {
		m.histories[queue] = &history{}
	}
	s := m.topics[queue.Topic]
	c := &claim{
		member: m, queue: queue, subscription: s, history: m.histories[queue], wanted: true,
		name: driver.Queue{Topic: s.Name, Broker: queue.BrokerName, ID: queue.ID},
	}
	var wanted context.Context
	wanted, c.revoke = context.WithCancel(ctx)
	m.runningClaims.Go(func() {
		c.run(wanted)
		c.unlock(ctx)
		m.finish(c)
		wake.Up(m.changed)
	})
	return c
}

// finish takes the lock that Reset holds, so that every reset is either applied or logged.
func (m *member) finish(c *claim) {
	m.claimsMu.Lock()
	defer m.claimsMu.Unlock()
	c.finished = true
	if offset := c.reset.Load(); offset != nil {
		m.logMissedReset(c.queue, *offset)
	}
}

func (c *claim) run(ctx context.Context) {
	m, pause := c.member, retry.New(retry.DefaultMin, refreshEvery)
	for {
		b, ok := m.awaitBroker(ctx, c.queue.BrokerName)
		if !ok {
			return
		}
		served, err := c.hold(ctx, b)
		if served {
			pause.Reset()
			if err != nil && len(m.view.Load().brokers[c.queue.BrokerName].replicas)+len(b.replicas) > 0 {
				c.keepLockUntil = time.Now().Add(rejoinWithin)
			}
		}
		if errors.Is(err, remoting.ErrNotMaster) {
			wake.Up(m.refreshRoutes)
		}
		// The session reports a broken connection once, for all of its queues.
		if err != nil && ctx.Err() == nil && alive(b.conn) && !errors.Is(err, remoting.ErrReset) {
			m.report("holding a queue", err, "queue", c.name.String())
		}
		pause.Wait(ctx)
	}
}

// hold locks the queue and serves it until it is revoked or lost.
func (c *claim) hold(ctx context.Context, b broker) (served bool, err error) {
	if c.lockedAt != "" && c.lockedAt != b.conn.Addr() {
		// The master has changed. Our lock at the old one is all that holds back a member that has locked the new one.
		if locked, _ := c.lock(ctx, b.conn); !locked && !retry.Sleep(ctx, time.Until(c.keepLockUntil)) {
			return false, ctx.Err()
		}
		c.unlockFormerMaster(ctx)
		c.lockedAt = b.conn.Addr()
	}
	puller := &remoting.Puller{Conn: b.conn, Group: c.member.cfg.Group, Queue: c.queue, Filter: c.subscription.Filter}
	defer puller.Close()
	if c.subscription.retries {
		if err := awaitFirstMessage(ctx, puller); err != nil {
			return false, err
		}
	}
	if !c.history.owned.Load() && !retry.Sleep(ctx, time.Until(b.rejoinDeadline)) {
		return false, ctx.Err()
	}
	asked, err := c.acquire(ctx, b.conn)
	if err != nil {
		return false, err
	}
	l := newLock(b.conn, asked, c.member.cfg.LockTimeout/2)
	var renewing sync.WaitGroup
	defer renewing.Wait()
	defer l.release()
	renewing.Go(func() { c.renew(l, b.conn) })

	if err := c.awaitReplicas(ctx, l); err != nil {
		return false, err
	}
	return c.serve(ctx, l, puller)
}

// awaitFirstMessage keeps a retry queue that has never been used from taking a share of the buffer.
func awaitFirstMessage(ctx context.Context, puller *remoting.Puller) error {
	for {
		if bounds, err := puller.Bounds(ctx, 0); err != nil || bounds.End > 0 {
			return err
		}
		if !retry.Sleep(ctx, refreshEvery) {
			return ctx.Err()
		}
	}
}

// withGracePeriod returns a context that ends d after ctx does.
func withGracePeriod(ctx context.Context, d time.Duration) (context.Context, context.CancelFunc) {
	graceful, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stop := context.AfterFunc(ctx, func() {
		retry.Sleep(graceful, d)
		cancel()
	})
	return graceful, func() {
		stop()
		cancel()
	}
}
