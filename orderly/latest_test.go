package orderly_test

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"testing"
	"testing/synctest"
	"time"

	"github.com/evenkeel/evenkeel/core/dedup"
	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

func latest(timing orderly.LatestConfig) orderly.ConsumerConfig {
	return orderly.ConsumerConfig{Latest: &timing}
}

// timed returns a handler that records calls as "a0@1s", takes a while, and fails on the given values.
func timed(tr *trace, takes time.Duration, failOn ...string) orderly.Handler {
	begin := time.Now()
	return func(_ context.Context, msg orderly.Message) error {
		tr.add(fmt.Sprintf("%s%s@%v", msg.Key, msg.Value, time.Since(begin)))
		time.Sleep(takes)
		for _, value := range failOn {
			if value == string(msg.Value) {
				return errors.New("scripted")
			}
		}
		return nil
	}
}

func TestLatestSettlesTheSupersededAtOnceAndTheNewestLast(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source, tr, cfg := newFakeSource(1), &trace{}, latest(orderly.LatestConfig{})
		source.keepsDone, cfg.Monitor = true, &orderly.Monitor{}
		start(t, source, cfg, timed(tr, time.Second))
		source.put(0, "a")
		pass(0)
		source.put(0, "a", "a", "a")
		pass(0)
		if got, want := source.progress(0), (driver.Progress{Done: []driver.Span{{From: 1, To: 3}}}); !reflect.DeepEqual(got, want) {
			t.Errorf("saved %v, want %v", got, want)
		}
		pass(time.Second)
		equal(t, "saved while the newest runs", source.progress(0).Next, 3)
		pass(time.Second)
		equal(t, "saved", source.progress(0).Next, 4)
		equal(t, "calls", tr.String(), "a0@0s a3@1s")
		equal(t, "superseded", cfg.Monitor.Snapshot()[0].Superseded, 2)
	})
}

func TestLatestTiming(t *testing.T) {
	const s = time.Second
	withLease := func(most time.Duration, window int) func(*driver.Lease) {
		return func(l *driver.Lease) { l.Window = fakeWindow{size: window, maxHold: most} }
	}
	for name, c := range map[string]struct {
		timing orderly.LatestConfig
		cfg    orderly.ConsumerConfig
		lease  func(*driver.Lease)
		keys   []string // one batch a second; a letter is a key, and "-" is none
		takes  time.Duration
		failOn []string
		want   string
	}{
		"a repeat keeps its turn": {keys: []string{"bacb"}, want: "b3@0s a1@0s c2@0s"},
		"no key, no merge and no quiet": {
			timing: orderly.LatestConfig{Quiet: s}, keys: []string{"-a-a-"}, want: "0@0s 2@0s 4@0s a3@1s",
		},
		"keys that never stop take turns": {
			keys: []string{"abc", "abc", "abc", "abc", "abc"}, takes: 1100 * time.Millisecond,
			want: "a0@0s b4@1.1s c8@2.2s a9@3.3s b13@4.4s c14@5.5s a12@6.6s",
		},
		"quiet, up to the max delay": {
			timing: orderly.LatestConfig{Quiet: 1500 * time.Millisecond, MaxDelay: 3200 * time.Millisecond},
			keys:   []string{"ab", "a", "a", "a", "a"}, want: "b1@1.5s a4@3.2s a5@5.5s",
		},
		"damping spares the calm": {
			timing: orderly.LatestConfig{Damping: &dedup.Damping{Suppress: 2, MaxHold: 6 * s}},
			keys:   []string{"a", "a", "a", "ab", "a"}, want: "a0@0s a1@1s b4@3s a5@8s",
		},
		"pace across workers": {
			timing: orderly.LatestConfig{Pace: 1500 * time.Millisecond}, cfg: orderly.ConsumerConfig{Workers: 8},
			keys: []string{"abc", "ab"}, want: "a0@0s b4@1.5s c2@3s a3@4.5s",
		},
		"pace counts from the start of a call": {
			timing: orderly.LatestConfig{Pace: s}, keys: []string{"abc"}, takes: 2500 * time.Millisecond, want: "a0@0s b1@2.5s c2@5s",
		},
		"the broker's bound ends quiet": {
			timing: orderly.LatestConfig{Quiet: time.Hour}, lease: withLease(5*s, 100), keys: []string{"a"}, want: "a0@5s",
		},
		"the broker's bound ends pace": {
			timing: orderly.LatestConfig{Pace: time.Hour}, lease: withLease(5*s, 100), keys: []string{"ab"}, want: "a0@0s b1@5s",
		},
		"holds do not fill the buffer": {
			timing: orderly.LatestConfig{Quiet: 9 * s}, cfg: orderly.ConsumerConfig{Buffer: 4},
			keys: []string{"abc", "ad", "e"}, want: "b1@1s c2@2s a3@10s d4@10s e5@11s",
		},
		"holds do not fill the bytes": {
			timing: orderly.LatestConfig{Quiet: 9 * s}, cfg: orderly.ConsumerConfig{BufferBytes: 8},
			keys: []string{"abc", "d"}, want: "a0@1s b1@9s c2@9s d3@10s",
		},
		"holds do not fill the prefetch": {
			timing: orderly.LatestConfig{Quiet: 9 * s}, lease: withLease(0, 4),
			keys: []string{"abc", "d"}, want: "a0@1s b1@9s c2@9s d3@10s",
		},
		"a hold does not run into MaxAhead": {
			timing: orderly.LatestConfig{Quiet: 9 * s}, cfg: orderly.ConsumerConfig{MaxAhead: 6},
			keys: []string{"a", "bbbbbbbb"}, want: "a0@1s b8@10s",
		},
		"a full buffer still merges": {
			timing: orderly.LatestConfig{Quiet: s}, cfg: orderly.ConsumerConfig{Buffer: 1}, keys: []string{"aaaa"}, want: "a3@1s",
		},
		"a newer message waits out the back-off": {
			cfg:  orderly.ConsumerConfig{RetryMin: 5 * s, RetryMax: 5 * s},
			keys: []string{"a", "a"}, failOn: []string{"0"}, want: "a0@0s a1@5s",
		},
		"also if it came during the failed call": {
			cfg:  orderly.ConsumerConfig{RetryMin: 5 * s, RetryMax: 5 * s},
			keys: []string{"a", "a"}, takes: 2 * s, failOn: []string{"0"}, want: "a0@0s a1@7s",
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				source, tr, sent := newFakeSource(1), &trace{}, 0
				source.tune, c.cfg.Latest, c.cfg.Workers = c.lease, &c.timing, max(c.cfg.Workers, 1)
				start(t, source, c.cfg, timed(tr, c.takes, c.failOn...))
				for _, batch := range c.keys {
					source.putTogether(batch)
					sent += len(batch)
					pass(s)
				}
				pass(time.Minute)
				equal(t, "calls", tr.String(), c.want)
				equal(t, "saved", source.progress(0).Next, int64(sent))
			})
		})
	}
}

// putTogether appends a message per letter to queue 0, so that one fetch gets them all. "-" is no key.
func (s *fakeSource) putTogether(keys string) {
	s.locked(func() {
		for _, key := range keys {
			offset := len(s.queues[0])
			msg := orderly.Message{Topic: "t", Value: fmt.Append(nil, offset), Origin: orderly.Origin{Offset: int64(offset)}}
			if key != '-' {
				msg.Key = []byte(string(key))
			}
			s.queues[0] = append(s.queues[0], msg)
		}
		close(s.grown)
		s.grown = make(chan struct{})
	})
}

func TestLatestGivesANewerMessageItsOwnAttempts(t *testing.T) {
	for _, takes := range []time.Duration{0, 2 * time.Second} {
		synctest.Test(t, func(t *testing.T) {
			source, tr, cfg := newFakeSource(1), &trace{}, latest(orderly.LatestConfig{})
			cfg.MaxAttempts, cfg.RetryMin = 2, 5*time.Second
			cfg.DeadLetter = func(_ context.Context, msg orderly.Message, _ error) error {
				tr.add("dead:" + string(msg.Value))
				return nil
			}
			start(t, source, cfg, func(_ context.Context, msg orderly.Message) error {
				tr.add(fmt.Sprintf("%s#%d", msg.Value, msg.Attempt))
				time.Sleep(takes)
				return errors.New("scripted")
			})
			source.put(0, "a")
			pass(time.Second)
			source.put(0, "a")
			pass(time.Minute)
			equal(t, "calls", tr.String(), "0#1 1#1 1#2 dead:1")
		})
	}
}

func TestLatestAtADrain(t *testing.T) {
	for name, c := range map[string]struct {
		timing orderly.LatestConfig
		keys   string
		takes  time.Duration
		want   string
		saved  int64
	}{
		"holds end":                          {orderly.LatestConfig{Quiet: time.Hour}, "aba", 0, "b1@1s a2@1s", 3},
		"but do not spoil it":                {orderly.LatestConfig{Quiet: time.Hour}, "abcdef", 4 * time.Second, "a0@1s b1@5s c2@9s", 3},
		"a pace leaves the rest":             {orderly.LatestConfig{Pace: time.Hour}, "abc", 0, "a0@0s", 1},
		"unless saving cannot do without it": {orderly.LatestConfig{Pace: time.Hour}, "abcc", 0, "a0@0s b1@1s", 3},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				source, tr, cfg := newFakeSource(1), &trace{}, latest(c.timing)
				cfg.Workers = 1
				source.putTogether(c.keys)
				stop := start(t, source, cfg, timed(tr, c.takes))
				pass(time.Second)
				equal(t, "Consume", stop(), nil)
				equal(t, "calls", tr.String(), c.want)
				equal(t, "saved", source.progress(0).Next, c.saved)
			})
		})
	}
}

func TestLatestHandlesNothingHeldForALostQueue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source, tr := newFakeSource(1), &trace{}
		source.putTogether("aa")
		start(t, source, latest(orderly.LatestConfig{Quiet: 5 * time.Second}), timed(tr, 0))
		pass(time.Second)
		source.lose()
		pass(time.Minute)
		equal(t, "calls, by the next owner", tr.String(), "a1@6s")
	})
}

func TestLatestNamesBadSettings(t *testing.T) {
	for want, cfg := range map[string]orderly.ConsumerConfig{
		"ConsumerConfig.Latest.Quiet":            latest(orderly.LatestConfig{Quiet: -1}),
		"ConsumerConfig.Latest.Damping.Suppress": latest(orderly.LatestConfig{Damping: &dedup.Damping{Suppress: 1}}),
		"ByKey":                                  {Latest: &orderly.LatestConfig{}, Order: orderly.ByQueue},
	} {
		contains(t, fmt.Sprint(orderly.Consume(t.Context(), newFakeSource(1), timed(&trace{}, 0), cfg)), want)
	}
}

func TestLatestDoesNotTakeABacklogForFlapping(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source, tr := newFakeSource(1), &trace{}
		source.putTogether("aaaaaaaa")
		source.tune = func(l *driver.Lease) { l.Unread = func() int64 { return 0 } }
		start(t, source, latest(orderly.LatestConfig{Damping: &dedup.Damping{}}), timed(tr, 0))
		pass(time.Second)
		source.putTogether("aaaaaaaa")
		pass(time.Minute)
		equal(t, "calls", tr.String(), "a7@0s a15@16s")
	})
}
