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

func TestNextOwnerNoticesReplacedMessages(t *testing.T) {
	for _, from := range []int{0, 933} {
		synctest.Test(t, func(t *testing.T) {
			s := newFakeServer(t, 1000)
			s.consume(s.sourceConfig(), nil).stop()
			s.replace(from, 1500, "")
			r, wantNew := s.consumeNew(s.sourceConfig())
			r.stop()
			wantNew(from, 1500)
			s.wantLogged("going back")
			if len(r.handled) > 1500-from+61 { // a message a second, and a minute's slack
				t.Errorf("%d messages were handled", len(r.handled))
			}
			r = s.consume(s.sourceConfig(), nil)
			r.stop()
			r.wantHandled(0, 0)
		})
	}
}

func TestCheckpointFarBehindAnotherClientsOffsetStillHolds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 10)
		s.consume(s.sourceConfig(), nil).stop()
		if want := strconv.Itoa(9000<<20 + 9); s.checkpoint != want {
			t.Errorf("the checkpoint is %s, want %s", s.checkpoint, want)
		}
		const far = 3 << 19
		s.with(func() { s.bodies, s.saved = make([]string, far+2), far })
		r := s.consume(s.sourceConfig(), nil)
		r.stop()
		r.wantHandled(far, far+2)
	})
}

func TestNextOwnerNoticesReplacedMessagesThatTheFilterHadPassed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 200)
		s.properties = map[int]string{5: "TAGS=paid"}
		cfg := s.sourceConfig()
		cfg.Tags = map[string]string{fakeTopic: "paid"}
		s.consume(cfg, nil).stop()
		s.replace(150, 210, "paid")
		r, wantNew := s.consumeNew(cfg)
		r.stop()
		wantNew(150, 210)
	})
}

func TestStuckKeyIsNotReadAgainFromANewTopic(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const messages = 2000
		s, stuck := newFakeServerWithBusyKey(t, messages), true
		var got []int64
		r := s.consumeWith(s.sourceConfig(), orderly.ConsumerConfig{Buffer: 64, Workers: 4, MaxAhead: 500}, func(_ context.Context, msg orderly.Message) (err error) {
			s.with(func() {
				if string(msg.Key) == "0" && stuck {
					err = context.DeadlineExceeded
				} else if string(msg.Key) == "0" && string(msg.Value) == "new" {
					got = append(got, msg.Origin.Offset)
				}
			})
			return err
		})
		time.Sleep(time.Minute)
		s.replace(0, messages, "")
		s.with(func() { stuck = false })
		time.Sleep(time.Minute)
		r.stop()
		if len(got) != messages/2 || !slices.IsSorted(got) {
			t.Errorf("the key got %d new messages, of which the first were %v", len(got), got[:min(len(got), 5)])
		}
	})
}
