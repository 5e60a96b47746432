package source

import (
	"context"
	"maps"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/evenkeel/evenkeel/adapters/rocketmq/internal/cluster"
	"github.com/evenkeel/evenkeel/adapters/rocketmq/internal/codec"
	"github.com/evenkeel/evenkeel/internal/remoting"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

func (s *subscription) rememberQueues(route remoting.Route) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for name, placement := range route {
		s.queues[name] = placement.ReadQueues
	}
}

// peers implements [driver.Peers]. It includes the brokers that have left the route, which may be down.
func (c *claim) peers(ctx context.Context, _ bool) ([]driver.Peer, error) {
	s := c.subscription
	s.rememberQueues(c.member.routes.Peek(c.queue.Topic, refreshEvery).Route)
	s.mu.Lock()
	var peers []driver.Peer
	for _, name := range slices.Sorted(maps.Keys(s.queues)) {
		for id := range s.queues[name] {
			peers = append(peers, driver.Peer{Queue: driver.Queue{Topic: s.Name, Broker: name, ID: id}, Oldest: -1, Start: -1, End: -1})
		}
	}
	s.mu.Unlock()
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
