package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/evenkeel/evenkeel/core/route"
	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/orderly"
)

var steps = []string{"created", "stock deducted", "points added"}

// shop is one run: a producer, two consumers and the checker that watches them.
type shop struct {
	options
	cluster
	topic    string
	monitors [2]orderly.Monitor
	checker  ordercheck.Checker

	outMu sync.Mutex
	out   io.Writer
}

func (s *shop) run(ctx context.Context) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	group, ctx := errgroup.WithContext(ctx)
	for id := range s.monitors {
		group.Go(func() error { return s.consume(ctx, id) })
	}
	var took time.Duration
	group.Go(func() error {
		defer stop()
		if err := s.awaitShares(ctx); err != nil {
			return err
		}
		began := time.Now()
		if s.large() {
			group.Go(func() error { s.showProgress(ctx); return nil })
		}
		if err := s.produce(ctx); err != nil {
			return err
		}
		err := s.checker.Wait(ctx)
		took = time.Since(began)
		return err
	})
	if err := group.Wait(); err != nil {
		return err
	}
	report := s.checker.Report()
	if err := report.Err(); err != nil {
		return err
	}
	s.printf("%d orders, %d messages in %v: each handled once, every order in sequence\n",
		s.orders, report.Handled, took.Round(time.Millisecond))
	return nil
}

func (s *shop) produce(ctx context.Context) error {
	sink, err := s.newSink()
	if err != nil {
		return err
	}
	defer func() { _ = sink.Close() }()
	producer, err := orderly.NewProducer(sink, orderly.ProducerConfig{Selector: route.Modulo})
	if err != nil {
		return err
	}
	for id := 1; id <= s.orders && err == nil; id++ {
		key := []byte(strconv.Itoa(id))
		s.checker.Expect(key, uint64(len(steps)))
		for _, step := range steps {
			err = errors.Join(err, producer.SendAsync(ctx, orderly.Message{Topic: s.topic, Key: key, Value: []byte(step)}, nil))
		}
	}
	return errors.Join(err, producer.Close(ctx))
}

func (s *shop) consume(ctx context.Context, id int) error {
	source, err := s.newSource()
	if err != nil {
		return err
	}
	defer func() { _ = source.Close() }()
	return orderly.Consume(ctx, source, func(_ context.Context, msg orderly.Message) error {
		call := s.checker.Begin(id, msg.Key, uint64(slices.Index(steps, string(msg.Value))+1))
		defer call.End(true)
		time.Sleep(s.work)
		if !s.large() {
			s.printf("consumer %d  queue %d  order %-3s %s\n", id+1, msg.Origin.Queue, msg.Key, msg.Value)
		}
		return nil
	}, orderly.ConsumerConfig{Monitor: &s.monitors[id]})
}

// awaitShares waits until each consumer has half of the queues. Order does not need that, but otherwise the first to
// join would handle a small run alone.
func (s *shop) awaitShares(ctx context.Context) error {
	for len(s.owned(0)) != queues/2 || len(s.owned(1)) != queues/2 || slices.Equal(s.owned(0), s.owned(1)) {
		select {
		case <-time.After(10 * time.Millisecond):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	s.printf("consumer 1 owns queues %v, consumer 2 owns queues %v\n", s.owned(0), s.owned(1))
	return nil
}

func (s *shop) owned(id int) (ids []int) {
	for _, state := range s.monitors[id].Snapshot() {
		if state.Queue.Topic == s.topic {
			ids = append(ids, state.Queue.ID)
		}
	}
	return ids
}

func (s *shop) large() bool { return s.orders > 100 }

func (s *shop) showProgress(ctx context.Context) {
	for tick := time.Tick(time.Second); ; {
		select {
		case <-tick:
			handled, _ := s.checker.Progress()
			s.printf("%d of %d messages handled\n", handled, s.orders*len(steps))
		case <-ctx.Done():
			return
		}
	}
}

func (s *shop) printf(format string, args ...any) {
	s.outMu.Lock()
	defer s.outMu.Unlock()
	_, _ = fmt.Fprintf(s.out, format, args...)
}
