package conformance_test

import (
	"context"
	"encoding/binary"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/evenkeel/evenkeel/itest/conformance"
	"github.com/evenkeel/evenkeel/itest/internal/harness"
	"github.com/evenkeel/evenkeel/itest/proxy"
	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/orderlytest"
)

// TestInMemoryBroker runs one kind at a time, and beside no other test: cases that starve each other lose their sessions.
func TestInMemoryBroker(t *testing.T) {
	for name, like := range map[string]orderlytest.Kind{
		"Kafka": orderlytest.Kafka, "RocketMQ": orderlytest.RocketMQ, "RabbitMQ": orderlytest.RabbitMQ,
	} {
		t.Run(name, func(t *testing.T) { conformance.Run(t, inMemory(t, like)) })
	}
}

func inMemory(t *testing.T, like orderlytest.Kind) conformance.Harness {
	broker, relay := new(orderlytest.Broker), startRelay(t)
	sources := func(timeout time.Duration) harness.SourceFunc {
		return func(via *proxy.Network, group, topic string) (conformance.Source, error) {
			return broker.NewSource(orderlytest.SourceConfig{
				Group: group, Topics: []string{topic}, Like: like, Network: relay.network(via), Session: timeout,
			}), nil
		}
	}
	return conformance.Harness{
		CreateTopic: func(_ context.Context, topic string, queues int, _ []string) error {
			return broker.CreateTopic(topic, queues)
		},
		NewSink: func(via *proxy.Network, _ int) (conformance.Sink, error) {
			return broker.NewSink(orderlytest.SinkConfig{Network: relay.network(via), Refuse: func(msg orderly.Message) error {
				if _, spoiled := msg.Header("spoiled"); spoiled {
					return errors.New("spoiled")
				}
				return nil
			}}), nil
		},
		NewSource:            sources(harness.Session),
		NewLongSessionSource: sources(harness.LongSession),
		Spoil:                func(msg *orderly.Message) { msg.Headers = []orderly.Header{{Key: "spoiled"}} },
		SavesGaps:            like != orderlytest.RocketMQ,
		Outage:               harness.Session + 2*time.Second,
	}
}

// relay puts the suite's networks in front of a broker that has no sockets: a request is delivered when its number has
// come through TCP, and answered when the number has come back.
type relay struct {
	addr    string
	numbers atomic.Uint64
	pending sync.Map // deliver functions, by number
}

func startRelay(t *testing.T) *relay {
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = listener.Close() })
	r := &relay{addr: listener.Addr().String()}
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go r.serve(conn)
		}
	}()
	return r
}

func (r *relay) serve(conn net.Conn) {
	defer conn.Close()
	for number := uint64(0); binary.Read(conn, binary.BigEndian, &number) == nil; {
		if deliver, found := r.pending.LoadAndDelete(number); found {
			deliver.(func())()
		}
		_ = binary.Write(conn, binary.BigEndian, number)
	}
}

// network keeps its connections between requests, as a client does, so that a stall can hold one up.
func (r *relay) network(via *proxy.Network) orderlytest.Network {
	idle := make(chan net.Conn, 64)
	return func(ctx context.Context, deliver func()) (err error) {
		var conn net.Conn
		select {
		case conn = <-idle:
		default:
			if conn, err = via.Dial(ctx, "tcp", r.addr); err != nil {
				return err
			}
		}
		number := r.numbers.Add(1)
		r.pending.Store(number, deliver)
		stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
		err = errors.Join(binary.Write(conn, binary.BigEndian, number), binary.Read(conn, binary.BigEndian, &number))
		if stop() && err == nil {
			idle <- conn
		} else {
			_ = conn.Close()
		}
		return err
	}
}
