package main

import (
	"context"
	"errors"

	"github.com/evenkeel/evenkeel/adapters/rocketmq"
)

func openRocketMQ(ctx context.Context, addr, topic string) (c cluster, err error) {
	if addr == "" {
		return c, errors.New("-broker rocketmq needs -addr, a name server's host:port")
	}
	nameServers := []string{addr}
	admin, err := rocketmq.NewAdmin(rocketmq.AdminConfig{NameServers: nameServers})
	if err != nil {
		return c, err
	}
	layout, err := createRocketMQTopic(ctx, admin, topic)
	if err != nil {
		return c, errors.Join(err, admin.Close())
	}
	c.close = func() error {
		ctx := context.WithoutCancel(ctx)
		// The broker has made the second one for the group.
		return errors.Join(admin.DeleteTopic(ctx, topic), admin.DeleteTopic(ctx, "%RETRY%"+topic), admin.Close())
	}
	c.newSink = func() (sink, error) {
		return rocketmq.NewSink(rocketmq.SinkConfig{NameServers: nameServers, Layout: layout})
	}
	c.newSource = func() (source, error) {
		return rocketmq.NewSource(rocketmq.SourceConfig{NameServers: nameServers, Group: topic, Topics: []string{topic}})
	}
	return c, nil
}

func createRocketMQTopic(ctx context.Context, admin *rocketmq.Admin, topic string) (rocketmq.Layout, error) {
	names, err := admin.Brokers(ctx)
	if err != nil {
		return nil, err
	}
	if len(names) == 0 {
		return nil, errors.New("the name server knows no broker")
	}
	layout := rocketmq.Layout{names[0]: queues}
	return layout, admin.CreateTopic(ctx, topic, layout)
}
