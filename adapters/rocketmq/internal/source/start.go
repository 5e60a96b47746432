package source

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/evenkeel/evenkeel/adapters/rocketmq/internal/cluster"
	"github.com/evenkeel/evenkeel/internal/remoting"
	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// applyStart passes over messages only when the group first runs, and then in all queues at once. A queue that has no
// offset later has been added or made anew since, and all that it holds is new.
func (l *lease) applyStart(ctx context.Context) error {
	m := l.member
	if !m.cfg.Start.Newest() && m.cfg.Start.Time().IsZero() || l.subscription.retries {
		return nil
	}
	if saved, err := l.hasSaved(ctx); saved || err != nil {
		return err
	}
	select {
	case m.startLock <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	var err error
	if !m.groupExists.Load() {
		err = m.startNewGroup(ctx)
		m.groupExists.CompareAndSwap(false, err == nil)
	}
	<-m.startLock
	if err != nil {
		return fmt.Errorf("finding where the group starts: %w", err)
	}
	// Another member may have begun to save the offsets, and not have come to this queue yet.
	waiting, cancel := context.WithTimeout(ctx, refreshEvery)
	defer cancel()
	for pause := retry.New(lockRetryMin, lockRetryMax); ; {
		if saved, err := l.hasSaved(ctx); saved || err != nil || !pause.Wait(waiting) {
			return errors.Join(err, ctx.Err())
		}
	}
}

func (l *lease) hasSaved(ctx context.Context) (bool, error) {
	saved, err := l.puller.Conn.HasSaved(ctx, l.puller.Group, l.queue)
	l.member.groupExists.CompareAndSwap(false, saved) // which outlasts offsets that go with a deleted topic
	return saved, err
}

// startNewGroup looks for saved offsets only after it has found its own. So if two members both find none, neither
// passes over a message that was sent after the other began to read.
func (m *member) startNewGroup(ctx context.Context) error {
	pullers, err := m.pullersOfAllQueues(ctx)
	if err != nil {
		return err
	}
	offsets := make([]int64, len(pullers))
	var ranBefore atomic.Bool
	lookForSaved := func(_ int, p *remoting.Puller) error {
		if ranBefore.Load() {
			return nil
		}
		saved, err := p.Conn.HasSaved(ctx, p.Group, p.Queue)
		ranBefore.CompareAndSwap(false, saved)
		return err
	}
	find := func(i int, p *remoting.Puller) (err error) {
		offsets[i], err = m.startOffset(ctx, p)
		return err
	}
	// The first look keeps us from pulling other members' queues, which could take a reset that is meant for them.
	for _, step := range []func(int, *remoting.Puller) error{lookForSaved, find, lookForSaved} {
		if err := forEach(pullers, step); err != nil || ranBefore.Load() {
			return err
		}
	}
	// After the first save the group is no longer new, and a queue that was left out would start at its oldest message.
	// So the saves outlast a rebalance or a stop, and are retried.
	ctx, cancel := withGracePeriod(ctx, driver.SaveTimeout)
	defer cancel()
	return forEach(pullers, func(i int, p *remoting.Puller) error {
		for pause, began := retry.New(lockRetryMin, lockRetryMax), time.Now(); ; {
			err := p.Conn.SaveOffset(ctx, p.Group, p.Queue, offsets[i])
			if err == nil || !alive(p.Conn) || time.Since(began) > refreshEvery || !pause.Wait(ctx) {
				return err
			}
		}
	})
}

// forEach calls do for every queue, several at a time, and returns the first error.
func forEach(pullers []*remoting.Puller, do func(int, *remoting.Puller) error) error {
	var calls errgroup.Group
	calls.SetLimit(cluster.ParallelRequests)
	for i, puller := range pullers {
		calls.Go(func() error { return do(i, puller) })
	}
	return calls.Wait()
}

func (m *member) pullersOfAllQueues(ctx context.Context) (pullers []*remoting.Puller, _ error) {
	for topic := range m.cfg.Topics {
		for name, placement := range m.routes.Last(topic).Current() {
			if placement.Master == "" || !placement.Readable {
				continue
			}
			conn, err := m.routes.NameServers.Pool.Get(ctx, placement.Master)
			if err != nil {
				return nil, err
			}
			for id := range placement.ReadQueues {
				queue := remoting.Queue{Topic: topic, BrokerName: name, ID: id}
				pullers = append(pullers, &remoting.Puller{Conn: conn, Group: m.cfg.Group, Queue: queue})
			}
		}
	}
	return pullers, nil
}

func (m *member) startOffset(ctx context.Context, puller *remoting.Puller) (int64, error) {
	bounds, err := puller.Bounds(ctx, 0)
	if err != nil || m.cfg.Start.Newest() {
		return bounds.End, err
	}
	return firstStoredAt(ctx, puller, bounds, m.cfg.Start.Time())
}
