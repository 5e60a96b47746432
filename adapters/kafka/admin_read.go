package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/adapters/kafka/internal/wire"
	"github.com/evenkeel/evenkeel/core/replica"
)

// Cluster reads the brokers and the layout of every topic that the caller may describe, internal ones included.
func (a *Admin) Cluster(ctx context.Context) (*Cluster, error) {
	c, err := a.readCluster(ctx)
	if err != nil {
		return nil, fmt.Errorf("kafka: read the cluster: %w", err)
	}
	return c, nil
}

func (a *Admin) readCluster(ctx context.Context) (*Cluster, error) {
	c := &Cluster{Topics: map[string]replica.Layout{}}
	view, err := a.metadata(ctx, []string{}...) // brokers only
	if err != nil {
		return nil, err
	}
	// Moves are listed before and after the layouts, so that one that starts or ends meanwhile is not missed.
	if err := a.readMoves(ctx, view, c); err != nil {
		return nil, err
	}
	if view, err = a.metadata(ctx); err != nil {
		return nil, err
	}
	if err := a.readMoves(ctx, view, c); err != nil {
		return nil, err
	}
	down, err := a.fencedBrokers(ctx, view)
	if err != nil {
		return nil, err
	}

	for _, t := range view.Topics {
		layout, err := layoutOfTopic(t)
		if wire.Is(err, kafkago.UnknownTopicOrPartition) {
			continue // it is being deleted
		} else if err != nil {
			return nil, fmt.Errorf("topic %q: %w", adminText(t.Topic), err)
		}
		c.Topics[adminText(t.Topic)] = layout
		for _, ids := range layout {
			for _, id := range ids {
				down[id] = replica.Broker{ID: id, Rack: down[id].Rack}
			}
		}
	}
	for _, b := range view.Brokers {
		c.Brokers = append(c.Brokers, replica.Broker{ID: int(b.NodeID), Rack: adminText(b.Rack)})
		delete(down, int(b.NodeID))
	}
	byID := func(a, b replica.Broker) int { return cmp.Compare(a.ID, b.ID) }
	slices.SortFunc(c.Brokers, byID)
	c.Down = slices.SortedFunc(maps.Values(down), byID)
	return c, nil
}

// adminMetadataRequest asks for every topic if topics is nil, and creates none.
func adminMetadataRequest(topics ...string) *kmsg.MetadataRequest {
	req := &kmsg.MetadataRequest{Version: 7}
	if topics != nil {
		req.Topics = make([]kmsg.MetadataRequestTopic, len(topics))
	}
	for i := range topics {
		req.Topics[i].Topic = &topics[i]
	}
	return req
}

// metadata avoids kafka-go's Client, which serves a cached copy and shows a broker that is down as broker 0.
func (a *Admin) metadata(ctx context.Context, topics ...string) (*kmsg.MetadataResponse, error) {
	var resp kmsg.MetadataResponse
	return &resp, a.client.Any(ctx, adminMetadataRequest(topics...), &resp)
}

func layoutInMetadata(view *kmsg.MetadataResponse, topic string) (replica.Layout, error) {
	for _, t := range view.Topics {
		if adminText(t.Topic) == topic {
			return layoutOfTopic(t)
		}
	}
	return nil, kafkago.UnknownTopicOrPartition
}

// layoutOfTopic ignores the partitions' own errors: one with no leader still lists its replicas.
func layoutOfTopic(t kmsg.MetadataResponseTopic) (replica.Layout, error) {
	if err := wire.Code(t.ErrorCode); err != nil {
		return nil, err
	}
	layout := make(replica.Layout, len(t.Partitions))
	for _, p := range t.Partitions {
		if p.Partition < 0 || int(p.Partition) >= len(layout) {
			return nil, fmt.Errorf("the broker lists partition %d among only %d", p.Partition, len(layout))
		}
		layout[p.Partition] = convertBrokerIDs[int](p.Replicas)
	}
	return layout, layout.Validate()
}

// readMoves adds to c.Moving. Not being allowed to look fails only the plans that need to know.
func (a *Admin) readMoves(ctx context.Context, view *kmsg.MetadataResponse, c *Cluster) error {
	req := kmsg.ListPartitionReassignmentsRequest{TimeoutMillis: int32(adminWait.Milliseconds())}
	var resp kmsg.ListPartitionReassignmentsResponse
	err := a.askController(ctx, view, &req, &resp)
	if err == nil {
		err = adminRefusal(resp.ErrorCode, resp.ErrorMessage)
	}
	if errors.Is(err, kafkago.ClusterAuthorizationFailed) {
		c.movesUnknown = fmt.Errorf("listing the reassignments under way needs Describe on the cluster: %w", err)
		return nil
	} else if err != nil {
		return fmt.Errorf("list the reassignments under way: %w", err)
	}
	for _, t := range resp.Topics {
		if len(t.Partitions) > 0 {
			c.Moving = append(c.Moving, t.Topic)
		}
	}
	slices.Sort(c.Moving)
	c.Moving = slices.Compact(c.Moving)
	return nil
}

// fencedBrokers returns the brokers that are registered but down, with their racks. Before Kafka 4.0 it finds none.
func (a *Admin) fencedBrokers(ctx context.Context, view *kmsg.MetadataResponse) (map[int]replica.Broker, error) {
	var versions kmsg.ApiVersionsResponse
	if err := a.askController(ctx, view, &kmsg.ApiVersionsRequest{}, &versions); err != nil {
		return nil, err
	}
	req := kmsg.DescribeClusterRequest{Version: 2, EndpointType: 1, IncludeFencedBrokers: true}
	fenced := map[int]replica.Broker{}
	if !slices.ContainsFunc(versions.ApiKeys, func(k kmsg.ApiVersionsResponseApiKey) bool {
		return k.ApiKey == req.Key() && k.MaxVersion >= req.Version
	}) {
		return fenced, nil
	}
	var resp kmsg.DescribeClusterResponse
	if err := a.askController(ctx, view, &req, &resp); err != nil {
		return nil, err
	}
	for _, b := range resp.Brokers {
		if b.IsFenced {
			fenced[int(b.NodeID)] = replica.Broker{ID: int(b.NodeID), Rack: adminText(b.Rack)}
		}
	}
	return fenced, adminRefusal(resp.ErrorCode, resp.ErrorMessage)
}

func adminText(s *string) string { return *cmp.Or(s, new(string)) }
