//go:build containers

// Package kafka_test runs the Kafka Source and Sink against a real broker.
package kafka_test

import (
	"bytes"
	"context"
	"errors"
	"log"
	"log/slog"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"
	"go.uber.org/goleak"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/itest"
	"github.com/evenkeel/evenkeel/orderly"
)

var (
	cluster     *itest.Kafka
	credentials = itest.Credentials{User: "app", Password: "right-secret"}
)

// metadataLimit is below the default, so that the Source has to find it out.
const metadataLimit = 3000

const (
	saslLifetime = 4 * time.Second
	trialTimeout = 3 * time.Minute
	// never is a time-out that no test lasts long enough to reach.
	never = 20 * time.Minute
)

func TestMain(m *testing.M) {
	var err error
	cluster, err = itest.StartKafka(context.Background(), itest.KafkaConfig{
		TLS: true, Credentials: credentials,
		Settings: map[string]string{
			"connections.max.reauth.ms": strconv.FormatInt(saslLifetime.Milliseconds(), 10),
			"offset.metadata.max.bytes": strconv.Itoa(metadataLimit), "auto.create.topics.enable": "true",
		},
	})
	if err != nil {
		log.Fatal(err)
	}
	others := goleak.IgnoreCurrent()
	code := m.Run()
	if err := errors.Join(cluster.Close(), goleak.Find(others, goleak.IgnoreAnyFunction("net/http.(*persistConn).readLoop"),
		goleak.IgnoreAnyFunction("net/http.(*persistConn).writeLoop"))); err != nil {
		log.Fatal(err)
	}
	os.Exit(code)
}

// trial is one test's topic, with a group of the same name.
type trial struct {
	*testing.T
	ctx     context.Context
	cluster *itest.Kafka
	topic   string
	// drainTimeout is that of every member; zero for the default.
	drainTimeout time.Duration

	mu      sync.Mutex
	log     bytes.Buffer
	handled []orderly.Message
}

func newTrial(t *testing.T, topic itest.KafkaTopic) *trial {
	t.Parallel()
	return newTrialOn(t, cluster, topic)
}

func newTrialOn(t *testing.T, cluster *itest.Kafka, topic itest.KafkaTopic) *trial {
	ctx, cancel := context.WithTimeout(context.Background(), trialTimeout)
	t.Cleanup(cancel)
	topic.Name = strings.ReplaceAll(t.Name(), "/", "-") + strconv.FormatInt(time.Now().UnixNano(), 36)
	tr := &trial{T: t, ctx: ctx, cluster: cluster, topic: topic.Name}
	tr.must(cluster.CreateTopic(ctx, topic))
	return tr
}

func (t *trial) must(err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v\n%s", err, t.logged())
	}
}

func (t *trial) Write(p []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.log.Write(p)
}

func (t *trial) logger() *slog.Logger { return slog.New(slog.NewTextHandler(t, nil)) }

func (t *trial) logged() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.log.String()
}

func (t *trial) keep(_ context.Context, msg orderly.Message) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.handled = append(t.handled, msg)
	return nil
}

func (t *trial) kept() []orderly.Message {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Clone(t.handled)
}

func (t *trial) await(what string, done func() bool) {
	t.Helper()
	for !done() {
		select {
		case <-time.After(20 * time.Millisecond):
		case <-t.ctx.Done():
			t.Fatalf("gave up waiting for %s, with %d messages handled\n%s", what, len(t.kept()), t.logged())
		}
	}
}

// expect waits for as many messages as there are values, and compares them.
func (t *trial) expect(values ...string) {
	t.Helper()
	t.await("the messages", func() bool { return len(t.kept()) >= len(values) })
	var got []string
	for _, msg := range t.kept() {
		got = append(got, string(msg.Value))
	}
	if !slices.Equal(got, values) {
		t.Fatalf("handled %.20q, want %.20q", got, values)
	}
}

func (t *trial) sourceConfig() kafka.SourceConfig {
	return kafka.SourceConfig{Brokers: t.cluster.Addrs(), Group: t.topic, Topics: []string{t.topic}}
}

// consume runs until ctx ends or it fails.
func (t *trial) consume(ctx context.Context, cfg kafka.SourceConfig, monitor *orderly.Monitor, handle orderly.Handler) error {
	source, err := kafka.NewSource(cfg)
	if err != nil {
		return err
	}
	consumer := orderly.ConsumerConfig{Logger: t.logger(), Monitor: monitor, DrainTimeout: t.drainTimeout}
	return errors.Join(orderly.Consume(ctx, source, handle, consumer), source.Close())
}

// start consumes in the background. Its stop, which also runs at the end of the test, must be clean.
func (t *trial) start(cfg kafka.SourceConfig, handle orderly.Handler) (monitor *orderly.Monitor, stop func()) {
	ctx, cancel := context.WithCancel(t.ctx)
	monitor, result := new(orderly.Monitor), make(chan error, 1)
	go func() { result <- t.consume(ctx, cfg, monitor, handle) }()
	stop = sync.OnceFunc(func() {
		cancel()
		if err := <-result; err != nil {
			t.Errorf("consume: %v", err)
		}
	})
	t.Cleanup(stop)
	return monitor, stop
}

func (t *trial) producer(cfg kafka.SinkConfig) *orderly.Producer {
	if cfg.Brokers == nil {
		cfg.Brokers = t.cluster.Addrs()
	}
	sink, err := kafka.NewSink(cfg)
	t.must(err)
	producer, err := orderly.NewProducer(sink, orderly.ProducerConfig{Logger: t.logger()})
	t.must(err)
	t.Cleanup(func() {
		if err := errors.Join(producer.Close(t.ctx), sink.Close()); err != nil {
			t.Error(err)
		}
	})
	return producer
}

// messages makes one message of the key per value.
func (t *trial) messages(key string, values ...string) []orderly.Message {
	var msgs []orderly.Message
	for _, value := range values {
		msgs = append(msgs, orderly.Message{Topic: t.topic, Key: []byte(key), Value: []byte(value)})
	}
	return msgs
}

func (t *trial) send(values ...string) {
	t.Helper()
	t.must(t.producer(kafka.SinkConfig{}).Send(t.ctx, t.messages("k", values...)...))
}

// peer is an independent client.
func (t *trial) peer(opts ...kgo.Opt) *kgo.Client {
	client, err := kgo.NewClient(append(opts, kgo.SeedBrokers(t.cluster.Addrs()...), kgo.DefaultProduceTopic(t.topic))...)
	t.must(err)
	t.Cleanup(client.Close)
	return client
}

// committed returns the group's commit for partition 0.
func (t *trial) committed() (offset int64, metadata string) {
	req := kmsg.NewPtrOffsetFetchRequest()
	req.Group = t.topic
	resp, err := req.RequestWith(t.ctx, t.peer(kgo.MaxVersions(kversion.V3_0_0())))
	t.must(err)
	if len(resp.Topics) == 0 {
		t.Fatal("the group has no commit")
	}
	p := resp.Topics[0].Partitions[0]
	return p.Offset, *p.Metadata
}
