package main

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"
)

const (
	barWidth  = 20
	maxTopics = 10 // listed
	// One topic is drawn partition by partition, up to this size.
	maxGridRows, maxGridColumns = 64, 16
)

func (r *replicasReport) print(out io.Writer) {
	before, after := r.Before, cmp.Or(r.After, r.Before)
	partitions := 0
	for _, t := range after.Topics {
		partitions += len(t.Partitions)
	}
	fmt.Fprintf(out, "%s, %s, %s", counted(len(after.Brokers), "broker"), counted(len(after.Topics), "topic"), counted(partitions, "partition"))
	if r.After != nil {
		fmt.Fprint(out, " (before -> after)")
	}
	fmt.Fprint(out, "\n\n")
	printBrokers(out, before, after)
	if len(after.Topics) > 0 {
		fmt.Fprintln(out)
		printTopics(out, before, after)
	}
	if len(after.Topics) == 1 && partitions <= maxGridRows && len(after.Brokers) <= maxGridColumns {
		fmt.Fprintln(out)
		printGrid(out, before, r.After)
	}
	printRisks(out, "Now", before)
	if r.After != nil {
		printRisks(out, "After the plan", after)
	}
	if r.Plan != nil {
		r.Plan.print(out)
	}
	for _, c := range r.Commands {
		fmt.Fprintf(out, "\n%s:\n  %s\n", c.Purpose, c.Line)
	}
	printNotes(out, r.Notes)
}

func change(before, after string) string {
	if before == after {
		return after
	}
	return before + " -> " + after
}

func printBrokers(out io.Writer, before, after *clusterView) {
	// The bar shows bytes if there are any, and replicas otherwise.
	load, measure := func(b brokerView) float64 { return float64(b.Replicas) }, "replicas"
	if slices.ContainsFunc(after.Brokers, func(b brokerView) bool { return b.Bytes != nil && *b.Bytes > 0 }) {
		load, measure = func(b brokerView) float64 { return float64(*b.Bytes) }, "size"
	}
	most := 1.0
	for _, b := range slices.Concat(before.Brokers, after.Brokers) {
		most = max(most, load(b))
	}
	rows := [][]string{{"BROKER", "RACK", "STATE", "REPLICAS", "LEADERS", "SIZE (ALL TOPICS)", "BY " + strings.ToUpper(measure), "IF IT FAILS"}}
	for i, b := range after.Brokers {
		was, bytes := before.Brokers[i], ""
		if b.Bytes != nil {
			bytes = change(size(*was.Bytes), size(*b.Bytes))
		}
		old, now := int(barWidth*load(was)/most+0.5), int(barWidth*load(b)/most+0.5)
		bar := strings.Repeat("#", min(old, now)) + strings.Repeat("+", max(now-old, 0)) + strings.Repeat("-", max(old-now, 0))
		rows = append(rows, []string{
			strconv.Itoa(b.ID), b.Rack, b.State, change(number(was.Replicas), number(b.Replicas)),
			change(number(was.Leaders), number(b.Leaders)), bytes, bar, describeFailover(b.Failover, b.Offline),
		})
	}
	printTable(out, rows)
}

func describeFailover(successors map[int]int, offline int) string {
	var parts []string
	if counts := slices.Collect(maps.Values(successors)); len(counts) == 1 {
		parts = append(parts, fmt.Sprintf("broker %d takes over %s", slices.Collect(maps.Keys(successors))[0], counted(counts[0], "leader")))
	} else if len(counts) > 1 {
		parts = append(parts, fmt.Sprintf("%d brokers take over %s each", len(counts), describeSpan([2]int{slices.Min(counts), slices.Max(counts)})))
	}
	if offline > 0 {
		parts = append(parts, counted(offline, "partition")+" offline")
	}
	return strings.Join(parts, "; ")
}

func describeSpan(span [2]int) string {
	if span[0] == span[1] {
		return number(span[0])
	}
	return number(span[0]) + " to " + number(span[1])
}

// printTopics lists the least even topics first.
func printTopics(out io.Writer, before, after *clusterView) {
	order := make([]int, len(after.Topics))
	for i := range order {
		order[i] = i
	}
	gap := func(t topicView) int { return t.Replicas[1] - t.Replicas[0] + t.Leaders[1] - t.Leaders[0] }
	slices.SortStableFunc(order, func(i, j int) int {
		return cmp.Or(gap(after.Topics[j])-gap(after.Topics[i]), gap(before.Topics[j])-gap(before.Topics[i]))
	})
	rows := [][]string{{"TOPIC", "PARTITIONS", "REPLICAS PER BROKER", "LEADERS PER BROKER"}}
	for _, i := range order[:min(len(order), maxTopics)] {
		was, t := before.Topics[i], after.Topics[i]
		rows = append(rows, []string{
			t.Name, change(number(len(was.Partitions)), number(len(t.Partitions))),
			change(describeSpan(was.Replicas), describeSpan(t.Replicas)), change(describeSpan(was.Leaders), describeSpan(t.Leaders)),
		})
	}
	printTable(out, rows)
	if len(order) > maxTopics {
		fmt.Fprintf(out, "and %s more, none less even; --topics NAME draws one\n", number(len(order)-maxTopics))
	}
}

// printGrid draws the only topic with a column for each broker, and beside that what a plan makes of it.
func printGrid(out io.Writer, before, after *clusterView) {
	last := cmp.Or(after, before).Topics[0].Partitions
	rows := make([][]string, 1+len(last))
	rows[0] = []string{"PARTITION / BROKER"}
	for i, p := range last {
		rows[1+i] = []string{strconv.Itoa(p.ID)}
	}
	for _, v := range []*clusterView{before, after} {
		if v == nil || len(v.Topics[0].Partitions) == 0 {
			continue
		}
		if len(rows[0]) > 1 {
			for i := range rows {
				rows[i] = append(rows[i], " -> ")
			}
		}
		for _, b := range v.Brokers {
			rows[0] = append(rows[0], strconv.Itoa(b.ID))
			for i := range last {
				cell := "."
				if partitions := v.Topics[0].Partitions; i < len(partitions) {
					if place := slices.Index(partitions[i].Replicas, b.ID); place == 0 {
						cell = "L"
					} else if place > 0 {
						cell = strconv.Itoa(place + 1)
					}
				}
				rows[1+i] = append(rows[1+i], cell)
			}
		}
	}
	printTable(out, rows)
	fmt.Fprintln(out, "L is the preferred leader; 2, 3 and so on take over in that order.")
}

func printRisks(out io.Writer, when string, v *clusterView) {
	if n := len(v.RackViolations); n > 0 {
		fmt.Fprintf(out, "\n%s, %s could be on more racks: %s.\n", when, counted(n, "partition"), escape(someOf(v.RackViolations)))
	}
	if o := v.Outage; o != nil && slices.ContainsFunc(v.Brokers, func(b brokerView) bool { return b.Replicas > 0 }) {
		effect := cmp.Or(describeFailover(o.Failover, len(o.Offline)), "no leader changes")
		if len(o.Offline) > 0 {
			effect += " (" + escape(someOf(o.Offline)) + ")"
		}
		fmt.Fprintf(out, "\n%s, without broker %s: %s.\n", when, someOf(o.Failed), effect)
	}
}

func (c cost) String() string {
	copies := counted(c.Copies, "replica")
	if c.Bytes != nil {
		copies += " (" + size(*c.Bytes) + ")"
	}
	return fmt.Sprintf("changes %s, copies %s and moves %s", counted(c.Partitions, "partition"), copies, counted(c.LeaderChanges, "leader"))
}

func (p *planSummary) print(out io.Writer) {
	if len(p.Steps) == 0 {
		fmt.Fprintln(out, "\nThere is nothing to change.")
		return
	}
	fmt.Fprintf(out, "\nThe plan %s, in %s.\n", p.cost, counted(len(p.Steps), "step"))
	first, last := p.Steps[0], p.Steps[len(p.Steps)-1]
	switch {
	case first.File == "":
		fmt.Fprintln(out, "Add --out DIRECTORY to write it for kafka-reassign-partitions.")
	case len(p.Steps) == 1:
		fmt.Fprintf(out, "Wrote %s and %s.\n", escape(first.File), escape(first.Rollback))
	default:
		fmt.Fprintf(out, "Wrote %s to %s, each with its rollback. Run them one at a time.\n", escape(first.File), escape(last.File))
	}
}
