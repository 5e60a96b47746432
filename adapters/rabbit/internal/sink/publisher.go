package sink

import (
	"context"
	"errors"
	"fmt"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/codec"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/transport"
	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

var (
	errNoConfirm = errors.New("the broker did not confirm within SinkConfig.ConfirmTimeout")
	errNacked    = errors.New("the broker refused the message; a queue may be full or out of reach")
)

// publisher is a channel in confirm mode that carries one batch at a time.
type publisher struct {
	conn    *transport.Conn
	ch      *amqp.Channel
	closed  chan *amqp.Error
	returns chan amqp.Return // has room for a whole batch: an unread return would stall the connection
	// unusable says that the channel is closed, or that answers to an old batch may still come.
	unusable bool

	table    amqp.Table
	confirms []*amqp.DeferredConfirmation
}

func newPublisher(ctx context.Context, conn *transport.Conn) (*publisher, error) {
	p := &publisher{
		conn: conn, closed: make(chan *amqp.Error, 1), returns: make(chan amqp.Return, batchMessages), table: amqp.Table{},
	}
	ch, err := conn.Channel(ctx, func(ch *amqp.Channel) error {
		ch.NotifyClose(p.closed)
		ch.NotifyReturn(p.returns)
		return ch.Confirm(false)
	})
	if err != nil {
		return nil, fmt.Errorf("opening a channel: %w", err)
	}
	p.ch = ch
	return p, nil
}

// publish sends all the messages and then waits for the broker's answers. It leaves the remedies to the caller.
func (p *publisher) publish(ctx context.Context, exchange, key string, messages []driver.Message) []driver.SinkError {
	if err := p.conn.AwaitRoom(ctx); err != nil {
		return []driver.SinkError{{Err: err}}
	}
	var failures []driver.SinkError
	var cause error
	p.confirms = append(p.confirms[:0], make([]*amqp.DeferredConfirmation, len(messages))...)
	unsent := len(messages)
	for i := range messages {
		if err := codec.CheckSize(&messages[i], p.conn.FrameSize()); err != nil {
			failures = append(failures, driver.SinkError{Err: retry.Final(err), Indexes: []int{i}})
			continue
		}
		if p.confirms[i], cause = p.ch.PublishWithDeferredConfirm(exchange, key, true, false, codec.Encode(&messages[i], p.table)); cause != nil {
			unsent = i
			break
		}
	}
	for i := 0; i < len(messages) && cause == nil; i++ {
		if c := p.confirms[i]; c != nil {
			select {
			case <-c.Done():
			case <-ctx.Done():
				cause = errors.Join(context.Cause(ctx), p.conn.Blocked())
			}
		}
	}
	if p.ch.IsClosed() {
		cause = transport.Reason(p.closed)
	}
	p.unusable = cause != nil
	return append(failures, p.sortFailures(messages, unsent, cause)...)
}

// sortFailures sorts the messages that were not stored by what became of them. Those from unsent on were not published.
func (p *publisher) sortFailures(messages []driver.Message, unsent int, cause error) []driver.SinkError {
	// A message is returned before it is confirmed, so the returns are read after the confirms.
	var unconfirmed []int
	for i, c := range p.confirms[:unsent] {
		if c != nil && !c.Acked() {
			unconfirmed = append(unconfirmed, i)
			p.confirms[i] = nil
		}
	}
	var unrouted, withheld []int
	if len(p.returns) > 0 {
		returned := map[string]bool{}
		for len(p.returns) > 0 {
			returned[(<-p.returns).MessageId] = true
		}
		for i, c := range p.confirms {
			if c != nil && returned[messages[i].ID] {
				unrouted = append(unrouted, i)
			}
		}
	}
	for i := unsent; i < len(messages); i++ {
		withheld = append(withheld, i)
	}
	if cause == nil {
		cause = errNacked
	}
	var failures []driver.SinkError
	for _, f := range [...]driver.SinkError{
		// Even a refused message may be in the queues of other groups.
		{Err: cause, Indexes: append(unconfirmed, withheld...), MaybeStored: len(unconfirmed) > 0},
		{Err: retry.Final(ErrNoGroup), Indexes: unrouted},
	} {
		if len(f.Indexes) > 0 {
			failures = append(failures, f)
		}
	}
	return failures
}
