package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kfake"

	"github.com/evenkeel/evenkeel/adapters/kafka"
)

func openKafka(ctx context.Context, addr, topic string) (c cluster, err error) {
	if addr == "" {
		embedded, err := kfake.NewCluster(kfake.NumBrokers(1), kfake.SeedTopics(queues, topic))
		if err != nil {
			return c, err
		}
		addr, c.close = embedded.ListenAddrs()[0], func() error { embedded.Close(); return nil }
	} else if c.close, err = createKafkaTopic(ctx, addr, topic); err != nil {
		return c, fmt.Errorf("creating a topic at %s: %w", addr, err)
	}
	c.newSink = func() (sink, error) { return kafka.NewSink(kafka.SinkConfig{Brokers: []string{addr}}) }
	c.newSource = func() (source, error) {
		return kafka.NewSource(kafka.SourceConfig{Brokers: []string{addr}, Group: topic, Topics: []string{topic}})
	}
	awaitKafkaTopic(ctx, addr, topic)
	return c, nil
}

// awaitKafkaTopic gives a busy broker a minute to learn of the new topic. What is still wrong then, the run reports.
func awaitKafkaTopic(ctx context.Context, addr, topic string) {
	probe, err := kafka.NewSink(kafka.SinkConfig{Brokers: []string{addr}})
	if err != nil {
		return
	}
	defer probe.Close()
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	for {
		if _, err := probe.Queues(ctx, topic); !errors.Is(err, kafkago.UnknownTopicOrPartition) || ctx.Err() != nil {
			return
		}
	}
}

func createKafkaTopic(ctx context.Context, addr, topic string) (remove func() error, err error) {
	client := &kafkago.Client{Addr: kafkago.TCP(strings.Fields(strings.ReplaceAll(addr, ",", " "))...), Timeout: 10 * time.Second}
	created, err := client.CreateTopics(ctx, &kafkago.CreateTopicsRequest{
		Topics: []kafkago.TopicConfig{{Topic: topic, NumPartitions: queues, ReplicationFactor: -1}},
	})
	if err == nil {
		err = created.Errors[topic]
	}
	if err != nil {
		return nil, err
	}
	return func() error {
		_, err := client.DeleteTopics(context.WithoutCancel(ctx), &kafkago.DeleteTopicsRequest{Topics: []string{topic}})
		return err
	}, nil
}
