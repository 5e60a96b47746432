package conformance

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/orderly"
)

// slowCall holds up the first call of a handler for the message with a given number.
type slowCall struct {
	seq      uint64
	released <-chan struct{}
	release  func()

	started atomic.Bool
	// owner and ctx are the call's, once inside is true.
	inside, returned atomic.Bool
	owner            *member
	ctx              context.Context
}

func (t *trial) slowCall(seq uint64) *slowCall {
	s := &slowCall{seq: seq}
	s.released, s.release = t.gate()
	return s
}

func (s *slowCall) work(ctx context.Context, m *member, msg orderly.Message) error {
	if ordercheck.Seq(msg.Value) == s.seq && s.started.CompareAndSwap(false, true) {
		s.owner, s.ctx = m, ctx
		s.inside.Store(true)
		<-s.released
		s.returned.Store(true)
	}
	return nil
}

// pastTheSession is how long a case watches a member stay in its group while it handles nothing new.
func (t *trial) pastTheSession() time.Duration { return min(t.Session*3/2, 15*time.Second) }

func stopWaitsForSlowHandler(t *trial) {
	keys := someKeys(1)
	slow := t.slowCall(3)
	patient := role{work: slow.work, shortSession: true, cfg: orderly.ConsumerConfig{DrainTimeout: 45 * time.Second}}
	first := t.join(patient)
	t.send(keys, 1)
	t.awaitAll()
	second := t.join(patient)
	t.send(keys, 5)
	t.await("the slow handler to start", slow.inside.Load)

	slow.owner.cancel()
	// The owner has to stay in the group for all this time.
	if t.within(t.pastTheSession(), func() bool {
		return slow.ctx.Err() != nil || slow.owner.finished.Load()
	}) {
		t.fatalf("the stop did not wait for the running handler: %v", context.Cause(slow.ctx))
	}
	slow.release()
	slow.owner.stop()
	t.awaitAll()
	first.stop()
	second.stop()
	t.verify()
}

func drainTimeoutCancelsHandler(t *trial) {
	var inside atomic.Bool
	m := t.join(role{
		cfg: orderly.ConsumerConfig{DrainTimeout: 200 * time.Millisecond},
		work: func(ctx context.Context, _ *member, msg orderly.Message) error {
			if ordercheck.Seq(msg.Value) != 2 {
				return nil
			}
			inside.Store(true)
			<-ctx.Done()
			return ctx.Err()
		},
	})
	t.send(someKeys(1), 4)
	t.await("the handler to start", inside.Load)
	if err := m.end(); !errors.Is(err, orderly.ErrDrainTimeout) {
		t.errorf("the stop returned %v, not ErrDrainTimeout", err)
	}
	successor := t.join(role{})
	t.awaitAll()
	successor.stop()
	t.verify(ordercheck.Repeated)
}

func rebalancesWithFullBuffer(t *trial) {
	keys := someKeys(40)
	busy := role{
		cfg: orderly.ConsumerConfig{Workers: 8, Buffer: 64},
		work: func(_ context.Context, _ *member, msg orderly.Message) error {
			// Uneven times leave gaps among the finished messages.
			time.Sleep(time.Duration(5+msg.Origin.Offset%7*10) * time.Millisecond)
			return nil
		},
	}
	stopSending := t.keepSending(keys, 400)
	elder := t.join(busy)
	elder.awaitWork()
	for round := range 4 {
		newcomer := t.join(busy)
		newcomer.awaitWork()
		elder.awaitWork()
		// In odd rounds the elder regains the queues that it gave up.
		if round%2 == 0 {
			elder, newcomer = newcomer, elder
		}
		newcomer.stop()
		t.awaitMore(100)
	}
	stopSending()
	t.awaitAll()
	elder.stop()
	t.verify()
	t.verifyCaughtUp(keys)
}

func stopsBetweenFetchAndDispatch(t *trial) {
	keys := someKeys(20)
	for range 10 {
		t.send(keys, 5)
		m := t.join(role{cfg: orderly.ConsumerConfig{Workers: 4}, work: takes(time.Millisecond), stopOnFetch: true})
		t.await("a fetch, and the stop after it", m.finished.Load)
		m.stop()
	}
	m := t.join(role{})
	t.send(keys, 1)
	t.awaitAll()
	m.stop()
	t.verify()
}
