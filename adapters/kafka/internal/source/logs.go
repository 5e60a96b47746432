package source

import (
	"context"
	"fmt"
	"sync"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/internal/kafka/client"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// What [logs.offset] takes in place of a time.
const (
	oldest int64 = -2
	newest int64 = -1
)

const readCommitted = 1

// logs asks leaders about their partitions. Each has requests of its own, so that one that hangs holds up no other.
type logs struct {
	member *member

	mu      sync.Mutex
	leaders map[int32]*leaderRequests
}

type leaderRequests struct {
	offsets   merger[leaderQuestion, int64]
	epochEnds merger[leaderQuestion, epochEnd]
}

type leaderQuestion struct {
	leaderEpoch int32 // makes a leader that has been replaced refuse
	about       int64 // a time or an epoch
}

// epochEnd is the latest epoch in a log that is not above the one asked for, and where it ends. Both are negative if
// the log has not come as far as the one asked for.
type epochEnd struct {
	epoch  int32
	offset int64
}

func newLogs(m *member) *logs { return &logs{member: m, leaders: map[int32]*leaderRequests{}} }

// offset returns the first offset whose time is at or after the Unix millisecond, or -1 if there is none.
func (l *logs) offset(ctx context.Context, queue driver.Queue, millisecond int64) (int64, error) {
	return askLeader(ctx, l, queue, millisecond, func(r *leaderRequests) *merger[leaderQuestion, int64] { return &r.offsets })
}

func (l *logs) epochEnd(ctx context.Context, queue driver.Queue, epoch int32) (epochEnd, error) {
	return askLeader(ctx, l, queue, int64(epoch), func(r *leaderRequests) *merger[leaderQuestion, epochEnd] { return &r.epochEnds })
}

func askLeader[A any](
	ctx context.Context, l *logs, queue driver.Queue, about int64, pick func(*leaderRequests) *merger[leaderQuestion, A],
) (answer A, err error) {
	p, err := l.member.topics.leader(queue)
	if err != nil {
		return answer, err
	}
	if answer, err = pick(l.requestsTo(p.Leader)).do(ctx, queue, leaderQuestion{p.Epoch, about}); err != nil {
		l.member.topics.refreshSoon()
		err = fmt.Errorf("partition %v: %w", queue, err)
	}
	return answer, err
}

func (l *logs) requestsTo(id int32) *leaderRequests {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.leaders[id] == nil {
		broker := leader{l.member.cluster.Broker(id)}
		l.leaders[id] = &leaderRequests{
			offsets:   merger[leaderQuestion, int64]{member: l.member, send: broker.listOffsets},
			epochEnds: merger[leaderQuestion, epochEnd]{member: l.member, send: broker.listEpochEnds},
		}
	}
	return l.leaders[id]
}

type leader struct{ kmsg.Requestor }

func (b leader) listOffsets(ctx context.Context, batch calls[leaderQuestion, int64]) error {
	req := kmsg.NewPtrListOffsetsRequest()
	req.IsolationLevel, req.TimeoutMillis = readCommitted, int32(client.Timeout.Milliseconds())
	for name, calls := range batch.byTopic() {
		topic := kmsg.ListOffsetsRequestTopic{Topic: name}
		for _, c := range calls {
			topic.Partitions = append(topic.Partitions, kmsg.ListOffsetsRequestTopicPartition{
				Partition: int32(c.queue.ID), CurrentLeaderEpoch: c.question.leaderEpoch, Timestamp: c.question.about,
			})
		}
		req.Topics = append(req.Topics, topic)
	}
	resp, err := req.RequestWith(ctx, b)
	if err != nil {
		return err
	}
	for _, topic := range resp.Topics {
		for _, p := range topic.Partitions {
			batch.settle(topic.Topic, p.Partition, p.Offset, client.Code(p.ErrorCode))
		}
	}
	return nil
}

func (b leader) listEpochEnds(ctx context.Context, batch calls[leaderQuestion, epochEnd]) error {
	req := kmsg.OffsetForLeaderEpochRequest{ReplicaID: -1}
	for name, calls := range batch.byTopic() {
		topic := kmsg.OffsetForLeaderEpochRequestTopic{Topic: name}
		for _, c := range calls {
			topic.Partitions = append(topic.Partitions, kmsg.OffsetForLeaderEpochRequestTopicPartition{
				Partition: int32(c.queue.ID), CurrentLeaderEpoch: c.question.leaderEpoch, LeaderEpoch: int32(c.question.about),
			})
		}
		req.Topics = append(req.Topics, topic)
	}
	resp, err := req.RequestWith(ctx, b)
	if err != nil {
		return err
	}
	for _, topic := range resp.Topics {
		for _, p := range topic.Partitions {
			batch.settle(topic.Topic, p.Partition, epochEnd{p.LeaderEpoch, p.EndOffset}, client.Code(p.ErrorCode))
		}
	}
	return nil
}
