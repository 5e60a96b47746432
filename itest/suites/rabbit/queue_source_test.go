//go:build containers

package rabbit_test

import (
	"context"
	"errors"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit"
	"github.com/evenkeel/evenkeel/core/allocate"
	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/orderly"
)

// plainStream is an exchange of the user's own, which a plain client publishes to by routing key.
type plainStream struct {
	*queue
	queues []string
	orderCheck
}

func (q *queue) stream() *plainStream {
	check(q.t, q.ch.ExchangeDeclare(q.name, amqp.ExchangeFanout, true, false, false, false, nil))
	check(q.t, q.ch.QueueBind(q.name, "", q.name, false, nil))
	return &plainStream{queue: q, queues: []string{q.name}}
}

func (s *plainStream) publish(keys, each int) {
	s.t.Helper()
	var last *amqp.DeferredConfirmation
	for i := range keys * each {
		key := strconv.Itoa(i % keys)
		var err error
		last, err = s.ch.PublishWithDeferredConfirm(s.name, key, false, false, amqp.Publishing{
			Headers: amqp.Table{"entity": int32(i % keys)}, CorrelationId: key, Body: ordercheck.Stamp(s.checker.Next([]byte(key)), 8),
		})
		check(s.t, err)
	}
	last.Wait()
}

// consume starts a source that reports to the checker. A nil handle succeeds.
func (s *plainStream) consume(cfg rabbit.QueueSourceConfig, engine orderly.ConsumerConfig, handle orderly.Handler) *consumer {
	s.t.Helper()
	cfg.Queues, cfg.Client.Heartbeat = s.queues, steady.Heartbeat
	if cfg.Brokers == nil {
		cfg.Brokers = urls()
	}
	source, err := rabbit.NewQueueSource(cfg)
	check(s.t, err)
	return s.start(s.t, source, engine, handle)
}

func (s *plainStream) finish(allowed ...ordercheck.Kind) {
	s.t.Helper()
	_ = s.checker.Wait(patiently(s.t)) // the report says what is missing
	check(s.t, s.checker.Report().Err(allowed...))
}

func TestTwoSourcesTakeTurnsOnAnExistingQueue(t *testing.T) {
	onBothTypes(t, func(t *testing.T, kind rabbit.QueueType) {
		for name, c := range map[string]struct{ singleActive, readOnly bool }{
			"single active": {true, false}, "plain": {false, false}, "single active, read only": {true, true}, "plain, read only": {false, true},
		} {
			t.Run(name, func(t *testing.T) {
				s := newQueue(t, kind, amqp.Table{amqp.SingleActiveConsumerArg: c.singleActive}).stream()
				cfg := rabbit.QueueSourceConfig{Prefetch: 50}
				if c.readOnly {
					cfg.Brokers, cfg.Key = readOnly(t), rabbit.KeyFromHeader("entity")
				}
				s.publish(20, 40)
				var calls atomic.Int64
				paused := newGate(t)
				first := s.consume(cfg, defaults, func(_ context.Context, msg orderly.Message) error {
					if d, ok := rabbit.Delivery(msg); !ok || d.RoutingKey != string(msg.Key) || d.CorrelationId != d.RoutingKey || d.Ack(false) == nil {
						t.Errorf("key %q has the delivery %+v", msg.Key, d)
					}
					if calls.Add(1) > 100 {
						paused.pass()
					}
					return nil
				})
				eventually(t, "the first is under way", func() bool { return calls.Load() > 100 })
				second := s.consume(cfg, defaults, nil)
				if c.singleActive && !c.readOnly {
					second.awaitLog("subscribed", 1)
				} else {
					second.awaitLog("other consumer has gone", 1)
				}
				eventually(t, "the second is healthy while it waits", func() bool { return second.monitor.Health() == nil })
				first.cancel()
				paused.open()
				check(t, first.wait())
				s.finish()
				if unchecked := second.logged("could not be checked") > 0; unchecked != c.readOnly {
					t.Errorf("a log of what was not checked: %v", unchecked)
				}
			})
		}
	})
}

func TestASourceNeverRunsBesideACompetitorInSilence(t *testing.T) {
	onBothTypes(t, func(t *testing.T, kind rabbit.QueueType) {
		s := newQueue(t, kind, nil).stream()
		source := s.consume(rabbit.QueueSourceConfig{}, defaults, nil)
		source.awaitShards(1)
		competitor := openQueue(t, s.name)
		_, err := competitor.ch.Consume(s.name, "", false, false, false, false, nil)
		if kind == rabbit.Classic {
			wantError(t, err, "exclusive use")
		} else {
			source.awaitLog("level=ERROR msg=\"rabbit: subscribing again", 1)
			source.awaitLog("other consumer has gone", 1)
			source.awaitShards(0)
			check(t, competitor.ch.Close())
		}
		s.publish(5, 5)
		s.finish()
	})
}

func TestQueuesBehindAConsistentHashAreSpreadOverAGroup(t *testing.T) {
	onBothTypes(t, func(t *testing.T, kind rabbit.QueueType) {
		s := &plainStream{queue: openQueue(t, unique())}
		check(t, s.ch.ExchangeDeclare(s.name, "x-consistent-hash", true, false, false, false, nil))
		for i := range 4 {
			q := newQueue(t, kind, amqp.Table{amqp.SingleActiveConsumerArg: i%2 == 0})
			check(t, s.ch.QueueBind(q.name, "1", s.name, false, nil))
			s.queues = append(s.queues, q.name)
		}
		cfg := rabbit.QueueSourceConfig{Group: s.name, WarmUp: time.Millisecond, HeartbeatTimeout: time.Hour, HeartbeatInterval: time.Second}
		if kind == rabbit.Classic {
			cfg.Strategy = allocate.Average()
		}
		first := s.consume(cfg, defaults, nil)
		first.awaitShards(4)
		s.publish(100, 3)
		second := s.consume(cfg, defaults, nil)
		s.publish(100, 3)
		first.awaitShards(2)
		second.awaitShards(2)
		s.publish(100, 3)
		check(t, first.stop())
		second.awaitShards(4)
		s.finish()
	})
}

func TestASourceStopsFarFromTheDeliveryLimit(t *testing.T) {
	t.Parallel()
	s := newQueue(t, rabbit.Quorum, limited(6)).stream()
	s.publish(2, 3)
	c := s.consume(rabbit.QueueSourceConfig{AckTimeout: time.Second}, defaults, func(context.Context, orderly.Message) error { return errHandler })
	err := c.wait()
	if wantError(t, err, "back 3 times"); !errors.Is(err, rabbit.ErrDeliveryLimit) || c.logged("shows no dead-letter exchange") != 1 {
		t.Fatalf("got %v, or no warning at the start", err)
	}
	s.consume(rabbit.QueueSourceConfig{}, defaults, nil)
	s.finish()
}

func TestLostConnectionsStopASourceFarFromTheDeliveryLimit(t *testing.T) {
	t.Parallel()
	for _, group := range []string{"", unique()} {
		s := newQueue(t, rabbit.Quorum, limited(6)).stream()
		s.publish(1, 3)
		network, client := faulty(t)
		var calls atomic.Int64
		cfg := rabbit.QueueSourceConfig{Client: client, Group: group, HeartbeatTimeout: time.Hour, HeartbeatInterval: time.Second}
		c := s.consume(cfg, defaults, func(ctx context.Context, _ orderly.Message) error {
			calls.Add(1)
			network.Cut()
			<-ctx.Done()
			return ctx.Err()
		})
		eventually(t, "it stops or goes too far", func() bool { return calls.Load() > 3 || c.returned() })
		if err := c.stop(); !errors.Is(err, rabbit.ErrDeliveryLimit) || calls.Load() > 3 {
			t.Fatalf("in group %q it returned %v after %d deliveries", group, err, calls.Load())
		}
		s.consume(rabbit.QueueSourceConfig{}, defaults, nil)
		s.finish()
	}
}

func TestAKeyGoesOnAfterAReject(t *testing.T) {
	onBothTypes(t, func(t *testing.T, kind rabbit.QueueType) {
		q, dead := newQueueWithDeadLetters(t, kind, nil)
		s := q.stream()
		s.publish(2, 3)
		key := func(d amqp.Delivery) []byte {
			if d.RoutingKey == "1" && ordercheck.Seq(d.Body) == 2 {
				panic("no key")
			}
			return []byte(d.RoutingKey)
		}
		c := s.consume(rabbit.QueueSourceConfig{Key: key}, orderly.ConsumerConfig{DeadLetter: rabbit.Reject}, func(_ context.Context, msg orderly.Message) error {
			if string(msg.Key) == "0" && ordercheck.Seq(msg.Value) == 2 {
				return orderly.Permanent(errHandler)
			}
			return nil
		})
		dead.awaitReady(2)
		eventually(t, "both keys go on", func() bool { return s.checker.Highest([]byte("0")) == 3 && s.checker.Highest([]byte("1")) == 3 })
		if check(t, c.stop()); q.state().Messages+c.logged("shows no dead-letter exchange") > 0 {
			t.Fatal("a message is left, or a false warning was logged")
		}
	})
}

func TestASourceReportsQueuesThatItCannotConsume(t *testing.T) {
	t.Parallel()
	s := newQueue(t, rabbit.Classic, nil).stream()
	c := s.consume(rabbit.QueueSourceConfig{}, defaults, nil)
	c.awaitShards(1)
	_, err := s.ch.QueueDelete(s.name, false, false, false)
	check(t, err)
	eventually(t, "it is unhealthy", func() bool { return c.monitor.Health() != nil && c.logged("no queue") > 0 })
	wantError(t, s.consume(rabbit.QueueSourceConfig{}, defaults, nil).wait(), "no queue '"+s.name)

	_, err = s.ch.QueueDeclare(s.name, true, true, false, false, nil)
	check(t, err)
	s.fill(1)
	wantError(t, c.wait(), "is auto-delete")
	s.awaitReady(1)
}
