//go:build containers

package rocketmq_test

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/evenkeel/evenkeel/internal/remoting"
	"github.com/evenkeel/evenkeel/itest"
	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/orderly"
)

func TestMasterWithASlave(t *testing.T) {
	t.Parallel()
	t.Run("SendsWait", func(t *testing.T) { sendsWaitForTheSlave(t, newest) })
	if *wide {
		t.Run("SendsWaitOn4.9", func(t *testing.T) { sendsWaitForTheSlave(t, oldest) })
		t.Run("ActingMaster", slaveActingAsMasterIsRead)
	}
}

func sendsWaitForTheSlave(t *testing.T, version string) {
	const keys, each = 50, 100
	c := own(t, itest.RocketMQConfig{Version: version, Replication: itest.RocketMQSlave})
	tp, slave := c.newTopic(1), c.Brokers()[1]
	m := tp.join(orderly.ConsumerConfig{}, tp.checked(0))
	var log logBuffer
	producer := tp.producer(orderly.ProducerConfig{Logger: log.logger(t)})
	tp.send(producer, tp.numbered(keys, 1)...)

	must(t, slave.Stop(patient(t)))
	refusals := func() int { return strings.Count(log.String(), "waiting for its flush or its replica") }
	before := refusals()
	var acknowledged sync.WaitGroup
	restarted := make(chan struct{})
	for _, msg := range tp.numbered(keys, each) {
		acknowledged.Add(1)
		must(t, producer.SendAsync(patient(t), msg, func(err error) {
			defer acknowledged.Done()
			select {
			case <-restarted:
			default:
				err = errors.Join(err, errors.New("a send ended without the slave"))
			}
			if err != nil {
				t.Error(err)
			}
		}))
	}
	await(t, "the master to have a batch", func() bool { return len(m.handled()) > keys })
	await(t, "the batch and one retry to go unconfirmed", func() bool { return refusals() >= before+2 })
	close(restarted)
	must(t, slave.Start(patient(t)))
	must(t, producer.Flush(patient(t)))
	acknowledged.Wait()
	tp.verify()

	// No other client sees a copy either, and the slave has it all.
	for _, addr := range c.BrokerAddrs() {
		conn, end := c.dial(addr), int64(0)
		await(t, addr+" to have every message", func() bool {
			end, _ = conn.EndOffset(patient(t), remoting.Queue{Topic: tp.name, BrokerName: "broker-a"})
			return end >= keys*(each+1)
		})
		if end != keys*(each+1) {
			t.Errorf("%s has %d messages, want %d", addr, end, keys*(each+1))
		}
	}
}

func slaveActingAsMasterIsRead(t *testing.T) {
	c := own(t, itest.RocketMQConfig{
		Version: newest, Replication: itest.RocketMQSlave,
		Settings:           map[string]string{"enableSlaveActingMaster": "true", "slaveReadEnable": "true"},
		NameServerSettings: map[string]string{"supportActingMaster": "true", "notifyMinBrokerIdChanged": "true"},
	})
	tp := c.newTopic(2)
	tp.send(tp.producer(orderly.ProducerConfig{}), tp.numbered(20, 5)...)
	must(t, c.Brokers()[0].Kill(patient(t)))
	tp.join(orderly.ConsumerConfig{}, tp.checked(0))
	tp.verify()
}

// The broker is killed, and the end of its commit log is wiped, as by a power cut before a flush.
func TestLostTailIsNotSkippedOnceRefilled(t *testing.T) {
	t.Parallel()
	c := own(t, itest.RocketMQConfig{})
	tp, broker := c.newTopic(1), c.Brokers()[0]
	network := tp.behindNetwork()
	m, producer := tp.join(orderly.ConsumerConfig{}, nil), tp.producer(orderly.ProducerConfig{})
	stopped := *tp
	stopped.source.Group, stopped.source.Client.Dial = uniqueName(), nil
	other := stopped.join(orderly.ConsumerConfig{}, nil)
	kept, lost, refill := tp.texts("kept", 100), tp.texts("lost", 60), tp.texts("new", 200)
	tp.send(producer, kept...)
	m.awaitHandled(100)
	tp.send(producer, lost...)
	m.awaitHandled(160)
	other.awaitHandled(160)
	other.stop()
	await(t, "the broker to have both offsets on disk", func() bool {
		offsets, _ := broker.Exec(patient(t), "cat", "/tmp/itest/store/config/consumerOffset.json")
		return len(regexp.MustCompile(`:160\b`).FindAllString(offsets, -1)) == 2
	})

	first, _, err := (&remoting.Puller{Conn: c.dial(c.BrokerAddrs()[0]), Group: "g", Queue: remoting.Queue{Topic: tp.name}}).At(patient(t), 100)
	must(t, err)
	heal := network.Refuse()
	network.Cut()
	_, err = broker.Exec(patient(t), "dd", "if=/dev/zero", "of=/tmp/itest/store/commitlog/00000000000000000000", "conv=notrunc",
		"oflag=seek_bytes", "bs=1M", "count=1", fmt.Sprint("seek=", first.Fingerprint.Position))
	must(t, err)
	must(t, broker.Kill(patient(t)))
	must(t, broker.Start(patient(t)))
	tp.send(producer, refill...)
	heal()

	equal(t, "the messages", values(m.awaitHandled(360)), values(slices.Concat(kept, lost, refill)))
	m.awaitLogged("going back")

	// A new member has only what was saved, and goes back a little further.
	successor := stopped.join(orderly.ConsumerConfig{}, nil)
	await(t, "the last message", func() bool { return slices.Contains(values(successor.handled()), "new199") })
	got := values(successor.handled())
	equal(t, "the successor's last messages", got[max(len(got)-len(refill), 0):], values(refill))
}

func TestPlannedSwitchKeepsEachKeyWithOneMember(t *testing.T) {
	t.Parallel()
	c := own(t, controlled())
	await(t, "the broker to tell of its controller", func() bool { return c.dial(c.BrokerAddrs()[0]).HasController(patient(t)) })
	if alone := plain.get(t); alone.dial(alone.BrokerAddrs()[0]).HasController(patient(t)) {
		t.Error("a broker with no controller claims one")
	}
	tp := c.newTopic(4)
	// Handlers are slow until the end, so that the backlog keeps every member busy however long the switch takes.
	const backlog = 200
	settled := make(chan struct{})
	slow := func(owner int) orderly.Handler {
		return func(ctx context.Context, msg orderly.Message) error {
			call := tp.check.Begin(owner, msg.Key, ordercheck.Seq(msg.Value))
			select {
			case <-time.After(2 * patience / backlog):
			case <-settled:
			case <-ctx.Done():
			}
			err := ctx.Err()
			call.End(err == nil)
			return err
		}
	}
	members := []*member{tp.join(orderly.ConsumerConfig{}, slow(1)), tp.join(orderly.ConsumerConfig{}, slow(2))}
	await(t, "two queues each", func() bool { return len(members[0].queues()) == 2 && len(members[1].queues()) == 2 })
	// All is sent first, since the switch itself can lose sends.
	tp.send(tp.producer(orderly.ProducerConfig{}), tp.numbered(8, backlog)...)
	must(t, c.SwitchMaster(patient(t), "broker-a"))
	tp.join(orderly.ConsumerConfig{}, slow(3)).awaitHandled(1)
	for _, m := range members {
		m.awaitLogged("giving up the queues of the old one")
		m.awaitHandled(len(m.handled()) + 1)
	}
	close(settled)
	tp.verify(ordercheck.Repeated)
}
