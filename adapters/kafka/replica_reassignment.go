package kafka

import (
	"encoding/json"
	"fmt"
	"io"

	"github.com/evenkeel/evenkeel/core/replica"
)

// MaxStepPartitions is the most partitions that Kafka's controller changes in one request.
const MaxStepPartitions = 10_000

// PartitionMove changes one partition's replicas, or only their order and so its preferred leader.
type PartitionMove struct {
	Topic     string
	Partition int
	From, To  []int
	// Bytes is the size of one replica, or 0 if [Cluster.Sizes] was not set.
	Bytes int64
}

func (m PartitionMove) copies() int {
	return replica.Copies(replica.Layout{m.From}, replica.Layout{m.To})
}

// Reassignment lists the partitions that a plan changes, by topic and partition. It is empty if nothing needs to.
// Kafka's kafka-reassign-partitions carries it out, because that tool can throttle and cancel the copying.
type Reassignment []PartitionMove

// Copies counts the replicas that brokers will have to fetch.
func (r Reassignment) Copies() int {
	copies := 0
	for _, m := range r {
		copies += m.copies()
	}
	return copies
}

// Bytes adds up the sizes of those replicas.
func (r Reassignment) Bytes() int64 {
	var bytes int64
	for _, m := range r {
		bytes += int64(m.copies()) * m.Bytes
	}
	return bytes
}

// StepLimit bounds one step of a reassignment.
type StepLimit struct {
	// Partitions defaults to [MaxStepPartitions], and is never more.
	Partitions int
	// Bytes bounds what is copied; 0 is no bound. A partition that needs more is a step of its own.
	Bytes int64
}

// Steps splits r into reassignments to run one after another. Each partition is in one step, so the cluster is sound
// after any of them, and each can be undone alone.
func (r Reassignment) Steps(limit StepLimit) []Reassignment {
	if limit.Partitions < 1 || limit.Partitions > MaxStepPartitions {
		limit.Partitions = MaxStepPartitions
	}
	var steps []Reassignment
	for len(r) > 0 {
		n := 1
		for room := limit.Bytes - r[:1].Bytes(); n < min(len(r), limit.Partitions); n++ {
			if room -= r[n : n+1].Bytes(); limit.Bytes > 0 && room < 0 {
				break
			}
		}
		steps, r = append(steps, r[:n:n]), r[n:]
	}
	return steps
}

// Reverse returns the reassignment that undoes r.
func (r Reassignment) Reverse() Reassignment {
	back := make(Reassignment, len(r))
	for i, m := range r {
		m.From, m.To = m.To, m.From
		back[i] = m
	}
	return back
}

// WriteJSON writes the file for the tool's --reassignment-json-file. The tool refuses an empty reassignment.
func (r Reassignment) WriteJSON(w io.Writer) error {
	type partition struct {
		Topic     string `json:"topic"`
		Partition int    `json:"partition"`
		Replicas  []int  `json:"replicas"`
	}
	file := struct {
		Version    int         `json:"version"`
		Partitions []partition `json:"partitions"`
	}{1, make([]partition, len(r))}
	for i, m := range r {
		file.Partitions[i] = partition{m.Topic, m.Partition, m.To}
	}
	if err := json.NewEncoder(w).Encode(file); err != nil {
		return fmt.Errorf("kafka: write the reassignment: %w", err)
	}
	return nil
}
