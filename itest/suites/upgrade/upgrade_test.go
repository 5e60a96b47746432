//go:build containers

package upgrade_test

import (
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/evenkeel/evenkeel/itest"
	"github.com/evenkeel/evenkeel/itest/ordercheck"
)

// programs holds the two builds of testdata/program.
type programs struct{ old, today string }

func build(t *testing.T) programs {
	p := programs{filepath.Join(t.TempDir(), "old"), filepath.Join(t.TempDir(), "today")}
	const folder = "./testdata/program"
	must(t, os.CopyFS(filepath.Join(released, folder), os.DirFS(folder)))
	defer os.RemoveAll(filepath.Join(released, folder))
	for program, dir := range map[string]string{p.old: released, p.today: "."} {
		_, err := run(t.Context(), dir, "go", "build", "-buildvcs=false", "-o", program, folder)
		must(t, err)
	}
	return p
}

type broker struct {
	name, addr  string
	createTopic func(*group)
}

var brokers = map[string]func(*testing.T, programs) broker{
	"Kafka": func(t *testing.T, _ programs) broker {
		cluster, err := itest.StartKafka(t.Context(), itest.KafkaConfig{})
		must(t, err)
		t.Cleanup(func() { must(t, cluster.Close()) })
		return broker{addr: cluster.Addrs()[0], createTopic: func(g *group) {
			must(g.T, cluster.CreateTopic(g.Context(), itest.KafkaTopic{Name: g.topic, Partitions: queues}))
		}}
	},
	"RocketMQ": func(t *testing.T, _ programs) broker {
		cluster, err := itest.StartRocketMQ(t.Context(), itest.RocketMQConfig{})
		must(t, err)
		t.Cleanup(func() { must(t, cluster.Close()) })
		return broker{addr: cluster.NameServers()[0], createTopic: func(g *group) {
			must(g.T, cluster.CreateTopic(g.Context(), itest.RocketMQTopic{Name: g.topic, Queues: queues}))
		}}
	},
	"RabbitMQ": func(t *testing.T, p programs) broker {
		node, err := itest.StartRabbitMQ(t.Context(), itest.RabbitMQConfig{})
		must(t, err)
		t.Cleanup(func() { must(t, node.Close()) })
		return broker{addr: node.URL(), createTopic: func(g *group) { g.start(p.old, "-role", "declare").stop() }}
	},
}

// TestUpgrade starts its subtests itself, because they mostly wait and -parallel would hold some back.
func TestUpgrade(t *testing.T) {
	p := build(t)
	var running sync.WaitGroup
	for name, start := range brokers {
		running.Go(func() {
			t.Run(name, func(t *testing.T) {
				b := start(t, p)
				b.name = name
				must(t, itest.RequireLoopback(b.addr))
				var cases sync.WaitGroup
				cases.Go(func() { t.Run("RollingOver", func(t *testing.T) { rollOver(newGroup(t, b), p) }) })
				cases.Go(func() { t.Run("BehindAStuckKey", func(t *testing.T) { behindAStuckKey(newGroup(t, b), p) }) })
				cases.Wait()
			})
		})
	}
	running.Wait()
}

// rollOver replaces three members one by one, and the sender while both kinds of member run. Then one member goes back.
func rollOver(g *group, p programs) {
	members := []process{g.join(p.old), g.join(p.old), g.join(p.old)}
	stopSending := g.startSending(p.old)
	g.awaitWork(members...)
	replace := func(place int, program string) {
		members[place].stop()
		members[place] = g.join(program)
		g.awaitWork(members...)
	}
	replace(0, p.today)
	stopSending()
	stopSending = g.startSending(p.today)
	g.awaitWork(members...)
	replace(1, p.today)
	replace(2, p.today)
	replace(0, p.old)
	stopSending()
	g.awaitAllBut(0)
	for _, m := range members {
		m.stop()
	}
	// A queue that passes to an old member may replay, and a quorum queue can lose a last ack.
	g.verify(ordercheck.Repeated)
}

// behindAStuckKey hands over progress that has gaps: to today's code, which must honour it, and then back.
func behindAStuckKey(g *group, p programs) {
	handleOthers := func(program string) {
		m := g.join(program, "-stuck", "0")
		stopSending := g.startSending(program)
		before, _ := g.check.Progress()
		g.await("the stuck key to fail, and others to go on", func() bool {
			handled, _ := g.check.Progress()
			return g.failedBy[m.owner] > 0 && handled > before+5*keys
		})
		stopSending()
		g.awaitAllBut(g.round)
		m.stop()
	}
	handleOthers(p.old)
	handleOthers(p.today)
	if repeats := g.check.Report().Count(ordercheck.Repeated); repeats > 0 && g.name == "Kafka" {
		g.Errorf("%d messages were repeated that the release had saved as done", repeats)
	}
	last := g.join(p.old)
	g.awaitAllBut(0)
	last.stop()
	g.verify(ordercheck.Repeated)
}
