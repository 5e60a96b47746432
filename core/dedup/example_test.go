package dedup_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/evenkeel/evenkeel/core/dedup"
)

func Example() {
	ctx := context.Background()
	queue, err := dedup.New[string, string](dedup.Config{Pace: time.Second, Damping: &dedup.Damping{}})
	if err != nil {
		log.Fatal(err)
	}
	for _, change := range [][2]string{{"shop", "down"}, {"mail", "down"}, {"shop", "up"}} {
		if err := queue.Add(ctx, change[0], change[1]); err != nil {
			log.Fatal(err)
		}
	}
	queue.Close()
	err = queue.Run(ctx, func(_ context.Context, app, state string) error {
		fmt.Println(app, "is", state)
		return nil
	})
	if err != nil {
		log.Fatal(err)
	}
	// Output:
	// shop is up
	// mail is down
}

func ExampleNewMerging() {
	ctx := context.Background()
	views, err := dedup.NewMerging[string](dedup.Config{Quiet: time.Second}, func(older, newer int) int { return older + newer })
	if err != nil {
		log.Fatal(err)
	}
	for range 3 {
		if err := views.Add(ctx, "/home", 1); err != nil {
			log.Fatal(err)
		}
	}
	views.Close()
	err = views.Run(ctx, func(_ context.Context, page string, n int) error {
		fmt.Println(page, n)
		return nil
	})
	if err != nil {
		log.Fatal(err)
	}
	// Output: /home 3
}
