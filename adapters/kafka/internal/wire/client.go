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
	"hash/maphash"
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
	// DefaultClientID is the client id if none is given.
	DefaultClientID = "evenkeel"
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
	refusals  atomic.Int64
	seed      maphash.Seed

	life context.Context
	end  context.CancelFunc

	mu      sync.Mutex
	idle    map[string][]*conn
	brokers map[int32]string     // from the last metadata
	failed  map[string]time.Time // when each broker last failed Any
	turn    int
}

// New returns a client. It does no I/O.
func New(cfg Config) *Client {
	cfg.ClientID = cmp.Or(cfg.ClientID, DefaultClientID)
	if cfg.Dial == nil {
		cfg.Dial = new(net.Dialer).DialContext
	}
	c := &Client{cfg: cfg, formatter: kmsg.NewRequestFormatter(kmsg.FormatterClientID(cfg.ClientID)), idle: map[string][]*conn{}}
	c.seed, c.failed = maphash.MakeSeed(), map[string]time.Time{}
	c.life, c.end = context.WithCancel(context.Background())
	return c
}

// Close closes every connection, those of [Client.Connect] too, and fails the requests that are under way.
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

// ownedConn closes with its client.
type ownedConn struct {
	net.Conn
	disown func() bool
}

func (c ownedConn) Close() error {
	c.disown()
	return c.Conn.Close()
}

// dial does TLS itself, so that Connect can reach the stream on top of it.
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

// Connect returns a new connection that is ready for requests. It is closed with the client at the latest.
func (c *Client) Connect(ctx context.Context, address string) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, Timeout) // kafka-go's SASL exchange has no timeout of its own
	defer cancel()
	stream, err := c.dial(ctx, "tcp", address)
	if err == nil {
		keep := context.AfterFunc(ctx, func() { _ = stream.Close() })
		dialer := kafkago.Dialer{
			ClientID: c.cfg.ClientID, SASLMechanism: c.cfg.SASL,
			DialFunc: func(context.Context, string, string) (net.Conn, error) { return stream, nil },
		}
		if _, err = dialer.DialContext(ctx, "tcp", address); !keep() {
			return nil, fmt.Errorf("authenticating: %w", ctx.Err())
		}
	}
	switch {
	case err == nil:
		c.proven.Store(true)
		return stream, nil
	case !c.proven.Load() && refusesUs(err) && c.refusals.Add(1) > 1:
		return nil, lastingError{err}
	default:
		return nil, err
	}
}

func (c *Client) connection(ctx context.Context, address string) (*conn, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	if conn := c.take(address); conn != nil {
		return conn, nil
	}
	stream, err := c.Connect(ctx, address)
	return &conn{Conn: stream}, err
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
