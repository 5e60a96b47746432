package subscription

import (
	"context"
	"errors"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/flow"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/topology"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/transport"
	"github.com/evenkeel/evenkeel/internal/wake"
)

const (
	// A quorum queue loses acks that come just before the channel closes. Those older than ackRisk are taken to be safe.
	ackRisk, closePause = 5 * time.Second, 20 * time.Millisecond
	// stillTimeout bounds each wait for deliveries in transit, and releaseTimeout the whole release, but for moves.
	stillTimeout, releaseTimeout = 500 * time.Millisecond, 10 * time.Second
)

// awaitRelease returns the result of release, or hangs up on a broker that takes too long. It never cuts a move short,
// since the broker would then drop the messages.
func (s *Subscription) awaitRelease(done <-chan error) error {
	for {
		select {
		case err := <-done:
			return err
		case <-time.After(releaseTimeout):
		}
		if !s.moving.Load() {
			s.conn.Abort()
			return errors.New("the broker did not answer the closing of the channel")
		}
	}
}

// release sends the last acks and closes the channel. It returns why the subscription was lost, if it was.
func (s *Subscription) release() error {
	defer s.receivers.Wait()
	lost := context.Cause(s.lost)
	err := s.settle(s.window.LastAcks)
	if err == nil && lost == nil && s.spec.Queue.Type != topology.Classic {
		err = s.prepareClose()
	}
	switch {
	case s.ch.IsClosed():
		return transport.Reason(s.closed)
	case lost != nil:
		err = lost
	}
	if closeErr := s.ch.Close(); err == nil {
		err = closeErr
	}
	return err
}

// prepareClose keeps a quorum queue from dropping a message that the close gives back, and from losing the last acks.
func (s *Subscription) prepareClose() error {
	unflushed := s.savedLately()
	if s.spec.Queue.DeliveryLimit >= 0 && !s.spec.Alone {
		if err := s.awaitStill(); err != nil {
			return err
		}
	}
	// When a fleet stops at once, each closing channel that still has a consumer costs the others' messages a delivery.
	cancelled := s.mayCancel()
	if cancelled {
		for c := range s.consumers {
			if err := s.cancel(c); err != nil {
				return err
			}
		}
	}
	// While a consumer is left, each ack makes room for a delivery that may be near the limit too.
	for deadline := time.Now().Add(releaseTimeout / 4); s.spec.Move != nil && time.Now().Before(deadline); unflushed = true {
		if s.move(func(a flow.Arrival[*Envelope]) bool { return a.Value.needsMove() }) == 0 {
			break
		}
		if err := errors.Join(s.settle(s.window.LastAcks), s.awaitStill()); err != nil {
			return err
		}
	}
	if !unflushed {
		return nil
	}
	defer time.Sleep(closePause)
	if cancelled {
		return nil // the queue answers a cancel only after it has applied the acks before it
	}
	return s.flushAcks()
}

// mayCancel is false where a cancel could let another consumer start ahead of the deliveries that are still held.
func (s *Subscription) mayCancel() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	// A quorum queue with a single active consumer counts only that one.
	competing := !s.spec.Queue.SingleActive && (s.spec.Queue.Unknown == "" || s.counted.Consumers > 1)
	return !s.spec.Alone && (competing || s.spec.Move != nil && s.window.Age(time.Now()) == 0)
}

// flushAcks waits for something that a quorum queue does only after it has applied the acks before it. A pause alone is
// too short for a busy broker.
func (s *Subscription) flushAcks() error {
	if !s.spec.Queue.SingleActive {
		return s.awaitStill() // for the deliveries that replace the acked ones
	}
	tag := s.nextTag()
	if _, err := s.ch.Consume(s.spec.Queue.Name, tag, false, false, false, false, amqp.Table{argPriority: flow.Buffer.Priority()}); err != nil {
		return err
	}
	return s.ch.Cancel(tag, false)
}

func (s *Subscription) awaitStill() error {
	for began := time.Now(); time.Since(began) < stillTimeout; time.Sleep(closePause / 4) {
		if err := s.count(); err != nil && !errors.Is(err, ErrCompetitor) {
			return err
		}
		s.mu.Lock()
		still := s.window.Still(began)
		s.mu.Unlock()
		if still {
			break
		}
	}
	return nil
}

func (s *Subscription) savedLately() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return time.Since(s.lastSave) < ackRisk
}

// startMoving moves the deliveries that arrive near the delivery limit, until stop is called.
func (s *Subscription) startMoving() (stop func()) {
	if s.spec.Move == nil {
		return func() {}
	}
	stopping, stopped := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		for {
			select {
			case <-s.movable:
				s.move(func(a flow.Arrival[*Envelope]) bool { return a.Move })
			case <-stopping:
				return
			}
		}
	}()
	return func() { close(stopping); <-stopped }
}

// move copies the chosen deliveries to the back of the queue, and returns how many are then ready to be acked.
func (s *Subscription) move(chosen func(flow.Arrival[*Envelope]) bool) (moved int) {
	var deliveries []*amqp.Delivery
	s.mu.Lock()
	for a := range s.window.Unfinished() {
		if chosen(a) {
			deliveries = append(deliveries, &a.Value.Delivery)
		}
	}
	s.mu.Unlock()
	if len(deliveries) == 0 || s.lost.Err() != nil {
		return 0
	}
	s.moving.Store(true)
	copied := s.spec.Move(deliveries)
	s.moving.Store(false)
	s.mu.Lock()
	defer s.mu.Unlock()
	for i, d := range deliveries {
		if s.window.Moved(d.DeliveryTag, copied[i]); copied[i] {
			moved++
			s.lastSave = time.Now()
		}
	}
	wake.Up(s.fetchable)
	wake.Up(s.changed)
	return moved
}
