package transport

import (
	"bufio"
	"context"
	"net"
	"sync"
)

const (
	// backlogLimit is how many unsent bytes make a publisher wait.
	backlogLimit = 4 << 20
	// readBuffer replaces the client's 4 KiB, which costs a system call for every dozen small deliveries.
	readBuffer = 64 << 10
)

// socket is a net.Conn whose Write never blocks. The client writes each publish and each ack on its own, under locks,
// and cannot be interrupted there. Here they are joined into few system calls, and a broker that has stopped reading
// holds up only those who call awaitRoom.
type socket struct {
	net.Conn
	in *bufio.Reader

	mu      sync.Mutex
	pending []byte
	taken   chan struct{} // closed when pending is next taken; nil while nobody waits for that
	err     error

	wake chan struct{} // closed once err is set
	done chan struct{}
}

func newSocket(raw net.Conn) *socket {
	s := &socket{Conn: raw, in: bufio.NewReaderSize(raw, readBuffer), wake: make(chan struct{}, 1), done: make(chan struct{})}
	go s.flush()
	return s
}

func (s *socket) Read(p []byte) (int, error) { return s.in.Read(p) }

func (s *socket) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err != nil {
		return 0, s.err
	}
	s.pending = append(s.pending, p...)
	select {
	case s.wake <- struct{}{}:
	default:
	}
	return len(p), nil
}

func (s *socket) flush() {
	defer close(s.done)
	var out []byte
	for range s.wake {
		s.mu.Lock()
		out, s.pending = s.pending, out[:0]
		if s.taken != nil {
			close(s.taken)
			s.taken = nil
		}
		s.mu.Unlock()
		if len(out) == 0 {
			continue
		}
		if _, err := s.Conn.Write(out); err != nil {
			s.fail(err)
			return
		}
		if cap(out) > 2*backlogLimit {
			out = nil
		}
	}
}

// awaitRoom returns once the backlog is under its limit or the socket has failed.
func (s *socket) awaitRoom(ctx context.Context) error {
	for {
		s.mu.Lock()
		if len(s.pending) < backlogLimit {
			s.mu.Unlock()
			return nil
		}
		if s.taken == nil {
			s.taken = make(chan struct{})
		}
		taken := s.taken
		s.mu.Unlock()
		select {
		case <-taken:
		case <-s.done:
			return nil
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// fail closes the connection, which the client's reader then reports.
func (s *socket) fail(err error) {
	s.mu.Lock()
	first := s.err == nil
	if first {
		s.err = err
		close(s.wake)
	}
	s.mu.Unlock()
	if first {
		_ = s.Conn.Close()
	}
}

// Close drops what is unsent. An orderly shutdown has had the broker's reply by then.
func (s *socket) Close() error {
	s.fail(net.ErrClosed)
	<-s.done
	return nil
}
