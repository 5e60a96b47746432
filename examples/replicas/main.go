// Replicas draws a replica layout and its report, and can plan a rebalance. It never changes a cluster.
//
//	go run ./examples/replicas
//	go run ./examples/replicas -racks a,a,b,c -fail 0,1
//	go run ./examples/replicas -add 2
//	go run ./examples/replicas -brokers localhost:9092 -topic orders -remove 3 -json move.json
package main

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/core/replica"
)

// maxNodes keeps a mistyped count from drawing without end.
const maxNodes = 1000

type options struct {
	brokers, topic, json string
	nodes, add           int
	racks                []string
	spec                 replica.Spec
	remove, fail         []int
	rebalance            bool
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, os.Args[1:], os.Stdout)
	stop()
	if err != nil && !errors.Is(err, flag.ErrHelp) {
		fmt.Fprintln(os.Stderr, "replicas:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string, out io.Writer) error {
	o, err := parse(args, out)
	if err != nil {
		return err
	}
	cluster, err := o.cluster(ctx)
	if err != nil {
		return err
	}
	layout, ok := cluster.Topics[o.topic]
	if !ok {
		return fmt.Errorf("topic %q does not exist", o.topic)
	}
	if slices.Contains(cluster.Moving, o.topic) {
		fmt.Fprintln(out, "The topic is being reassigned: old and new replicas are both shown.")
	}
	if err := draw(out, cluster, layout, o.fail); err != nil {
		return err
	}
	if !o.rebalance && o.add == 0 && len(o.remove) == 0 && o.json == "" {
		return nil
	}

	remaining, err := cluster.Without(o.remove...)
	if err != nil {
		return err
	}
	moves, err := remaining.PlanRebalance(o.topic)
	if err != nil {
		return err
	}
	if len(moves) == 0 {
		fmt.Fprintln(out, "\nAlready balanced: nothing to move, and no file written.")
		return nil
	}
	fmt.Fprintf(out, "\nA rebalance changes %d partitions and copies %d replicas:\n\n", len(moves), moves.Copies())
	target := slices.Clone(layout)
	for _, m := range moves {
		target[m.Partition] = m.To
	}
	stillThere := slices.DeleteFunc(o.fail, func(id int) bool { return slices.Contains(o.remove, id) })
	if err := draw(out, remaining, target, stillThere); err != nil || o.json == "" {
		return err
	}
	var file bytes.Buffer
	if err := moves.WriteJSON(&file); err != nil {
		return err
	}
	return os.WriteFile(o.json, file.Bytes(), 0o644)
}

func parse(args []string, out io.Writer) (options, error) {
	var o options
	flags := flag.NewFlagSet("replicas", flag.ContinueOnError)
	flags.SetOutput(out)
	flags.StringVar(&o.brokers, "brokers", "", "`addresses` of a real cluster; without them the cluster is made up")
	flags.StringVar(&o.topic, "topic", "", "the topic to draw; required with -brokers")
	flags.IntVar(&o.nodes, "nodes", 4, "made-up cluster: number of brokers, by default one for each of -racks")
	flags.Func("racks", "made-up cluster: rack `names`, dealt to the brokers in turn", func(s string) error {
		o.racks = append(o.racks, split(s)...)
		return nil
	})
	flags.IntVar(&o.spec.Partitions, "partitions", 16, "made-up cluster: number of partitions")
	flags.IntVar(&o.spec.Replicas, "replicas", 3, "made-up cluster: replication factor")
	flags.IntVar(&o.add, "add", 0, "made-up cluster: plan a rebalance onto this many new brokers")
	flags.Func("remove", "plan a rebalance that drains these broker `ids`", appendIDs(&o.remove))
	flags.BoolVar(&o.rebalance, "rebalance", false, "plan a rebalance on the present brokers")
	flags.StringVar(&o.json, "json", "", "write the rebalance to this `file`, for kafka-reassign-partitions")
	flags.Func("fail", "report on these broker `ids` failing together, rather than on each alone", appendIDs(&o.fail))
	if err := flags.Parse(args); err != nil {
		return o, err
	}
	given := map[string]bool{}
	flags.Visit(func(f *flag.Flag) { given[f.Name] = true })
	if len(o.racks) > 0 && !given["nodes"] {
		o.nodes = len(o.racks)
	}
	o.topic = strings.TrimSpace(o.topic)
	switch {
	case flags.NArg() > 0:
		return o, fmt.Errorf("unexpected argument %q; write a list without spaces, or quote it", flags.Arg(0))
	case given["brokers"] != (o.topic != ""):
		return o, errors.New("-brokers and -topic go together")
	case given["brokers"] && (given["nodes"] || given["racks"] || given["partitions"] || given["replicas"] || given["add"]):
		return o, errors.New("-nodes, -racks, -partitions, -replicas and -add describe a made-up cluster; leave them out with -brokers")
	case o.nodes < 1 || o.nodes > maxNodes || o.add < 0 || o.add > maxNodes:
		return o, fmt.Errorf("-nodes must be from 1 to %d, and -add from 0 to %[1]d", maxNodes)
	}
	return o, nil
}

func split(list string) []string {
	return strings.FieldsFunc(list, func(r rune) bool { return r == ',' || unicode.IsSpace(r) })
}

func appendIDs(ids *[]int) func(string) error {
	return func(list string) error {
		for _, field := range split(list) {
			id, err := strconv.Atoi(field)
			if err != nil {
				return fmt.Errorf("%q is not a broker id", field)
			}
			*ids = append(*ids, id)
		}
		return nil
	}
}

// cluster reads the real cluster, or makes one up and names its topic.
func (o *options) cluster(ctx context.Context) (*kafka.Cluster, error) {
	if o.topic != "" {
		admin, err := kafka.NewAdmin(kafka.AdminConfig{Brokers: []string{o.brokers}})
		if err != nil {
			return nil, err
		}
		defer admin.Close()
		return admin.Cluster(ctx)
	}
	brokers := make([]replica.Broker, o.nodes+o.add)
	for id := range brokers {
		brokers[id].ID = id
		if len(o.racks) > 0 {
			brokers[id].Rack = o.racks[id%len(o.racks)]
		}
	}
	layout, err := replica.Classic(brokers[:o.nodes], o.spec)
	o.topic = "example"
	return &kafka.Cluster{Brokers: brokers, Topics: map[string]replica.Layout{o.topic: layout}}, err
}
