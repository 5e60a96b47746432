//go:build containers

package rabbit_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"log/slog"
	"maps"
	"net"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit"
	"github.com/evenkeel/evenkeel/itest/ordercheck"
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

// queue is a plain client's view of a queue.
type queue struct {
	t    *testing.T
	name string
	ch   *amqp.Channel
	sent int
}

func openQueue(t *testing.T, name string) *queue {
	t.Helper()
	ch, err := connect(t).Channel()
	check(t, err)
	check(t, ch.Confirm(false))
	return &queue{t: t, name: name, ch: ch}
}

func newQueue(t *testing.T, kind rabbit.QueueType, args amqp.Table) *queue {
	t.Helper()
	all := amqp.Table{amqp.QueueTypeArg: string(kind)}
	maps.Copy(all, args)
	for try := 1; ; try++ {
		q := openQueue(t, unique())
		// A busy broker may let the forming of a quorum queue time out.
		if _, err := q.ch.QueueDeclare(q.name, true, false, false, false, all); err == nil || try == 4 {
			check(t, err)
			return q
		}
	}
}

// fill publishes n more messages, whose bodies count from 1.
func (q *queue) fill(n int) {
	q.t.Helper()
	var confirms []*amqp.DeferredConfirmation
	for range n {
		q.sent++
		c, err := q.ch.PublishWithDeferredConfirm("", q.name, false, false, amqp.Publishing{Body: []byte(strconv.Itoa(q.sent))})
		check(q.t, err)
		confirms = append(confirms, c)
	}
	for _, c := range confirms {
		if !c.Wait() {
			q.t.Fatal("a message was not confirmed")
		}
	}
}

func (q *queue) state() amqp.Queue {
	q.t.Helper()
	state, err := q.ch.QueueDeclarePassive(q.name, true, false, false, false, nil)
	check(q.t, err)
	return state
}

func (q *queue) awaitReady(n int) {
	q.t.Helper()
	eventually(q.t, strconv.Itoa(n)+" messages are ready", func() bool { return q.state().Messages == n })
}

// logBook keeps a consumer's log, and shows it if the test fails.
type logBook struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (l *logBook) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *logBook) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

// consumer is a running call of some Consume.
type consumer struct {
	t       *testing.T
	log     logBook
	monitor orderly.Monitor
	cancel  context.CancelFunc
	done    chan struct{}
	err     error
}

func start(t *testing.T, cfg orderly.ConsumerConfig, consume func(context.Context, orderly.ConsumerConfig) error) *consumer {
	c := &consumer{t: t, done: make(chan struct{})}
	cfg.Logger, cfg.Monitor = slog.New(slog.NewTextHandler(&c.log, &slog.HandlerOptions{Level: slog.LevelDebug})), &c.monitor
	ctx, cancel := context.WithCancel(t.Context())
	c.cancel = cancel
	go func() {
		defer close(c.done)
		c.err = consume(ctx, cfg)
	}()
	t.Cleanup(func() {
		err := c.stop()
		log := c.log.String()
		if strings.Contains(log, "s3cret") || err != nil && strings.Contains(err.Error(), "s3cret") {
			t.Error("a password reached the log or the error")
		}
		if t.Failed() {
			t.Logf("a consumer returned %v, and its log ends:\n%s", err, log[max(len(log)-3000, 0):])
		}
	})
	return c
}

func (c *consumer) wait() error {
	c.t.Helper()
	select {
	case <-c.done:
	case <-time.After(patience):
		c.t.Fatal("the consumer did not return")
	}
	return c.err
}

func (c *consumer) returned() bool {
	select {
	case <-c.done:
		return true
	default:
		return false
	}
}

func (c *consumer) stop() error {
	c.t.Helper()
	c.cancel()
	return c.wait()
}

func (c *consumer) logged(text string) int { return strings.Count(c.log.String(), text) }

func (c *consumer) awaitLog(text string, times int) {
	c.t.Helper()
	eventually(c.t, "the log says "+text, func() bool { return c.logged(text) >= times })
}

// queueState describes the first queue that the consumer has.
func (c *consumer) queueState() orderly.QueueState {
	if states := c.monitor.Snapshot(); len(states) > 0 {
		return states[0]
	}
	return orderly.QueueState{}
}

func (c *consumer) awaitShards(n int) {
	c.t.Helper()
	eventually(c.t, "a member has "+strconv.Itoa(n)+" shards", func() bool { return len(c.monitor.Snapshot()) == n })
}

func startWork(t *testing.T, cfg rabbit.WorkQueueConfig, engine orderly.ConsumerConfig, handle rabbit.DeliveryHandler) *consumer {
	t.Helper()
	if cfg.Brokers == nil {
		cfg.Brokers = urls()
	}
	cfg.Client.Heartbeat = steady.Heartbeat
	w, err := rabbit.NewWorkQueue(cfg)
	check(t, err)
	return start(t, engine, func(ctx context.Context, engine orderly.ConsumerConfig) error { return w.Consume(ctx, handle, engine) })
}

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

// judge checks the order of what its consumers handle.
type judge struct {
	checker ordercheck.Checker
	members int
}

// start runs a consumer that reports to the checker. A nil handle succeeds.
func (j *judge) start(t *testing.T, source orderly.Source, engine orderly.ConsumerConfig, handle orderly.Handler) *consumer {
	j.members++
	owner := j.members
	return start(t, engine, func(ctx context.Context, engine orderly.ConsumerConfig) error {
		return orderly.Consume(ctx, source, func(ctx context.Context, msg orderly.Message) (err error) {
			call := j.checker.Begin(owner, msg.Key, ordercheck.Seq(msg.Value))
			if handle != nil {
				err = handle(ctx, msg)
			}
			call.End(err == nil)
			return err
		}, engine)
	})
}

// stream is a topic with a group of the same name.
type stream struct {
	t    *testing.T
	name string
	judge
}

func newStream(t *testing.T, topology rabbit.Topology) *stream {
	t.Helper()
	s := &stream{t: t, name: unique()}
	check(t, s.declare(s.name, topology))
	return s
}

func (s *stream) declare(group string, topology rabbit.Topology) error {
	return rabbit.Declare(patiently(s.t), rabbit.DeclareConfig{Brokers: urls(), Client: steady, Group: group, Topics: []string{s.name}, Topology: topology})
}

func (s *stream) shard(id int) *queue {
	return openQueue(s.t, "evenkeel:shard:"+s.name+":"+s.name+":"+strconv.Itoa(id))
}

// join starts a member that reports to the checker. Unless cfg says otherwise it is warm at once and never times out.
// A nil handle succeeds.
func (s *stream) join(cfg rabbit.SourceConfig, engine orderly.ConsumerConfig, handle orderly.Handler) *consumer {
	s.t.Helper()
	cfg.Group, cfg.Topics, cfg.Client.Heartbeat = s.name, []string{s.name}, steady.Heartbeat
	if cfg.Brokers == nil {
		cfg.Brokers = urls()
	}
	if cfg.HeartbeatTimeout == 0 {
		cfg.HeartbeatTimeout, cfg.HeartbeatInterval = time.Hour, time.Second
	}
	cfg.WarmUp = max(cfg.WarmUp, time.Millisecond)
	source, err := rabbit.NewSource(cfg)
	check(s.t, err)
	return s.start(s.t, source, engine, handle)
}

// messages makes the next few messages of each of the keys 0, 1, 2 and so on.
func (s *stream) messages(keys, each int) []orderly.Message {
	var messages []orderly.Message
	for i := range keys * each {
		key := []byte(strconv.Itoa(i % keys))
		messages = append(messages, orderly.Message{Topic: s.name, Key: key, Value: ordercheck.Stamp(s.checker.Next(key), 8)})
	}
	return messages
}

func (s *stream) finish(allowed ...ordercheck.Kind) {
	s.t.Helper()
	_ = s.checker.Wait(patiently(s.t)) // the report says what is missing
	check(s.t, s.checker.Report().Err(allowed...))
}

func newProducer(t *testing.T, cfg rabbit.SinkConfig) (*orderly.Producer, *rabbit.Sink, *logBook) {
	t.Helper()
	if cfg.Brokers == nil {
		cfg.Brokers = urls()
	}
	cfg.Client.Heartbeat = steady.Heartbeat
	sink, err := rabbit.NewSink(cfg)
	check(t, err)
	log := &logBook{}
	producer, err := orderly.NewProducer(sink, orderly.ProducerConfig{Logger: slog.New(slog.NewTextHandler(log, nil)), RetryMax: time.Second})
	check(t, err)
	t.Cleanup(func() {
		_ = producer.Close(t.Context())
		check(t, sink.Close())
		if strings.Contains(log.String(), "s3cret") {
			t.Error("a password reached the log")
		}
	})
	return producer, sink, log
}

func send(t *testing.T, cfg rabbit.SinkConfig, messages ...orderly.Message) error {
	t.Helper()
	producer, _, _ := newProducer(t, cfg)
	return producer.Send(patiently(t), messages...)
}

func (l *logBook) has(text string) bool { return strings.Contains(l.String(), text) }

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

func newQueueWithDeadLetters(t *testing.T, kind rabbit.QueueType, args amqp.Table) (q, dead *queue) {
	t.Helper()
	dead = newQueue(t, rabbit.Classic, nil)
	check(t, dead.ch.ExchangeDeclare(dead.name, amqp.ExchangeFanout, true, false, false, false, nil))
	check(t, dead.ch.QueueBind(dead.name, "", dead.name, false, nil))
	all := amqp.Table{"x-dead-letter-exchange": dead.name}
	maps.Copy(all, args)
	return newQueue(t, kind, all), dead
}

// giveBack uses up deliveries of the first message, as consumers that crash would.
func (q *queue) giveBack(times int) {
	q.t.Helper()
	for range times {
		eventually(q.t, "the message is back", func() bool {
			d, ok, err := q.ch.Get(q.name, false)
			check(q.t, err)
			return ok && d.Reject(true) == nil
		})
	}
}

func (c *consumer) holds() int {
	state := c.queueState()
	return state.Buffered + state.InFlight
}
