//go:build containers && unix

package faults_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"testing"
	"time"

	"github.com/cenkalti/backoff/v5"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/internal/remoting"
	"github.com/evenkeel/evenkeel/itest"
	"github.com/evenkeel/evenkeel/itest/internal/faults"
	"github.com/evenkeel/evenkeel/itest/internal/harness"
)

func newKafkaAdmin(t *testing.T, cluster *itest.Kafka) kafkaAdmin {
	client, err := kgo.NewClient(kgo.SeedBrokers(cluster.Addrs()...))
	must(t, err)
	t.Cleanup(client.Close)
	return kafkaAdmin{client, cluster}
}

type kafkaAdmin struct {
	client  *kgo.Client
	cluster *itest.Kafka
}

// deleteTopic returns once no node knows the topic.
func (a kafkaAdmin) deleteTopic(ctx context.Context, topic string, _ int, _ string) error {
	req := kmsg.NewPtrDeleteTopicsRequest()
	req.TopicNames, req.Topics = []string{topic}, []kmsg.DeleteTopicsRequestTopic{{Topic: &topic}}
	resp, err := req.RequestWith(ctx, a.client)
	if err != nil {
		return err
	}
	if err := kerr.ErrorForCode(resp.Topics[0].ErrorCode); err != nil {
		return err
	}
	_, err = backoff.Retry(ctx, func() (bool, error) {
		for node := range a.cluster.Nodes() {
			req := kmsg.MetadataRequest{Topics: []kmsg.MetadataRequestTopic{{Topic: &topic}}}
			if resp, err := req.RequestWith(ctx, a.client.Broker(node)); err != nil || resp.Topics[0].ErrorCode == 0 {
				return false, errors.Join(errors.New("the topic may still exist"), err)
			}
		}
		return true, nil
	}, backoff.WithBackOff(backoff.NewConstantBackOff(50*time.Millisecond)), backoff.WithMaxElapsedTime(time.Minute))
	return err
}

// awaitUse returns once the last partition has a message.
func (a kafkaAdmin) awaitUse(ctx context.Context, topic string, partitions int) error {
	reader, err := kgo.NewClient(kgo.SeedBrokers(a.cluster.Addrs()...), kgo.MetadataMinAge(100*time.Millisecond), kgo.MetadataMaxAge(time.Second),
		kgo.ConsumePartitions(map[string]map[int32]kgo.Offset{topic: {int32(partitions - 1): kgo.NewOffset().AtStart()}}))
	if err != nil {
		return err
	}
	defer reader.Close()
	for ctx.Err() == nil {
		if reader.PollFetches(ctx).NumRecords() > 0 {
			return nil
		}
	}
	return context.Cause(ctx)
}

// rocketMQGrowth adds a queue to each broker.
func rocketMQGrowth(cluster *itest.RocketMQ) *faults.Growth {
	awaitUse := func(ctx context.Context, topic string, queues int) error {
		dialer := remoting.Dialer{Timeout: time.Minute, Connect: new(net.Dialer).DialContext}
		conn, err := dialer.Dial(ctx, cluster.BrokerAddrs()[0])
		if err != nil {
			return err
		}
		defer conn.Close()
		last := remoting.Queue{Topic: topic, BrokerName: rocketMQBrokers[0], ID: queues/len(rocketMQBrokers) - 1}
		for {
			if end, err := conn.EndOffset(ctx, last); err != nil || end > 0 {
				return errors.Join(err, context.Cause(ctx))
			}
			time.Sleep(100 * time.Millisecond)
		}
	}
	return &faults.Growth{Step: len(rocketMQBrokers), Grow: harness.RocketMQ(cluster, rocketMQLock).GrowTopic, AwaitUse: awaitUse}
}

// rabbitMQDeletion deletes a topic's exchange and shards as an operator would, since rabbit.Delete refuses a group with members.
func rabbitMQDeletion(broker *itest.RabbitMQ) func(context.Context, string, int, string) error {
	return func(_ context.Context, topic string, shards int, group string) error {
		conn, err := amqp.Dial(broker.URL())
		if err != nil {
			return err
		}
		defer conn.Close()
		ch, err := conn.Channel()
		if err != nil {
			return err
		}
		for shard := range shards {
			name := fmt.Sprintf("evenkeel:shard:%s:%s:%d", topic, group, shard)
			// Deleting a queue that does not exist would succeed.
			if _, err := ch.QueueDeclarePassive(name, true, false, false, false, nil); err != nil {
				return err
			}
			if _, err := ch.QueueDelete(name, false, false, false); err != nil {
				return err
			}
		}
		return ch.ExchangeDelete("evenkeel:topic:"+topic, false, false)
	}
}
