//go:build containers

// Package rabbit_test compares the RabbitMQ adapter with stock amqp091 on a real broker, on loopback and with 5 ms of
// round trip. Each benchmark runs on quorum and on classic queues.
package rabbit_test

import (
	"context"
	"crypto/rand"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"testing"
	"time"

	toxiproxy "github.com/Shopify/toxiproxy/v2"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/rs/zerolog"

	"github.com/evenkeel/evenkeel/itest"
)

const valueBytes = 100

var (
	rounds = flag.Int("rounds", 3, "how often each contender runs; the median counts")
	broker *itest.RabbitMQ
)

func TestMain(m *testing.M) {
	slog.SetLogLoggerLevel(slog.LevelError)
	if err := run(m); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(m *testing.M) (err error) {
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Minute)
	defer cancel()
	var slowLink *toxiproxy.Proxy
	broker, err = itest.StartRabbitMQ(ctx, itest.RabbitMQConfig{Proxy: func(target string) (string, error) {
		server := toxiproxy.NewServer(toxiproxy.NewMetricsContainer(nil), zerolog.Nop())
		slowLink = toxiproxy.NewProxy(server, "rabbit", "127.0.0.1:0", target)
		if err := slowLink.Start(); err != nil {
			return "", err
		}
		// Toxiproxy counts in whole milliseconds.
		for stream, ms := range map[string]int{"upstream": 2, "downstream": 3} {
			toxic := fmt.Sprintf(`{"type": "latency", "stream": %q, "attributes": {"latency": %d}}`, stream, ms)
			if _, err := slowLink.Toxics.AddToxicJson(strings.NewReader(toxic)); err != nil {
				return "", err
			}
		}
		return slowLink.Listen, nil
	}})
	if slowLink != nil {
		defer slowLink.Stop()
	}
	if err != nil {
		return err
	}
	defer broker.Close()
	if err := itest.RequireLoopback(broker.URL(), broker.ProxyURL()); err != nil {
		return err
	}
	if m.Run() != 0 {
		return fmt.Errorf("benchmarks failed")
	}
	return nil
}

// setting is a type of queue and a way to the broker.
type setting struct{ queueType, url string }

func inEachSetting(b *testing.B, bench func(*testing.B, setting)) {
	for _, queueType := range []string{"quorum", "classic"} {
		b.Run(queueType+"/loopback", func(b *testing.B) { bench(b, setting{queueType, broker.URL()}) })
		b.Run(queueType+"/5ms", func(b *testing.B) { bench(b, setting{queueType, broker.ProxyURL()}) })
	}
}

// queue is a plain client's queue, which it fills over loopback.
type queue struct {
	b    *testing.B
	name string
	conn *amqp.Connection
	ch   *amqp.Channel
}

func newQueue(b *testing.B, in setting) *queue {
	q := &queue{b: b, name: unique()}
	q.conn, q.ch = open(b, broker.URL())
	check(b, q.ch.Confirm(false))
	_, err := q.ch.QueueDeclare(q.name, true, false, false, false, amqp.Table{amqp.QueueTypeArg: in.queueType})
	check(b, err)
	return q
}

func (q *queue) remove() {
	_, err := q.ch.QueueDelete(q.name, false, false, false)
	check(q.b, errors.Join(err, q.conn.Close()))
}

func (q *queue) fill(messages int, message func(i int) amqp.Publishing) {
	confirms := make([]*amqp.DeferredConfirmation, messages)
	for i := range confirms {
		msg := message(i)
		msg.DeliveryMode = amqp.Persistent
		var err error
		confirms[i], err = q.ch.PublishWithDeferredConfirm("", q.name, false, false, msg)
		check(q.b, err)
	}
	for _, c := range confirms {
		if !c.Wait() {
			q.b.Fatal("a message was not confirmed")
		}
	}
}

func (q *queue) awaitConsumers(ctx context.Context, n int) {
	for ; ctx.Err() == nil; time.Sleep(5 * time.Millisecond) {
		state, err := q.ch.QueueDeclarePassive(q.name, true, false, false, false, nil)
		if check(q.b, err); state.Consumers >= n {
			return
		}
	}
}

func check(b *testing.B, err error) {
	b.Helper()
	if err != nil {
		b.Fatal(err)
	}
}

func unique() string { return strings.ToLower(rand.Text()[:10]) }

// open returns a channel on a new connection.
func open(b *testing.B, url string) (*amqp.Connection, *amqp.Channel) {
	b.Helper()
	conn, err := amqp.Dial(url)
	check(b, err)
	ch, err := conn.Channel()
	check(b, err)
	return conn, ch
}
