// Command program is a sender or a member of a group, written from the released docs. The tests build it twice: with
// the release, and with today's code. The end of its standard input stops it cleanly.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"strconv"
	"time"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/adapters/rabbit"
	"github.com/evenkeel/evenkeel/adapters/rocketmq"
	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/orderly"
)

var (
	role    = flag.String("role", "", "declare, send or consume")
	broker  = flag.String("broker", "", "Kafka, RocketMQ or RabbitMQ")
	addr    = flag.String("addr", "", "the broker's address")
	topic   = flag.String("topic", "", "the topic, and the group")
	queues  = flag.Int("queues", 0, "the topic's queues")
	keys    = flag.Int("keys", 0, "a sender sends rounds of one message for each key")
	round   = flag.Uint64("round", 0, "the last round that was sent before; a sender prints its own last")
	journal = flag.String("journal", "", "where a member records its calls")
	owner   = flag.Int("owner", 0, "the member's number there")
	stuck   = flag.String("stuck", "", "a key that always fails")
)

func main() {
	flag.Parse()
	ctx, stop := context.WithCancel(context.Background())
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		stop()
	}()
	if err := map[string]func(context.Context) error{"declare": declare, "send": send, "consume": consume}[*role](ctx); err != nil {
		log.Fatal(err)
	}
}

func declare(ctx context.Context) error {
	return rabbit.Declare(context.WithoutCancel(ctx), rabbit.DeclareConfig{
		Brokers: []string{*addr}, Group: *topic, Topics: []string{*topic}, Topology: rabbit.Topology{Shards: *queues},
	})
}

func send(stopping context.Context) (err error) {
	var sink interface {
		orderly.Sink
		io.Closer
	}
	switch addrs := []string{*addr}; *broker {
	case "Kafka":
		sink, err = kafka.NewSink(kafka.SinkConfig{Brokers: addrs})
	case "RocketMQ":
		sink, err = rocketmq.NewSink(rocketmq.SinkConfig{NameServers: addrs, Layout: rocketmq.Layout{"broker-a": *queues}})
	default:
		sink, err = rabbit.NewSink(rabbit.SinkConfig{Brokers: addrs})
	}
	if err != nil {
		return err
	}
	producer, err := orderly.NewProducer(sink, orderly.ProducerConfig{})
	if err != nil {
		return err
	}
	ctx := context.Background()
	for ; err == nil && stopping.Err() == nil; time.Sleep(100 * time.Millisecond) {
		*round++
		msgs := make([]orderly.Message, *keys)
		for key := range msgs {
			msgs[key] = orderly.Message{Topic: *topic, Key: []byte(strconv.Itoa(key)), Value: ordercheck.Stamp(*round, 100)}
		}
		err = producer.Send(ctx, msgs...)
	}
	fmt.Print(*round)
	return errors.Join(err, producer.Close(ctx), sink.Close())
}

func consume(ctx context.Context) error {
	calls, err := ordercheck.OpenJournal(*journal)
	if err != nil {
		return err
	}
	var source interface {
		orderly.Source
		io.Closer
	}
	switch addrs, topics := []string{*addr}, []string{*topic}; *broker {
	case "Kafka":
		source, err = kafka.NewSource(kafka.SourceConfig{Brokers: addrs, Group: *topic, Topics: topics})
	case "RocketMQ":
		source, err = rocketmq.NewSource(rocketmq.SourceConfig{NameServers: addrs, Group: *topic, Topics: topics})
	default:
		source, err = rabbit.NewSource(rabbit.SourceConfig{Brokers: addrs, Group: *topic, Topics: topics, WarmUp: 500 * time.Millisecond})
	}
	if err != nil {
		return err
	}
	record := func(step ordercheck.Step, msg orderly.Message) {
		if err := calls.Record(ordercheck.Event{Step: step, Owner: *owner, Key: string(msg.Key), Seq: ordercheck.Seq(msg.Value)}); err != nil {
			log.Fatal(err)
		}
	}
	return errors.Join(orderly.Consume(ctx, source, func(_ context.Context, msg orderly.Message) error {
		record(ordercheck.Began, msg)
		if string(msg.Key) == *stuck {
			record(ordercheck.Failed, msg)
			return errors.New("failing on purpose")
		}
		// Uneven times leave gaps among the finished messages.
		time.Sleep(time.Duration(msg.Origin.Offset%5*10) * time.Millisecond)
		record(ordercheck.Succeeded, msg)
		return nil
	}, orderly.ConsumerConfig{}), source.Close())
}
