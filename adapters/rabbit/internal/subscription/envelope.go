package subscription

import (
	"context"
	"errors"
	"fmt"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/flow"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/topology"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/transport"
)

// exchangeTrust is how long a dead-letter exchange that was found is taken to exist.
const exchangeTrust = time.Second

// Envelope is the [driver.Envelope] of a delivery.
type Envelope struct {
	// Delivery has no Acknowledger, since a channel's tags must be settled in one place.
	Delivery amqp.Delivery

	from    *Subscription
	returns int64
}

// MessageID implements [driver.Envelope].
func (e *Envelope) MessageID() string { return e.Delivery.MessageId }

// needsMove says that the delivery must go back to its queue as a copy, if at all.
func (e *Envelope) needsMove() bool {
	return e.from.spec.Move != nil && e.from.spec.Queue.NearLimit(e.returns)
}

// Decide sets how the delivery is settled once it is finished. One that is to be requeued near its delivery limit is
// moved instead, and Decide fails if it cannot be.
func (e *Envelope) Decide(verdict flow.Verdict) error {
	s := e.from
	if verdict.Requeues() && e.needsMove() && s.lost.Err() == nil {
		if !s.spec.Move([]*amqp.Delivery{&e.Delivery})[0] {
			return errors.New("rabbit: the message is not requeued, because the broker would soon drop it at the delivery limit")
		}
		verdict = flow.Ack
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.window.Decide(e.Delivery.DeliveryTag, verdict)
	return nil
}

// Reject has the delivery go to its queue's dead-letter exchange once it is finished. It fails if the broker would
// drop it for want of one.
func (e *Envelope) Reject(ctx context.Context, key []byte, cause error) error {
	s, q := e.from, e.from.spec.Queue
	if !q.DeadLetters {
		return fmt.Errorf("queue %q shows no dead-letter exchange, so the broker would drop the message; if a policy gives it one, set HasDeadLetterExchange", q.Name)
	}
	if seen := s.exchangeSeen.Load(); q.DeadLetterExchange != "" && (seen == nil || time.Since(*seen) > exchangeTrust) {
		if err := topology.CheckExchange(ctx, s.conn, q.DeadLetterExchange); err != nil && transport.Code(err) != amqp.AccessRefused {
			return fmt.Errorf("looking for the dead-letter exchange of queue %q: %w", q.Name, err)
		}
		s.exchangeSeen.Store(new(time.Now()))
	}
	s.host.Logger.Warn("rabbit: rejecting a message, for the dead-letter exchange", "from", q.Name,
		"key", string(key), "routing_key", e.Delivery.RoutingKey, "message_id", e.Delivery.MessageId, "error", cause)
	return e.Decide(flow.Reject)
}
