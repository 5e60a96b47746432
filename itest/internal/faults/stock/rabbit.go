package stock

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"golang.org/x/sync/errgroup"

	"github.com/evenkeel/evenkeel/core/route"
	"github.com/evenkeel/evenkeel/itest/internal/faults"
	"github.com/evenkeel/evenkeel/itest/proxy"
	"github.com/evenkeel/evenkeel/orderly"
)

// Rabbit hashes keys over quorum queues that have a single active consumer, and publishes with confirms. Every member
// subscribes to every queue, handles each one's messages in turn, acks each, and reconnects when it has to.
func Rabbit(url string, session time.Duration) faults.Client {
	dial := func(ctx context.Context, via *proxy.Network) (*amqp.Connection, error) {
		return amqp.DialConfig(url, amqp.Config{
			Heartbeat: session / 3,
			Dial:      func(network, addr string) (net.Conn, error) { return via.Dial(ctx, network, addr) },
		})
	}
	return faults.Client{
		Uneven: true, LosesLastAcks: true,
		CreateTopic: func(_ context.Context, topic string, queues int, _ []string) error {
			return declareRabbit(url, topic, queues)
		},
		NewSender: func(via *proxy.Network, topic string, queues int, _ *slog.Logger) (faults.Sender, error) {
			p := &publisher{topic: topic, queues: queues}
			p.dial = func(ctx context.Context) (*amqp.Connection, error) { return dial(ctx, via) }
			return faults.Sender{Send: p.send, Close: p.close}, nil
		},
		Consume: func(ctx context.Context, via *proxy.Network, topic string, queues int, _ string, handle orderly.Handler) error {
			_ = persist(ctx, func() error { // It fails only once it is stopped.
				conn, err := dial(ctx, via)
				if err != nil {
					return err
				}
				defer conn.Close()
				loops, ctx := errgroup.WithContext(ctx)
				for queue := range queues {
					loops.Go(func() error { return consumeRabbit(ctx, conn, shard(topic, queue), handle) })
				}
				return loops.Wait()
			})
			return nil
		},
	}
}

func shard(topic string, queue int) string { return fmt.Sprintf("%s.%d", topic, queue) }

func declareRabbit(url, topic string, queues int) error {
	conn, err := amqp.Dial(url)
	if err != nil {
		return err
	}
	defer conn.Close()
	channel, err := conn.Channel()
	for queue := 0; queue < queues && err == nil; queue++ {
		_, err = channel.QueueDeclare(shard(topic, queue), true, false, false, false,
			amqp.Table{amqp.QueueTypeArg: amqp.QueueTypeQuorum, amqp.SingleActiveConsumerArg: true})
	}
	return err
}

func consumeRabbit(ctx context.Context, conn *amqp.Connection, queue string, handle orderly.Handler) error {
	channel, err := conn.Channel()
	if err == nil {
		err = channel.Qos(256, 0, false)
	}
	var deliveries <-chan amqp.Delivery
	if err == nil {
		deliveries, err = channel.Consume(queue, "", false, false, false, false, nil)
	}
	for err == nil && ctx.Err() == nil {
		select {
		case <-ctx.Done():
		case d, open := <-deliveries:
			if !open {
				return amqp.ErrClosed
			}
			if persist(ctx, func() error { return handleOnce(ctx, handle, []byte(d.CorrelationId), d.Body) }) == nil {
				err = d.Ack(false)
			}
		}
	}
	return err
}

type publisher struct {
	topic  string
	queues int
	dial   func(context.Context) (*amqp.Connection, error)

	mu      sync.Mutex
	conn    *amqp.Connection
	channel *amqp.Channel
}

func (p *publisher) open(ctx context.Context) (_ *amqp.Channel, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.channel != nil && !p.channel.IsClosed() {
		return p.channel, nil
	}
	if p.conn == nil || p.conn.IsClosed() {
		if p.conn, err = p.dial(ctx); err != nil {
			p.conn = nil
			return nil, err
		}
	}
	if p.channel, err = p.conn.Channel(); err != nil {
		return nil, err
	}
	return p.channel, p.channel.Confirm(false)
}

func (p *publisher) send(ctx context.Context, unsent ...orderly.Message) error {
	return persist(ctx, func() error {
		channel, err := p.open(ctx)
		if err != nil {
			return err
		}
		confirms := make([]*amqp.DeferredConfirmation, len(unsent))
		for i, msg := range unsent {
			queue, _ := route.Murmur2(msg.Key, p.queues) // It takes any key.
			// A publish that fails leaves no confirm, and so is sent again.
			confirms[i], _ = channel.PublishWithDeferredConfirmWithContext(ctx, "", shard(p.topic, queue), false, false,
				amqp.Publishing{DeliveryMode: amqp.Persistent, CorrelationId: string(msg.Key), Body: msg.Value})
		}
		var failed []orderly.Message
		for i, confirm := range confirms {
			if confirm == nil || !confirm.Wait() {
				failed = append(failed, unsent[i])
			}
		}
		if unsent = failed; len(failed) > 0 {
			return errors.New("not confirmed")
		}
		return nil
	})
}

func (p *publisher) close(context.Context) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.conn == nil || p.conn.IsClosed() {
		return nil
	}
	return p.conn.Close()
}
