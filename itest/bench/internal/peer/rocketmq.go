package peer

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync"
	"time"

	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"

	"github.com/evenkeel/evenkeel/core/route"
	"github.com/evenkeel/evenkeel/orderly"
)

// LargestBatch is the most messages that rocketmq-client-go pulls, or gives to a handler, at once.
const LargestBatch = 1024

// RocketMQ is a topic, for rocketmq-client-go. Broker and Queues are for sending.
type RocketMQ struct {
	NameServers   []string
	Topic, Broker string
	Queues        int
}

// Join starts the orderly push consumer, from the topic's first message.
func (r RocketMQ) Join(group string, batchSize int, handle func([]*primitive.MessageExt)) (stop func() error, err error) {
	c, err := consumer.NewPushConsumer(
		consumer.WithNameServer(r.NameServers), consumer.WithGroupName(group), consumer.WithInstance(NewName()),
		consumer.WithConsumeFromWhere(consumer.ConsumeFromFirstOffset), consumer.WithConsumerOrder(true),
		consumer.WithPullBatchSize(LargestBatch), consumer.WithConsumeMessageBatchMaxSize(batchSize))
	if err != nil {
		return nil, err
	}
	err = c.Subscribe(r.Topic, consumer.MessageSelector{}, func(_ context.Context, msgs ...*primitive.MessageExt) (consumer.ConsumeResult, error) {
		handle(msgs)
		return consumer.ConsumeSuccess, nil
	})
	return c.Shutdown, errors.Join(err, c.Start())
}

// Push is Join until ctx ends.
func (r RocketMQ) Push(ctx context.Context, group string, batchSize int, handle func([]*primitive.MessageExt)) error {
	stop, err := r.Join(group, batchSize, handle)
	if err != nil {
		return err
	}
	<-ctx.Done()
	return stop()
}

// SplitByKey runs the keys of each batch in parallel, with no limit on workers.
func SplitByKey(handle func([]*primitive.MessageExt)) func([]*primitive.MessageExt) {
	return func(msgs []*primitive.MessageExt) {
		byKey := map[string][]*primitive.MessageExt{}
		for _, msg := range msgs {
			byKey[msg.GetShardingKey()] = append(byKey[msg.GetShardingKey()], msg)
		}
		var running sync.WaitGroup
		for _, run := range byKey {
			running.Go(func() { handle(run) })
		}
		running.Wait()
	}
}

// pending is a message on its way to its queue's goroutine.
type pending struct {
	msg  *primitive.Message
	done chan error // nil if nobody waits
}

// Sender has a goroutine for each queue, which sends all that has gathered as one batch and waits for it. Its messages
// have no id, so a retry's copies could not be recognised. With compress it sends them singly, since the client
// compresses no batch.
func (r RocketMQ) Sender(compress bool) (Sender, error) {
	const buffer, leastBuffer = 16384, 64
	compressFrom, batchSize := math.MaxInt32, 4096
	if compress {
		compressFrom, batchSize = 4096, 1
	}
	p, err := producer.NewDefaultProducer(producer.WithNameServer(r.NameServers), producer.WithInstanceName(NewName()),
		producer.WithQueueSelector(producer.NewManualQueueSelector()), producer.WithSendMsgTimeout(time.Minute),
		producer.WithCompressMsgBodyOverHowmuch(compressFrom))
	if err != nil {
		return Sender{}, err
	}
	var failure FirstError
	store := func(batch []*primitive.Message) error {
		result, err := p.SendSync(context.Background(), batch...)
		if err == nil && result.Status != primitive.SendOK {
			err = fmt.Errorf("the broker answered %v", result)
		}
		failure.Note(err)
		return err
	}
	lanes, targets := make([]chan pending, r.Queues), make([]primitive.MessageQueue, r.Queues)
	var running sync.WaitGroup
	for i := range lanes {
		lanes[i], targets[i] = make(chan pending, max(buffer/r.Queues, leastBuffer)), primitive.MessageQueue{Topic: r.Topic, BrokerName: r.Broker, QueueId: i}
		running.Go(func() { sendBatches(lanes[i], batchSize, store) })
	}
	push := func(m orderly.Message, done chan error) error {
		queue, err := route.JavaHash(m.Key, r.Queues)
		msg := primitive.NewMessage(r.Topic, m.Value).WithShardingKey(string(m.Key))
		msg.Queue = &targets[queue]
		lanes[queue] <- pending{msg, done}
		return err
	}
	return Sender{
		Async: func(m orderly.Message) error { return push(m, nil) },
		Blocking: func(m orderly.Message) error {
			done := make(chan error, 1)
			return errors.Join(push(m, done), <-done)
		},
		Close: func() error {
			for _, lane := range lanes {
				close(lane)
			}
			running.Wait()
			return errors.Join(failure.Err(), p.Shutdown())
		},
	}, p.Start()
}

func sendBatches(lane chan pending, batchSize int, store func([]*primitive.Message) error) {
	const fullBytes = 2 << 20 // with one more message, a batch is still within the broker's 4 MiB
	var batch []*primitive.Message
	var waiting []chan error
	bytes := 0
	for next := range lane {
		if batch, bytes = append(batch, next.msg), bytes+len(next.msg.Body); next.done != nil {
			waiting = append(waiting, next.done)
		}
		if len(lane) > 0 && len(batch) < batchSize && bytes < fullBytes {
			continue
		}
		err := store(batch)
		for _, done := range waiting {
			done <- err
		}
		batch, waiting, bytes = batch[:0], waiting[:0], 0
	}
}
