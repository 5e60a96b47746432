package main

import (
	"fmt"
	"io"
	"strings"
	"time"
)

// timeline prints how many pushes each router got since the last row.
type timeline struct {
	out     io.Writer
	routers [2]*router
	printed [2]int
}

func newTimeline(out io.Writer, direct, damped *router) *timeline {
	fmt.Fprintf(out, "%d of %d applications flip every %v; one of the others changes every %v.\n\n", flapping, apps, tick, calmGap)
	fmt.Fprintf(out, "%6s  %-30s  %s\n", "until", "pushes without suppression", "pushes with damping")
	return &timeline{out: out, routers: [2]*router{direct, damped}}
}

func (t *timeline) print(label string) {
	const pushesPerMark = 50
	var bars [2]string
	for i, r := range t.routers {
		n := r.count() - t.printed[i]
		t.printed[i] += n
		bars[i] = fmt.Sprintf("%5d %s", n, strings.Repeat("#", (n+pushesPerMark/2)/pushesPerMark))
	}
	fmt.Fprintf(t.out, "%6s  %-30s  %s\n", label, bars[0], strings.TrimRight(bars[1], " "))
}

// outcome describes the damped router at the end.
type outcome struct {
	timesFewer              float64
	rightStates             int
	calmChanges, calmPushes int
	slowestCalm             time.Duration
}

func summarize(out io.Writer, checks *agent, direct, damped *router) outcome {
	o := outcome{
		timesFewer:  float64(direct.pushes) / float64(max(damped.pushes, 1)),
		calmChanges: checks.calmChanges, calmPushes: damped.calmPushes, slowestCalm: damped.slowestCalm,
	}
	for i, down := range checks.down {
		if damped.down[appName(i)] == down {
			o.rightStates++
		}
	}
	fmt.Fprintf(out, "\npushes: %d without suppression, %d with damping: %.0fx fewer\n", direct.pushes, damped.pushes, o.timesFewer)
	fmt.Fprintf(out, "final states right: %d of %d\n", o.rightStates, apps)
	fmt.Fprintf(out, "calm changes pushed: %d of %d, the slowest after %v\n", o.calmPushes, o.calmChanges, o.slowestCalm.Round(time.Microsecond))
	return o
}
