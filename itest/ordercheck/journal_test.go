package ordercheck

import (
	"fmt"
	"testing"
)

// FuzzEvent checks that a line is read back, and that no part of one, as a killed writer leaves it, passes for whole.
func FuzzEvent(f *testing.F) {
	f.Add("key \". 1\n", 3, uint64(9))
	f.Fuzz(func(t *testing.T, key string, owner int, seq uint64) {
		line := fmt.Sprintf(eventFormat, Began, 1, owner, seq, key)
		if e, whole := parseEvent(line); !whole || e.Step != Began || e.Key != key || e.Owner != owner || e.Seq != seq {
			t.Errorf("%q gave %+v", line, e)
		}
		for cut := range min(len(line), 200) {
			if e, whole := parseEvent(line[:cut]); whole {
				t.Errorf("%q gave %+v", line[:cut], e)
			}
		}
	})
}
