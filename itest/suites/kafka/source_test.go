//go:build containers

package kafka_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/itest"
	"github.com/evenkeel/evenkeel/itest/conformance"
	"github.com/evenkeel/evenkeel/itest/internal/harness"
	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/orderly"
)

func TestConformance(t *testing.T) {
	t.Parallel()
	h := harness.Kafka(cluster)
	h.Restart = nil // other tests share this broker; the fault suite restarts its own
	conformance.Run(t, h)
}

func TestMissingTopicBesideARealOneIsNamedAndNotCreated(tt *testing.T) {
	t := newTrial(tt, itest.KafkaTopic{})
	cfg := t.sourceConfig()
	cfg.Topics = append(cfg.Topics, t.topic+"-typo")
	for range 2 { // the broker creates topics on demand, so a second try would find it
		if err := t.consume(t.ctx, cfg, nil, t.keep); !strings.Contains(fmt.Sprint(err), t.topic+`-typo" does not exist`) {
			t.Fatalf("got %v", err)
		}
	}
}

func TestOnlyCommittedTransactionsAreHandled(tt *testing.T) {
	t := newTrial(tt, itest.KafkaTopic{})
	first, second := t.peer(kgo.TransactionalID(t.topic+"1")), t.peer(kgo.TransactionalID(t.topic+"2"))
	write := func(client *kgo.Client, value string) {
		t.must(client.BeginTransaction())
		t.must(client.ProduceSync(t.ctx, kgo.StringRecord(value+"1"), kgo.StringRecord(value+"2")).FirstErr())
	}
	write(first, "kept")
	t.must(first.EndTransaction(t.ctx, kgo.TryCommit))
	write(first, "aborted")
	write(second, "between") // inside the aborted one's range of offsets
	t.must(second.EndTransaction(t.ctx, kgo.TryCommit))
	t.must(first.EndTransaction(t.ctx, kgo.TryAbort))
	write(first, "last")
	t.must(first.EndTransaction(t.ctx, kgo.TryCommit))

	const end = 4*2 + 4 // records and markers
	monitor, stop := t.start(t.sourceConfig(), t.keep)
	t.await("the position to pass the last marker", func() bool {
		state := monitor.Snapshot()
		return len(state) == 1 && state[0].Saved == end
	})
	stop()
	t.expect("kept1", "kept2", "between1", "between2", "last1", "last2")
	if offset, _ := t.committed(); offset != end {
		t.Errorf("committed %d", offset)
	}
}

func TestDeletedMessagesAreLoggedAsAGap(tt *testing.T) {
	t := newTrial(tt, itest.KafkaTopic{})
	deleteBelow := func(offset int64) {
		req := kmsg.NewPtrDeleteRecordsRequest()
		req.Topics = []kmsg.DeleteRecordsRequestTopic{{Topic: t.topic, Partitions: []kmsg.DeleteRecordsRequestTopicPartition{{Offset: offset}}}}
		resp, err := req.RequestWith(t.ctx, t.peer())
		t.must(err)
		t.must(kerr.ErrorForCode(resp.Topics[0].Partitions[0].ErrorCode))
	}
	t.send("0", "1")
	deleteBelow(1)
	_, stop := t.start(t.sourceConfig(), t.keep)
	t.expect("1")
	stop()
	if strings.Contains(t.logged(), "level=ERROR") {
		t.Errorf("a new group has missed nothing:\n%s", t.logged())
	}

	t.send("2", "3", "4", "5")
	deleteBelow(4)
	t.start(t.sourceConfig(), t.keep)
	t.expect("1", "4", "5")
	if log := t.logged(); !strings.Contains(log, "level=ERROR") || !strings.Contains(log, "gap=2") {
		t.Errorf("the gap is not logged:\n%s", log)
	}
}

func TestOffsetPastTheEndResumesAtTheOldest(tt *testing.T) {
	t := newTrial(tt, itest.KafkaTopic{})
	t.send("0", "1")
	t.commit(1000, "")
	t.start(t.sourceConfig(), t.keep)
	t.expect("0", "1")
	if log := t.logged(); !strings.Contains(log, "level=ERROR") || !strings.Contains(log, "past the end") {
		t.Errorf("the reset is not logged:\n%s", log)
	}
}

// Every other message is stuck, each with a key of its own, so each finished one takes a span of the commit's metadata.
func TestHandoverBehindStuckKeysRepeatsLittle(tt *testing.T) {
	for name, tc := range map[string]struct{ finished, mostRepeats int }{"fits": {500, 0}, "is cut": {1500, 800}} {
		tt.Run(strings.ReplaceAll(name, " ", "-"), func(tt *testing.T) {
			t := newTrial(tt, itest.KafkaTopic{})
			var checker ordercheck.Checker
			var msgs []orderly.Message
			for i := range tc.finished {
				for _, key := range []string{"stuck" + strconv.Itoa(i), "k" + strconv.Itoa(i%50)} {
					msgs = append(msgs, t.messages(key, string(ordercheck.Stamp(checker.Next([]byte(key)), 8)))...)
				}
			}
			t.must(t.producer(kafka.SinkConfig{}).Send(t.ctx, msgs...))
			handler := func(owner int) orderly.Handler {
				return func(ctx context.Context, m orderly.Message) error {
					if owner == 0 && strings.HasPrefix(string(m.Key), "stuck") {
						return errors.New("stuck")
					}
					checker.Handle(owner, m.Key, ordercheck.Seq(m.Value))
					return t.keep(ctx, m)
				}
			}
			_, stop := t.start(t.sourceConfig(), handler(0))
			t.await("the other keys", func() bool { return len(t.kept()) == tc.finished })
			stop()
			if offset, metadata := t.committed(); offset != 0 || metadata == "" {
				t.Errorf("committed %d with %d bytes of metadata", offset, len(metadata))
			}
			monitor, stop := t.start(t.sourceConfig(), handler(1))
			t.await("the end", func() bool {
				state := monitor.Snapshot()
				return len(state) == 1 && state[0].Saved == int64(len(msgs))
			})
			stop()
			t.must(checker.Report().Err(ordercheck.Repeated))
			if repeats := len(t.kept()) - len(msgs); repeats > tc.mostRepeats || (repeats == 0) != (tc.mostRepeats == 0) {
				t.Errorf("%d repeats, want at most %d", repeats, tc.mostRepeats)
			}
		})
	}
}

func TestGrownTopicIsUsedAndReadWhole(tt *testing.T) {
	t := newTrial(tt, itest.KafkaTopic{})
	producer := t.producer(kafka.SinkConfig{})
	t.must(producer.Send(t.ctx, t.messages("k", "before")...))
	monitor, _ := t.start(t.sourceConfig(), t.keep)
	t.expect("before")

	t.growTopic(8)
	t.await("the new partitions", func() bool { return len(monitor.Snapshot()) == 8 })
	sent := 1
	t.await("a message in a new partition", func() bool {
		t.must(producer.Send(t.ctx, t.messages(strconv.Itoa(sent), "after")...))
		sent++
		return slices.ContainsFunc(t.kept(), func(m orderly.Message) bool { return m.Origin.Queue != 0 })
	})
	t.await("the messages", func() bool { return len(t.kept()) == sent })
}

// Each partition's share of the read-ahead is smaller than its batches here, so they must take turns.
func TestManyPartitionsWithLargeBatches(tt *testing.T) {
	t := newTrial(tt, itest.KafkaTopic{Partitions: 100})
	var checker ordercheck.Checker
	var msgs []orderly.Message
	for i := range 600 {
		key := []byte(strconv.Itoa(i % 300))
		msgs = append(msgs, orderly.Message{Topic: t.topic, Key: key, Value: ordercheck.Stamp(checker.Next(key), 60_000)})
	}
	t.must(t.producer(kafka.SinkConfig{}).Send(t.ctx, msgs...))
	t.start(t.sourceConfig(), func(_ context.Context, m orderly.Message) error {
		checker.Handle(0, m.Key, ordercheck.Seq(m.Value))
		return nil
	})
	t.must(checker.Wait(t.ctx))
	t.must(checker.Report().Err())
}
