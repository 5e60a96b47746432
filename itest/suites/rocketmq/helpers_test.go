//go:build containers

package rocketmq_test

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"log/slog"
	"net"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/apache/rocketmq-client-go/v2/primitive"

	"github.com/evenkeel/evenkeel/adapters/rocketmq"
	"github.com/evenkeel/evenkeel/internal/remoting"
	"github.com/evenkeel/evenkeel/itest"
	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/itest/proxy"
	"github.com/evenkeel/evenkeel/orderly"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func await(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

func patient(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(t.Context()), patience)
	t.Cleanup(cancel)
	return ctx
}

func uniqueName() string { return "t-" + rand.Text()[:10] }

// cluster is one test's use of running brokers.
type cluster struct {
	t *testing.T
	*itest.RocketMQ
	proxied bool
}

// NameServers returns what clients are given.
func (c cluster) NameServers() []string {
	if c.proxied {
		return c.RemotingProxyAddrs()
	}
	return c.RocketMQ.NameServers()
}

// mqadmin runs the tool until it prints what is wanted. Its requests time out after a few seconds, which a busy machine
// can take.
func (c cluster) mqadmin(want *regexp.Regexp, args ...string) {
	c.t.Helper()
	await(c.t, fmt.Sprintf("mqadmin %s to print %s", args[0], want), func() bool {
		out, err := c.Java(patient(c.t), "org.apache.rocketmq.tools.command.MQAdminStartup", args...)
		if !want.MatchString(out) {
			c.t.Logf("mqadmin %s ended with %v and printed:\n%s", args[0], err, out)
		}
		return want.MatchString(out)
	})
}

func (c cluster) do(conn *remoting.Conn, request remoting.Command) {
	c.t.Helper()
	_, err := conn.Do(patient(c.t), request)
	must(c.t, err)
}

// dial connects to a broker, for requests that the adapter does not make.
func (c cluster) dial(addr string) *remoting.Conn {
	c.t.Helper()
	conn, err := (&remoting.Dialer{Timeout: patience, Connect: new(net.Dialer).DialContext}).Dial(patient(c.t), addr)
	must(c.t, err)
	c.t.Cleanup(conn.Close)
	return conn
}

func (c cluster) logger() *slog.Logger { return slog.New(slog.NewTextHandler(c.t.Output(), nil)) }

func (c cluster) client() rocketmq.ClientConfig {
	cfg := rocketmq.ClientConfig{TLS: c.TLS(), Timeout: 30 * time.Second}
	if cfg.TLS != nil {
		cfg.Credentials = primitive.Credentials{AccessKey: accessKey, SecretKey: secretKey}
	}
	return cfg
}

// topic is a topic with a group of the same name, and the settings to reach it.
type topic struct {
	cluster
	name   string
	sink   rocketmq.SinkConfig
	source rocketmq.SourceConfig
	check  *ordercheck.Checker
}

// newTopic makes a topic with so many queues on each broker.
func (c cluster) newTopic(queues int) *topic {
	c.t.Helper()
	tp := c.describe(uniqueName(), queues)
	must(c.t, c.CreateTopic(patient(c.t), itest.RocketMQTopic{Name: tp.name, Queues: queues}))
	return tp
}

func (c cluster) describe(name string, queues int) *topic {
	layout := rocketmq.Layout{}
	for _, broker := range c.BrokerNames() {
		layout[broker] = queues
	}
	return &topic{
		cluster: c, name: name, check: new(ordercheck.Checker),
		sink:   rocketmq.SinkConfig{NameServers: c.NameServers(), Client: c.client(), Layout: layout},
		source: rocketmq.SourceConfig{NameServers: c.NameServers(), Client: c.client(), Group: name, Topics: []string{name}},
	}
}

// behindNetwork has the members that join from now on connect through a network that can fail.
func (tp *topic) behindNetwork() *proxy.Network {
	network := proxy.New()
	tp.t.Cleanup(func() { must(tp.t, network.Close()) })
	tp.source.Client.Dial = network.Dial
	return network
}

func (tp *topic) producer(cfg orderly.ProducerConfig) *orderly.Producer {
	tp.t.Helper()
	sink, err := rocketmq.NewSink(tp.sink)
	must(tp.t, err)
	cfg.Logger, cfg.RetryMax = cmp.Or(cfg.Logger, tp.logger()), time.Second
	producer, err := orderly.NewProducer(sink, cfg)
	must(tp.t, err)
	tp.t.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
		defer cancel()
		_ = producer.Close(ctx) // the tests check their own sends
		_ = sink.Close()
	})
	return producer
}

// numbered returns the next few messages of the keys 0 to keys-1.
func (tp *topic) numbered(keys, each int) (msgs []orderly.Message) {
	for range each {
		for key := range keys {
			key := []byte(strconv.Itoa(key))
			msgs = append(msgs, orderly.Message{Topic: tp.name, Key: key, Value: ordercheck.Stamp(tp.check.Next(key), 16)})
		}
	}
	return msgs
}

func (tp *topic) send(p *orderly.Producer, msgs ...orderly.Message) {
	tp.t.Helper()
	must(tp.t, p.Send(patient(tp.t), msgs...))
}

func (tp *topic) verify(allowed ...ordercheck.Kind) {
	tp.t.Helper()
	if err := tp.check.Wait(patient(tp.t)); err != nil {
		tp.t.Error(err)
	}
	must(tp.t, tp.check.Report().Err(allowed...))
}

// checked is a handler for numbered messages.
func (tp *topic) checked(owner int) orderly.Handler {
	return func(_ context.Context, msg orderly.Message) error {
		call := tp.check.Begin(owner, msg.Key, ordercheck.Seq(msg.Value))
		time.Sleep(time.Millisecond)
		call.End(true)
		return nil
	}
}

// logBuffer can be read while it is written.
type logBuffer struct {
	mu   sync.Mutex
	text []byte
}

func (b *logBuffer) Write(line []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.text = append(b.text, line...)
	return len(line), nil
}

func (b *logBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return string(b.text)
}

// logger writes to the buffer and to the test's output.
func (b *logBuffer) logger(t *testing.T) *slog.Logger {
	return slog.New(slog.NewTextHandler(io.MultiWriter(t.Output(), b), nil))
}

// member is a running Consume that records what it has handled.
type member struct {
	t       *testing.T
	monitor orderly.Monitor
	log     logBuffer
	stop    func()

	mu   sync.Mutex
	msgs []orderly.Message
}

func (tp *topic) join(cfg orderly.ConsumerConfig, handle orderly.Handler) *member {
	tp.t.Helper()
	source, err := rocketmq.NewSource(tp.source)
	must(tp.t, err)
	m := &member{t: tp.t}
	cfg.Logger, cfg.Monitor = m.log.logger(tp.t), &m.monitor
	ctx, cancel := context.WithCancel(context.Background())
	result := make(chan error, 1)
	go func() {
		result <- orderly.Consume(ctx, source, func(ctx context.Context, msg orderly.Message) error {
			if handle != nil {
				if err := handle(ctx, msg); err != nil {
					return err
				}
			}
			m.mu.Lock()
			defer m.mu.Unlock()
			m.msgs = append(m.msgs, msg)
			return nil
		}, cfg)
	}()
	m.stop = sync.OnceFunc(func() {
		cancel()
		if err := <-result; err != nil {
			tp.t.Errorf("Consume: %v", err)
		}
		_ = source.Close()
	})
	tp.t.Cleanup(m.stop)
	return m
}

func (m *member) handled() []orderly.Message {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Clone(m.msgs)
}

func (m *member) awaitHandled(n int) []orderly.Message {
	m.t.Helper()
	await(m.t, strconv.Itoa(n)+" messages", func() bool { return len(m.handled()) >= n })
	return m.handled()
}

func (m *member) awaitLogged(text string) {
	m.t.Helper()
	await(m.t, "the log to say "+text, func() bool { return strings.Contains(m.log.String(), text) })
}

func (m *member) queues() (ids []int) {
	for _, state := range m.monitor.Snapshot() {
		ids = append(ids, state.Queue.ID)
	}
	return ids
}

func (m *member) awaitQueues(n int) {
	m.t.Helper()
	await(m.t, "a member to own "+strconv.Itoa(n)+" queues", func() bool { return len(m.queues()) == n })
}

func values(msgs []orderly.Message) (texts []string) {
	for _, msg := range msgs {
		texts = append(texts, string(msg.Value))
	}
	return texts
}

func equal[T comparable](t *testing.T, what string, got, want []T) {
	t.Helper()
	if !slices.Equal(got, want) {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}
