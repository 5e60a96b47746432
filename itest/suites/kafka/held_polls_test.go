//go:build containers

package kafka_test

import (
	"context"
	"encoding/binary"
	"errors"
	"net"
	"os"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"
)

// heldPolls dials connections on which a fetch is never answered.
type heldPolls struct{ started, timedOut atomic.Int64 }

type heldConn struct {
	net.Conn
	polls *heldPolls
	held  atomic.Bool
	// interrupted says that the client has cut the read short, which it does with a deadline that has passed.
	interrupted atomic.Bool
}

func (p *heldPolls) dial(ctx context.Context, network, address string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, network, address)
	return &heldConn{Conn: conn, polls: p}, err
}

func (c *heldConn) Write(request []byte) (int, error) {
	if len(request) < 6 || kmsg.Key(binary.BigEndian.Uint16(request[4:])) != kmsg.Fetch {
		return c.Conn.Write(request)
	}
	c.held.Store(true)
	c.polls.started.Add(1)
	return len(request), nil
}

func (c *heldConn) SetReadDeadline(deadline time.Time) error {
	if !deadline.IsZero() {
		c.interrupted.Store(time.Until(deadline) <= 0)
	}
	return c.Conn.SetReadDeadline(deadline)
}

func (c *heldConn) SetDeadline(deadline time.Time) error {
	return errors.Join(c.SetReadDeadline(deadline), c.SetWriteDeadline(deadline))
}

func (c *heldConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if c.held.Load() && !c.interrupted.Load() && errors.Is(err, os.ErrDeadlineExceeded) {
		c.polls.timedOut.Add(1)
	}
	return n, err
}
