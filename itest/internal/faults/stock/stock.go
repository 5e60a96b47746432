// Package stock holds the usual recipe for ordered, at-least-once messaging with each broker's stock client, so that
// the fault suite can try it beside package orderly. Each recipe gets the client's safest settings, a send that is
// tried until it succeeds, and a handler that is retried in place, panics included.
package stock

import (
	"context"
	"fmt"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/evenkeel/evenkeel/orderly"
)

const retryPause = 100 * time.Millisecond

// persist tries until it succeeds or ctx ends.
func persist(ctx context.Context, try func() error) error {
	_, err := backoff.Retry(ctx, func() (struct{}, error) { return struct{}{}, try() },
		backoff.WithBackOff(backoff.NewConstantBackOff(retryPause)), backoff.WithMaxElapsedTime(0))
	return err
}

func handleOnce(ctx context.Context, handle orderly.Handler, key, value []byte) (err error) {
	defer func() {
		if value := recover(); value != nil {
			err = fmt.Errorf("panic: %v", value)
		}
	}()
	return handle(ctx, orderly.Message{Key: key, Value: value})
}
