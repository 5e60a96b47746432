package orderlytest_test

import (
	"context"
	"errors"
	"log/slog"
	"math"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/orderlytest"
)

// The conformance suite, in itest/conformance, covers what this broker shares with the real ones.

var discard = slog.New(slog.DiscardHandler)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func succeed(context.Context, orderly.Message) error { return nil }

// join consumes topic t in group g until stop is called or the test ends.
func join(t *testing.T, b *orderlytest.Broker, cfg orderlytest.SourceConfig, handle orderly.Handler) (m *orderly.Monitor, stop func()) {
	cfg.Group, cfg.Topics, m = "g", []string{"t"}, new(orderly.Monitor)
	source, result := b.NewSource(cfg), make(chan error, 1)
	go func() {
		result <- orderly.Consume(t.Context(), source, handle, orderly.ConsumerConfig{Monitor: m, Logger: discard})
	}()
	stop = sync.OnceFunc(func() { must(t, errors.Join(source.Close(), <-result)) })
	t.Cleanup(stop)
	synctest.Wait()
	return m, stop
}

func owned(m *orderly.Monitor) (ids []int) {
	for _, q := range m.Snapshot() {
		ids = append(ids, q.Queue.ID)
	}
	return ids
}

func TestRebalancesTakeNoTimeAndMoveOnlyWhatMust(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var broker orderlytest.Broker
		must(t, broker.CreateTopic("t", 6))
		first, _ := join(t, &broker, orderlytest.SourceConfig{}, succeed)
		second, stopSecond := join(t, &broker, orderlytest.SourceConfig{}, succeed)
		before := owned(first)
		third, _ := join(t, &broker, orderlytest.SourceConfig{}, succeed)
		after := owned(first)
		if len(before) != 3 || len(after) != 2 || len(owned(second)) != 2 || !slices.Contains(before, after[0]) || !slices.Contains(before, after[1]) {
			t.Errorf("the first member went from %v to %v, and the second has %v", before, after, owned(second))
		}
		stopSecond()
		synctest.Wait()
		if len(owned(first)) != 3 || len(owned(third)) != 3 {
			t.Errorf("the members that stay have %v and %v", owned(first), owned(third))
		}
	})
}

func TestCutOffMemberLetsGoBeforeItsSessionEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		broker := orderlytest.NewBroker("t")
		var down atomic.Bool
		first, _ := join(t, broker, orderlytest.SourceConfig{Network: func(ctx context.Context, deliver func()) error {
			if down.Load() {
				<-ctx.Done()
			} else {
				deliver()
			}
			return ctx.Err()
		}}, succeed)
		second, _ := join(t, broker, orderlytest.SourceConfig{}, succeed)
		down.Store(true)
		time.Sleep(9 * time.Second)
		if len(owned(first))+len(owned(second)) != 0 {
			t.Errorf("near the end of the session the members have %v and %v", owned(first), owned(second))
		}
		time.Sleep(2 * time.Second)
		if len(owned(second)) != 1 {
			t.Error("the queue did not pass on")
		}
	})
}

func TestKindsDifferBehindAStuckKey(t *testing.T) {
	for like, want := range map[orderlytest.Kind]struct{ handled, spans int }{
		orderlytest.Kafka: {20, 20}, orderlytest.RocketMQ: {20, 0}, orderlytest.RabbitMQ: {4, 4},
	} {
		synctest.Test(t, func(t *testing.T) {
			broker := orderlytest.NewBroker("t")
			for range 20 {
				must(t, broker.Append(orderly.Message{Topic: "t", Key: []byte("stuck")}, orderly.Message{Topic: "t", Key: []byte("fine")}))
			}
			var handled atomic.Int64
			join(t, broker, orderlytest.SourceConfig{Like: like, Prefetch: 5}, func(_ context.Context, msg orderly.Message) error {
				if string(msg.Key) == "stuck" {
					return errors.New("stuck")
				}
				handled.Add(1)
				return nil
			})
			time.Sleep(time.Minute)
			saved := broker.Saved("g", orderly.Queue{Topic: "t"})
			if int(handled.Load()) != want.handled || len(saved.Done) != want.spans || saved.Oldest() != 0 {
				t.Errorf("kind %d handled %d and saved %v; want %+v", like, handled.Load(), saved, want)
			}
		})
	}
}

func TestStart(t *testing.T) {
	at := time.Unix(1000, 0)
	for start, want := range map[orderly.Start]int{
		{}: 3, orderly.StartAt(at): 2, orderly.StartAt(at.Add(time.Hour)): 0, orderly.StartNewest(): 0,
	} {
		broker := orderlytest.NewBroker("t")
		for i := range 3 {
			must(t, broker.Append(orderly.Message{Topic: "t", Time: at.Add(time.Duration(i-1) * time.Second)}))
		}
		source := broker.NewSource(orderlytest.SourceConfig{
			Group: "g", Topics: []string{"t", "t"}, Start: start, StopAtEnd: true, Session: math.MaxInt64,
		})
		must(t, orderly.Consume(t.Context(), source, succeed, orderly.ConsumerConfig{}))
		if source.Attempts() != want {
			t.Errorf("start %v handled %d messages, want %d", start, source.Attempts(), want)
		}
	}
}

func TestStoredMessagesAreCopies(t *testing.T) {
	broker := orderlytest.NewBroker("t")
	text := []byte("a")
	must(t, broker.Append(orderly.Message{Topic: "t", Key: text, Value: text, Headers: []orderly.Header{{Value: text}}}))
	text[0], broker.Messages("t")[0].Value[0] = 'b', 'c'
	if msg := broker.Messages("t")[0]; string(slices.Concat(msg.Key, msg.Value, msg.Headers[0].Value)) != "aaa" {
		t.Errorf("the broker has %q", msg.Value)
	}
}

func TestMistakesAreNamed(t *testing.T) {
	broker, topics := orderlytest.NewBroker("t"), []string{"t"}
	consume := func(cfg orderlytest.SourceConfig) error {
		return orderly.Consume(t.Context(), broker.NewSource(cfg), succeed, orderly.ConsumerConfig{})
	}
	for want, err := range map[string]error{
		"exists already":        broker.CreateTopic("t", 1),
		"cannot have 0 queues":  broker.CreateTopic("u", 0),
		"use 1 to":              broker.CreateTopic("u", math.MaxInt),
		"no queue 1":            broker.Append(orderly.Message{Topic: "t"}, orderly.Message{Topic: "t", Origin: orderly.Origin{Queue: 1}}),
		`"v" does not exist`:    consume(orderlytest.SourceConfig{Group: "g", Topics: []string{"v"}}),
		"SourceConfig.Group":    consume(orderlytest.SourceConfig{Topics: topics}),
		"SourceConfig.Topics":   consume(orderlytest.SourceConfig{Group: "g"}),
		"SourceConfig.Like":     consume(orderlytest.SourceConfig{Group: "g", Topics: topics, Like: 3}),
		"SourceConfig.Prefetch": consume(orderlytest.SourceConfig{Group: "g", Topics: topics, Prefetch: -1}),
		"SourceConfig.Session":  consume(orderlytest.SourceConfig{Group: "g", Topics: topics, Session: 5}),
	} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
	if stored := broker.Messages("t"); len(stored) > 0 {
		t.Errorf("an Append that failed stored %v", stored)
	}
}
