package orderlytest

import (
	"context"
	"errors"
	"fmt"
)

// Network carries one request to the broker, and is how a test stages an outage. It calls deliver and returns nil, or
// it returns an error: without calling deliver if the request is lost, and after calling it if the answer is. It may
// also wait first, until ctx ends. It is called from many goroutines at once. A nil Network always works.
type Network func(ctx context.Context, deliver func()) error

// request runs serve under the broker's lock, by way of the network. After an error, serve may have run, or may yet.
func request[T any](ctx context.Context, b *Broker, via Network, serve func() T) (answer T, err error) {
	if via == nil {
		return locked(b, serve), nil
	}
	answers := make(chan T, 1)
	err = via(ctx, func() {
		select {
		case answers <- locked(b, serve):
		default:
		}
	})
	if err != nil {
		return answer, fmt.Errorf("orderlytest: reaching the broker: %w", err)
	}
	select {
	case answer = <-answers:
		return answer, nil
	default:
		return answer, errors.New("orderlytest: the Network returned nil without calling deliver")
	}
}

func locked[T any](b *Broker, f func() T) T {
	b.mu.Lock()
	defer b.mu.Unlock()
	return f()
}
