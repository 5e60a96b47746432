package itest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/cenkalti/backoff/v5"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// KafkaTopic describes a topic to create.
type KafkaTopic struct {
	Name string
	// Partitions and Replicas default to 1.
	Partitions, Replicas int
	// Configs are topic settings, such as min.insync.replicas.
	Configs map[string]string
}

// CreateTopic creates a topic, and waits until every live node knows it and
// every partition's leader serves it. A topic that exists is an error.
func (k *Kafka) CreateTopic(ctx context.Context, topic KafkaTopic) error {
	topic.Partitions, topic.Replicas = cmp.Or(topic.Partitions, 1), cmp.Or(topic.Replicas, 1)
	action := fmt.Sprintf("create Kafka topic %q", topic.Name)
	if topic.Partitions < 0 || topic.Partitions > maxQueues {
		return wrap(action, fmt.Errorf("field Partitions is %d, want 1 to %d", topic.Partitions, maxQueues))
	}
	if topic.Replicas < 0 || topic.Replicas > len(k.plain) {
		return wrap(action, fmt.Errorf("field Replicas is %d, want 1 to %d", topic.Replicas, len(k.plain)))
	}
	wanted := kmsg.CreateTopicsRequestTopic{Topic: topic.Name, NumPartitions: int32(topic.Partitions), ReplicationFactor: int16(topic.Replicas)}
	for name, value := range topic.Configs {
		wanted.Configs = append(wanted.Configs, kmsg.CreateTopicsRequestTopicConfig{Name: name, Value: &value})
	}
	uncertain := false // an earlier attempt may have created the topic
	err := k.poll(ctx, func(ctx context.Context, client *kgo.Client) error {
		request := kmsg.NewPtrCreateTopicsRequest()
		request.Topics = append(request.Topics, wanted)
		response, err := request.RequestWith(ctx, client)
		if err != nil {
			uncertain = true
			return err
		}
		result := response.Topics[0]
		err = kerr.ErrorForCode(result.ErrorCode)
		switch {
		case err == nil, uncertain && errors.Is(err, kerr.TopicAlreadyExists):
			return nil
		case kerr.IsRetriable(err):
			uncertain = true
			return err
		case result.ErrorMessage != nil:
			err = fmt.Errorf("%w: %s", err, *result.ErrorMessage)
		}
		return backoff.Permanent(err)
	})
	if err == nil {
		err = k.awaitTopic(ctx, topic.Name)
	}
	return wrap(action, err)
}

// maxQueues bounds the partitions of a topic, and its queues on one broker.
const maxQueues = 10_000

// poll gives each attempt a new client, so that none sees cached metadata.
func (k *Kafka) poll(ctx context.Context, try func(context.Context, *kgo.Client) error) error {
	return poll(ctx, func(ctx context.Context) error { return withKafkaClient(ctx, k.Addrs(), try) })
}

func withKafkaClient(ctx context.Context, seeds []string, use func(context.Context, *kgo.Client) error) error {
	client, err := kgo.NewClient(kgo.SeedBrokers(seeds...), kgo.RequestRetries(len(seeds)-1), kgo.DisableClientMetrics())
	if err != nil {
		return err
	}
	defer client.Close()
	return use(ctx, client)
}

func kafkaMetadata(ctx context.Context, from kmsg.Requestor, topics ...string) (*kmsg.MetadataResponse, error) {
	request := kmsg.NewPtrMetadataRequest()
	request.Topics = []kmsg.MetadataRequestTopic{} // nil would mean all
	for _, name := range topics {
		request.Topics = append(request.Topics, kmsg.MetadataRequestTopic{Topic: &name})
	}
	return request.RequestWith(ctx, from)
}

func (k *Kafka) nodeReady(ctx context.Context, id int) error {
	return withKafkaClient(ctx, k.Addrs()[id:id+1], func(ctx context.Context, client *kgo.Client) error {
		metadata, err := kafkaMetadata(ctx, client)
		if err != nil {
			return err
		}
		if !slices.ContainsFunc(metadata.Brokers, func(b kmsg.MetadataResponseBroker) bool { return int(b.NodeID) == id }) {
			return errors.New("the node has not joined the cluster")
		}
		return nil
	})
}

// awaitCoordinators has Kafka create its internal topics now. It would do so on
// first use, but cannot while a test holds one of their replicas down.
func (k *Kafka) awaitCoordinators(ctx context.Context) error {
	const group, transaction = 0, 1
	err := k.poll(ctx, func(ctx context.Context, client *kgo.Client) error {
		var all error
		for _, kind := range []int8{group, transaction} {
			request := kmsg.FindCoordinatorRequest{CoordinatorType: kind, CoordinatorKey: "itest"}
			response, err := request.RequestWith(ctx, client)
			if err == nil {
				err = kerr.ErrorForCode(response.ErrorCode)
			}
			all = errors.Join(all, err)
		}
		return all
	})
	if err != nil {
		return fmt.Errorf("find the coordinators: %w", err)
	}
	return k.awaitTopic(ctx, "__consumer_offsets")
}

func (k *Kafka) awaitTopic(ctx context.Context, topic string) error {
	return k.poll(ctx, func(ctx context.Context, client *kgo.Client) error {
		cluster, err := kafkaMetadata(ctx, client)
		if err != nil {
			return err
		}
		for _, broker := range cluster.Brokers {
			if err := servesTopic(ctx, client, broker.NodeID, topic); err != nil {
				return fmt.Errorf("topic %s on node %d: %w", topic, broker.NodeID, err)
			}
		}
		return nil
	})
}

// servesTopic checks that a node knows every leader, and answers for the
// partitions that it leads, which it does later than it names itself.
func servesTopic(ctx context.Context, client *kgo.Client, id int32, topic string) error {
	node := client.Broker(int(id))
	metadata, err := kafkaMetadata(ctx, node, topic)
	if err != nil {
		return err
	}
	err = kerr.ErrorForCode(metadata.Topics[0].ErrorCode)
	led := kmsg.ListOffsetsRequestTopic{Topic: topic}
	for _, partition := range metadata.Topics[0].Partitions {
		err = cmp.Or(err, kerr.ErrorForCode(partition.ErrorCode))
		if partition.Leader == id {
			latest := kmsg.NewListOffsetsRequestTopicPartition()
			latest.Partition, latest.Timestamp = partition.Partition, -1
			led.Partitions = append(led.Partitions, latest)
		}
	}
	if err != nil || len(led.Partitions) == 0 {
		return err
	}
	request := kmsg.NewPtrListOffsetsRequest()
	request.Topics = append(request.Topics, led)
	offsets, err := request.RequestWith(ctx, node)
	if err != nil {
		return err
	}
	for _, partition := range offsets.Topics[0].Partitions {
		err = cmp.Or(err, kerr.ErrorForCode(partition.ErrorCode))
	}
	return err
}
