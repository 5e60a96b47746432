package orderly_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/evenkeel/evenkeel/core/dedup"
	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// stateStore is what a latest-only handler writes to. It checks each call and each save.
type stateStore struct {
	t       *testing.T
	replays bool // leases are lost, so a key may go back for a while

	mu      sync.Mutex
	random  *rand.Rand
	sent    []string // the key at each offset
	applied map[string]int64
	handled map[int64]bool
	busy    map[string]bool
}

func (s *stateStore) handle(_ context.Context, msg orderly.Message) error {
	key, offset := string(msg.Key), msg.Origin.Offset
	s.mu.Lock()
	if s.busy[key] {
		s.t.Errorf("key %q is with two workers", key)
	}
	s.busy[key] = true
	takes, fails := time.Duration(s.random.IntN(100))*time.Millisecond, s.random.IntN(8) == 0
	s.mu.Unlock()
	time.Sleep(takes)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.busy[key] = false
	if fails {
		return errors.New("scripted")
	}
	if last, ok := s.applied[key]; ok && offset <= last && !s.replays {
		s.t.Errorf("key %q went from offset %d to %d", key, last, offset)
	}
	s.applied[key], s.handled[offset] = offset, true
	return nil
}

// checkCrash fails unless a new owner that starts from p would leave every key in its newest state.
func (s *stateStore) checkCrash(p driver.Progress) {
	s.mu.Lock()
	defer s.mu.Unlock()
	settled := func(offset int64) bool {
		for _, span := range p.Done {
			if span.From <= offset && offset < span.To {
				return true
			}
		}
		return offset < p.Next
	}
	newest, open := map[string]int64{}, map[string]bool{}
	for i, key := range s.sent {
		offset := int64(i)
		newest[key], open[key] = offset, open[key] || !settled(offset)
		if key == "" && settled(offset) && !s.handled[offset] {
			s.t.Errorf("offset %d has no key, but was skipped", offset)
		}
	}
	for key, offset := range newest {
		if settled(offset) && (open[key] || !s.handled[offset] || s.applied[key] != offset) {
			s.t.Errorf("%v settles the newest of key %q, offset %d, but it is at %d", p, key, offset, s.applied[key])
		}
	}
}

func TestLatestNeverEndsOnAStaleState(t *testing.T) {
	for seed := range uint64(150) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { playLatest(t, seed) })
		})
	}
}

func playLatest(t *testing.T, seed uint64) {
	random := rand.New(rand.NewPCG(seed, 1))
	maybe := func(most int) time.Duration {
		return time.Duration(random.IntN(most)*random.IntN(2)) * time.Millisecond
	}
	cfg := latest(orderly.LatestConfig{Pace: maybe(100), Quiet: maybe(500), MaxDelay: maybe(2000)})
	cfg.Workers, cfg.Buffer, cfg.MaxAhead = 1+random.IntN(4), 1+random.IntN(16), 1+random.IntN(60)
	if random.IntN(2) == 0 {
		cfg.Latest.Damping = &dedup.Damping{HalfLife: time.Second}
	}
	store := &stateStore{
		t: t, replays: seed%2 == 0, random: rand.New(rand.NewPCG(seed, 2)),
		applied: map[string]int64{}, handled: map[int64]bool{}, busy: map[string]bool{},
	}
	// The three brokers: gaps are stored, or not, or every message is acked alone.
	source, maxHold := newFakeSource(1), maybe(1000)
	source.keepsDone = seed%3 != 0
	store.replays = store.replays || !source.keepsDone // a failure during a drain leaves a gap that cannot be stored
	source.tune = func(l *driver.Lease) {
		save := l.Save
		if seed%3 == 1 {
			l.Fits, l.Window = nil, fakeWindow{size: 1000, maxHold: maxHold}
		}
		l.Save = func(ctx context.Context, p driver.Progress) error {
			store.checkCrash(p)
			return save(ctx, p)
		}
	}
	stop := start(t, source, cfg, store.handle)
	const messages = 120
	for range messages {
		key := strconv.Itoa(min(random.IntN(8), random.IntN(8)))
		if key == "3" {
			key = ""
		}
		store.mu.Lock()
		store.sent = append(store.sent, key)
		store.mu.Unlock()
		source.put(0, key)
		pass(maybe(100))
		switch n := random.IntN(40); {
		case n == 0:
			source.revoke()
		case n == 1 && seed%2 == 0:
			source.lose()
		}
	}
	pass(10 * time.Minute)
	equal(t, "saved", source.progress(0).Next, messages)
	store.checkCrash(source.progress(0))
	equal(t, "Consume", stop(), nil)
}
