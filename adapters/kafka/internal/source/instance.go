package source

import (
	"cmp"
	"context"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/internal/kafka/client"
)

// checkResumed follows a static member's first assignment. The broker hands back the old one with no rebalance, though
// the group may have been waiting for this member to start one: after a drain, or as the leader of a topic that grew.
// ctx ends at the next join.
func (g *group) checkResumed(ctx context.Context) {
	assigned, err := g.countAssigned(ctx)
	if err = cmp.Or(err, g.topics.Refresh(ctx, g.topics.names()...)); err == nil && g.topics.covered(assigned) {
		return
	}
	if ctx.Err() == nil {
		g.log.Info("kafka: some partitions may have no owner; rebalancing")
		g.client.ForceRebalance()
	}
}

// countAssigned returns how many partitions of each topic the group's members have.
func (g *group) countAssigned(ctx context.Context) (map[string]int, error) {
	resp, err := (&kmsg.DescribeGroupsRequest{Groups: []string{g.cfg.Group}}).RequestWith(ctx, g.client)
	if err != nil {
		return nil, err
	}
	counts := map[string]int{}
	for _, group := range resp.Groups {
		err = cmp.Or(err, client.Code(group.ErrorCode))
		for _, member := range group.Members {
			share, _ := kgo.ParseConsumerSyncAssignment(member.MemberAssignment) // one that is empty has no bytes
			for topic, partitions := range share {
				counts[topic] += len(partitions)
			}
		}
	}
	return counts, err
}
