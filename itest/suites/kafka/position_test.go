//go:build containers

package kafka_test

import (
	"context"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"

	"github.com/evenkeel/evenkeel/itest"
	"github.com/evenkeel/evenkeel/orderly"
)

func (t *trial) expectError(text string) {
	t.Helper()
	t.await("an error about "+text, func() bool { return regexp.MustCompile("level=ERROR.*" + text).MatchString(t.logged()) })
}

// commit stores an offset for partition 0 as a tool would, by the topic's name.
func (t *trial) commit(offset int64, metadata string) {
	req := kmsg.NewPtrOffsetCommitRequest()
	req.Group = t.topic
	req.Topics = []kmsg.OffsetCommitRequestTopic{{Topic: t.topic, Partitions: []kmsg.OffsetCommitRequestTopicPartition{
		{Offset: offset, LeaderEpoch: -1, Metadata: &metadata},
	}}}
	resp, err := req.RequestWith(t.ctx, t.peer(kgo.MaxVersions(kversion.V3_0_0())))
	t.must(err)
	t.must(kerr.ErrorForCode(resp.Topics[0].Partitions[0].ErrorCode))
}

// In each case the new topic has grown past the old position before the member gets to look.
func TestRecreatedTopicIsReadFromItsOldestMessage(tt *testing.T) {
	old, fresh := counted("old", 20), counted("new", 50)
	tt.Run("pause", func(tt *testing.T) {
		t := newTrial(tt, itest.KafkaTopic{})
		t.send(old...)
		cfg, network := t.sourceConfig(), t.network()
		cfg.Dial, cfg.SessionTimeout = network.Dial, trialTimeout
		t.start(cfg, t.keep)
		t.expect(old...)
		heal := network.Blackhole()
		t.recreateTopic(1)
		t.send(fresh...)
		heal()
		t.expect(slices.Concat(old, fresh)...)
		t.expectError("deleted")
	})
	tt.Run("backlog", func(tt *testing.T) {
		t := newTrial(tt, itest.KafkaTopic{})
		t.send(old...)
		cfg := t.sourceConfig()
		var recreated, begun atomic.Bool
		t.start(cfg, func(ctx context.Context, m orderly.Message) error {
			for begun.Store(true); !recreated.Load() && ctx.Err() == nil; {
				time.Sleep(10 * time.Millisecond)
			}
			if strings.HasPrefix(string(m.Value), "old") {
				return nil
			}
			return t.keep(ctx, m)
		})
		t.await("the handler", begun.Load)
		t.recreateTopic(1)
		t.send(fresh...)
		recreated.Store(true)
		t.expect(fresh...)
		t.expectError("deleted")
	})
	tt.Run("late-commit", func(tt *testing.T) {
		t := newTrial(tt, itest.KafkaTopic{})
		cfg := t.sourceConfig()
		t.send(old...)
		_, stop := t.start(cfg, t.keep)
		t.expect(old...)
		stop()
		offset, metadata := t.committed()
		t.recreateTopic(1)
		t.send(fresh...)
		t.await("the broker to forget the old offset", func() bool {
			resp, err := (&kmsg.OffsetFetchRequest{Group: t.topic}).RequestWith(t.ctx, t.peer(kgo.MaxVersions(kversion.V3_0_0())))
			return err == nil && len(resp.Topics) == 0
		})
		t.commit(offset, metadata)
		cfg.Start = orderly.StartNewest()
		t.start(cfg, t.keep)
		t.expect(slices.Concat(old, fresh)...)
		t.expectError("deleted and created again")
	})
}

func TestDeletedTopicLeavesTheOthersRunning(tt *testing.T) {
	t := newTrial(tt, itest.KafkaTopic{})
	other := itest.KafkaTopic{Name: t.topic + "-other", Partitions: 3}
	t.must(cluster.CreateTopic(t.ctx, other))
	cfg := t.sourceConfig()
	cfg.Topics, cfg.Start = append(cfg.Topics, other.Name), orderly.StartNewest()
	monitor, _ := t.start(cfg, t.keep)
	t.awaitShares(4, monitor)
	t.deleteTopic(other.Name)
	t.expectError("has been deleted")
	t.awaitShares(1, monitor)
	t.send("still here")
	t.expect("still here")

	other.Partitions = 2
	t.must(cluster.CreateTopic(t.ctx, other))
	t.write(other.Name, 1, "back")
	t.expect("still here", "back")
	t.awaitShares(3, monitor)
}

func TestStartNewestIsSavedAtOnceAndSparesLaterPartitions(tt *testing.T) {
	t := newTrial(tt, itest.KafkaTopic{Partitions: 2})
	t.write(t.topic, 0, "old")
	t.write(t.topic, 1, "old")
	cfg := t.sourceConfig()
	cfg.Start = orderly.StartNewest()
	monitor, stop := t.start(cfg, t.keep)
	t.awaitShares(2, monitor)
	if offset, _ := t.committed(); offset != 1 || !strings.Contains(t.logged(), "passed_over=1") {
		t.Errorf("committed %d\n%s", offset, t.logged())
	}
	stop()

	t.growTopic(3)
	later := itest.KafkaTopic{Name: t.topic + "-later"}
	t.must(cluster.CreateTopic(t.ctx, later))
	t.write(t.topic, 1, "new")
	t.write(t.topic, 2, "new")
	t.write(later.Name, 0, "new")
	cfg.Topics = append(cfg.Topics, later.Name)
	t.start(cfg, t.keep)
	t.expect("new", "new", "new")
}

func TestStartAt(tt *testing.T) {
	for name, c := range map[string]struct {
		age  time.Duration
		want []string
	}{"between": {90 * time.Minute, []string{"1", "now"}}, "before": {24 * time.Hour, []string{"2", "1", "now"}}, "after": {time.Minute, []string{"now"}}} {
		tt.Run(name, func(tt *testing.T) {
			t := newTrial(tt, itest.KafkaTopic{})
			now := time.Now()
			t.must(t.peer().ProduceSync(t.ctx, &kgo.Record{Value: []byte("2"), Timestamp: now.Add(-2 * time.Hour)},
				&kgo.Record{Value: []byte("1"), Timestamp: now.Add(-time.Hour)}).FirstErr())
			cfg := t.sourceConfig()
			cfg.Start = orderly.StartAt(now.Add(-c.age))
			monitor, _ := t.start(cfg, t.keep)
			t.awaitShares(1, monitor)
			t.must(t.peer().ProduceSync(t.ctx, kgo.StringRecord("now")).FirstErr())
			t.expect(c.want...)
		})
	}
}

func TestTopicPatternReadsLaterTopicsWhole(tt *testing.T) {
	t := newTrial(tt, itest.KafkaTopic{})
	t.send("old")
	cfg := t.sourceConfig()
	cfg.Topics, cfg.TopicPattern, cfg.Start = nil, regexp.MustCompile("^"+t.topic+"(-later)?$"), orderly.StartNewest()
	monitor, _ := t.start(cfg, t.keep)
	t.awaitShares(1, monitor)
	for _, suffix := range []string{"-unmatched", "-later"} {
		t.must(cluster.CreateTopic(t.ctx, itest.KafkaTopic{Name: t.topic + suffix}))
		t.write(t.topic+suffix, 0, suffix)
	}
	t.expect("-later")
	t.awaitShares(2, monitor)
}
