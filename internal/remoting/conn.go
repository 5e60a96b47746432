package remoting

import (
	"bufio"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"strings"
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

// Reply codes that callers tell apart.
const (
	SystemError         = 1
	SystemBusy          = 2
	NotSupported        = 3
	FlushDiskTimeout    = 10
	ReplicaNotAvailable = 11
	FlushReplicaTimeout = 12
	MessageIllegal      = 13
	ServiceNotAvailable = 14
	NoPermission        = 16
	TopicNotExist       = 17
	InvalidParameter    = 29
)

// RefusalError is a reply that reports a failure.
type RefusalError struct {
	Addr   string
	Code   int
	Remark string
}

func (e *RefusalError) Error() string {
	remark, _, _ := strings.Cut(e.Remark, "\n") // the second line is a link to a FAQ
	return fmt.Sprintf("%s answered code %d: %s", e.Addr, e.Code, remark)
}

// Refused reports whether err is a refusal with this code.
func Refused(err error, code int) bool {
	refusal, ok := errors.AsType[*RefusalError](err)
	return ok && refusal.Code == code
}

// Denied reports whether err says that the server does not accept our credentials, or we its certificate.
func Denied(err error) bool {
	if _, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return true
	}
	refusal, ok := errors.AsType[*RefusalError](err)
	// The first generation of ACL has no code of its own.
	return ok && (refusal.Code == NoPermission || refusal.Code == SystemError && strings.Contains(refusal.Remark, "AclException"))
}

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
}

// Conn is one connection, on which any number of requests may be under way. It never reconnects: a broker keeps
// members and locks in memory, so what was learned on one connection says nothing about the next.
type Conn struct {
	dialer *Dialer
	addr   string
	raw    net.Conn // beneath TLS, whose own Close would write and could block
	out    chan Command
	// changes holds a token once the broker has said that the members of a group have changed.
	changes  chan struct{}
	received atomic.Uint64 // counts frames, to tell a slow request from a dead connection

	alive context.Context
	fail  context.CancelCauseFunc
	loops sync.WaitGroup

	mu         sync.Mutex
	lastOpaque uint32
	waiting    map[uint32]chan *Command
}

// Dial connects to a name server or broker. The caller closes the result, even after it has failed.
func (d *Dialer) Dial(ctx context.Context, addr string) (*Conn, error) {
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
		dialer: d, addr: addr, raw: raw,
		out: make(chan Command, 64), changes: make(chan struct{}, 1), waiting: map[uint32]chan *Command{},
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
	c.abort(ErrClosed)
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
		switch {
		case command.Flag&flagReply != 0:
			if replies := c.forget(command.Opaque); replies != nil {
				replies <- command
			}
		case command.Code == codeMembersChanged:
			offer(c.changes, struct{}{})
		case command.Flag&flagOneWay == 0:
			// An operator's tool is asking, and would otherwise wait for its timeout.
			offer(c.out, Command{Code: NotSupported, Opaque: command.Opaque, Flag: flagReply, Remark: "not supported by evenkeel"})
		}
	}
}

func offer[T any](to chan<- T, value T) {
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

func (c *Conn) forget(opaque uint32) chan *Command {
	c.mu.Lock()
	defer c.mu.Unlock()
	replies := c.waiting[opaque]
	delete(c.waiting, opaque)
	return replies
}

// call is a request under way. Its starter must end it.
type call struct {
	conn     *Conn
	opaque   uint32
	replies  chan *Command
	received uint64 // the connection's count at the start
	limit    time.Duration
	timer    *time.Timer
	err      error // why it was never sent
}

// start sends a request that the server may hold back for up to hold. It keeps the body.
func (c *Conn) start(ctx context.Context, request Command, hold time.Duration) *call {
	if c.dialer.Credentials.AccessKey != "" {
		request.sign(c.dialer.Credentials)
	}
	call := &call{conn: c, replies: make(chan *Command, 1), received: c.received.Load(), limit: c.dialer.Timeout + hold}
	call.timer = time.NewTimer(call.limit)
	c.mu.Lock()
	c.lastOpaque++
	call.opaque, request.Opaque = c.lastOpaque, c.lastOpaque
	c.waiting[call.opaque] = call.replies
	c.mu.Unlock()

	if call.err = errors.Join(ctx.Err(), context.Cause(c.alive)); call.err != nil {
		return call
	}
	select {
	case c.out <- request:
	case <-ctx.Done():
		call.err = ctx.Err()
	case <-c.alive.Done():
		call.err = context.Cause(c.alive)
	case <-call.timer.C:
		call.err = call.timedOut()
	}
	return call
}

// wait returns the reply, whatever its code, or nothing if impatience yields first.
func (c *call) wait(ctx context.Context, impatience <-chan time.Time) (*Command, error) {
	if c.err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNotSent, c.err)
	}
	var err error
	select {
	case reply := <-c.replies:
		return reply, nil
	case <-impatience:
	case <-ctx.Done():
		err = ctx.Err()
	case <-c.conn.alive.Done():
		err = context.Cause(c.conn.alive)
	case <-c.timer.C:
		err = c.timedOut()
	}
	if len(c.replies) > 0 {
		return <-c.replies, nil
	}
	return nil, err
}

// timedOut also ends a connection that has been silent all along, since TCP can take many minutes to notice.
func (c *call) timedOut() error {
	err := fmt.Errorf("no reply from %s within %v", c.conn.addr, c.limit)
	if c.conn.received.Load() == c.received {
		c.conn.abort(err)
	}
	return err
}

func (c *call) end() {
	c.timer.Stop()
	c.conn.forget(c.opaque)
}

// Do sends a request and returns its reply. Any code but success is a *RefusalError. It keeps the body.
func (c *Conn) Do(ctx context.Context, request Command) (*Command, error) {
	call := c.start(ctx, request, 0)
	defer call.end()
	reply, err := call.wait(ctx, nil)
	if err == nil && reply.Code != 0 {
		return nil, c.refusal(reply)
	}
	return reply, err
}

func (c *Conn) refusal(reply *Command) error {
	return &RefusalError{Addr: c.addr, Code: reply.Code, Remark: reply.Remark}
}
