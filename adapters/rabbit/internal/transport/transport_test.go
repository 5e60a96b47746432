package transport

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"net/url"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/internal/retry"
)

func TestParseBroker(t *testing.T) {
	for _, c := range []struct {
		raw    string
		secure bool
		want   string
	}{
		{"amqp://u:p@one:1234/v", false, "one:1234"},
		{" AMQP://one \n", false, "one:5672"},
		{"one", false, "one:5672"},
		{"u:p@one:99", false, "one:99"},
		{"one", true, "one:5671"},
		{"amqps://[::1]/", false, "[::1]:5671"},
		{"amqp://u:p%2F%40@one", false, "one:5672"},
	} {
		if b, err := parseBroker(c.raw, c.secure); err != nil || b.address != c.want {
			t.Errorf("%q: got %q, %v", c.raw, b.address, err)
		}
	}
	for raw, want := range map[string]string{
		" ":                           "empty",
		"http://u:hunter2@one":        "amqp://",
		"amqp://u:hunter2@":           "no host",
		"amqp://u:hunter2@one:99999":  "port",
		"amqp://u:hunter2%@one":       "percent-encode",
		"amqp://u:12/hunter2@one":     "percent-encode",
		"amqp://u:12#hunter2@one":     "percent-encode",
		"amqp://u:hunter2 x@one":      "percent-encode",
		"h:1;h:2":                     "several",
		"u:hunter2@h:1 h:2":           "several",
		"one,two":                     "several",
		"amqp://one/,amqp://two/":     "several",
		"amqp://one?heartbeat=hunter": "heartbeat",
	} {
		if _, err := parseBroker(raw, false); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter") {
			t.Errorf("%q: got %v, want %q and no secret", raw, err, want)
		}
	}
	if _, err := parseBroker("amqp://one", true); err == nil {
		t.Error("a TLS configuration was ignored")
	}
}

func FuzzParseBroker(f *testing.F) {
	for _, password := range []string{"plain", "1/2", "1?2", "1#2", "a@b", "a@b/c", "%zz", "a b"} {
		f.Add(password)
	}
	f.Fuzz(func(t *testing.T, password string) {
		// However the password is typed, no part of it may end up as the address, which is logged.
		if b, err := parseBroker("amqp://u:"+password+"@one:1/", false); err == nil && b.address != "one:1" {
			t.Fatalf("the address is %q", b.address)
		}
		if _, err := parseBroker("amqp://"+url.UserPassword("u", password).String()+"@one:1/", false); err != nil {
			t.Fatal(err)
		}
	})
}

func TestSocketNeverBlocksAWriter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		near, far := net.Pipe()
		s := newSocket(near)
		defer s.Close()
		var want []byte
		for i := range 6 {
			chunk := bytes.Repeat([]byte{byte(i)}, 1<<20)
			if _, err := s.Write(chunk); err != nil {
				t.Fatal(err)
			}
			want = append(want, chunk...)
			synctest.Wait()
		}
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if err := s.awaitRoom(ctx); !errors.Is(err, context.DeadlineExceeded) {
			t.Fatalf("with nobody reading, awaitRoom gave %v", err)
		}
		got := make([]byte, len(want))
		go func() { _, _ = io.ReadFull(far, got) }()
		if err := s.awaitRoom(t.Context()); err != nil {
			t.Fatal(err)
		}
		if synctest.Wait(); !bytes.Equal(got, want) {
			t.Fatal("the bytes differ")
		}
		_ = far.Close()
		_, _ = s.Write([]byte{1})
		synctest.Wait()
		if _, err := s.Write([]byte{2}); err == nil {
			t.Fatal("a failed write went unreported")
		}
	})
}

func TestDialGivesUpOnASilentBroker(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var tried []string
		d, err := NewDialer("Config", []string{"one", "two"}, amqp.Config{Dial: func(_, address string) (net.Conn, error) {
			tried = append(tried, address)
			near, _ := net.Pipe()
			return near, nil
		}})
		if err != nil {
			t.Fatal(err)
		}
		began := time.Now()
		if _, err = d.Dial(t.Context(), "test"); err == nil || retry.IsFinal(err) || len(tried) != 2 || time.Since(began) != 2*dialTimeout {
			t.Fatalf("tried %v in %v: %v", tried, time.Since(began), err)
		}
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		began = time.Now()
		if _, err = d.Dial(ctx, "test"); !errors.Is(err, context.DeadlineExceeded) || time.Since(began) != time.Second {
			t.Fatalf("after %v: %v", time.Since(began), err)
		}
	})
}
