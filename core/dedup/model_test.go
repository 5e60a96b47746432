package dedup_test

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/evenkeel/evenkeel/core/dedup"
	"github.com/evenkeel/evenkeel/internal/flap"
)

// script is a random history. Its times are in nanoseconds, so that no two causes coincide.
type script struct {
	cfg     dedup.Config
	adds    []event
	closeAt time.Duration
	takes   []time.Duration // by value: how long the handler takes
	fails   []int           // by value: how often the handler fails
}

type event struct {
	at         time.Duration
	key, value int
}

func newScript(seed uint64) script {
	random := rand.New(rand.NewPCG(seed, 5))
	upTo := func(d time.Duration) time.Duration { return 1 + time.Duration(random.Int64N(int64(d))) }
	maybe := func(d time.Duration) time.Duration { return upTo(d) * time.Duration(random.IntN(2)) }
	pause := upTo(sec)
	s := script{cfg: dedup.Config{
		Pace: maybe(200 * ms), Quiet: maybe(sec), MaxDelay: maybe(3 * sec), Workers: 1 + random.IntN(3),
		RetryMin: pause, RetryMax: pause, Logger: silent,
	}}
	if random.IntN(2) == 0 {
		s.cfg.Damping = &dedup.Damping{HalfLife: upTo(2 * sec), MaxHold: upTo(5 * sec)}
	}
	keys, gap, slowest := 1+random.IntN(12), upTo(400*ms), upTo(600*ms)
	for value := range 100 {
		s.closeAt += upTo(gap)
		s.adds = append(s.adds, event{s.closeAt, min(random.IntN(keys), random.IntN(keys)), value})
		s.takes = append(s.takes, upTo(slowest))
		s.fails = append(s.fails, max(0, random.IntN(10)-7))
	}
	s.closeAt += upTo(sec)
	return s
}

// play returns the handler calls that a Queue makes.
func (s script) play(t *testing.T) (calls []event, stats dedup.Stats) {
	q, start := newQueue[int, int](t, s.cfg), time.Now()
	var mu sync.Mutex
	fails := slices.Clone(s.fails)
	wait := run(t, q, func(_ context.Context, key, value int) error {
		mu.Lock()
		calls = append(calls, event{time.Since(start), key, value})
		fails[value]--
		failed := fails[value] >= 0
		mu.Unlock()
		time.Sleep(s.takes[value])
		if failed {
			return errors.New("scripted")
		}
		return nil
	})
	for _, e := range s.adds {
		time.Sleep(e.at - time.Since(start))
		add(t, q, e.key, e.value)
	}
	time.Sleep(s.closeAt - time.Since(start))
	q.Close()
	equal(t, "Run", wait(), nil)
	return calls, q.Stats()
}

// model is the specification: it scans every key at every step. Only the damping formula is shared with the Queue.
type model struct {
	script
	now, slot time.Duration
	closed    bool
	turns     int
	pending   map[int]*waiting
	running   map[int]*waiting // due is when the handler returns
	damping   flap.Policy[int]
	calls     []event
	stats     dedup.Stats
}

type waiting struct {
	value, turn int
	first, due  time.Duration
}

func (m *model) add(e event) {
	m.stats.Added++
	w := m.pending[e.key]
	if w == nil {
		m.turns++
		w = &waiting{turn: m.turns, first: m.now}
		m.pending[e.key] = w
	} else {
		m.stats.Merged++
	}
	damped := flap.Begin(w.first)
	if m.damping.Change(e.key, &damped, m.now) {
		m.stats.Suppressed++
	}
	w.value = e.value
	w.due = max(w.due, damped.Due, min(m.now+m.cfg.Quiet, w.first+cmp.Or(m.cfg.MaxDelay, 10*m.cfg.Quiet)))
}

func (m *model) end(key int, w *waiting) {
	delete(m.running, key)
	if m.fails[w.value] == 0 {
		m.stats.Delivered++
		return
	}
	m.fails[w.value]--
	m.stats.Failed++
	if newer := m.pending[key]; newer != nil {
		m.stats.Merged++
		newer.due = max(newer.due, m.now+m.cfg.RetryMin)
		return
	}
	m.turns++
	w.turn, w.due = m.turns, m.now+m.cfg.RetryMin
	m.pending[key] = w
}

func (m *model) startDue() {
	byTurn := func(a, b int) int { return m.pending[a].turn - m.pending[b].turn }
	for _, key := range slices.SortedFunc(maps.Keys(m.pending), byTurn) {
		w := m.pending[key]
		if m.running[key] == nil && w.due <= m.now && len(m.running) < m.cfg.Workers && (m.closed || m.slot <= m.now) {
			m.calls = append(m.calls, event{m.now, key, w.value})
			delete(m.pending, key)
			m.running[key], w.due, m.slot = w, m.now+m.takes[w.value], m.now+m.cfg.Pace
		}
	}
}

func (m *model) nextEvent() time.Duration {
	times := []time.Duration{flap.Never, m.closeAt, m.slot}
	if len(m.adds) > 0 {
		times = append(times, m.adds[0].at)
	}
	for _, keys := range []map[int]*waiting{m.pending, m.running} {
		for _, w := range keys {
			times = append(times, w.due)
		}
	}
	return slices.Min(slices.DeleteFunc(times, func(at time.Duration) bool { return at <= m.now }))
}

func (s script) predict(t *testing.T) ([]event, dedup.Stats) {
	damping, err := flap.NewPolicy[int](flap.Timing{Damping: (*flap.Damping)(s.cfg.Damping)}, 100)
	equal(t, "NewPolicy", err, nil)
	s.fails = slices.Clone(s.fails)
	m := model{script: s, damping: damping, pending: map[int]*waiting{}, running: map[int]*waiting{}}
	for m.now = m.nextEvent(); m.now != flap.Never; m.now = m.nextEvent() {
		if len(m.adds) > 0 && m.adds[0].at == m.now {
			m.add(m.adds[0])
			m.adds = m.adds[1:]
		}
		if m.now == m.closeAt {
			m.closed = true
			for _, w := range m.pending {
				w.due = 0
			}
		}
		for key, w := range m.running {
			if w.due == m.now {
				m.end(key, w)
			}
		}
		m.startDue()
	}
	return m.calls, m.stats
}

func TestEveryCallIsAsTheModelPredicts(t *testing.T) {
	inOrder := func(a, b event) int { return cmp.Or(cmp.Compare(a.at, b.at), a.key-b.key) }
	for seed := range uint64(300) {
		synctest.Test(t, func(t *testing.T) {
			s := newScript(seed)
			got, gotStats := s.play(t)
			want, wantStats := s.predict(t)
			slices.SortFunc(got, inOrder)
			slices.SortFunc(want, inOrder)
			if !slices.Equal(got, want) || gotStats != wantStats {
				t.Fatalf("seed %d, %+v:\ngot  %v\nwant %v\ngot  %+v\nwant %+v", seed, s.cfg, got, want, gotStats, wantStats)
			}
			added, handled := map[int]int{}, map[int]int{}
			for _, e := range s.adds {
				added[e.key] = e.value
			}
			for _, e := range got {
				handled[e.key] = e.value
			}
			if !maps.Equal(added, handled) {
				t.Fatalf("seed %d: the last values handled are %v, want %v", seed, handled, added)
			}
		})
	}
}
