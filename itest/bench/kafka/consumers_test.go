//go:build containers

package kafka_test

import (
	"context"
	"errors"
	"sync"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/orderly"
)

// consumer reads a topic from its start, in a new group, until ctx ends.
type consumer func(ctx context.Context, topic string, dial kafka.DialFunc, handle func(key, value []byte)) error

func evenkeel(ctx context.Context, topic string, dial kafka.DialFunc, handle func(key, value []byte)) error {
	source, err := kafka.NewSource(kafka.SourceConfig{Brokers: cluster.Addrs(), Group: newName(), Topics: []string{topic}, Dial: dial})
	if err != nil {
		return err
	}
	err = orderly.Consume(ctx, source, func(_ context.Context, m orderly.Message) error {
		handle(m.Key, m.Value)
		return nil
	}, orderly.ConsumerConfig{})
	return errors.Join(err, source.Close())
}

// franz is franz-go's plain poll loop.
func franz(opts ...kgo.Opt) consumer {
	return func(ctx context.Context, topic string, dial kafka.DialFunc, handle func(key, value []byte)) error {
		client, err := kgo.NewClient(append([]kgo.Opt{
			kgo.SeedBrokers(cluster.Addrs()...), kgo.Dialer(dial), kgo.ConsumerGroup(newName()), kgo.ConsumeTopics(topic),
		}, opts...)...)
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
			fetches.EachRecord(func(r *kgo.Record) {
				handle(r.Key, r.Value)
				r.Recycle()
			})
		}
	}
}

// pooledFranz reuses records and unpacked bytes, which a handler may then not keep, and takes larger fetches.
func pooledFranz() consumer {
	return franz(kgo.WithPools(new(pools)), kgo.FetchMaxPartitionBytes(4<<20), kgo.FetchMaxBytes(16<<20))
}

type pools struct{ records, bytes sync.Pool }

func (p *pools) GetRecords(int) []kgo.Record { return fromPool[kgo.Record](&p.records) }
func (p *pools) PutRecords(r []kgo.Record)   { p.records.Put(&r) }
func (p *pools) PutDecompressBytes(b []byte) { p.bytes.Put(&b) }

func (p *pools) GetDecompressBytes([]byte, kgo.CompressionCodecType) []byte {
	return fromPool[byte](&p.bytes)
}

func fromPool[T any](pool *sync.Pool) []T {
	if slice, ok := pool.Get().(*[]T); ok {
		return *slice
	}
	return nil
}
