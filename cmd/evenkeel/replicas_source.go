package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/cmd/evenkeel/internal/toolfile"
	"github.com/evenkeel/evenkeel/core/replica"
)

// maxBrokers is far above any real cluster. Work for each topic grows with it.
const maxBrokers = 10_000

type layouts = map[string]replica.Layout

// cluster is a live cluster, or one from a file.
type cluster struct {
	*kafka.Cluster
	// For a topic of which a file lists only some partitions: the id of each row of its layout.
	partitionIDs map[string][]int
	bootstrap    string // for the commands to print; empty for a file
	secure       bool
	notes        []string
}

func (c *cluster) partitionID(topic string, row int) int {
	if ids := c.partitionIDs[topic]; ids != nil {
		return ids[row]
	}
	return row
}

func (c *cluster) notef(format string, args ...any) {
	c.notes = append(c.notes, fmt.Sprintf(format, args...))
}

// clusterFlags says where to find a cluster.
type clusterFlags struct {
	*connection
	file, sizes string
	example     bool
	add         []int
	racks       []string
}

func addClusterFlags(f *flagSet) *clusterFlags {
	s := &clusterFlags{connection: addConnectionFlags(f)}
	f.StringVar(&s.file, "file", "", "`file` of kafka-reassign-partitions' JSON or output; - is stdin")
	f.BoolVar(&s.example, "example", false, "make up a topic of 16 partitions on brokers 0 to 3")
	f.brokerIDs(&s.add, "add", "`ids` of brokers that hold nothing in the file")
	f.list(&s.racks, "racks", "every broker's rack, a `list` such as 0=a,1=b,2=a")
	f.StringVar(&s.sizes, "sizes", "", "`file` of kafka-log-dirs --describe output")
	f.section("Offline", "file", "example", "add", "racks", "sizes")
	return s
}

func (s *clusterFlags) load(ctx context.Context, p process, needsSizes bool) (*cluster, error) {
	live, offline := s.flags.given(connectionFlags...), s.flags.given("file", "example", "add", "racks", "sizes")
	switch {
	case live != "" && offline != "":
		return nil, usagef("--%s is for a live cluster and --%s for working offline; give only one", live, offline)
	case offline == "":
		return s.loadLive(ctx, p, needsSizes)
	case s.example == (s.file != ""):
		return nil, usagef("to work offline, give either --file or --example")
	case needsSizes && s.sizes == "":
		return nil, usagef("this needs the partitions' sizes; save what kafka-log-dirs --describe prints and give it as --sizes")
	}
	return s.loadOffline(p)
}

func (s *clusterFlags) loadLive(ctx context.Context, p process, needsSizes bool) (*cluster, error) {
	cfg, err := s.config(p.getenv)
	if errors.Is(err, errNoCluster) {
		return nil, usagef("%w, or use --file or --example", err)
	} else if err != nil {
		return nil, err
	}
	admin, err := kafka.NewAdmin(kafka.AdminConfig{Brokers: cfg.Brokers, TLS: cfg.TLS, SASL: cfg.SASL})
	if err != nil {
		return nil, err
	}
	defer admin.Close()
	ctx, cancel := context.WithTimeout(ctx, s.timeout)
	defer cancel()
	c := &cluster{bootstrap: strings.Join(cfg.Brokers, ","), secure: cfg.TLS != nil || cfg.SASL != nil}
	if c.Cluster, err = admin.Cluster(ctx); err != nil {
		return nil, s.explain(err)
	}
	if c.Sizes, err = admin.Sizes(ctx); err != nil && needsSizes {
		return nil, s.explain(err)
	} else if err != nil {
		c.notef("Sizes are not shown: %v.", strings.TrimPrefix(err.Error(), "kafka: "))
	}
	if len(c.Moving) > 0 {
		c.notef("Being reassigned, so shown with old and new replicas together: %s.", someOf(c.Moving))
	}
	for _, b := range c.Brokers {
		if b.Cordoned {
			c.notef("Broker %d is cordoned. It gets nothing new, and its partitions change only by leaving it.", b.ID)
		}
	}
	return c, nil
}

func (s *clusterFlags) loadOffline(p process) (*cluster, error) {
	c := &cluster{Cluster: &kafka.Cluster{Topics: layouts{}}, partitionIDs: map[string][]int{}}
	ids := []int{0, 1, 2, 3}
	if !s.example {
		assignment, err := readToolFile(s.file, p, toolfile.ReadAssignment)
		if err != nil {
			return nil, err
		}
		ids = c.addPartitions(assignment)
	}
	if err := c.setBrokers(slices.Concat(ids, s.add), s.racks); err != nil {
		return nil, err
	}
	if s.example {
		first := slices.DeleteFunc(slices.Clone(c.Brokers), func(b replica.Broker) bool { return !slices.Contains(ids, b.ID) })
		layout, err := replica.Classic(first, replica.Spec{Partitions: 16, Replicas: 3})
		if err != nil {
			return nil, err
		}
		c.Topics["example"] = layout
	} else if s.racks == nil {
		c.notef("The file names no racks. If the brokers have racks, give --racks, or a plan may put a partition's replicas in one.")
	}
	if s.sizes == "" {
		return c, nil
	}
	sizes, err := readToolFile(s.sizes, p, toolfile.ReadSizes)
	if err != nil {
		return nil, err
	}
	return c, c.setSizes(sizes)
}

func readToolFile[T any](path string, p process, parse func(string) (T, error)) (parsed T, err error) {
	text, err := readText(path, p.stdin)
	if err != nil {
		return parsed, err
	}
	if path == "-" {
		path = "standard input"
	}
	if parsed, err = parse(text); err != nil {
		return parsed, fmt.Errorf("%s: %w", path, err)
	}
	return parsed, nil
}

// addPartitions returns the brokers that hold them.
func (c *cluster) addPartitions(a toolfile.Assignment) []int {
	brokers := map[int]bool{}
	for _, p := range slices.SortedFunc(maps.Keys(a.Replicas), func(p, q toolfile.Partition) int { return cmp.Compare(p.ID, q.ID) }) {
		c.Topics[p.Topic], c.partitionIDs[p.Topic] = append(c.Topics[p.Topic], a.Replicas[p]), append(c.partitionIDs[p.Topic], p.ID)
		for _, id := range a.Replicas[p] {
			brokers[id] = true
		}
	}
	maps.DeleteFunc(c.partitionIDs, func(_ string, ids []int) bool { return ids[len(ids)-1] == len(ids)-1 })
	if a.SkippedProposal {
		c.notef("This starts from the file's current assignment, not from its proposed one.")
	}
	if len(c.partitionIDs) > 0 {
		c.notef("The file lists only some partitions of %s, and only those are counted.", someOf(slices.Sorted(maps.Keys(c.partitionIDs))))
	}
	return slices.Collect(maps.Keys(brokers))
}

func (c *cluster) setBrokers(ids []int, racks []string) error {
	ids = slices.Compact(slices.Sorted(slices.Values(ids)))
	if len(ids) > maxBrokers {
		return fmt.Errorf("there are %s, and the limit is %s", counted(len(ids), "broker"), number(maxBrokers))
	}
	rackOf := map[int]string{}
	// A list is split at spaces too, so "0 = a" arrives in pieces.
	for _, pair := range splitList(strings.NewReplacer(",=,", "=", ",=", "=", "=,", "=").Replace(strings.Join(racks, ","))) {
		at := strings.IndexAny(pair, "=:")
		id, err := parseBrokerIDs(pair[:max(at, 0)])
		switch {
		case err != nil || len(id) != 1 || at == len(pair)-1:
			return usagef("--racks has %q; write a broker id, = and its rack, as in 0=a,1=b", pair)
		case !slices.Contains(ids, id[0]):
			return usagef("--racks names broker %d, which holds nothing; if it is to be used, give --add %[1]d too", id[0])
		case cmp.Or(rackOf[id[0]], pair[at+1:]) != pair[at+1:]:
			return usagef("--racks gives broker %d two racks", id[0])
		}
		rackOf[id[0]] = pair[at+1:]
	}
	for _, id := range ids {
		if racks != nil && rackOf[id] == "" {
			return usagef("--racks leaves out broker %d", id)
		}
		c.Brokers = append(c.Brokers, replica.Broker{ID: id, Rack: rackOf[id]})
	}
	return nil
}

func (c *cluster) setSizes(sizes map[toolfile.Partition]int64) error {
	c.Sizes = map[string][]int64{}
	for _, topic := range slices.Sorted(maps.Keys(c.Topics)) {
		for row := range c.Topics[topic] {
			bytes, known := sizes[toolfile.Partition{Topic: topic, ID: c.partitionID(topic, row)}]
			if !known {
				return fmt.Errorf("--sizes has no size for partition %d of %s", c.partitionID(topic, row), topic)
			}
			c.Sizes[topic] = append(c.Sizes[topic], bytes)
		}
	}
	return nil
}
