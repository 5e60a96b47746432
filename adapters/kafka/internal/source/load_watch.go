package source

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/evenkeel/evenkeel/adapters/internal/load"
	"github.com/evenkeel/evenkeel/adapters/internal/membership"
	"github.com/evenkeel/evenkeel/core/allocate"
	"github.com/evenkeel/evenkeel/internal/kafka/client"
	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// lookPace, for each partition of the group, spaces out the leader's looks at a large group's commits.
const lookPace = 200 * time.Microsecond

// relearnAfter lets a restarted leader measure its partitions before it rebalances.
const relearnAfter = 4 * load.Interval

// loadWatch serves a strategy that reads loads. Every member measures its partitions. The leader also reads all loads
// from the group's commits, and rebalances when an imbalance lasts.
type loadWatch struct {
	member *member
	meters sync.Map // of *meter, by driver.Queue

	mu      sync.Mutex
	watch   load.Watch
	leading bool
	resumed time.Time // zero unless this member leads without knowing the plan
}

// Owned implements assign.Loads.
func (w *loadWatch) Owned(topic string, partition int) float64 {
	found, _ := w.meters.Load(driver.Queue{Topic: topic, ID: partition})
	m, ok := found.(*meter)
	if !ok {
		return 0
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.estimate.Lasting()
}

// Seen implements assign.Loads.
func (w *loadWatch) Seen() []allocate.Queue {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Clone(w.watch.Queues())
}

// Planned implements assign.Loads.
func (w *loadWatch) Planned(g allocate.Group) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.watch.Follow(w.member.cfg.Strategy, g)
	w.leading = len(g.Members) > 0
}

// Resumed implements assign.Loads.
func (w *loadWatch) Resumed() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.resumed = time.Now()
}

// joining ends this member's turn as leader.
func (w *loadWatch) joining() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.leading, w.resumed = false, time.Time{}
}

func (w *loadWatch) run() {
	m := w.member
	for every := load.Interval; ; {
		// Midway between the members' readings, if their clocks agree with ours.
		if !retry.Sleep(m.running, time.Until(time.Now().Add(every/2).Truncate(every).Add(every/2))) {
			return
		}
		w.mu.Lock()
		leading, resumed, queues := w.leading, w.resumed, len(w.watch.Queues())
		w.mu.Unlock()
		every = max(load.Interval, time.Duration(queues)*lookPace)
		if !resumed.IsZero() && time.Since(resumed) > relearnAfter {
			m.log.Info("kafka: rebalancing to learn the plan that this member has come back to lead")
			m.group.client.ForceRebalance()
		}
		if !leading {
			continue
		}
		if rebalance, err := membership.Guard(w.look); err != nil && m.running.Err() == nil {
			m.report("checking the group's load", err)
		} else if rebalance {
			m.log.Info("kafka: the members' loads have stayed uneven; rebalancing")
			m.group.client.ForceRebalance()
		}
	}
}

func (w *loadWatch) look() (rebalance bool, err error) {
	ctx, cancel := context.WithTimeout(w.member.running, client.Timeout)
	defer cancel()
	committed := map[driver.Queue]float64{}
	err = w.member.commits.fetch(ctx, nil, func(topic string, partition int32, s stored, _ error) {
		committed[driver.Queue{Topic: topic, ID: int(partition)}] = loadIn(s.Commit)
	})
	w.mu.Lock()
	defer w.mu.Unlock()
	if err != nil || !w.leading {
		return false, err
	}
	loads := make([]float64, len(w.watch.Queues()))
	for i, q := range w.watch.Queues() {
		loads[i] = committed[driver.Queue{Topic: q.Topic, ID: q.ID}]
	}
	return w.watch.Add(loads)
}
