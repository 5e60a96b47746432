// Command hello shows the least that it takes to send and consume in order. It sends three steps of one order to the
// Kafka topic "orders", which must exist, and prints what it then reads. It is the README's program.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/orderly"
)

func main() {
	addr := flag.String("brokers", "localhost:9092", "Kafka brokers, separated by commas")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	brokers := []string{*addr}

	sink, err := kafka.NewSink(kafka.SinkConfig{Brokers: brokers})
	check(err)
	defer sink.Close()
	producer, err := orderly.NewProducer(sink, orderly.ProducerConfig{})
	check(err)
	for _, step := range []string{"created", "paid", "shipped"} {
		check(producer.Send(ctx, orderly.Message{Topic: "orders", Key: []byte("order-1"), Value: []byte(step)}))
	}
	check(producer.Close(ctx))

	source, err := kafka.NewSource(kafka.SourceConfig{Brokers: brokers, Group: "shop", Topics: []string{"orders"}})
	check(err)
	defer source.Close()
	// Up to 256 keys at once, each in order, until Ctrl-C.
	check(orderly.Consume(ctx, source, func(_ context.Context, msg orderly.Message) error {
		fmt.Printf("%s %s\n", msg.Key, msg.Value)
		return nil
	}, orderly.ConsumerConfig{}))
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
