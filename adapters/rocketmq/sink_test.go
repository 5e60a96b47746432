package rocketmq

import (
	"fmt"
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

// storedAt is the reply of a broker that has put a send at the position in its commit log.
func storedAt(code int, host string, position int) *remoting.Command {
	return &remoting.Command{Code: code, Fields: remoting.Fields{"msgId": fmt.Sprintf("FF,%s%016X", host, position)}}
}

func TestUnconfirmedBatchIsStoredAgainOnlyOnAnotherLog(t *testing.T) {
	for name, c := range map[string]struct {
		synced *remoting.Command
		cut    bool
		sends  int
	}{
		"the same log":   {storedAt(0, "AA", 0x100), false, 1},
		"a shorter log":  {storedAt(0, "AA", 0x0f), false, 2},
		"another master": {storedAt(0, "BB", 0x100), false, 2},
		"a restart":      {storedAt(0, "AA", 0x100), true, 2},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := newFakeServer(t, 0)
				write, batch := s.sink(Layout{"a": 1}).Writer(fakeTopic, 0), oneMessage
				for i, code := range []int{fakeSendBatch, fakeSync, fakeSync} {
					s.answer(code, storedAt(remoting.FlushReplicaTimeout, "AA", 0x10+i))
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

// A master that has been a slave in between has dropped what it alone had.
func TestUnconfirmedBatchIsStoredAgainIfTheMasterChangesAndChangesBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 0)
		write, again := s.sink(Layout{"a": 1}).Writer(fakeTopic, 0), driver.Batch{Messages: oneMessage.Messages, Again: true}
		s.answer(fakeSendBatch, storedAt(remoting.FlushReplicaTimeout, "AA", 0x10))
		write(t.Context(), oneMessage)
		s.answer(fakeSync, storedAt(remoting.FlushReplicaTimeout, "BB", 0x10))
		write(t.Context(), again)
		s.answer(fakeSync, storedAt(0, "AA", 0x100))
		if got := write(t.Context(), again); got != nil {
			t.Errorf("the write returned %v", got)
		}
		s.wantSeen(fakeSendBatch, 2)
	})
}
