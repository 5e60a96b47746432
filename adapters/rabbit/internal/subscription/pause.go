package subscription

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/topology"
	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// awaitResume returns once the queue is not paused, or ctx has ended. Subscribing during a pause would cost each held
// message a delivery at every ack timeout. It serves a lease with no messages, whose second Fetch shows that the host
// wants some.
func (s *Subscription) awaitResume(ctx context.Context) {
	var counting sync.WaitGroup
	defer counting.Wait()
	paused, resume := context.WithCancel(ctx)
	defer resume()

	var unread atomic.Int64
	unread.Store(s.unread())
	counting.Go(func() {
		for s.spec.Queue.Countable && retry.Sleep(paused, time.Second) {
			if state, err := topology.Count(paused, s.conn, s.spec.Queue.Name); err == nil {
				unread.Store(int64(state.Messages))
			}
		}
	})
	fetched := false
	s.host.Serve(driver.Lease{
		Queue: s.spec.As, Revoked: paused.Done(), Extras: driver.Extras{Unread: unread.Load},
		Fetch: func(ctx context.Context) (driver.Fetched, error) {
			if fetched {
				resume()
				<-ctx.Done()
			}
			fetched = true
			return driver.Fetched{}, ctx.Err()
		},
		Save: func(context.Context, driver.Progress) error { return nil },
	})
}
