//go:build containers

package rabbit_test

import (
	"bytes"
	"net"
	"sync/atomic"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit"
)

// slowCopies holds up the first copy that is written for longer than a stop waits for anything else.
type slowCopies struct {
	net.Conn
	delayed *atomic.Bool
}

func (c slowCopies) Write(p []byte) (int, error) {
	if bytes.Contains(p, []byte("evenkeel-moved")) && !c.delayed.Swap(true) {
		time.Sleep(11 * time.Second)
	}
	return c.Conn.Write(p)
}

func TestAStopWaitsForASlowMove(t *testing.T) {
	t.Parallel()
	q := newQueue(t, rabbit.Quorum, limited(0))
	q.fill(5)
	var delayed atomic.Bool
	client := amqp.Config{Dial: func(network, address string) (net.Conn, error) {
		conn, err := net.Dial(network, address)
		return slowCopies{conn, &delayed}, err
	}}
	worker := startWork(t, rabbit.WorkQueueConfig{Queue: q.name, Client: client, Prefetch: 10}, defaults, fail)
	eventually(t, "it holds all", func() bool { return worker.holds() == q.sent })
	if check(t, worker.stop()); !delayed.Load() {
		t.Fatal("no copy was delayed")
	}
	q.drain()
}
