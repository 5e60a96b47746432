//go:build containers

package kafka_test

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/core/allocate"
	"github.com/evenkeel/evenkeel/itest"
	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/orderly"
)

// activity counts what is handled in each of 12 partitions, and notes the longest pause.
type activity struct {
	mu      sync.Mutex
	handled [12]int
	last    [12]time.Time
	pause   [12]time.Duration
}

func (a *activity) watch(handle orderly.Handler) orderly.Handler {
	return func(ctx context.Context, m orderly.Message) error {
		a.mu.Lock()
		p := m.Origin.Queue
		if a.handled[p]++; !a.last[p].IsZero() {
			a.pause[p] = max(a.pause[p], time.Since(a.last[p]))
		}
		a.last[p] = time.Now()
		a.mu.Unlock()
		return handle(ctx, m)
	}
}

func (a *activity) reset() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.handled, a.pause = [12]int{}, [12]time.Duration{}
}

// flowing returns the partitions that have had at least n messages since the reset.
func (a *activity) flowing(n int) (partitions []int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for p, handled := range a.handled {
		if handled >= n {
			partitions = append(partitions, p)
		}
	}
	return partitions
}

func (a *activity) longestPause(partitions []int) (longest time.Duration) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, p := range partitions {
		longest = max(longest, a.pause[p])
	}
	return longest
}

// Every partition has a handler that does not return, so those that move cannot finish their drain.
func TestOnlyThePartitionsThatMovePause(tt *testing.T) {
	t := newTrial(tt, itest.KafkaTopic{Partitions: 12})
	var checker ordercheck.Checker
	var seen activity
	var blocked atomic.Int64
	slow, release := context.WithCancel(t.ctx)
	defer release()
	cfg := t.sourceConfig()
	cfg.RebalanceTimeout, t.drainTimeout = never, trialTimeout
	start := func(owner int) *orderly.Monitor {
		handle := seen.watch(checking(&checker, owner))
		monitor, _ := t.start(cfg, func(ctx context.Context, m orderly.Message) error {
			if string(m.Value) != "slow" {
				return handle(ctx, m)
			}
			blocked.Add(1)
			select {
			case <-slow.Done():
			case <-ctx.Done():
			}
			return ctx.Err()
		})
		return monitor
	}
	members := []*orderly.Monitor{start(0), start(1), start(2)}
	t.awaitShares(4, members...)
	stopTraffic := t.traffic(&checker)
	for p := range int32(12) {
		t.write(t.topic, p, "slow")
	}
	t.await("the slow handlers", func() bool { return blocked.Load() == 12 && len(seen.flowing(1)) == 12 })
	var before [][]int
	for _, member := range members {
		before = append(before, owned(member))
	}

	fourth := start(3)
	var staying []int
	t.await("three partitions to stop while nine go on", func() bool {
		seen.reset()
		t.await("traffic", func() bool { return len(seen.flowing(60)) >= 9 })
		staying = seen.flowing(1)
		return len(staying) == 9
	})
	release()
	t.awaitShares(3, append(members, fourth)...)
	for i, member := range members {
		for _, p := range owned(member) {
			if !slices.Contains(before[i], p) || !slices.Contains(staying, p) {
				t.Errorf("member %d went from %v to %v, and %v never paused", i, before[i], owned(member), staying)
			}
		}
	}
	t.Logf("the partitions that stayed paused for at most %v", seen.longestPause(staying))
	stopTraffic()
	t.must(checker.Wait(t.ctx))
	t.must(checker.Report().Err())
}

// The group is told to rebalance while it waits for the dead member, whose session lasts until the test ends it.
func TestCrashedMemberStopsOnlyItsOwnPartitions(tt *testing.T) {
	t := newTrial(tt, itest.KafkaTopic{Partitions: 12})
	var checker ordercheck.Checker
	var seen activity
	cfg, network := t.sourceConfig(), t.network()
	cfg.Strategy, cfg.SessionTimeout, cfg.RebalanceTimeout = allocate.Stable(), never, never
	var joins atomic.Int64
	watched, doomed := cfg, cfg
	watched.Dial = countRequests(kmsg.JoinGroup, &joins)
	doomed.Dial, doomed.ClientID = network.Dial, "doomed"
	survivor, _ := t.start(watched, seen.watch(checking(&checker, 0)))
	t.awaitShares(6, survivor, t.startDoomed(doomed, checking(&checker, 1)))
	stopTraffic := t.traffic(&checker)

	t.Cleanup(network.Refuse()) // so that the doomed member's stop need not wait out its last save
	joinsBefore := joins.Load()
	third, _ := t.start(cfg, checking(&checker, 2))
	t.await("the survivor to join the rebalance", func() bool { return joins.Load() > joinsBefore })
	saved := func() int64 { return survivor.Snapshot()[0].Saved }
	for range 4 {
		from := saved()
		seen.reset()
		t.await("the survivor's progress", func() bool { return len(seen.flowing(20)) >= 6 && saved() > from })
	}
	if n := len(third.Snapshot()); n > 0 {
		t.Errorf("the survivor went on only after the rebalance, which gave the third member %d partitions", n)
	}
	t.must(removeMember(t.ctx, t.peer(), t.topic, doomed.ClientID))
	t.awaitShares(6, survivor, third)
	stopTraffic()
	t.must(checker.Wait(t.ctx))
	t.must(checker.Report().Err(ordercheck.Repeated, ordercheck.Stale))
}
