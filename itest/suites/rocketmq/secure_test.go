//go:build containers

package rocketmq_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/evenkeel/evenkeel/adapters/rocketmq"
	"github.com/evenkeel/evenkeel/core/route"
	"github.com/evenkeel/evenkeel/itest"
	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/orderly"
)

// The cases take turns, because the later ones stop servers. All of them use TLS and credentials.
func TestSecureClusterOfTwo(t *testing.T) {
	t.Parallel()
	t.Run("WrongAccessIsReported", wrongAccessIsReported)
	t.Run("MissingTopicIsNotCreated", missingTopicIsNotCreated)
	t.Run("KeysWaitForTheirBroker", keysWaitForTheirBroker)
	t.Run("NameServerIsNotNeededOnceRunning", nameServerIsNotNeededOnceRunning)
}

func wrongAccessIsReported(t *testing.T) {
	tp := secure.get(t).newTopic(1)
	for text, spoil := range map[string]func(*rocketmq.ClientConfig){
		"signature":   func(c *rocketmq.ClientConfig) { c.Credentials.SecretKey = "wrong-" + secretKey },
		"not found":   func(c *rocketmq.ClientConfig) { c.Credentials.AccessKey = "nobody" },
		"username":    func(c *rocketmq.ClientConfig) { c.Credentials.AccessKey, c.Credentials.SecretKey = "", "" },
		"certificate": func(c *rocketmq.ClientConfig) { c.TLS = &tls.Config{RootCAs: x509.NewCertPool()} },
	} {
		client := tp.client()
		spoil(&client)
		tp.sink.Client, tp.source.Client = client, client
		sendErr := tp.producer(orderly.ProducerConfig{}).Send(patient(t), orderly.Message{Topic: tp.name})
		equal(t, "the outcome", outcomes(t, sendErr), []orderly.Outcome{orderly.NotStored})

		source, err := rocketmq.NewSource(tp.source)
		must(t, err)
		ignore := func(context.Context, orderly.Message) error { return nil }
		consumeErr := orderly.Consume(patient(t), source, ignore, orderly.ConsumerConfig{Logger: tp.logger()})
		for _, err := range []error{sendErr, consumeErr} {
			wantError(t, err, text)
			if err != nil && strings.Contains(err.Error(), secretKey) {
				t.Errorf("the secret is in %q", err)
			}
		}
	}
}

// These brokers create topics on demand, so a stock producer would borrow a route and make one.
func missingTopicIsNotCreated(t *testing.T) {
	c := secure.get(t)
	tp := c.describe(uniqueName(), 4)
	wantError(t, tp.producer(orderly.ProducerConfig{}).Send(patient(t), orderly.Message{Topic: tp.name}), "does not exist")

	must(t, c.CreateTopic(patient(t), itest.RocketMQTopic{Name: tp.name, Queues: 4, Brokers: []string{"broker-a"}}))
	wantError(t, tp.producer(orderly.ProducerConfig{}).Send(patient(t), orderly.Message{Topic: tp.name}), `"broker-b"`)
}

func keysWaitForTheirBroker(t *testing.T) {
	const keys = 40
	tp := secure.get(t).newTopic(2)
	brokerOf := func(key []byte) (string, int) {
		index, _ := route.JavaHash(key, 4)
		return tp.BrokerNames()[index/2], index % 2
	}
	members := []*member{tp.join(orderly.ConsumerConfig{}, tp.checked(1)), tp.join(orderly.ConsumerConfig{}, tp.checked(2))}
	early := tp.producer(orderly.ProducerConfig{})
	tp.send(early, tp.numbered(keys, 5)...)
	tp.verify()

	sendAsync := func(p *orderly.Producer, msgs []orderly.Message) {
		for _, msg := range msgs {
			must(t, p.SendAsync(patient(t), msg, nil))
		}
	}
	stopped := make(chan error, 1)
	go func(ctx context.Context) { stopped <- tp.Brokers()[0].Stop(ctx) }(patient(t))
	for len(stopped) == 0 {
		sendAsync(early, tp.numbered(keys, 1))
		time.Sleep(100 * time.Millisecond)
	}
	must(t, <-stopped)
	sendAsync(early, tp.numbered(keys, 1))

	// This producer never sees the whole route. Its keys are its own, since only one producer's sends are ordered.
	late, lateMsgs := tp.producer(orderly.ProducerConfig{}), []orderly.Message{}
	for _, key := range strings.Split("abcdefgh", "") {
		lateMsgs = append(lateMsgs, orderly.Message{Topic: tp.name, Key: []byte(key), Value: ordercheck.Stamp(tp.check.Next([]byte(key)), 8)})
	}
	sendAsync(late, lateMsgs)
	await(t, "the keys of the live broker to go on", func() bool {
		for _, msg := range lateMsgs {
			if broker, _ := brokerOf(msg.Key); broker == "broker-b" && tp.check.Highest(msg.Key) == 0 {
				return false
			}
		}
		return true
	})

	must(t, tp.Brokers()[0].Start(patient(t)))
	must(t, early.Flush(patient(t)))
	must(t, late.Flush(patient(t)))
	tp.send(early, tp.numbered(keys, 2)...)
	tp.verify(ordercheck.Repeated)
	for _, m := range members {
		m.stop()
		for _, msg := range m.handled() {
			if broker, queue := brokerOf(msg.Key); msg.Origin.Broker != broker || msg.Origin.Queue != queue {
				t.Fatalf("key %s moved from %s/%d to %v", msg.Key, broker, queue, msg.Origin)
			}
		}
	}
}

func nameServerIsNotNeededOnceRunning(t *testing.T) {
	tp := secure.get(t).newTopic(1)
	// A client dials the name server again only once a look-up has timed out.
	var sinkDials, sourceDials atomic.Int64
	for client, dials := range map[*rocketmq.ClientConfig]*atomic.Int64{&tp.sink.Client: &sinkDials, &tp.source.Client: &sourceDials} {
		client.Timeout = 10 * time.Second
		client.Dial = func(ctx context.Context, network, addr string) (net.Conn, error) {
			if addr == tp.NameServers()[0] {
				dials.Add(1)
			}
			return new(net.Dialer).DialContext(ctx, network, addr)
		}
	}
	producer := tp.producer(orderly.ProducerConfig{})
	m := tp.join(orderly.ConsumerConfig{}, tp.checked(0))
	tp.send(producer, tp.numbered(10, 1)...)
	tp.verify()

	must(t, tp.NameServer().Pause(patient(t)))
	defer func() { must(t, tp.NameServer().Unpause(patient(t))) }()
	sinkDials.Store(0)
	sourceDials.Store(0)
	await(t, "a look-up of each client to fail", func() bool {
		tp.send(producer, tp.numbered(10, 1)...)
		time.Sleep(100 * time.Millisecond)
		return sinkDials.Load() > 0 && sourceDials.Load() > 0
	})
	m.awaitLogged("looking up topic")
	tp.send(producer, tp.numbered(10, 5)...)
	tp.verify(ordercheck.Repeated)
}
