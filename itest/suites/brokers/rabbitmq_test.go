//go:build containers

package brokers

import (
	"context"
	"errors"
	"strings"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/itest"
)

func TestRabbitMQ(t *testing.T) {
	t.Parallel()
	ctx := testContext(t)
	tap := &tap{t: t, word: "via-proxy"}
	r, err := itest.StartRabbitMQ(ctx, itest.RabbitMQConfig{
		TLS: true, Credentials: account, Proxy: tap.proxy,
		Settings: map[string]string{"channel_max": "77"},
		Plugins:  []string{"rabbitmq_consistent_hash_exchange"},
	})
	must(t, err)
	closeLater(t, r)
	must(t, itest.RequireLoopback(r.URL(), r.SecureURL(), r.ProxyURL()))
	connect := func(t *testing.T, url string) (*amqp.Connection, *amqp.Channel) {
		conn, err := amqp.DialConfig(url, amqp.Config{TLSClientConfig: r.TLS()})
		must(t, err)
		t.Cleanup(func() { _ = conn.Close() }) // a restart may have closed it
		channel, err := conn.Channel()
		must(t, err)
		return conn, channel
	}

	t.Run("TLS", func(t *testing.T) {
		conn, channel := connect(t, r.SecureURL())
		if !conn.ConnectionState().HandshakeComplete {
			t.Error("the connection is not TLS")
		}
		rabbitSend(ctx, t, channel, "secure", "secret")
		rabbitExpect(ctx, t, channel, "secure", "secret")
	})
	t.Run("credentials", func(t *testing.T) {
		if _, err := amqp.Dial("amqp://guest:guest@" + r.Addr()); !errors.Is(err, amqp.ErrCredentials) {
			t.Fatalf("guest got %v", err)
		}
	})
	t.Run("proxy", func(t *testing.T) {
		_, channel := connect(t, r.ProxyURL())
		rabbitSend(ctx, t, channel, "proxied", tap.word)
		if !tap.seen.Load() {
			t.Fatal("the message went round the proxy")
		}
	})
	t.Run("settings, plugins and tools", func(t *testing.T) {
		conn, channel := connect(t, r.URL())
		if got := conn.Config.ChannelMax; got != 77 {
			t.Errorf("channel_max is %d", got)
		}
		must(t, channel.ExchangeDeclare("hashed", "x-consistent-hash", true, false, false, false, nil))
		out, err := r.Exec(ctx, "rabbitmqctl", "list_exchanges")
		if err != nil || !strings.Contains(out, "hashed") {
			t.Fatalf("got %q, %v", out, err)
		}
	})
	t.Run("restart", func(t *testing.T) {
		conn, channel := connect(t, r.URL())
		rabbitSend(ctx, t, channel, "durable", "kept")
		closed := conn.NotifyClose(make(chan *amqp.Error, 1))
		must(t, r.Stop(ctx))
		if reason := <-closed; reason == nil || reason.Code != amqp.ConnectionForced {
			t.Errorf("a clean stop closed the connection with %v", reason)
		}
		must(t, r.Start(ctx))
		_, channel = connect(t, r.URL())
		rabbitExpect(ctx, t, channel, "durable", "kept")
	})

	must(t, r.Close())
	_, err = r.Logs(ctx)
	wantError(t, err, "No such container")
}

func rabbitSend(ctx context.Context, t *testing.T, channel *amqp.Channel, queue, body string) {
	t.Helper()
	_, err := channel.QueueDeclare(queue, true, false, false, false, amqp.Table{amqp.QueueTypeArg: amqp.QueueTypeQuorum})
	must(t, err)
	must(t, channel.Confirm(false))
	confirmation, err := channel.PublishWithDeferredConfirmWithContext(ctx, "", queue, false, false, amqp.Publishing{Body: []byte(body)})
	must(t, err)
	if stored, err := confirmation.WaitContext(ctx); !stored {
		t.Fatalf("not confirmed: %v", err)
	}
}

func rabbitExpect(ctx context.Context, t *testing.T, channel *amqp.Channel, queue, want string) {
	t.Helper()
	deliveries, err := channel.ConsumeWithContext(ctx, queue, "", true, false, false, false, nil)
	must(t, err)
	if got := string((<-deliveries).Body); got != want {
		t.Fatalf("read %q, want %q", got, want)
	}
}
