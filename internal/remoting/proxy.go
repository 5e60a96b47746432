package remoting

import (
	"context"
	"time"
)

// RocketMQ's proxy drops a reply, with no error, while 64 KiB of earlier ones wait on the same connection. So there a
// request whose reply may be large gets a connection to itself, called a side connection. Those are reused, and end
// with their parent.

// proxyPulls bounds the pulls that one queue has under way through a proxy, since each takes a connection.
const proxyPulls = 4

// fromProxy reports whether a proxy has answered a request to a name server, which does not set this field.
func fromProxy(reply *Command) bool {
	_, ok := reply.Fields["MSG_REGION"]
	return ok
}

func (c *Conn) proxied() bool { return c.dialer.proxied != nil && c.dialer.proxied.Load() }

// startLarge is start for a request whose reply may be large.
func (c *Conn) startLarge(ctx context.Context, request Command, hold time.Duration, onReply func(*Command)) *call {
	if !c.proxied() {
		return c.start(ctx, request, hold, onReply)
	}
	side, err := c.takeSide(ctx)
	if err != nil {
		return &call{conn: c, timer: time.NewTimer(0), err: err}
	}
	return side.start(ctx, request, hold, onReply)
}

func (c *Conn) takeSide(ctx context.Context) (*Conn, error) {
	c.mu.Lock()
	for len(c.idleSides) > 0 {
		side := c.idleSides[len(c.idleSides)-1]
		if c.idleSides = c.idleSides[:len(c.idleSides)-1]; side.alive.Err() == nil {
			c.mu.Unlock()
			return side, nil
		}
	}
	if err := context.Cause(c.alive); err != nil {
		c.mu.Unlock()
		return nil, err
	}
	c.loops.Add(1) // under the lock, which Close takes before it waits
	c.mu.Unlock()

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(c.alive, cancel)()
	side, err := c.dialer.dial(ctx, c.addr, c)
	if err != nil {
		c.loops.Done()
		return nil, err
	}
	go func() {
		defer c.loops.Done()
		select {
		case <-c.alive.Done():
		case <-side.alive.Done():
		}
		side.Close()
	}()
	return side, nil
}

// finishSide frees a side connection for the next request, or ends it if its reply may still come.
func (c *Conn) finishSide(answered bool) {
	switch {
	case c.parent == nil:
	case !answered:
		c.abort(ErrClosed)
	default:
		c.parent.mu.Lock()
		defer c.parent.mu.Unlock()
		c.parent.idleSides = append(c.parent.idleSides, c)
	}
}
