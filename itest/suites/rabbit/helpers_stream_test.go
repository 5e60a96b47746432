//go:build containers

package rabbit_test

import (
	"context"
	"log/slog"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/evenkeel/evenkeel/adapters/rabbit"
	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/orderly"
)

// orderCheck checks the order of what its consumers handle.
type orderCheck struct {
	checker ordercheck.Checker
	members int
}

// start runs a consumer that reports to the checker. A nil handle succeeds.
func (j *orderCheck) start(t *testing.T, source orderly.Source, engine orderly.ConsumerConfig, handle orderly.Handler) *consumer {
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
	orderCheck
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

func newProducer(t *testing.T, cfg rabbit.SinkConfig) (*orderly.Producer, *rabbit.Sink, *logBuffer) {
	t.Helper()
	if cfg.Brokers == nil {
		cfg.Brokers = urls()
	}
	cfg.Client.Heartbeat = steady.Heartbeat
	sink, err := rabbit.NewSink(cfg)
	check(t, err)
	log := &logBuffer{}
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
