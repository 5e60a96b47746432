package remoting

import (
	"context"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/singleflight"
)

// Pool keeps one connection per address, and replaces it when it has failed.
type Pool struct {
	dialer *Dialer
	dials  singleflight.Group

	open    context.Context
	close   context.CancelFunc
	dialing sync.WaitGroup

	mu    sync.Mutex
	conns map[string]*Conn
}

// NewPool returns an empty pool.
func NewPool(dialer *Dialer) *Pool {
	own := *dialer
	own.proxied = new(atomic.Bool)
	p := &Pool{dialer: &own, conns: map[string]*Conn{}}
	p.open, p.close = context.WithCancel(context.Background())
	return p
}

// Dial returns a connection that is not shared, and is the caller's to close.
func (p *Pool) Dial(ctx context.Context, addr string) (*Conn, error) { return p.dialer.Dial(ctx, addr) }

// Get returns the connection to addr, which stays the pool's. Callers that arrive together share one attempt.
func (p *Pool) Get(ctx context.Context, addr string) (*Conn, error) {
	if conn := p.working(addr); conn != nil {
		return conn, nil
	}
	select {
	case result := <-p.dials.DoChan(addr, func() (any, error) { return p.dial(addr) }):
		conn, _ := result.Val.(*Conn)
		return conn, result.Err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (p *Pool) working(addr string) *Conn {
	p.mu.Lock()
	defer p.mu.Unlock()
	if conn := p.conns[addr]; conn != nil && conn.alive.Err() == nil {
		return conn
	}
	return nil
}

func (p *Pool) dial(addr string) (*Conn, error) {
	if conn := p.working(addr); conn != nil {
		return conn, nil
	}
	p.mu.Lock()
	if p.Closed() {
		p.mu.Unlock()
		return nil, ErrClosed
	}
	p.dialing.Add(1)
	defer p.dialing.Done()
	p.mu.Unlock()

	conn, err := p.dialer.Dial(p.open, addr)
	if err != nil {
		return nil, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	// Brokers may come back at new addresses, so every dead entry goes, not only this one.
	for other, old := range p.conns {
		if old.alive.Err() != nil {
			old.Close()
			delete(p.conns, other)
		}
	}
	p.conns[addr] = conn
	return conn, nil
}

// Closed reports whether Close has been called.
func (p *Pool) Closed() bool { return p.open.Err() != nil }

// Close ends every connection and attempt, and waits for them.
func (p *Pool) Close() {
	p.mu.Lock()
	p.close()
	p.mu.Unlock()
	p.dialing.Wait()

	p.mu.Lock()
	defer p.mu.Unlock()
	for _, conn := range p.conns {
		conn.Close()
	}
	clear(p.conns)
}
