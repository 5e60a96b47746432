//go:build containers

package kafka_test

import (
	"context"
	"errors"
	"net"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/core/allocate"
	"github.com/evenkeel/evenkeel/itest"
	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/orderly"
)

// activity counts what is handled in each of 12 partitions, and notes the longest pause.
type activity struct {
	mu      sync.Mutex
	handled [12]int
	last    [12]time.Time
	pause   [12]time.Duration
}

func (a *activity) watch(handle orderly.Handler) orderly.Handler {
	return func(ctx context.Context, m orderly.Message) error {
		a.mu.Lock()
		p := m.Origin.Queue
		if a.handled[p]++; !a.last[p].IsZero() {
			a.pause[p] = max(a.pause[p], time.Since(a.last[p]))
		}
		a.last[p] = time.Now()
		a.mu.Unlock()
		return handle(ctx, m)
	}
}

func (a *activity) reset() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.handled, a.pause = [12]int{}, [12]time.Duration{}
}

// flowing returns the partitions that have had at least n messages since the reset.
func (a *activity) flowing(n int) (partitions []int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for p, handled := range a.handled {
		if handled >= n {
			partitions = append(partitions, p)
		}
	}
	return partitions
}

func (a *activity) longestPause(partitions []int) (longest time.Duration) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, p := range partitions {
		longest = max(longest, a.pause[p])
	}
	return longest
}

// Every partition has a handler that does not return, so those that move cannot finish their drain.
func TestOnlyThePartitionsThatMovePause(tt *testing.T) {
	t := newTrial(tt, itest.KafkaTopic{Partitions: 12})
	var checker ordercheck.Checker
	var seen activity
	var blocked atomic.Int64
	release := make(chan struct{})
	start := func(owner int) *orderly.Monitor {
		handle := seen.watch(checking(&checker, owner))
		monitor, _ := t.start(t.sourceConfig(), func(ctx context.Context, m orderly.Message) error {
			if string(m.Value) != "slow" {
				return handle(ctx, m)
			}
			blocked.Add(1)
			select {
			case <-release:
			case <-ctx.Done():
			}
			return ctx.Err()
		})
		return monitor
	}
	members := []*orderly.Monitor{start(0), start(1), start(2)}
	t.awaitShares(4, members...)
	stopTraffic := t.traffic(&checker)
	for p := range int32(12) {
		t.write(t.topic, p, "slow")
	}
	t.await("the slow handlers", func() bool { return blocked.Load() == 12 && len(seen.flowing(1)) == 12 })
	var before [][]int
	for _, member := range members {
		before = append(before, owned(member))
	}

	fourth := start(3)
	var staying []int
	t.await("three partitions to stop while nine go on", func() bool {
		seen.reset()
		t.await("traffic", func() bool { return len(seen.flowing(60)) >= 9 })
		staying = seen.flowing(1)
		return len(staying) == 9
	})
	close(release)
	t.awaitShares(3, append(members, fourth)...)
	for i, member := range members {
		for _, p := range owned(member) {
			if !slices.Contains(before[i], p) || !slices.Contains(staying, p) {
				t.Errorf("member %d went from %v to %v, and %v never paused", i, before[i], owned(member), staying)
			}
		}
	}
	t.Logf("the partitions that stayed paused for at most %v", seen.longestPause(staying))
	stopTraffic()
	t.must(checker.Wait(t.ctx))
	t.must(checker.Report().Err())
}

// The group waits a whole session for the dead member, and is told to rebalance meanwhile.
func TestCrashedMemberStopsOnlyItsOwnPartitions(tt *testing.T) {
	t := newTrial(tt, itest.KafkaTopic{Partitions: 12})
	var checker ordercheck.Checker
	var seen activity
	cfg, network := t.sourceConfig(), t.network()
	cfg.Strategy = allocate.Stable()
	survivor, _ := t.start(cfg, seen.watch(checking(&checker, 0)))
	doomed := cfg
	doomed.Dial, doomed.SessionTimeout = network.Dial, 15*time.Second
	t.awaitShares(6, survivor, t.startDoomed(doomed, checking(&checker, 1)))
	stopTraffic := t.traffic(&checker)

	network.Refuse()
	third, _ := t.start(cfg, checking(&checker, 2))
	saved := func() int64 { return survivor.Snapshot()[0].Saved }
	for range 4 {
		from := saved()
		seen.reset()
		t.await("the survivor's progress", func() bool { return len(seen.flowing(20)) >= 6 && saved() > from })
	}
	if n := len(third.Snapshot()); n > 0 {
		t.Errorf("the survivor went on only after the rebalance, which gave the third member %d partitions", n)
	}
	t.awaitShares(6, survivor, third)
	stopTraffic()
	t.must(checker.Wait(t.ctx))
	t.must(checker.Report().Err(ordercheck.Repeated, ordercheck.Stale))
}

// A member that the group knew of and that never came back would hold the rebalance up for its whole, long session.
func TestConnectionDroppedDuringAJoinLeavesNoGhost(tt *testing.T) {
	t := newTrial(tt, itest.KafkaTopic{Partitions: 2})
	first, _ := t.start(t.sourceConfig(), t.keep)
	t.awaitShares(2, first)
	var joins atomic.Int64
	cfg := t.sourceConfig()
	cfg.SessionTimeout, cfg.RebalanceTimeout = 20*time.Minute, 20*time.Minute
	cfg.Dial = tap(func(conn net.Conn, _ string, key kmsg.Key) {
		if key == kmsg.JoinGroup && joins.Add(1) == 2 { // the first only asks for a member id
			_ = conn.Close()
		}
	})
	second, _ := t.start(cfg, t.keep)
	t.awaitShares(1, first, second)
	if joins.Load() < 3 {
		t.Errorf("%d joins", joins.Load())
	}
}

// The answer to a first join holds the new member's id. If it is lost, the coordinator waits a session for that id, and no
// client can withdraw it. The group must go on working meanwhile.
func TestLostAnswerToAFirstJoinDelaysOnlyTheRebalance(tt *testing.T) {
	t := newTrial(tt, itest.KafkaTopic{Partitions: 2})
	first, _ := t.start(t.sourceConfig(), t.keep)
	t.awaitShares(2, first)
	var joins atomic.Int64
	cfg := t.sourceConfig()
	cfg.SessionTimeout, cfg.RebalanceTimeout = 20*time.Minute, 20*time.Minute
	cfg.Dial = tap(func(conn net.Conn, _ string, key kmsg.Key) {
		if key == kmsg.JoinGroup && joins.Add(1) == 1 {
			_, _ = conn.Read(make([]byte, 1))
			_ = conn.Close()
		}
	})
	second, _ := t.start(cfg, t.keep)
	t.await("the join with another id", func() bool { return joins.Load() >= 3 })
	time.Sleep(3 * time.Second) // several heartbeats, which tell the first member of the rebalance
	t.must(t.producer(kafka.SinkConfig{}).Send(t.ctx, t.messages("k", "meanwhile")...))
	t.expect("meanwhile")
	if kept, got := len(first.Snapshot()), len(second.Snapshot()); kept != 2 || got != 0 {
		t.Errorf("the members own %d and %d partitions while the coordinator waits", kept, got)
	}
}

// firstJoinConn holds a read lock from a join with no member id until its answer, whose loss does cost a session.
type firstJoinConn struct {
	net.Conn
	firstJoins *sync.RWMutex
	joining    atomic.Bool
}

var memberIDSuffix = regexp.MustCompile(`(-[0-9a-f]{4}){3}-[0-9a-f]{12}`)

func (c *firstJoinConn) Write(request []byte) (int, error) {
	if len(request) >= 6 && kmsg.Key(request[5]) == kmsg.JoinGroup && !memberIDSuffix.Match(request) {
		c.firstJoins.RLock()
		c.joining.Store(true)
	}
	return c.Conn.Write(request)
}

func (c *firstJoinConn) Read(p []byte) (int, error) {
	defer c.answered()
	return c.Conn.Read(p)
}

func (c *firstJoinConn) Close() error {
	defer c.answered()
	return c.Conn.Close()
}

func (c *firstJoinConn) answered() {
	if c.joining.Swap(false) {
		c.firstJoins.RUnlock()
	}
}

func TestRandomCutsCostNoSession(tt *testing.T) {
	t := newTrial(tt, itest.KafkaTopic{Partitions: 12})
	var checker ordercheck.Checker
	cfg, network := t.sourceConfig(), t.network()
	cfg.SessionTimeout, cfg.RebalanceTimeout = 20*time.Minute, 20*time.Minute
	var firstJoins sync.RWMutex
	cfg.Dial = func(ctx context.Context, kind, address string) (net.Conn, error) {
		conn, err := network.Dial(ctx, kind, address)
		return &firstJoinConn{Conn: conn, firstJoins: &firstJoins}, err
	}
	stopTraffic := t.traffic(&checker)
	var members []*orderly.Monitor
	for i := range 30 {
		if i%10 == 0 {
			monitor, _ := t.start(cfg, checking(&checker, i))
			members = append(members, monitor)
		}
		time.Sleep(time.Duration(30+i*37%300) * time.Millisecond)
		firstJoins.Lock()
		network.Cut()
		firstJoins.Unlock()
	}
	stopTraffic()
	ended := time.Now()
	t.must(checker.Wait(t.ctx))
	t.Logf("caught up %v after the last cut", time.Since(ended))
	t.awaitShares(4, members...)
	t.must(checker.Report().Err())
}

func TestInstanceResumesWithNoRebalance(tt *testing.T) {
	for _, role := range []string{"leader", "follower"} {
		tt.Run(role, func(tt *testing.T) {
			t := newTrial(tt, itest.KafkaTopic{Partitions: 4})
			var joins atomic.Int64
			static, other, network := t.sourceConfig(), t.sourceConfig(), t.network()
			static.InstanceID, static.SessionTimeout = "pod-0", 20*time.Minute
			other.Dial = tap(func(_ net.Conn, _ string, key kmsg.Key) {
				if key == kmsg.JoinGroup {
					joins.Add(1)
				}
			})
			var first, second *orderly.Monitor
			starts := []func(){
				func() { doomed := static; doomed.Dial = network.Dial; first = t.startDoomed(doomed, t.keep) },
				func() { second, _ = t.start(other, t.keep) },
			}
			if role == "follower" {
				slices.Reverse(starts)
			}
			for i, start := range starts {
				start()
				t.awaitGroup(i + 1)
			}
			t.awaitShares(2, first, second)
			before, joinsBefore := owned(first), joins.Load()

			network.Refuse()
			killed := time.Now()
			restarted, _ := t.start(static, t.keep)
			t.awaitShares(2, restarted)
			t.Logf("resumed after %v", time.Since(killed))
			t.write(t.topic, int32(before[0]), "after")
			t.expect("after")
			if t.awaitGroup(2); !slices.Equal(owned(restarted), before) || joins.Load() != joinsBefore {
				t.Errorf("%v became %v, and the other member joined %d more times", before, owned(restarted), joins.Load()-joinsBefore)
			}
		})
	}
}

func TestSecondInstanceOfOneNameEndsTheFirst(tt *testing.T) {
	t := newTrial(tt, itest.KafkaTopic{})
	cfg, monitor, result := t.sourceConfig(), new(orderly.Monitor), make(chan error, 1)
	cfg.InstanceID = "pod-0"
	go func() { result <- t.consume(t.ctx, cfg, monitor, t.keep) }()
	t.awaitShares(1, monitor)
	t.start(cfg, t.keep)
	if err := <-result; !errors.Is(err, kafkago.FencedInstanceID) {
		t.Errorf("got %v", err)
	}
}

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
