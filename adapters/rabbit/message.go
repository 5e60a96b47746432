package rabbit

import (
	"context"
	"errors"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/subscription"
	"github.com/evenkeel/evenkeel/orderly"
)

// Delivery returns what the broker delivered for a consumed message: its routing key, its headers with their types and
// every AMQP property. Its Ack, Nack and Reject fail. It reports false for a message that is not from this package.
func Delivery(msg orderly.Message) (amqp.Delivery, bool) {
	if e, ok := msg.Envelope.(*subscription.Envelope); ok {
		return e.Delivery, true
	}
	return amqp.Delivery{}, false
}

// Reject is a ConsumerConfig.DeadLetter that hands the message to its queue's own dead-letter exchange, and logs that.
//
// It fails, so that the message stays, if the queue shows no such exchange or the exchange is missing. One that a
// policy sets does not show: state it with HasDeadLetterExchange. Bind a queue to the exchange, or the broker drops
// the message.
func Reject(ctx context.Context, msg orderly.Message, cause error) error {
	e, ok := msg.Envelope.(*subscription.Envelope)
	if !ok {
		return errors.New("rabbit: Reject needs a message that was consumed from RabbitMQ")
	}
	return named(e.Reject(ctx, msg.Key, cause))
}
