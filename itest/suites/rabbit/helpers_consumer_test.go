//go:build containers

package rabbit_test

import (
	"context"
	"log/slog"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/evenkeel/evenkeel/adapters/rabbit"
	"github.com/evenkeel/evenkeel/orderly"
)

// consumer is a running call of some Consume.
type consumer struct {
	t       *testing.T
	log     logBuffer
	monitor orderly.Monitor
	cancel  context.CancelFunc
	done    chan struct{}
	err     error
}

func start(t *testing.T, cfg orderly.ConsumerConfig, consume func(context.Context, orderly.ConsumerConfig) error) *consumer {
	c := &consumer{t: t, done: make(chan struct{})}
	cfg.Logger, cfg.Monitor = slog.New(slog.NewTextHandler(&c.log, &slog.HandlerOptions{Level: slog.LevelDebug})), &c.monitor
	ctx, cancel := context.WithCancel(t.Context())
	c.cancel = cancel
	go func() {
		defer close(c.done)
		c.err = consume(ctx, cfg)
	}()
	t.Cleanup(func() {
		err := c.stop()
		log := c.log.String()
		if strings.Contains(log, "s3cret") || err != nil && strings.Contains(err.Error(), "s3cret") {
			t.Error("a password reached the log or the error")
		}
		if t.Failed() {
			t.Logf("a consumer returned %v, and its log ends:\n%s", err, log[max(len(log)-3000, 0):])
		}
	})
	return c
}

func (c *consumer) wait() error {
	c.t.Helper()
	select {
	case <-c.done:
	case <-time.After(patience):
		c.t.Fatal("the consumer did not return")
	}
	return c.err
}

func (c *consumer) returned() bool {
	select {
	case <-c.done:
		return true
	default:
		return false
	}
}

func (c *consumer) stop() error {
	c.t.Helper()
	c.cancel()
	return c.wait()
}

func (c *consumer) logged(text string) int { return strings.Count(c.log.String(), text) }

func (c *consumer) awaitLog(text string, times int) {
	c.t.Helper()
	eventually(c.t, "the log says "+text, func() bool { return c.logged(text) >= times })
}

// queueState describes the first queue that the consumer has.
func (c *consumer) queueState() orderly.QueueState {
	if states := c.monitor.Snapshot(); len(states) > 0 {
		return states[0]
	}
	return orderly.QueueState{}
}

func (c *consumer) awaitShards(n int) {
	c.t.Helper()
	eventually(c.t, "a member has "+strconv.Itoa(n)+" shards", func() bool { return len(c.monitor.Snapshot()) == n })
}

func startWork(t *testing.T, cfg rabbit.WorkQueueConfig, engine orderly.ConsumerConfig, handle rabbit.DeliveryHandler) *consumer {
	t.Helper()
	if cfg.Brokers == nil {
		cfg.Brokers = urls()
	}
	cfg.Client.Heartbeat = steady.Heartbeat
	w, err := rabbit.NewWorkQueue(cfg)
	check(t, err)
	return start(t, engine, func(ctx context.Context, engine orderly.ConsumerConfig) error { return w.Consume(ctx, handle, engine) })
}

func (c *consumer) holds() int {
	state := c.queueState()
	return state.Buffered + state.InFlight
}
