package stock

import (
	"context"
	"crypto/rand"
	"fmt"
	"log/slog"

	rocketmq "github.com/apache/rocketmq-client-go/v2"
	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"
	"github.com/apache/rocketmq-client-go/v2/rlog"

	"github.com/evenkeel/evenkeel/itest/internal/faults"
	"github.com/evenkeel/evenkeel/itest/proxy"
	"github.com/evenkeel/evenkeel/orderly"
)

// RocketMQ is rocketmq-client-go's SendSync with the hash selector, and its push consumer in orderly mode. The client
// trusts a queue's lock for 30 s, so the broker must keep its default lock time. The caller sets CreateTopic.
func RocketMQ(nameServer string, brokers []string) faults.Client {
	rlog.SetLogLevel("error")
	// The client has no dial hook.
	resolve := func(via *proxy.Network) (primitive.NsResolver, error) {
		addr, err := via.Addr(nameServer)
		if err != nil {
			return nil, err
		}
		return primitive.NewPassthroughResolver([]string{addr}), via.Disguise(brokers...)
	}
	return faults.Client{
		NewSender: func(via *proxy.Network, topic string, _ int, _ *slog.Logger) (faults.Sender, error) {
			resolver, err := resolve(via)
			if err != nil {
				return faults.Sender{}, err
			}
			p, err := rocketmq.NewProducer(producer.WithNsResolver(resolver), producer.WithInstanceName(rand.Text()),
				producer.WithQueueSelector(producer.NewHashQueueSelector()))
			if err != nil {
				return faults.Sender{}, err
			}
			return faults.Sender{
				Send:  func(ctx context.Context, msgs ...orderly.Message) error { return sendRocketMQ(ctx, p, topic, msgs) },
				Close: func(context.Context) error { return p.Shutdown() },
			}, p.Start()
		},
		Consume: func(ctx context.Context, via *proxy.Network, topic string, _ int, group string, handle orderly.Handler) error {
			resolver, err := resolve(via)
			if err != nil {
				return err
			}
			return consumeRocketMQ(ctx, resolver, topic, group, handle)
		},
	}
}

// sendRocketMQ sends one by one, because a batch reaches the selector without its key.
func sendRocketMQ(ctx context.Context, p rocketmq.Producer, topic string, msgs []orderly.Message) error {
	for _, msg := range msgs {
		if err := persist(ctx, func() error {
			result, err := p.SendSync(ctx, primitive.NewMessage(topic, msg.Value).WithShardingKey(string(msg.Key)))
			if err == nil && result.Status != primitive.SendOK {
				err = fmt.Errorf("send status %d", result.Status)
			}
			return err
		}); err != nil {
			return err
		}
	}
	return nil
}

func consumeRocketMQ(ctx context.Context, resolver primitive.NsResolver, topic, group string, handle orderly.Handler) error {
	c, err := rocketmq.NewPushConsumer(consumer.WithNsResolver(resolver), consumer.WithInstance(rand.Text()),
		consumer.WithGroupName(group), consumer.WithConsumerModel(consumer.Clustering), consumer.WithConsumerOrder(true),
		consumer.WithConsumeFromWhere(consumer.ConsumeFromFirstOffset))
	if err != nil {
		return err
	}
	err = c.Subscribe(topic, consumer.MessageSelector{},
		func(ctx context.Context, msgs ...*primitive.MessageExt) (consumer.ConsumeResult, error) {
			for _, msg := range msgs {
				if err := handleOnce(ctx, handle, []byte(msg.GetShardingKey()), msg.Body); err != nil {
					if orderlyCtx, ok := primitive.GetOrderlyCtx(ctx); ok {
						orderlyCtx.SuspendCurrentQueueTimeMillis = int(retryPause.Milliseconds())
					}
					return consumer.SuspendCurrentQueueAMoment, err
				}
			}
			return consumer.ConsumeSuccess, nil
		})
	if err == nil {
		err = c.Start()
	}
	if err != nil {
		return err
	}
	<-ctx.Done()
	return c.Shutdown()
}
