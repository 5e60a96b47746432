package client

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/twmb/franz-go/pkg/kmsg"
)

// What [Metadata.Offsets] can ask for. Newest counts the messages of open transactions too.
const (
	Oldest int64 = -2
	Newest int64 = -1
)

// Offsets asks each leader once for the Oldest or Newest offset of the topic's partitions, as they were last looked up.
// A partition that gets no answer has -1, and the error says why.
func (m *Metadata) Offsets(ctx context.Context, topic string, which int64) ([]int64, error) {
	partitions := m.Topic(topic).Partitions
	offsets, errs := slices.Repeat([]int64{-1}, len(partitions)), slices.Repeat([]error{ErrNoAnswer}, len(partitions))
	byLeader := map[int32][]kmsg.ListOffsetsRequestTopicPartition{}
	for id, p := range partitions {
		if p.Leader < 0 {
			errs[id] = errors.New("it has no leader")
			continue
		}
		byLeader[p.Leader] = append(byLeader[p.Leader],
			kmsg.ListOffsetsRequestTopicPartition{Partition: int32(id), CurrentLeaderEpoch: p.Epoch, Timestamp: which})
	}
	var asking sync.WaitGroup
	for leader, asked := range byLeader {
		asking.Go(func() {
			req := kmsg.NewPtrListOffsetsRequest()
			req.Topics = []kmsg.ListOffsetsRequestTopic{{Topic: topic, Partitions: asked}}
			resp, err := req.RequestWith(ctx, m.client.Broker(leader))
			if err != nil {
				for _, p := range asked {
					errs[p.Partition] = err
				}
				return
			}
			for _, answer := range resp.Topics {
				for _, p := range answer.Partitions {
					if id := int(p.Partition); id >= 0 && id < len(partitions) && partitions[id].Leader == leader {
						if errs[id] = Code(p.ErrorCode); errs[id] == nil {
							offsets[id] = p.Offset
						}
					}
				}
			}
		})
	}
	asking.Wait()
	if id := slices.IndexFunc(errs, func(err error) bool { return err != nil }); id >= 0 {
		return offsets, fmt.Errorf("partition %s/%d: %w", topic, id, errs[id])
	}
	return offsets, nil
}
