package sink

import (
	"context"
	"fmt"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/adapters/kafka/internal/records"
	"github.com/evenkeel/evenkeel/internal/kafka/client"
)

// producerIDs hands out the ids that one broker has issued. Kafka keeps epochs and sequence numbers per partition, so
// one id serves any number of partitions, but only one writer of each.
type producerIDs struct {
	broker kmsg.Requestor

	turn   chan struct{} // a lock on the rest that can be waited for with a context
	latest records.Stamp
	takers map[topicPartition]bool // of latest; nil until there is one
}

func newProducerIDs(broker kmsg.Requestor) *producerIDs {
	return &producerIDs{broker: broker, turn: make(chan struct{}, 1)}
}

// take returns the first stamp of an id that nobody has had for the partition.
func (p *producerIDs) take(ctx context.Context, tp topicPartition) (records.Stamp, error) {
	ctx, cancel := context.WithTimeout(ctx, client.Timeout)
	defer cancel()
	select {
	case p.turn <- struct{}{}:
		defer func() { <-p.turn }()
	case <-ctx.Done():
		return records.Stamp{}, fmt.Errorf("waiting for a producer id: %w", ctx.Err())
	}
	if p.takers == nil || p.takers[tp] {
		resp, err := kmsg.NewPtrInitProducerIDRequest().RequestWith(ctx, p.broker)
		if err == nil {
			err = client.Code(resp.ErrorCode)
		}
		if err != nil {
			return records.Stamp{}, fmt.Errorf("getting a producer id: %w", err)
		}
		p.latest, p.takers = records.Stamp{Producer: resp.ProducerID, Epoch: resp.ProducerEpoch}, map[topicPartition]bool{}
	}
	p.takers[tp] = true
	return p.latest, nil
}
