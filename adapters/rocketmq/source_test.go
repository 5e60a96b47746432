package rocketmq

import (
	"context"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/evenkeel/evenkeel/internal/remoting"
	"github.com/evenkeel/evenkeel/orderly"
)

// Every test here runs in a bubble, which also fails it if a goroutine is left behind.

type fakeRun struct {
	*fakeServer
	source  *Source
	result  chan error
	monitor orderly.Monitor
	handled []int64
}

func (s *fakeServer) sourceConfig() SourceConfig {
	return SourceConfig{NameServers: []string{fakeNameServer}, Client: ClientConfig{Dial: s.dial}, Group: "g", Topics: []string{fakeTopic}}
}

func (s *fakeServer) consume(cfg SourceConfig, work orderly.Handler) *fakeRun {
	return s.consumeWith(cfg, orderly.ConsumerConfig{Order: orderly.ByQueue}, work)
}

func (s *fakeServer) consumeWith(cfg SourceConfig, consumer orderly.ConsumerConfig, work orderly.Handler) *fakeRun {
	source, err := NewSource(cfg)
	if err != nil {
		s.t.Fatal(err)
	}
	r := &fakeRun{fakeServer: s, source: source, result: make(chan error, 1)}
	consumer.Logger, consumer.Monitor = s.logger(), &r.monitor
	go func() {
		r.result <- orderly.Consume(context.Background(), source, func(ctx context.Context, msg orderly.Message) error {
			if work != nil {
				if err := work(ctx, msg); err != nil {
					return err
				}
			}
			s.with(func() { r.handled = append(r.handled, msg.Origin.Offset) })
			return nil
		}, consumer)
	}()
	synctest.Wait()
	return r
}

func (r *fakeRun) stop() {
	r.t.Helper()
	_ = r.source.Close()
	if err := <-r.result; err != nil {
		r.t.Errorf("Consume: %v", err)
	}
}

func (r *fakeRun) wantHandled(from, to int64) {
	r.t.Helper()
	var got, want []int64
	for i := from; i < to; i++ {
		want = append(want, i)
	}
	if r.with(func() { got = slices.Clone(r.handled) }); !slices.Equal(got, want) {
		r.t.Errorf("handled %v, want %d up to %d", got, from, to)
	}
}

func TestCloseDrainsSavesUnlocksAndLeaves(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 1)
		r := s.consume(s.sourceConfig(), func(ctx context.Context, _ orderly.Message) error {
			time.Sleep(leaveWithin / 2)
			return ctx.Err()
		})
		ignore := func(context.Context, orderly.Message) error { return nil }
		wantErrorText(t, orderly.Consume(t.Context(), r.source, ignore, orderly.ConsumerConfig{}), "in use")
		r.stop()
		r.wantHandled(0, 1)
		want := []int{fakeLock, fakeOffset, fakeSave, fakeSave, fakeUnlock, fakeLeave}
		if got := s.seen(want...); !slices.Equal(got, want) {
			t.Errorf("the requests were %v, want %v", got, want)
		}
		s.wantLogged("gained=[orders/a/0]")
		wantErrorText(t, orderly.Consume(t.Context(), r.source, ignore, orderly.ConsumerConfig{}), "closed")
	})
}

func TestLockIsRenewedDuringALongDrain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 1)
		cfg := s.sourceConfig()
		cfg.LockTimeout = 4 * time.Second
		s.consume(cfg, func(ctx context.Context, _ orderly.Message) error {
			time.Sleep(15 * time.Second)
			return ctx.Err()
		}).stop()
		if got := s.savedOffset(); got != 1 {
			t.Errorf("saved %d, want 1", got)
		}
	})
}

func TestNothingIsSavedOnceTheLockMayHaveLapsed(t *testing.T) {
	for name, c := range map[string]struct {
		fault  func(*fakeServer)
		within time.Duration
	}{
		"renewals go unanswered": {func(s *fakeServer) { s.answer(fakeLock, nil) }, 30 * time.Second},
		"renewals fail":          {func(s *fakeServer) { s.answer(fakeLock, &remoting.Command{Code: remoting.SystemBusy}) }, 30 * time.Second},
		"another member has it":  {func(s *fakeServer) { s.answer(fakeLock, fakeBody(`{"lockOKMQSet":[]}`)) }, 10 * time.Second},
		"the connection breaks":  {(*fakeServer).cut, 0},
		"the broker falls silent": {func(s *fakeServer) {
			s.with(func() { s.intercept = func(*remoting.Command) (*remoting.Command, bool) { return nil, true } })
		}, 15 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := newFakeServer(t, 1)
				lost := make(chan struct{})
				var calls atomic.Int64
				r := s.consume(s.sourceConfig(), func(ctx context.Context, _ orderly.Message) error {
					if calls.Add(1) == 1 {
						<-ctx.Done()
						close(lost)
					} else {
						time.Sleep(time.Second)
					}
					return nil // a success, which is too late to count
				})
				began := time.Now()
				c.fault(s)
				<-lost
				if took := time.Since(began); took > c.within {
					t.Errorf("the handler was cancelled after %v, want at most %v", took, c.within)
				}
				s.heal()
				time.Sleep(time.Minute)
				r.stop()
				// Each lease begins by saving 0. The only other save is the new lease's, which handled the message again.
				want := []int{fakeOffset, fakeSave, fakeOffset, fakeSave, fakeSave}
				if got := s.seen(fakeOffset, fakeSave); !slices.Equal(got, want) || calls.Load() != 2 {
					t.Errorf("the requests were %v, want %v; the handler ran %d times", got, want, calls.Load())
				}
			})
		})
	}
}

func TestNothingIsReadWithoutTheLock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 3)
		s.answer(fakeLock, fakeBody(`{"lockOKMQSet":[]}`))
		r := s.consume(s.sourceConfig(), nil)
		time.Sleep(time.Minute)
		s.wantLogged("another member still holds the lock")
		s.with(func() { s.saved = 2 }) // the other member's last save
		s.heal()
		time.Sleep(lockRetryMax + time.Millisecond)
		r.wantHandled(2, 3)
		r.stop()
	})
}

func TestLockWithNoReplyIsUndone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 0)
		s.answer(fakeLock, nil)
		s.consume(s.sourceConfig(), nil).stop()
		if len(s.seen(fakeUnlock)) != 1 {
			t.Error("a lock that may have been granted was left")
		}
	})
}

func TestBacklogIsReadWholeWhateverEachPullGives(t *testing.T) {
	for seed := range uint64(20) {
		synctest.Test(t, func(t *testing.T) {
			const messages = 3000
			s, random := newFakeServer(t, messages), rand.New(rand.NewPCG(seed, 0))
			s.perPull = func(int) int {
				if random.Uint64N(40) < seed {
					return 1 + random.IntN(64)
				}
				return 32
			}
			r := s.consume(s.sourceConfig(), nil)
			r.wantHandled(0, messages)
			r.stop()
		})
	}
}

func TestMessageThatDoesNotWakeAHeldPullIsFoundSoon(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 0)
		r := s.consume(s.sourceConfig(), nil)
		s.with(func() { s.bodies = []string{"late"} })
		time.Sleep(200 * time.Millisecond)
		r.wantHandled(0, 1)
		r.stop()
	})
}

func TestOffsetOutsideTheQueue(t *testing.T) {
	for saved, logged := range map[int]string{0: "", 1: "deleted messages before they were handled", 99: "past the end"} {
		t.Run(strconv.Itoa(saved), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := newFakeServer(t, 10)
				s.oldest, s.saved = 4, saved
				r := s.consume(s.sourceConfig(), nil)
				time.Sleep(time.Second)
				r.stop()
				r.wantHandled(4, 10)
				s.wantLogged(logged)
				if got := s.savedOffset(); got != 10 {
					t.Errorf("saved %d, want 10", got)
				}
			})
		})
	}
}

func TestCopiesOfWhatPrecedesTheLeaseAreDropped(t *testing.T) {
	const batch = 100
	for _, saved := range []int{0, 1, batch - 1, batch, batch + 7} {
		synctest.Test(t, func(t *testing.T) {
			s := newFakeServer(t, 0)
			s.saved, s.properties = saved, map[int]string{}
			for offset := range 2 * batch {
				id := strconv.Itoa(offset % batch)
				s.bodies = append(s.bodies, id)
				s.properties[offset] = "EVENKEEL_BORN=0;UNIQ_KEY=" + id + strings.Repeat(";EVENKEEL_AGAIN=1", offset/batch)
			}
			r := s.consume(s.sourceConfig(), nil)
			r.stop()
			r.wantHandled(int64(saved), batch)
			if got := s.savedOffset(); got != 2*batch {
				t.Errorf("saved %d, want %d", got, 2*batch)
			}
		})
	}
}

func TestPanicInKeyHoldsTheQueueThere(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 5)
		cfg := s.sourceConfig()
		cfg.Key = func(msg orderly.Message) []byte {
			if msg.Origin.Offset == 3 {
				panic("bad key")
			}
			return nil
		}
		r := s.consume(cfg, nil)
		time.Sleep(time.Minute)
		r.stop()
		r.wantHandled(0, 3)
		s.wantLogged("panicked at offset 3: bad key")
		if got := s.savedOffset(); got != 3 {
			t.Errorf("saved %d, want 3", got)
		}
	})
}

func TestFaultsThatMayPassAreLogged(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 2)
		cfg := s.sourceConfig()
		cfg.NameServers, cfg.Topics = []string{"down:9876", fakeNameServer}, []string{"missing", fakeTopic}
		s.answer(fakeMembers, &remoting.Command{Code: remoting.SystemError})
		r := s.consume(cfg, nil)
		s.wantLogged("looking up topic missing failed")
		s.wantLogged("create the group")
		s.heal()
		time.Sleep(time.Minute)
		r.wantHandled(0, 2)

		// Neither the loss of the name servers nor a denial after the start ends the run.
		s.with(func() {
			s.bodies = append(s.bodies, "2")
			s.intercept = func(request *remoting.Command) (*remoting.Command, bool) {
				return &remoting.Command{Code: remoting.NoPermission}, request.Code == fakeRoute || request.Code == fakeHeartbeat
			}
		})
		time.Sleep(time.Minute)
		r.wantHandled(0, 3)
		s.wantIntercepted(fakeRoute)
		s.wantIntercepted(fakeHeartbeat)
		r.stop()
	})
}

func TestBrokerWithOnlyAReplicaIsReportedAndAwaited(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 1)
		s.answer(fakeRoute, fakeBody(`{"brokerDatas":[{"brokerName":"a","brokerAddrs":{1:"replica:1"}}],"queueDatas":[{"brokerName":"a","perm":6}]}`))
		r := s.consume(s.sourceConfig(), nil)
		s.wantLogged("no live master")
		s.heal()
		time.Sleep(time.Minute)
		r.wantHandled(0, 1)
		r.stop()
	})
}

func wantErrorText(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got the error %v, want one that says %q", err, text)
	}
}

func TestLeaveDoesNotOvertakeAHeartbeat(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 0)
		r := s.consume(s.sourceConfig(), nil)
		s.answer(fakeHeartbeat, nil)
		time.Sleep(refreshEvery + time.Millisecond)
		s.wantIntercepted(fakeHeartbeat)
		go r.source.Close()
		time.Sleep(3 * time.Second)
		s.wantSeen(fakeLeave, 0)
		r.stop()
		s.wantSeen(fakeLeave, 1)
	})
}
