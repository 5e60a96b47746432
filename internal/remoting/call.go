package remoting

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"
)

// call is a request under way. Whoever starts one must call end.
type call struct {
	conn *Conn
	// onReply, if set, sees the reply as it arrives, whether or not anybody still waits. It must not block.
	onReply  func(*Command)
	opaque   uint32
	replies  chan *Command
	received uint64 // the connection's count at the start
	limit    time.Duration
	timer    *time.Timer
	err      error // why it was never sent
}

// start sends a request that the server may hold back for up to hold. It keeps the body.
func (c *Conn) start(ctx context.Context, request Command, hold time.Duration, onReply func(*Command)) *call {
	if c.dialer.Credentials.AccessKey != "" {
		request.sign(c.dialer.Credentials)
	}
	call := &call{conn: c, onReply: onReply, replies: make(chan *Command, 1), received: c.received.Load(), limit: c.dialer.Timeout + hold}
	call.timer = time.NewTimer(call.limit)
	c.mu.Lock()
	c.lastOpaque++
	call.opaque, request.Opaque = c.lastOpaque, c.lastOpaque
	c.waiting[call.opaque] = call
	c.mu.Unlock()

	if call.err = errors.Join(ctx.Err(), context.Cause(c.alive)); call.err != nil {
		return call
	}
	select {
	case c.out <- request:
	case <-ctx.Done():
		call.err = ctx.Err()
	case <-c.alive.Done():
		call.err = context.Cause(c.alive)
	case <-call.timer.C:
		call.err = call.timedOut()
	}
	return call
}

func (c *Conn) forget(opaque uint32) *call {
	c.mu.Lock()
	defer c.mu.Unlock()
	call := c.waiting[opaque]
	delete(c.waiting, opaque)
	return call
}

func (c *call) deliver(reply *Command) {
	if c.onReply != nil {
		c.onReply(reply)
	}
	c.conn.finishSide(true)
	c.replies <- reply
}

// wait returns the reply, whatever its code, or nothing if giveUp fires first.
func (c *call) wait(ctx context.Context, giveUp <-chan time.Time) (*Command, error) {
	if c.err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNotSent, c.err)
	}
	var err error
	select {
	case reply := <-c.replies:
		return reply, nil
	case <-giveUp:
	case <-ctx.Done():
		err = ctx.Err()
	case <-c.conn.alive.Done():
		err = context.Cause(c.conn.alive)
	case <-c.timer.C:
		err = c.timedOut()
	}
	if len(c.replies) > 0 {
		return <-c.replies, nil
	}
	return nil, err
}

// timedOut also ends a connection that has been silent all along, since TCP can take many minutes to notice.
func (c *call) timedOut() error {
	err := fmt.Errorf("no reply from %s within %v", c.conn.addr, c.limit)
	if c.conn.received.Load() == c.received {
		c.conn.abort(err)
	}
	return err
}

// end frees the call. With onReply it stays known until the reply has come, or can no longer be expected.
func (c *call) end() {
	c.timer.Stop()
	conn, opaque := c.conn, c.opaque
	conn.mu.Lock()
	defer conn.mu.Unlock()
	switch {
	case conn.waiting[opaque] != c:
	case c.onReply != nil && c.err == nil:
		time.AfterFunc(c.limit, func() {
			if conn.forget(opaque) != nil {
				conn.finishSide(false)
			}
		})
	default:
		delete(conn.waiting, opaque)
		conn.finishSide(false)
	}
}

// Do sends a request and returns its reply. Any code but success is also a *RefusalError. It keeps the body.
func (c *Conn) Do(ctx context.Context, request Command) (*Command, error) {
	return c.start(ctx, request, 0, nil).result(ctx)
}

// DoAll sends the requests in turn, until one fails.
func (c *Conn) DoAll(ctx context.Context, requests ...Command) error {
	for _, request := range requests {
		if _, err := c.Do(ctx, request); err != nil {
			return err
		}
	}
	return nil
}

func (c *call) result(ctx context.Context) (*Command, error) {
	defer c.end()
	reply, err := c.wait(ctx, nil)
	if err == nil && reply.Code != 0 {
		return reply, c.conn.refusal(reply)
	}
	return reply, err
}

func (c *Conn) doJSON(ctx context.Context, code int, body any) (*Command, error) {
	encoded, err := json.Marshal(body)
	if err != nil {
		return nil, err
	}
	return c.Do(ctx, Command{Code: code, Body: encoded})
}

func (c *Conn) refusal(reply *Command) error {
	return &RefusalError{Addr: c.addr, Code: reply.Code, Remark: reply.Remark}
}
