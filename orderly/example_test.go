package orderly_test

import (
	"context"
	"errors"
	"log"
	"time"

	"github.com/evenkeel/evenkeel/orderly"
)

// In a program these come from an adapter.
var (
	source   orderly.Source
	producer *orderly.Producer
	handle   orderly.Handler
)

func ExampleProducer_DeadLetter() {
	ctx := context.Background()
	err := orderly.Consume(ctx, source, handle, orderly.ConsumerConfig{
		HandlerTimeout: 5 * time.Second,
		MaxAttempts:    10,
		DeadLetter:     producer.DeadLetter("orders-dead"),
	})
	log.Println(err)
}

func ExampleSendError() {
	ctx, msgs := context.Background(), []orderly.Message{{Topic: "orders", Key: []byte("7"), Value: []byte("paid")}}
	if failure, ok := errors.AsType[*orderly.SendError](producer.Send(ctx, msgs...)); ok {
		for i, result := range failure.Results {
			log.Printf("%s: %v (%v)", msgs[i].Key, result.Outcome, result.Err)
		}
	}
}

func ExampleMonitor() {
	ctx := context.Background()
	var monitor orderly.Monitor
	go func() {
		for range time.Tick(time.Minute) {
			for _, queue := range monitor.Snapshot() {
				if oldest := queue.Oldest; oldest != nil && oldest.Age > time.Minute {
					log.Printf("%v waits for key %q: %v", queue.Queue, oldest.Key, oldest.Err)
				}
			}
		}
	}()
	err := orderly.Consume(ctx, source, handle, orderly.ConsumerConfig{Monitor: &monitor})
	log.Println(err)
}
