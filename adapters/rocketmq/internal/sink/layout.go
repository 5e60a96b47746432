package sink

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/evenkeel/evenkeel/adapters/rocketmq/internal/cluster"
	"github.com/evenkeel/evenkeel/internal/remoting"
	"github.com/evenkeel/evenkeel/internal/retry"
)

// checkLayout checks that each live broker of the layout has its queues. Further queues and brokers are left unused.
func (s *Sink) checkLayout(ctx context.Context, topic string, layout *cluster.Layout) error {
	cached := s.routes.Get(ctx, topic, cluster.RefreshEvery)
	if cached.Err == nil && hasAll(cached.Route, layout) {
		return nil
	}
	if cached.Err != nil && !remoting.Refused(cached.Err, remoting.TopicNotExist) {
		return cached.Err
	}
	brokers := slices.Sorted(maps.Keys(layout.Counts))
	route, live, err := s.routeAndLiveBrokers(ctx, topic, brokers)
	if err != nil {
		return err
	}
	anyUp := false
	for _, broker := range brokers {
		placement, listed := route[broker]
		if !listed && !slices.Contains(live, broker) {
			continue
		}
		anyUp = true
		switch count := layout.Counts[broker]; {
		case len(route) == 0:
			return retry.Final(errors.New("it does not exist; create it first"))
		case placement.WriteQueues < count:
			return retry.Final(fmt.Errorf("broker %q has %d queues, not %d as in the layout", broker, placement.WriteQueues, count))
		case placement.ReadQueues < count:
			return retry.Final(fmt.Errorf("consumers read only %d of its %d queues on broker %q", placement.ReadQueues, count, broker))
		}
	}
	if !anyUp {
		return fmt.Errorf("no broker of its layout %q is up; these have the topic: %q, and these are up: %q",
			brokers, slices.Sorted(maps.Keys(route)), live)
	}
	return nil
}

// routeAndLiveBrokers returns a fresh route, and the brokers that were up both before and after it was looked up. One
// that starts or stops meanwhile must not be taken for a broker that lacks the topic.
func (s *Sink) routeAndLiveBrokers(ctx context.Context, topic string, wanted []string) (route remoting.Route, live []string, err error) {
	nameServers := s.routes.NameServers
	before, err := nameServers.Masters(ctx)
	proxied := remoting.Refused(err, remoting.NotSupported)
	if err != nil && !proxied {
		return nil, nil, err
	}
	if route, err = nameServers.Route(ctx, topic); err != nil && !remoting.Refused(err, remoting.TopicNotExist) {
		return nil, nil, err
	}
	if proxied {
		// A proxy lists no brokers, but each live one has a topic of its own name. Its routes differ in age, so they
		// are good only for telling a missing topic from a cluster that is down.
		return route, slices.DeleteFunc(slices.Clone(wanted), func(broker string) bool {
			return len(route) > 0 || s.routes.Get(ctx, broker, 0).Err != nil
		}), nil
	}
	after, err := nameServers.Masters(ctx)
	return route, slices.DeleteFunc(slices.Sorted(maps.Keys(before)), func(broker string) bool { return after[broker] == "" }), err
}

func hasAll(route remoting.Route, layout *cluster.Layout) bool {
	for broker, count := range layout.Counts {
		if min(route[broker].ReadQueues, route[broker].WriteQueues) < count {
			return false
		}
	}
	return true
}
