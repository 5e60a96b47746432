package subscription

import (
	"context"
	"errors"
	"strconv"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/flow"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/topology"
	"github.com/evenkeel/evenkeel/internal/wake"
)

const argPriority = "x-priority"

// consumer is a running basic.consume.
type consumer struct {
	tag        string
	cancelling atomic.Bool // its end is no loss
	done       chan struct{}
}

// run carries out the window's decisions until served is closed, and then releases the channel.
func (s *Subscription) run(served <-chan struct{}, revoked context.Context, revoke context.CancelCauseFunc, maxAge time.Duration) error {
	stopMoving := s.startMoving()
	timer := time.NewTimer(0)
	defer timer.Stop()
	for {
		select {
		case <-served:
			stopMoving()
			return s.release()
		case <-s.changed:
		case <-timer.C:
		}
		if s.lost.Err() != nil {
			continue
		}
		if err := s.step(); errors.Is(err, ErrCompetitor) {
			revoke(err)
		} else if err != nil {
			s.lose(err)
		}
		now := time.Now()
		s.mu.Lock()
		wait, left := s.window.NextDeadline(now).Sub(now), maxAge-s.window.Age(now)
		s.mu.Unlock()
		if left <= 0 {
			revoke(ErrAckTimeout)
		} else if revoked.Err() == nil {
			wait = min(wait, left)
		}
		timer.Reset(wait)
	}
}

func (s *Subscription) step() error {
	if err := s.settle(s.window.Acks); err != nil {
		return err
	}
	s.mu.Lock()
	countAt := s.window.NextCount()
	s.mu.Unlock()
	if !time.Now().Before(countAt) {
		if err := s.count(); err != nil {
			return err
		}
	}
	return s.resize()
}

// settle sends what decide returns.
func (s *Subscription) settle(decide func([]flow.Settlement, time.Time) []flow.Settlement) (err error) {
	now := time.Now()
	s.mu.Lock()
	s.settlements = decide(s.settlements[:0], now)
	s.mu.Unlock()
	for _, m := range s.settlements {
		switch m.Verdict {
		case flow.Ack:
			err = s.ch.Ack(m.Tag, m.Multiple)
		case flow.Nack, flow.NackRequeue:
			err = s.ch.Nack(m.Tag, false, m.Verdict.Requeues())
		case flow.Reject, flow.RejectRequeue:
			err = s.ch.Reject(m.Tag, m.Verdict.Requeues())
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// count times a request, which asks for the queue's messages and consumers if that is allowed.
func (s *Subscription) count() (err error) {
	var state amqp.Queue
	began := time.Now()
	if s.spec.Queue.Countable {
		state, err = s.ch.QueueDeclarePassive(s.spec.Queue.Name, false, false, false, false, nil)
	} else {
		err = s.qos(s.prefetch)
	}
	if err != nil {
		return err
	}
	took := time.Since(began)
	counted := flow.Count{Ready: state.Messages, Consumers: state.Consumers, Doubtful: topology.Doubtful(state, took)}
	s.mu.Lock()
	defer s.mu.Unlock()
	if !counted.Doubtful {
		s.counted = counted
	}
	s.window.Counted(counted, time.Now(), took)
	if s.spec.Alone && state.Consumers > 1 {
		return ErrCompetitor
	}
	return nil
}

func (s *Subscription) qos(prefetch int) error {
	s.prefetch = prefetch
	return s.ch.Qos(prefetch, 0, false)
}

// resize takes one step at a time, so that acks go out in between.
func (s *Subscription) resize() error {
	s.mu.Lock()
	step := s.window.Resize(time.Now())
	s.mu.Unlock()
	if step != (flow.Step{}) {
		wake.Up(s.changed)
	}
	switch {
	case step.Add != nil:
		return s.consume(step.Add)
	case step.Cancel != nil:
		return s.cancel(step.Cancel)
	}
	return nil
}

// nextTag never repeats: a classic queue adds the old window to a consumer that takes the same tag again.
func (s *Subscription) nextTag() string {
	s.tags++
	return "evenkeel-" + strconv.Itoa(s.tags)
}

func (s *Subscription) consume(c *flow.Consumer) error {
	if c.Prefetch != s.prefetch {
		if err := s.qos(c.Prefetch); err != nil {
			return err
		}
	}
	var args amqp.Table
	if priority := c.Role.Priority(); priority != 0 {
		args = amqp.Table{argPriority: priority}
	}
	running := &consumer{tag: s.nextTag(), done: make(chan struct{})}
	deliveries, err := s.ch.Consume(s.spec.Queue.Name, running.tag, false, s.spec.Exclusive, false, false, args)
	if err != nil {
		return err
	}
	s.consumers[c] = running
	s.receivers.Go(func() {
		defer close(running.done)
		if s.receive(c, deliveries); !running.cancelling.Load() {
			s.lose(errCancelled)
		}
	})
	return nil
}

func (s *Subscription) cancel(c *flow.Consumer) error {
	running := s.consumers[c]
	running.cancelling.Store(true)
	if err := s.ch.Cancel(running.tag, false); err != nil {
		return err
	}
	<-running.done
	delete(s.consumers, c)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.window.Cancelled(c)
	return nil
}
