//go:build containers

package upgrade_test

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/evenkeel/evenkeel/itest/ordercheck"
)

const queues, keys = 6, 60

// group is a topic with one group of member processes, and one sender process at a time.
type group struct {
	*testing.T
	broker
	topic       string
	journalPath string
	journal     *ordercheck.Journal
	check       ordercheck.Checker
	members     int
	// handledBy and failedBy count each member's calls.
	handledBy, failedBy map[int]int
	round               uint64 // the last that a stopped sender sent
}

func newGroup(t *testing.T, b broker) *group {
	g := &group{
		T: t, broker: b, topic: "upgrade-" + rand.Text()[:10], journalPath: filepath.Join(t.TempDir(), "journal"),
		handledBy: map[int]int{}, failedBy: map[int]int{},
	}
	var err error
	g.journal, err = ordercheck.OpenJournal(g.journalPath)
	must(t, err)
	t.Cleanup(func() { must(t, g.journal.Close()) })
	b.createTopic(g)
	return g
}

// process is a run of testdata/program.
type process struct {
	owner int
	// stop expects a clean end, and returns what the process printed.
	stop func() string
}

func (g *group) start(program string, args ...string) process {
	cmd := exec.CommandContext(g.Context(), program,
		append(args, "-broker", g.name, "-addr", g.addr, "-topic", g.topic, "-queues", strconv.Itoa(queues))...)
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	stdin, err := cmd.StdinPipe()
	must(g.T, err)
	must(g.T, cmd.Start())
	wait := sync.OnceValue(cmd.Wait)
	g.Cleanup(func() {
		if _ = wait(); g.Failed() {
			lines := slices.DeleteFunc(strings.Split(stderr.String(), "\n"), func(line string) bool { return strings.Contains(line, "on purpose") })
			g.Logf("the end of the log of %s %v:\n%s", filepath.Base(program), args, strings.Join(lines[max(0, len(lines)-20):], "\n"))
		}
	})
	return process{stop: func() string {
		must(g.T, stdin.Close())
		defer time.AfterFunc(patience, func() { _ = cmd.Process.Signal(os.Kill) }).Stop()
		must(g.T, wait())
		return stdout.String()
	}}
}

func (g *group) join(program string, args ...string) process {
	g.members++
	p := g.start(program, append(args, "-role", "consume", "-owner", strconv.Itoa(g.members), "-journal", g.journalPath)...)
	p.owner = g.members
	return p
}

func (g *group) startSending(program string) (stop func()) {
	sender := g.start(program, "-role", "send", "-keys", strconv.Itoa(keys), "-round", fmt.Sprint(g.round))
	return func() {
		_, err := fmt.Sscan(sender.stop(), &g.round)
		must(g.T, err)
		for key := range keys {
			g.check.Expect([]byte(strconv.Itoa(key)), g.round)
		}
	}
}

const patience = 2 * time.Minute

func (g *group) await(what string, done func() bool) {
	g.Helper()
	for deadline := time.Now().Add(patience); ; time.Sleep(50 * time.Millisecond) {
		must(g.T, g.journal.Read(func(e ordercheck.Event) {
			switch g.check.Apply(e); e.Step {
			case ordercheck.Succeeded:
				g.handledBy[e.Owner]++
			case ordercheck.Failed:
				g.failedBy[e.Owner]++
			}
		}))
		if done() {
			return
		}
		if time.Now().After(deadline) {
			g.Fatalf("waited %v for %s; %v; handled by member: %v", patience, what, g.check.Report(), g.handledBy)
		}
	}
}

// awaitWork waits until each of the members has handled more, and then until every key has.
func (g *group) awaitWork(members ...process) {
	g.Helper()
	for _, m := range members {
		before := g.handledBy[m.owner]
		g.await(fmt.Sprint("member ", m.owner, " to work"), func() bool { return g.handledBy[m.owner] > before+10 })
	}
	var highest [keys]uint64
	for key := range highest {
		highest[key] = g.check.Highest([]byte(strconv.Itoa(key)))
	}
	for key, before := range highest {
		g.await(fmt.Sprint("key ", key, " to move"), func() bool { return g.check.Highest([]byte(strconv.Itoa(key))) > before })
	}
}

// awaitAllBut waits until at most n messages are unhandled.
func (g *group) awaitAllBut(n uint64) {
	g.Helper()
	g.await("the rest to be handled", func() bool {
		handled, sent := g.check.Progress()
		return sent-handled <= n
	})
}

func (g *group) verify(allowed ...ordercheck.Kind) {
	g.Helper()
	g.awaitAllBut(0)
	g.Log(g.check.Report())
	must(g.T, g.check.Report().Err(allowed...))
}
