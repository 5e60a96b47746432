package source

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/internal/kafka/client"
	"github.com/evenkeel/evenkeel/internal/kafka/commitmeta"
	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// commits reads and writes the group's offsets. franz-go's own commits wait for a join to end, which may take a whole
// session, and partitions that stay must go on saving meanwhile.
type commits struct {
	member *member
	loads  merger[struct{}, stored]
	saves  merger[save, struct{}]
	// limit starts at the broker's default for a commit's metadata, and is halved whenever the broker refuses it.
	limit atomic.Int64
}

// stored is what the group has for a partition.
type stored struct {
	commitmeta.Commit // Next is negative if there is none
	// epoch is that of the message before the offset, as any client may commit it. Negative means unknown.
	epoch int32
	// firstRun is the commit's own, or what the group's other commits imply.
	firstRun commitmeta.FirstRun
}

type save struct {
	memberID string
	commit   commitmeta.Commit
	text     string
}

func newCommits(m *member) *commits {
	c := &commits{member: m}
	c.loads.member, c.loads.send = m, c.sendLoads
	c.saves.member, c.saves.send = m, c.sendSaves
	c.limit.Store(4096)
	return c
}

func (c *commits) load(ctx context.Context, queue driver.Queue) (stored, error) {
	return c.loads.do(ctx, queue, struct{}{})
}

func (c *commits) sendLoads(ctx context.Context, batch calls[struct{}, stored]) error {
	var asked []kmsg.OffsetFetchRequestTopic
	for name, calls := range batch.byTopic() {
		topic := kmsg.OffsetFetchRequestTopic{Topic: name}
		for _, call := range calls {
			topic.Partitions = append(topic.Partitions, int32(call.queue.ID))
		}
		asked = append(asked, topic)
	}
	if err := c.fetch(ctx, asked, batch.settle); err != nil {
		return err
	}
	topics := c.member.topics
	var runs *firstRuns
	for queue, call := range batch {
		if call.answer.firstRun = call.answer.FirstRun; call.answer.FirstRun.Digest != 0 && call.answer.TopicID == topics.Topic(queue.Topic).ID {
			continue
		}
		if runs == nil {
			var err error
			if runs, err = c.loadFirstRuns(ctx); err != nil {
				return err
			}
		}
		call.answer.firstRun = runs.of(queue.Topic, len(topics.Topic(queue.Topic).Partitions), topics.replaced(queue.Topic))
	}
	return nil
}

func (c *commits) loadFirstRuns(ctx context.Context) (*firstRuns, error) {
	topics := c.member.topics
	if err := topics.refresh(ctx); err != nil {
		return nil, err
	}
	runs := &firstRuns{now: topics.digest()}
	return runs, c.fetch(ctx, nil, func(topic string, _ int32, s stored, _ error) {
		runs.add(topic, s.FirstRun, s.TopicID == topics.Topic(topic).ID)
	})
}

// fetch reads the commits of the partitions, or with nil all that the group has.
func (c *commits) fetch(ctx context.Context, asked []kmsg.OffsetFetchRequestTopic, each func(string, int32, stored, error)) error {
	resp, err := (&kmsg.OffsetFetchRequest{Group: c.member.cfg.Group, Topics: asked}).RequestWith(ctx, c.member.group.client)
	if err != nil {
		return err
	}
	for _, topic := range resp.Topics {
		for _, p := range topic.Partitions {
			commit := commitmeta.Decode(p.Offset, *cmp.Or(p.Metadata, new(string)))
			each(topic.Topic, p.Partition, stored{Commit: commit, epoch: p.LeaderEpoch}, client.Code(p.ErrorCode))
		}
	}
	return client.Code(resp.ErrorCode)
}

// fits leaves room for the leader epochs to grow, and for a load, before the commit is made.
func (c *commits) fits(commit commitmeta.Commit) bool {
	if len(commit.Done)+len(commit.SetAside) == 0 {
		return true
	}
	_, whole := commit.Encode(int(c.limit.Load()) - 40)
	return whole
}

// save outlasts the moments of a rebalance in which the coordinator takes no commit.
func (c *commits) save(ctx context.Context, o *ownership, commit commitmeta.Commit) error {
	for pause := retry.New(20*time.Millisecond, 200*time.Millisecond); ; {
		limit := c.limit.Load()
		text, _ := commit.Encode(int(limit))
		_, err := c.saves.do(ctx, o.queue, save{o.memberID, commit, text})
		switch {
		case err == nil:
			return nil
		case limit > 0 && client.Is(err, kafkago.OffsetMetadataTooLarge, kafkago.InvalidCommitOffsetSize):
			c.limit.CompareAndSwap(limit, limit/2)
			continue
		case client.Is(err, kafkago.UnknownTopicID, kafkago.UnknownTopicOrPartition):
			if c.member.topics.refreshSoon(); c.member.topics.removed(o.queue.Topic, commit.TopicID) {
				return nil // there is nothing left to resume
			}
			if pause.Wait(ctx) {
				continue
			}
		case client.Is(err, kafkago.RebalanceInProgress, kafkago.IllegalGeneration) && pause.Wait(ctx):
			continue
		case client.Is(err, kafkago.UnknownMemberId):
			c.member.group.expire(o.memberID, err)
		case client.Lasting(err):
			c.member.fail(err)
		}
		return fmt.Errorf("committing %v: %w", o.queue, err)
	}
}

func (c *commits) sendSaves(ctx context.Context, batch calls[save, struct{}]) error {
	req := kmsg.NewPtrOffsetCommitRequest()
	req.Group = c.member.cfg.Group
	req.MemberID, req.Generation = c.member.group.client.GroupMetadata()
	names := map[client.TopicID]string{}
	for name, calls := range batch.byTopic() {
		topic := kmsg.OffsetCommitRequestTopic{Topic: name, TopicID: c.member.topics.Topic(name).ID}
		names[topic.TopicID] = name
		for _, call := range calls {
			switch s := &call.question; {
			case s.memberID != req.MemberID: // under the new id it would pass for the partition's owner
				call.err = errors.Join(errNewMemberID, kafkago.UnknownMemberId)
			case s.commit.TopicID != topic.TopicID:
				call.err = kafkago.UnknownTopicID
			default:
				offset := s.commit.Offset()
				topic.Partitions = append(topic.Partitions, kmsg.OffsetCommitRequestTopicPartition{
					Partition: int32(call.queue.ID), Offset: offset, LeaderEpoch: historyOf(s.commit).at(offset - 1), Metadata: &s.text,
				})
			}
		}
		if len(topic.Partitions) > 0 {
			req.Topics = append(req.Topics, topic)
		}
	}
	if len(req.Topics) == 0 {
		return nil
	}
	resp, err := req.RequestWith(ctx, c.member.group.client)
	if err != nil {
		return err
	}
	for _, topic := range resp.Topics {
		for _, p := range topic.Partitions {
			batch.settle(cmp.Or(topic.Topic, names[topic.TopicID]), p.Partition, struct{}{}, client.Code(p.ErrorCode))
		}
	}
	return nil
}
