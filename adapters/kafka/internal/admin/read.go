package admin

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/core/replica"
	"github.com/evenkeel/evenkeel/internal/kafka/client"
)

// Snapshot has the fields of a kafka.Cluster.
type Snapshot struct {
	Brokers, Down []replica.Broker
	Topics        map[string]replica.Layout
	Moving        []string
	// MovesUnknown is set if the caller may not list reassignments. That fails only the plans that need to know.
	MovesUnknown error
}

// Snapshot reads the brokers and the layout of every topic that the caller may describe.
func (c Client) Snapshot(ctx context.Context) (*Snapshot, error) {
	s := &Snapshot{Topics: map[string]replica.Layout{}}
	down, err := c.fencedBrokers(ctx)
	if err != nil {
		return nil, err
	}
	view, err := (&kmsg.MetadataRequest{Topics: []kmsg.MetadataRequestTopic{}}).RequestWith(ctx, c) // brokers only
	if err != nil {
		return nil, err
	}
	// Moves are listed before and after the layouts, so that one that starts or ends meanwhile is not missed.
	if err := s.readMoves(ctx, controller{c, view}); err != nil {
		return nil, err
	}
	if view, err = metadata(ctx, c); err != nil {
		return nil, err
	}
	if err := s.readMoves(ctx, controller{c, view}); err != nil {
		return nil, err
	}

	for _, t := range view.Topics {
		layout, err := layoutOf(t)
		if client.Is(err, kafkago.UnknownTopicOrPartition) {
			continue // it is being deleted
		} else if err != nil {
			return nil, fmt.Errorf("topic %q: %w", text(t.Topic), err)
		}
		s.Topics[text(t.Topic)] = layout
		for _, ids := range layout {
			for _, id := range ids {
				down[id] = replica.Broker{ID: id, Rack: down[id].Rack}
			}
		}
	}
	// A broker that does not tell counts as open. If it is cordoned after all, Kafka refuses the plan and says why.
	dirs, _ := c.logDirs(ctx, view.Brokers, []kmsg.DescribeLogDirsRequestTopic{})
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	for i, b := range view.Brokers {
		s.Brokers = append(s.Brokers, replica.Broker{ID: int(b.NodeID), Rack: text(b.Rack), Cordoned: allCordoned(dirs[i])})
		delete(down, int(b.NodeID))
	}
	byID := func(a, b replica.Broker) int { return cmp.Compare(a.ID, b.ID) }
	slices.SortFunc(s.Brokers, byID)
	s.Down = slices.SortedFunc(maps.Values(down), byID)
	return s, nil
}

// metadata asks for every topic if topics is nil, and creates none.
func metadata(ctx context.Context, from kmsg.Requestor, topics ...string) (*kmsg.MetadataResponse, error) {
	var req kmsg.MetadataRequest
	for i := range topics {
		req.Topics = append(req.Topics, kmsg.MetadataRequestTopic{Topic: &topics[i]})
	}
	return req.RequestWith(ctx, from)
}

func findLayout(view *kmsg.MetadataResponse, topic string) (replica.Layout, error) {
	for _, t := range view.Topics {
		if text(t.Topic) == topic {
			return layoutOf(t)
		}
	}
	return nil, kafkago.UnknownTopicOrPartition
}

// layoutOf ignores the partitions' own errors: one with no leader still lists its replicas.
func layoutOf(t kmsg.MetadataResponseTopic) (replica.Layout, error) {
	if err := client.Code(t.ErrorCode); err != nil {
		return nil, err
	}
	layout := make(replica.Layout, len(t.Partitions))
	for _, p := range t.Partitions {
		if p.Partition < 0 || int(p.Partition) >= len(layout) {
			return nil, fmt.Errorf("the broker lists partition %d among only %d", p.Partition, len(layout))
		}
		layout[p.Partition] = client.ConvertIDs[int](p.Replicas)
	}
	return layout, layout.Validate()
}

// readMoves adds to s.Moving.
func (s *Snapshot) readMoves(ctx context.Context, from controller) error {
	resp, err := (&kmsg.ListPartitionReassignmentsRequest{TimeoutMillis: waitMillis}).RequestWith(ctx, reader{from})
	if err == nil {
		err = refusal(resp.ErrorCode, resp.ErrorMessage)
	}
	if client.Is(err, kafkago.ClusterAuthorizationFailed) {
		s.MovesUnknown = fmt.Errorf("listing the reassignments under way needs Describe on the cluster: %w", err)
		return nil
	} else if err != nil {
		return fmt.Errorf("list the reassignments under way: %w", err)
	}
	for _, t := range resp.Topics {
		if len(t.Partitions) > 0 {
			s.Moving = append(s.Moving, t.Topic)
		}
	}
	slices.Sort(s.Moving)
	s.Moving = slices.Compact(s.Moving)
	return nil
}

// fencedBrokers returns the brokers that are registered but down, with their racks. Before Kafka 4.0 it finds none.
func (c Client) fencedBrokers(ctx context.Context) (map[int]replica.Broker, error) {
	versions, err := new(kmsg.ApiVersionsRequest).RequestWith(ctx, c)
	if err != nil {
		return nil, err
	}
	req := kmsg.DescribeClusterRequest{EndpointType: 1, IncludeFencedBrokers: true}
	fenced := map[int]replica.Broker{}
	if !slices.ContainsFunc(versions.ApiKeys, func(k kmsg.ApiVersionsResponseApiKey) bool {
		return k.ApiKey == req.Key() && k.MaxVersion >= 2
	}) {
		return fenced, nil
	}
	resp, err := req.RequestWith(ctx, c)
	if err != nil {
		return nil, err
	}
	for _, b := range resp.Brokers {
		if b.IsFenced {
			fenced[int(b.NodeID)] = replica.Broker{ID: int(b.NodeID), Rack: text(b.Rack)}
		}
	}
	return fenced, refusal(resp.ErrorCode, resp.ErrorMessage)
}
