//go:build containers

package kafka_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/core/allocate"
	"github.com/evenkeel/evenkeel/itest"
	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/orderly"
)

const (
	loadMembers, loadPartitions = 3, 9
	loadTick                    = 200 * time.Millisecond
	// A member has two workers, so it handles 8 messages in a tick.
	loadWork = 50 * time.Millisecond

	loadRebalance = "loads have stayed uneven"
)

// loadTrial is a settled group that runs ByLoad.
type loadTrial struct {
	*trial
	monitors [loadMembers]orderly.Monitor
	stop     [loadMembers]func()
	static   bool // members have instance ids
	checker  ordercheck.Checker
	sender   *kgo.Client
}

func newLoadTrial(t *testing.T, static bool) *loadTrial {
	tr := &loadTrial{trial: newTrial(t, itest.KafkaTopic{Partitions: loadPartitions}), static: static}
	tr.sender = tr.peer(kgo.RecordPartitioner(kgo.ManualPartitioner()))
	for member := range loadMembers {
		tr.join(member)
	}
	tr.awaitEven()
	return tr
}

func (t *loadTrial) join(member int) {
	cfg := t.sourceConfig()
	if cfg.Strategy = allocate.ByLoad(); t.static {
		cfg.InstanceID = fmt.Sprint("pod-", member)
	}
	source, err := kafka.NewSource(cfg)
	t.must(err)
	result := make(chan error, 1)
	go func() {
		result <- orderly.Consume(t.ctx, source, func(_ context.Context, m orderly.Message) error {
			defer t.checker.Begin(member, m.Key, ordercheck.Seq(m.Value)).End(true)
			time.Sleep(loadWork)
			return nil
		}, orderly.ConsumerConfig{Workers: 2, Logger: t.logger(), Monitor: &t.monitors[member]})
	}()
	t.stop[member] = sync.OnceFunc(func() {
		if err := errors.Join(source.Close(), <-result); err != nil {
			t.Error(err)
		}
	})
	t.Cleanup(t.stop[member])
}

func (t *loadTrial) awaitEven() {
	t.await("an even group", func() bool {
		return len(t.owners()) == loadPartitions && len(t.owned(0)) == 3 && len(t.owned(1)) == 3 && len(t.owned(2)) == 3
	})
}

func (t *loadTrial) owned(member int) (partitions []int) {
	for _, state := range t.monitors[member].Snapshot() {
		partitions = append(partitions, state.Queue.ID)
	}
	return partitions
}

func (t *loadTrial) owners() map[int]int {
	owners := map[int]int{}
	for member := range loadMembers {
		for _, partition := range t.owned(member) {
			owners[partition] = member
		}
	}
	return owners
}

// offer sends, in each tick until done, the given number of messages to each hot partition and one to the others.
func (t *loadTrial) offer(hot []int, messages int, done func() bool) {
	for tick := time.Tick(loadTick); !done(); <-tick {
		var records []*kgo.Record
		for partition := range loadPartitions {
			for n := 0; n == 0 || n < messages && slices.Contains(hot, partition); n++ {
				key := fmt.Append(nil, partition, "-", n)
				records = append(records, &kgo.Record{Partition: int32(partition), Key: key, Value: ordercheck.Stamp(t.checker.Next(key), 8)})
			}
		}
		t.must(t.sender.ProduceSync(t.ctx, records...).FirstErr())
	}
}

func lasting(d time.Duration) func() bool {
	end := time.Now().Add(d)
	return func() bool { return time.Now().After(end) }
}

// ticks ends an offer after n ticks, however long a slow machine makes them.
func ticks(n int) func() bool {
	return func() bool {
		n--
		return n < 0
	}
}

func (t *loadTrial) finish() {
	t.must(t.checker.Wait(t.ctx))
	t.must(t.checker.Report().Err())
}

func TestByLoadPartsHotPartitions(t *testing.T) { partHotPartitions(newLoadTrial(t, false)) }

// Members with instance ids come back without a rebalance, so the leader has made no plan.
func TestByLoadGoesOnAfterARollingRestart(t *testing.T) {
	tr := newLoadTrial(t, true)
	for member := range loadMembers {
		tr.stop[member]()
		tr.join(member)
		tr.awaitEven()
	}
	partHotPartitions(tr)
}

func partHotPartitions(tr *loadTrial) {
	hot := tr.owned(1)
	tr.offer(hot, 5, func() bool {
		owners, distinct := tr.owners(), map[int]bool{}
		for _, partition := range hot {
			distinct[owners[partition]] = true
		}
		return len(owners) == loadPartitions && len(distinct) == len(hot)
	})
	if !strings.Contains(tr.logged(), map[bool]string{false: loadRebalance, true: "to learn the plan"}[tr.static]) {
		tr.Errorf("the rebalance was not logged:\n%s", tr.logged())
	}
	tr.finish()
}

func TestByLoadSitsOutASpike(t *testing.T) {
	tr := newLoadTrial(t, false)
	before := tr.owners()
	tr.offer(nil, 0, ticks(40))
	tr.offer(tr.owned(1), 4, lasting(3*time.Second))
	tr.offer(nil, 0, ticks(90))
	if after := tr.owners(); !maps.Equal(before, after) || strings.Contains(tr.logged(), loadRebalance) {
		t.Errorf("the owners went from %v to %v:\n%s", before, after, tr.logged())
	}
	tr.finish()
}
