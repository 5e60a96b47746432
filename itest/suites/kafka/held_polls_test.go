//go:build containers

package kafka_test

import (
	"context"
	"encoding/binary"
	"errors"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/itest"
)

// heldConn is a connection on which a fetch is never answered and never times out.
type heldConn struct {
	net.Conn
	polls *atomic.Int64
	held  atomic.Bool
}

func (c *heldConn) Write(request []byte) (int, error) {
	if len(request) < 6 || kmsg.Key(binary.BigEndian.Uint16(request[4:])) != kmsg.Fetch {
		return c.Conn.Write(request)
	}
	c.held.Store(true)
	c.polls.Add(1)
	return len(request), nil
}

// SetReadDeadline keeps a deadline that has passed, which is how the client interrupts a read.
func (c *heldConn) SetReadDeadline(deadline time.Time) error {
	if c.held.Load() && time.Until(deadline) > 0 {
		deadline = time.Time{}
	}
	return c.Conn.SetReadDeadline(deadline)
}

func (c *heldConn) SetDeadline(deadline time.Time) error {
	return errors.Join(c.SetReadDeadline(deadline), c.SetWriteDeadline(deadline))
}

// Polls last until the trial's time is up, so a handover or a stop that waited for one would last as long.
func TestStopAndHandoverDoNotWaitForAnIdlePoll(tt *testing.T) {
	t := newTrial(tt, itest.KafkaTopic{Partitions: 2})
	var polls atomic.Int64
	cfg := t.sourceConfig()
	cfg.RebalanceTimeout, t.drainTimeout = never, trialTimeout
	held := cfg
	held.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, address)
		if err != nil {
			return nil, err
		}
		context.AfterFunc(t.ctx, func() { _ = conn.Close() })
		return &heldConn{Conn: conn, polls: &polls}, nil
	}
	first, stopFirst := t.start(held, t.keep)
	t.await("a poll", func() bool { return polls.Load() > 0 })
	second, _ := t.start(cfg, t.keep)
	t.awaitShares(1, first, second)
	stopFirst()
	t.awaitShares(2, second)
	t.must(t.ctx.Err())
}
