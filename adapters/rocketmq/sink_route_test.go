package rocketmq

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/evenkeel/evenkeel/internal/remoting"
	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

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

func TestQueuesOfABrokerThatIsDownWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 0)
		sink := s.sink(Layout{"a": 1, "b": 2})
		if n, err := sink.Queues(t.Context(), fakeTopic); n != 3 || err != nil {
			t.Errorf("got %d queues and %v, want 3", n, err)
		}
		got := sink.Writer(fakeTopic, 1)(t.Context(), oneMessage)
		if len(got) != 1 || got[0].Remedy != driver.Retry || got[0].MaybeStored || len(s.seen(fakeSendBatch)) > 0 {
			t.Errorf("got %+v, want a retry and nothing sent", got)
		}
	})
}

func TestMissingTopicIsFinalOnlyIfItsBrokerIsUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for broker, want := range map[string]driver.Remedy{"a": driver.GiveUp, "b": driver.Retry} {
			_, err := newFakeServer(t, 0).sink(Layout{broker: 1}).Queues(t.Context(), "missing")
			if got, ok := errors.AsType[*driver.SinkError](err); !ok || got.Remedy != want {
				t.Errorf("broker %s: got %#v, want remedy %d", broker, err, want)
			}
		}
	})
}

func TestSinkReconnectsWithoutNameServers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 0)
		write := s.sink(Layout{"a": 1}).Writer(fakeTopic, 0)
		s.answer(fakeSendBatch, nil)
		write(t.Context(), oneMessage)
		s.answer(fakeRoute, nil)
		if got := write(t.Context(), oneMessage); got != nil {
			t.Errorf("the write failed: %v", got)
		}
		s.wantSeen(fakeSendBatch, 2)
	})
}

func TestAddressThatPassedToAnotherBrokerIsNotUsed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 0)
		write := s.sink(Layout{"a": 1}).Writer(fakeTopic, 0)
		write(t.Context(), oneMessage)
		s.cut()
		s.answer(fakeRoute, fakeBody(`{"brokerDatas":[{"brokerName":"b","brokerAddrs":{0:%q}}],"queueDatas":[{"brokerName":"b"}]}`, fakeBroker))
		time.Sleep(time.Minute)
		if got := write(t.Context(), oneMessage); len(got) != 1 || got[0].Remedy != driver.Retry || len(s.seen(fakeSendBatch)) != 1 {
			t.Errorf("got %+v, want a retry and nothing sent", got)
		}
	})
}

func TestLargerRouteIsLeftUnused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 0)
		var sent []string
		s.override(func(request *remoting.Command) *remoting.Command {
			switch request.Code {
			case fakeSendBatch:
				sent = append(sent, request.Fields["n"]+request.Fields["e"])
			case fakeRoute:
				return fakeBody(`{"brokerDatas":[%s,{"brokerName":"b","brokerAddrs":{0:"b:1"}}],"queueDatas":[`+
					`{"brokerName":"a","perm":6,"readQueueNums":8,"writeQueueNums":8},{"brokerName":"b","perm":6,"readQueueNums":8,"writeQueueNums":8},`+
					`{"brokerName":"c","perm":6,"readQueueNums":8,"writeQueueNums":8}]}`, fakeBrokerData)
			}
			return nil
		})
		sink := s.sink(Layout{"a": 2, "b": 1})
		n, err := sink.Queues(t.Context(), fakeTopic)
		for queue := range n {
			sink.Writer(fakeTopic, queue)(t.Context(), oneMessage)
		}
		if want := []string{"a0", "a1", "b0"}; err != nil || !slices.Equal(sent, want) {
			t.Errorf("sent to %v with %v, want %v", sent, err, want)
		}
	})
}

func TestCountCannotPinPartOfSeveralBrokers(t *testing.T) {
	for _, layout := range []Layout{{"a": 4}, {"a": 4, "b": 4}} {
		synctest.Test(t, func(t *testing.T) {
			s := newFakeServer(t, 0)
			s.answer(fakeRoute, fakeRouteOf(fakeBroker, 6, 4, 4))
			producer, err := orderly.NewProducer(s.sink(layout), orderly.ProducerConfig{Queues: map[string]int{fakeTopic: 2}, Logger: s.logger()})
			if err != nil {
				t.Fatal(err)
			}
			err = errors.Join(producer.Send(t.Context(), orderly.Message{Topic: fakeTopic}), producer.Close(t.Context()))
			if len(layout) > 1 {
				wantErrorText(t, err, "the layout that is in use")
			} else if err != nil {
				t.Error(err)
			}
		})
	}
}

func TestIdleWriterDoesNotDialFromAnOldRoute(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 0)
		sink, master, sentTo := s.sink(Layout{"a": 1}), fakeBroker, ""
		s.override(func(request *remoting.Command) *remoting.Command {
			if request.Code == fakeSendBatch {
				sentTo = request.Remark
				return nil
			}
			return fakeRouteOf(master, 6, 1, 1)
		})
		write := sink.Writer(fakeTopic, 0)
		write(t.Context(), oneMessage)
		s.with(func() { master = "old:1" })
		time.Sleep(time.Minute)
		if _, err := sink.Queues(t.Context(), fakeTopic); err != nil { // looks the route up
			t.Fatal(err)
		}
		s.with(func() { master = "new:1" })
		time.Sleep(time.Hour)
		if got := write(t.Context(), oneMessage); got != nil || sentTo != "new:1" {
			t.Errorf("the write went to %s and returned %v", sentTo, got)
		}
	})
}

func TestBrokerThatStopsIsNotTakenForOneWithoutTheTopic(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 0)
		s.override(func(request *remoting.Command) *remoting.Command {
			switch {
			case request.Code == fakeRoute:
				return fakeRouteOf(fakeBroker, 6, 1, 1)
			case s.intercepted[fakeCluster] > 0:
				return nil
			}
			return fakeBody(`{"brokerAddrTable":{"a":%s,"b":{"brokerAddrs":{0:"b:1"}}}}`, fakeBrokerData)
		})
		if n, err := s.sink(Layout{"a": 1, "b": 1}).Queues(t.Context(), fakeTopic); n != 2 || err != nil {
			t.Errorf("got %d queues and %v, want 2", n, err)
		}
		s.wantIntercepted(fakeCluster)
	})
}

func TestWrittenWaitsForTheBrokersIndex(t *testing.T) {
	for name, c := range map[string]struct {
		lag     time.Duration
		refusal int
	}{
		"a broker under traffic": {lag: 3 * time.Second},
		"a proxy":                {lag: 900 * time.Millisecond, refusal: remoting.NotSupported},
		"an ACL":                 {lag: 900 * time.Millisecond, refusal: remoting.NoPermission},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s, start := newFakeServer(t, 0), time.Now()
				s.override(func(request *remoting.Command) *remoting.Command {
					switch now := time.Since(start); {
					case request.Code == fakeStatus && c.refusal != 0:
						return &remoting.Command{Code: c.refusal}
					case request.Code == fakeStatus: // the log grows by a byte a nanosecond, so the index is always behind
						return fakeBody(`{"table":{"commitLogMaxOffset":"%d","dispatchBehindBytes":"%d"}}`, time.Hour+now, c.lag)
					case request.Code == fakeEnd:
						return &remoting.Command{Fields: remoting.Fields{"offset": map[bool]string{false: "0", true: "7"}[now >= c.lag]}}
					}
					return nil
				})
				if written, err := s.sink(Layout{"a": 1}).Written(t.Context(), fakeTopic); written != 7 || err != nil {
					t.Errorf("got %d and %v, want 7", written, err)
				}
			})
		})
	}
}
