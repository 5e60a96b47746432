package itest

import (
	"context"
	"errors"
	"fmt"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// GrowTopic raises a topic's number of partitions, as kafka-topics --alter does, and waits until a broker shows that.
func (k *Kafka) GrowTopic(ctx context.Context, topic string, partitions int) error {
	return wrap(fmt.Sprintf("grow Kafka topic %q", topic), k.poll(ctx, func(ctx context.Context, client *kgo.Client) error {
		metadata, err := kafkaMetadata(ctx, client, topic)
		if err != nil || len(metadata.Topics) == 1 && len(metadata.Topics[0].Partitions) >= partitions {
			return err
		}
		req := kmsg.NewPtrCreatePartitionsRequest()
		req.Topics = []kmsg.CreatePartitionsRequestTopic{{Topic: topic, Count: int32(partitions)}}
		resp, err := req.RequestWith(ctx, client)
		if err != nil {
			return err
		}
		for _, answer := range resp.Topics {
			err = kerr.ErrorForCode(answer.ErrorCode)
		}
		return errors.Join(err, errors.New("the partitions do not show yet"))
	}))
}
