//go:build containers

package kafka_test

import (
	"context"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/core/allocate"
	"github.com/evenkeel/evenkeel/itest"
	"github.com/evenkeel/evenkeel/orderly"
)

// shareWith runs two Sources and another client's member in one group. Whoever joins first leads.
func (t *trial) shareWith(otherLeads bool, startOther func() (values func() []string, stop func())) (protocol string) {
	var values func() []string
	var stop func()
	ours := func() { t.start(t.sourceConfig(), t.keep) }
	starts := []func(){ours, ours, func() { values, stop = startOther() }}
	if otherLeads {
		slices.Reverse(starts)
	}
	for i, start := range starts {
		start()
		protocol = t.awaitGroup(i + 1)
	}
	handled := func() []string {
		all := values()
		for _, m := range t.kept() {
			all = append(all, string(m.Value))
		}
		return all
	}
	for p, value := range counted("shared", 6) {
		t.write(t.topic, int32(p), value)
	}
	t.await("the shared messages", func() bool { return len(handled()) >= 6 })
	if all := handled(); len(slices.Compact(slices.Sorted(slices.Values(all)))) != len(all) || len(values()) != 2 {
		t.Errorf("handled %v, of which the other client %v", all, values())
	}
	stop()
	t.awaitGroup(2) // Java goes on reading for a moment after its signal
	for p, value := range counted("alone", 6) {
		t.write(t.topic, int32(p), value)
	}
	t.await("the rest", func() bool {
		return len(slices.DeleteFunc(t.kept(), func(m orderly.Message) bool { return !strings.HasPrefix(string(m.Value), "alone") })) == 6
	})
	return protocol
}

func (t *trial) franzMember(opts ...kgo.Opt) (values func() []string, stop func()) {
	client := t.peer(append(opts, kgo.ConsumerGroup(t.topic), kgo.ConsumeTopics(t.topic))...)
	var seen []string
	return func() []string {
		ctx, cancel := context.WithTimeout(t.ctx, 10*time.Millisecond)
		defer cancel()
		client.PollFetches(ctx).EachRecord(func(r *kgo.Record) { seen = append(seen, string(r.Value)) })
		return slices.Clone(seen)
	}, client.Close
}

func (t *trial) javaMember() (values func() []string, stop func()) {
	run := func(script string) string {
		out, err := cluster.Tools().Exec(context.WithoutCancel(t.ctx), "sh", "-c", script)
		t.must(err)
		return out
	}
	file := "/tmp/" + t.topic
	pid := run("java -XX:TieredStopAtLevel=1 -XX:+UseSerialGC -cp '/opt/kafka/libs/*' org.apache.kafka.tools.consumer.ConsoleConsumer --from-beginning" +
		" --bootstrap-server " + cluster.Addrs()[0] + " --topic " + t.topic + " --group " + t.topic + " >" + file + " 2>/dev/null & echo $!")
	stop = sync.OnceFunc(func() { run("kill " + pid) })
	t.Cleanup(stop)
	return func() []string { return strings.Fields(run("grep '^shared' " + file + " || true")) }, stop
}

func TestGroupIsSharedWithOtherClients(tt *testing.T) {
	for client, c := range map[string]struct {
		protocol string
		start    func(*trial) (func() []string, func())
	}{
		"java":  {"cooperative-sticky", (*trial).javaMember},
		"franz": {"cooperative-sticky", func(t *trial) (func() []string, func()) { return t.franzMember() }},
		"drop-in": {"evenkeel-sticky-cooperative", func(t *trial) (func() []string, func()) {
			return t.franzMember(kgo.Balancers(kafka.FranzBalancer(allocate.Sticky(), kafka.BalancerConfig{})))
		}},
	} {
		for role, leads := range map[string]bool{"leads": true, "follows": false} {
			tt.Run(client+"-"+role, func(tt *testing.T) {
				t := newTrial(tt, itest.KafkaTopic{Partitions: 6})
				if got := t.shareWith(leads, func() (func() []string, func()) { return c.start(t) }); got != c.protocol {
					t.Errorf("the protocol was %s", got)
				}
			})
		}
	}
}
