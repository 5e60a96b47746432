//go:build containers

// Package brokers tests the kit itself, with each broker's stock client.
package brokers

import (
	"context"
	"io"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/evenkeel/evenkeel/itest"
)

var account = itest.Credentials{User: "shop-1", Password: "s3cret.word"}

func testContext(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 8*time.Minute)
	t.Cleanup(cancel)
	return ctx
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func closeLater(t *testing.T, c io.Closer) {
	t.Cleanup(func() {
		if err := c.Close(); err != nil {
			t.Error(err)
		}
	})
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Fatalf("got error %v, want one with %q", err, text)
	}
}

// eventually retries try until it succeeds.
func eventually(ctx context.Context, t *testing.T, try func() error) {
	t.Helper()
	for err := try(); err != nil; err = try() {
		select {
		case <-ctx.Done():
			t.Fatal(err)
		case <-time.After(100 * time.Millisecond):
		}
	}
}

// A tap is a set of proxies that notice a word on its way to the broker.
type tap struct {
	t    *testing.T
	word string
	seen atomic.Bool
}

func (p *tap) proxy(target string) (string, error) {
	if err := itest.RequireLoopback(target); err != nil {
		return "", err
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	closeLater(p.t, listener)
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			go p.forward(client, target)
		}
	}()
	return listener.Addr().String(), nil
}

func (p *tap) forward(client net.Conn, target string) {
	defer client.Close()
	broker, err := net.Dial("tcp", target)
	if err != nil {
		return
	}
	var replies sync.WaitGroup
	replies.Go(func() {
		_, _ = io.Copy(client, broker)
		_ = client.Close()
	})
	_, _ = io.Copy(broker, io.TeeReader(client, &watcher{tap: p}))
	_ = broker.Close()
	replies.Wait()
}

type watcher struct {
	*tap
	tail string // the word may span two reads
}

func (w *watcher) Write(b []byte) (int, error) {
	text := w.tail + string(b)
	if strings.Contains(text, w.word) {
		w.seen.Store(true)
	}
	w.tail = text[max(0, len(text)-len(w.word)):]
	return len(b), nil
}
