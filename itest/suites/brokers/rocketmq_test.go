//go:build containers && !race

// The RocketMQ client has data races of its own.

package brokers

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	_ "embed"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/apache/rocketmq-client-go/v2"
	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"
	"github.com/apache/rocketmq-client-go/v2/rlog"

	"github.com/evenkeel/evenkeel/itest"
)

//go:embed testdata/RoundTrip.java
var roundTripJava string

func init() { rlog.SetLogLevel("fatal") }

func TestNoRaceRocketMQ(t *testing.T) {
	t.Parallel()
	ctx := testContext(t)
	tap := &tap{t: t, word: "via-proxy"}
	r, err := itest.StartRocketMQ(ctx, itest.RocketMQConfig{
		Brokers: 2, Credentials: account, Proxy: tap.proxy,
		Settings: map[string]string{"maxMessageSize": "1024"},
	})
	must(t, err)
	closeLater(t, r)
	must(t, itest.RequireLoopback(slices.Concat(r.NameServers(), r.BrokerAddrs())...))
	credentials := primitive.Credentials{AccessKey: account.User, SecretKey: account.Password}
	must(t, r.CreateTopic(ctx, itest.RocketMQTopic{Name: "orders", Queues: 2}))
	wantError(t, r.CreateTopic(ctx, itest.RocketMQTopic{Name: "no spaces"}), "illegal characters")

	send := rocketSender(ctx, t, r, credentials)
	sent := map[primitive.MessageQueue]string{}
	for range 4 { // round robin
		result, err := send("orders", tap.word)
		must(t, err)
		sent[*result.MessageQueue] = tap.word
	}
	if len(sent) != 4 || !tap.seen.Load() {
		t.Fatalf("sent to %v, through the proxy: %t", sent, tap.seen.Load())
	}
	_, err = send("orders", strings.Repeat("x", 2048))
	wantError(t, err, "1024")
	_, err = rocketSender(ctx, t, r, primitive.Credentials{AccessKey: account.User, SecretKey: "wrong"})("orders", "refused")
	wantError(t, err, "signature")

	must(t, r.Brokers()[0].Kill(ctx))
	must(t, r.Brokers()[0].Start(ctx))
	if got := rocketReceive(ctx, t, r, credentials, "orders", len(sent)); !maps.Equal(got, sent) {
		t.Fatalf("received %v, want %v", got, sent)
	}
}

// This uses the Java client: the Go client's TLS switch would affect other tests.
func TestNoRaceRocketMQOverTLS(t *testing.T) {
	t.Parallel()
	ctx := testContext(t)
	r, err := itest.StartRocketMQ(ctx, itest.RocketMQConfig{TLS: true, BrokerNames: []string{"east@one"}})
	must(t, err)
	closeLater(t, r)
	for _, addr := range slices.Concat(r.NameServers(), r.BrokerAddrs()) {
		must(t, itest.RequireLoopback(addr))
		conn, err := (&tls.Dialer{Config: r.TLS()}).DialContext(ctx, "tcp", addr)
		must(t, err)
		must(t, conn.Close())
	}
	must(t, r.CreateTopic(ctx, itest.RocketMQTopic{Name: "java"}))
	out, err := r.RunJava(ctx, roundTripJava, "java", "two words")
	if err != nil || strings.TrimSpace(out) != "east@one: two words" {
		t.Fatalf("got %q, %v", out, err)
	}

	program, err := r.StartJava(ctx, `public class Waiter {
		public static void main(String[] args) throws Exception {
			System.out.println(args[0] + System.getenv("NAMESRV_ADDR"));
			Thread.currentThread().join();
		}
	}`, "waiting for ")
	must(t, err)
	eventually(ctx, t, func() error {
		out, err := program.Logs(ctx)
		if err == nil && !strings.Contains(out, "waiting for "+r.NameServers()[0]) {
			return fmt.Errorf("it printed %q", out)
		}
		return err
	})
	must(t, program.Stop(ctx))

	// mqadmin reports a failure only in its output, and gives each request only a few seconds.
	eventually(ctx, t, func() error {
		out, err := r.Java(ctx, "org.apache.rocketmq.tools.command.MQAdminStartup", "deleteTopic", "-c", "DefaultCluster", "-t", "java")
		if err != nil || !strings.Contains(out, "from NameServer success") {
			return errors.Join(fmt.Errorf("deleting a topic printed %q", out), err)
		}
		return nil
	})
}

func rocketSender(ctx context.Context, t *testing.T, r *itest.RocketMQ, credentials primitive.Credentials) func(topic, body string) (*primitive.SendResult, error) {
	client, err := rocketmq.NewProducer(producer.WithNameServer(r.NameServers()), producer.WithCredentials(credentials),
		producer.WithInstanceName(rand.Text()), producer.WithRetry(0), producer.WithSendMsgTimeout(time.Minute))
	must(t, err)
	must(t, client.Start())
	t.Cleanup(func() { must(t, client.Shutdown()) })
	return func(topic, body string) (*primitive.SendResult, error) {
		return client.SendSync(ctx, primitive.NewMessage(topic, []byte(body)))
	}
}

// rocketReceive consumes until it has a body from each of that many queues.
func rocketReceive(ctx context.Context, t *testing.T, r *itest.RocketMQ, credentials primitive.Credentials, topic string, queues int) map[primitive.MessageQueue]string {
	client, err := rocketmq.NewPushConsumer(consumer.WithNameServer(r.NameServers()), consumer.WithCredentials(credentials),
		consumer.WithInstance(rand.Text()), consumer.WithGroupName(topic), consumer.WithConsumeFromWhere(consumer.ConsumeFromFirstOffset))
	must(t, err)
	messages := make(chan *primitive.MessageExt)
	must(t, client.Subscribe(topic, consumer.MessageSelector{}, func(_ context.Context, batch ...*primitive.MessageExt) (consumer.ConsumeResult, error) {
		for _, message := range batch {
			select {
			case messages <- message:
			case <-ctx.Done():
			}
		}
		return consumer.ConsumeSuccess, nil
	}))
	must(t, client.Start())
	t.Cleanup(func() { must(t, client.Shutdown()) })
	got := map[primitive.MessageQueue]string{}
	for len(got) < queues {
		select {
		case message := <-messages:
			got[*message.Queue] = string(message.Body)
		case <-ctx.Done():
			t.Fatalf("received only %v", got)
		}
	}
	return got
}
