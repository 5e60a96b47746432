package source

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/evenkeel/evenkeel/internal/remoting"
	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

const (
	// A lock that another member holds is asked for again and again, since nothing announces an unlock.
	lockRetryMin, lockRetryMax = 20 * time.Millisecond, time.Second
	// replicaTimeout bounds a request to a server other than the master, which may well be down.
	replicaTimeout = 2 * time.Second
)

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

// awaitReplicas waits while another member holds the lock at one of the broker's replicas. A master that has been
// replaced keeps its locks, and its members unlock there once they have stopped. A replica that takes no connection
// counts as free, and a silent one once its members have had time to notice a switch.
func (c *claim) awaitReplicas(ctx context.Context, own *lock) error {
	doubtUntil := time.Now().Add(rejoinWithin)
	return c.awaitLock(ctx, func() (bool, error) {
		held := slices.ContainsFunc(c.member.view.Load().brokers[c.queue.BrokerName].replicas, func(addr string) bool {
			held, silent := c.askReplica(ctx, addr)
			if held {
				doubtUntil = time.Now().Add(rejoinWithin)
			}
			return held || silent && time.Now().Before(doubtUntil)
		})
		return !held, own.check()
	})
}

func (c *claim) askReplica(ctx context.Context, addr string) (held, silent bool) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), replicaTimeout)
	defer cancel()
	conn, err := c.member.routes.NameServers.Pool.Get(ctx, addr)
	if err != nil {
		return false, false
	}
	request := remoting.LockRequest{Member: c.member.identity, Queue: c.queue, Local: true}
	locked, err := conn.Lock(ctx, request)
	if locked {
		_ = conn.Unlock(ctx, request) // or else it expires
	}
	return err == nil && !locked, errors.Is(err, context.DeadlineExceeded)
}

// lock waits a little for its reply even when ctx ends. Brokers work on requests in parallel, so an unlock that was
// sent at once could overtake it, and leave the queue locked with no reader.
func (c *claim) lock(ctx context.Context, conn *remoting.Conn) (bool, error) {
	graceful, cancel := withGracePeriod(ctx, driver.SaveTimeout)
	defer cancel()
	return conn.Lock(graceful, remoting.LockRequest{Member: c.member.identity, Queue: c.queue})
}

func (c *claim) renew(l *lock, conn *remoting.Conn) {
	interval := l.validFor / 3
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
	retry.Sleep(active, time.Until(c.keepLockUntil))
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
