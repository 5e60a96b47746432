package flow

import (
	"testing"
	"time"
)

func TestOneOddCountDoesNotEndBeingAlone(t *testing.T) {
	lone, two := Count{Ready: 7, Consumers: 1}, Count{Ready: 7, Consumers: 2}
	for name, c := range map[string]struct {
		counts []Count
		alone  bool
	}{
		"a count that timed out":                 {[]Count{lone, {Doubtful: true}, {Doubtful: true}}, true},
		"a consumer of ours that has just ended": {[]Count{lone, two, lone, two}, true},
		"another consumer that has come":         {[]Count{lone, two, two}, false},
		"another consumer that was there first":  {[]Count{two}, false},
	} {
		w := Window[int]{consumers: []*Consumer{{Prefetch: 1}}}
		for _, count := range c.counts {
			w.Counted(count, time.Now(), time.Millisecond)
		}
		if w.count.alone != c.alone || w.count.ready != 7 {
			t.Errorf("%s: alone is %t, with %d messages ready", name, w.count.alone, w.count.ready)
		}
	}
}
