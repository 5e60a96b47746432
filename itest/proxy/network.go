// Package proxy puts a network that can fail between some clients and their brokers. Each [Network] forwards through
// loopback ports of its own, so one test can have an outage while others go on using the same broker.
package proxy

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// Network is a set of TCP proxies that fail together. Its methods may be called from many goroutines at once.
type Network struct {
	ctx     context.Context // ends with Close
	cancel  context.CancelFunc
	running sync.WaitGroup
	delay   atomic.Int64
	held    atomic.Int64

	mu        sync.Mutex
	listeners map[string]net.Listener // by target
	links     map[*link]struct{}
	renames   []rename          // only appended to
	holes     []<-chan struct{} // what new connections wait for
	refusals  int
}

// New returns a network that works until it is told otherwise. Close it after use.
func New() *Network {
	ctx, cancel := context.WithCancel(context.Background())
	return &Network{ctx: ctx, cancel: cancel, listeners: map[string]net.Listener{}, links: map[*link]struct{}{}}
}

// Addr returns a loopback address that leads to target, a host:port, through the network.
func (n *Network) Addr(target string) (string, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.ctx.Err() != nil {
		return "", fmt.Errorf("proxy: %w", net.ErrClosed)
	}
	listener := n.listeners[target]
	if listener == nil {
		var err error
		if listener, err = new(net.ListenConfig).Listen(n.ctx, "tcp", "127.0.0.1:0"); err != nil {
			return "", fmt.Errorf("proxy: %w", err)
		}
		n.listeners[target] = listener
		n.running.Go(func() { n.accept(listener, target) })
	}
	return listener.Addr().String(), nil
}

// Dial connects to target through the network. It fits the dial hooks of the Kafka and RabbitMQ clients.
func (n *Network) Dial(ctx context.Context, network, target string) (net.Conn, error) {
	addr, err := n.Addr(target)
	if err != nil {
		return nil, err
	}
	return new(net.Dialer).DialContext(ctx, network, addr)
}

// Disguise is for clients with no dial hook that learn addresses from the server, as RocketMQ's does. Wherever a reply
// spells out one of the targets, the client reads that target's [Network.Addr] instead. The two must be of one length,
// as they are when a container publishes a random port on 127.0.0.1. It cannot see into TLS.
func (n *Network) Disguise(targets ...string) error {
	for _, target := range targets {
		addr, err := n.Addr(target)
		if err != nil {
			return err
		}
		if len(addr) != len(target) {
			return fmt.Errorf("proxy: cannot disguise %s as %s, which has another length", target, addr)
		}
		n.mu.Lock()
		n.renames = append(n.renames, rename{[]byte(target), []byte(addr)})
		n.mu.Unlock()
	}
	return nil
}

// Delay makes all data arrive d late, in each direction, from now on.
func (n *Network) Delay(d time.Duration) { n.delay.Store(int64(d)) }

// Cut drops every open connection. Replies on their way are lost. Requests on their way still arrive, and the broker
// sees the connection end after them; so a broker learns nothing of a stalled connection until it is released.
func (n *Network) Cut() {
	n.mu.Lock()
	defer n.mu.Unlock()
	for l := range n.links {
		_ = l.client.Close()
	}
}

// Refuse cuts every connection, and hangs up on new ones until heal is called.
func (n *Network) Refuse() (heal func()) {
	refuse := func(change int) {
		n.mu.Lock()
		defer n.mu.Unlock()
		n.refusals += change
	}
	refuse(1)
	n.Cut()
	return sync.OnceFunc(func() { refuse(-1) })
}

// Stall silently holds up the connections that are open now. New ones work. What was held arrives after release.
func (n *Network) Stall() (release func()) { return n.hold(false) }

// Blackhole stalls all connections, new ones too, until heal is called.
func (n *Network) Blackhole() (heal func()) { return n.hold(true) }

// Open returns how many connections there are.
func (n *Network) Open() int {
	n.mu.Lock()
	defer n.mu.Unlock()
	return len(n.links)
}

// Held returns how many connections have a request held up by a stall or a black hole.
func (n *Network) Held() int { return int(n.held.Load()) }

// Close ends all connections and waits for the network's goroutines.
func (n *Network) Close() error {
	n.mu.Lock()
	n.cancel()
	var errs []error
	for _, listener := range n.listeners {
		errs = append(errs, listener.Close())
	}
	clear(n.listeners)
	n.mu.Unlock()
	n.running.Wait()
	return errors.Join(errs...)
}

func (n *Network) hold(newOnesToo bool) (release func()) {
	gate := make(chan struct{})
	n.mu.Lock()
	defer n.mu.Unlock()
	for l := range n.links {
		l.gates = append(l.gates, gate)
	}
	if newOnesToo {
		n.holes = append(n.holes, gate)
	}
	return sync.OnceFunc(func() {
		n.mu.Lock()
		defer n.mu.Unlock()
		isGate := func(c <-chan struct{}) bool { return c == gate }
		n.holes = slices.DeleteFunc(n.holes, isGate)
		for l := range n.links {
			l.gates = slices.DeleteFunc(l.gates, isGate)
		}
		close(gate)
	})
}

func (n *Network) accept(listener net.Listener, target string) {
	for {
		client, err := listener.Accept()
		if err != nil {
			return
		}
		n.mu.Lock()
		if n.refusals > 0 {
			_ = client.Close()
		} else {
			l := &link{network: n, client: client, gates: slices.Clone(n.holes), renames: n.renames}
			n.links[l] = struct{}{}
			n.running.Go(func() {
				l.forward(target)
				n.mu.Lock()
				defer n.mu.Unlock()
				delete(n.links, l)
			})
		}
		n.mu.Unlock()
	}
}
