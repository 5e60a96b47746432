package rocketmq

import (
	"context"
	"slices"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/evenkeel/evenkeel/internal/remoting"
	"github.com/evenkeel/evenkeel/orderly"
)

func TestFilteredQueueHasOneHeldPullAndReadsNothingTwice(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 1)
		s.properties = map[int]string{0: "TAGS=paid"}
		cfg := s.sourceConfig()
		cfg.Tags = map[string]string{fakeTopic: "paid"}
		r := s.consume(cfg, nil)
		wanted := 1
		for i := 1; i <= 200; i++ {
			s.with(func() {
				if s.bodies = append(s.bodies, "x"); i%20 == 0 {
					s.properties[i] = "TAGS=paid"
					wanted++
				}
				if len(s.held) > 1 {
					t.Errorf("%d pulls are held", len(s.held))
				}
			})
			if i%20 == 0 {
				s.release(nil)
			}
			time.Sleep(60 * time.Millisecond)
		}
		if s.with(func() {}); len(r.handled) != wanted || s.bodyBytes != wanted {
			t.Errorf("handled %d messages and read %d, want %d", len(r.handled), s.bodyBytes, wanted)
		}
		r.stop()
	})
}

func TestFilterThatMatchesNothingIsLogged(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 3000)
		cfg := s.sourceConfig()
		cfg.Tags = map[string]string{fakeTopic: "paid refunded"}
		s.consume(cfg, nil).stop()
		s.wantLogged(`without one match; the group will not come back to them" group=g topic=orders filter="paid refunded"`)
	})
}

func TestResetArrivesByAnyWay(t *testing.T) {
	notice := &remoting.Command{Code: 21, Remark: "OFFSET_RESET", Fields: remoting.Fields{"nextBeginOffset": "1"}}
	for name, tell := range map[string]func(*fakeServer){
		"a held pull that was overtaken": func(s *fakeServer) { s.release(notice) },
		"a request": func(s *fakeServer) {
			s.tell(remoting.Command{Code: 220, Body: []byte(`{"offsetTable":{{"brokerName":"a","queueId":0,"topic":"orders"}:1}}`)})
		},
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

func TestLongestDurationsDoNotOverflow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 1)
		cfg := s.sourceConfig()
		cfg.Client.Timeout, cfg.LockTimeout = 1<<63-1, 1<<63-1
		r := s.consume(cfg, nil)
		time.Sleep(time.Minute)
		r.stop()
		r.wantHandled(0, 1)
		s.wantSeen(fakeOffset, 1)
	})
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

func TestHealthAndLag(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 10)
		var control orderly.Control
		r := s.consumeWith(s.sourceConfig(), orderly.ConsumerConfig{Control: &control}, nil)
		control.Pause()
		s.release(nil)
		s.with(func() { s.bodies = make([]string, 5000) })
		time.Sleep(time.Minute)
		if lag, err := r.monitor.Snapshot()[0].Lag, r.monitor.Health(); lag != 4990 || err != nil {
			t.Errorf("paused, the lag is %d and the health %v", lag, err)
		}
		s.with(func() { s.intercept = func(*remoting.Command) (*remoting.Command, bool) { return nil, true } })
		time.Sleep(20 * time.Second)
		wantErrorText(t, r.monitor.Health(), fakeBroker)
		s.heal()
		time.Sleep(time.Minute)
		if err := r.monitor.Health(); err != nil {
			t.Error(err)
		}
		r.stop()
	})
}

func TestSkipPassesARecordThatDoesNotInflate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 3)
		s.flags = map[int]uint32{0: 1}
		var control orderly.Control
		r := s.consumeWith(s.sourceConfig(), orderly.ConsumerConfig{Control: &control}, nil)
		time.Sleep(time.Second)
		r.wantHandled(0, 0)
		if err := control.Skip(orderly.Queue{Topic: fakeTopic, Broker: "a"}, 0); err != nil {
			t.Error(err)
		}
		time.Sleep(time.Second)
		r.stop()
		r.wantHandled(1, 3)
	})
}

func TestStuckKeyIsReadAgainInOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const messages = 2000
		s, stuck := newFakeServer(t, messages), true
		s.properties = map[int]string{}
		for i := range messages {
			s.properties[i] = "SHARDING_KEY=" + strconv.Itoa(i%2*i)
		}
		r := s.consumeWith(s.sourceConfig(), orderly.ConsumerConfig{Buffer: 64, Workers: 4}, func(_ context.Context, msg orderly.Message) (err error) {
			s.with(func() {
				if stuck && string(msg.Key) == "0" {
					err = context.DeadlineExceeded
				}
			})
			return err
		})
		time.Sleep(time.Minute)
		s.with(func() {
			if len(r.handled) != messages/2 {
				t.Errorf("%d messages of other keys were handled", len(r.handled))
			}
			stuck, r.handled = false, nil
		})
		time.Sleep(time.Minute)
		r.stop()
		if len(r.handled) != messages/2 || !slices.IsSorted(r.handled) || s.savedOffset() != messages {
			t.Errorf("then came %v, and %d was saved", r.handled, s.savedOffset())
		}
	})
}

func TestThroughAProxyEachPullHasAConnectionToItself(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 3000)
		s.override(func(request *remoting.Command) *remoting.Command {
			if request.Code != fakeRoute || request.Fields["topic"] != fakeTopic {
				return nil
			}
			route := fakeRouteOf(fakeBroker, 6, 1, 1)
			route.Fields = remoting.Fields{"MSG_REGION": "DefaultRegion"}
			return route
		})
		r := s.consume(s.sourceConfig(), nil)
		time.Sleep(time.Second)
		r.stop()
		r.wantHandled(0, 3000)
		if sides := len(s.conns) - 2; sides < 2 || sides > 4 {
			t.Errorf("%d connections were made for pulls, want 2 to 4", sides)
		}
	})
}
