package orderlytest_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"testing"
	"testing/synctest"

	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/orderlytest"
)

func Example() {
	ctx := context.Background()
	broker := orderlytest.NewBroker("orders")
	producer, err := orderly.NewProducer(broker.NewSink(orderlytest.SinkConfig{}), orderly.ProducerConfig{})
	if err != nil {
		log.Fatal(err)
	}
	defer producer.Close(ctx)
	for _, event := range []string{"created", "paid"} {
		if err := producer.Send(ctx, orderly.Message{Topic: "orders", Key: []byte("7"), Value: []byte(event)}); err != nil {
			log.Fatal(err)
		}
	}

	source := broker.NewSource(orderlytest.SourceConfig{Group: "shop", Topics: []string{"orders"}, StopAtEnd: true})
	err = orderly.Consume(ctx, source, func(_ context.Context, msg orderly.Message) error {
		fmt.Printf("order %s %s\n", msg.Key, msg.Value)
		return nil
	}, orderly.ConsumerConfig{})
	fmt.Println(err)
	// Output:
	// order 7 created
	// order 7 paid
	// <nil>
}

// The manual shows this test.
func TestPaymentOutlastsAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) { // minutes of retries take no real time
		broker := orderlytest.NewBroker("orders")
		if err := broker.Append(orderly.Message{Topic: "orders", Key: []byte("7")}); err != nil {
			t.Fatal(err)
		}
		source := broker.NewSource(orderlytest.SourceConfig{Group: "shop", Topics: []string{"orders"}, StopAtEnd: true})
		err := orderly.Consume(t.Context(), source, func(_ context.Context, msg orderly.Message) error {
			if msg.Attempt < 30 {
				return errors.New("the bank is down")
			}
			return nil
		}, orderly.ConsumerConfig{Logger: slog.New(slog.DiscardHandler)})
		if err != nil || source.Attempts() != 30 {
			t.Errorf("%d attempts ended with %v", source.Attempts(), err)
		}
	})
}
