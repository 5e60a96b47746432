package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/core/replica"
	"github.com/evenkeel/evenkeel/internal/kafka/client"
	"github.com/evenkeel/evenkeel/internal/retry"
)

// The controller gets this long to make a change, and then the brokers to show it.
const (
	wait       = 30 * time.Second
	waitMillis = int32(wait / time.Millisecond)
)

// CreateTopic returns once every live broker shows the topic.
func (c Client) CreateTopic(ctx context.Context, name string, layout replica.Layout, settings map[string]string) error {
	topic := kmsg.CreateTopicsRequestTopic{Topic: name, NumPartitions: -1, ReplicationFactor: -1}
	for p, ids := range layout {
		topic.ReplicaAssignment = append(topic.ReplicaAssignment,
			kmsg.CreateTopicsRequestTopicReplicaAssignment{Partition: int32(p), Replicas: client.ConvertIDs[int32](ids)})
	}
	for _, key := range slices.Sorted(maps.Keys(settings)) {
		topic.Configs = append(topic.Configs, kmsg.CreateTopicsRequestTopicConfig{Name: key, Value: new(settings[key])})
	}
	view, err := metadata(ctx, c, name)
	if err != nil {
		return err
	}
	req := kmsg.CreateTopicsRequest{TimeoutMillis: waitMillis, Topics: []kmsg.CreateTopicsRequestTopic{topic}}
	return c.change(ctx, view, &req, name, len(layout))
}

// AddPartitions grows a topic that has the given number of partitions, and returns once every live broker shows them.
func (c Client) AddPartitions(ctx context.Context, name string, has int, layout replica.Layout) error {
	view, err := metadata(ctx, c, name)
	if err != nil {
		return err
	}
	current, err := findLayout(view, name)
	if err != nil {
		return err
	}
	if len(current) != has {
		return fmt.Errorf("the topic has %d partitions, but the plan is for one with %d", len(current), has)
	}
	topic := kmsg.CreatePartitionsRequestTopic{Topic: name, Count: int32(has + len(layout))}
	for _, ids := range layout {
		topic.Assignment = append(topic.Assignment, kmsg.CreatePartitionsRequestTopicAssignment{Replicas: client.ConvertIDs[int32](ids)})
	}
	req := kmsg.CreatePartitionsRequest{TimeoutMillis: waitMillis, Topics: []kmsg.CreatePartitionsRequestTopic{topic}}
	return c.change(ctx, view, &req, name, has+len(layout))
}

// change sends the controller a request that leaves the topic with that many partitions, and waits until they show.
func (c Client) change(ctx context.Context, view *kmsg.MetadataResponse, req kmsg.Request, topic string, partitions int) error {
	resp, err := controller{c, view}.Request(ctx, req)
	switch resp := resp.(type) {
	case *kmsg.CreateTopicsResponse:
		for _, t := range resp.Topics {
			err = cmp.Or(err, refusal(t.ErrorCode, t.ErrorMessage))
		}
	case *kmsg.CreatePartitionsResponse:
		for _, t := range resp.Topics {
			err = cmp.Or(err, refusal(t.ErrorCode, t.ErrorMessage))
		}
	}
	if err != nil {
		return err
	}
	return c.awaitPartitions(ctx, topic, partitions)
}

// awaitPartitions waits for brokers to learn of a change, so that the next plan counts it whichever broker is asked.
func (c Client) awaitPartitions(ctx context.Context, topic string, partitions int) error {
	ctx, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	for pause := retry.New(10*time.Millisecond, 500*time.Millisecond); ; {
		err := c.showsPartitions(ctx, topic, partitions)
		if err == nil {
			return nil
		}
		if client.Lasting(err) || !pause.Wait(ctx) {
			return fmt.Errorf("the change was accepted, but is not seen everywhere yet: %w", errors.Join(err, ctx.Err()))
		}
	}
}

func (c Client) showsPartitions(ctx context.Context, topic string, partitions int) error {
	view, err := metadata(ctx, c, topic)
	if err != nil {
		return err
	}
	for _, b := range view.Brokers {
		own, err := metadata(ctx, c.Broker(b.NodeID), topic)
		if err != nil {
			if ctx.Err() != nil || client.Lasting(err) {
				return err
			}
			continue // a broker that cannot be asked cannot mislead the next plan either
		}
		if layout, _ := findLayout(own, topic); len(layout) < partitions {
			return fmt.Errorf("broker %d shows %d partitions", b.NodeID, len(layout))
		}
	}
	return nil
}
