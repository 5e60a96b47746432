//go:build containers

package kafka_test

import (
	"context"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/itest"
	"github.com/evenkeel/evenkeel/orderly"
)

func TestInstanceThatIsKilledDuringADrainLeavesNoPartitionUnread(tt *testing.T) {
	t := newTrial(tt, itest.KafkaTopic{Partitions: 2})
	t.write(t.topic, 0, "a")
	t.write(t.topic, 1, "b")
	static, network := t.sourceConfig(), t.network()
	static.InstanceID, static.SessionTimeout = "pod-0", 20*time.Minute
	doomed := static
	doomed.Dial = network.Dial
	draining, killed := make(chan struct{}, 2), make(chan struct{})
	t.startDoomed(doomed, func(ctx context.Context, msg orderly.Message) error {
		_ = t.keep(ctx, msg)
		<-orderly.Draining(ctx)
		draining <- struct{}{}
		select {
		case <-killed:
		case <-ctx.Done():
		}
		return context.Canceled
	})
	t.await("both handlers", func() bool { return len(t.kept()) == 2 })
	other, _ := t.start(t.sourceConfig(), t.keep)
	t.await("a drain", func() bool { return len(draining) > 0 })

	network.Refuse()
	close(killed)
	restarted, _ := t.start(static, t.keep)
	t.awaitShares(1, restarted, other)
}

func TestInstanceReadsPartitionsThatWereAddedWhileItWasAway(tt *testing.T) {
	t := newTrial(tt, itest.KafkaTopic{Partitions: 1})
	static := t.sourceConfig()
	static.InstanceID, static.SessionTimeout = "pod-0", 20*time.Minute
	first, stop := t.start(static, t.keep)
	t.awaitShares(1, first)
	stop()

	t.growTopic(2)
	client := t.peer()
	t.await("the new partition", func() bool {
		resp, err := (&kmsg.MetadataRequest{Topics: []kmsg.MetadataRequestTopic{{Topic: &t.topic}}}).RequestWith(t.ctx, client)
		t.must(err)
		return len(resp.Topics[0].Partitions) == 2
	})
	restarted, _ := t.start(static, t.keep)
	t.awaitShares(2, restarted)
}
