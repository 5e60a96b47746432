//go:build containers

package rabbit_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit"
	"github.com/evenkeel/evenkeel/itest/proxy"
	"github.com/evenkeel/evenkeel/orderly"
)

const patience = 2 * time.Minute

func onBothTypes(t *testing.T, test func(*testing.T, rabbit.QueueType)) {
	t.Parallel()
	for _, kind := range []rabbit.QueueType{rabbit.Classic, rabbit.Quorum} {
		t.Run(string(kind), func(t *testing.T) {
			t.Parallel()
			test(t, kind)
		})
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Fatalf("got %v, want an error with %q", err, text)
	}
}

func eventually(t *testing.T, what string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !condition(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

func patiently(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	return ctx
}

func unique() string { return strings.ToLower(rand.Text()[:10]) }

func urls() []string { return []string{broker.URL()} }

// steady keeps a busy machine from passing for a dead connection.
var steady = amqp.Config{Heartbeat: time.Minute}

func faulty(t *testing.T) (*proxy.Network, amqp.Config) {
	n := proxy.New()
	t.Cleanup(func() { _ = n.Close() })
	client := steady
	client.Dial = func(network, address string) (net.Conn, error) { return n.Dial(context.Background(), network, address) }
	return n, client
}

// onBroker evaluates Erlang on the node, which does the work of several rabbitmqctl commands for the cost of one.
func onBroker(t *testing.T, expression string) {
	t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	_, err := broker.Exec(ctx, "rabbitmqctl", "eval", expression)
	check(t, err)
}

func connect(t *testing.T) *amqp.Connection {
	t.Helper()
	conn, err := amqp.DialConfig(broker.URL(), steady)
	check(t, err)
	t.Cleanup(func() { _ = conn.CloseDeadline(time.Now().Add(5 * time.Second)) })
	return conn
}

// logBuffer keeps a consumer's log, and shows it if the test fails.
type logBuffer struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (l *logBuffer) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *logBuffer) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

func (l *logBuffer) has(text string) bool { return strings.Contains(l.String(), text) }

// gate holds handlers until it is opened or the test ends.
type gate struct {
	t      *testing.T
	opened chan struct{}
}

func newGate(t *testing.T) gate { return gate{t, make(chan struct{})} }
func (g gate) open()            { close(g.opened) }

func (g gate) pass() {
	select {
	case <-g.opened:
	case <-g.t.Context().Done():
	}
}

var quickRetries = orderly.ConsumerConfig{RetryMax: 100 * time.Millisecond}

// bodies is the set of messages that were handled.
type bodies struct {
	mu  sync.Mutex
	set map[string]bool
}

func (b *bodies) add(body []byte) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.set == nil {
		b.set = map[string]bool{}
	}
	b.set[string(body)] = true
}

func (b *bodies) count() int {
	b.mu.Lock()
	defer b.mu.Unlock()
	return len(b.set)
}

var addReader sync.Once

// readOnly returns the brokers for a user who has only the read permission.
func readOnly(t *testing.T) []string {
	addReader.Do(func() {
		onBroker(t, `ok = rabbit_auth_backend_internal:add_user(<<"reader">>, <<"s3cret">>, <<"test">>),
			ok = rabbit_auth_backend_internal:set_permissions(<<"reader">>, <<"/">>, <<"">>, <<"">>, <<".*">>, <<"test">>).`)
	})
	return []string{"reader:s3cret@" + broker.Addr()}
}
