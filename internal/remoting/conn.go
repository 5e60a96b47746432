package remoting

import (
	"bufio"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

var (
	// ErrClosed is why a connection or pool that its owner has closed takes no requests.
	ErrClosed = errors.New("closed")
	// ErrNotSent marks a failure that the server cannot have seen anything of.
	ErrNotSent = errors.New("request not sent")
)

// Credentials sign requests, unless they are empty.
type Credentials struct{ AccessKey, SecretKey, SecurityToken string }

// Dialer holds what all connections of one client share.
type Dialer struct {
	TLS         *tls.Config
	Credentials Credentials
	// Timeout bounds connecting, and each request beyond the time for which it asks to be held.
	Timeout time.Duration
	// Connect opens the plain connection.
	Connect func(ctx context.Context, network, addr string) (net.Conn, error)
	// Listener, if set, takes the requests that brokers make of a member.
	Listener Listener

	// proxied, in a pool's dialer, is set once a proxy has answered for the name servers.
	proxied *atomic.Bool
}

// Conn is one connection, on which any number of requests may be under way. It never reconnects: a broker keeps
// members and locks in memory, so what was learned on one connection says nothing about the next.
type Conn struct {
	dialer *Dialer
	addr   string
	parent *Conn    // set if this is a side connection; see proxy.go
	raw    net.Conn // beneath TLS, whose own Close would write and could block
	out    chan Command
	// changes holds a token once the broker has said that the members of a group have changed.
	changes  chan struct{}
	received atomic.Uint64 // counts frames, to tell a slow request from a dead connection

	firstSave    chan struct{} // a lock; see SaveOffset
	offsetTables sync.Map      // has each topic@group that an offset was saved for

	alive context.Context
	fail  context.CancelCauseFunc
	loops sync.WaitGroup

	mu         sync.Mutex
	lastOpaque uint32
	waiting    map[uint32]*call
	idleSides  []*Conn
	// abandonedSaves has a channel that is closed once such a save has been answered, or no longer can be.
	abandonedSaves map[groupQueue]<-chan struct{}
}

// Dial connects to a name server or broker. The caller closes the result, even after it has failed.
func (d *Dialer) Dial(ctx context.Context, addr string) (*Conn, error) { return d.dial(ctx, addr, nil) }

func (d *Dialer) dial(ctx context.Context, addr string, parent *Conn) (*Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, d.Timeout)
	defer cancel()
	raw, err := d.Connect(ctx, "tcp", addr)
	if err != nil {
		return nil, err
	}
	if tcp, ok := raw.(*net.TCPConn); ok {
		// Otherwise the kernel would go on to deliver, perhaps minutes late, saves and sends that were given up.
		_ = tcp.SetLinger(0)
	}
	stream := raw
	if d.TLS != nil {
		config := d.TLS.Clone()
		if config.ServerName == "" {
			config.ServerName, _, _ = net.SplitHostPort(addr)
		}
		secure := tls.Client(raw, config)
		if err := secure.HandshakeContext(ctx); err != nil {
			_ = raw.Close()
			return nil, fmt.Errorf("TLS handshake with %s: %w", addr, err)
		}
		stream = secure
	}
	c := &Conn{
		dialer: d, addr: addr, parent: parent, raw: raw,
		out: make(chan Command, 64), changes: make(chan struct{}, 1), waiting: map[uint32]*call{},
		firstSave: make(chan struct{}, 1), abandonedSaves: map[groupQueue]<-chan struct{}{},
	}
	c.alive, c.fail = context.WithCancelCause(context.Background())
	c.loops.Go(func() { c.abort(c.read(stream)) })
	c.loops.Go(func() { c.abort(c.write(stream)) })
	return c, nil
}

// Alive returns a context that ends, with the cause, when the connection does.
func (c *Conn) Alive() context.Context { return c.alive }

// Addr returns the address that was dialled.
func (c *Conn) Addr() string { return c.addr }

// Changes yields when the broker says that a group joined on this connection has gained or lost a member.
func (c *Conn) Changes() <-chan struct{} { return c.changes }

// Close fails what is under way and waits for the connection's goroutines.
func (c *Conn) Close() {
	c.mu.Lock()
	c.abort(ErrClosed)
	c.mu.Unlock()
	c.loops.Wait()
}

func (c *Conn) abort(cause error) {
	c.fail(fmt.Errorf("connection to %s: %w", c.addr, cause))
	_ = c.raw.Close()
}

func (c *Conn) read(stream net.Conn) error {
	in := bufio.NewReaderSize(stream, 64<<10)
	for {
		command, err := ReadCommand(in)
		if err != nil {
			return err
		}
		c.received.Add(1)
		if command.Flag&flagReply == 0 {
			c.serve(command)
		} else if call := c.forget(command.Opaque); call != nil {
			call.deliver(command)
		}
	}
}

func trySend[T any](to chan<- T, value T) {
	select {
	case to <- value:
	default:
	}
}

func (c *Conn) write(stream net.Conn) error {
	out := bufio.NewWriterSize(stream, 32<<10)
	for {
		select {
		case <-c.alive.Done():
			return ErrClosed
		case command := <-c.out:
			_, _ = out.Write(command.AppendHead(out.AvailableBuffer())) // an error sticks, and the next write has it
			_, err := out.Write(command.Body)
			if err == nil && len(c.out) == 0 {
				err = out.Flush()
			}
			if err != nil {
				return err
			}
		}
	}
}
