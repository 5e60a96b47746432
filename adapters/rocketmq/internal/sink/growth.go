package sink

import (
	"context"
	"fmt"
	"maps"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/evenkeel/evenkeel/adapters/rocketmq/internal/cluster"
	"github.com/evenkeel/evenkeel/internal/remoting"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// Growth implements [driver.GrowingSink].
func (s *Sink) Growth(topic string) driver.Growth {
	if name, layout, err := s.resolve(topic); err == nil && s.cfg.Previous.Of(name) != nil {
		return driver.Growth{Kind: driver.Declared, Brokers: len(layout.Counts)}
	}
	return driver.Growth{Kind: driver.Fixed}
}

// Written implements [driver.GrowingSink].
func (s *Sink) Written(ctx context.Context, topic string) (int64, error) {
	sum, err := s.written(ctx, topic)
	if err != nil {
		return 0, s.topicError(topic, fmt.Errorf("reading its end offsets: %w", err))
	}
	return sum, nil
}

func (s *Sink) written(ctx context.Context, topic string) (int64, error) {
	name, layout, err := s.resolve(topic)
	if err != nil {
		return 0, err
	}
	cached := s.routes.Get(ctx, name, routeAgeAfterFailure)
	route := cached.Current()
	if route == nil {
		return 0, cached.Err
	}
	// Consumers add up every queue that they can read, so the route's other queues count too.
	counts := maps.Clone(layout.Counts)
	if previous := s.cfg.Previous.Of(name); previous != nil {
		maps.Copy(counts, previous.Counts)
	}
	for broker, placement := range route {
		counts[broker] = placement.ReadQueues
	}
	for broker := range counts {
		if route[broker].Master == "" {
			return 0, fmt.Errorf("broker %q has no live master", broker)
		}
	}
	var sum atomic.Int64
	requests, ctx := errgroup.WithContext(ctx)
	for broker, count := range counts {
		requests.Go(func() error {
			return s.addEnds(ctx, &sum, name, broker, route[broker].Master, count)
		})
	}
	err = requests.Wait()
	return sum.Load(), err
}

// addEnds adds the end offsets of a broker's first count queues to sum.
func (s *Sink) addEnds(ctx context.Context, sum *atomic.Int64, topic, broker, addr string, count int) error {
	conn, err := s.routes.NameServers.Pool.Get(ctx, addr)
	if err == nil {
		err = conn.AwaitIndex(ctx)
	}
	if err != nil {
		return err
	}
	requests, ctx := errgroup.WithContext(ctx)
	requests.SetLimit(cluster.ParallelRequests)
	for id := range count {
		requests.Go(func() error {
			end, err := conn.EndOffset(ctx, remoting.Queue{Topic: topic, BrokerName: broker, ID: id})
			sum.Add(end)
			return err
		})
	}
	return requests.Wait()
}
