package workqueue

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"golang.org/x/time/rate"

	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/codec"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/transport"
)

const (
	// moveTimeout is long, because at a stop the broker drops what has not been moved.
	moveTimeout = 30 * time.Second
	// movePause is how long nothing is tried after a failure, so that deliveries do not each wait for the next one.
	movePause = 5 * time.Second
)

// mover copies deliveries to the back of their queue, where their delivery count starts again. Unless the connection is
// the user's it has its own, because a resource alarm blocks whoever publishes.
type mover struct {
	cfg Config
	log *slog.Logger

	mu                  sync.Mutex
	conn                *transport.Conn
	failedAt            time.Time
	closed              bool
	logMoved, logFailed rate.Sometimes
}

func newMover(cfg Config, log *slog.Logger) *mover {
	return &mover{cfg: cfg, log: log, logMoved: rate.Sometimes{Interval: time.Minute}, logFailed: rate.Sometimes{Interval: time.Minute}}
}

// move says of each delivery whether the broker has confirmed its copy.
func (m *mover) move(deliveries []*amqp.Delivery) []bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	copied := make([]bool, len(deliveries))
	if m.closed || time.Since(m.failedAt) < movePause {
		return copied
	}
	ctx, cancel := context.WithTimeout(context.Background(), moveTimeout)
	defer cancel()
	if err := m.publish(ctx, deliveries, copied); err != nil {
		m.failedAt = time.Now()
		m.logFailed.Do(func() {
			m.log.Error("rabbit: a message keeps coming back and cannot be moved, so the broker may drop it at the delivery limit; "+
				"allow writing to amq.default, give the queue a dead-letter exchange, or raise the limit", "error", err)
		})
		return copied
	}
	m.logMoved.Do(func() {
		m.log.Warn("rabbit: moving messages that keep coming back to the back of the queue, so that the broker does not drop them", "messages", len(deliveries))
	})
	return copied
}

func (m *mover) publish(ctx context.Context, deliveries []*amqp.Delivery, copied []bool) (err error) {
	if m.conn, err = m.cfg.connect(ctx, m.conn, "moves in"); err != nil {
		return err
	}
	if err := m.conn.Blocked(); err != nil {
		return err
	}
	stored := make([]bool, len(deliveries)) // the call below may go on writing it after a timeout
	err = m.conn.Try(ctx, func(ch *amqp.Channel) (err error) {
		closed, returned := ch.NotifyClose(make(chan *amqp.Error, 1)), ch.NotifyReturn(make(chan amqp.Return, len(deliveries)))
		err = ch.Confirm(false)
		var confirms []*amqp.DeferredConfirmation
		for i := 0; i < len(deliveries) && err == nil; i++ {
			var confirm *amqp.DeferredConfirmation
			if confirm, err = ch.PublishWithDeferredConfirm("", m.cfg.Queue, true, false, codec.Copy(deliveries[i])); err == nil {
				confirms = append(confirms, confirm)
			}
		}
		for i, confirm := range confirms {
			stored[i] = confirm.Wait()
		}
		switch {
		case ch.IsClosed():
			return transport.Reason(closed)
		case len(returned) > 0:
			return errors.New("the queue is gone")
		}
		return err
	})
	if err != nil {
		return err
	}
	if copy(copied, stored); slices.Contains(copied, false) {
		return errors.New("the broker refused the copy; the queue may be full")
	}
	return nil
}

func (m *mover) close() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.closed = true
	m.conn.Close()
}
