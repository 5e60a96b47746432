package transport

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

const (
	// replyTimeout is how long the broker may leave a few requests unanswered before the connection counts as dead.
	replyTimeout = time.Minute
	closeTimeout = time.Second
)

var errNoReply = errors.New("the broker did not answer in time")

// Conn is a connection that a [Dialer] made, or one that is borrowed from the user and so never closed.
type Conn struct {
	// Address is the broker's host and port.
	Address string

	amqp    *amqp.Connection
	socket  *socket // nil if borrowed
	broker  int     // in the Dialer's list
	blocked atomic.Pointer[string]
	done    chan struct{}
	cause   error // set before done is closed
}

func newConn(conn *amqp.Connection, sock *socket, address string) *Conn {
	c := &Conn{Address: address, amqp: conn, socket: sock, done: make(chan struct{})}
	closed := conn.NotifyClose(make(chan *amqp.Error, 1))
	blocks := conn.NotifyBlocked(make(chan amqp.Blocking, 1))
	go func() {
		defer close(c.done)
		for b := range blocks {
			if b.Active {
				c.blocked.Store(&b.Reason)
			} else {
				c.blocked.Store(nil)
			}
		}
		c.cause = fmt.Errorf("the connection to %s ended: %w", address, Reason(closed))
	}()
	return c
}

// Borrow wraps the user's connection. Done, Err and Blocked report nothing about it, since a listener could not be
// taken off it again.
func Borrow(conn *amqp.Connection) *Conn {
	return &Conn{Address: conn.RemoteAddr().String(), amqp: conn}
}

// Reason waits for what a NotifyClose listener with room for one error has to say.
func Reason(closed <-chan *amqp.Error) error {
	if err := <-closed; err != nil {
		return err
	}
	return amqp.ErrClosed
}

// Done is closed once the connection has ended.
func (c *Conn) Done() <-chan struct{} { return c.done }

// Err says why the connection ended. Call it only after Done is closed.
func (c *Conn) Err() error { return c.cause }

// IsClosed reports whether the connection has ended. It can say so a moment before Done does.
func (c *Conn) IsClosed() bool { return c.amqp.IsClosed() }

// Version is the broker's release, such as "4.2.5", or "" if it does not say.
func (c *Conn) Version() string {
	version, _ := c.amqp.Properties["version"].(string)
	return version
}

// FrameSize is the largest frame that the broker takes, or zero for no limit.
func (c *Conn) FrameSize() int { return c.amqp.Config.FrameSize }

// Blocked returns an error while the broker refuses to read from the connection because of a resource alarm.
func (c *Conn) Blocked() error {
	if reason := c.blocked.Load(); reason != nil {
		return fmt.Errorf("the broker at %s blocks publishers: %s", c.Address, *reason)
	}
	return nil
}

// AwaitRoom waits until little enough is unsent. Publishing itself never blocks.
func (c *Conn) AwaitRoom(ctx context.Context) error { return c.socket.awaitRoom(ctx) }

// Channel opens a channel and prepares it with setUp, which may go on running after a call that was cut short. The
// channel is closed if the call fails.
func (c *Conn) Channel(ctx context.Context, setUp func(*amqp.Channel) error) (*amqp.Channel, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, replyTimeout, errNoReply)
	defer cancel()
	ch, err := await(ctx, func() (*amqp.Channel, error) {
		ch, err := c.amqp.Channel()
		if err != nil {
			return nil, err
		}
		if err := setUp(ch); err != nil {
			_ = ch.Close()
			return nil, err
		}
		return ch, nil
	})
	if errors.Is(err, errNoReply) {
		c.Abort()
	}
	return ch, err
}

// Try makes requests on a channel of their own, because a refusal closes the channel.
func (c *Conn) Try(ctx context.Context, requests func(*amqp.Channel) error) error {
	_, err := c.Channel(ctx, func(ch *amqp.Channel) error {
		if err := requests(ch); err != nil {
			return err
		}
		return ch.Close()
	})
	return err
}

// Abort hangs up, which ends every call that waits on the connection and returns its deliveries to their queues.
func (c *Conn) Abort() {
	if c.socket != nil {
		_ = c.socket.Close()
	}
}

// Close says goodbye to the broker, but waits only briefly for its answer. It does nothing for nil.
func (c *Conn) Close() {
	if c == nil || c.socket == nil {
		return
	}
	if c.Blocked() == nil {
		timer := time.AfterFunc(closeTimeout, c.Abort)
		_ = c.amqp.Close()
		timer.Stop()
	}
	c.Abort()
	<-c.done
}

// await returns what open does, unless ctx ends first. What is opened too late is closed.
func await[T io.Closer](ctx context.Context, open func() (T, error)) (T, error) {
	type result struct {
		value T
		err   error
	}
	results := make(chan result)
	go func() {
		value, err := open()
		select {
		case results <- result{value, err}:
		case <-ctx.Done():
			if err == nil {
				_ = value.Close()
			}
		}
	}()
	select {
	case r := <-results:
		return r.value, r.err
	case <-ctx.Done():
		var none T
		return none, context.Cause(ctx)
	}
}
