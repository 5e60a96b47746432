package source

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/evenkeel/evenkeel/internal/remoting"
	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

const saveEvery = 500 * time.Millisecond

// lease is one stretch of serving a locked queue. Its progress only grows, so to go on at another offset it is revoked.
type lease struct {
	*claim
	lock   *lock
	puller *remoting.Puller
	revoke context.CancelFunc

	saved           atomic.Int64
	savedCheckpoint savedCheckpoint
	// unverified says that an offset was saved since the history was last verified, so perhaps in a new topic.
	unverified atomic.Bool
	// replaced says that the queue no longer holds what was read from it, so its offsets mean nothing.
	replaced atomic.Bool
}

func (c *claim) serve(wanted context.Context, lock *lock, puller *remoting.Puller) (served bool, err error) {
	m := c.member
	ctx, revoke := context.WithCancel(wanted)
	defer revoke()
	l := &lease{claim: c, lock: lock, puller: puller, revoke: revoke}
	start, err := l.begin(ctx)
	if err != nil {
		return false, err
	}
	c.history.owned.Store(true)
	c.lease.Store(l)
	defer c.lease.Store(nil)
	if c.reset.Load() != nil { // it came before there was a lease to revoke
		revoke()
	}

	r := newReader(l, start)
	var watching sync.WaitGroup
	watching.Go(func() { l.watch(ctx, r) })
	m.leases.Add(1)
	m.host.Serve(driver.Lease{
		Queue: c.name, Saved: driver.Progress{Next: start}, SaveEvery: saveEvery, Revoked: ctx.Done(), Lost: lock.held.Done(),
		Fetch: func(ctx context.Context) (driver.Fetched, error) {
			fetched, err := r.fetch(ctx)
			if l.handleReadError(err) {
				<-ctx.Done() // the lease is ending, and Consume should not log a failed fetch
				return driver.Fetched{}, ctx.Err()
			}
			return fetched, err
		},
		Save:   l.saveProgress,
		Extras: driver.Extras{HiddenKeys: m.cfg.Key == nil, Unread: r.unread, Reread: l.rereader(), Peers: c.peers},
	})
	m.leases.Add(-1)
	revoke()
	watching.Wait()
	if err := l.end(); err != nil {
		return true, err
	}
	if wanted.Err() != nil {
		c.history.clear() // the next owner has an offset that is known to be good
	}
	return true, nil
}

// begin returns where to read from. The offset is read only now: the last owner saved before it unlocked.
func (l *lease) begin(ctx context.Context) (int64, error) {
	if err := l.applyStart(ctx); err != nil {
		return 0, err
	}
	saved, found, err := l.puller.Conn.SavedOffset(ctx, l.puller.Group, l.queue)
	if err == nil && !found { // what retention removed before the group came is no loss to report
		var bounds remoting.Bounds
		bounds, err = l.puller.Bounds(ctx, 0)
		saved = bounds.Oldest
	}
	if err != nil {
		return 0, err
	}
	l.saved.Store(saved)
	if err := l.loadCheckpoint(ctx); err != nil {
		return 0, err
	}
	if err := l.repairOffset(ctx); err != nil {
		return 0, err
	}
	start := l.history.rescanFrom(l.saved.Load())
	if err := l.history.checkpointBefore(ctx, l.puller, start); err != nil {
		return 0, err
	}
	if !found || saved == 0 { // 4.x refuses to reset a group that has saved nothing in some queue
		err = l.save(ctx, l.saved.Load())
	}
	return start, err
}

// end leaves the next owner an offset that is valid for the queue as it is now, and a checkpoint that reaches it.
func (l *lease) end() (err error) {
	if err = l.lock.check(); err != nil {
		return err
	}
	if !l.unverified.Load() && !l.replaced.Load() && l.reset.Load() == nil && !l.savedPastCheckpoint() {
		return nil
	}
	ctx, cancel := context.WithTimeout(l.lock.held, driver.SaveTimeout)
	defer cancel()
	_ = retry.Default().Persist(ctx, func() error {
		if err = l.repairOffset(ctx); err == nil && l.savedPastCheckpoint() {
			err = l.moveCheckpoint(ctx, l.saved.Load())
		}
		if remoting.Refused(err, remoting.TopicNotExist) {
			return retry.Final(err)
		}
		return err
	}, func(error) {})
	return errors.Join(err, l.lock.check())
}

// savedPastCheckpoint reports whether a filter has taken the saved offset beyond the last message that was read.
func (l *lease) savedPastCheckpoint() bool {
	last, _ := l.history.last()
	return l.saved.Load() > last.offset+1
}

// moveCheckpoint saves the message before offset as the checkpoint.
func (l *lease) moveCheckpoint(ctx context.Context, offset int64) error {
	if err := l.history.checkpointBefore(ctx, l.puller, offset); err != nil {
		return err
	}
	return l.saveCheckpoint(ctx)
}

// repairOffset saves another offset if an operator has asked for one, or if the queue is not the one that was read.
func (l *lease) repairOffset(ctx context.Context) error {
	if reset := l.reset.Load(); reset != nil {
		if err := l.save(ctx, *reset); err != nil {
			return err
		}
		l.history.clear()
		if err := l.saveCheckpoint(ctx); err != nil {
			return err
		}
		l.reset.CompareAndSwap(reset, nil)
	}
	saved := l.saved.Load()
	mismatch, err := l.history.compare(ctx, l.puller, saved)
	if last, _ := l.history.last(); err == nil && mismatch.cause == "" && packCheckpoint(last) != l.savedCheckpoint {
		mismatch, err = l.savedCheckpoint.compare(ctx, l.puller, saved)
	}
	if err != nil || mismatch.cause == "" {
		return err
	}
	to := min(saved, mismatch.sameUpTo)
	if err := l.save(ctx, to); err != nil {
		return err
	}
	l.member.log.Error("rocketmq: "+mismatch.cause+", so the broker has lost messages or the topic was made anew; going back",
		"queue", l.name.String(), "from", saved, "to", to)
	return l.moveCheckpoint(ctx, to)
}

func (l *lease) saveProgress(ctx context.Context, progress driver.Progress) error {
	if reset := l.reset.Load(); reset != nil {
		return l.save(ctx, *reset)
	}
	if l.replaced.Load() {
		return nil
	}
	defer l.unverified.Store(true)
	if err := l.lock.check(); err != nil {
		return err
	}
	if err := l.saveCheckpoint(ctx); err != nil {
		return err
	}
	return l.save(ctx, progress.Next)
}

func (l *lease) save(ctx context.Context, offset int64) error {
	if err := l.lock.check(); err != nil {
		return err
	}
	err := l.puller.Conn.SaveOffset(ctx, l.puller.Group, l.queue, offset)
	if err == nil {
		l.saved.Store(offset)
	}
	return err
}

// handleReadError ends the lease if the queue or its master was replaced. It reports whether the lease is ending, for
// any reason.
func (l *lease) handleReadError(err error) bool {
	switch {
	case errors.Is(err, errReplaced):
		l.replaced.Store(true)
		l.revoke()
	case errors.Is(err, remoting.ErrNotMaster):
		// The new master has none of the locks. Queues that have not noticed yet must stop too.
		for _, other := range l.member.currentLeases() {
			if other.queue.BrokerName == l.queue.BrokerName && other.puller.Conn == l.puller.Conn {
				other.lock.lose(err)
			}
		}
	}
	return l.lock.check() != nil || l.replaced.Load() || l.reset.Load() != nil
}

// watch pulls while a pause or a full buffer keeps the reader from doing so. Only a pull learns of a reset, and skipping
// a message that blocks its queue is what operators reset for.
func (l *lease) watch(ctx context.Context, r *reader) {
	for retry.Sleep(ctx, refreshEvery) {
		if r.fetching.Load() {
			continue
		}
		bounds, err := l.puller.Bounds(ctx, r.position.Load())
		if err == nil {
			r.end.Store(bounds.End)
			if l.unverified.Swap(false) {
				if err = l.history.verify(ctx, l.puller); err != nil {
					l.unverified.Store(true)
				}
			}
		}
		l.handleReadError(err) // other faults are for the reader and the session to report
	}
}
