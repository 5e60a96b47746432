package stock

import (
	"context"
	"errors"
	"log/slog"
	"time"

	kafkago "github.com/segmentio/kafka-go"

	"github.com/evenkeel/evenkeel/itest/internal/faults"
	"github.com/evenkeel/evenkeel/itest/proxy"
	"github.com/evenkeel/evenkeel/orderly"
)

// Kafka is kafka-go's Writer, hashing keys and waiting for all replicas, and a group Reader in a loop of fetch, handle
// and commit. The caller sets CreateTopic.
func Kafka(brokers []string, session time.Duration) faults.Client {
	return faults.Client{
		NewSender: func(via *proxy.Network, topic string, _ int, _ *slog.Logger) (faults.Sender, error) {
			writer := &kafkago.Writer{
				Addr: kafkago.TCP(brokers...), Topic: topic, Transport: &kafkago.Transport{Dial: via.Dial},
				Balancer: kafkago.Murmur2Balancer{}, RequiredAcks: kafkago.RequireAll, BatchTimeout: time.Millisecond,
			}
			return faults.Sender{
				Send:  func(ctx context.Context, msgs ...orderly.Message) error { return writeKafka(ctx, writer, msgs) },
				Close: func(context.Context) error { return writer.Close() },
			}, nil
		},
		Consume: func(ctx context.Context, via *proxy.Network, topic string, _ int, group string, handle orderly.Handler) error {
			reader := kafkago.NewReader(kafkago.ReaderConfig{
				Brokers: brokers, GroupID: group, Topic: topic, Dialer: &kafkago.Dialer{DialFunc: via.Dial, Timeout: 10 * time.Second},
				SessionTimeout: session, HeartbeatInterval: session / 6, MaxWait: 500 * time.Millisecond,
				// A commit for each message could not keep up.
				CommitInterval: 100 * time.Millisecond,
			})
			for ctx.Err() == nil {
				msg, err := reader.FetchMessage(ctx)
				if err == nil && persist(ctx, func() error { return handleOnce(ctx, handle, msg.Key, msg.Value) }) == nil {
					_ = reader.CommitMessages(context.WithoutCancel(ctx), msg) // It only queues the offset.
				}
			}
			return reader.Close()
		},
	}
}

func writeKafka(ctx context.Context, writer *kafkago.Writer, msgs []orderly.Message) error {
	var unsent []kafkago.Message
	for _, msg := range msgs {
		unsent = append(unsent, kafkago.Message{Key: msg.Key, Value: msg.Value})
	}
	return persist(ctx, func() error {
		err := writer.WriteMessages(ctx, unsent...)
		if each, ok := errors.AsType[kafkago.WriteErrors](err); ok {
			var failed []kafkago.Message
			for i, err := range each {
				if err != nil {
					failed = append(failed, unsent[i])
				}
			}
			unsent = failed
		}
		return err
	})
}
