package rocketmq

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/evenkeel/evenkeel/internal/remoting"
	"github.com/evenkeel/evenkeel/orderly"
)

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
		"renewals go unanswered":  {func(s *fakeServer) { s.answer(fakeLock, nil) }, 30 * time.Second},
		"renewals fail":           {func(s *fakeServer) { s.answer(fakeLock, &remoting.Command{Code: remoting.SystemBusy}) }, 30 * time.Second},
		"another member has it":   {func(s *fakeServer) { s.answer(fakeLock, fakeBody(`{"lockOKMQSet":[]}`)) }, 10 * time.Second},
		"the connection breaks":   {(*fakeServer).cut, 0},
		"the broker falls silent": {(*fakeServer).fallSilent, 15 * time.Second},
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

func TestUnlockIsRetried(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 0)
		r := s.consume(s.sourceConfig(), nil)
		unlocked, busyUntil := false, time.Now().Add(20*time.Second)
		s.override(func(request *remoting.Command) *remoting.Command {
			switch {
			case request.Code == fakeMembers:
				return fakeBody(`{"consumerIdList":["!first",%q]}`, s.member)
			case request.Code == fakeUnlock && time.Now().Before(busyUntil):
				return &remoting.Command{Code: remoting.SystemBusy}
			}
			unlocked = unlocked || request.Code == fakeUnlock
			return nil
		})
		time.Sleep(22 * time.Second)
		s.wantIntercepted(fakeUnlock)
		s.with(func() {
			if !unlocked {
				t.Error("the queue is still locked")
			}
		})
		r.stop()
	})
}

func TestUncleanCloseIsReported(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 1)
		r := s.consume(s.sourceConfig(), func(ctx context.Context, _ orderly.Message) error {
			<-ctx.Done()
			return ctx.Err()
		})
		_ = r.source.Close()
		if err := <-r.result; !errors.Is(err, orderly.ErrDrainTimeout) {
			t.Errorf("Consume returned %v", err)
		}
	})
}

func TestLockOutlastsOneUnansweredRenewal(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 0)
		r := s.consume(s.sourceConfig(), nil)
		s.inject(func(request *remoting.Command) (*remoting.Command, bool) {
			return nil, request.Code == fakeLock && !s.fired
		})
		time.Sleep(time.Minute)
		r.stop()
		s.wantSeen(fakeOffset, 1) // one lease
	})
}
