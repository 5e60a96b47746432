package rabbit

import (
	"context"
	"fmt"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/link"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/roster"
)

// beacon publishes a member's heartbeats, on a connection of its own: a resource alarm blocks whoever publishes.
type beacon struct {
	conn     *link.Conn
	ch       *amqp.Channel
	exchange string

	closed chan struct{}
	reason error // set before closed is closed
}

func openBeacon(ctx context.Context, dialer *link.Dialer, group, member string) (*beacon, error) {
	conn, err := dialer.Dial(ctx, "evenkeel heartbeats "+member)
	if err != nil {
		return nil, err
	}
	ch, err := conn.Channel(ctx, func(*amqp.Channel) error { return nil })
	if err != nil {
		conn.Close()
		return nil, fmt.Errorf("opening a channel for heartbeats: %w", err)
	}
	b := &beacon{conn: conn, ch: ch, exchange: groupExchange(group), closed: make(chan struct{})}
	closed := ch.NotifyClose(make(chan *amqp.Error, 1))
	go func() {
		b.reason = link.Reason(closed)
		close(b.closed)
	}()
	return b, nil
}

// send never blocks. A failure shows as the closing of b.closed.
func (b *beacon) send(beat roster.Beat) {
	_ = b.ch.Publish(b.exchange, "", false, false, amqp.Publishing{ContentType: "application/json", Body: beat.Encode()})
}

// sendUnlessBlocked keeps beats from piling up while the broker reads none.
func (b *beacon) sendUnlessBlocked(beat roster.Beat) {
	if b.conn.Blocked() == nil {
		b.send(beat)
	}
}

func (b *beacon) err() error { return finalIfRefused(fmt.Errorf("sending heartbeats: %w", b.reason)) }
