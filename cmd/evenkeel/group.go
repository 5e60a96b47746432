package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"github.com/evenkeel/evenkeel/internal/kafka/client"
	"github.com/evenkeel/evenkeel/internal/kafka/commitmeta"
)

const groupUsage = `Shows a Kafka consumer group: its members, who owns each partition, and how many
messages are really unfinished. Without a name, it lists the groups.

Usage: evenkeel group [NAME] --brokers ADDRESSES [flags]

evenkeel finishes messages out of order, and saves which with each commit. Kafka's
own tool counts everything after the oldest unfinished message as lag.

Columns:
  LAG         unfinished messages, as of the last commit
  KAFKA LAG   what kafka-consumer-groups shows
  STUCK       unfinished offsets that later ones have overtaken; on a busy
              partition some come and go, so look for those that stay
  SET ASIDE   the offset from which a blocked key waits, and how many of its messages
`

type groupReport struct {
	Group      string           `json:"group"`
	State      string           `json:"state"`
	Strategy   string           `json:"strategy,omitempty"`
	Lag        int64            `json:"lag"`
	KafkaLag   int64            `json:"kafka_lag"`
	Members    []groupMember    `json:"members"`
	Partitions []groupPartition `json:"partitions"`
	Notes      []string         `json:"notes,omitempty"`
}

type groupMember struct {
	ID         string `json:"id"`
	InstanceID string `json:"instance_id,omitempty"`
	ClientID   string `json:"client_id"`
	Host       string `json:"host"`
	Partitions int    `json:"partitions"`
	Lag        int64  `json:"lag"`
}

// groupPartition's pointers are nil where there is no commit, or the partition's leader did not answer.
type groupPartition struct {
	Topic     string        `json:"topic"`
	Partition int32         `json:"partition"`
	Owner     string        `json:"owner,omitempty"`
	Committed *int64        `json:"committed"`
	End       *int64        `json:"end"`
	Lag       *int64        `json:"lag"`
	KafkaLag  *int64        `json:"kafka_lag"`
	Stuck     []offsetRange `json:"stuck,omitempty"`
	SetAside  []setAsideKey `json:"set_aside,omitempty"`
	Note      string        `json:"note,omitempty"`
}

type offsetRange struct {
	First int64 `json:"first"`
	Last  int64 `json:"last"`
}

func (r offsetRange) String() string {
	if r.First == r.Last {
		return strconv.FormatInt(r.First, 10)
	}
	return fmt.Sprintf("%d-%d", r.First, r.Last)
}

type setAsideKey struct {
	From     int64 `json:"from"`
	Messages int64 `json:"messages"`
}

func (k setAsideKey) String() string { return fmt.Sprintf("%d (%s)", k.From, number(k.Messages)) }

// logState is what the brokers say of a partition.
type logState struct {
	topicID    client.TopicID
	start, end int64
}

// measure works out the lag from a commit, which is nil if there is none.
func (p *groupPartition) measure(commit *commitmeta.Commit, log logState) {
	p.End, p.Lag = &log.end, new(log.end-log.start)
	if commit == nil {
		p.Note = "no commit"
		return
	}
	p.KafkaLag = new(log.end - commit.Offset())
	if unknown := (client.TopicID{}); commit.TopicID != unknown && log.topicID != unknown && commit.TopicID != log.topicID {
		p.Note = "the commit is of a deleted topic"
		return
	}
	if commit.Next > log.end {
		p.Note = "the commit is past the end"
		return
	}
	// Messages that retention has removed will never be handled, so they are not lag.
	present := *commit
	present.SetAside = nil
	if *p.Lag = commit.Unfinished(log.end) - present.Unfinished(log.start); commit.Offset() < log.start {
		p.Note = "unfinished messages have expired"
	}
	*p.Lag = min(max(*p.Lag, 0), log.end-log.start)
	next := commit.Next
	for _, done := range commit.Done {
		if first := max(next, log.start); first < done.From {
			p.Stuck = append(p.Stuck, offsetRange{first, done.From - 1})
		}
		next = done.To
	}
	for _, key := range commit.SetAside {
		p.SetAside = append(p.SetAside, setAsideKey{key.From, key.Count})
	}
}

func (r *groupReport) addUp() {
	slices.SortFunc(r.Partitions, func(a, b groupPartition) int {
		return cmp.Or(cmp.Compare(a.Topic, b.Topic), cmp.Compare(a.Partition, b.Partition))
	})
	owners := map[string]*groupMember{}
	for i, m := range r.Members {
		owners[m.ID] = &r.Members[i]
	}
	unknown := 0
	for _, p := range r.Partitions {
		lag := *cmp.Or(p.Lag, new(int64))
		r.Lag, r.KafkaLag = r.Lag+lag, r.KafkaLag+*cmp.Or(p.KafkaLag, new(int64))
		if m := owners[p.Owner]; m != nil {
			m.Partitions, m.Lag = m.Partitions+1, m.Lag+lag
		}
		if p.Lag == nil {
			unknown++
		}
	}
	if unknown > 0 {
		r.Notes = append(r.Notes, fmt.Sprintf("The lag leaves out %s whose end could not be read.", counted(unknown, "partition")))
	}
}

func runGroup(ctx context.Context, args []string, p process) error {
	f := newFlagSet("group", groupUsage)
	var names []string
	f.Func("group", "", func(name string) error { // as Kafka's tool has it
		names = append(names, name)
		return nil
	})
	f.section("Flags", "json")
	connection := addConnectionFlags(f)
	words, err := f.parse(args, p.stdout)
	if err != nil {
		return err
	}
	if names = append(names, words...); len(names) > 1 {
		return usagef("give one group, and quote a name that has spaces")
	}
	cfg, err := connection.config(p.getenv)
	if err != nil {
		return err
	}
	c, err := client.New(cfg)
	if err != nil {
		return err
	}
	defer c.Close()
	ctx, cancel := context.WithTimeout(ctx, connection.timeout)
	defer cancel()
	if len(names) == 0 {
		groups, err := listGroups(ctx, c)
		if err != nil {
			return connection.explain(fmt.Errorf("list the groups: %w", err))
		}
		return printGroups(p.stdout, groups, f.json)
	}
	r, err := readGroup(ctx, c, names[0])
	if err != nil {
		return connection.explain(fmt.Errorf("group %.300q: %w", names[0], err))
	}
	if f.json {
		return printJSON(p.stdout, r)
	}
	r.print(p.stdout)
	return nil
}

type listedGroup struct {
	Group string `json:"group"`
	State string `json:"state"`
}

func printGroups(out io.Writer, groups []listedGroup, asJSON bool) error {
	if asJSON {
		return printJSON(out, map[string][]listedGroup{"groups": groups})
	}
	if len(groups) == 0 {
		fmt.Fprintln(out, "The cluster has no group that you may describe.")
		return nil
	}
	rows := [][]string{{"GROUP", "STATE"}}
	for _, g := range groups {
		rows = append(rows, []string{g.Group, g.State})
	}
	printTable(out, rows)
	return nil
}

func (r *groupReport) print(out io.Writer) {
	fmt.Fprintf(out, "Group %s is %s, with %s", escape(r.Group), escape(r.State), counted(len(r.Members), "member"))
	if r.Strategy != "" {
		fmt.Fprintf(out, " on %s", escape(r.Strategy))
	}
	fmt.Fprintf(out, ".\nLag: %s. Kafka's own tool shows %s.\n", counted(r.Lag, "message"), number(r.KafkaLag))

	// Member ids are long, so partitions name their owner by its row.
	label := map[string]string{}
	rows := [][]string{{"MEMBER", "HOST", "INSTANCE", "PARTITIONS", "LAG", "ID"}}
	for i, m := range r.Members {
		label[m.ID] = fmt.Sprint("#", i+1)
		rows = append(rows, []string{label[m.ID], strings.TrimPrefix(m.Host, "/"), m.InstanceID, number(m.Partitions), number(m.Lag), m.ID})
	}
	if len(r.Members) > 0 {
		fmt.Fprintln(out)
		printTable(out, rows)
	}

	known := func(n *int64, format func(int64) string) string {
		if n == nil {
			return "-"
		}
		return format(*n)
	}
	offset := func(n int64) string { return strconv.FormatInt(n, 10) }
	rows = [][]string{{"TOPIC", "PARTITION", "OWNER", "COMMITTED", "END", "LAG", "KAFKA LAG", "STUCK", "SET ASIDE", "NOTE"}}
	for _, p := range r.Partitions {
		rows = append(rows, []string{
			p.Topic, fmt.Sprint(p.Partition), cmp.Or(label[p.Owner], "-"), known(p.Committed, offset), known(p.End, offset),
			known(p.Lag, number), known(p.KafkaLag, number), someOf(p.Stuck), someOf(p.SetAside), p.Note,
		})
	}
	if len(r.Partitions) > 0 {
		fmt.Fprintln(out)
		printTable(out, rows)
	}
	printNotes(out, r.Notes)
}
