package rocketmq

import (
	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"

	"github.com/evenkeel/evenkeel/adapters/rocketmq/internal/allocation"
	"github.com/evenkeel/evenkeel/core/allocate"
)

// StrategyConfig configures a [Strategy]. The zero value is ready to use. Its fields are:
//
//   - Zone, Weight and Name: this member's machine room, relative share and lasting id.
//   - Fallback: what the rest of the group runs. The default is allocate.Average().
//   - QueueZone and MemberZone: the rooms of queues, and of members that announce none.
//   - Logger: hears when the fallback starts and ends, and of faults in the group.
//
// Zones are compared without regard to letter case or surrounding spaces.
type StrategyConfig = allocation.Config

// A Strategy allocates queues for a rocketmq-client-go consumer.
//
// Each member of a RocketMQ group computes its own share, so members that run
// different strategies leave queues unread. A Strategy therefore announces itself
// in the consumer's instance name, and runs its fallback until every member
// announces the same.
//
// It is safe for concurrent use, and several consumers can share one.
type Strategy struct{ allocator *allocation.Allocator }

// NewStrategy returns an allocation hook that runs strategy. It refuses a
// strategy that needs history, because RocketMQ members share none.
func NewStrategy(strategy allocate.Strategy, cfg StrategyConfig) (*Strategy, error) {
	allocator, err := allocation.New(strategy, cfg)
	if err != nil {
		return nil, err
	}
	return &Strategy{allocator}, nil
}

// Option installs the strategy in a push or pull consumer, with an instance name
// of its own. Do not pass consumer.WithInstance after it.
func (s *Strategy) Option() consumer.Option {
	return bothOptions(consumer.WithStrategy(s.Allocate), eachTime(func() consumer.Option {
		return consumer.WithInstance(s.NewInstance())
	}))
}

// eachTime makes an option anew for every consumer that it is applied to.
func eachTime[Options any, Option ~func(Options)](newOption func() Option) Option {
	return func(options Options) { newOption()(options) }
}

// NewInstance returns a name for consumer.WithInstance that announces the
// strategy, zone and weight. No two calls return the same name, in any process.
func (s *Strategy) NewInstance() string { return s.allocator.NewInstance() }

// Allocate is the hook for consumer.WithStrategy. It returns the queues, of those
// given, that the member clientID should read.
func (s *Strategy) Allocate(group, clientID string, queues []*primitive.MessageQueue, clientIDs []string) []*primitive.MessageQueue {
	given := make(map[allocate.Queue]*primitive.MessageQueue, len(queues))
	all := make([]allocate.Queue, 0, len(queues))
	for _, queue := range queues {
		if queue != nil {
			plain := allocate.Queue{Topic: queue.Topic, Broker: queue.BrokerName, ID: queue.QueueId}
			given[plain], all = queue, append(all, plain)
		}
	}
	var own []*primitive.MessageQueue
	for _, queue := range s.allocator.Share(group, clientID, all, clientIDs) {
		own = append(own, given[queue])
	}
	return own
}
