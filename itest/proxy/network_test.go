package proxy_test

import (
	"errors"
	"io"
	"net"
	"os"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/evenkeel/evenkeel/itest/proxy"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type fixture struct {
	*testing.T
	*proxy.Network
	listener net.Listener
}

func setUp(t *testing.T) fixture {
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	f := fixture{t, proxy.New(), listener}
	f.check(err)
	t.Cleanup(func() { f.check(errors.Join(f.Close(), listener.Close())) })
	return f
}

func (f fixture) check(err error) {
	f.Helper()
	if err != nil {
		f.Fatal(err)
	}
}

func (f fixture) keep(conn net.Conn, err error) net.Conn {
	f.Helper()
	f.check(err)
	f.Cleanup(func() { _ = conn.Close() })
	return conn
}

func (f fixture) dial() net.Conn {
	return f.keep(f.Dial(f.Context(), "tcp", f.listener.Addr().String()))
}

func (f fixture) connect() (client, server net.Conn) { return f.dial(), f.keep(f.listener.Accept()) }

func (f fixture) say(conn net.Conn, text string) {
	f.Helper()
	_, err := io.WriteString(conn, text)
	f.check(err)
}

func (f fixture) hear(conn net.Conn, want string) {
	f.Helper()
	f.check(conn.SetReadDeadline(time.Now().Add(time.Minute)))
	got := make([]byte, len(want))
	if _, err := io.ReadFull(conn, got); err != nil || string(got) != want {
		f.Fatalf("read %q, %v; want %q", got, err, want)
	}
}

func (f fixture) hearNothing(conn net.Conn, wait time.Duration, wantClosed bool) {
	f.Helper()
	f.check(conn.SetReadDeadline(time.Now().Add(wait)))
	if n, err := conn.Read(make([]byte, 1)); n > 0 || errors.Is(err, os.ErrDeadlineExceeded) == wantClosed {
		f.Fatalf("read %d bytes, %v; want none, and closed = %v", n, err, wantClosed)
	}
}

func (f fixture) silent(conn net.Conn) { f.Helper(); f.hearNothing(conn, 50*time.Millisecond, false) }
func (f fixture) closed(conn net.Conn) { f.Helper(); f.hearNothing(conn, time.Minute, true) }

func TestDelayHoldsBothDirections(t *testing.T) {
	f := setUp(t)
	client, server := f.connect()
	f.Delay(30 * time.Millisecond)
	start := time.Now()
	f.say(client, "ping")
	f.hear(server, "ping")
	f.say(server, "pong")
	f.hear(client, "pong")
	if took := time.Since(start); took < 60*time.Millisecond {
		t.Errorf("the round trip took %v", took)
	}
}

func TestRefuse(t *testing.T) {
	f := setUp(t)
	client, server := f.connect()
	heal := f.Refuse()
	f.closed(client)
	f.closed(server)
	f.closed(f.dial())
	heal()
	client, server = f.connect()
	f.say(client, "back")
	f.hear(server, "back")
}

func TestAStalledRequestArrivesAfterItsRetry(t *testing.T) {
	f := setUp(t)
	client, server := f.connect()
	release := f.Stall()
	f.say(client, "first")
	for f.Held() == 0 {
		time.Sleep(time.Millisecond)
	}
	f.Cut()
	f.closed(client)
	client2, server2 := f.connect()
	f.say(client2, "retry")
	f.hear(server2, "retry")
	f.silent(server)
	release()
	f.hear(server, "first")
	f.closed(server)
}

func TestBlackholeHoldsOldAndNewConnections(t *testing.T) {
	f := setUp(t)
	client, server := f.connect()
	heal := f.Blackhole()
	f.say(server, "old")
	fresh := f.dial()
	f.say(fresh, "new")
	f.silent(client)
	f.silent(fresh)
	f.check(f.listener.(*net.TCPListener).SetDeadline(time.Now().Add(10 * time.Millisecond)))
	if _, err := f.listener.Accept(); err == nil {
		t.Fatal("a connection got through")
	}
	f.check(f.listener.(*net.TCPListener).SetDeadline(time.Time{}))
	heal()
	f.hear(client, "old")
	f.hear(f.keep(f.listener.Accept()), "new")
}

func TestDisguise(t *testing.T) {
	f := setUp(t)
	target := f.listener.Addr().String()
	f.check(f.Disguise(target))
	addr, err := f.Addr(target)
	f.check(err)
	client, server := f.connect()
	f.say(server, `{"0":"`+target+`"} 127.`)
	f.hear(client, `{"0":"`+addr+`"} 127.`)
	if f.Disguise("127.0.0.1:1") == nil {
		t.Error("an address of another length was accepted")
	}
}
