package growth_test

import (
	"errors"
	"testing"
	"time"

	"github.com/evenkeel/evenkeel/orderly/driver"
	"github.com/evenkeel/evenkeel/orderly/internal/growth"
)

func TestQueueSaysThatItWaitsAsItsSignsLapse(t *testing.T) {
	tracker := growth.NewTracker(driver.Queue{Topic: "t"}, growth.Routing{Read: true, Checked: true, Count: 4, At: 1})
	hold := tracker.Meet(7, growth.Mark{Kind: growth.Steady, Count: 6, Clock: 30, At: 3600}, new(growth.Passed), time.Now)
	if routing := tracker.Routing(7); hold == nil || routing.Lower != 0 || !routing.Held {
		t.Errorf("hold %v, routing %+v", hold, routing)
	}
}

func TestWaitForQueuesOutOfSightEnds(t *testing.T) {
	finished := func(broker string, id int) driver.Peer {
		return driver.Peer{Queue: driver.Queue{Topic: "t", Broker: broker, ID: id}, Oldest: 9, End: 9}
	}
	for wait, peers := range map[time.Duration][]driver.Peer{
		0:                        {finished("a", 0), finished("a", 1), finished("b", 0), finished("b", 1)},
		growth.MissingQueuesWait: {finished("a", 0), finished("b", 0)},
		growth.MissingBrokerWait: {finished("a", 0), finished("a", 1)},
	} {
		tracker, view, start := growth.NewTracker(peers[0].Queue, growth.Routing{}), growth.NewView("t", peers, true), time.Now()
		meet := func(clock int64) *growth.Hold {
			return tracker.Meet(clock, growth.Mark{Kind: growth.Declared, Count: 4, Brokers: 2, Clock: clock, At: 1}, new(growth.Passed), time.Now)
		}
		first := meet(5)
		for _, after := range []time.Duration{0, max(wait-1, 0), wait} {
			ended, _, err := first.Judge(view, start.Add(after))
			if ended != (after == wait) || errors.Is(err, growth.ErrHidden) == ended {
				t.Errorf("after %v of %v: ended %v, %v", after, wait, ended, err)
			}
		}
		if ended, _, err := meet(6).Judge(view, start.Add(wait)); !ended {
			t.Errorf("a later Producer's mark waits %v again: %v", wait, err)
		}
	}
}
