//go:build containers

package kafka_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"regexp"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/itest"
	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/orderly"
)

// faultyJoin is a group whose first member owns both partitions when a second joins over a connection that fails.
type faultyJoin struct {
	*trial
	first, second           *orderly.Monitor
	firstJoins, secondJoins atomic.Int64
}

// newFaultyJoin calls fail with the connection that carries the second member's nth join.
func newFaultyJoin(tt *testing.T, nth int64, fail func(net.Conn)) *faultyJoin {
	t := &faultyJoin{trial: newTrial(tt, itest.KafkaTopic{Partitions: 2})}
	cfg := t.sourceConfig()
	cfg.Dial = countRequests(kmsg.JoinGroup, &t.firstJoins)
	t.first, _ = t.start(cfg, t.keep)
	t.awaitShares(2, t.first)
	t.firstJoins.Store(0)

	cfg.SessionTimeout, cfg.RebalanceTimeout = never, never
	cfg.Dial = tap(func(conn net.Conn, _ string, key kmsg.Key) {
		if key == kmsg.JoinGroup && t.secondJoins.Add(1) == nth {
			fail(conn)
		}
	})
	t.second, _ = t.start(cfg, t.keep)
	// A join that works takes two requests, of which the first only asks for a member id.
	t.await("the join to be repeated", func() bool { return t.secondJoins.Load() >= 3 })
	return t
}

// A member that the group knew of and that never came back would hold the rebalance up for its whole, long session.
func TestConnectionDroppedDuringAJoinLeavesNoStaleMember(tt *testing.T) {
	t := newFaultyJoin(tt, 2, func(conn net.Conn) { _ = conn.Close() })
	t.awaitShares(1, t.first, t.second)
}

// The answer to a first join holds the new member's id. If it is lost, the coordinator waits a session for that id, and no
// client can withdraw it. The group must go on working meanwhile.
func TestLostAnswerToAFirstJoinDelaysOnlyTheRebalance(tt *testing.T) {
	t := newFaultyJoin(tt, 1, func(conn net.Conn) {
		_, _ = conn.Read(make([]byte, 1))
		_ = conn.Close()
	})
	t.await("the first member to join the rebalance", func() bool { return t.firstJoins.Load() > 0 })
	t.send("meanwhile")
	t.expect("meanwhile")
	if kept, got := len(t.first.Snapshot()), len(t.second.Snapshot()); kept != 2 || got != 0 {
		t.Errorf("the members own %d and %d partitions while the coordinator waits", kept, got)
	}
}

// firstJoinConn holds a read lock from a join with no member id until its whole answer has come, since the loss of that
// does cost a session.
type firstJoinConn struct {
	net.Conn
	firstJoins *sync.RWMutex
	broken     *atomic.Int64 // counts the reads that found the connection cut
	answer     bytes.Buffer
}

var memberIDSuffix = regexp.MustCompile(`(-[0-9a-f]{4}){3}-[0-9a-f]{12}`)

// Write reads a first join's answer ahead. The client has no other request on a join's connection.
func (c *firstJoinConn) Write(request []byte) (int, error) {
	if len(request) < 6 || kmsg.Key(request[5]) != kmsg.JoinGroup || memberIDSuffix.Match(request) {
		return c.Conn.Write(request)
	}
	c.firstJoins.RLock()
	defer c.firstJoins.RUnlock()
	n, err := c.Conn.Write(request)
	var size int32
	if err == nil && binary.Read(io.TeeReader(c.Conn, &c.answer), binary.BigEndian, &size) == nil {
		_, _ = io.CopyN(&c.answer, c.Conn, int64(size)) // an error comes again with the client's own read
	}
	return n, err
}

func (c *firstJoinConn) Read(p []byte) (int, error) {
	if c.answer.Len() > 0 {
		return c.answer.Read(p)
	}
	n, err := c.Conn.Read(p)
	if errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET) {
		c.broken.Add(1)
	}
	return n, err
}

func TestRandomCutsCostNoSession(tt *testing.T) {
	t := newTrial(tt, itest.KafkaTopic{Partitions: 12})
	var checker ordercheck.Checker
	cfg, network := t.sourceConfig(), t.network()
	cfg.SessionTimeout, cfg.RebalanceTimeout = never, never
	var firstJoins sync.RWMutex
	var broken atomic.Int64
	cfg.Dial = func(ctx context.Context, kind, address string) (net.Conn, error) {
		conn, err := network.Dial(ctx, kind, address)
		return &firstJoinConn{Conn: conn, firstJoins: &firstJoins, broken: &broken}, err
	}
	stopTraffic := t.traffic(&checker)
	var members []*orderly.Monitor
	// On a slow machine, many cuts may find no connection in use.
	for i := 0; i < 30 || broken.Load() < 10; i++ {
		t.must(t.ctx.Err())
		if i < 30 && i%10 == 0 {
			monitor, _ := t.start(cfg, checking(&checker, i))
			members = append(members, monitor)
		}
		time.Sleep(time.Duration(30+i*37%300) * time.Millisecond)
		firstJoins.Lock()
		network.Cut()
		firstJoins.Unlock()
	}
	stopTraffic()
	ended := time.Now()
	t.must(checker.Wait(t.ctx))
	t.Logf("caught up %v after the last cut", time.Since(ended))
	t.awaitShares(4, members...)
	t.must(checker.Report().Err())
}
