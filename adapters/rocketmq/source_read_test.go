package rocketmq

import (
	"context"
	"math/rand/v2"
	"runtime"
	"slices"
	"strconv"
	"strings"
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
		s, stuck := newFakeServerWithBusyKey(t, messages), true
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

func TestBacklogIsReadWholeWhateverEachPullGives(t *testing.T) {
	for seed := range uint64(20) {
		synctest.Test(t, func(t *testing.T) {
			const messages = 3000
			s, random := newFakeServer(t, messages), rand.New(rand.NewPCG(seed, 0))
			s.perPull = func(int) int {
				if random.Uint64N(40) < seed {
					return 1 + random.IntN(64)
				}
				return 32
			}
			r := s.consume(s.sourceConfig(), nil)
			r.wantHandled(0, messages)
			r.stop()
		})
	}
}

func TestMessageThatDoesNotWakeAHeldPullIsFoundSoon(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 0)
		r := s.consume(s.sourceConfig(), nil)
		s.with(func() { s.bodies = []string{"late"} })
		time.Sleep(200 * time.Millisecond)
		r.wantHandled(0, 1)
		r.stop()
	})
}

func TestCopiesOfWhatPrecedesTheLeaseAreDropped(t *testing.T) {
	const batch = 100
	for _, saved := range []int{0, 1, batch - 1, batch, batch + 7} {
		synctest.Test(t, func(t *testing.T) {
			s := newFakeServer(t, 0)
			s.saved, s.properties = saved, map[int]string{}
			for offset := range 2 * batch {
				id := strconv.Itoa(offset % batch)
				s.bodies = append(s.bodies, id)
				s.properties[offset] = "EVENKEEL_BORN=0;UNIQ_KEY=" + id + strings.Repeat(";EVENKEEL_AGAIN=1", offset/batch)
			}
			r := s.consume(s.sourceConfig(), nil)
			r.stop()
			r.wantHandled(int64(saved), batch)
			if got := s.savedOffset(); got != 2*batch {
				t.Errorf("saved %d, want %d", got, 2*batch)
			}
		})
	}
}

func TestPanicInKeyHoldsTheQueueThere(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 5)
		cfg := s.sourceConfig()
		cfg.Key = func(msg orderly.Message) []byte {
			if msg.Origin.Offset == 3 {
				panic("bad key")
			}
			return nil
		}
		r := s.consume(cfg, nil)
		time.Sleep(time.Minute)
		r.stop()
		r.wantHandled(0, 3)
		s.wantLogged("panicked at offset 3: bad key")
		if got := s.savedOffset(); got != 3 {
			t.Errorf("saved %d, want 3", got)
		}
	})
}

func TestOneShortPullDoesNotShortenTheRest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const messages = 3200
		s := newFakeServer(t, messages)
		s.perPull = func(offset int) int { return 1 + 31*min(offset, 1) } // as if the first message were large
		r := s.consume(s.sourceConfig(), nil)
		r.wantHandled(0, messages)
		r.stop()
		if pulls := len(s.seen(fakePull)); pulls > messages/32*5/4 {
			t.Errorf("%d messages took %d pulls", messages, pulls)
		}
	})
}
