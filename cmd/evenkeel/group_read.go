package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/evenkeel/evenkeel/internal/kafka/client"
	"github.com/evenkeel/evenkeel/internal/kafka/commitmeta"
)

type topicPartition struct {
	topic     string
	partition int32
}

func listGroups(ctx context.Context, c *client.Client) ([]listedGroup, error) {
	listed, err := kadm.NewClient(c.Client).ListGroups(ctx)
	groups := []listedGroup{}
	for _, g := range listed.Sorted() {
		groups = append(groups, listedGroup{g.Group, g.State})
	}
	return groups, firstCause(err)
}

// firstCause drops kadm's count of the brokers that failed, which errors.Is cannot see through.
func firstCause(err error) error {
	if shards, ok := errors.AsType[*kadm.ShardErrors](err); ok && len(shards.Errs) > 0 {
		return shards.Errs[0].Err
	}
	return err
}

func readGroup(ctx context.Context, c *client.Client, name string) (*groupReport, error) {
	admin := kadm.NewClient(c.Client)
	// Asking for a group's coordinator makes a new cluster create its offsets topic, so see first that the group exists.
	if groups, err := listGroups(ctx, c); !slices.ContainsFunc(groups, func(g listedGroup) bool { return g.Group == name }) {
		return nil, cmp.Or(err, unknownGroup(groups, name))
	}
	r := &groupReport{Group: name, Members: []groupMember{}, Partitions: []groupPartition{}}
	owners, err := r.readMembers(ctx, admin)
	if err != nil {
		return nil, firstCause(err)
	}
	// Commits are read before ends, so that a commit never seems to lie past the end.
	commits, err := admin.FetchOffsets(ctx, name)
	if err = cmp.Or(err, commits.Error()); err != nil {
		return nil, fmt.Errorf("read its commits: %w", err)
	}
	seen := commits.Partitions()
	if seen == nil {
		seen = kadm.TopicsSet{}
	}
	for p := range owners {
		seen.Add(p.topic, p.partition)
	}
	logs, err := readLogs(ctx, c, admin, seen)
	if err != nil {
		return nil, err
	}
	seen.Each(func(topic string, partition int32) {
		p := groupPartition{Topic: topic, Partition: partition, Owner: owners[topicPartition{topic, partition}]}
		var commit *commitmeta.Commit
		if saved, ok := commits.Lookup(topic, partition); ok && saved.At >= 0 {
			p.Committed, commit = &saved.At, new(commitmeta.Decode(saved.At, saved.Metadata))
		}
		if log, ok := logs[topicPartition{topic, partition}]; ok {
			p.measure(commit, log)
		} else {
			p.Note = "no leader answered"
		}
		r.Partitions = append(r.Partitions, p)
	})
	r.addUp()
	return r, nil
}

func unknownGroup(groups []listedGroup, name string) error {
	var names []string
	for _, g := range groups {
		if strings.EqualFold(strings.TrimSpace(g.Group), strings.TrimSpace(name)) {
			return fmt.Errorf("it does not exist, though %q does", g.Group)
		}
		names = append(names, g.Group)
	}
	return fmt.Errorf("it does not exist, or you may not describe it; the groups are: %s", cmp.Or(someOf(names), "none"))
}

// readMembers returns each assigned partition's member id.
func (r *groupReport) readMembers(ctx context.Context, admin *kadm.Client) (map[topicPartition]string, error) {
	owners := map[topicPartition]string{}
	add := func(id string, instance *string, clientID, host string) {
		r.Members = append(r.Members, groupMember{ID: id, InstanceID: *cmp.Or(instance, new(string)), ClientID: clientID, Host: host})
	}
	described, err := admin.DescribeGroups(ctx, r.Group)
	if err != nil {
		return nil, err
	}
	classic := described[r.Group]
	if classic.State != "Dead" && !errors.Is(classic.Err, kerr.GroupIDNotFound) {
		r.State, r.Strategy = classic.State, classic.Protocol
		for _, m := range classic.Members {
			add(m.MemberID, m.InstanceID, m.ClientID, m.ClientHost)
			if assigned, ok := m.Assigned.AsConsumer(); ok {
				for _, t := range assigned.Topics {
					for _, p := range t.Partitions {
						owners[topicPartition{t.Topic, p}] = m.MemberID
					}
				}
			}
		}
		return owners, classic.Err
	}

	// A group on the consumer protocol of Kafka 4 has a request of its own.
	newer, err := admin.DescribeConsumerGroups(ctx, r.Group)
	group := newer[r.Group]
	if err = cmp.Or(firstCause(err), group.Err); err != nil {
		return nil, fmt.Errorf("it is not a consumer group: %w", err)
	}
	r.State, r.Strategy = group.State, group.AssignorName
	for _, m := range group.Members {
		add(m.MemberID, m.InstanceID, m.ClientID, m.ClientHost)
		m.Assignment.Each(func(topic string, p int32) { owners[topicPartition{topic, p}] = m.MemberID })
	}
	return owners, nil
}

// readLogs adds the topics' other partitions to the set, and leaves out of its result those whose leader does not answer.
func readLogs(ctx context.Context, c *client.Client, admin *kadm.Client, set kadm.TopicsSet) (map[topicPartition]logState, error) {
	logs, topics := map[topicPartition]logState{}, set.Topics()
	if len(topics) == 0 { // to kadm, none means all
		return logs, nil
	}
	metadata := client.NewMetadata(c)
	if err := metadata.Refresh(ctx, topics...); err != nil {
		return nil, fmt.Errorf("look up its topics: %w", err)
	}
	starts, startErr := admin.ListStartOffsets(ctx, topics...)
	ends, endErr := admin.ListEndOffsets(ctx, topics...)
	for _, topic := range topics {
		for p := range int32(len(metadata.Topic(topic).Partitions)) {
			set.Add(topic, p)
			start, hasStart := starts.Lookup(topic, p)
			if end, hasEnd := ends.Lookup(topic, p); hasStart && hasEnd && start.Err == nil && end.Err == nil {
				logs[topicPartition{topic, p}] = logState{metadata.Topic(topic).ID, start.Offset, end.Offset}
			}
		}
	}
	if err := cmp.Or(startErr, endErr); err != nil && len(logs) == 0 {
		return nil, fmt.Errorf("read its topics' offsets: %w", firstCause(err))
	}
	return logs, nil
}
