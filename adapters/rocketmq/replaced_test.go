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

// replace gives the offsets from..to to new messages, with the tag if there is one.
func (s *fakeServer) replace(from, to int, tag string) {
	s.with(func() {
		s.bodies, s.replacedFrom = s.bodies[:from], from
		for i := from; i < to; i++ {
			if s.bodies = append(s.bodies, "new"); tag != "" {
				s.properties[i] = "TAGS=" + tag
			}
		}
	})
}

// consumeNew records the offsets of the messages that replace made.
func (s *fakeServer) consumeNew(cfg SourceConfig) (*fakeRun, func(from, to int)) {
	var got []int
	r := s.consume(cfg, func(_ context.Context, msg orderly.Message) error {
		if string(msg.Value) == "new" {
			s.with(func() { got = append(got, int(msg.Origin.Offset)) })
		}
		return nil
	})
	return r, func(from, to int) {
		s.t.Helper()
		if len(got) != to-from || got[0] != from || !slices.IsSorted(got) || s.savedOffset() != to {
			s.t.Errorf("handled %v and saved %d, want %d up to %d", got, s.savedOffset(), from, to)
		}
	}
}

func TestReplacedMessagesAreNotSkipped(t *testing.T) {
	const old = 1000
	for name, c := range map[string]struct {
		saved, from, to int
		notice          func(*fakeServer)
	}{
		"a new topic, longer":             {0, 0, 1500, func(s *fakeServer) { s.release(nil) }},
		"a new topic, before any reading": {old, 0, 1500, func(s *fakeServer) { s.release(nil) }},
		"a new topic, shorter":            {0, 0, 10, func(s *fakeServer) { s.release(nil) }},
		"a lost tail, refilled":           {0, 933, 1100, (*fakeServer).cut},
		"a lost tail, refilled exactly":   {0, 933, old, (*fakeServer).cut},
		"a lost tail, behind a proxy":     {0, 933, 1100, func(s *fakeServer) { s.release(&remoting.Command{Code: remoting.SystemError}) }},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := newFakeServer(t, old)
				s.saved = c.saved
				r, wantNew := s.consumeNew(s.sourceConfig())
				time.Sleep(time.Second)
				s.replace(c.from, c.to, "")
				c.notice(s)
				time.Sleep(3 * time.Second)
				r.stop()
				wantNew(c.from, c.to)
				s.wantLogged("level=ERROR")
				if again := len(r.handled) - (old - c.saved) - (c.to - c.from); again > old/2 {
					t.Errorf("%d old messages came again", again)
				}
			})
		})
	}
}

func TestFilterDoesNotHideReplacedMessages(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 200)
		s.properties = map[int]string{5: "TAGS=paid"}
		cfg := s.sourceConfig()
		cfg.Tags = map[string]string{fakeTopic: "paid"}
		r, wantNew := s.consumeNew(cfg)
		time.Sleep(time.Second)
		s.replace(150, 210, "paid")
		s.cut()
		time.Sleep(3 * time.Second)
		r.stop()
		wantNew(150, 210)
	})
}

func TestOffsetOfADeletedTopicIsNotLeftForTheNextOwner(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 100)
		r := s.consume(s.sourceConfig(), nil)
		s.replace(0, 300, "")
		r.stop()
		if got := s.savedOffset(); got != 0 {
			t.Errorf("saved %d, want 0", got)
		}
	})
}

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
