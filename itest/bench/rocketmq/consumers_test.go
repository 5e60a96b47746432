//go:build containers

package rocketmq_test

import (
	"context"
	"testing"

	"github.com/apache/rocketmq-client-go/v2/primitive"

	"github.com/evenkeel/evenkeel/adapters/rocketmq"
	"github.com/evenkeel/evenkeel/itest/bench/internal/peer"
	"github.com/evenkeel/evenkeel/orderly"
)

// handler is the work for one message, whichever client has read it.
type handler func(queue int, key, value []byte)

// joiner starts one member of a group.
type joiner func(b *testing.B, topic, group string, handle handler) (stop func())

func joinOurs(b *testing.B, topic, group string, handle handler) func() {
	source, err := rocketmq.NewSource(rocketmq.SourceConfig{NameServers: broker.NameServers(), Group: group, Topics: []string{topic}})
	must(b, err)
	return consume(b, source, handle)
}

func consume(b *testing.B, source *rocketmq.Source, handle handler) (stop func()) {
	result := make(chan error, 1)
	go func() {
		result <- orderly.Consume(b.Context(), source, func(_ context.Context, msg orderly.Message) error {
			handle(msg.Origin.Queue, msg.Key, msg.Value)
			return nil
		}, orderly.ConsumerConfig{})
	}()
	return func() {
		must(b, source.Close())
		must(b, <-result)
	}
}

func (h handler) each(msgs []*primitive.MessageExt) {
	for _, msg := range msgs {
		h(msg.Queue.QueueId, []byte(msg.GetShardingKey()), msg.Body)
	}
}

func joinPush(b *testing.B, topic, group string, handle func([]*primitive.MessageExt)) func() {
	stop, err := peer.RocketMQ{NameServers: broker.NameServers(), Topic: topic}.Join(group, peer.LargestBatch, handle)
	must(b, err)
	return func() { must(b, stop()) }
}

// joinStock is the orderly push consumer as it is normally used.
func joinStock(b *testing.B, topic, group string, handle handler) func() {
	return joinPush(b, topic, group, handle.each)
}

func joinPushByKey(b *testing.B, topic, group string, handle handler) func() {
	return joinPush(b, topic, group, peer.SplitByKey(handle.each))
}
