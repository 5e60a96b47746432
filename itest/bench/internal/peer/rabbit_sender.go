package peer

import (
	"errors"
	"fmt"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/core/route"
	"github.com/evenkeel/evenkeel/orderly"
)

var errNotConfirmed = errors.New("the broker did not confirm a message")

// RabbitSender sends persistent, mandatory messages to a topic's shards, and counts them as stored once they are
// confirmed. The broker may refuse a message and take the next, so a key has one unconfirmed message at a time.
func RabbitSender(url, topic string, shards int) (Sender, error) {
	const mostChannels, window = 4, 4096
	conn, err := amqp.Dial(url)
	if err != nil {
		return Sender{}, err
	}
	channels := make([]*amqp.Channel, min(shards, mostChannels))
	for i := range channels {
		if channels[i], err = conn.Channel(); err == nil {
			err = channels[i].Confirm(false)
		}
		if err != nil {
			return Sender{}, errors.Join(err, conn.Close())
		}
	}
	exchange, routingKeys := ShardRoutes(topic, shards)
	publish := func(key string, m orderly.Message) (*amqp.DeferredConfirmation, error) {
		shard, _ := route.Murmur2(m.Key, shards)
		return channels[shard%len(channels)].PublishWithDeferredConfirm(exchange, routingKeys[shard], true, false,
			amqp.Publishing{DeliveryMode: amqp.Persistent, Headers: amqp.Table{keyHeader: key}, Body: m.Value})
	}

	var keys []string // of the unconfirmed messages, oldest first
	unconfirmed := map[string]*amqp.DeferredConfirmation{}
	awaitWhile := func(wanted func() bool) error {
		for ; wanted(); keys = keys[1:] {
			if !unconfirmed[keys[0]].Wait() {
				return errNotConfirmed
			}
			delete(unconfirmed, keys[0])
		}
		return nil
	}
	return Sender{
		Async: func(m orderly.Message) (err error) {
			key := string(m.Key)
			if err := awaitWhile(func() bool { return len(keys) == window || unconfirmed[key] != nil }); err != nil {
				return err
			}
			if unconfirmed[key], err = publish(key, m); err == nil {
				keys = append(keys, key)
			}
			return err
		},
		Blocking: func(m orderly.Message) error {
			confirm, err := publish(string(m.Key), m)
			if err == nil && !confirm.Wait() {
				return errNotConfirmed
			}
			return err
		},
		Close: func() error { return errors.Join(awaitWhile(func() bool { return len(keys) > 0 }), conn.Close()) },
	}, nil
}

// ShardRoutes returns a topic's exchange, and the routing key of each shard.
func ShardRoutes(topic string, shards int) (exchange string, routingKeys []string) {
	for shard := range shards {
		routingKeys = append(routingKeys, fmt.Sprintf("%d/%d", shard, shards))
	}
	return "evenkeel:topic:" + topic, routingKeys
}
