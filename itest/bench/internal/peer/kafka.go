package peer

import (
	"context"
	"errors"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/orderly"
)

// Kafka is a topic, for franz-go. Its consumers read it from the start, in a new group, until their context ends.
type Kafka struct {
	Brokers    []string
	Topic      string
	Partitions int
	// Dial, if set, makes the consumers' connections.
	Dial kafka.DialFunc
}

// Sender is the idempotent producer with acks=all, and as large a buffer as an orderly.Producer has.
func (k Kafka) Sender(ctx context.Context, codec kgo.CompressionCodec, linger time.Duration) (Sender, error) {
	client, err := kgo.NewClient(kgo.SeedBrokers(k.Brokers...), kgo.ProducerBatchCompression(codec), kgo.ProducerLinger(linger),
		kgo.MaxBufferedRecords(1<<16), kgo.MaxBufferedBytes(64<<20), kgo.ProducerBatchMaxBytes(1<<20))
	record := func(m orderly.Message) *kgo.Record { return &kgo.Record{Topic: m.Topic, Key: m.Key, Value: m.Value} }
	var failure FirstError
	note := func(_ *kgo.Record, err error) { failure.Note(err) }
	return Sender{
		Async: func(m orderly.Message) error {
			client.Produce(ctx, record(m), note)
			return nil
		},
		Blocking: func(m orderly.Message) error { return client.ProduceSync(ctx, record(m)).FirstErr() },
		Close: func() error {
			defer client.Close()
			return errors.Join(client.Flush(ctx), failure.Err())
		},
	}, err
}

func (k Kafka) join(opts ...kgo.Opt) (*kgo.Client, error) {
	if k.Dial != nil {
		opts = append(opts, kgo.Dialer(k.Dial))
	}
	return kgo.NewClient(append(opts, kgo.SeedBrokers(k.Brokers...), kgo.ConsumerGroup(NewName()), kgo.ConsumeTopics(k.Topic))...)
}

// poll passes on what the client reads, up to limit records at a time, until ctx ends.
func poll(ctx context.Context, client *kgo.Client, limit int, visit func(kgo.Fetches)) error {
	for {
		fetches := client.PollRecords(ctx, limit)
		if ctx.Err() != nil {
			return nil
		} else if err := fetches.Err(); err != nil {
			return err
		}
		visit(fetches)
	}
}

// PollLoop handles each poll in one call, with one goroutine. A limit of 0 takes all that has been fetched.
func (k Kafka) PollLoop(ctx context.Context, limit int, handle func([]*kgo.Record)) error {
	client, err := k.join()
	if err != nil {
		return err
	}
	defer client.Close()
	var records []*kgo.Record
	return poll(ctx, client, limit, func(fetches kgo.Fetches) {
		records = records[:0]
		fetches.EachPartition(func(p kgo.FetchTopicPartition) { records = append(records, p.Records...) })
		if len(records) > 0 {
			handle(records)
		}
	})
}
