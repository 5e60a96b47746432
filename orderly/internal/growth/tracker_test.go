package growth_test

import (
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
