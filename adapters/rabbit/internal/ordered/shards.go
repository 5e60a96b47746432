package ordered

import (
	"context"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/codec"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/subscription"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/topology"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/transport"
	"github.com/evenkeel/evenkeel/core/allocate"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// RunShards declares a group's shards, and consumes the member's share of them until ctx ends.
func RunShards(ctx context.Context, host driver.Host, cfg Config, request topology.Request) error {
	return run(ctx, host, cfg, &shards{request})
}

// shards keeps the layout that it found last in Previous.
type shards struct{ topology.Request }

func (k *shards) prepare(ctx context.Context, s *session) (map[string]int, error) {
	layout, err := k.Declare(ctx, s.conn, s.host.Logger)
	if err != nil && !layout.Incomplete {
		return nil, err
	}
	k.Previous = layout
	return layout.Shards, nil
}

func (k *shards) subscriber(ctx context.Context, s *session, q allocate.Queue, subscribed func()) func() error {
	layout := k.Previous
	spec := subscription.Spec{
		Queue: topology.Queue{
			Name: topology.ShardQueue(q.Topic, k.Group, q.ID), Type: layout.QueueType,
			SingleActive: true, DeliveryLimit: topology.NoLimit, Countable: true,
		}.With(s.Stated),
		As:       driver.Queue{Topic: q.Topic, ID: q.ID},
		Prefetch: layout.Prefetch, AckTimeout: s.AckTimeout, Budget: &s.budget,
		Decode: func(d *amqp.Delivery) (driver.Message, error) { return codec.DecodeWithID(d), nil },
	}
	// A queue that exists may yet be unbound, so only a whole declaration clears this.
	undeclared := layout.Incomplete
	return func() error {
		if undeclared {
			if err := layout.Redeclare(ctx, s.conn, k.Group, q.Topic, q.ID); err != nil {
				return err
			}
		}
		sub, err := subscription.Open(ctx, s.conn, s.host, spec)
		if undeclared = transport.Code(err) == amqp.NotFound; err != nil {
			return err
		}
		subscribed()
		return sub.Serve(ctx, nil)
	}
}
