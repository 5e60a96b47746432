package rocketmq_test

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"os"
	"os/signal"

	"github.com/apache/rocketmq-client-go/v2/primitive"

	"github.com/evenkeel/evenkeel/adapters/rocketmq"
	"github.com/evenkeel/evenkeel/orderly"
)

func ExampleNewAdmin() {
	create := func(ctx context.Context) error {
		admin, err := rocketmq.NewAdmin(rocketmq.AdminConfig{NameServers: []string{"localhost:9876"}})
		if err != nil {
			return err
		}
		defer admin.Close()
		return admin.CreateTopic(ctx, "orders", rocketmq.Layout{"broker-a": 4, "broker-b": 4})
	}
	fmt.Println(create(context.Background()))
}

func ExampleNewSink() {
	send := func(ctx context.Context) error {
		sink, err := rocketmq.NewSink(rocketmq.SinkConfig{
			NameServers: []string{"localhost:9876"},
			Layout:      rocketmq.Layout{"broker-a": 4, "broker-b": 4},
		})
		if err != nil {
			return err
		}
		defer sink.Close()
		producer, err := orderly.NewProducer(sink, orderly.ProducerConfig{})
		if err != nil {
			return err
		}
		err = producer.Send(ctx, orderly.Message{
			Topic:   "orders",
			Key:     []byte("order-7"),
			Value:   []byte("19.90"),
			Headers: []orderly.Header{{Key: rocketmq.HeaderTag, Value: []byte("paid")}},
		})
		return errors.Join(err, producer.Close(ctx))
	}
	fmt.Println(send(context.Background()))
}

func ExampleNewSource() {
	consume := func(ctx context.Context) error {
		source, err := rocketmq.NewSource(rocketmq.SourceConfig{
			NameServers: []string{"localhost:9876"},
			Group:       "billing",
			Topics:      []string{"orders"},
			Tags:        map[string]string{"orders": "paid || refunded"},
		})
		if err != nil {
			return err
		}
		defer source.Close()
		return orderly.Consume(ctx, source, func(_ context.Context, msg orderly.Message) error {
			fmt.Printf("%s: %s\n", msg.Key, msg.Value)
			return nil
		}, orderly.ConsumerConfig{})
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	fmt.Println(consume(ctx))
}

func ExampleClientConfig() {
	client := rocketmq.ClientConfig{
		Namespace:   "shop",
		Credentials: primitive.Credentials{AccessKey: os.Getenv("ACCESS_KEY"), SecretKey: os.Getenv("SECRET_KEY")},
		TLS:         &tls.Config{ServerName: "rocketmq.example.com"},
	}
	_, err := rocketmq.NewSource(rocketmq.SourceConfig{
		NameServers: []string{"localhost:9876"}, Client: client, Group: "billing", Topics: []string{"orders"},
	})
	fmt.Println(err)
}
