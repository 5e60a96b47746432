package kafka

import (
	"encoding/json"
	"fmt"
	"io"

	"github.com/evenkeel/evenkeel/core/replica"
)

// PartitionMove changes one partition's replicas, or only their order and so its preferred leader.
type PartitionMove struct {
	Topic     string
	Partition int
	From, To  []int
}

// Reassignment lists the partitions that a rebalance changes, by topic and partition. It is empty if nothing needs to.
// Kafka's kafka-reassign-partitions carries it out, because that tool can throttle and cancel the copying.
type Reassignment []PartitionMove

// Copies counts the replicas that brokers will have to fetch.
func (r Reassignment) Copies() int {
	copies := 0
	for _, m := range r {
		copies += replica.Copies(replica.Layout{m.From}, replica.Layout{m.To})
	}
	return copies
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
