package rocketmq

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/evenkeel/evenkeel/internal/remoting"
	"github.com/evenkeel/evenkeel/orderly"
)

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
		s.wantIntercepted(fakeSave)
		r.wantHandled(5990, 6000)
		r.stop()
	})
}

var resetToOne = remoting.Command{Code: 220, Body: []byte(`{"offsetTable":{{"brokerName":"a","queueId":0,"topic":"orders"}:1}}`)}

func TestResetArrivesByAnyWay(t *testing.T) {
	notice := &remoting.Command{Code: 21, Remark: "OFFSET_RESET", Fields: remoting.Fields{"nextBeginOffset": "1"}}
	for name, tell := range map[string]func(*fakeServer){
		"a held pull that was overtaken": func(s *fakeServer) { s.release(notice) },
		"a request":                      func(s *fakeServer) { s.tell(resetToOne) },
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := newFakeServer(t, 0)
				r := s.consume(s.sourceConfig(), nil)
				s.with(func() { s.bodies = []string{"a", "b", "c"} })
				time.Sleep(time.Second)
				tell(s)
				time.Sleep(time.Second)
				r.stop()
				if want := []int64{0, 1, 2, 1, 2}; !slices.Equal(r.handled, want) {
					t.Errorf("handled %v, want %v", r.handled, want)
				}
			})
		})
	}
}

func TestStartAtFindsTheFirstMessageOfItsTime(t *testing.T) {
	for ms, first := range map[int64]int64{-5: 0, 0: 0, 1: 1, 6999: 7, 7000: 7, 9000: 9, 1 << 60: 10} {
		t.Run(strconv.FormatInt(ms, 10), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := newFakeServer(t, 10)
				s.override(func(request *remoting.Command) *remoting.Command {
					// As on 4.x, the offset reads as 0 before the first save, and only the table tells the difference.
					switch {
					case request.Code != fakeAllOffsets:
						return nil
					case slices.Contains(s.requests, fakeSave):
						return fakeBody(`{"offsetTable":{"orders@g":{0:%d}}}`, s.saved)
					}
					return fakeBody(`{"offsetTable":{"orders@other":{0:3}}}`)
				})
				cfg := s.sourceConfig()
				cfg.Start = orderly.StartAt(time.UnixMilli(ms).Add(time.Microsecond))
				r := s.consume(cfg, nil)
				r.stop()
				r.wantHandled(first, 10)
			})
		})
	}
}

// A broker works on requests side by side, so the earlier offset could be stored last.
func TestNoSaveIsSentWhileAnAbandonedOneMayStillBeStored(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 10)
		s.saved = 1
		s.inject(func(request *remoting.Command) (*remoting.Command, bool) { return nil, request.Code == fakeSave })
		r := s.consume(s.sourceConfig(), nil)
		time.Sleep(15 * time.Second)
		s.wantSeen(fakeSave, 1)
		s.heal()
		time.Sleep(15 * time.Second)
		if got := s.savedOffset(); got != 10 {
			t.Errorf("saved %d, want 10", got)
		}
		r.stop()
	})
}

func TestOffsetOutsideTheQueue(t *testing.T) {
	const none, deleted = -1, "deleted messages before they were handled"
	for saved, logged := range map[int]string{none: "", 0: deleted, 1: deleted, 99: "past the end"} {
		t.Run(strconv.Itoa(saved), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := newFakeServer(t, 10)
				if s.oldest, s.saved = 4, saved; saved == none {
					s.answer(fakeOffset, &remoting.Command{Code: fakeNoOffset})
				}
				r := s.consume(s.sourceConfig(), nil)
				time.Sleep(time.Second)
				r.stop()
				r.wantHandled(4, 10)
				if log := s.logged(); !strings.Contains(log, logged) || strings.Contains(log, "level=ERROR") != (logged != "") {
					t.Errorf("want the error %q; the log is:\n%s", logged, log)
				}
				if got := s.savedOffset(); got != 10 {
					t.Errorf("saved %d, want 10", got)
				}
			})
		})
	}
}

// A queue that is left without an offset would be read from its oldest message.
func TestNewGroupSavesItsStartInEveryQueue(t *testing.T) {
	for name, stopMidway := range map[string]bool{"a busy broker": false, "a stop": true} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				const queues = 100
				s, saved, busyUntil := newFakeServer(t, 10), map[string]string{}, time.Now().Add(time.Second)
				s.override(func(request *remoting.Command) *remoting.Command {
					switch id := request.Fields["queueId"]; {
					case request.Code == fakeRoute && request.Fields["topic"] == fakeTopic:
						return fakeRouteOf(fakeBroker, 6, queues, queues)
					case request.Code == fakeOffset && saved[id] == "":
						return &remoting.Command{Code: fakeNoOffset}
					case request.Code == fakeSave && id != "0" && time.Now().Before(busyUntil):
						return &remoting.Command{Code: remoting.SystemBusy}
					case request.Code == fakeSave:
						saved[id] = request.Fields["commitOffset"]
					}
					return nil
				})
				cfg := s.sourceConfig()
				cfg.Start = orderly.StartNewest()
				r := s.consume(cfg, nil)
				if s.wantIntercepted(fakeSave); !stopMidway {
					time.Sleep(time.Minute)
				}
				r.stop()
				if got := slices.Collect(maps.Values(saved)); !slices.Equal(got, slices.Repeat([]string{"10"}, queues)) {
					t.Errorf("saved %v", saved)
				}
			})
		})
	}
}

func TestResetThatCouldNotBeAppliedIsLogged(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 3)
		s.answer(fakeLock, fakeBody(`{"lockOKMQSet":[]}`))
		r := s.consume(s.sourceConfig(), nil)
		s.tell(resetToOne)
		synctest.Wait()
		r.stop()
		s.wantLogged("repeat it")
	})
}

// A broker loses some of a group's first offsets in a topic if they arrive together.
func TestFirstSaveGoesAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 0)
		s.inject(func(request *remoting.Command) (*remoting.Command, bool) {
			switch {
			case request.Code == fakeRoute && request.Fields["topic"] == fakeTopic:
				return fakeRouteOf(fakeBroker, 6, 8, 8), true
			case request.Code == fakeOffset:
				return &remoting.Command{Code: fakeNoOffset}, true
			}
			return nil, request.Code == fakeSave
		})
		cfg := s.sourceConfig()
		cfg.Start = orderly.StartNewest()
		r := s.consume(cfg, nil)
		s.wantSeen(fakeSave, 1)
		r.stop()
	})
}
