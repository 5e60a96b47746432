package kafka

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"sync/atomic"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/adapters/kafka/internal/wire"
	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// coordinator makes the group requests that kafka-go's ConsumerGroup does not offer.
type coordinator struct {
	client  *wire.Client
	group   string
	address atomic.Pointer[string] // nil when it must be looked up
	// metadataLimit starts at the broker's default, and is halved whenever the broker refuses it.
	metadataLimit atomic.Int64
}

// uncommitted is the offset of a partition that the group has never committed.
const uncommitted = -1

// seat is what the coordinator fences a member's requests by.
type seat struct {
	member     string
	generation int32
}

func newCoordinator(client *wire.Client, group string) *coordinator {
	c := &coordinator{client: client, group: group}
	c.metadataLimit.Store(4096)
	return c
}

// locate looks the coordinator up afresh.
func (c *coordinator) locate(ctx context.Context) (*string, error) {
	var found kmsg.FindCoordinatorResponse
	err := c.client.Any(ctx, &kmsg.FindCoordinatorRequest{Version: 2, CoordinatorKey: c.group}, &found)
	if err := cmp.Or(err, wire.Code(found.ErrorCode)); err != nil {
		return nil, err
	}
	address := new(wire.Address(found.Host, found.Port))
	c.address.Store(address)
	return address, nil
}

// theCoordinator is the one broker that kafka-go is told of. Given the real list, it would ask only the first broker
// that accepts a connection, however long that one has been frozen.
const theCoordinator = "coordinator.invalid:0"

// dial is for kafka-go's ConsumerGroup.
func (c *coordinator) dial(ctx context.Context, _, address string) (net.Conn, error) {
	if address == theCoordinator {
		found, err := c.locate(ctx)
		if err != nil {
			return nil, err
		}
		address = *found
	}
	return c.client.Connect(ctx, address)
}

// ask sends req to the coordinator. verdict gives the error, if any, that resp then holds.
func (c *coordinator) ask(ctx context.Context, req kmsg.Request, resp kmsg.Response, verdict func() error) (err error) {
	address := c.address.Load()
	if address == nil {
		if address, err = c.locate(ctx); err != nil {
			return err
		}
	}
	err = c.client.Do(ctx, *address, req, resp, 0, nil)
	if err == nil {
		if err = verdict(); !wire.Is(err, kafkago.NotCoordinatorForGroup, kafkago.GroupCoordinatorNotAvailable) {
			return err
		}
	}
	c.address.CompareAndSwap(address, nil)
	return err
}

func (c *coordinator) heartbeat(ctx context.Context, s seat) error {
	var resp kmsg.HeartbeatResponse
	req := kmsg.HeartbeatRequest{Version: 2, Group: c.group, MemberID: s.member, Generation: s.generation}
	return c.ask(ctx, &req, &resp, func() error { return wire.Code(resp.ErrorCode) })
}

// leave is a courtesy: a member that fails to leave runs out of session.
func (c *coordinator) leave(ctx context.Context, member string) {
	var resp kmsg.LeaveGroupResponse
	req := kmsg.LeaveGroupRequest{Version: 2, Group: c.group, MemberID: member}
	_ = c.ask(ctx, &req, &resp, func() error { return wire.Code(resp.ErrorCode) })
}

// committed returns the saved progress of the queues, which are sorted by topic.
func (c *coordinator) committed(ctx context.Context, queues []orderly.Queue) ([]checkpoint, error) {
	if len(queues) == 0 {
		return nil, nil
	}
	req, resp := kmsg.OffsetFetchRequest{Version: 5, Group: c.group}, kmsg.OffsetFetchResponse{}
	for i, q := range queues {
		if i == 0 || q.Topic != queues[i-1].Topic {
			req.Topics = append(req.Topics, kmsg.OffsetFetchRequestTopic{Topic: q.Topic})
		}
		topic := &req.Topics[len(req.Topics)-1]
		topic.Partitions = append(topic.Partitions, int32(q.ID))
	}
	var starts []checkpoint
	err := c.ask(ctx, &req, &resp, func() error {
		for _, t := range resp.Topics {
			for _, p := range t.Partitions {
				queue := orderly.Queue{Topic: t.Topic, ID: int(p.Partition)}
				if p.ErrorCode != 0 {
					return fmt.Errorf("partition %v: %w", queue, wire.Code(p.ErrorCode))
				}
				progress := driver.Progress{Next: p.Offset, Done: decodeDone(p.Offset, *cmp.Or(p.Metadata, new(string)))}
				starts = append(starts, checkpoint{Queue: queue, Progress: progress})
			}
		}
		if resp.ErrorCode == 0 && len(starts) != len(queues) {
			return fmt.Errorf("the broker gave %d offsets for %d partitions", len(starts), len(queues))
		}
		return wire.Code(resp.ErrorCode)
	})
	return starts, err
}

func (c *coordinator) fits(p driver.Progress) bool {
	_, whole := encodeDone(p, int(c.metadataLimit.Load()))
	return whole
}

func (c *coordinator) commit(ctx context.Context, s seat, changed []checkpoint) error {
	limit := c.metadataLimit.Load()
	req := kmsg.OffsetCommitRequest{Version: 6, Group: c.group, MemberID: s.member, Generation: s.generation}
	for i, checkpoint := range changed {
		if i == 0 || checkpoint.Queue.Topic != changed[i-1].Queue.Topic {
			req.Topics = append(req.Topics, kmsg.OffsetCommitRequestTopic{Topic: checkpoint.Queue.Topic})
		}
		metadata, _ := encodeDone(checkpoint.Progress, int(limit))
		topic := &req.Topics[len(req.Topics)-1]
		topic.Partitions = append(topic.Partitions, kmsg.OffsetCommitRequestTopicPartition{
			Partition: int32(checkpoint.Queue.ID), Offset: checkpoint.Progress.Next, LeaderEpoch: -1, Metadata: &metadata,
		})
	}
	var resp kmsg.OffsetCommitResponse
	err := c.ask(ctx, &req, &resp, func() error {
		for _, t := range resp.Topics {
			for _, p := range t.Partitions {
				if p.ErrorCode != 0 {
					return fmt.Errorf("committing %s/%d: %w", t.Topic, p.Partition, wire.Code(p.ErrorCode))
				}
			}
		}
		return nil
	})
	if limit > 0 && wire.Is(err, kafkago.OffsetMetadataTooLarge, kafkago.InvalidCommitOffsetSize) {
		c.metadataLimit.Store(limit / 2)
		return c.commit(ctx, s, changed)
	}
	return err
}
