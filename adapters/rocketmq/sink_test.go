package rocketmq

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/evenkeel/evenkeel/internal/remoting"
	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

func (s *fakeServer) sink(layout Layout) *Sink {
	sink, err := NewSink(SinkConfig{NameServers: []string{fakeNameServer}, Client: ClientConfig{Dial: s.dial}, Layout: layout})
	if err != nil {
		s.t.Fatal(err)
	}
	s.t.Cleanup(func() { _ = sink.Close() })
	return sink
}

var oneMessage = driver.Batch{Messages: []orderly.Message{{Value: []byte("v")}}}

func TestFailedSendsAreJudged(t *testing.T) {
	for name, c := range map[string]struct {
		reply       *remoting.Command
		remedy      driver.Remedy
		maybeStored bool
	}{
		"silence":         {nil, driver.Retry, true},
		"flush timeout":   {&remoting.Command{Code: 10}, driver.GiveUp, true},
		"no replica":      {&remoting.Command{Code: 11}, driver.GiveUp, true},
		"replica timeout": {&remoting.Command{Code: 12}, driver.GiveUp, true},
		"illegal":         {&remoting.Command{Code: 13}, driver.Split, false},
		"too large":       {&remoting.Command{Code: 1, Remark: "RuntimeException: message body size exceeded"}, driver.Split, false},
		"busy":            {&remoting.Command{Code: 2}, driver.Retry, false},
		"disk full":       {&remoting.Command{Code: 14}, driver.Retry, false},
		"read-only":       {&remoting.Command{Code: 16, Remark: "the broker[x] sending message is forbidden"}, driver.Retry, false},
		"denied":          {&remoting.Command{Code: 16}, driver.GiveUp, false},
		"denied by ACL 1": {&remoting.Command{Code: 1, Remark: "org.apache.rocketmq.acl.common.AclException: no"}, driver.GiveUp, false},
		"no topic":        {&remoting.Command{Code: 17}, driver.GiveUp, false},
		"anything else":   {&remoting.Command{Code: 1}, driver.Retry, true},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := newFakeServer(t, 0)
				write := s.sink(Layout{"a": 1}).Writer(fakeTopic, 0)
				s.answer(fakeSendBatch, c.reply)
				got := write(t.Context(), oneMessage)
				if len(got) != 1 || got[0].Remedy != c.remedy || got[0].MaybeStored != c.maybeStored {
					t.Errorf("got %+v, want remedy %d and MaybeStored %t", got, c.remedy, c.maybeStored)
				}
				if n := len(s.seen(fakeSendBatch)); n != 1 {
					t.Errorf("one write made %d requests", n)
				}
				s.heal()
				if got := write(t.Context(), oneMessage); got != nil {
					t.Errorf("the next write failed: %v", got)
				}
			})
		})
	}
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

func TestCloseEndsAWrite(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 0)
		sink := s.sink(Layout{"a": 1})
		s.answer(fakeSendBatch, nil)
		time.AfterFunc(time.Second, func() { _ = sink.Close() })
		write := sink.Writer(fakeTopic, 0)
		for _, maybeStored := range []bool{true, false} {
			got := write(t.Context(), oneMessage)
			if len(got) != 1 || got[0].Remedy != driver.GiveUp || got[0].MaybeStored != maybeStored || !errors.Is(got[0].Err, errSinkClosed) {
				t.Errorf("got %+v, want a final failure with MaybeStored %t", got, maybeStored)
			}
		}
	})
}
