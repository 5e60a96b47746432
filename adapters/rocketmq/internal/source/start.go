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
)

// applyStart saves the offset that SourceConfig.Start asks for, if the group has none for the queue.
func (l *lease) applyStart(ctx context.Context) error {
	start := l.member.cfg.Start
	_, readBefore := l.history.last() // then a missing offset went with its topic
	if !start.Newest() && start.Time().IsZero() || l.subscription.retries || readBefore {
		return nil
	}
	if saved, err := l.hasSaved(ctx); saved || err != nil {
		return err
	}
	if start.Newest() {
		return l.startAtNewest(ctx)
	}
	offset, err := firstStoredAt(ctx, l.puller, start.Time())
	if err != nil {
		return err
	}
	return l.save(ctx, offset)
}

func (l *lease) hasSaved(ctx context.Context) (bool, error) {
	return l.puller.Conn.HasSaved(ctx, l.puller.Group, l.queue)
}

// firstStoredAt searches by pulling, since a 4.x broker's own search gives the nearest message, before or after.
func firstStoredAt(ctx context.Context, puller *remoting.Puller, t time.Time) (int64, error) {
	t = t.Truncate(time.Millisecond) // as the broker's times are
	bounds, err := puller.Bounds(ctx, 0)
	low, high := bounds.Oldest, bounds.End
	for low < high && err == nil {
		var record remoting.Record
		middle := low + (high-low)/2
		if record, _, err = puller.At(ctx, middle); time.UnixMilli(record.Stamp.Stored).Before(t) {
			low = middle + 1
		} else {
			high = middle
		}
	}
	return low, err
}

// startAtNewest passes over messages only when the group first runs, and then in all queues at once. A queue that has
// no offset later was added since, and all that it holds is new.
func (l *lease) startAtNewest(ctx context.Context) error {
	s := l.subscription
	select {
	case s.starting <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	var err error
	if !s.started {
		err = l.member.saveEndsOfANewGroup(ctx, l.queue.Topic)
		s.started = err == nil
	}
	<-s.starting
	if err != nil {
		return err
	}
	// Another member may have begun to save the ends, and not have come to this queue yet.
	waiting, cancel := context.WithTimeout(ctx, refreshEvery)
	defer cancel()
	for pause := retry.New(lockRetryMin, lockRetryMax); ; {
		if saved, err := l.hasSaved(ctx); saved || err != nil || !pause.Wait(waiting) {
			return errors.Join(err, ctx.Err())
		}
	}
}

// saveEndsOfANewGroup reads the ends before it looks for offsets. So if two members both find none, neither passes
// over a message that was sent after the other began to read.
func (m *member) saveEndsOfANewGroup(ctx context.Context, topic string) error {
	var pullers []*remoting.Puller
	for name, placement := range m.routes.Last(topic).Current() {
		if placement.Master == "" || !placement.Readable {
			continue
		}
		conn, err := m.routes.NameServers.Pool.Get(ctx, placement.Master)
		if err != nil {
			return fmt.Errorf("finding the newest messages: %w", err)
		}
		for id := range placement.ReadQueues {
			pullers = append(pullers, &remoting.Puller{Conn: conn, Group: m.cfg.Group, Queue: remoting.Queue{Topic: topic, BrokerName: name, ID: id}})
		}
	}
	ends := make([]int64, len(pullers))
	var ranBefore atomic.Bool
	steps := []func(i int, p *remoting.Puller) error{
		func(i int, p *remoting.Puller) (err error) {
			ends[i], err = p.Conn.EndOffset(ctx, p.Queue)
			return err
		},
		func(_ int, p *remoting.Puller) error {
			saved, err := p.Conn.HasSaved(ctx, p.Group, p.Queue)
			ranBefore.CompareAndSwap(false, saved)
			return err
		},
		func(i int, p *remoting.Puller) error {
			if _, err := p.Bounds(ctx, ends[i]); err != nil { // which makes the group, as a heartbeat does not through a proxy
				return err
			}
			return p.Conn.SaveOffset(ctx, p.Group, p.Queue, ends[i])
		},
	}
	for _, step := range steps {
		var asking errgroup.Group
		asking.SetLimit(cluster.ParallelRequests)
		for i := 0; i < len(pullers) && !ranBefore.Load(); i++ {
			asking.Go(func() error { return step(i, pullers[i]) })
		}
		if err := asking.Wait(); err != nil {
			return fmt.Errorf("finding the newest messages: %w", err)
		}
	}
	return nil
}
