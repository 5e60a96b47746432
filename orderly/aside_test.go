package orderly_test

import (
	"context"
	"math/rand/v2"
	"runtime"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
	"github.com/evenkeel/evenkeel/orderly/orderlytest"
)

// stream is a topic of one queue with a handler that checks order, and counts what is read of it.
type stream struct {
	t      *testing.T
	broker *orderlytest.Broker
	like   orderlytest.Kind
	sent   map[string]int

	reread atomic.Int64

	mu      sync.Mutex
	next    map[string]int
	handled int
	repeats int
}

func newStream(t *testing.T, like orderlytest.Kind, messages int, key func(i int) string) *stream {
	s := &stream{t: t, broker: orderlytest.NewBroker(), like: like, sent: map[string]int{}, next: map[string]int{}}
	equal(t, "creating the topic", s.broker.CreateTopic("t", 1), nil)
	msgs := make([]orderly.Message, messages)
	for i := range msgs {
		k := key(i)
		msgs[i] = orderly.Message{Topic: "t", Key: []byte(k), Value: strconv.AppendInt(nil, int64(s.sent[k]), 10)}
		s.sent[k]++
	}
	equal(t, "appending", s.broker.Append(msgs...), nil)
	return s
}

// skewed gives the key "hot" its percentage of the traffic, and the rest to 2,000 others.
func skewed(percent int) func(int) string {
	random := rand.New(rand.NewPCG(1, 1))
	return func(int) string {
		if random.IntN(100) < percent {
			return "hot"
		}
		return strconv.Itoa(random.IntN(2000))
	}
}

func (s *stream) Run(ctx context.Context, host driver.Host) error {
	serve := host.Serve
	host.Serve = func(l driver.Lease) {
		reread := l.Reread
		l.Reread = func(ctx context.Context, from, to int64) (driver.Fetched, error) {
			fetched, err := reread(ctx, from, to)
			s.reread.Add(int64(len(fetched.Messages)))
			return fetched, err
		}
		serve(l)
	}
	return s.broker.NewSource(orderlytest.SourceConfig{Group: "g", Topics: []string{"t"}, Like: s.like}).Run(ctx, host)
}

// handler records a message once work has returned nil for its key.
func (s *stream) handler(work func(key string) error) orderly.Handler {
	return func(_ context.Context, m orderly.Message) error {
		key := string(m.Key)
		if err := work(key); err != nil {
			return err
		}
		seq, _ := strconv.Atoi(string(m.Value))
		s.mu.Lock()
		defer s.mu.Unlock()
		switch {
		case seq > s.next[key]:
			s.t.Errorf("key %q skipped from %d to %d", key, s.next[key], seq)
		case seq < s.next[key]:
			s.repeats++
		default:
			s.next[key]++
			s.handled++
		}
		return nil
	}
}

// count returns how many messages have been handled, of the key or else of all.
func (s *stream) count(key ...string) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(key) > 0 {
		return s.next[key[0]]
	}
	return s.handled
}

func failsFor(stuck func(key string) bool, takes time.Duration) func(string) error {
	return func(key string) error {
		if time.Sleep(takes); stuck(key) {
			return errBoom
		}
		return nil
	}
}

func isHot(key string) bool { return key == "hot" }
func never(string) bool     { return false }

func TestFailingKeysHoldUpNoOtherAcrossARestart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const messages = 40_000
		s := newStream(t, orderlytest.Kafka, messages, skewed(7))
		stuck := func(key string) bool { return isHot(key) || len(key) == 1 || len(key) == 2 && key[0] == '1' }
		waiting := 0
		for key, n := range s.sent {
			if stuck(key) {
				waiting += n
			}
		}
		cfg := orderly.ConsumerConfig{Buffer: 512, Monitor: new(orderly.Monitor)}
		stop := start(t, s, cfg, s.handler(failsFor(stuck, time.Millisecond)))
		for s.count() < messages/2 {
			pass(time.Millisecond)
		}
		equal(t, "stop", stop(), nil)

		stop = start(t, s, cfg, s.handler(failsFor(stuck, time.Millisecond)))
		pass(time.Minute)
		equal(t, "handled", s.count(), messages-waiting)
		state := cfg.Monitor.Snapshot()[0]
		equal(t, "lag", state.Lag, int64(waiting))
		equal(t, "failing keys", len(state.Failing), 21)
		read := s.reread.Load()
		pass(time.Hour)
		equal(t, "read again while the keys fail", s.reread.Load(), read)
		equal(t, "stop", stop(), nil)

		start(t, s, cfg, s.handler(failsFor(never, time.Millisecond)))
		pass(time.Minute)
		equal(t, "handled in the end", s.count(), messages)
		equal(t, "repeats", s.repeats, 0)
		state = cfg.Monitor.Snapshot()[0]
		equal(t, "keys still set aside", state.SetAside, 0)
		equal(t, "saved", state.Saved, messages)
	})
}

func TestBusyKeyHoldsUpNoOtherAndIsReadOnceMore(t *testing.T) {
	for name, like := range map[string]orderlytest.Kind{"kafka": orderlytest.Kafka, "rocketmq": orderlytest.RocketMQ} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				const messages = 40_000
				s := newStream(t, like, messages, skewed(20))
				start(t, s, orderly.ConsumerConfig{Buffer: 512, BufferBytes: 4 << 20}, s.handler(failsFor(never, time.Millisecond)))
				pass(200 * time.Millisecond) // 256 workers need 125 ms, and the hot key 8 s
				equal(t, "others handled", s.count()-s.count("hot"), messages-s.sent["hot"])
				pass(time.Duration(s.sent["hot"]) * time.Millisecond)
				equal(t, "handled", s.count(), messages)
				if read := s.reread.Load(); read == 0 || read > messages*11/10 {
					t.Errorf("%d messages were read again, want at most about %d", read, messages)
				}
			})
		})
	}
}

func TestLongRunOfOneKeyHoldsUpNoneBehindIt(t *testing.T) {
	for name, takes := range map[string]time.Duration{"busy": 10 * time.Millisecond, "hung": time.Hour} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := newStream(t, orderlytest.Kafka, 10_001, func(i int) string { return []string{"hot", "last"}[i/10_000] })
				start(t, s, orderly.ConsumerConfig{Buffer: 256}, s.handler(func(key string) error {
					if isHot(key) {
						time.Sleep(takes)
					}
					return nil
				}))
				pass(time.Second)
				equal(t, "handled behind the run", s.count("last"), 1)
			})
		})
	}
}

func TestBufferPushesBackWhenEveryKeyIsSlow(t *testing.T) {
	for name, work := range map[string]func(string) error{
		"slow":    failsFor(never, 10*time.Millisecond),
		"failing": failsFor(func(string) bool { return true }, 0),
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := newStream(t, orderlytest.Kafka, 30_000, func(i int) string { return strconv.Itoa(i % 200) })
				cfg := orderly.ConsumerConfig{Monitor: new(orderly.Monitor)}
				start(t, s, cfg, s.handler(work))
				pass(time.Second)
				state := cfg.Monitor.Snapshot()[0]
				equal(t, "keys set aside", state.SetAside, 0)
				equal(t, "buffer is full", state.Buffered >= 4096, true)
			})
		})
	}
}

func TestMaxAheadBoundsAKeyThatIsSetAside(t *testing.T) {
	for name, like := range map[string]orderlytest.Kind{"kafka": orderlytest.Kafka, "rocketmq": orderlytest.RocketMQ} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := newStream(t, like, 10_000, func(i int) string { return []string{"hot", "other"}[i%2] })
				start(t, s, orderly.ConsumerConfig{Buffer: 64, MaxAhead: 3000}, s.handler(failsFor(isHot, 0)))
				pass(time.Minute)
				equal(t, "handled", s.count(), 1500)
			})
		})
	}
}

func TestDrainCatchesUpWhereOnlyOneOffsetIsSaved(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newStream(t, orderlytest.RocketMQ, 10_000, skewed(30))
		cfg := orderly.ConsumerConfig{Buffer: 256, BufferBytes: 1 << 20, Monitor: new(orderly.Monitor)}
		handle := s.handler(failsFor(never, time.Millisecond))
		stop := start(t, s, cfg, handle)
		pass(25 * time.Millisecond)
		equal(t, "keys set aside", cfg.Monitor.Snapshot()[0].SetAside, 1)
		equal(t, "stop", stop(), nil)
		start(t, s, cfg, handle)
		pass(time.Minute)
		equal(t, "handled", s.count(), 10_000)
		equal(t, "repeats", s.repeats, 0)
	})
}

func TestStuckMessagesDoNotPinTheSourcesBuffers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const stretches, size = 100, 1 << 20
		var freed atomic.Int32
		src := newFakeSource(1)
		src.tune = func(l *driver.Lease) {
			var offset int64
			l.Fetch = func(ctx context.Context) (driver.Fetched, error) {
				if offset == 2*stretches {
					<-ctx.Done()
				}
				buffer := new([size]byte)
				runtime.AddCleanup(buffer, func(freed *atomic.Int32) { freed.Add(1) }, &freed)
				offset += 2
				return driver.Fetched{Messages: []orderly.Message{
					{Key: []byte("stuck"), Value: buffer[:10], Origin: orderly.Origin{Offset: offset - 2}},
					{Key: []byte("other"), Value: buffer[10:], Origin: orderly.Origin{Offset: offset - 1}},
				}}, nil
			}
		}
		start(t, src, orderly.ConsumerConfig{BufferBytes: 2 * size}, func(_ context.Context, m orderly.Message) error {
			return failsFor(func(key string) bool { return key == "stuck" }, 0)(string(m.Key))
		})
		for range 100 {
			if runtime.GC(); freed.Load() >= stretches-20 {
				return
			}
		}
		t.Errorf("%d of %d buffers were freed", freed.Load(), stretches)
	})
}

func TestSeveralBusyKeysHoldUpNoRareOne(t *testing.T) {
	for name, like := range map[string]orderlytest.Kind{"kafka": orderlytest.Kafka, "rocketmq": orderlytest.RocketMQ} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				random := rand.New(rand.NewPCG(1, 1))
				s := newStream(t, like, 30_000, func(i int) string {
					if i%25 == 24 {
						return "r" + strconv.Itoa(i)
					}
					return strconv.Itoa(random.IntN(20))
				})
				start(t, s, orderly.ConsumerConfig{}, s.handler(func(key string) error {
					if key[0] != 'r' {
						time.Sleep(time.Second / 10)
					}
					return nil
				}))
				pass(5 * time.Second) // the busy keys need 144 s
				equal(t, "the last rare key", s.count("r29999"), 1)
			})
		})
	}
}

func TestCatchingUpAfterAnOutageReadsTheLogFewTimes(t *testing.T) {
	for _, keys := range []int{20, 60} {
		synctest.Test(t, func(t *testing.T) {
			const messages = 60_000
			random := rand.New(rand.NewPCG(1, 1))
			s := newStream(t, orderlytest.Kafka, messages, func(int) string { return strconv.Itoa(random.IntN(keys)) })
			began, cfg := time.Now(), orderly.ConsumerConfig{BufferBytes: 8 << 20, Monitor: new(orderly.Monitor)}
			start(t, s, cfg, s.handler(failsFor(func(string) bool { return time.Since(began) < time.Minute }, 10*time.Millisecond)))
			pass(time.Minute - time.Second)
			equal(t, "keys set aside", cfg.Monitor.Snapshot()[0].SetAside, min(keys, 24))
			pass(time.Minute)
			equal(t, "handled", s.count(), messages)
			if read := s.reread.Load(); read > 3*messages {
				t.Errorf("with %d keys, the log was read %.1f times more", keys, float64(read)/messages)
			}
		})
	}
}

func TestQueueWaitsWhenItsGapsCannotBeSaved(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newStream(t, orderlytest.Kafka, 110_000, func(i int) string {
			if i < 600 && i%2 == 0 {
				return "stuck" + strconv.Itoa(i)
			}
			return strconv.Itoa(i % 2000)
		})
		var log logBook
		cfg := orderly.ConsumerConfig{Logger: log.logger()}
		stop := start(t, s, cfg, s.handler(failsFor(func(key string) bool { return key[0] == 's' }, 10*time.Millisecond)))
		pass(10 * time.Second)
		if n := s.count(); n < 100_000 || n > 101_000 {
			t.Errorf("handled %d, want 100,000 past the first gap that does not fit", n)
		}
		equal(t, "stop", stop(), nil)
		contains(t, log.String(), "will handle some messages again")
	})
}

func TestKeyOfAHandlerThatOutlivedItsLeaseIsSetAside(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		src, handled := newFakeSource(1), new(trace)
		src.keepsDone = true
		src.tune = func(l *driver.Lease) {
			l.Reread = func(ctx context.Context, _, _ int64) (driver.Fetched, error) {
				<-ctx.Done()
				return driver.Fetched{}, ctx.Err()
			}
		}
		src.put(0, "hung")
		start(t, src, orderly.ConsumerConfig{Buffer: 64}, func(_ context.Context, m orderly.Message) error {
			if string(m.Key) == "hung" {
				time.Sleep(time.Hour)
			}
			handled.note(m)
			return nil
		})
		src.lose()
		pass(time.Second)
		for _, key := range numbered("k", 500) {
			src.put(0, "hung", key)
		}
		pass(time.Minute)
		equal(t, "others handled", len(handled.all()), 500)
	})
}
