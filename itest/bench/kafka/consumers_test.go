//go:build containers

package kafka_test

import (
	"context"
	"errors"
	"hash/maphash"
	"sync"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/orderly"
)

// consumer reads a topic from its start, in a new group, until ctx ends.
type consumer func(ctx context.Context, topic string, handle func(key, value []byte)) error

func evenkeel(workers int) consumer {
	return func(ctx context.Context, topic string, handle func(key, value []byte)) error {
		source, err := kafka.NewSource(kafka.SourceConfig{Brokers: cluster.Addrs(), Group: newName(), Topics: []string{topic}})
		if err != nil {
			return err
		}
		err = orderly.Consume(ctx, source, func(_ context.Context, m orderly.Message) error {
			handle(m.Key, m.Value)
			return nil
		}, orderly.ConsumerConfig{Workers: workers, Buffer: buffer})
		return errors.Join(err, source.Close())
	}
}

// read runs a Reader that is tuned for speed: large fetches, a long queue, and no commit per message.
func read(ctx context.Context, cfg kafkago.ReaderConfig, handle func(key, value []byte)) error {
	cfg.Brokers, cfg.MaxBytes, cfg.MaxWait, cfg.QueueCapacity = cluster.Addrs(), 10<<20, 500*time.Millisecond, buffer
	reader := kafkago.NewReader(cfg)
	for {
		msg, err := reader.FetchMessage(ctx)
		if ctx.Err() != nil {
			return reader.Close()
		} else if err != nil {
			return errors.Join(err, reader.Close())
		}
		handle(msg.Key, msg.Value)
	}
}

// plainReader commits nothing, which only favours it.
func plainReader(ctx context.Context, topic string, handle func(key, value []byte)) error {
	return read(ctx, kafkago.ReaderConfig{GroupID: newName(), Topic: topic}, handle)
}

func goroutinePerPartition(ctx context.Context, topic string, handle func(key, value []byte)) error {
	errs := make([]error, partitions)
	var readers sync.WaitGroup
	for partition := range partitions {
		readers.Go(func() { errs[partition] = read(ctx, kafkago.ReaderConfig{Topic: topic, Partition: partition}, handle) })
	}
	readers.Wait()
	return errors.Join(errs...)
}

func hashLanes(ctx context.Context, topic string, handle func(key, value []byte)) error {
	var running sync.WaitGroup
	defer running.Wait()
	lanes := make([]chan [2][]byte, workers)
	for i := range lanes {
		lanes[i] = make(chan [2][]byte, buffer/workers)
		defer close(lanes[i])
		running.Go(func() {
			for msg := range lanes[i] {
				handle(msg[0], msg[1])
			}
		})
	}
	seed := maphash.MakeSeed()
	return plainReader(ctx, topic, func(key, value []byte) { lanes[maphash.Bytes(seed, key)%workers] <- [2][]byte{key, value} })
}

func franz(ctx context.Context, topic string, handle func(key, value []byte)) error {
	client, err := kgo.NewClient(kgo.SeedBrokers(cluster.Addrs()...), kgo.ConsumerGroup(newName()), kgo.ConsumeTopics(topic))
	if err != nil {
		return err
	}
	defer client.Close()
	for {
		fetches := client.PollFetches(ctx)
		if ctx.Err() != nil {
			return nil
		} else if err := fetches.Err(); err != nil {
			return err
		}
		fetches.EachRecord(func(r *kgo.Record) { handle(r.Key, r.Value) })
	}
}
