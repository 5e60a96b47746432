package group

import (
	"context"
	"fmt"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/transport"
)

// sender publishes a member's heartbeats, on a connection of its own: a resource alarm blocks whoever publishes.
type sender struct {
	conn     *transport.Conn
	ch       *amqp.Channel
	exchange string

	closed chan struct{}
	reason error // set before closed is closed
}

func openSender(ctx context.Context, dialer *transport.Dialer, exchange, member string) (*sender, error) {
	conn, err := dialer.Dial(ctx, "evenkeel heartbeats "+member)
	if err != nil {
		return nil, err
	}
	ch, err := conn.Channel(ctx, func(*amqp.Channel) error { return nil })
	if err != nil {
		conn.Close()
		return nil, fmt.Errorf("opening a channel for heartbeats: %w", err)
	}
	s := &sender{conn: conn, ch: ch, exchange: exchange, closed: make(chan struct{})}
	closed := ch.NotifyClose(make(chan *amqp.Error, 1))
	go func() {
		s.reason = transport.Reason(closed)
		close(s.closed)
	}()
	return s, nil
}

// send never blocks. A failure shows as the closing of s.closed.
func (s *sender) send(beat Heartbeat) {
	_ = s.ch.Publish(s.exchange, "", false, false, amqp.Publishing{ContentType: "application/json", Body: beat.Encode()})
}

// sendUnlessBlocked keeps beats from piling up while the broker reads none.
func (s *sender) sendUnlessBlocked(beat Heartbeat) {
	if s.conn.Blocked() == nil {
		s.send(beat)
	}
}

func (s *sender) err() error {
	return transport.FinalIfRefused(fmt.Errorf("sending heartbeats: %w", s.reason))
}
