package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/evenkeel/evenkeel/adapters/kafka"
)

const replicasUsage = `Shows where a Kafka cluster keeps its replicas, or plans a change for Kafka's own
tools to carry out. It never changes the cluster.

Usage: evenkeel replicas [ACTION] (--brokers ADDRESSES | --file FILE | --example) [flags]

Actions:
  show                       draw the cluster (the default)
  rebalance                  even out each topic and the totals, with few copies
  leaders                    even out the leaders and their failover, with no copy
  bytes                      even out the bytes on disk, copying few
  drain ID...                move these brokers' replicas, and no others
  replace OLD NEW            give one broker's place to another
  factor N                   change the replication factor
  new TOPIC PARTITIONS N     lay out a new topic with N replicas
  grow TOPIC PARTITIONS      lay out the partitions that bring a topic to this many

Examples:
  evenkeel replicas --brokers localhost:9092
  evenkeel replicas drain 3 --brokers localhost:9092 --out drain-3
  evenkeel replicas rebalance --file current.json --add 4,5 --topics orders
`

// actionArguments says what follows each action.
var actionArguments = map[string]string{
	"show": "", "rebalance": "", "leaders": "", "bytes": "", "drain": "ID...", "replace": "OLD NEW", "factor": "N",
	"new": "TOPIC PARTITIONS N", "grow": "TOPIC PARTITIONS",
}

// action is a parsed action.
type action struct {
	name    string
	topic   string // of new and grow
	numbers []int  // broker ids or counts
}

func parseAction(words []string) (a action, err error) {
	if len(words) == 0 {
		return action{name: "show"}, nil
	}
	a.name, words = strings.ToLower(words[0]), splitList(strings.Join(words[1:], " "))
	wanted, known := actionArguments[a.name]
	if !known {
		return a, usagef("%q is not an action; choose from %s", a.name, strings.Join(slices.Sorted(maps.Keys(actionArguments)), ", "))
	}
	if len(words) != len(strings.Fields(wanted)) && (a.name != "drain" || len(words) == 0) {
		return a, usagef(`write "evenkeel replicas %s", with any topics in --topics`, strings.TrimSpace(a.name+" "+wanted))
	}
	if strings.HasPrefix(wanted, "TOPIC") {
		a.topic, words = words[0], words[1:]
	}
	for _, word := range words {
		n, err := strconv.ParseUint(word, 10, 31)
		if err != nil {
			return a, usagef(`%q is not a whole number; write "evenkeel replicas %s %s"`, word, a.name, wanted)
		}
		a.numbers = append(a.numbers, int(n))
	}
	return a, nil
}

type replicasOptions struct {
	action
	source       *clusterFlags
	topics       []string
	remove, fail []int
	out          string
	step         kafka.StepLimit
	json         bool
}

// emptied returns the brokers that the plan takes out of use.
func (o replicasOptions) emptied() []int {
	switch o.name {
	case "drain":
		return slices.Concat(o.remove, o.numbers)
	case "replace":
		return slices.Concat(o.remove, o.numbers[:1])
	}
	return o.remove
}

func parseReplicas(args []string, p process) (o replicasOptions, err error) {
	f := newFlagSet("replicas", replicasUsage)
	f.list(&o.topics, "topics", "show or change only the topics with these `names`")
	f.alias("topic", "topics")
	f.brokerIDs(&o.remove, "remove", "`ids` of brokers that the plan also empties")
	f.brokerIDs(&o.fail, "fail", "`ids` of brokers whose joint failure to report on")
	f.StringVar(&o.out, "out", "", "write the steps and their rollbacks to this `directory`")
	f.IntVar(&o.step.Partitions, "step-partitions", 1000, "the most partitions in one step, `n` up to 10000")
	f.Func("step-bytes", "the most to copy in one step, a `size` such as 500GiB", func(text string) error {
		bytes, err := humanize.ParseBytes(strings.TrimSpace(text))
		if err != nil || bytes == 0 || bytes > math.MaxInt64 {
			return errors.New("write a size such as 500GiB")
		}
		o.step.Bytes = int64(bytes)
		return nil
	})
	f.section("Flags", "topics", "remove", "fail", "out", "step-partitions", "step-bytes", "json")
	o.source = addClusterFlags(f)
	words, err := f.parse(args, p.stdout)
	if err != nil {
		return o, err
	}
	if o.action, err = parseAction(words); err != nil {
		return o, err
	}
	o.json = f.json
	var misplaced string
	switch o.name {
	case "show":
		misplaced = f.given("remove", "out", "step-partitions", "step-bytes")
	case "new", "grow":
		misplaced = f.given("topics", "out", "step-partitions", "step-bytes")
	case "leaders":
		misplaced = f.given("remove")
	}
	if misplaced != "" {
		return o, usagef(`--%s does not go with the action %s; see "evenkeel replicas --help"`, misplaced, o.name)
	}
	return o, inRange("step-partitions", o.step.Partitions, 1, kafka.MaxStepPartitions)
}

// replicasReport is the command's output.
type replicasReport struct {
	Before   *clusterView  `json:"before"`
	After    *clusterView  `json:"after,omitempty"`
	Plan     *planSummary  `json:"plan,omitempty"`
	Commands []toolCommand `json:"commands,omitempty"`
	Notes    []string      `json:"notes,omitempty"`
}

func runReplicas(ctx context.Context, args []string, p process) error {
	o, err := parseReplicas(args, p)
	if err != nil {
		return err
	}
	c, err := o.source.load(ctx, p, o.name == "bytes" || o.step.Bytes > 0)
	if err != nil {
		return err
	}
	var r replicasReport
	if o.topic != "" {
		err = r.planTopic(c, o)
	} else {
		err = r.planMoves(c, o)
	}
	if err != nil {
		return err
	}
	r.Notes = append(c.notes, r.Notes...)
	if o.json {
		return printJSON(p.stdout, r)
	}
	r.print(p.stdout)
	return nil
}

func (r *replicasReport) planMoves(c *cluster, o replicasOptions) (err error) {
	if r.Before, err = c.view(c.Topics, o.topics, o.fail, nil); err != nil || o.name == "show" {
		return err
	}
	rest, err := c.Without(o.remove...)
	if err != nil {
		return err
	}
	var moves kafka.Reassignment
	switch o.name {
	case "rebalance":
		moves, err = rest.PlanRebalance(o.topics...)
	case "leaders":
		moves, err = rest.PlanLeaders(o.topics...)
	case "bytes":
		moves, err = rest.PlanBytes(o.topics...)
	case "drain":
		moves, err = c.PlanDrain(o.emptied(), o.topics...)
	case "replace":
		moves, err = rest.PlanReplace(o.numbers[0], o.numbers[1], o.topics...)
	case "factor":
		moves, err = rest.PlanReplicas(o.numbers[0], o.topics...)
	}
	if err != nil {
		return err
	}
	after := make(layouts, len(c.Topics))
	for name, layout := range c.Topics {
		after[name] = slices.Clone(layout)
	}
	for i, m := range moves {
		after[m.Topic][m.Partition], moves[i].Partition = m.To, c.partitionID(m.Topic, m.Partition)
	}
	if r.After, err = c.view(after, o.topics, o.fail, o.emptied()); err != nil {
		return err
	}
	r.noteRisks(c, moves)
	return r.addSteps(c, moves, o)
}

func (r *replicasReport) noteRisks(c *cluster, moves kafka.Reassignment) {
	if slices.ContainsFunc(moves, func(m kafka.PartitionMove) bool { return len(m.To) < len(m.From) }) {
		r.Notes = append(r.Notes, "Check min.insync.replicas before you lower a replication factor.")
	}
	for _, b := range c.Brokers {
		if b.Cordoned && slices.ContainsFunc(moves, func(m kafka.PartitionMove) bool { return slices.Contains(m.From, b.ID) }) {
			r.Notes = append(r.Notes, fmt.Sprintf("Kafka refuses a rollback onto broker %d while it is cordoned.", b.ID))
		}
	}
}

func (r *replicasReport) planTopic(c *cluster, o replicasOptions) error {
	rest, err := c.Without(o.remove...)
	if err != nil {
		return err
	}
	var plan kafka.TopicPlan
	switch {
	case o.name == "new":
		plan, err = rest.PlanTopic(o.topic, o.numbers[0], o.numbers[1])
	case c.partitionIDs[o.topic] != nil:
		err = fmt.Errorf("the file lists only some partitions of %s, and growing it needs all", o.topic)
	default:
		plan, err = rest.PlanPartitions(o.topic, o.numbers[0])
	}
	if err != nil {
		return err
	}
	before, after := maps.Clone(c.Topics), maps.Clone(c.Topics)
	before[o.topic], after[o.topic] = c.Topics[o.topic], slices.Concat(c.Topics[o.topic], plan.Layout)
	if r.Before, err = c.view(before, []string{o.topic}, o.fail, o.remove); err != nil {
		return err
	}
	if r.After, err = c.view(after, []string{o.topic}, o.fail, o.remove); err != nil {
		return err
	}
	r.Commands = []toolCommand{topicsCommand(c, plan, after[o.topic])}
	return nil
}
