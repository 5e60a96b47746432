package schedule

import (
	"context"
	"errors"
	"flag"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"golang.org/x/time/rate"

	"github.com/evenkeel/evenkeel/internal/flap"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

var (
	histories = flag.Uint64("histories", 400, "how many random histories to run")
	firstSeed = flag.Uint64("seed", 0, "the first one's seed")
)

// TestRandomHistories drives the scheduler as its shell does, acting only on what it asks for, so a missed signal is a
// stall. After every step it checks what a crash would leave.
func TestRandomHistories(t *testing.T) {
	seen := map[string]int{}
	for seed := *firstSeed; seed < *firstSeed+*histories; seed++ {
		(&simulation{t: t, seed: seed, random: rand.New(rand.NewPCG(seed, 1)), seen: seen}).run()
	}
	for _, event := range []string{"reread", "inherited aside", "aside under other settings", "clean drain", "halves", "skip", "dead letter"} {
		if seen[event] == 0 {
			t.Errorf("no history had the event %q", event)
		}
	}
}

type simulation struct {
	t      *testing.T
	seed   uint64
	random *rand.Rand
	seen   map[string]int

	s      *Scheduler
	queues []*modelQueue
	jobs   []*Job
	// looking says that a worker has settled a job, and will ask for the next.
	looking bool
	// rough says that handlers fail, and that queues are paused, handed over and lost.
	rough bool
	stuck string // a key that always fails while it is rough
	// lax says that some owner has finished messages out of order, or superseded them. Later ones may replay those.
	lax bool
}

func (m *simulation) fatalf(format string, args ...any) {
	m.t.Helper()
	m.t.Fatalf("seed %d, %+v: "+format, append([]any{m.seed, m.s.cfg}, args...)...)
}

func (m *simulation) chance(in int) bool { return m.random.IntN(in) == 0 }

func (m *simulation) run() {
	kind := brokerKind(min(m.random.IntN(4), m.random.IntN(4))) % brokerKinds
	for id := range 1 + m.random.IntN(3) {
		m.queues = append(m.queues, newModelQueue(m.random, id, kind))
	}
	m.rough, m.stuck = true, []string{"0", "1", "none"}[m.random.IntN(3)]
	m.restart()
	for range m.random.IntN(600) {
		m.disturb()
		m.step()
		m.check()
	}
	m.rough = false
	for _, q := range m.queues {
		m.pause(q, false)
	}
	for steps := 0; steps%100 == 0 && m.skipAny() || m.step() || m.skipAny(); steps++ {
		if m.check(); steps > 100_000 {
			m.fatalf("the work never ends")
		}
	}
	for _, q := range m.queues {
		if q.saved.Oldest() != q.end || len(q.saved.SetAside) > 0 {
			m.fatalf("queue %d stalled at %+v of %d, with %v to do", q.id, q.saved, q.end, sorted(q.todo))
		}
		if lag := m.s.State(q.q).Lag; lag != 0 {
			m.fatalf("queue %d ends with a lag of %d", q.id, lag)
		}
	}
	if s := m.s; s.keys.len > 0 || s.held > 0 || s.asides != (asideTotals{}) {
		m.fatalf("%d keys, %d items and the asides %+v are left", s.keys.len, s.held, s.asides)
	}
}

// restart is a crash. The next owner may have other settings.
func (m *simulation) restart() {
	r := m.random
	cfg := Config{
		Seed: m.seed * 0x9e3779b97f4a7c15, Workers: 1 + r.IntN(6), BatchSize: 1 + r.IntN(2)*r.IntN(9), Buffer: 1 + r.IntN(30), BufferBytes: 1 << (6 + r.IntN(11)),
		MaxAhead: r.IntN(3) / 2 * r.IntN(60), Order: driver.ByKey, KeylessUnordered: m.chance(5), DrainTimeout: time.Minute,
		RetryMin: 30 * time.Millisecond, RetryMax: 30 * time.Millisecond, HasDeadLetter: m.chance(2),
	}
	switch r.IntN(12) {
	case 0:
		cfg.Order = driver.ByQueue
	case 1:
		cfg.Order = driver.Unordered
	case 2:
		timing := flap.Timing{Quiet: time.Duration(r.IntN(3)) * time.Millisecond, Pace: time.Duration(r.IntN(2)) * time.Millisecond}
		cfg.Latest, _ = NewLatest(timing, 100)
	case 3:
		cfg.Limiter = rate.NewLimiter(rate.Limit(10+r.IntN(2000)), 1+r.IntN(5))
	case 4:
		cfg.BatchWait = 5 * time.Millisecond
	}
	m.lax = m.lax || cfg.Order == driver.Unordered || cfg.KeylessUnordered || cfg.Latest != nil
	m.s, m.jobs = New(cfg), nil
	for _, q := range m.queues {
		m.open(q)
	}
}

type modelWindow struct{}

func (modelWindow) Size() int              { return 1000 }
func (modelWindow) MaxHold() time.Duration { return 20 * time.Millisecond }
func (modelWindow) Failed(int64)           {}

func (m *simulation) open(q *modelQueue) {
	lease := driver.Lease{Queue: driver.Queue{Topic: "t", ID: q.id}, Saved: q.saved}
	reread := func(context.Context, int64, int64) (driver.Fetched, error) {
		panic("the scheduler does no I/O")
	}
	switch q.kind {
	case likeKafka:
		lease.Fits, lease.Reread = q.fits, reread
	case likeRocketMQ:
		lease.HiddenKeys, lease.Reread = true, reread
	default:
		lease.Window = modelWindow{}
	}
	if len(q.saved.SetAside) > 0 {
		if m.seen["inherited aside"]++; m.s.cfg.Order != driver.ByKey || m.s.cfg.Latest != nil {
			m.seen["aside under other settings"]++
		}
	}
	q.todo, q.running, q.position = q.unfinished(q.saved), map[int64]bool{}, q.saved.Next
	q.paused, q.draining, q.spoiled, q.saving = false, false, false, nil
	q.wantsFetch, q.wantsSave, q.wantsReread, q.rereading = true, false, false, false
	q.q = m.s.Open(&lease)
}

func (m *simulation) pause(q *modelQueue, paused bool) {
	q.paused, q.spoiled = paused, true
	m.s.Pause(q.q, paused)
}

func (m *simulation) disturb() {
	q := m.queues[m.random.IntN(len(m.queues))]
	switch n := m.random.IntN(400); {
	case n < 2:
		m.restart()
	case n < 6:
		q.draining = true
		m.s.Drain(q.q)
	case n < 7 || q.paused && n < 30:
		m.pause(q, !q.paused)
	case n < 32:
		m.skipAny()
	case n < 34 && q.saving == nil: // the lease is lost, and regained while its handlers still run
		m.s.Freeze(q.q)
		m.s.Close(q.q)
		m.open(q)
	case n < 90:
		m.s.Advance(m.s.now + time.Duration(m.random.IntN(300))*time.Millisecond)
	}
}

func (m *simulation) skipAny() bool {
	for _, q := range m.queues {
		for _, failing := range m.s.State(q.q).Failing {
			if m.s.Skip(q.q, failing.Offset) == nil {
				m.seen["skip"]++
				return true
			}
		}
	}
	return false
}

// step does one of the things that are due, and reports false if there is none.
func (m *simulation) step() bool {
	s := m.s
	for q, signals := s.NextSignal(); q != nil; q, signals = s.NextSignal() {
		if i := slices.IndexFunc(m.queues, func(m *modelQueue) bool { return m.q == q }); i >= 0 {
			q := m.queues[i]
			q.wantsFetch = q.wantsFetch || signals&WantsFetch != 0
			q.wantsReread = q.wantsReread || signals&WantsReread != 0
			q.wantsSave = q.wantsSave || signals&WantsSave != 0
		}
	}
	var due []func()
	when := func(condition bool, action func()) {
		if condition {
			due = append(due, action)
		}
	}
	when(len(m.jobs) < s.cfg.Workers && (m.looking || s.Runnable()), m.take)
	when(len(m.jobs) > 0, m.settle)
	for _, q := range m.queues {
		when(q.wantsFetch && !q.draining && q.position < q.end, func() { m.fetch(q) })
		when(q.wantsReread, func() { m.reread(q) })
		when(q.wantsSave || q.saving != nil, func() { m.save(q) })
		when(q.draining && q.saving == nil, func() { m.drain(q) })
	}
	// A full buffer is reviewed for ever, so only other deadlines count as work.
	timed := s.delayed.Len() > 0 || s.rereadAt != Never || s.ready.keys > 0
	when(s.Deadline() != Never && (timed || len(due) > 0 || m.rough), func() { s.Advance(s.Deadline()) })
	if len(due) > 0 {
		due[m.random.IntN(len(due))]()
	}
	return len(due) > 0
}

func (m *simulation) fetch(q *modelQueue) {
	in := q.stretch(q.position, 1+m.random.IntN(30))
	q.position, q.wantsFetch = in.Next, false
	m.s.Fetched(q.q, in)
}

// reread takes two steps, so that other things happen while it reads.
func (m *simulation) reread(q *modelQueue) {
	if q.rereading {
		m.seen["reread"]++
		m.s.Reread(q.q, q.rereadFrom, q.stretch(q.rereadFrom, 1+m.random.IntN(30)))
	}
	q.rereadFrom, _, q.rereading = m.s.NextReread(q.q)
	q.wantsReread = q.rereading
}

// save takes two steps too.
func (m *simulation) save(q *modelQueue) {
	if q.saving == nil {
		if q.wantsSave = false; q.q.Unsaved() {
			q.saving = new(m.s.Checkpoint(q.q))
		}
		return
	}
	stored := !m.rough || !m.chance(10)
	if stored {
		if q.saving.Oldest() < q.saved.Oldest() {
			m.fatalf("the saved position went back from %+v to %+v", q.saved, q.saving.Progress)
		}
		q.saved = q.stored(q.saving.Progress)
	}
	m.s.Saved(q.q, *q.saving, stored)
	q.saving = nil
}

func (m *simulation) drain(q *modelQueue) {
	if m.s.Drain(q.q) {
		return
	}
	m.s.Freeze(q.q)
	q.saved = q.stored(m.s.Checkpoint(q.q).Progress)
	blocked := slices.ContainsFunc(m.jobs, func(job *Job) bool { return job.Parts[0].Queue.closed || len(job.Parts) > 1 })
	if !q.spoiled && !m.lax && !blocked && len(q.q.ledger.inherited) == 0 {
		m.seen["clean drain"]++
		if got, want := sorted(q.unfinished(q.saved)), sorted(q.todo); !slices.Equal(got, want) {
			m.fatalf("after a clean drain, %+v leaves %v to do, want %v", q.saved, got, want)
		}
	}
	m.s.Close(q.q)
	m.open(q)
}

func (m *simulation) take() {
	job := new(Job)
	if m.looking = false; !m.s.Take(job) {
		return
	}
	cfg := &m.s.cfg
	if len(job.Messages) > cfg.BatchSize || (job.GivenUp != nil || job.Unreadable != nil) && len(job.Messages) > 1 {
		m.fatalf("a job has %d messages", len(job.Messages))
	}
	inJob := map[driver.Origin]bool{}
	for _, msg := range job.Messages {
		q, offset := m.queues[msg.Origin.Queue], msg.Origin.Offset
		switch {
		case q.running[offset], !q.todo[offset] && (!m.lax || q.copies[offset]):
			m.fatalf("%v is handled twice", msg.Origin)
		case q.paused && !job.Skipped:
			m.fatalf("%v starts in a paused queue", msg.Origin)
		case job.GivenUp == nil && (q.corrupt[offset] != nil) != (job.Unreadable != nil):
			m.fatalf("%v is taken as unreadable: %v", msg.Origin, job.Unreadable)
		}
		for _, earlier := range q.log {
			before := earlier.Origin.Offset
			if before >= offset || !q.todo[before] || inJob[earlier.Origin] || !q.mustPrecede(cfg, &earlier, &msg) {
				continue
			}
			if cfg.Latest == nil || q.running[before] || !q.superseded(&earlier) {
				m.fatalf("%v passes offset %d", msg.Origin, before)
			}
		}
		q.running[offset], inJob[msg.Origin] = true, true
	}
	m.jobs = append(m.jobs, job)
}

var errScripted = errors.New("scripted")

func (m *simulation) outcome(job *Job) Outcome {
	stuckAt := slices.IndexFunc(job.Messages, func(msg driver.Message) bool { return string(msg.Key) == m.stuck })
	switch {
	case job.Unreadable != nil:
		return Outcome{Err: errScripted, Permanent: true}
	case !m.rough:
		return Outcome{}
	case stuckAt >= 0 && job.GivenUp == nil:
		if m.chance(2) {
			return Outcome{Err: errScripted}
		}
		return Outcome{Err: errScripted, Located: true, Done: stuckAt}
	case m.seed%2 == 0 || !m.chance(8):
		return Outcome{}
	}
	outcome := Outcome{Err: errScripted, Permanent: m.chance(5)}
	if m.chance(3) {
		outcome.Located, outcome.Done = true, m.random.IntN(len(job.Messages))
	}
	if !outcome.Permanent && m.chance(3) {
		outcome.RetryAfter = 10 * time.Millisecond
	}
	return outcome
}

func (m *simulation) settle() {
	i := m.random.IntN(len(m.jobs))
	job := m.jobs[i]
	m.jobs, m.looking = slices.Delete(m.jobs, i, i+1), true
	outcome := m.outcome(job)
	if job.GivenUp != nil {
		m.seen["dead letter"]++
	} else if outcome.Err != nil && !outcome.Located && len(job.Messages) > 1 {
		m.seen["halves"]++
	}
	for i, msg := range job.Messages {
		q, offset := m.queues[msg.Origin.Queue], msg.Origin.Offset
		finished := outcome.Err == nil || i < outcome.Done
		if slices.ContainsFunc(job.Parts, func(part Part) bool { return part.Queue == q.q }) {
			if delete(q.running, offset); finished {
				delete(q.todo, offset)
			}
			q.spoiled = q.spoiled || !finished
		}
	}
	m.s.Settle(job, outcome)
}

// check crashes in thought: whatever is saved now must leave to the next owner all that this one has yet to do.
func (m *simulation) check() {
	s := m.s
	var pooled amount
	var held, readyMessages int
	for _, q := range m.queues {
		p := q.q.progress()
		for i, span := range p.Done {
			if span.To <= span.From || span.From <= p.Next || i > 0 && span.From <= p.Done[i-1].To {
				m.fatalf("spans touch or are out of order: %+v", p)
			}
		}
		left := q.unfinished(q.stored(p))
		for _, msg := range q.log {
			offset := msg.Origin.Offset
			if !q.todo[offset] || left[offset] {
				continue
			}
			if s.cfg.Latest == nil || !q.superseded(&msg) {
				m.fatalf("%+v would lose offset %d of queue %d", p, offset, q.id)
			}
			delete(q.todo, offset)
		}
		if !m.lax {
			m.checkPrefix(q, left)
		}

		var waiting amount
		for it := range q.q.items() {
			if !it.running && it.aside == nil {
				waiting = amount{waiting.count + 1, waiting.bytes + it.size}
			}
			if it.key.first == it && it.key.isReady() {
				readyMessages += it.key.count
			}
		}
		if waiting != q.q.waiting {
			m.fatalf("queue %d counts %v as waiting, but has %v", q.id, q.q.waiting, waiting)
		}
		beyond := waiting.over(s.reserve)
		pooled = amount{pooled.count + beyond.count, pooled.bytes + beyond.bytes}
		held += q.q.ledger.items.len
	}
	if pooled != s.pooled || readyMessages != s.ready.messages {
		m.fatalf("the pool counts %v of %v, and the ready keys %d of %d messages", s.pooled, pooled, s.ready.messages, readyMessages)
	}
	if most := s.maxHeld + len(m.queues)*s.cfg.Buffer; m.queues[0].kind != likeRabbitMQ && held > most {
		m.fatalf("%d messages are held, want at most %d", held, most)
	}
}

// checkPrefix fails if a key's replay would leave out one of its later messages.
func (m *simulation) checkPrefix(q *modelQueue, left map[int64]bool) {
	resumed := map[string]bool{}
	for _, msg := range q.log {
		key, offset := string(msg.Key), msg.Origin.Offset
		if resumed[key] && !left[offset] && !q.copies[offset] {
			m.fatalf("%+v would have key %q skip offset %d", q.q.progress(), key, offset)
		}
		resumed[key] = resumed[key] || left[offset]
	}
}
