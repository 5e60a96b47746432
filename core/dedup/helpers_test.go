package dedup_test

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"

	"github.com/evenkeel/evenkeel/core/dedup"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	ms  = time.Millisecond
	sec = time.Second
)

var silent = slog.New(slog.DiscardHandler)

func newQueue[K comparable, V any](t *testing.T, cfg dedup.Config) *dedup.Queue[K, V] {
	t.Helper()
	q, err := dedup.New[K, V](cfg)
	if err != nil {
		t.Fatal(err)
	}
	return q
}

func add[K comparable, V any](t *testing.T, q *dedup.Queue[K, V], key K, value V) {
	if err := q.Add(t.Context(), key, value); err != nil {
		t.Errorf("Add(%v): %v", key, err)
	}
}

// background calls f on a goroutine that the test waits for. The result waits for f's.
func background(t *testing.T, f func() error) (wait func() error) {
	result := make(chan error, 1)
	go func() { result <- f() }()
	wait = sync.OnceValue(func() error { return <-result })
	t.Cleanup(func() { _ = wait() })
	return wait
}

// run runs q until it is closed and empty, or the test ends.
func run[K comparable, V any](t *testing.T, q *dedup.Queue[K, V], handle func(context.Context, K, V) error) (wait func() error) {
	return background(t, func() error { return q.Run(t.Context(), handle) })
}

// pass lets virtual time go by, and everything that is due happen.
func pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

// timeline records handler calls as "key=value@time".
type timeline struct {
	mu    sync.Mutex
	start time.Time
	calls []string
}

func newTimeline() *timeline { return &timeline{start: time.Now()} }

func (l *timeline) handle(_ context.Context, key string, value int) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.calls = append(l.calls, fmt.Sprintf("%s=%d@%v", key, value, time.Since(l.start).Truncate(ms)))
	return nil
}

func (l *timeline) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return strings.Join(l.calls, " ")
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func mentions(t *testing.T, err error, part string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), part) {
		t.Errorf("got error %v, want one that mentions %q", err, part)
	}
}
