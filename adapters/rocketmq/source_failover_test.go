package rocketmq

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/evenkeel/evenkeel/internal/remoting"
	"github.com/evenkeel/evenkeel/orderly"
)

func TestMasterSwitch(t *testing.T) {
	const next = "next:1"
	routeTo := func(master, replica string) *remoting.Command {
		return fakeBody(`{"brokerDatas":[{"brokerName":"a","brokerAddrs":{0:%q,1:%q}}],`+
			`"queueDatas":[{"brokerName":"a","perm":6,"readQueueNums":1}]}`, master, replica)
	}
	switched := func(s *fakeServer, old func(*remoting.Command) *remoting.Command) {
		s.override(func(request *remoting.Command) *remoting.Command {
			if request.Code == fakeRoute && request.Fields["topic"] == fakeTopic {
				return routeTo(next, fakeBroker)
			}
			if request.Remark == fakeBroker {
				return old(request)
			}
			return nil
		})
	}

	t.Run("the owner stops at a refused pull, and unlocks the old master", func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			s := newFakeServer(t, 1)
			var calls []context.Context
			r := s.consume(s.sourceConfig(), func(ctx context.Context, _ orderly.Message) error {
				s.with(func() { calls = append(calls, ctx) })
				select {
				case <-ctx.Done():
				case <-time.After(3 * time.Second):
				}
				return ctx.Err()
			})
			time.Sleep(time.Second)
			unlocked := false
			switched(s, func(request *remoting.Command) *remoting.Command {
				unlocked = unlocked || request.Code == fakeUnlock
				return nil
			})
			s.release(&remoting.Command{Code: remoting.SystemBusy, Remark: "[REJECTREQUEST]system busy"})
			time.Sleep(time.Second)
			s.with(func() {
				if len(calls) != 2 || calls[0].Err() == nil || !unlocked {
					t.Errorf("%d calls, the first ended by %v; unlocked: %t", len(calls), calls[0].Err(), unlocked)
				}
			})
			r.stop()
		})
	})

	t.Run("the owner keeps the old lock for a while if a newcomer has the new one", func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			s := newFakeServer(t, 0)
			master, replica := fakeBroker, next
			s.override(func(request *remoting.Command) *remoting.Command {
				switch {
				case request.Code == fakeRoute && request.Fields["topic"] == fakeTopic:
					return routeTo(master, replica)
				case request.Code == fakeLock && request.Remark == next && master == next:
					return fakeBody(`{"lockOKMQSet":[]}`)
				}
				return nil
			})
			r := s.consume(s.sourceConfig(), nil)
			s.with(func() { master, replica, s.requests = next, fakeBroker, nil })
			time.Sleep(2 * refreshEvery)
			s.wantSeen(fakeUnlock, 0)
			time.Sleep(refreshEvery + time.Second)
			s.wantSeen(fakeUnlock, 1)
			r.stop()
		})
	})

	t.Run("a newcomer waits for the lock at the old master", func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			s, locked := newFakeServer(t, 1), true
			switched(s, func(request *remoting.Command) *remoting.Command {
				if request.Code == fakeLock && locked {
					return fakeBody(`{"lockOKMQSet":[]}`)
				}
				return nil
			})
			r := s.consume(s.sourceConfig(), nil)
			time.Sleep(40 * time.Second)
			r.wantHandled(0, 0)
			s.with(func() { locked = false })
			time.Sleep(2 * lockRetryMax)
			r.wantHandled(0, 1)
			r.stop()
		})
	})

	t.Run("a newcomer waits for an old master that is slow to answer, but not for ever", func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			s := newFakeServer(t, 1)
			s.inject(func(request *remoting.Command) (*remoting.Command, bool) {
				if request.Code == fakeRoute && request.Fields["topic"] == fakeTopic {
					return routeTo(next, fakeBroker), true
				}
				return nil, request.Remark == fakeBroker
			})
			r := s.consume(s.sourceConfig(), nil)
			time.Sleep(2*refreshEvery - time.Second)
			r.wantHandled(0, 0)
			time.Sleep(refreshEvery)
			r.wantHandled(0, 1)
			r.stop()
		})
	})

	t.Run("a newcomer waits while the route has yet to list the old master", func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			s := newFakeServer(t, 1)
			s.answer(fakeEpochs, &remoting.Command{})
			r := s.consume(s.sourceConfig(), nil)
			time.Sleep(2*refreshEvery - time.Second)
			r.wantHandled(0, 0)
			time.Sleep(2 * time.Second)
			r.wantHandled(0, 1)
			r.stop()
		})
	})

	t.Run("a member that is alone at the new master gives the others time", func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			s := newFakeServer(t, 1)
			s.override(func(request *remoting.Command) *remoting.Command {
				if request.Code == fakeMembers {
					return fakeBody(`{"consumerIdList":["!first",%q]}`, s.member)
				}
				return nil
			})
			r := s.consume(s.sourceConfig(), nil)
			switched(s, func(*remoting.Command) *remoting.Command { return &remoting.Command{Code: remoting.SystemError} })
			time.Sleep(2*refreshEvery + time.Second)
			s.wantLogged("gained=[orders/a/0]")
			r.wantHandled(0, 0)
			time.Sleep(refreshEvery)
			r.wantHandled(0, 1)
			r.stop()
		})
	})
}
