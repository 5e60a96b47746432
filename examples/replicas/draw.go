package main

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/core/replica"
)

// draw prints a grid with a column for each broker, then the report.
func draw(out io.Writer, cluster *kafka.Cluster, layout replica.Layout, failed []int) error {
	// Inspect wants racks on all brokers or none, and a broker that is down may not show its rack.
	racked := slices.ContainsFunc(cluster.Brokers, func(b replica.Broker) bool { return b.Rack != "" })
	known := slices.DeleteFunc(slices.Clone(cluster.Down), func(b replica.Broker) bool { return racked != (b.Rack != "") })
	report, err := replica.Inspect(append(known, cluster.Brokers...), layout)
	if err != nil {
		return err
	}
	failures := [][]int{failed}
	if len(failed) == 0 {
		failures = nil
		for _, load := range report.Loads {
			failures = append(failures, []int{load.ID})
		}
	}
	var outages strings.Builder
	for _, ids := range failures {
		outage, err := report.Outage(ids...)
		if err != nil {
			return err
		}
		var heirs []string
		for _, f := range outage.Failovers {
			heirs = append(heirs, fmt.Sprintf("%d from %d to %d", len(f.Partitions), f.From, f.To))
		}
		fmt.Fprintf(&outages, "Without broker %s: offline partitions: %s; leaderships moved: %s\n",
			list(ids), list(outage.Offline), cmp.Or(strings.Join(heirs, ", "), "none"))
	}

	grid := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	row := func(label string, cell func(replica.Load) string) {
		cells := []string{label}
		for _, load := range report.Loads {
			cells = append(cells, cell(load))
		}
		fmt.Fprintln(grid, strings.Join(cells, "\t"))
	}
	row("broker", func(l replica.Load) string { return strconv.Itoa(l.ID) })
	if racked {
		row("rack", func(l replica.Load) string { return cmp.Or(l.Rack, "?") })
	}
	for p, ids := range layout {
		row(fmt.Sprint("partition ", p), func(l replica.Load) string {
			switch position := slices.Index(ids, l.ID); position {
			case -1:
				return "."
			case 0:
				return "L"
			default:
				return strconv.Itoa(position + 1)
			}
		})
	}
	row("replicas", func(l replica.Load) string { return strconv.Itoa(l.Replicas) })
	row("leaders", func(l replica.Load) string { return strconv.Itoa(l.Leaders) })
	if err := grid.Flush(); err != nil {
		return err
	}
	fmt.Fprintln(out, "\nL is the preferred leader; 2, 3 and so on take over in that order.")
	for _, b := range cluster.Down {
		fmt.Fprintf(out, "Broker %d is down.\n", b.ID)
	}
	_, err = fmt.Fprintf(out, "Partitions on too few racks: %s\n%s", list(report.RackViolations), &outages)
	return err
}

func list(numbers []int) string {
	return cmp.Or(strings.ReplaceAll(strings.Trim(fmt.Sprint(numbers), "[]"), " ", ", "), "none")
}
