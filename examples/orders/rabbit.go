package main

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/evenkeel/evenkeel/adapters/rabbit"
)

func openRabbit(ctx context.Context, addr, topic string) (cluster, error) {
	if addr == "" {
		return cluster{}, errors.New("-broker rabbitmq needs -addr, such as amqp://guest:guest@localhost:5672/")
	}
	urls := strings.Fields(strings.ReplaceAll(addr, ",", " "))
	group := rabbit.DeclareConfig{Brokers: urls, Group: topic, Topics: []string{topic}, Topology: rabbit.Topology{Shards: queues}, Discard: true}
	if err := rabbit.Declare(ctx, group); err != nil {
		return cluster{}, err
	}
	return cluster{
		newSink: func() (sink, error) { return rabbit.NewSink(rabbit.SinkConfig{Brokers: urls}) },
		newSource: func() (source, error) {
			// A short warm-up, so that the second consumer gets its share soon.
			return rabbit.NewSource(rabbit.SourceConfig{Brokers: urls, Group: topic, Topics: []string{topic}, WarmUp: 200 * time.Millisecond})
		},
		close: func() error { return rabbit.Delete(context.WithoutCancel(ctx), group) },
	}, nil
}
