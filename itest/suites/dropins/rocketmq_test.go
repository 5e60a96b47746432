//go:build containers && !race

package dropins

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/rlog"

	"github.com/evenkeel/evenkeel/adapters/rocketmq"
	"github.com/evenkeel/evenkeel/core/allocate"
	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/itest"
)

//go:embed testdata/Member.java
var javaMember string

// twinVariable holds a name server's address, and turns the test binary into the second consumer with one id.
const twinVariable = "EVENKEEL_TWIN_NAME_SERVER"

func TestMain(m *testing.M) {
	rlog.SetLogLevel("fatal")
	nameServer := os.Getenv(twinVariable)
	if nameServer == "" {
		m.Run()
		return
	}
	if err := itest.RequireLoopback(nameServer); err != nil {
		log.Fatal(err)
	}
	if _, err := startConsumer([]string{nameServer}, "repeated-id", func(*primitive.MessageExt) {}, consumer.WithInstance("repeated-id-twin")); err != nil {
		log.Fatal(err)
	}
	_, _ = io.Copy(io.Discard, os.Stdin)
}

// The RocketMQ client has data races of its own, in producers and consumers alike.
func TestNoRaceRocketMQ(t *testing.T) {
	cluster, err := itest.StartRocketMQ(t.Context(), itest.RocketMQConfig{BrokerNames: brokerNames})
	must(t, err)
	t.Cleanup(func() { must(t, cluster.Close()) })

	t.Run("healthy", func(t *testing.T) {
		for name, test := range map[string]func(*rocketGroup){
			"stable":         membersComeAndGo,
			"rolling-switch": switchFromAverageAndBack,
			"java-average":   func(g *rocketGroup) { shareWithJava(g, allocate.Average()) },
			"java-hash":      func(g *rocketGroup) { shareWithJava(g, allocate.ConsistentHash(10)) },
			"repeated-id":    repeatedIDIsReported,
			"batches":        batchesFollowTheirKeys,
		} {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				test(newRocketGroup(t, cluster, name))
			})
		}
	})
	// This goes last, because it leaves a broker down.
	t.Run("keys-stay", func(t *testing.T) { keysKeepTheirQueues(newRocketGroup(t, cluster, "keys-stay")) })
}

// These members all have one address and process id, as containers can.
func membersComeAndGo(g *rocketGroup) {
	const members = 4
	var current owners
	var moves, shares int
	settle := func(member string) {
		next := g.expect(allocate.Stable(), true)
		if current != nil {
			moves += next.movedSince(current)
			shares += next.count(member) + current.count(member)
		}
		current = next
		for member := range g.consumers {
			if got := current.count(member); got != queues/len(g.consumers) {
				g.t.Errorf("%s reads %d queues: %v", member, got, current)
			}
		}
	}
	start := func(member string) {
		g.startOurs(member, allocate.Stable(), rocketmq.StrategyConfig{Name: member})
		settle(member)
	}
	for i := range members {
		start(fmt.Sprint("pod-", i))
	}
	for i := range members {
		before, member := current, fmt.Sprint("pod-", i)
		g.stop(member)
		settle(member)
		start(member)
		if !slices.Equal(current, before) {
			g.t.Errorf("restarting %s changed the owners from %v to %v", member, before, current)
		}
	}
	g.t.Logf("%d queues moved, where the members that came and went held %d", moves, shares)
	if 2*moves > 5*shares {
		g.t.Error("that is more than 2.5 times as many")
	}
}

func switchFromAverageAndBack(g *rocketGroup) {
	const members = 3
	for i := range members {
		g.startStock(fmt.Sprint("stock-", i))
	}
	for i := range members {
		g.expect(allocate.Average(), false)
		g.stop(fmt.Sprint("stock-", i))
		g.startOurs(fmt.Sprint("ours-", i), allocate.Stable(), rocketmq.StrategyConfig{})
	}
	g.expect(allocate.Stable(), false)
	for i := range members {
		g.stop(fmt.Sprint("ours-", i))
		g.startStock(fmt.Sprint("back-", i))
		g.expect(allocate.Average(), false)
	}
}

func shareWithJava(g *rocketGroup, strategy allocate.Strategy) {
	java, err := g.cluster.StartJava(g.t.Context(), javaMember, g.name, strategy.Name())
	must(g.t, err)
	ctx, cancel := context.WithCancel(g.t.Context())
	var reading sync.WaitGroup
	var output string
	reading.Go(func() {
		for retry.Sleep(ctx, 250*time.Millisecond) {
			if lines, err := java.Logs(ctx); err == nil {
				output = lines
				eachPlacement(lines, func(probe string, queue int) { g.seen.record("java", probe, queue) })
			}
		}
	})
	defer func() {
		cancel()
		reading.Wait()
		if g.t.Failed() {
			g.t.Logf("Java printed:\n%.2000s", output)
		}
		must(g.t, java.Kill(g.t.Context()))
	}()

	g.outsiders = 1
	g.startOurs("same", strategy, rocketmq.StrategyConfig{Fallback: strategy})
	g.expect(strategy, false)
	g.startOurs("waiting", allocate.Stable(), rocketmq.StrategyConfig{Fallback: strategy})
	g.expect(strategy, false)
	g.stop("same")
	g.t.Logf("Java reads %d of %d queues", g.expect(strategy, false).count("java"), queues)
}

// eachPlacement reads the Java programs' lines of a text, a broker's name and a queue id.
func eachPlacement(lines string, visit func(text string, queue int)) {
	for line := range strings.Lines(lines) {
		var text, broker string
		var id int
		if _, err := fmt.Sscan(line, &text, &broker, &id); err == nil && strings.HasSuffix(line, "\n") {
			visit(text, queueIndex(broker, id))
		}
	}
}

func repeatedIDIsReported(g *rocketGroup) {
	self, err := os.Executable()
	must(g.t, err)
	twin := exec.CommandContext(g.t.Context(), self)
	twin.Env, twin.Stderr = append(os.Environ(), twinVariable+"="+g.cluster.NameServers()[0]), os.Stderr
	stdin, err := twin.StdinPipe()
	must(g.t, err)
	must(g.t, twin.Start())
	defer func() { must(g.t, errors.Join(stdin.Close(), twin.Wait())) }()

	g.outsiders = 1
	g.startStock("twin")
	g.startOurs("ours", allocate.Stable(), rocketmq.StrategyConfig{})
	g.settle(func(found owners, _ []string) error {
		if found.count("twin") != queues/3 {
			return fmt.Errorf("the twins should read one share of three between them: %v", found)
		}
		return nil
	})
	g.mu.Lock()
	defer g.mu.Unlock()
	if !strings.Contains(g.log.String(), `repeated-id-twin\" is in the group more than once`) {
		g.t.Errorf("the repeated id was not reported:\n%s", &g.log)
	}
}
