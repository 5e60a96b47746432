//go:build containers

package rocketmq_test

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/evenkeel/evenkeel/adapters/rocketmq"
	"github.com/evenkeel/evenkeel/internal/remoting"
	"github.com/evenkeel/evenkeel/orderly"
)

func adminCalls(t *testing.T, c cluster) {
	tp := c.describe(uniqueName(), 3)
	ctx := patient(t)
	admin, err := rocketmq.NewAdmin(rocketmq.AdminConfig{NameServers: tp.NameServers(), Client: tp.client()})
	must(t, err)
	defer admin.Close()

	brokers, err := admin.Brokers(ctx)
	must(t, err)
	equal(t, "the brokers", brokers, tp.BrokerNames())
	wantError(t, admin.CreateTopic(ctx, tp.name, rocketmq.Layout{"broker-x": 1}), `"broker-x" is not up`)
	wantError(t, admin.CreateTopic(ctx, "TRANS_CHECK_MAX_TIME_TOPIC", rocketmq.Layout{"broker-a": 1}), "system topic")

	must(t, admin.CreateTopic(ctx, tp.name, tp.sink.Layout))
	must(t, admin.CreateTopic(ctx, tp.name, tp.sink.Layout))
	wantError(t, admin.CreateTopic(ctx, tp.name, rocketmq.Layout{"broker-a": 4}), "has 3 queues, not 4")
	tp.send(tp.producer(orderly.ProducerConfig{}), tp.numbered(6, 1)...)

	// The route of a topic that only the broker has deleted does not stand in the way of a new one.
	broker := c.dial(c.BrokerAddrs()[0])
	must(t, broker.AwaitIndex(ctx))
	c.do(broker, remoting.DeleteTopicCommand(tp.name))
	tp.sink.Layout["broker-a"] = 5
	must(t, admin.CreateTopic(ctx, tp.name, tp.sink.Layout))
	tp.send(tp.producer(orderly.ProducerConfig{}), tp.numbered(6, 1)...)

	// A broker's report that was under way can bring the route back for a while, so the broker has the last word.
	must(t, admin.DeleteTopic(ctx, tp.name))
	wantError(t, tp.producer(orderly.ProducerConfig{}).Send(ctx, orderly.Message{Topic: tp.name}), "not exist")
}

func TestOrdersExample(t *testing.T) {
	t.Parallel()
	out, err := exec.CommandContext(t.Context(), "go", "run", "../../../examples/orders",
		"-broker", "rocketmq", "-addr", plain.get(t).NameServers()[0]).CombinedOutput()
	t.Logf("%s", out)
	must(t, err)
	if !strings.Contains(string(out), "every order in sequence") {
		t.Error("the example did not report success")
	}
}
