//go:build unix

package faults

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/itest/proxy"
)

const (
	queues  = 6
	members = 3
)

// Config describes a run. The fields that add faults are optional, as are Faults, Messages and OutlastMishaps.
type Config struct {
	// Target is how a consumer process comes by Client; see [ServeConsumer].
	Target       Target
	Client       Client
	BrokerFaults []BrokerFault
	// OnlyBrokerFaults leaves out the faults of clients and connections.
	OnlyBrokerFaults bool
	// KeyBacklog is how many messages of one key can wait without holding up others. It adds a stuck and a busy key.
	KeyBacklog int
	// SavesGaps says that a clean handover behind a stuck key repeats nothing.
	SavesGaps bool
	// DeleteTopic and Growth each add faults.
	DeleteTopic func(ctx context.Context, topic string, queues int, group string) error
	Growth      *Growth
	// Only, if set, must match a fault's name for it to be drawn.
	Only *regexp.Regexp
	// Session is how long a silent member keeps its queues.
	Session time.Duration

	// Seed decides the order of the faults, their victims and their timing.
	Seed uint64
	// A run has each kind of fault at least once, and goes on until it has had this many faults and messages.
	Faults, Messages int
	// Limit is the time after which no fault is begun. A run that reaches it has failed.
	Limit time.Duration
	// Rate is how many messages are sent a second.
	Rate int
	// Patience bounds each wait for the group to recover.
	Patience time.Duration
	// OutlastMishaps has the run go on after a wait was in vain or a process failed.
	OutlastMishaps bool

	// Dir gets the journal, and a log for each consumer.
	Dir  string
	Logf func(format string, args ...any)
}

type run struct {
	Config
	ctx          context.Context
	abort        context.CancelCauseFunc
	running      sync.WaitGroup
	topic, group string
	journal      *ordercheck.Journal
	check        ordercheck.Checker
	via          *proxy.Network // the sender's
	sender       Sender         // replaced only while traffic is paused
	senderLog    *slog.Logger
	traffic      traffic

	// These belong to the goroutine of Run.
	random    *rand.Rand
	consumers [members]*consumer
	owners    int   // numbered from 1
	standing  order // for consumers that start now
	queues    int
	hotCalls  int
	notes     map[string]int
	handledBy map[int]int
	calls     map[call]time.Time // those that are running, and when they began
	result    Result
	fault     string
	tally     *Tally
	allowed   allowance
}

type call struct {
	owner int
	key   string
}

// Run returns what came of the faults. Its error says why it ended early, as it does when ctx ends; broken promises
// are in [Result.Err].
func Run(ctx context.Context, cfg Config) (*Result, error) {
	name := "faults-" + strconv.FormatInt(time.Now().UnixNano(), 36)
	r := &run{
		Config: cfg, topic: name, group: name + "-group", via: proxy.New(), random: rand.New(rand.NewPCG(cfg.Seed, 0)),
		queues: queues, notes: map[string]int{}, handledBy: map[int]int{}, calls: map[call]time.Time{},
		result: Result{ByFault: map[string]*Tally{}},
	}
	r.check.OnFinding = func(f ordercheck.Finding) {
		if len(r.tally.Forbidden) == 0 && !r.allowed.covers(f) {
			r.Logf("%s does not allow this, %v: %v", r.fault, f.Kind, f)
		}
		r.tally.add(f, r.allowed)
	}
	r.ctx, r.abort = context.WithCancelCause(ctx)
	err := r.all()
	r.result.Report = r.check.Report()
	return &r.result, errors.Join(err, r.via.Close())
}

func (r *run) journalPath() string { return filepath.Join(r.Dir, "journal") }

func (r *run) all() (err error) {
	defer r.abort(nil)
	if err := r.Client.CreateTopic(r.ctx, r.topic, queues, []string{r.group}); err != nil {
		return err
	}
	if r.journal, err = ordercheck.OpenJournal(r.journalPath()); err != nil {
		return err
	}
	defer r.journal.Close()
	log, err := os.Create(filepath.Join(r.Dir, "sender.log"))
	if err != nil {
		return err
	}
	defer log.Close()
	r.senderLog = slog.New(slog.NewTextHandler(log, nil))
	r.sender, err = r.Client.NewSender(r.via, r.topic, queues, r.senderLog)
	if err != nil {
		return err
	}
	defer func() {
		r.abort(nil) // This kills the processes that are left.
		r.traffic.senders.Wait()
		r.running.Wait()
		ctx, cancel := context.WithTimeout(context.WithoutCancel(r.ctx), 5*time.Second)
		defer cancel()
		err = errors.Join(err, r.sender.Close(ctx))
	}()

	r.enter("start and stop", allowance{repeats: r.Client.LosesLastAcks})
	for place := range r.consumers {
		if err := r.start(place); err != nil {
			return err
		}
	}
	r.startTraffic()
	r.settle()
	err = r.injectAll()
	r.finish()
	return errors.Join(err, context.Cause(r.ctx))
}

// injectAll deals the faults like cards, so that each kind has its turn before any comes again.
func (r *run) injectAll() error {
	deck, deadline := r.faults(), time.Now().Add(r.Limit)
	if deck = slices.DeleteFunc(deck, func(f fault) bool { return r.Only != nil && !r.Only.MatchString(f.name) }); len(deck) == 0 {
		return fmt.Errorf("no fault has a name like %q", r.Only)
	}
	for n := 0; r.ctx.Err() == nil; n++ {
		if _, sent := r.check.Progress(); n >= max(r.Faults, len(deck)) && sent >= uint64(r.Messages) {
			break
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("the limit of %v was reached", r.Limit)
		}
		if n%len(deck) == 0 {
			r.random.Shuffle(len(deck), func(i, j int) { deck[i], deck[j] = deck[j], deck[i] })
		}
		f, place, began := deck[n%len(deck)], r.random.IntN(members), time.Now()
		r.enter(f.name, allowance{})
		r.tally.Times++
		r.result.Faults++
		victim := r.consumers[place].owner
		f.inject(r, place, nothing)
		r.settle()
		handled, _ := r.check.Progress()
		r.Logf("%s: fault %d, %s (consumer %d), took %v; %d handled", began.Format(time.TimeOnly), n+1, f.name, victim,
			time.Since(began).Round(100*time.Millisecond), handled)
	}
	return nil
}

func (r *run) finish() {
	r.enter("start and stop", allowance{repeats: r.Client.LosesLastAcks})
	r.traffic.stopping.Store(true)
	giveUp := time.AfterFunc(r.Patience, func() { r.abort(errors.New("the last sends did not return")) })
	r.traffic.senders.Wait()
	giveUp.Stop()
	// What has not come by the end of this wait is lost.
	r.await(r.allHandled)
	for _, c := range r.consumers {
		r.stop(c)
	}
	if r.Client.ConsumeBatches != nil && r.notes[gotBatch] == 0 {
		r.mishap("no handler got a batch of several messages")
	}
}

func (r *run) allHandled() bool {
	handled, sent := r.check.Progress()
	return handled == sent
}

// enter has the findings from here on counted against the named fault.
func (r *run) enter(fault string, allowed allowance) {
	r.fault, r.tally, r.allowed = fault, r.result.tally(fault), allowed
}

// settle waits until the fault has had all its effects: the calls from before have returned, every member is back at
// work, and then every key has moved.
func (r *run) settle() {
	now := time.Now()
	r.carryOn()
	r.await(func() bool { return !slices.ContainsFunc(slices.Collect(maps.Values(r.calls)), now.After) })
	before := maps.Clone(r.handledBy)
	if !r.Client.Uneven && !r.await(func() bool {
		r.revive()
		return !slices.ContainsFunc(r.consumers[:], func(c *consumer) bool { return r.handledBy[c.owner] == before[c.owner] })
	}) {
		r.mishap("a consumer got no work for %v", r.Patience)
	}
	r.carryOn()
}

func (r *run) carryOn() {
	moved := r.everyKeyMoves()
	if !r.await(func() bool { r.revive(); return moved() }) {
		r.mishap("some keys stood still for %v", r.Patience)
	}
}

// expect is for what must happen, such as the sign that a fault has struck.
func (r *run) expect(what string, done func() bool) {
	if !r.await(done) {
		r.mishap("waited %v for %s", r.Patience, what)
	}
}

// await reads the journal until done is true, and reports whether it was in time.
func (r *run) await(done func() bool) bool {
	for deadline := time.Now().Add(r.Patience); r.ctx.Err() == nil && time.Now().Before(deadline); {
		r.must(r.journal.Read(r.apply))
		if done() {
			return true
		}
		r.sleep(50 * time.Millisecond)
	}
	return false
}

func (r *run) apply(e ordercheck.Event) {
	r.check.Apply(e)
	switch e.Step {
	case ordercheck.Began:
		r.calls[call{e.Owner, e.Key}] = e.Time
		if e.Key == hotKey {
			r.hotCalls++
		}
	case ordercheck.Succeeded:
		delete(r.calls, call{e.Owner, e.Key})
		r.handledBy[e.Owner]++
	case ordercheck.Failed:
		delete(r.calls, call{e.Owner, e.Key})
		r.tally.FailedCalls++
	case noted:
		r.notes[e.Key]++
	case ordercheck.Died:
		maps.DeleteFunc(r.calls, func(c call, _ time.Time) bool { return c.owner == e.Owner })
	}
}

func (r *run) sleep(d time.Duration) {
	select {
	case <-time.After(d):
	case <-r.ctx.Done():
	}
}

func (r *run) between(least, most time.Duration) time.Duration {
	return least + time.Duration(r.random.Int64N(int64(most-least)))
}

func (r *run) must(err error) {
	if err != nil {
		r.abort(fmt.Errorf("%s: %w", r.fault, err))
	}
}

func (r *run) mishap(format string, args ...any) {
	if r.ctx.Err() == nil {
		text := fmt.Sprintf("fault %d, %s: %s", r.result.Faults, r.fault, fmt.Sprintf(format, args...))
		r.result.Mishaps = append(r.result.Mishaps, text)
		r.Logf("%s", text)
		if !r.OutlastMishaps {
			r.abort(errors.New("a mishap, so messages on their way count as lost"))
		}
	}
}
