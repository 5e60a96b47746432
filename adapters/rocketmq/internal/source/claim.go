package source

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/evenkeel/evenkeel/internal/remoting"
	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/internal/wake"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

const (
	// A lock that another member holds is asked for again and again, since nothing announces an unlock.
	lockRetryMin, lockRetryMax = 20 * time.Millisecond, time.Second
	// replicaTimeout bounds a request to a server other than the master, which may well be down.
	replicaTimeout = 2 * time.Second
)

// claim is a member's wish for one queue. One goroutine locks, serves and unlocks it, in that order.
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
	// keepUntil gives the handlers of a lease that was lost, perhaps to a switch of masters, time to return before
	// another member can have the lock.
	keepUntil time.Time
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
	m.claiming.Go(func() {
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
				c.keepUntil = time.Now().Add(rejoinWithin)
			}
		}
		if errors.Is(err, remoting.ErrNotMaster) {
			wake.Up(m.reroute)
		}
		// The link reports a broken connection once, for all of its queues.
		if err != nil && ctx.Err() == nil && alive(b.conn) && !errors.Is(err, remoting.ErrReset) {
			m.report("holding a queue", err, "queue", c.name.String())
		}
		pause.Wait(ctx)
	}
}

// hold locks the queue and serves it until it is revoked or lost.
func (c *claim) hold(ctx context.Context, b broker) (served bool, err error) {
	if c.lockedAt != "" && c.lockedAt != b.conn.Addr() {
		if locked, _ := c.lock(ctx, b.conn); !locked && !retry.Sleep(ctx, time.Until(c.keepUntil)) {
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
	if !c.history.owner.Load() && !retry.Sleep(ctx, time.Until(b.settled)) {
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

	err = c.awaitLock(ctx, func() (bool, error) { return !c.lockedAtReplica(ctx), l.check() })
	if err != nil {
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

// acquire waits for the lock, and returns when the request that got it was made.
func (c *claim) acquire(ctx context.Context, conn *remoting.Conn) (asked time.Time, err error) {
	err = c.awaitLock(ctx, func() (bool, error) {
		asked, c.lockedAt = time.Now(), conn.Addr()
		locked, err := c.lock(ctx, conn)
		if err == nil && !locked {
			c.lockedAt = ""
		}
		return locked, err
	})
	return asked, err
}

// awaitLock calls try for as long as that finds the lock in another member's hands.
func (c *claim) awaitLock(ctx context.Context, try func() (free bool, _ error)) error {
	// Any longer than a drain, and the other member is not going to unlock.
	warnAfter := max(c.member.host.DrainTimeout, time.Second) + driver.SaveTimeout
	for pause, since := retry.New(lockRetryMin, lockRetryMax), time.Now(); ; {
		if free, err := try(); free || err != nil {
			return err
		}
		if time.Since(since) > warnAfter {
			since = time.Now()
			c.member.log.Warn("rocketmq: another member still holds the lock of a queue that is assigned to this one",
				"queue", c.name.String())
		}
		if !pause.Wait(ctx) {
			return ctx.Err()
		}
	}
}

// lockedAtReplica reports whether another member holds the lock at one of the broker's replicas. A master that has been
// replaced keeps its locks, and its members unlock there once they have stopped. One that cannot be asked has no say.
func (c *claim) lockedAtReplica(ctx context.Context) bool {
	m := c.member
	request := remoting.LockRequest{Member: m.identity, Queue: c.queue, Local: true}
	return slices.ContainsFunc(m.view.Load().brokers[c.queue.BrokerName].replicas, func(addr string) bool {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), replicaTimeout)
		defer cancel()
		conn, err := m.routes.NameServers.Pool.Get(ctx, addr)
		if err != nil {
			return false
		}
		locked, err := conn.Lock(ctx, request)
		if locked {
			_ = conn.Unlock(ctx, request) // or else it expires
		}
		return err == nil && !locked
	})
}

// lock waits a little for its reply even when ctx ends. Brokers work on requests in parallel, so an unlock that was
// sent at once could overtake it, and leave the queue locked with no reader.
func (c *claim) lock(ctx context.Context, conn *remoting.Conn) (bool, error) {
	lingering, cancel := linger(ctx, driver.SaveTimeout)
	defer cancel()
	return conn.Lock(lingering, remoting.LockRequest{Member: c.member.identity, Queue: c.queue})
}

// linger returns a context that ends d after ctx does.
func linger(ctx context.Context, d time.Duration) (context.Context, context.CancelFunc) {
	lingering, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stop := context.AfterFunc(ctx, func() {
		retry.Sleep(lingering, d)
		cancel()
	})
	return lingering, func() {
		stop()
		cancel()
	}
}

func (c *claim) renew(l *lock, conn *remoting.Conn) {
	interval := l.trust / 3
	for pause := interval; retry.Sleep(l.held, pause); {
		asked := time.Now()
		switch locked, err := c.lock(l.held, conn); {
		case err != nil:
			pause = min(interval, lockRetryMax) // a timeout has used up much of the lock's time
		case locked:
			pause = interval
			l.extend(asked)
		default:
			l.lose(errLockTaken)
		}
	}
}

// unlock uses whichever connection there is: a lock belongs to the member, and outlasts the one it was taken on. Until
// active ends it keeps trying for as long as the lock may last.
func (c *claim) unlock(active context.Context) {
	retry.Sleep(active, time.Until(c.keepUntil))
	trying, cancel := context.WithTimeout(active, c.member.cfg.LockTimeout)
	defer cancel()
	for pause := retry.New(lockRetryMin, lockRetryMax); c.lockedAt != ""; pause.Wait(trying) {
		last := trying.Err() != nil
		err := c.unlockOnce(context.WithoutCancel(active))
		if err == nil {
			return
		}
		if last {
			c.member.log.Warn("rocketmq: could not unlock a queue; it is idle until the lock expires", "queue", c.name.String(), "error", err)
			return
		}
	}
}

func (c *claim) unlockOnce(ctx context.Context) error {
	b := c.member.view.Load().brokers[c.queue.BrokerName]
	switch {
	case b.conn == nil && !slices.Contains(b.replicas, c.lockedAt):
		return errors.New("there is no connection to the broker")
	case b.conn == nil || b.conn.Addr() != c.lockedAt:
		c.unlockFormerMaster(ctx)
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, driver.SaveTimeout)
	defer cancel()
	return b.conn.Unlock(ctx, remoting.LockRequest{Member: c.member.identity, Queue: c.queue})
}

// unlockFormerMaster tries once, since that server has most likely been replaced for being down.
func (c *claim) unlockFormerMaster(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), replicaTimeout)
	defer cancel()
	if conn, err := c.member.routes.NameServers.Pool.Get(ctx, c.lockedAt); err == nil {
		_ = conn.Unlock(ctx, remoting.LockRequest{Member: c.member.identity, Queue: c.queue, Local: true})
	}
	c.lockedAt = ""
}
