//go:build containers

package rocketmq_test

import (
	"bytes"
	"testing"

	"github.com/evenkeel/evenkeel/internal/remoting"
	"github.com/evenkeel/evenkeel/itest"
)

// A name server that has missed a change to a topic does not take it from the broker's later reports.
func TestKitMendsAStaleRoute(t *testing.T) {
	t.Parallel()
	c := plain.get(t)
	tp, nameServer := c.newTopic(4), c.dial(c.NameServers()[0])
	const codeRoute, codeRegisterTopic = 105, 217
	ask := func(code int, body string) []byte {
		reply, err := nameServer.Do(patient(t), remoting.Command{Code: code, Fields: remoting.Fields{"topic": tp.name}, Body: []byte(body)})
		must(t, err)
		return reply.Body
	}
	await(t, "a stale route", func() bool {
		ask(codeRegisterTopic, `{"queueDatas":[{"brokerName":"broker-a","perm":6,"readQueueNums":2,"writeQueueNums":2}]}`)
		return bytes.Contains(ask(codeRoute, ""), []byte(`"writeQueueNums":2`))
	})
	must(t, c.CreateTopic(patient(t), itest.RocketMQTopic{Name: tp.name, Queues: 4}))
	if route := ask(codeRoute, ""); !bytes.Contains(route, []byte(`"writeQueueNums":4`)) {
		t.Errorf("the route is %s", route)
	}
}
