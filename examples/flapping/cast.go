package main

import (
	"context"
	"fmt"
	"sync"
	"time"
)

const (
	apps     = 1000
	flapping = 20
	tick     = 100 * time.Millisecond // between two flips of a flapping application
	calmGap  = time.Second            // between two changes among the others
	rowGap   = 5 * time.Second        // between two rows of the timeline
)

// report is the result of a health check that differs from the one before.
type report struct {
	down bool
	calm bool
	at   time.Time
}

func appName(i int) string { return fmt.Sprintf("app-%03d", i) }

// agent checks the applications' health, and tells the controllers of each change. All start up.
type agent struct {
	tell        func(app string, r report) error
	down        [apps]bool
	calmChanges int
}

func newAgent(tell func(string, report) error) *agent { return &agent{tell: tell} }

func (a *agent) flip(i int) error {
	a.down[i] = !a.down[i]
	return a.tell(appName(i), report{down: a.down[i], calm: i >= flapping, at: time.Now()})
}

func (a *agent) run(ctx context.Context, length time.Duration, row func(label string)) error {
	start := time.Now()
	for at := time.Duration(0); at < length && ctx.Err() == nil; {
		for i := range flapping {
			if err := a.flip(i); err != nil {
				return err
			}
		}
		if at%calmGap == 0 {
			if err := a.flip(flapping + a.calmChanges%(apps-flapping)); err != nil {
				return err
			}
			a.calmChanges++
		}
		at += tick
		time.Sleep(at - time.Since(start))
		if at%rowGap == 0 {
			row(at.String())
		}
	}
	return nil
}

// router takes pushes, and counts them.
type router struct {
	mu          sync.Mutex
	down        map[string]bool
	pushes      int
	calmPushes  int
	slowestCalm time.Duration
}

func newRouter() *router { return &router{down: map[string]bool{}} }

func (r *router) push(_ context.Context, app string, state report) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.down[app] = state.down
	r.pushes++
	if state.calm {
		r.calmPushes++
		r.slowestCalm = max(r.slowestCalm, time.Since(state.at))
	}
	return nil
}

func (r *router) count() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.pushes
}
