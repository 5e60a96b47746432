//go:build containers

package kafka_test

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	kafkago "github.com/segmentio/kafka-go"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/itest"
	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/orderly"
)

const releasedCommit = "47d8bdc"

// buildReleased needs a clone that has the released commit.
func buildReleased(t *testing.T) (program string) {
	dir := t.TempDir()
	const script = `git -C ../../.. archive "$1" | tar -x -C "$2" && cp -r testdata/released "$2" && cd "$2" && go build -trimpath -o member ./released`
	if out, err := exec.CommandContext(t.Context(), "sh", "-c", script, "sh", releasedCommit, dir).CombinedOutput(); err != nil {
		t.Fatalf("building commit %s: %v\n%s", releasedCommit, err, out)
	}
	return filepath.Join(dir, "member")
}

// mixedGroup has members of both releases write to one journal.
type mixedGroup struct {
	*trial
	program, path string
	journal       *ordercheck.Journal
	checker       ordercheck.Checker
	members       int
}

func newMixedGroup(t *trial, program string) *mixedGroup {
	g := &mixedGroup{trial: t, program: program, path: filepath.Join(t.TempDir(), "journal")}
	var err error
	g.journal, err = ordercheck.OpenJournal(g.path)
	t.must(err)
	t.Cleanup(func() { _ = g.journal.Close() })
	return g
}

func (g *mixedGroup) startOld() (stop func()) {
	cmd := exec.CommandContext(g.ctx, g.program, cluster.Addrs()[0], g.topic, g.path)
	cmd.Stderr = g.trial
	g.must(cmd.Start())
	stop = sync.OnceFunc(func() {
		if err := errors.Join(cmd.Process.Signal(os.Interrupt), cmd.Wait()); err != nil {
			g.Errorf("the released member: %v\n%s", err, g.logged())
		}
	})
	g.Cleanup(stop)
	return stop
}

func (g *mixedGroup) startNew() (stop func()) {
	g.members++
	owner := -g.members
	_, stop = g.start(g.sourceConfig(), func(_ context.Context, m orderly.Message) error {
		event := ordercheck.Event{Step: ordercheck.Began, Owner: owner, Key: string(m.Key), Seq: ordercheck.Seq(m.Value)}
		err := g.journal.Record(event)
		time.Sleep(5 * time.Millisecond) // so that a second owner would be seen to overlap
		event.Step = ordercheck.Succeeded
		return errors.Join(err, g.journal.Record(event))
	})
	return stop
}

func (g *mixedGroup) awaitHandled(allBut uint64) {
	g.Helper()
	_, target := g.checker.Progress()
	g.await("the messages", func() bool {
		g.must(g.journal.Read(g.checker.Apply))
		handled, _ := g.checker.Progress()
		return handled+allBut >= target
	})
}

func TestUpgradeFromTheReleasedCommit(tt *testing.T) {
	tt.Parallel()
	program := buildReleased(tt)
	tt.Run("there-and-back", func(tt *testing.T) {
		g := newMixedGroup(newTrial(tt, itest.KafkaTopic{Partitions: 12}), program)
		stops := []func(){g.startOld(), g.startOld(), g.startOld()}
		g.awaitGroup(3)
		stopTraffic := g.traffic(&g.checker)
		for _, roll := range []struct {
			start    func() func()
			protocol string
		}{{g.startNew, "evenkeel-sticky-cooperative"}, {g.startOld, "evenkeel-sticky"}} {
			for i, stop := range stops {
				stops[i] = roll.start()
				g.awaitGroup(4)
				stop()
				g.awaitHandled(0)
			}
			if got := g.awaitGroup(3); got != roll.protocol {
				g.Errorf("the protocol is %s, want %s", got, roll.protocol)
			}
		}
		stopTraffic()
		g.awaitHandled(0)
		g.must(g.checker.Report().Err(ordercheck.Repeated))
		g.Logf("%d repeats", g.checker.Report().Count(ordercheck.Repeated))
	})
	tt.Run("metadata-is-honoured", func(tt *testing.T) {
		g := newMixedGroup(newTrial(tt, itest.KafkaTopic{}), program)
		stuck := g.messages("stuck", string(ordercheck.Stamp(g.checker.Next([]byte("stuck")), 8)))
		g.must(g.producer(kafka.SinkConfig{}).Send(g.ctx, append(stuck, g.numbered(&g.checker, 500, 50, 8)...)...))
		stop := g.startOld()
		g.awaitHandled(1)
		stop()
		if offset, metadata := g.committed(); offset != 0 || !strings.HasPrefix(metadata, "evenkeel1:") {
			g.Fatalf("committed %d with %q", offset, metadata)
		}
		stop = g.startNew()
		g.awaitHandled(0)
		stop()
		g.must(g.journal.Read(g.checker.Apply))
		g.must(g.checker.Report().Err())
	})
}

// The Reader starts at the end, and so never commits the partition that stays quiet.
func TestRollingOverFromAReaderWithLastOffset(tt *testing.T) {
	t := newTrial(tt, itest.KafkaTopic{Partitions: 2})
	t.write(t.topic, 0, "old")
	t.write(t.topic, 1, "old")
	var placed [2]atomic.Bool // by partition: the Reader has looked up where the end is
	reader := kafkago.NewReader(kafkago.ReaderConfig{
		Brokers: cluster.Addrs(), GroupID: t.topic, Topic: t.topic, StartOffset: kafkago.LastOffset,
		MaxWait: 200 * time.Millisecond, HeartbeatInterval: 200 * time.Millisecond,
		Logger: kafkago.LoggerFunc(func(format string, args ...any) {
			if strings.Contains(format, "is seeking to offset") {
				placed[args[0].(int)].Store(true)
			}
		}),
	})
	defer reader.Close()
	t.await("the Reader to find its start", func() bool { return placed[0].Load() && placed[1].Load() })
	t.write(t.topic, 0, "read", "unread")
	msg, err := reader.FetchMessage(t.ctx)
	t.must(err)
	t.must(reader.CommitMessages(t.ctx, msg))

	cfg := t.sourceConfig()
	cfg.Start = orderly.StartNewest()
	monitor, _ := t.start(cfg, t.keep)
	if protocol := t.awaitGroup(2); protocol != "range" || string(msg.Value) != "read" {
		t.Errorf("the protocol is %s, and the Reader got %s", protocol, msg.Value)
	}
	t.must(reader.Close())
	t.awaitShares(2, monitor)
	t.expect("unread")
	t.write(t.topic, 1, "new")
	t.expect("unread", "new")
}
