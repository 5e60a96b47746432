package main

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestAMinuteOfFlapping(t *testing.T) {
	// The second length ends the flapping applications in the other state.
	for _, length := range []time.Duration{time.Minute, time.Minute - tick} {
		synctest.Test(t, func(t *testing.T) {
			var out strings.Builder
			o, err := play(t.Context(), &out, length)
			if err != nil {
				t.Fatal(err)
			}
			t.Log("\n" + out.String())
			if o.timesFewer < 50 || o.rightStates != apps || o.calmChanges != 60 || o.calmPushes != 60 || o.slowestCalm != 0 {
				t.Errorf("got %+v; want 50x fewer pushes, every state right, and 60 calm changes pushed at once", o)
			}
		})
	}
}
