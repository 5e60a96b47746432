package telemetry_test

import (
	"context"
	"log"

	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/telemetry"
)

// In a program these come from an adapter.
var (
	source   orderly.Source
	producer *orderly.Producer
	handle   orderly.Handler
)

func Example() {
	ctx := context.Background()
	instruments, err := telemetry.New(telemetry.Config{System: "kafka", Group: "shop"})
	if err != nil {
		log.Fatal(err)
	}
	err = instruments.Producer(producer).Send(ctx, orderly.Message{Topic: "orders", Key: []byte("7")})
	if err != nil {
		log.Fatal(err)
	}
	err = orderly.Consume(ctx, source, instruments.Handler(handle), orderly.ConsumerConfig{})
	log.Println(err)
}
