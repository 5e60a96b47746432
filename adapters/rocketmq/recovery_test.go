package rocketmq

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/evenkeel/evenkeel/internal/remoting"
	"github.com/evenkeel/evenkeel/orderly"
)

// fakeRouteOf is a route with only broker "a".
func fakeRouteOf(addr string, perm, readQueues, writeQueues int) *remoting.Command {
	return fakeBody(`{"brokerDatas":[{"brokerName":"a","brokerAddrs":{0:%q}}],`+
		`"queueDatas":[{"brokerName":"a","perm":%d,"readQueueNums":%d,"writeQueueNums":%d}]}`, addr, perm, readQueues, writeQueues)
}

// override answers in the server's place wherever reply returns something.
func (s *fakeServer) override(reply func(*remoting.Command) *remoting.Command) {
	s.with(func() {
		s.intercept = func(request *remoting.Command) (*remoting.Command, bool) {
			answer := reply(request)
			return answer, answer != nil
		}
	})
}

func (s *fakeServer) wantSeen(code, times int) {
	s.t.Helper()
	if got := len(s.seen(code)); got != times {
		s.t.Errorf("request %d was made %d times, want %d", code, got, times)
	}
}

func TestRouteOfADeletedTopicDoesNotDecideAnAddress(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 0)
		cfg := s.sourceConfig()
		cfg.Topics = append(cfg.Topics, "doomed")
		s.override(func(request *remoting.Command) *remoting.Command {
			if request.Code == fakeRoute && request.Fields["topic"] == "doomed" {
				return fakeRouteOf(fakeBroker, 6, 0, 0)
			}
			return nil
		})
		r := s.consume(cfg, nil)
		s.override(func(request *remoting.Command) *remoting.Command {
			if request.Code == fakeRoute && request.Fields["topic"] == fakeTopic {
				return fakeRouteOf("new:1", 6, 1, 1)
			}
			return nil
		})
		time.Sleep(10 * time.Minute)
		r.stop()
		s.wantSeen(fakeOffset, 2) // one lease at each address
	})
}

func TestNameServerThatLacksABrokerIsOutvoted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 1)
		cfg := s.sourceConfig()
		cfg.NameServers = []string{"stale:1", "frozen:1", fakeNameServer}
		s.with(func() {
			s.intercept = func(request *remoting.Command) (*remoting.Command, bool) {
				if request.Remark == "stale:1" {
					return fakeBody(`{"queueDatas":[{"brokerName":"a"}]}`), true
				}
				return nil, request.Remark == "frozen:1"
			}
		})
		r := s.consume(cfg, nil)
		time.Sleep(5 * time.Second)
		s.wantIntercepted(fakeRoute)
		r.wantHandled(0, 1)
		r.stop()
	})
}

func TestSourceDoesNotUseAnAddressThatPassedToAnotherBroker(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 1)
		r := s.consume(s.sourceConfig(), nil)
		s.answer(fakeRoute, &remoting.Command{Code: remoting.TopicNotExist})
		s.cut()
		time.Sleep(time.Minute)
		r.stop()
		s.wantSeen(fakeLock, 1)
		s.wantLogged("looking up topic orders failed")
	})
}

func TestListOfMembersIsDroppedWhenItCannotBeRefreshed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 0)
		ill := false
		s.override(func(request *remoting.Command) *remoting.Command {
			switch {
			case request.Code == fakeRoute && request.Fields["topic"] == fakeTopic:
				return fakeBody(`{"brokerDatas":[%s,{"brokerName":"b","brokerAddrs":{0:"b:1"}}],`+
					`"queueDatas":[{"brokerName":"a","perm":6,"readQueueNums":1},{"brokerName":"b","perm":6}]}`, fakeBrokerData)
			case request.Code == fakeMembers && !ill:
				return fakeBody(`{"consumerIdList":["!first",%q]}`, s.member)
			case request.Code == fakeMembers && request.Remark == fakeBroker:
				return &remoting.Command{Code: remoting.SystemBusy}
			}
			return nil
		})
		r := s.consume(s.sourceConfig(), nil)
		s.wantSeen(fakeOffset, 0)
		s.with(func() { ill = true }) // and the other member has gone
		time.Sleep(2 * refreshEvery)
		s.wantSeen(fakeOffset, 1)
		r.stop()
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
		s.with(func() {
			if !unlocked {
				t.Error("the queue is still locked")
			}
		})
		r.stop()
	})
}

// block fails the first message for good, which fills the buffer.
func block(_ context.Context, msg orderly.Message) error {
	if msg.Origin.Offset == 0 {
		return errors.New("poison")
	}
	return nil
}

func TestResetSkipsAMessageThatBlocksItsQueue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 6000)
		r := s.consume(s.sourceConfig(), block)
		pending, failSave := true, true
		s.override(func(request *remoting.Command) *remoting.Command {
			switch {
			case request.Code == fakePull && pending:
				pending = false
				return &remoting.Command{Code: 21, Remark: "OFFSET_RESET",
					Fields: remoting.Fields{"nextBeginOffset": "5990", "minOffset": "0", "maxOffset": "6000"}}
			case request.Code == fakeSave && failSave:
				failSave = false
				return &remoting.Command{Code: remoting.SystemBusy}
			}
			return nil
		})
		time.Sleep(2 * refreshEvery)
		r.wantHandled(5990, 6000)
		r.stop()
	})
}

func TestKeptMessageDoesNotKeepItsPull(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const messages, size = 3200, 8 << 10
		s := newFakeServer(t, 0)
		s.bodies = slices.Repeat([]string{strings.Repeat("x", size)}, messages)
		heap := func() int {
			var stats runtime.MemStats
			runtime.GC()
			runtime.ReadMemStats(&stats)
			return int(stats.HeapAlloc)
		}
		var kept [][]byte
		before := heap()
		s.consume(s.sourceConfig(), func(_ context.Context, msg orderly.Message) error {
			if msg.Origin.Offset%32 == 0 {
				kept = append(kept, msg.Value)
			}
			return nil
		}).stop()
		if grown := heap() - before; grown > messages*size/4 || len(kept) != messages/32 {
			t.Errorf("%d values of %d bytes hold %d", len(kept), size, grown)
		}
		runtime.KeepAlive(kept)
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

func TestFirstWriteOfAQueueNeedsNoNameServer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 0)
		sink := s.sink(Layout{"a": 1})
		if _, err := sink.Queues(t.Context(), fakeTopic); err != nil {
			t.Fatal(err)
		}
		s.answer(fakeRoute, nil)
		write := sink.Writer(fakeTopic, 0)
		for i := range 3 {
			time.Sleep(time.Minute)
			began := time.Now()
			if got := write(t.Context(), oneMessage); got != nil || i > 0 && time.Since(began) > 0 {
				t.Errorf("write %d took %v and returned %v", i, time.Since(began), got)
			}
		}
		s.wantIntercepted(fakeRoute)
	})
}

func TestSendsWaitWhileTheRouteIsReadOnly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 0)
		write := s.sink(Layout{"a": 1}).Writer(fakeTopic, 0)
		for _, perm := range []int{6, 4, 6} {
			s.answer(fakeRoute, fakeRouteOf(fakeBroker, perm, 1, 1))
			time.Sleep(refreshEvery)
			write(t.Context(), oneMessage) // has the route refreshed
			synctest.Wait()
			if got := write(t.Context(), oneMessage); strings.Contains(fmt.Sprint(got), "read-only") != (perm == 4) {
				t.Errorf("with permission %d a write returned %v", perm, got)
			}
		}
	})
}

func TestQueuesThatNobodyReadsAreRefused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 0)
		s.answer(fakeRoute, fakeRouteOf(fakeBroker, 6, 2, 4))
		_, err := s.sink(Layout{"a": 4}).Queues(t.Context(), fakeTopic)
		wantErrorText(t, err, "read only 2 of its 4")
	})
}
