//go:build containers

// Package rabbit_test compares the RabbitMQ adapter with stock amqp091 on a real broker, on loopback and with 5 ms of
// round trip. The flag -queue chooses quorum or classic queues.
package rabbit_test

import (
	"context"
	"crypto/rand"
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

const rounds, valueBytes = 3, 100

var (
	queueType = flag.String("queue", "quorum", "the type of the queues: quorum or classic")
	broker    *itest.RabbitMQ
)

func TestMain(m *testing.M) {
	slog.SetLogLoggerLevel(slog.LevelWarn)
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

func onBothLinks(b *testing.B, bench func(b *testing.B, url string)) {
	b.Run("loopback", func(b *testing.B) { bench(b, broker.URL()) })
	b.Run("5ms", func(b *testing.B) { bench(b, broker.ProxyURL()) })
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

// stockLoop is amqp091 at its best: one goroutine, and one ack for each fifth of the window.
func stockLoop(ctx context.Context, url, queue string, prefetch int, handle func(amqp.Delivery)) error {
	conn, err := amqp.Dial(url)
	if err != nil {
		return err
	}
	defer conn.Close()
	ch, err := conn.Channel()
	if err != nil {
		return err
	}
	if err := ch.Qos(prefetch, 0, false); err != nil {
		return err
	}
	deliveries, err := ch.Consume(queue, "", false, false, false, false, nil)
	if err != nil {
		return err
	}
	for batch := uint64(max(prefetch/5, 1)); ctx.Err() == nil; {
		select {
		case <-ctx.Done():
		case d, ok := <-deliveries:
			if !ok {
				return amqp.ErrClosed
			}
			if handle(d); d.DeliveryTag%batch == 0 {
				if err := d.Ack(true); err != nil {
					return err
				}
			}
		}
	}
	return nil
}
