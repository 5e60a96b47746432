package orderly_test

import (
	"context"
	"testing"
	"time"

	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// lateQueue is a source that cannot read one queue at first.
type lateQueue struct {
	driver.Source
	id    int
	until time.Time
}

func (s lateQueue) Run(ctx context.Context, host driver.Host) error {
	serve := host.Serve
	host.Serve = func(lease driver.Lease) {
		if lease.Queue.ID == s.id {
			select {
			case <-time.After(time.Until(s.until)):
			case <-ctx.Done():
			}
		}
		serve(lease)
	}
	return s.Source.Run(ctx, host)
}

func TestKeyStuckInAnAddedQueueHoldsUpNoOldQueue(t *testing.T) {
	growthTest(t, 4, func(t *testing.T, g *growingTopic) {
		stop := g.consume()
		g.sendOnce()
		pass(time.Second)
		equal(t, "stop", stop(), nil)
		g.count.Store(5)
		pass(10 * time.Minute)
		g.stick(4, true)
		g.sendOnce()

		// Queue 4 meets its first mark when the others wait for it already, and has no reason to wait itself.
		start(t, lateQueue{g, 4, time.Now().Add(time.Second)}, g.config(orderly.ConsumerConfig{}), g.handle)
		pass(time.Minute)
		equal(t, "keys behind", g.behind(), "[4]")
		g.unstick(4)
	})
}

func TestKeyStuckLongAfterGrowthHoldsUpNoQuietQueue(t *testing.T) {
	growthTest(t, 4, func(t *testing.T, g *growingTopic) {
		g.consume()
		g.sendOnce()
		g.count.Store(6)
		busy := []int{0, 1, 2, 4, 5}
		for range 2 {
			g.sendOnce(busy...)
			pass(time.Hour)
		}
		p := g.producer(0)
		g.stick(0, true)
		g.send(p, busy...)
		pass(time.Minute)
		g.send(p, 3)
		pass(time.Minute)
		equal(t, "keys behind", g.behind(), "[0]")
		g.unstick(0)
	})
}

func TestNewGroupWaitsForAnOldQueueThatIsLongOutOfReach(t *testing.T) {
	growthTest(t, 1, func(t *testing.T, g *growingTopic) {
		g.sendOnce()
		g.count.Store(2)
		pass(time.Hour)
		g.sendOnce()
		start(t, lateQueue{g, 0, time.Now().Add(10 * time.Minute)}, g.config(orderly.ConsumerConfig{}), g.handle)
		pass(time.Minute)
		contains(t, g.holds(), "t/0")
		pass(time.Hour)
		equal(t, "keys behind", g.behind(), "[]")
	})
}

// recreatedTopic is a source whose topic is replaced by another of the same name.
type recreatedTopic struct {
	old, next driver.Source
	deleted   context.Context
}

func (s recreatedTopic) Run(ctx context.Context, host driver.Host) error {
	if err := s.old.Run(s.deleted, host); err != nil {
		return err
	}
	return s.next.Run(ctx, host)
}

func TestWhatWasLearntOfADeletedTopicSkipsNoWait(t *testing.T) {
	growthTest(t, 4, func(t *testing.T, g *growingTopic) {
		old := newGrowingTopic(t, 5)
		old.sendOnce(0, 1, 2, 3)
		old.sendOnce()
		g.sendOnce(4)
		g.count.Store(5)
		g.sendOnce(4)

		next := lateQueue{g, 0, time.Now().Add(2 * time.Minute)}
		deleted, deleteOld := context.WithCancel(t.Context())
		start(t, recreatedTopic{old, next, deleted}, g.config(orderly.ConsumerConfig{}), func(ctx context.Context, msg orderly.Message) error {
			if deleted.Err() == nil {
				return old.handle(ctx, msg)
			}
			return g.handle(ctx, msg)
		})
		pass(time.Minute)
		equal(t, "keys behind in the old topic", old.behind(), "[]")
		deleteOld()
		pass(30 * time.Second)
		contains(t, g.holds(), "t/0")
		pass(time.Minute)
		equal(t, "keys behind", g.behind(), "[]")
	})
}
