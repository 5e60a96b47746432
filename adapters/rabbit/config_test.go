package rabbit_test

import (
	"context"
	"errors"
	"log/slog"
	"math"
	"net"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit"
	"github.com/evenkeel/evenkeel/core/allocate"
	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

var (
	brokers = []string{"127.0.0.1:1"}
	offline = amqp.Config{Dial: func(string, string) (net.Conn, error) { return nil, errors.New("offline") }}
	quiet   = slog.New(slog.DiscardHandler)
)

func accept(context.Context, orderly.Message) error { return nil }

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want an error with %q", err, text)
	}
}

type panicking struct{ allocate.Strategy }

func (panicking) Allocate(allocate.Group) (allocate.Plan, error) { panic("no plan") }

func TestBadQueueSourceConfig(t *testing.T) {
	queues := []string{"q"}
	for want, cfg := range map[string]rabbit.QueueSourceConfig{
		"QueueSourceConfig.Brokers":       {Queues: queues},
		"QueueSourceConfig.Queues is":     {Brokers: brokers},
		"QueueSourceConfig.Queues[1]":     {Brokers: brokers, Queues: []string{"q", " r"}},
		"QueueSourceConfig.Prefetch":      {Brokers: brokers, Queues: queues, Prefetch: math.MaxInt},
		"QueueSourceConfig.DeliveryLimit": {Brokers: brokers, Queues: queues, DeliveryLimit: -2},
		"QueueSourceConfig.Group":         {Brokers: brokers, Queues: queues, Group: " "},
		"need Group":                      {Brokers: brokers, Queues: queues, Weight: 2},
		"previous plan":                   {Brokers: brokers, Queues: queues, Group: "g", Strategy: allocate.Sticky()},
	} {
		_, err := rabbit.NewQueueSource(cfg)
		wantError(t, err, want)
	}
}

func TestKeyFromHeader(t *testing.T) {
	for want, headers := range map[string]amqp.Table{
		"42": {"tenant": int32(42)}, "exact": {"tenant": "exact", "Tenant": "other"}, "any case": {"TENANT": []byte("any case")}, "": nil,
	} {
		if got := rabbit.KeyFromHeader("tenant ")(amqp.Delivery{Headers: headers}); string(got) != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestAMessageFromElsewhereHasNoDelivery(t *testing.T) {
	if _, ok := rabbit.Delivery(orderly.Message{}); ok {
		t.Error("it has one")
	}
	wantError(t, rabbit.Reject(t.Context(), orderly.Message{}, nil), "consumed from RabbitMQ")
}

func TestBadSourceConfig(t *testing.T) {
	for want, spoil := range map[string]func(*rabbit.SourceConfig){
		"SourceConfig.Brokers is empty":   func(c *rabbit.SourceConfig) { c.Brokers = nil },
		"SourceConfig.Brokers[1]":         func(c *rabbit.SourceConfig) { c.Brokers = []string{"one", "http://two"} },
		"Client.Recovery":                 func(c *rabbit.SourceConfig) { c.Client.Recovery = &amqp.Recovery{} },
		"SourceConfig.Group is empty":     func(c *rabbit.SourceConfig) { c.Group = " " },
		"space around":                    func(c *rabbit.SourceConfig) { c.Group = "g " },
		"SourceConfig.Topics is empty":    func(c *rabbit.SourceConfig) { c.Topics = nil },
		"Topics[0] is too long":           func(c *rabbit.SourceConfig) { c.Topics[0] = strings.Repeat("t", 240) },
		"control characters":              func(c *rabbit.SourceConfig) { c.Topics[0] = "a\nb" },
		"Topology.Shards":                 func(c *rabbit.SourceConfig) { c.Topology.Shards = 1025 },
		"Topology.Prefetch":               func(c *rabbit.SourceConfig) { c.Topology.Prefetch = -1 },
		"Topology.QueueType":              func(c *rabbit.SourceConfig) { c.Topology.QueueType = "stream" },
		"previous plan":                   func(c *rabbit.SourceConfig) { c.Strategy = allocate.Sticky() },
		"SourceConfig.Weight":             func(c *rabbit.SourceConfig) { c.Weight = -1 },
		`"a,b", which looks like several`: func(c *rabbit.SourceConfig) { c.Topics[0] = "a,b" },
		"several addresses":               func(c *rabbit.SourceConfig) { c.Brokers = []string{"h:1;h:2"} },
		"panic: no plan":                  func(c *rabbit.SourceConfig) { c.Strategy = panicking{allocate.Stable()} },
		"SourceConfig.Strategy":           func(c *rabbit.SourceConfig) { c.Strategy = (*panicking)(nil) },
		"Client.Heartbeat":                func(c *rabbit.SourceConfig) { c.Client.Heartbeat = math.MaxInt64 },
		"at most half":                    func(c *rabbit.SourceConfig) { c.HeartbeatInterval = math.MaxInt64 },
		"at most 1h":                      func(c *rabbit.SourceConfig) { c.HeartbeatTimeout = math.MaxInt64 },
		"SourceConfig.MemberID":           func(c *rabbit.SourceConfig) { c.MemberID = "\xff" },
		"SourceConfig.HeartbeatTimeout":   func(c *rabbit.SourceConfig) { c.HeartbeatTimeout = 10 },
		"SourceConfig.HeartbeatInterval":  func(c *rabbit.SourceConfig) { c.HeartbeatTimeout, c.HeartbeatInterval = time.Second, time.Second },
		"SourceConfig.WarmUp":             func(c *rabbit.SourceConfig) { c.WarmUp = -1 },
		"SourceConfig.AckTimeout":         func(c *rabbit.SourceConfig) { c.AckTimeout = 1_800_000 },
	} {
		cfg := rabbit.SourceConfig{Brokers: brokers, Group: "g", Topics: []string{"t"}, Topology: rabbit.Topology{QueueType: " Classic"}}
		if _, err := rabbit.NewSource(cfg); err != nil {
			t.Fatal(err)
		}
		spoil(&cfg)
		_, err := rabbit.NewSource(cfg)
		wantError(t, err, want)
	}
}

func TestBadSinkConfig(t *testing.T) {
	for want, cfg := range map[string]rabbit.SinkConfig{
		"SinkConfig.Brokers":        {},
		`SinkConfig.Shards["t"]`:    {Brokers: brokers, Shards: map[string]int{"t": -1}},
		"space around":              {Brokers: brokers, Shards: map[string]int{"t ": 1}},
		"SinkConfig.MessageBytes":   {Brokers: brokers, MessageBytes: -1},
		"SinkConfig.ConfirmTimeout": {Brokers: brokers, ConfirmTimeout: 30},
	} {
		_, err := rabbit.NewSink(cfg)
		wantError(t, err, want)
	}
}

func TestBadWorkQueueConfig(t *testing.T) {
	for want, cfg := range map[string]rabbit.WorkQueueConfig{
		"WorkQueueConfig.Brokers":       {Queue: "q"},
		"both Brokers and Connection":   {Brokers: brokers, Connection: &amqp.Connection{}, Queue: "q"},
		"WorkQueueConfig.Queue":         {Brokers: brokers},
		"WorkQueueConfig.Declare":       {Brokers: brokers, Queue: "q", Declare: "lazy"},
		"WorkQueueConfig.Prefetch":      {Brokers: brokers, Queue: "q", Prefetch: 65536},
		"WorkQueueConfig.MaxPrefetch":   {Brokers: brokers, Queue: "q", Prefetch: rabbit.Fair, MaxPrefetch: 5},
		"WorkQueueConfig.DeliveryLimit": {Brokers: brokers, Queue: "q", DeliveryLimit: -2},
	} {
		_, err := rabbit.NewWorkQueue(cfg)
		wantError(t, err, want)
	}
	wantError(t, rabbit.Consume(t.Context(), nil, "q", nil), "connection")
}

func TestWorkQueueRefusesOrder(t *testing.T) {
	w, err := rabbit.NewWorkQueue(rabbit.WorkQueueConfig{Brokers: brokers, Client: offline, Queue: "q"})
	if err != nil {
		t.Fatal(err)
	}
	handle := func(context.Context, amqp.Delivery) error { return nil }
	for _, order := range []orderly.Order{orderly.ByKey, orderly.ByQueue} {
		wantError(t, w.Consume(t.Context(), handle, orderly.ConsumerConfig{Order: order, Workers: 32}), "keeps no order")
		wantError(t, orderly.Consume(t.Context(), w, accept, orderly.ConsumerConfig{Order: order}), "keeps no order")
	}
	wantError(t, w.Consume(t.Context(), nil, orderly.ConsumerConfig{}), "handler")
}

func TestCloseStopsASourceThatCannotConnect(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source, err := rabbit.NewSource(rabbit.SourceConfig{Brokers: brokers, Client: offline, Group: "g", Topics: []string{"t"}})
		if err != nil {
			t.Fatal(err)
		}
		consume := func() error {
			return orderly.Consume(t.Context(), source, accept, orderly.ConsumerConfig{Logger: quiet})
		}
		done := make(chan error, 1)
		go func() { done <- consume() }()
		time.Sleep(time.Hour)
		wantError(t, consume(), "in use")
		if err := errors.Join(source.Close(), <-done, source.Close()); err != nil {
			t.Fatal(err)
		}
		wantError(t, consume(), "closed")
	})
}

func TestSinkRemedies(t *testing.T) {
	sink, err := rabbit.NewSink(rabbit.SinkConfig{Brokers: brokers, Client: offline})
	if err != nil {
		t.Fatal(err)
	}
	remedy := func(topic string) driver.Remedy {
		failures := sink.Writer(topic, 0)(t.Context(), driver.Batch{Messages: make([]orderly.Message, 1)})
		if len(failures) != 1 || failures[0].MaybeStored {
			t.Fatalf("got %+v", failures)
		}
		return failures[0].Remedy
	}
	if remedy("t") != driver.Retry || remedy("bad\nname") != driver.GiveUp {
		t.Error("an outage must be retried, and a bad name must not")
	}
	wantError(t, sink.Traits().Check(orderly.Message{Key: make([]byte, 128<<10)}), "one frame")
	if err := sink.Close(); err != nil || remedy("t") != driver.GiveUp {
		t.Errorf("a closed sink must give up; Close gave %v", err)
	}
}
