package dedup_test

import (
	"context"
	"maps"
	"slices"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/evenkeel/evenkeel/core/dedup"
)

// design is a way to thin out events: it is told of changes, and asked once a second what to push.
type design struct {
	change func(key string)
	push   func() string
}

func withQueue(t *testing.T) design {
	q, pushes := newQueue[string, int](t, dedup.Config{Pace: sec}), make(chan string, 1000)
	running := false
	return design{
		change: func(key string) { add(t, q, key, 0) },
		push: func() string {
			if !running {
				running = true
				run(t, q, func(_ context.Context, key string, _ int) error { pushes <- key; return nil })
			}
			key := <-pushes
			time.Sleep(ms)
			return key
		},
	}
}

// dropIfNewer is the first tempting fix: skip an event when a newer one of its key is queued.
func dropIfNewer(*testing.T) design {
	var events []string
	return design{
		change: func(key string) { events = append(events, key) },
		push: func() (key string) {
			for key == "" || slices.Contains(events, key) {
				key, events = events[0], events[1:]
			}
			return key
		},
	}
}

// groupByKey is the second: collect the events per key, and go through the groups.
func groupByKey(*testing.T) design {
	groups := map[string]int{}
	var round []string
	return design{
		change: func(key string) { groups[key]++ },
		push: func() (key string) {
			if len(round) == 0 {
				round = slices.Sorted(maps.Keys(groups))
			}
			key, round = round[0], round[1:]
			delete(groups, key)
			return key
		},
	}
}

func servesAKeyThatNeverStops(d design) bool {
	d.change("backlog")
	for i := range 100 {
		d.change("calm" + strconv.Itoa(i))
		d.change("flapper")
		if d.push() == "flapper" {
			return true
		}
	}
	return false
}

func tellsTheFirstChangedFirst(d design) bool {
	for _, key := range []string{"c", "a", "b", "a"} {
		d.change(key)
	}
	return d.push() == "c"
}

func TestTheQueuePassesWhereTheTemptingFixesFail(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		equal(t, "the queue serves a flapper", servesAKeyThatNeverStops(withQueue(t)), true)
		equal(t, "dropping serves a flapper", servesAKeyThatNeverStops(dropIfNewer(t)), false)
		equal(t, "the queue keeps the order", tellsTheFirstChangedFirst(withQueue(t)), true)
		equal(t, "grouping keeps the order", tellsTheFirstChangedFirst(groupByKey(t)), false)
	})
}
