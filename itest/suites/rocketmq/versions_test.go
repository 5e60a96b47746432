//go:build containers

package rocketmq_test

import (
	"bytes"
	"context"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/evenkeel/evenkeel/adapters/rocketmq"
	"github.com/evenkeel/evenkeel/core/route"
	"github.com/evenkeel/evenkeel/internal/remoting"
	"github.com/evenkeel/evenkeel/itest"
	"github.com/evenkeel/evenkeel/itest/conformance"
	"github.com/evenkeel/evenkeel/itest/internal/harness"
	"github.com/evenkeel/evenkeel/itest/proxy"
	"github.com/evenkeel/evenkeel/orderly"
)

// TestVersions runs what depends on the broker's version. The conformance suite comes last, since it restarts the broker.
func TestVersions(t *testing.T) {
	t.Parallel()
	cases := map[string]func(*testing.T, cluster){
		"RecreatedTopic": recreatedTopic, "Start": startPositions, "Filters": filters, "Unreadable": unreadableRecord,
		"Operator": operatorsTools, "AddedTopic": addedTopic, "GrowthBehindAFilter": growthBehindAFilter, "Admin": adminCalls,
		"Written": writtenCountsEverySend,
	}
	for version, l := range map[string]*lazyCluster{oldest: old, newest: recent} {
		t.Run(version, func(t *testing.T) {
			t.Parallel()
			t.Run("Cases", func(t *testing.T) {
				run := func(name string, proxied bool, test func(*testing.T, cluster)) {
					t.Run(name, func(t *testing.T) {
						t.Parallel()
						c := l.get(t)
						c.proxied = proxied
						test(t, c)
					})
				}
				for name, test := range cases {
					run(name, false, test)
				}
				if l.cfg.RemotingProxy {
					run("Proxy", true, throughTheProxy)
					run("ProxyStart", true, startPositions)
					run("ProxyFilters", true, filters)
					run("ProxyWritten", true, writtenThroughTheProxy)
				}
			})
			t.Run("Conformance", func(t *testing.T) { conform(t, l.get(t)) })
		})
	}
	if !*wide {
		return
	}
	t.Run("ResetByRequest", func(t *testing.T) {
		operatorsTools(t, own(t, itest.RocketMQConfig{Version: newest, Settings: map[string]string{"useServerSideResetOffset": "false"}}))
	})
	t.Run("ACL1", func(t *testing.T) {
		tp := own(t, itest.RocketMQConfig{Version: oldest, TLS: true, Credentials: itest.Credentials{User: accessKey, Password: secretKey}}).newTopic(2)
		tp.send(tp.producer(orderly.ProducerConfig{}), tp.numbered(10, 5)...)
		tp.join(orderly.ConsumerConfig{}, tp.checked(0))
		tp.verify()
		tp.source.Client.Credentials.SecretKey = "wrong"
		wantError(t, tp.consumeError(), "signature")
	})
	for name, cfg := range map[string]itest.RocketMQConfig{
		"5.3.3":      {},
		"Proxy":      {Version: newest, RemotingProxy: true, Brokers: 2},
		"Slave":      {Version: newest, Replication: itest.RocketMQSlave},
		"DLedger":    {Version: oldest, Replication: itest.RocketMQDLedger},
		"Controller": controlled(),
	} {
		t.Run(name, func(t *testing.T) {
			c := own(t, shortLocked(cfg))
			c.proxied = cfg.RemotingProxy
			conform(t, c)
		})
	}
}

func conform(t *testing.T, c cluster) {
	h := harness.RocketMQAt(c.NameServers()[0], c.BrokerNames(), shortLock)
	h.CreateTopic = harness.RocketMQ(c.RocketMQ, shortLock).CreateTopic
	if !c.proxied { // which shows a new route only later
		h.GrowTopic = harness.RocketMQ(c.RocketMQ, shortLock).GrowTopic
	}
	// 4.x keeps a member whose heartbeat arrived just as its connection closed for 120 s, whatever its settings.
	h.Patience = 2 * patience
	h.Restart = func(ctx context.Context) error {
		if err := c.Brokers()[0].Stop(ctx); err != nil {
			return err
		}
		return c.Brokers()[0].Start(ctx)
	}
	awaitStarts()
	conformance.Run(t, h)
}

// texts returns messages of one key whose values are the prefix and a count.
func (tp *topic) texts(prefix string, n int) (msgs []orderly.Message) {
	for i := range n {
		msgs = append(msgs, orderly.Message{Topic: tp.name, Key: []byte("k"), Value: []byte(prefix + strconv.Itoa(i))})
	}
	return msgs
}

func recreatedTopic(t *testing.T, c cluster) {
	tp := c.newTopic(1)
	producer, before, after := tp.producer(orderly.ProducerConfig{}), tp.texts("old", 500), tp.texts("new", 1000)
	network := tp.behindNetwork()
	m := tp.join(orderly.ConsumerConfig{}, nil)
	tp.send(producer, before...)
	m.awaitHandled(len(before))

	// The member keeps its connection, and never sees the queue shorter than its offset.
	release := network.Stall()
	broker := c.dial(c.BrokerAddrs()[0])
	c.do(broker, remoting.DeleteTopicCommand(tp.name))
	must(t, c.CreateTopic(patient(t), itest.RocketMQTopic{Name: tp.name}))
	tp.send(producer, after...)
	release()
	equal(t, "the messages", values(m.awaitHandled(1500)), values(slices.Concat(before, after)))
	m.awaitLogged("going back")

	// And while the group is stopped. 4.x keeps the offsets of a deleted topic.
	m.stop()
	c.do(broker, remoting.DeleteTopicCommand(tp.name))
	must(t, c.CreateTopic(patient(t), itest.RocketMQTopic{Name: tp.name}))
	third := tp.texts("third", 1200)
	tp.send(producer, third...)
	equal(t, "the messages", values(tp.join(orderly.ConsumerConfig{}, nil).awaitHandled(len(third))), values(third))
}

func startPositions(t *testing.T, c cluster) {
	tp := c.newTopic(2)
	producer := tp.producer(orderly.ProducerConfig{Selector: route.Modulo})
	send := func(p *orderly.Producer, value string, keys ...string) {
		for _, key := range keys {
			tp.send(p, orderly.Message{Topic: tp.name, Key: []byte(key), Value: []byte(value)})
		}
	}
	wantAfterStop := func(m *member, want ...string) {
		t.Helper()
		m.awaitHandled(len(want))
		m.stop()
		equal(t, "the messages", slices.Sorted(slices.Values(values(m.handled()))), want)
	}
	send(producer, "a", "0", "0", "0") // queue 1 stays empty, so the group saves a 0 there
	time.Sleep(5 * time.Millisecond)
	between := time.Now()
	send(producer, "b", "0", "0")
	// A broker indexes messages after it has acknowledged them, and only then does a queue's end move.
	wantAfterStop(tp.join(orderly.ConsumerConfig{}, nil), "a", "a", "a", "b", "b")

	tp.source.Group = uniqueName()
	tp.source.Start = orderly.StartNewest()
	first := tp.join(orderly.ConsumerConfig{}, nil)
	first.awaitQueues(2)
	send(producer, "c", "0")
	wantAfterStop(first, "c")

	send(producer, "d", "0", "1")
	want := []string{"d", "d"}
	if !c.proxied { // which shows a new route only later
		must(t, c.CreateTopic(patient(t), itest.RocketMQTopic{Name: tp.name, Queues: 3}))
		tp.sink.Layout["broker-a"] = 3
		send(tp.producer(orderly.ProducerConfig{Selector: route.Modulo}), "e", "2")
		want = append(want, "e")
	}
	wantAfterStop(tp.join(orderly.ConsumerConfig{}, nil), want...)

	tp.source.Group, tp.source.Start = uniqueName(), orderly.StartAt(between)
	wantAfterStop(tp.join(orderly.ConsumerConfig{}, nil), append([]string{"b", "b", "c"}, want...)...)
}

func filters(t *testing.T, c cluster) {
	const messages, every, size = 300, 6, 64 << 10
	tp := c.newTopic(1)
	var read atomic.Int64
	tagged := *tp
	tagged.source.Tags = map[string]string{tp.name: "paid"}
	tagged.source.Client.Dial = proxy.CountReads(&read)
	byTag := tagged.join(orderly.ConsumerConfig{}, nil)
	tp.source.Group, tp.source.SQL = uniqueName(), map[string]string{tp.name: "region = 'eu' AND n >= 290"}
	bySQL := tp.join(orderly.ConsumerConfig{}, nil)
	byTag.awaitQueues(1)

	// Slowly enough that pulls are held, and are passed by messages that do not wake them.
	producer := tp.producer(orderly.ProducerConfig{})
	for i := range messages {
		msg := orderly.Message{Topic: tp.name, Key: []byte("k"), Value: []byte(strconv.Itoa(i)), Headers: []orderly.Header{
			header(rocketmq.HeaderTag, "other"), header("region", []string{"eu", "us"}[i%2]), header("n", strconv.Itoa(i)),
		}}
		if i%every == 1 {
			msg.Value, msg.Headers[0].Value = make([]byte, size), []byte("paid")
		}
		tp.send(producer, msg)
		time.Sleep(30 * time.Millisecond)
	}
	wanted := len(byTag.awaitHandled(messages/every)) * size
	t.Logf("read %.3f times the wanted bytes", float64(read.Load())/float64(wanted))
	if read.Load() > int64(wanted)*3/2 { // the benchmark has the figure for a quiet machine
		t.Errorf("read %d bytes for %d", read.Load(), wanted)
	}
	equal(t, "what SQL selects", values(bySQL.awaitHandled(5)), []string{"290", "292", "294", "296", "298"})

	tp.source.Group, tp.source.SQL[tp.name] = uniqueName(), "region == 'eu' &&"
	if c.proxied { // which checks no filter
		tp.join(orderly.ConsumerConfig{}, nil).awaitHandled(messages)
	} else {
		wantError(t, tp.consumeError(), "does not compile")
	}
}

func (tp *topic) consumeError() error {
	source, err := rocketmq.NewSource(tp.source)
	must(tp.t, err)
	return orderly.Consume(patient(tp.t), source, func(context.Context, orderly.Message) error { return nil }, orderly.ConsumerConfig{Logger: tp.logger()})
}

func TestSQLNeedsTheBrokersConsent(t *testing.T) {
	t.Parallel()
	tp := plain.get(t).newTopic(1)
	tp.source.SQL = map[string]string{tp.name: "a = 1"}
	wantError(t, tp.consumeError(), "enablePropertyFilter")
}

func unreadableRecord(t *testing.T, c cluster) {
	tp, dead := c.newTopic(1), c.newTopic(1)
	const codeSend, compressed = 310, "1"
	c.do(c.dial(c.BrokerAddrs()[0]), remoting.Command{Code: codeSend, Body: []byte("not zlib"), Fields: remoting.Fields{
		"a": "p", "b": tp.name, "c": tp.name, "d": "1", "e": "0", "f": compressed, "g": "0", "h": "0", "i": "SHARDING_KEY\x01k\x02",
	}})
	producer := tp.producer(orderly.ProducerConfig{})
	tp.send(producer, tp.texts("next", 1)...)

	got := tp.join(orderly.ConsumerConfig{DeadLetter: producer.DeadLetter(dead.name)}, nil).awaitHandled(1)
	equal(t, "what was handled", values(got), []string{"next0"})
	letter := dead.join(orderly.ConsumerConfig{}, nil).awaitHandled(1)[0]
	if cause, _ := letter.Header(orderly.HeaderDeadError); string(letter.Value) != "not zlib" || !bytes.Contains(cause, []byte("zlib")) {
		t.Errorf("the dead letter has the value %q and the cause %q", letter.Value, cause)
	}
}

func operatorsTools(t *testing.T, c cluster) {
	tp := c.newTopic(2)
	msgs := tp.texts("", 5) // the other queue stays empty
	tp.send(tp.producer(orderly.ProducerConfig{}), msgs...)
	m := tp.join(orderly.ConsumerConfig{}, nil)
	m.awaitHandled(5)
	m.awaitQueues(2)

	id := regexp.MustCompile(`member=(\S+)`).FindStringSubmatch(m.log.String())[1]
	host, _, _ := strings.Cut(id, "@")
	c.mqadmin(regexp.MustCompile(`(?s)`+regexp.QuoteMeta(id)+`.*Rebalance OK`), "consumerStatus", "-g", tp.name)
	ownedQueue := fmt.Sprintf(`^%s\s+broker-a\s+\d\s.*\s%s\s.*\n`, tp.name, regexp.QuoteMeta(host))
	c.mqadmin(regexp.MustCompile(`(?m)`+ownedQueue+ownedQueue), "consumerProgress", "-g", tp.name, "-s", "true")
	c.mqadmin(regexp.MustCompile(`(?m)^broker-a\s+\d+\s+0\b`), "resetOffsetByTime", "-g", tp.name, "-t", tp.name, "-s", "0")
	equal(t, "the messages", values(m.awaitHandled(10)[:10]), values(slices.Concat(msgs, msgs)))
}

func addedTopic(t *testing.T, c cluster) {
	tp, added := c.newTopic(4), c.newTopic(4)
	tp.join(orderly.ConsumerConfig{}, nil).awaitQueues(4)
	tp.source.Topics = []string{tp.name, added.name}
	deployed := tp.join(orderly.ConsumerConfig{}, added.checked(0))
	deployed.awaitQueues(2 + 4)
	added.send(added.producer(orderly.ProducerConfig{}), added.numbered(20, 2)...)
	added.verify()

	// A member of another client does not say which topics it reads.
	stock := c.dial(c.BrokerAddrs()[0])
	await(t, "a warning", func() bool {
		must(t, stock.Heartbeat(patient(t), remoting.Member{Group: tp.name, ID: "stock@1"}, []remoting.Subscription{{Topic: tp.name}}, 1))
		time.Sleep(time.Second)
		return strings.Contains(deployed.log.String(), "another member does not read the topic")
	})
}

func throughTheProxy(t *testing.T, c cluster) {
	normal, fifo := c.newTopic(4), c.describe(uniqueName(), 4)
	create := remoting.CreateTopicCommand(fifo.name, 4)
	create.Fields["attributes"] = "+message.type=FIFO"
	broker := c.dial(c.BrokerAddrs()[0])
	c.do(broker, create)
	must(t, c.CreateTopic(patient(t), itest.RocketMQTopic{Name: fifo.name, Queues: 4})) // waits for the route
	const codeTopicConfig = 351
	config, err := broker.Do(patient(t), remoting.Command{Code: codeTopicConfig, Fields: remoting.Fields{"topic": fifo.name}})
	if must(t, err); !bytes.Contains(config.Body, []byte(`"message.type":"FIFO"`)) {
		t.Fatalf("the topic is not of type FIFO: %s", config.Body)
	}
	for _, tp := range []*topic{normal, fifo} {
		backlog := tp.numbered(100, 100)
		for i := range backlog {
			backlog[i].Value = append(backlog[i].Value, make([]byte, 2000)...)
		}
		producer := tp.producer(orderly.ProducerConfig{})
		tp.send(producer, backlog...)
		first, second := tp.join(orderly.ConsumerConfig{}, tp.checked(1)), tp.join(orderly.ConsumerConfig{}, tp.checked(2))
		second.awaitQueues(2)
		tp.send(producer, tp.numbered(100, 5)...)
		tp.verify()
		if log := first.log.String() + second.log.String(); strings.Contains(log, "no reply") {
			t.Error("the proxy has dropped replies")
		}
	}
	missing := c.describe(uniqueName(), 1)
	wantError(t, missing.producer(orderly.ProducerConfig{}).Send(patient(t), orderly.Message{Topic: missing.name}), "does not exist")
}
