package conformance

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"runtime/pprof"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/itest/proxy"
)

var errRepeats = errors.New("messages were repeated where nothing allows it")

// trial is one run of one case. It collects errors itself, rather than in a testing.T, so that the suite's own tests
// can expect a case to fail.
type trial struct {
	Harness
	ctx   context.Context
	check ordercheck.Checker
	log   logBuffer
	// merging says that messages may be passed over. Otherwise a skip ends the case at once.
	merging atomic.Bool
	// inBatches has every member use ConsumeBatches. It is set before any joins.
	inBatches bool

	topic, group string
	queues       int

	// These belong to the case's own goroutine.
	gates    []func()
	cleanups []func()
	members  int
	sender   *sender

	mu   sync.Mutex
	errs []error
}

func try(ctx context.Context, h Harness, c testCase) (log string, errs []error) {
	name := "conformance-" + strings.ToLower(rand.Text()[:12])
	t := &trial{Harness: h, ctx: ctx, topic: name, group: name + "-a", queues: c.queues}
	t.check.OnFinding = func(f ordercheck.Finding) {
		if f.Kind == ordercheck.Skipped && !t.merging.Load() {
			t.errorf("%v: %v", f.Kind, f)
		}
	}
	t.isolated(func() {
		groups := []string{t.group}
		if c.name == twoGroupsCase {
			groups = append(groups, t.otherGroup())
		}
		t.createTopic(t.topic, c.queues, groups...)
		// Goroutines inherit labels, which tells this case's from those of the cases beside it.
		pprof.SetGoroutineLabels(pprof.WithLabels(ctx, pprof.Labels("trial", name)))
		c.run(t)
	})
	for _, open := range t.gates {
		open()
	}
	for _, cleanup := range slices.Backward(t.cleanups) {
		t.isolated(cleanup)
	}
	if len(t.errors()) == 0 {
		t.isolated(t.awaitNoGoroutines)
	}
	return t.log.tail(), t.errors()
}

func (t *trial) otherGroup() string { return t.topic + "-b" }

// isolated runs f so that fatalf ends only f.
func (t *trial) isolated(f func()) {
	var running sync.WaitGroup
	running.Go(f)
	running.Wait()
}

func (t *trial) cleanup(f func()) { t.cleanups = append(t.cleanups, f) }

func (t *trial) errors() []error {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Clone(t.errs)
}

// errorf fails the case, from any goroutine.
func (t *trial) errorf(format string, args ...any) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.errs) < 10 {
		t.errs = append(t.errs, fmt.Errorf(format, args...))
	}
}

// fatalf fails the case and ends it. It is for the case's own goroutine.
func (t *trial) fatalf(format string, args ...any) {
	t.errorf(format, args...)
	runtime.Goexit()
}

func (t *trial) must(what string, err error) {
	if err != nil {
		t.fatalf("%s: %w", what, err)
	}
}

// patient returns a context for one step that must succeed.
func (t *trial) patient() (context.Context, context.CancelFunc) {
	return context.WithTimeout(t.ctx, t.Patience)
}

func (t *trial) within(limit time.Duration, done func() bool) bool {
	deadline := time.Now().Add(limit)
	for pause := time.Millisecond; !done(); pause = min(2*pause, 50*time.Millisecond) {
		if time.Now().After(deadline) || t.ctx.Err() != nil {
			return false
		}
		time.Sleep(pause)
	}
	return true
}

// await ends the case unless done comes true in time, or if it has failed meanwhile.
func (t *trial) await(what string, done func() bool) {
	failed := func() bool { return len(t.errors()) > 0 }
	t.awaitAnyway(what, func() bool { return failed() || done() })
	if failed() {
		runtime.Goexit()
	}
}

func (t *trial) awaitAnyway(what string, done func() bool) {
	if !t.within(t.Patience, done) {
		report := t.check.Report()
		t.fatalf("waited %v for %s; %v\n%v", t.Patience, what, report, report.Err())
	}
}

// awaitAll waits until all that was sent has been handled.
func (t *trial) awaitAll() { t.awaitAllBut(0) }

func (t *trial) unhandled() int {
	handled, sent := t.check.Progress()
	return int(sent - handled)
}

func (t *trial) awaitAllBut(n int) {
	t.await(fmt.Sprintf("all but %d messages to be handled", n), func() bool { return t.unhandled() == n })
}

// holds ends the case unless the condition stays true for a while.
func (t *trial) holds(what string, d time.Duration, condition func() bool) {
	if t.within(d, func() bool { return !condition() }) {
		t.fatalf("it did not hold that %s; %v", what, t.check.Report())
	}
}

// awaitMore waits until n more messages have been handled.
func (t *trial) awaitMore(n uint64) {
	before, _ := t.check.Progress()
	t.await("more messages to be handled", func() bool {
		handled, _ := t.check.Progress()
		return handled >= before+n
	})
}

// verify fails the case for any finding that is not of an allowed kind.
func (t *trial) verify(allowed ...ordercheck.Kind) {
	report := t.check.Report()
	if err := report.Err(append(allowed, ordercheck.Repeated)...); err != nil {
		t.fatalf("%w", err)
	}
	if err := report.Err(allowed...); err != nil {
		t.fatalf("%w: %w", errRepeats, err)
	}
}

// verifyCaughtUp shows that the group has no lag, with no member running: a new one gets only what is new. A key's
// old messages would come before its new one.
func (t *trial) verifyCaughtUp(keys [][]byte) {
	before := t.check.Report().Count(ordercheck.Repeated)
	m := t.join(role{})
	t.send(keys, 1)
	t.awaitAll()
	m.stop()
	if repeats := t.check.Report().Count(ordercheck.Repeated) - before; repeats > 0 {
		t.fatalf("%w: the saved position was %d messages behind after a clean stop", errRepeats, repeats)
	}
}

// creating keeps dozens of cases from asking a small broker for their topics all at once.
var creating = make(chan struct{}, 4)

func (t *trial) createTopic(topic string, queues int, groups ...string) {
	creating <- struct{}{}
	defer func() { <-creating }()
	ctx, cancel := t.patient()
	defer cancel()
	var err error
	t.unlabelled(func() { err = t.CreateTopic(ctx, topic, queues, groups) })
	t.must("creating a topic", err)
}

// unlabelled is for calls of the harness, which may keep goroutines of its own.
func (t *trial) unlabelled(f func()) {
	t.isolated(func() {
		pprof.SetGoroutineLabels(t.ctx)
		f()
	})
}

func (t *trial) network() *proxy.Network {
	via := proxy.New()
	t.cleanup(func() { t.must("closing a proxy", via.Close()) })
	return via
}

// gate returns a channel and what closes it. The end of the case does too, so that no handler waits for good.
func (t *trial) gate() (opened <-chan struct{}, open func()) {
	gate := make(chan struct{})
	open = sync.OnceFunc(func() { close(gate) })
	t.gates = append(t.gates, open)
	return gate, open
}

func (t *trial) awaitNoGoroutines() {
	var left []string
	// Close has returned, so only goroutines that are already on their way out may take a moment more.
	if !t.within(15*time.Second, func() bool {
		time.Sleep(100 * time.Millisecond) // A profile stops the world.
		var profile strings.Builder
		t.must("listing goroutines", pprof.Lookup("goroutine").WriteTo(&profile, 1))
		left = slices.DeleteFunc(strings.Split(profile.String(), "\n\n"), func(stack string) bool {
			return !strings.Contains(stack, `"trial":"`+t.topic+`"`)
		})
		return len(left) == 0
	}) {
		t.errorf("goroutines were left behind after Close:\n%s", strings.Join(left, "\n\n"))
	}
}

// logBuffer keeps what the library logs.
type logBuffer struct {
	mu    sync.Mutex
	lines []string
}

func (b *logBuffer) logger(who string) *slog.Logger {
	return slog.New(slog.NewTextHandler(b, nil)).With("who", who)
}

func (b *logBuffer) Write(line []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.lines = append(b.lines, string(line))
	return len(line), nil
}

// warned reports whether a warning or an error has all of the texts in it.
func (b *logBuffer) warned(texts ...string) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.ContainsFunc(b.lines, func(line string) bool {
		lacks := func(text string) bool { return !strings.Contains(line, text) }
		return (!lacks("level=WARN") || !lacks("level=ERROR")) && !slices.ContainsFunc(texts, lacks)
	})
}

func (b *logBuffer) tail() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return strings.Join(b.lines[max(0, len(b.lines)-40):], "")
}
