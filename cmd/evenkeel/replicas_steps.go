package main

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/core/replica"
)

// cost is what a reassignment takes. Bytes is nil if sizes are unknown.
type cost struct {
	Partitions    int    `json:"partitions"`
	Copies        int    `json:"copies"`
	Bytes         *int64 `json:"bytes,omitempty"`
	LeaderChanges int    `json:"leader_changes"`
}

type planSummary struct {
	cost
	Steps []planStep `json:"steps"`
}

type planStep struct {
	cost
	File     string     `json:"file,omitempty"`
	Rollback string     `json:"rollback,omitempty"`
	Moves    []planMove `json:"moves"`
}

type planMove struct {
	Topic     string `json:"topic"`
	Partition int    `json:"partition"`
	From      []int  `json:"from"`
	To        []int  `json:"to"`
}

// toolCommand is a command line for the operator to run.
type toolCommand struct {
	Purpose string `json:"purpose"`
	Line    string `json:"line"`
}

func (c *cluster) costOf(moves kafka.Reassignment) cost {
	total := cost{Partitions: len(moves), Copies: moves.Copies()}
	if c.Sizes != nil {
		total.Bytes = new(moves.Bytes())
	}
	for _, m := range moves {
		if m.From[0] != m.To[0] {
			total.LeaderChanges++
		}
	}
	return total
}

func (r *replicasReport) addSteps(c *cluster, moves kafka.Reassignment, o replicasOptions) error {
	r.Plan = &planSummary{cost: c.costOf(moves), Steps: []planStep{}}
	steps := moves.Steps(o.step)
	if o.out != "" {
		if err := checkNoPlanIn(o.out); err != nil {
			return err
		}
	}
	for i, step := range steps {
		s := planStep{cost: c.costOf(step)}
		for _, m := range step {
			s.Moves = append(s.Moves, planMove{m.Topic, m.Partition, m.From, m.To})
		}
		if o.out != "" {
			// Padded, so that a shell lists the steps in order.
			suffix := fmt.Sprintf("-%0*d.json", len(strconv.Itoa(len(steps))), i+1)
			s.File, s.Rollback = filepath.Join(o.out, "step"+suffix), filepath.Join(o.out, "rollback"+suffix)
			// No step exists without its rollback.
			if err := writeMoves(s.Rollback, step.Reverse()); err != nil {
				return err
			}
			if err := writeMoves(s.File, step); err != nil {
				return err
			}
		}
		r.Plan.Steps = append(r.Plan.Steps, s)
	}
	if len(steps) > 0 && o.out != "" {
		r.Commands = reassignCommands(c, r.Plan)
	}
	return nil
}

// checkNoPlanIn keeps an earlier plan's rollback from being overwritten, and its steps from being taken for this one's.
func checkNoPlanIn(dir string) error {
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("--out: %w", err)
	}
	for _, entry := range entries {
		if name := entry.Name(); strings.HasSuffix(name, ".json") && (strings.HasPrefix(name, "step-") || strings.HasPrefix(name, "rollback-")) {
			return fmt.Errorf("--out: %s already holds a plan (%s); choose another directory", dir, name)
		}
	}
	return nil
}

func writeMoves(path string, moves kafka.Reassignment) error {
	var file bytes.Buffer
	if err := moves.WriteJSON(&file); err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return os.WriteFile(path, file.Bytes(), 0o644)
}

func (c *cluster) tool(name string) string {
	line := name + " --bootstrap-server " + shellWord(cmp.Or(c.bootstrap, "HOST:PORT"))
	if c.secure {
		line += " --command-config client.properties"
	}
	return line
}

func reassignCommands(c *cluster, plan *planSummary) []toolCommand {
	tool := c.tool("kafka-reassign-partitions.sh") + " --reassignment-json-file "
	first, throttle := plan.Steps[0], ""
	if plan.Copies > 0 {
		throttle = " --throttle 50000000"
	}
	commands := []toolCommand{
		{"Start a step", tool + shellWord(first.File) + " --execute" + throttle},
		{"Repeat until the step is complete, which lifts any throttle", tool + shellWord(first.File) + " --verify"},
		{"To undo a completed step", tool + shellWord(first.Rollback) + " --execute" + throttle},
	}
	if plan.LeaderChanges > 0 {
		commands = slices.Insert(commands, 2, toolCommand{
			"After the last step, to switch leaders now rather than at the next automatic election",
			c.tool("kafka-leader-election.sh") + " --election-type preferred --all-topic-partitions",
		})
	}
	return commands
}

// topicsCommand takes the whole layout, since Kafka's tool wants the old partitions too.
func topicsCommand(c *cluster, plan kafka.TopicPlan, whole replica.Layout) toolCommand {
	rows := make([]string, len(whole))
	for p, ids := range whole {
		rows[p] = strings.ReplaceAll(strings.Trim(fmt.Sprint(ids), "[]"), " ", ":")
	}
	line := c.tool("kafka-topics.sh") + " --topic " + shellWord(plan.Topic) + " --replica-assignment " + strings.Join(rows, ",")
	if plan.FirstPartition == 0 {
		return toolCommand{"Create the topic", line + " --create"}
	}
	return toolCommand{"Add the partitions", fmt.Sprintf("%s --alter --partitions %d", line, len(whole))}
}
