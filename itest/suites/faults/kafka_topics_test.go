//go:build containers && unix

package faults_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/cenkalti/backoff/v5"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/itest"
)

func kafkaTopicFaults(t *testing.T, cluster *itest.Kafka) (func(context.Context, string) error, func(context.Context, string, int) error) {
	client, err := kgo.NewClient(kgo.SeedBrokers(cluster.Addrs()...))
	must(t, err)
	t.Cleanup(client.Close)
	return kafkaAdmin{client, cluster}.deleteTopic, kafkaAdmin{client, cluster}.growTopic
}

type kafkaAdmin struct {
	client  *kgo.Client
	cluster *itest.Kafka
}

// deleteTopic returns once no node knows the topic.
func (a kafkaAdmin) deleteTopic(ctx context.Context, topic string) error {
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

// growTopic returns once the last partition has a message.
func (a kafkaAdmin) growTopic(ctx context.Context, topic string, partitions int) error {
	if err := a.cluster.GrowTopic(ctx, topic, partitions); err != nil {
		return err
	}
	reader, err := kgo.NewClient(kgo.SeedBrokers(a.cluster.Addrs()...), kgo.MetadataMinAge(100*time.Millisecond), kgo.MetadataMaxAge(time.Second),
		kgo.ConsumePartitions(map[string]map[int32]kgo.Offset{topic: {int32(partitions - 1): kgo.NewOffset().AtStart()}}))
	if err != nil {
		return err
	}
	defer reader.Close()
	ctx, cancel := context.WithTimeoutCause(ctx, 2*time.Minute, errors.New("nothing was sent to the new partition"))
	defer cancel()
	for ctx.Err() == nil {
		if reader.PollFetches(ctx).NumRecords() > 0 {
			return nil
		}
	}
	return context.Cause(ctx)
}
