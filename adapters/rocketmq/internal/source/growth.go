package source

import (
	"context"
	"maps"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/evenkeel/evenkeel/adapters/rocketmq/internal/cluster"
	"github.com/evenkeel/evenkeel/adapters/rocketmq/internal/codec"
	"github.com/evenkeel/evenkeel/internal/remoting"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// retiredAfter is how long a broker must be out of the route, with no queue waiting for it, to be taken for retired.
const retiredAfter = time.Hour

// seenBroker is a broker's part of a topic when it was last in the route.
type seenBroker struct {
	queues int
	// retiredAt is zero while the broker is in the route.
	retiredAt time.Time
}

func (s *subscription) rememberQueues(route remoting.Route) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for name, b := range s.brokers {
		if b.retiredAt.IsZero() {
			s.brokers[name] = seenBroker{b.queues, time.Now().Add(retiredAfter)}
		}
	}
	for name, placement := range route {
		s.brokers[name] = seenBroker{queues: placement.ReadQueues}
	}
}

// allQueues includes those of brokers that have left the route, which may be down, and puts off their retirement.
func (s *subscription) allQueues() (queues []driver.Queue) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, name := range slices.Sorted(maps.Keys(s.brokers)) {
		b := s.brokers[name]
		if !b.retiredAt.IsZero() {
			if time.Now().After(b.retiredAt) {
				delete(s.brokers, name)
				continue
			}
			s.brokers[name] = seenBroker{b.queues, time.Now().Add(retiredAfter)}
		}
		for id := range b.queues {
			queues = append(queues, driver.Queue{Topic: s.Name, Broker: name, ID: id})
		}
	}
	return queues
}

// peers implements [driver.Peers].
func (c *claim) peers(ctx context.Context, _ bool) ([]driver.Peer, error) {
	c.subscription.rememberQueues(c.member.routes.Peek(c.queue.Topic, refreshEvery).Route)
	var peers []driver.Peer
	for _, queue := range c.subscription.allQueues() {
		peers = append(peers, driver.Peer{Queue: queue, Oldest: -1, Start: -1, End: -1})
	}
	requests, ctx := errgroup.WithContext(ctx)
	requests.SetLimit(cluster.ParallelRequests)
	for i := range peers {
		if conn := c.member.view.Load().brokers[peers[i].Queue.Broker].conn; alive(conn) {
			requests.Go(func() error { return c.describePeer(ctx, conn, &peers[i]) })
		}
	}
	return peers, requests.Wait()
}

func (c *claim) describePeer(ctx context.Context, conn *remoting.Conn, peer *driver.Peer) error {
	queue := remoting.Queue{Topic: c.queue.Topic, BrokerName: peer.Queue.Broker, ID: peer.Queue.ID}
	puller := remoting.Puller{Conn: conn, Group: c.member.cfg.Group, Queue: queue}
	saved, _, err := conn.SavedOffset(ctx, puller.Group, queue)
	if err != nil {
		return err
	}
	record, bounds, err := puller.At(ctx, saved)
	if err == nil && saved < bounds.Oldest {
		record, bounds, err = puller.At(ctx, bounds.Oldest)
	}
	var head driver.Message
	codec.Decode(&head, record)
	mark, _ := head.Header(driver.MarkHeader)
	peer.Oldest, peer.Start, peer.End, peer.Head = saved, bounds.Oldest, bounds.End, slices.Clone(mark)
	return err
}
