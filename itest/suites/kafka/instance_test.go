//go:build containers

package kafka_test

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/itest"
	"github.com/evenkeel/evenkeel/orderly"
)

func TestInstanceThatIsKilledDuringADrainLeavesNoPartitionUnread(tt *testing.T) {
	t := newTrial(tt, itest.KafkaTopic{Partitions: 2})
	t.write(t.topic, 0, "a")
	t.write(t.topic, 1, "b")
	static, network := t.sourceConfig(), t.network()
	static.InstanceID, static.SessionTimeout = "pod-0", never
	doomed := static
	doomed.Dial = network.Dial
	var draining atomic.Bool
	killed := make(chan struct{})
	t.startDoomed(doomed, func(ctx context.Context, msg orderly.Message) error {
		_ = t.keep(ctx, msg)
		<-orderly.Draining(ctx)
		draining.Store(true)
		select {
		case <-killed:
		case <-ctx.Done():
		}
		return context.Canceled
	})
	t.await("both handlers", func() bool { return len(t.kept()) == 2 })
	other, _ := t.start(t.sourceConfig(), t.keep)
	t.await("a drain", draining.Load)

	network.Refuse()
	close(killed)
	restarted, _ := t.start(static, t.keep)
	t.awaitShares(1, restarted, other)
}

func TestInstanceReadsPartitionsThatWereAddedWhileItWasAway(tt *testing.T) {
	t := newTrial(tt, itest.KafkaTopic{Partitions: 1})
	static := t.sourceConfig()
	static.InstanceID, static.SessionTimeout = "pod-0", never
	first, stop := t.start(static, t.keep)
	t.awaitShares(1, first)
	stop()

	t.growTopic(2)
	restarted, _ := t.start(static, t.keep)
	t.awaitShares(2, restarted)
}

func TestInstanceResumesWithNoRebalance(tt *testing.T) {
	for _, role := range []string{"leader", "follower"} {
		tt.Run(role, func(tt *testing.T) {
			t := newTrial(tt, itest.KafkaTopic{Partitions: 4})
			var joins atomic.Int64
			static, other, network := t.sourceConfig(), t.sourceConfig(), t.network()
			static.InstanceID, static.SessionTimeout = "pod-0", never
			other.Dial = countRequests(kmsg.JoinGroup, &joins)
			var first, second *orderly.Monitor
			starts := []func(){
				func() { doomed := static; doomed.Dial = network.Dial; first = t.startDoomed(doomed, t.keep) },
				func() { second, _ = t.start(other, t.keep) },
			}
			if role == "follower" {
				slices.Reverse(starts)
			}
			for i, start := range starts {
				start()
				t.awaitGroup(i + 1)
			}
			t.awaitShares(2, first, second)
			before, joinsBefore := owned(first), joins.Load()

			network.Refuse()
			killed := time.Now()
			restarted, _ := t.start(static, t.keep)
			t.awaitShares(2, restarted)
			t.Logf("resumed after %v", time.Since(killed))
			t.write(t.topic, int32(before[0]), "after")
			t.expect("after")
			if t.awaitGroup(2); !slices.Equal(owned(restarted), before) || joins.Load() != joinsBefore {
				t.Errorf("%v became %v, and the other member joined %d more times", before, owned(restarted), joins.Load()-joinsBefore)
			}
		})
	}
}

func TestSecondInstanceOfOneNameEndsTheFirst(tt *testing.T) {
	t := newTrial(tt, itest.KafkaTopic{})
	cfg, monitor, result := t.sourceConfig(), new(orderly.Monitor), make(chan error, 1)
	cfg.InstanceID = "pod-0"
	go func() { result <- t.consume(t.ctx, cfg, monitor, t.keep) }()
	t.awaitShares(1, monitor)
	t.start(cfg, t.keep)
	if err := <-result; !errors.Is(err, kafkago.FencedInstanceID) {
		t.Errorf("got %v", err)
	}
}
