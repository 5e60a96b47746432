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
		"silence":                  {nil, driver.Retry, true},
		"flush timeout":            {&remoting.Command{Code: 10}, driver.Retry, true},
		"no replica":               {&remoting.Command{Code: 11}, driver.Retry, true},
		"replica timeout":          {&remoting.Command{Code: 12}, driver.Retry, true},
		"illegal":                  {&remoting.Command{Code: 13}, driver.Split, false},
		"too large":                {&remoting.Command{Code: 1, Remark: "RuntimeException: message body size exceeded"}, driver.Split, false},
		"busy":                     {&remoting.Command{Code: 2}, driver.Retry, false},
		"no quorum":                {&remoting.Command{Code: 2, Remark: "[PC_SYNCHRONIZED]broker busy"}, driver.Retry, true},
		"unsupported":              {&remoting.Command{Code: 15}, driver.GiveUp, false},
		"proxy without its broker": {&remoting.Command{Code: 17, Remark: "No topic route info in name server for the topic: a"}, driver.Retry, false},
		"proxy without the type":   {&remoting.Command{Code: 13, Remark: "TopicMessageType validate failed, the expected type is UNSPECIFIED"}, driver.Retry, false},
		"topic for delays":         {&remoting.Command{Code: 13, Remark: "TopicMessageType validate failed, the expected type is DELAY"}, driver.GiveUp, false},
		"disk full":                {&remoting.Command{Code: 14}, driver.Retry, false},
		"read-only":                {&remoting.Command{Code: 16, Remark: "the broker[x] sending message is forbidden"}, driver.Retry, false},
		"denied":                   {&remoting.Command{Code: 16}, driver.GiveUp, false},
		"denied by ACL 1":          {&remoting.Command{Code: 1, Remark: "org.apache.rocketmq.acl.common.AclException: no"}, driver.GiveUp, false},
		"no topic":                 {&remoting.Command{Code: 17}, driver.GiveUp, false},
		"anything else":            {&remoting.Command{Code: 1}, driver.Retry, true},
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
		s.wantIntercepted(fakeRoute)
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
			if len(got) != 1 || got[0].Remedy != driver.GiveUp || got[0].MaybeStored != maybeStored || !strings.Contains(got[0].Error(), "sink is closed") {
				t.Errorf("got %+v, want a final failure with MaybeStored %t", got, maybeStored)
			}
		}
	})
}

func TestUnconfirmedBatchIsStoredAgainOnlyOnAnotherLog(t *testing.T) {
	at := func(code int, host string, position int) *remoting.Command {
		return &remoting.Command{Code: code, Fields: remoting.Fields{"msgId": fmt.Sprintf("FF,%s%016X", host, position)}}
	}
	for name, c := range map[string]struct {
		synced *remoting.Command
		cut    bool
		sends  int
	}{
		"the same log":   {at(0, "AA", 0x100), false, 1},
		"a shorter log":  {at(0, "AA", 0x0f), false, 2},
		"another master": {at(0, "BB", 0x100), false, 2},
		"a restart":      {at(0, "AA", 0x100), true, 2},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := newFakeServer(t, 0)
				write, batch := s.sink(Layout{"a": 1}).Writer(fakeTopic, 0), oneMessage
				for _, code := range []int{fakeSendBatch, fakeSync, fakeSync} {
					s.answer(code, at(remoting.FlushReplicaTimeout, "AA", 0x10))
					if got := write(t.Context(), batch); len(got) != 1 || got[0].Remedy != driver.Retry {
						t.Fatalf("without the replica a write returned %v", got)
					}
					batch.Again = true
				}
				if s.answer(fakeSync, c.synced); c.cut {
					s.cut()
					synctest.Wait()
				}
				if got := write(t.Context(), batch); got != nil {
					t.Errorf("with the replica a write returned %v", got)
				}
				s.wantSeen(fakeSendBatch, c.sends)
			})
		})
	}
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
