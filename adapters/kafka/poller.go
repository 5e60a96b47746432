package kafka

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kmsg"
	"golang.org/x/time/rate"

	"github.com/evenkeel/evenkeel/adapters/kafka/internal/records"
	"github.com/evenkeel/evenkeel/adapters/kafka/internal/wire"
	"github.com/evenkeel/evenkeel/internal/wake"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

const (
	// pollWait is how long a broker holds an idle poll. A stop does not wait for it.
	pollWait = time.Second
	// A poll that leaves out a partition with a full read-ahead starts this short, because that one cannot join until
	// the poll ends. It doubles while nothing comes.
	shortPollWait = 4 * time.Millisecond

	// A broker's read-ahead is shared by its partitions that are behind, within bounds for each.
	brokerReadAhead = 16 << 20
	leastReadAhead  = 16 << 10
	mostReadAhead   = 1 << 20

	readCommitted = 1
)

// poller fetches from one broker, one request at a time, for the partitions that it leads.
type poller struct {
	f       *fetcher
	address string
	wanted  chan struct{} // a partition has come, or has room again

	round   int64
	asked   []*partition
	byName  map[topicPartition]*partition
	buffer  []byte
	warning rate.Sometimes
}

func (p *poller) run() {
	p.byName, p.warning.Interval = map[topicPartition]*partition{}, 10*time.Second
	patience := shortPollWait
	for p.f.owned.Err() == nil {
		readAhead, all := p.choose()
		if len(p.asked) == 0 {
			select {
			case <-p.wanted:
			case <-p.f.owned.Done():
			}
			continue
		}
		wait := patience
		if all {
			wait = pollWait
		}
		if p.poll(readAhead, wait) {
			patience = shortPollWait
		} else {
			patience = min(2*patience, pollWait)
		}
	}
}

// choose lists in asked the partitions that have room, and reports whether that is all of them.
func (p *poller) choose() (readAhead int, all bool) {
	p.f.mu.Lock()
	p.asked = p.asked[:0]
	behind, queued := 0, 0
	for _, part := range p.f.partitions {
		if part.poller != p {
			continue
		}
		if p.f.deposed(part) {
			part.poller = nil
			wake.Up(p.f.lookAgain)
			continue
		}
		p.asked, queued = append(p.asked, part), queued+part.queued
		if part.behind {
			behind++
		}
	}
	led := len(p.asked)
	readAhead = min(max(brokerReadAhead/max(behind, 1), leastReadAhead), mostReadAhead)
	enough := readAhead / 2
	if queued > brokerReadAhead {
		enough = 0 // a partition that has nothing is still fed, so that stuck ones cannot starve it
	}
	p.asked = slices.DeleteFunc(p.asked, func(part *partition) bool { return part.queued > enough })
	p.f.mu.Unlock()
	// Only the first partition with data is sure of a whole batch, so those that waited longest go first.
	slices.SortStableFunc(p.asked, func(a, b *partition) int { return cmp.Compare(a.served, b.served) })
	return readAhead, len(p.asked) == led
}

// poll reports whether it brought anything.
func (p *poller) poll(readAhead int, wait time.Duration) (progress bool) {
	p.round++
	req, resp := kmsg.NewFetchRequest(), kmsg.NewFetchResponse()
	req.Version, req.IsolationLevel = 11, readCommitted
	req.MinBytes, req.MaxBytes, req.MaxWaitMillis = 1, brokerReadAhead, int32(wait.Milliseconds())
	clear(p.byName)
	for i, part := range p.asked {
		if i == 0 || part.topic != p.asked[i-1].topic {
			req.Topics = append(req.Topics, kmsg.FetchRequestTopic{Topic: part.topic})
		}
		topic := &req.Topics[len(req.Topics)-1]
		topic.Partitions = append(topic.Partitions, kmsg.FetchRequestTopicPartition{
			Partition: part.partition, CurrentLeaderEpoch: part.epoch, FetchOffset: part.offset(), LogStartOffset: -1,
			PartitionMaxBytes: int32(readAhead),
		})
		p.byName[part.topicPartition] = part
	}
	err := p.f.client.Do(p.f.owned, p.address, &req, &resp, wait, &p.buffer)
	if err = cmp.Or(err, wire.Code(resp.ErrorCode)); err != nil {
		p.giveUp(err, p.asked...)
		return false
	}
	for _, topic := range resp.Topics {
		for i := range topic.Partitions {
			answer := &topic.Partitions[i]
			if part := p.byName[topicPartition{topic.Topic, answer.Partition}]; part != nil {
				progress = p.accept(part, answer) || progress
			}
		}
	}
	return progress
}

func (p *poller) accept(part *partition, answer *kmsg.FetchResponseTopicPartition) (progress bool) {
	if err := wire.Code(answer.ErrorCode); err != nil {
		if wire.Is(err, kafkago.OffsetOutOfRange) {
			err = p.resumeAtOldest(part)
		}
		if err != nil {
			p.giveUp(fmt.Errorf("partition %v: %w", part.queue(), err), part)
		}
		return false
	}
	batches, next, err := records.Whole(answer.RecordBatches)
	if err != nil {
		p.f.fail(fmt.Errorf("partition %v: %w", part.queue(), err))
		return false
	}
	if progress = next > part.offset(); progress {
		p.f.give(part, batches, answer.AbortedTransactions, next)
		part.served = p.round
	}
	part.behind = part.offset() < answer.LastStableOffset
	return progress
}

// giveUp has the partitions' leaders looked up again, which also spaces out the attempts.
func (p *poller) giveUp(err error, parts ...*partition) {
	if p.f.owned.Err() != nil {
		return
	}
	if wire.Lasting(err) {
		p.f.fail(err)
		return
	}
	p.warning.Do(func() { p.f.log.Warn("kafka: fetch failed; retrying", "broker", p.address, "error", err) })
	for _, part := range parts {
		p.f.orphan(part)
	}
}

// resumeAtOldest deals with an offset that the partition does not have.
func (p *poller) resumeAtOldest(part *partition) error {
	oldest, err := p.oldestOffset(part)
	switch {
	case err != nil || oldest == part.offset():
	case oldest < part.next:
		p.f.log.Error("kafka: the offset is past the end of the partition, which was cut short or made anew; resuming at the oldest message",
			"partition", part.queue().String(), "offset", part.next, "oldest", oldest)
		p.f.rewind(checkpoint{Queue: part.queue(), Progress: driver.Progress{Next: oldest}})
	default:
		if part.next != uncommitted {
			p.f.log.Error("kafka: messages were deleted before the group read them; resuming at the oldest message",
				"partition", part.queue().String(), "offset", part.next, "oldest", oldest, "gap", oldest-part.next)
		}
		p.f.give(part, nil, nil, oldest)
	}
	return err
}

func (p *poller) oldestOffset(part *partition) (int64, error) {
	req, resp := kmsg.NewListOffsetsRequest(), kmsg.NewListOffsetsResponse()
	req.Version = 4
	req.Topics = []kmsg.ListOffsetsRequestTopic{{Topic: part.topic, Partitions: []kmsg.ListOffsetsRequestTopicPartition{
		{Partition: part.partition, CurrentLeaderEpoch: part.epoch, Timestamp: kafkago.FirstOffset},
	}}}
	if err := p.f.client.Do(p.f.owned, p.address, &req, &resp, 0, nil); err != nil {
		return 0, err
	}
	if len(resp.Topics) != 1 || len(resp.Topics[0].Partitions) != 1 {
		return 0, errNoAnswer
	}
	answer := resp.Topics[0].Partitions[0]
	return answer.Offset, wire.Code(answer.ErrorCode)
}
