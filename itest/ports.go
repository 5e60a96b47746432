package itest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
)

// Brokers advertise their ports, so these are chosen before the start. They lie
// below the range that kernels hand out, where no outgoing connection takes
// them, and are spaced because a RocketMQ broker also binds its neighbours.
const (
	firstPort   = 12000
	lastPort    = 30000
	portSpacing = 4
)

var loopback = netip.AddrFrom4([4]byte{127, 0, 0, 1})

type port uint16

func (p port) addr() string { return netip.AddrPortFrom(loopback, uint16(p)).String() }

// lock claims a TCP port among all users of this package by binding the UDP
// port of the same number, which the kernel frees however the process ends.
func (p port) lock() (io.Closer, error) {
	return net.ListenUDP("udp4", net.UDPAddrFromAddrPort(netip.AddrPortFrom(loopback, uint16(p))))
}

// reservePort returns a free TCP port, and its lock.
func reservePort() (port, io.Closer, error) {
	var last error
	for range 100 {
		p := port(firstPort + portSpacing*rand.IntN((lastPort-firstPort)/portSpacing))
		lock, err := p.lock()
		if err != nil {
			last = err
			continue
		}
		listener, err := net.Listen("tcp4", p.addr())
		if err != nil {
			last = errors.Join(err, lock.Close())
			continue
		}
		_ = listener.Close()
		return p, lock, nil
	}
	return 0, nil, fmt.Errorf("no free port: %w", last)
}

// A Proxy puts a TCP proxy in front of a broker. It is called once for each
// node, before the node starts, with the address to forward to, and returns the
// proxy's own address, on 127.0.0.1. The broker advertises that address, so
// clients stay behind the proxy. The caller closes its proxies.
type Proxy func(target string) (addr string, err error)

// front returns the port of a new proxy for target.
func (proxy Proxy) front(target port) (port, error) {
	addr, err := proxy(target.addr())
	if err != nil {
		return 0, fmt.Errorf("config field Proxy: %w", err)
	}
	parsed, err := netip.ParseAddrPort(addr)
	if err != nil || parsed.Addr() != loopback || parsed.Port() == 0 {
		return 0, fmt.Errorf("config field Proxy returned %q, want 127.0.0.1:port", addr)
	}
	return port(parsed.Port()), nil
}

func addrs(ports []port) []string {
	var all []string
	for _, p := range ports {
		all = append(all, p.addr())
	}
	return all
}

// dial returns a connection that is closed when ctx ends.
func dial(ctx context.Context, p port) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp4", p.addr())
	if err != nil {
		return nil, err
	}
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	return conn, nil
}
