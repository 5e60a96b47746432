package rocketmq

import (
	"context"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/evenkeel/evenkeel/internal/remoting"
	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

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
		s, asked := newFakeServer(t, 1), map[string]bool{}
		cfg := s.sourceConfig()
		cfg.NameServers = []string{"stale:1", "frozen:1", fakeNameServer}
		s.inject(func(request *remoting.Command) (*remoting.Command, bool) {
			if asked[request.Remark] = true; request.Remark == "stale:1" {
				return fakeBody(`{"queueDatas":[{"brokerName":"a"}]}`), true
			}
			return nil, request.Remark == "frozen:1"
		})
		r := s.consume(cfg, nil)
		time.Sleep(5 * time.Second)
		r.wantHandled(0, 1)
		r.stop()
		if !asked["stale:1"] || !asked["frozen:1"] {
			t.Errorf("only %v were asked", asked)
		}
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
		s.wantLogged("listing the members on the broker at " + fakeBroker + " failed")
		s.wantSeen(fakeOffset, 1)
		r.stop()
	})
}

func TestFaultsThatMayPassAreLogged(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 2)
		cfg := s.sourceConfig()
		cfg.NameServers, cfg.Topics = []string{"down:9876", fakeNameServer}, []string{"missing", fakeTopic}
		s.answer(fakeMembers, &remoting.Command{Code: remoting.SystemError})
		r := s.consume(cfg, nil)
		s.wantLogged("looking up topic missing failed")
		s.wantLogged("create the group")
		s.heal()
		time.Sleep(time.Minute)
		r.wantHandled(0, 2)

		// Neither the loss of the name servers nor a denial after the start ends the run.
		s.with(func() { s.bodies = append(s.bodies, "2") })
		s.inject(func(request *remoting.Command) (*remoting.Command, bool) {
			return &remoting.Command{Code: remoting.NoPermission}, request.Code == fakeRoute || request.Code == fakeHeartbeat
		})
		time.Sleep(time.Minute)
		r.wantHandled(0, 3)
		s.wantIntercepted(fakeRoute)
		s.wantIntercepted(fakeHeartbeat)
		r.stop()
	})
}

func TestBrokerWithOnlyAReplicaIsReportedAndAwaited(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 1)
		s.answer(fakeRoute, fakeBody(`{"brokerDatas":[{"brokerName":"a","brokerAddrs":{1:"replica:1"}}],"queueDatas":[{"brokerName":"a","perm":6}]}`))
		r := s.consume(s.sourceConfig(), nil)
		s.wantLogged("no live master")
		s.heal()
		time.Sleep(time.Minute)
		r.wantHandled(0, 1)
		r.stop()
	})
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
		s.fallSilent()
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

// A broker announces each change of the group's topics, ours too, so a member cannot wait for an announcement.
func TestMemberThatLacksATopicIsReported(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, topics := newFakeServer(t, 0), ""
		s.override(func(request *remoting.Command) *remoting.Command {
			switch request.Code {
			case fakeHeartbeat:
				topics = fakeTopic
			case fakeMembers:
				return fakeBody(`{"consumerIdList":["stock@1",%q]}`, s.member)
			case fakeSubscriptions:
				return fakeBody(`{"subscriptionTable":{%q:{}}}`, topics)
			}
			return nil
		})
		r := s.consume(s.sourceConfig(), nil)
		time.Sleep(2*refreshEvery + time.Millisecond)
		s.tell(remoting.Command{Code: fakeMembersChanged}) // by our own heartbeat
		time.Sleep(time.Millisecond)
		if log := s.logged(); strings.Contains(log, "level=WARN") {
			t.Errorf("a warning came too early:\n%s", log)
		}
		s.with(func() { topics = "other" })
		s.tell(remoting.Command{Code: fakeMembersChanged}) // by the stock member's
		time.Sleep(refreshEvery)
		r.stop()
		s.wantLogged("another member does not read the topic")
	})
}

// After a growth, a queue waits for the others. It must wait for a broker that is down, but not for a retired one.
func TestGrowthWaitsForAMissingBrokerUnlessItLeftLongBefore(t *testing.T) {
	for absence, want := range map[time.Duration]int{time.Minute: 2, 2 * time.Hour: 1} {
		synctest.Test(t, func(t *testing.T) {
			s := newFakeServer(t, 0)
			s.override(func(request *remoting.Command) *remoting.Command {
				if request.Code != fakeRoute || request.Fields["topic"] != fakeTopic {
					return nil
				}
				return fakeBody(`{"brokerDatas":[%s],"queueDatas":[{"brokerName":"a","perm":6,"readQueueNums":1},`+
					`{"brokerName":"b","readQueueNums":1}]}`, fakeBrokerData)
			})
			source, err := NewSource(s.sourceConfig())
			if err != nil {
				t.Fatal(err)
			}
			ctx, stop := context.WithCancel(t.Context())
			defer stop()
			err = source.Run(ctx, driver.Host{Logger: s.logger(), Health: func(error) {}, Serve: func(lease driver.Lease) {
				defer stop()
				s.heal() // b leaves the route
				time.Sleep(absence)
				for range 10 { // a wait that has begun does not run out
					if peers, err := lease.Peers(ctx, true); len(peers) != want || err != nil {
						t.Errorf("after %v there are %d queues, want %d; the error is %v", absence, len(peers), want, err)
						return
					}
					time.Sleep(10 * time.Minute)
				}
			}})
			if err != nil {
				t.Error(err)
			}
		})
	}
}

func TestRefusalsNameTheirCause(t *testing.T) {
	for code, cause := range map[int]string{
		remoting.TopicNotExist: "the topic does not exist",
		remoting.NotSupported:  "check NameServers",
		remoting.NoPermission:  "check Client.Credentials",
	} {
		synctest.Test(t, func(t *testing.T) {
			s := newFakeServer(t, 0)
			s.answer(fakeRoute, &remoting.Command{Code: code})
			s.consume(s.sourceConfig(), nil).stop()
			s.wantLogged(cause)
		})
	}
}
