//go:build containers

package rocketmq_test

import (
	"context"
	"sync"
	"testing"

	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"

	"github.com/evenkeel/evenkeel/adapters/rocketmq"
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

// stockOptions are the quickest settings: the largest batches that the client allows.
func stockOptions(group string) []consumer.Option {
	return []consumer.Option{
		consumer.WithNameServer(broker.NameServers()), consumer.WithGroupName(group), consumer.WithInstance(uniqueName()),
		consumer.WithConsumeFromWhere(consumer.ConsumeFromFirstOffset),
		consumer.WithPullBatchSize(1024), consumer.WithConsumeMessageBatchMaxSize(1024),
	}
}

func (h handler) each(msgs []*primitive.MessageExt) {
	for _, msg := range msgs {
		h(msg.Queue.QueueId, []byte(msg.GetShardingKey()), msg.Body)
	}
}

func joinPush(b *testing.B, topic, group string, handle func([]*primitive.MessageExt)) func() {
	c, err := consumer.NewPushConsumer(append(stockOptions(group), consumer.WithConsumerOrder(true))...)
	must(b, err)
	must(b, c.Subscribe(topic, consumer.MessageSelector{}, func(_ context.Context, msgs ...*primitive.MessageExt) (consumer.ConsumeResult, error) {
		handle(msgs)
		return consumer.ConsumeSuccess, nil
	}))
	must(b, c.Start())
	return func() { must(b, c.Shutdown()) }
}

// joinStock is the orderly push consumer as it is normally used.
func joinStock(b *testing.B, topic, group string, handle handler) func() {
	return joinPush(b, topic, group, handle.each)
}

// joinPushByKey is the best that a user can build on the orderly push consumer: it runs the keys of each batch in
// parallel, with no limit on workers.
func joinPushByKey(b *testing.B, topic, group string, handle handler) func() {
	return joinPush(b, topic, group, func(msgs []*primitive.MessageExt) {
		byKey := map[string][]*primitive.MessageExt{}
		for _, msg := range msgs {
			byKey[msg.GetShardingKey()] = append(byKey[msg.GetShardingKey()], msg)
		}
		var running sync.WaitGroup
		for _, run := range byKey {
			running.Go(func() { handle.each(run) })
		}
		running.Wait()
	})
}
