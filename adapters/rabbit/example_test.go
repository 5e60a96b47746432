package rabbit_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit"
	"github.com/evenkeel/evenkeel/orderly"
)

var ctx = context.Background()

func process(body []byte) error {
	_, err := fmt.Printf("%s\n", body)
	return err
}

func ExampleQueueSource() {
	source, err := rabbit.NewQueueSource(rabbit.QueueSourceConfig{
		Brokers: []string{"amqp://guest:guest@localhost:5672/"},
		Queues:  []string{"orders"},
		Key:     rabbit.KeyFromHeader("order-id"), // the routing key by default
	})
	if err != nil {
		log.Fatal(err)
	}
	defer source.Close()
	err = orderly.Consume(ctx, source, func(_ context.Context, msg orderly.Message) error {
		if d, _ := rabbit.Delivery(msg); d.ContentType != "application/json" {
			return orderly.Permanent(errors.New("not JSON"))
		}
		return process(msg.Value)
	}, orderly.ConsumerConfig{DeadLetter: rabbit.Reject})
	if err != nil {
		log.Print(err)
	}
}

func ExampleConsume() {
	conn, err := amqp.Dial("amqp://guest:guest@localhost:5672/")
	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close()

	err = rabbit.Consume(ctx, conn, "jobs", func(_ context.Context, d amqp.Delivery) error {
		return process(d.Body) // nil acks; an error is retried
	})
	if err != nil {
		log.Print(err)
	}
}

func ExampleWorkQueue() {
	queue, err := rabbit.NewWorkQueue(rabbit.WorkQueueConfig{
		Brokers: []string{"amqps://app:secret@one.example/", "amqps://app:secret@two.example/"},
		Queue:   "jobs",
		Declare: rabbit.Quorum,
	})
	if err != nil {
		log.Fatal(err)
	}
	defer queue.Close()

	err = orderly.Consume(ctx, queue, func(_ context.Context, msg orderly.Message) error {
		return process(msg.Value)
	}, orderly.ConsumerConfig{Order: orderly.Unordered, Workers: 8})
	if err != nil {
		log.Print(err)
	}
}

func ExampleSink() {
	brokers := []string{"amqp://guest:guest@localhost:5672/"}
	err := rabbit.Declare(ctx, rabbit.DeclareConfig{Brokers: brokers, Group: "billing", Topics: []string{"orders"}})
	if err != nil {
		log.Fatal(err)
	}

	sink, err := rabbit.NewSink(rabbit.SinkConfig{Brokers: brokers})
	if err != nil {
		log.Fatal(err)
	}
	defer sink.Close()
	producer, err := orderly.NewProducer(sink, orderly.ProducerConfig{})
	if err != nil {
		log.Print(err)
		return
	}
	defer producer.Close(ctx)

	err = producer.Send(ctx, orderly.Message{Topic: "orders", Key: []byte("order-1"), Value: []byte("created")})
	if err != nil {
		log.Print(err)
	}
}

func ExampleSource() {
	brokers := []string{"amqp://guest:guest@localhost:5672/"}
	source, err := rabbit.NewSource(rabbit.SourceConfig{Brokers: brokers, Group: "billing", Topics: []string{"orders"}})
	if err != nil {
		log.Fatal(err)
	}
	defer source.Close()

	err = orderly.Consume(ctx, source, func(_ context.Context, msg orderly.Message) error {
		return process(msg.Value)
	}, orderly.ConsumerConfig{})
	if err != nil {
		log.Print(err)
	}
}
