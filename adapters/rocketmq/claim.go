package rocketmq

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/evenkeel/evenkeel/internal/remoting"
	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/internal/wake"
	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

const (
	// A lock that another member holds is asked for again and again, since nothing announces an unlock.
	lockRetryMin, lockRetryMax = 20 * time.Millisecond, time.Second
	saveEvery                  = 500 * time.Millisecond
)

// claim is a member's wish for one queue. One goroutine locks, serves and unlocks it, in that order.
type claim struct {
	member       *member
	link         *link
	queue        remoting.Queue
	name         orderly.Queue
	subscription *subscription

	wanted   bool // belongs to the member's goroutine
	revoke   context.CancelFunc
	finished atomic.Bool

	// mayHold is set before a lock is asked for, because a request with no reply may have been granted.
	mayHold bool
}

func (m *member) startClaim(ctx context.Context, l *link, queue remoting.Queue) *claim {
	s := m.topics[queue.Topic]
	c := &claim{
		member: m, link: l, queue: queue, subscription: s, wanted: true,
		name: orderly.Queue{Topic: s.topic, Broker: queue.BrokerName, ID: queue.ID},
	}
	var wanted context.Context
	wanted, c.revoke = context.WithCancel(ctx)
	m.claiming.Go(func() {
		c.run(wanted)
		c.unlock(ctx)
		c.finished.Store(true)
		wake.Up(m.news)
	})
	return c
}

func (c *claim) run(ctx context.Context) {
	pause := retry.New(retry.DefaultMin, refreshEvery)
	for conn := c.link.await(ctx); conn != nil; conn = c.link.await(ctx) {
		served, err := c.hold(ctx, conn)
		if served {
			pause.Reset()
		}
		// The link reports a broken connection once, for all of its queues.
		if err != nil && ctx.Err() == nil && conn.Alive().Err() == nil {
			c.member.trouble("holding a queue", err, "queue", c.name.String())
		}
		pause.Wait(ctx)
	}
}

// hold locks the queue and serves it until it is revoked or lost.
func (c *claim) hold(ctx context.Context, conn *remoting.Conn) (served bool, err error) {
	if c.subscription.retries {
		if err := c.awaitFirstMessage(ctx, conn); err != nil {
			return false, err
		}
	}
	asked, err := c.acquire(ctx, conn)
	if err != nil {
		return false, err
	}
	l := newLock(conn, asked, c.member.cfg.LockTimeout/2)
	var renewing sync.WaitGroup
	defer renewing.Wait()
	defer l.release()
	renewing.Go(func() { c.renew(l, conn) })

	// Read only now: the last owner saved before it unlocked.
	offset, err := conn.SavedOffset(ctx, c.member.group, c.queue)
	if err != nil {
		return false, err
	}
	return true, c.serve(ctx, l, conn, offset)
}

// awaitFirstMessage keeps a retry queue that has never been used from taking a share of the buffer.
func (c *claim) awaitFirstMessage(ctx context.Context, conn *remoting.Conn) error {
	// Asking for the last offset would need a right that a plain consumer's ACL may lack.
	puller := remoting.Puller{Conn: conn, Group: c.member.group, Queue: c.queue}
	for {
		if pulled, err := puller.Pull(ctx, 0, 1, 1); err != nil || pulled[0].End > 0 {
			return err
		}
		if !retry.Sleep(ctx, refreshEvery) {
			return ctx.Err()
		}
	}
}

// acquire waits for the lock, and returns when the request that got it was made.
func (c *claim) acquire(ctx context.Context, conn *remoting.Conn) (time.Time, error) {
	// Any longer than a drain, and the other member is not going to unlock.
	patience := max(c.member.host.DrainTimeout, time.Second) + driver.SaveTimeout
	pause, warnAt := retry.New(lockRetryMin, lockRetryMax), time.Now().Add(patience)
	for {
		asked := time.Now()
		c.mayHold = true
		locked, err := c.lock(ctx, conn)
		if err != nil || locked {
			return asked, err
		}
		c.mayHold = false
		if asked.After(warnAt) {
			warnAt = asked.Add(patience)
			c.member.log.Warn("rocketmq: another member still holds the lock of a queue that is assigned to this one",
				"queue", c.name.String())
		}
		if !pause.Wait(ctx) {
			return asked, ctx.Err()
		}
	}
}

// lock waits a little for its reply even when ctx ends. Brokers work on requests in parallel, so an unlock that was
// sent at once could overtake it, and leave the queue locked with no reader.
func (c *claim) lock(ctx context.Context, conn *remoting.Conn) (bool, error) {
	patient, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer context.AfterFunc(ctx, func() {
		retry.Sleep(patient, driver.SaveTimeout)
		cancel()
	})()
	return conn.Lock(patient, c.member.identity, c.queue)
}

func (c *claim) renew(l *lock, conn *remoting.Conn) {
	for retry.Sleep(l.held, l.trust/3) {
		asked := time.Now()
		switch locked, err := c.lock(l.held, conn); {
		case err != nil: // there is time for another try
		case locked:
			l.extend(asked)
		default:
			l.lose(errLockTaken)
		}
	}
}

func (c *claim) serve(ctx context.Context, l *lock, conn *remoting.Conn, offset int64) error {
	m := c.member
	ctx, revoke := context.WithCancel(ctx)
	defer revoke()
	r := newReader(c, conn, offset, revoke)
	save := func(ctx context.Context, offset int64) error {
		if err := l.check(); err != nil {
			return err
		}
		if restart := r.restart.Load(); restart != nil {
			offset = *restart
		}
		return conn.SaveOffset(ctx, m.group, c.queue, offset)
	}
	var watching sync.WaitGroup
	watching.Go(func() { r.watchForReset(ctx) })
	m.host.Serve(driver.Lease{
		Queue: c.name,
		Saved: driver.Progress{Next: offset},
		Fetch: func(ctx context.Context, spare []orderly.Message) (driver.Fetched, error) {
			fetched, err := r.fetch(ctx, spare)
			if l.check() != nil || r.restart.Load() != nil {
				<-ctx.Done() // the lease is ending, and this is not a fault of its own to report
				return driver.Fetched{}, ctx.Err()
			}
			return fetched, err
		},
		Save: func(ctx context.Context, p driver.Progress) error {
			return save(ctx, p.Next)
		},
		SaveEvery: saveEvery,
		Revoked:   ctx.Done(),
		Lost:      l.held.Done(),
	})
	revoke()
	watching.Wait()
	restart := r.restart.Load()
	if restart == nil {
		return l.check()
	}
	saving, cancel := context.WithTimeout(l.held, driver.SaveTimeout)
	defer cancel()
	for pause := retry.Default(); ; {
		if err := save(saving, *restart); err == nil || !pause.Wait(saving) {
			return err
		}
	}
}

// unlock uses whichever connection there is: a lock belongs to the member, and outlasts the one it was taken on. Until
// active ends it keeps trying for as long as the lock may last.
func (c *claim) unlock(active context.Context) {
	if !c.mayHold {
		return
	}
	trying, cancel := context.WithTimeout(active, c.member.cfg.LockTimeout)
	defer cancel()
	for pause := retry.New(lockRetryMin, lockRetryMax); ; pause.Wait(trying) {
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
	conn := c.link.state.Load().conn
	if conn == nil {
		return errors.New("there is no connection to the broker")
	}
	ctx, cancel := context.WithTimeout(ctx, driver.SaveTimeout)
	defer cancel()
	return conn.Unlock(ctx, c.member.identity, c.queue)
}
