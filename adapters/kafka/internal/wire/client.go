// Package wire sends single Kafka requests over connections that kafka-go has dialled and authenticated.
//
// kafka-go's own Client cannot serve here: it keeps stale leaders for seconds, sends heartbeats to any broker, leaves a
// cancelled long poll running, and does not say whether a failed request was written.
package wire

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/sasl"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// Config says how to reach a cluster. Only Brokers, which has been through [Addresses], is required.
type Config struct {
	Brokers  []string
	TLS      *tls.Config
	SASL     sasl.Mechanism
	ClientID string
	Dial     func(ctx context.Context, network, address string) (net.Conn, error)
}

const (
	// Timeout bounds a connection attempt, and a request that the broker can answer at once.
	Timeout = 10 * time.Second

	// An older idle connection is not used: a firewall may have dropped it without a word.
	maxIdle        = 2 * time.Minute
	maxIdlePerHost = 8
)

// ErrClosed says that the client was closed.
var ErrClosed = errors.New("closed")

// Client is a pool of connections. It has no goroutines, and is safe for concurrent use.
type Client struct {
	cfg       Config
	formatter *kmsg.RequestFormatter
	proven    atomic.Bool // a connection has been set up, so the credentials and certificates were right once

	life context.Context
	end  context.CancelFunc

	mu      sync.Mutex
	idle    map[string][]*conn
	brokers map[int32]string // from the last metadata
	lastAny string           // the broker that answered Any last
}

// New returns a client. It does no I/O.
func New(cfg Config) *Client {
	cfg.ClientID = cmp.Or(cfg.ClientID, "evenkeel")
	if cfg.Dial == nil {
		cfg.Dial = new(net.Dialer).DialContext
	}
	c := &Client{cfg: cfg, formatter: kmsg.NewRequestFormatter(kmsg.FormatterClientID(cfg.ClientID)), idle: map[string][]*conn{}}
	c.life, c.end = context.WithCancel(context.Background())
	return c
}

// Close closes every connection, those of [Client.Dialer] too, and fails the requests that are under way.
func (c *Client) Close() {
	c.end()
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, conns := range c.idle {
		for _, conn := range conns {
			_ = conn.Close()
		}
	}
	clear(c.idle)
}

// Dialer returns a dialer for kafka-go's own use.
func (c *Client) Dialer() *kafkago.Dialer {
	return &kafkago.Dialer{ClientID: c.cfg.ClientID, Timeout: Timeout, DialFunc: c.dial, SASLMechanism: c.cfg.SASL}
}

// ownedConn closes with its client.
type ownedConn struct {
	net.Conn
	disown func() bool
}

func (c ownedConn) Close() error {
	c.disown()
	return c.Conn.Close()
}

// dial does TLS itself, so that connect can reach the stream on top of it.
func (c *Client) dial(ctx context.Context, network, address string) (net.Conn, error) {
	if c.life.Err() != nil {
		return nil, ErrClosed
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(c.life, cancel)()
	plain, err := c.cfg.Dial(ctx, network, address)
	if err != nil {
		return nil, err
	}
	var stream net.Conn = ownedConn{plain, context.AfterFunc(c.life, func() { _ = plain.Close() })}
	if c.cfg.TLS == nil {
		return stream, nil
	}
	cfg := c.cfg.TLS.Clone()
	if cfg.ServerName == "" {
		cfg.ServerName, _, _ = net.SplitHostPort(address)
	}
	secure := tls.Client(stream, cfg)
	if err := secure.HandshakeContext(ctx); err != nil {
		_ = stream.Close()
		return nil, fmt.Errorf("TLS handshake: %w", err)
	}
	return secure, nil
}

func (c *Client) connect(ctx context.Context, address string) (*conn, error) {
	ctx, cancel := context.WithTimeout(ctx, Timeout) // kafka-go's SASL exchange has no timeout of its own
	defer cancel()
	var stream net.Conn
	keep := func() bool { return true }
	dialer := c.Dialer()
	dialer.DialFunc = func(dialCtx context.Context, network, address string) (_ net.Conn, err error) {
		if stream, err = c.dial(dialCtx, network, address); err == nil {
			keep = context.AfterFunc(ctx, func() { _ = stream.Close() })
		}
		return stream, err
	}
	_, err := dialer.DialContext(ctx, "tcp", address)
	if !keep() {
		return nil, ctx.Err()
	}
	if err != nil {
		if !c.proven.Load() && refusesUs(err) {
			err = lastingError{err}
		}
		return nil, err
	}
	c.proven.Store(true)
	return &conn{Conn: stream}, nil
}

func (c *Client) connection(ctx context.Context, address string) (*conn, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	if conn := c.take(address); conn != nil {
		return conn, nil
	}
	return c.connect(ctx, address)
}

// take returns an idle connection, or nil.
func (c *Client) take(address string) *conn {
	c.mu.Lock()
	defer c.mu.Unlock()
	conns := c.idle[address]
	if len(conns) == 0 {
		return nil
	}
	last := conns[len(conns)-1]
	if time.Since(last.used) > maxIdle {
		c.dropIdle(address)
		return nil
	}
	c.idle[address] = conns[:len(conns)-1]
	return last
}

// dropIdle needs the lock.
func (c *Client) dropIdle(address string) {
	for _, conn := range c.idle[address] {
		_ = conn.Close()
	}
	delete(c.idle, address)
}

// put returns a connection to the pool. What broke a connection has likely broken its idle siblings too.
func (c *Client) put(address string, conn *conn, broken bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if broken {
		c.dropIdle(address)
	}
	if broken || len(c.idle[address]) >= maxIdlePerHost || c.life.Err() != nil {
		_ = conn.Close()
		return
	}
	conn.used = time.Now()
	c.idle[address] = append(c.idle[address], conn)
}

// Do sends req, at the version that is set on it, to the broker at address, and reads the answer into resp. Byte slices
// in resp point into *buffer, which is grown as needed and may be nil. The broker gets [Timeout] plus wait to answer.
func (c *Client) Do(ctx context.Context, address string, req kmsg.Request, resp kmsg.Response, wait time.Duration, buffer *[]byte) error {
	conn, err := c.connection(ctx, address)
	if err != nil {
		return unsentError{fmt.Errorf("broker %s: %w", address, err)}
	}
	if buffer == nil {
		buffer = new([]byte)
	}
	err = conn.SetDeadline(time.Now().Add(Timeout + wait))
	keep := context.AfterFunc(ctx, func() { _ = conn.Close() })
	if err == nil {
		err = conn.exchange(c.formatter, req, resp, buffer)
	}
	if !keep() {
		if err == nil {
			return nil
		}
		return fmt.Errorf("broker %s: %w", address, ctx.Err())
	}
	c.put(address, conn, err != nil)
	if err != nil {
		return fmt.Errorf("broker %s: %s: %w", address, kmsg.NameForKey(req.Key()), err)
	}
	return nil
}
