package source

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/evenkeel/evenkeel/adapters/rocketmq/internal/cluster"
	"github.com/evenkeel/evenkeel/internal/remoting"
	"github.com/evenkeel/evenkeel/internal/retry"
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
	case m.starting <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	var err error
	if !m.hasRun.Load() {
		err = m.startNewGroup(ctx)
		m.hasRun.CompareAndSwap(false, err == nil)
	}
	<-m.starting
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
	l.member.hasRun.CompareAndSwap(false, saved) // which outlasts offsets that go with a deleted topic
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
		saved, err := p.Conn.HasSaved(ctx, p.Group, p.Queue)
		ranBefore.CompareAndSwap(false, saved)
		return err
	}
	find := func(i int, p *remoting.Puller) (err error) {
		offsets[i], err = m.startOffset(ctx, p)
		return err
	}
	save := func(i int, p *remoting.Puller) error { return p.Conn.SaveOffset(ctx, p.Group, p.Queue, offsets[i]) }
	// The first look keeps us from pulling other members' queues, which could take a reset that is meant for them.
	for _, step := range []func(int, *remoting.Puller) error{lookForSaved, find, lookForSaved, save} {
		var asking errgroup.Group
		asking.SetLimit(cluster.ParallelRequests)
		for i := 0; i < len(pullers) && !ranBefore.Load(); i++ {
			asking.Go(func() error { return step(i, pullers[i]) })
		}
		if err := asking.Wait(); err != nil {
			return err
		}
	}
	return nil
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
