package orderly_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/evenkeel/evenkeel/core/dedup"
	"github.com/evenkeel/evenkeel/orderly"
)

func ExampleLatestConfig() {
	var source orderly.Source // from any adapter's NewSource
	push := func(_ context.Context, msg orderly.Message) error {
		fmt.Printf("%s is now %s\n", msg.Key, msg.Value)
		return nil
	}
	err := orderly.Consume(context.Background(), source, push, orderly.ConsumerConfig{
		Latest: &orderly.LatestConfig{Quiet: 100 * time.Millisecond, Damping: &dedup.Damping{}},
	})
	if err != nil {
		log.Fatal(err)
	}
}
