//go:build containers

package replica_test

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/core/replica"
	"github.com/evenkeel/evenkeel/orderly"
)

func buildCommand(t *testing.T) string {
	dir := t.TempDir()
	install := exec.CommandContext(t.Context(), "go", "install", "../../../cmd/evenkeel")
	install.Env = append(os.Environ(), "GOBIN="+dir)
	if out, err := install.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	return filepath.Join(dir, "evenkeel")
}

// try runs the command against the listener with TLS and SASL. The given variables override the working ones.
func (s site) try(t *testing.T, line string, env ...string) (string, error) {
	t.Helper()
	authority := s.command + ".pem"
	if _, err := os.Stat(authority); err != nil {
		conn, err := tls.Dial("tcp", s.kafka.SecureAddrs()[0], s.kafka.TLS())
		must(t, err)
		chain := conn.ConnectionState().VerifiedChains[0]
		must(t, conn.Close())
		must(t, os.WriteFile(authority, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: chain[len(chain)-1].Raw}), 0o600))
	}
	command := exec.CommandContext(s.ctx, s.command, strings.Fields(line)...)
	command.Dir = filepath.Dir(s.command)
	command.Env = append([]string{
		"EVENKEEL_BROKERS=" + s.kafka.SecureAddrs()[0], "EVENKEEL_TLS_CA=" + authority,
		"EVENKEEL_SASL=scram-sha-256", "EVENKEEL_USER=" + credentials.User, "EVENKEEL_PASSWORD=" + credentials.Password,
	}, env...)
	out, err := command.CombinedOutput()
	return string(out), err
}

func (s site) evenkeel(t *testing.T, line string) string {
	t.Helper()
	out, err := s.try(t, line)
	if err != nil {
		t.Fatalf("evenkeel %s: %v\n%s", line, err, out)
	}
	return out
}

func wantText(t *testing.T, got string, wanted ...string) {
	t.Helper()
	for _, want := range wanted {
		if !strings.Contains(strings.Join(strings.Fields(got), " "), want) {
			t.Errorf("want %q in\n%s", want, got)
		}
	}
}

type view struct {
	Brokers []struct{ Bytes int64 }
	Topics  []struct {
		Name       string
		Partitions []struct{ Replicas []int }
	}
}

func (v view) layout() (layout replica.Layout) {
	for _, p := range v.Topics[0].Partitions {
		layout = append(layout, p.Replicas)
	}
	return layout
}

type report struct {
	Before, After view
	Commands      []struct{ Line string }
}

func (s site) report(t *testing.T, line string) (r report) {
	t.Helper()
	must(t, json.Unmarshal([]byte(s.evenkeel(t, line+" --json")), &r))
	if strings.Contains(line, "--out") && len(r.Commands) == 0 {
		t.Fatalf("%s changes nothing in %v", line, r.Before)
	}
	return r
}

// runPrinted runs a command line that evenkeel printed, on the plain listener.
func (s site) runPrinted(t *testing.T, line string) {
	t.Helper()
	words := strings.Fields(strings.NewReplacer(s.kafka.SecureAddrs()[0], s.kafka.Addrs()[0], "--command-config client.properties", "").Replace(line))
	if i := slices.Index(words, "--reassignment-json-file"); i >= 0 {
		file, err := os.ReadFile(filepath.Join(filepath.Dir(s.command), words[i+1]))
		must(t, err)
		words[i+1] = "/tmp/moves.json"
		must(t, s.kafka.Tools().WriteFile(s.ctx, words[i+1], file))
	}
	_, err := s.kafka.Java(s.ctx, "org.apache.kafka.tools."+map[string]string{
		"kafka-topics.sh": "TopicCommand", "kafka-reassign-partitions.sh": "reassign.ReassignPartitionsCommand",
		"kafka-leader-election.sh": "LeaderElectionCommand",
	}[words[0]], words[1:]...)
	must(t, err)
}

// awaitLayout waits for every broker, since the next reader may ask any of them.
func (s site) awaitLayout(t *testing.T, topic string, want replica.Layout) {
	t.Helper()
	nodes := s.client(t).SeedBrokers()
	lags := func(node *kgo.Broker) bool {
		resp, err := (&kmsg.MetadataRequest{Topics: []kmsg.MetadataRequestTopic{{Topic: &topic}}}).RequestWith(s.ctx, node)
		if err != nil || len(resp.Topics[0].Partitions) != len(want) {
			return true
		}
		return slices.ContainsFunc(resp.Topics[0].Partitions, func(p kmsg.MetadataResponseTopicPartition) bool {
			return fmt.Sprint(p.Replicas) != fmt.Sprint(want[p.Partition])
		})
	}
	s.await(t, func(c *kafka.Cluster) bool {
		return len(c.Moving) == 0 && reflect.DeepEqual(c.Topics[topic], want) && !slices.ContainsFunc(nodes, lags)
	})
}

func (s site) commandPlans(t *testing.T) {
	for _, line := range []string{"replicas new printed 4 2", "replicas grow printed 8"} {
		r := s.report(t, line)
		s.runPrinted(t, r.Commands[0].Line)
		s.awaitLayout(t, "printed", r.After.layout())
	}

	// The drain left broker 3 empty, and broker 2 with all that their rack holds.
	r := s.report(t, "replicas bytes --topics orders --out bytes")
	if before, after := r.Before.Brokers, r.After.Brokers; before[2].Bytes < 500_000 || after[3].Bytes < before[2].Bytes/3 || after[2].Bytes < before[2].Bytes/3 {
		t.Errorf("the brokers' bytes go from %v to %v", before, after)
	}
	execute, rollBack := r.Commands[0], r.Commands[len(r.Commands)-1]
	s.runPrinted(t, execute.Line)
	s.awaitLayout(t, "orders", r.After.layout())
	s.runPrinted(t, rollBack.Line)
	s.awaitLayout(t, "orders", r.Before.layout())

	must(t, s.admin.CreateTopic(s.ctx, kafka.TopicPlan{Topic: "lopsided", Layout: replica.Layout{{0, 1}, {0, 1}}}, nil))
	r = s.report(t, "replicas leaders --topics lopsided --out leaders")
	s.runPrinted(t, r.Commands[0].Line)
	s.awaitLayout(t, "lopsided", r.After.layout())
	s.runPrinted(t, r.Commands[2].Line)

	// Offline, from what Kafka's own tools print.
	must(t, s.kafka.Tools().WriteFile(s.ctx, "/tmp/topics.json", []byte(`{"version":1,"topics":[{"topic":"orders"}]}`)))
	generated, err := s.kafka.Java(s.ctx, "org.apache.kafka.tools.reassign.ReassignPartitionsCommand", "--bootstrap-server", s.kafka.Addrs()[0],
		"--generate", "--topics-to-move-json-file", "/tmp/topics.json", "--broker-list", "0,1,2,3", "--disable-rack-aware")
	must(t, err)
	sizes, err := s.kafka.Java(s.ctx, "org.apache.kafka.tools.LogDirsCommand", "--bootstrap-server", s.kafka.Addrs()[0], "--describe")
	must(t, err)
	_, proposal, _ := strings.Cut(generated, "Proposed")
	for name, text := range map[string]string{"generated": generated, "sizes": sizes, "proposal": proposal} {
		must(t, os.WriteFile(filepath.Join(filepath.Dir(s.command), name), []byte(text), 0o600))
	}
	offline, live := s.report(t, "replicas --file generated --sizes sizes").Before, s.report(t, "replicas --topics orders").Before
	if !reflect.DeepEqual(offline.Topics, live.Topics) || offline.Brokers[0].Bytes < 500_000 || offline.Brokers[0].Bytes > live.Brokers[0].Bytes {
		t.Errorf("offline it shows %v, and live %v", offline, live)
	}
	// In a staggered layout the leaders go round the brokers in one order.
	if proposed := s.report(t, "replicas --file proposal").Before.layout(); slices.EqualFunc(proposed[4:], proposed[:12], func(a, b []int) bool { return a[0] == b[0] }) {
		t.Errorf("Kafka's tool staggered %v, which docs/replicas.md says that it does not", proposed)
	}

	for variable, want := range map[string]string{
		"EVENKEEL_PASSWORD=wrong":                "invalid credentials",
		"EVENKEEL_BROKERS=" + s.kafka.Addrs()[0]: "--tls",
	} {
		if out, err := s.try(t, "replicas --timeout 20s", variable); err == nil || strings.Count(out, "\n") != 1 || !strings.Contains(out, want) {
			t.Errorf("with %s: %v: %s", variable, err, out)
		}
	}
}

func (s site) client(t *testing.T, opts ...kgo.Opt) *kgo.Client {
	client, err := kgo.NewClient(append(opts, kgo.SeedBrokers(s.kafka.Addrs()...))...)
	must(t, err)
	t.Cleanup(client.Close)
	return client
}

// awaitOutput runs the command until it prints all that is wanted.
func (s site) awaitOutput(t *testing.T, line string, wanted ...string) {
	t.Helper()
	for deadline := time.Now().Add(2 * time.Minute); ; time.Sleep(300 * time.Millisecond) {
		out, _ := s.try(t, line)
		squeezed := strings.Join(strings.Fields(out), " ")
		if !slices.ContainsFunc(wanted, func(want string) bool { return !strings.Contains(squeezed, want) }) || time.Now().After(deadline) {
			wantText(t, out, wanted...)
			t.Log("\n" + out)
			return
		}
	}
}

func (s site) commandGroup(t *testing.T) {
	must(t, s.admin.CreateTopic(s.ctx, kafka.TopicPlan{Topic: "jobs", Layout: replica.Layout{{0}}}, nil))
	records := make([]*kgo.Record, 50_000)
	for i := range records {
		records[i] = &kgo.Record{Topic: "jobs", Key: fmt.Append(nil, i%1000)}
	}
	records[5].Key, records[700].Key, records[701].Key = []byte("stuck"), []byte("stuck"), []byte("stuck")
	must(t, s.client(t).ProduceSync(s.ctx, records...).FirstErr())

	source, err := kafka.NewSource(kafka.SourceConfig{Brokers: s.kafka.Addrs(), Group: "workers", Topics: []string{"jobs"}})
	must(t, err)
	ctx, stop := context.WithCancel(s.ctx)
	stopped := make(chan error, 1)
	go func() {
		stopped <- orderly.Consume(ctx, source, func(_ context.Context, m orderly.Message) error {
			if string(m.Key) == "stuck" {
				return errors.New("refused")
			}
			return nil
		}, orderly.ConsumerConfig{Logger: slog.New(slog.DiscardHandler)})
	}()
	s.awaitOutput(t, "group workers", "is Stable, with 1 member", "Lag: 3 messages. Kafka's own tool shows 49,995.", "jobs 0 #1 5 50000 3 49,995 5")
	stop()
	must(t, errors.Join(<-stopped, source.Close()))

	// A group on Kafka 4's consumer protocol, whose commits have no metadata of ours.
	member := s.client(t, kgo.ConsumerGroup("newer"), kgo.ConsumeTopics("jobs"), kgo.DisableAutoCommit(), kgo.ServerSideBalancer())
	must(t, member.CommitRecords(s.ctx, member.PollRecords(s.ctx, 1).Records()...))
	s.awaitOutput(t, "group newer", "with 1 member on uniform", "jobs 0 #1 1 50000 49,999 49,999")
}

// submit sends moves straight to the controller, and returns its refusals.
func (s site) submit(t *testing.T, moves kafka.Reassignment) (refusals []error) {
	req := kmsg.NewPtrAlterPartitionAssignmentsRequest()
	for _, m := range moves {
		p := kmsg.AlterPartitionAssignmentsRequestTopicPartition{Partition: int32(m.Partition)}
		for _, id := range m.To {
			p.Replicas = append(p.Replicas, int32(id))
		}
		req.Topics = append(req.Topics, kmsg.AlterPartitionAssignmentsRequestTopic{Topic: m.Topic, Partitions: []kmsg.AlterPartitionAssignmentsRequestTopicPartition{p}})
	}
	resp, err := req.RequestWith(s.ctx, s.client(t))
	must(t, err)
	must(t, kerr.ErrorForCode(resp.ErrorCode))
	for _, topic := range resp.Topics {
		for _, p := range topic.Partitions {
			if p.ErrorCode != 0 {
				refusals = append(refusals, fmt.Errorf("%w: %s", kerr.ErrorForCode(p.ErrorCode), *cmp.Or(p.ErrorMessage, new(string))))
			}
		}
	}
	return refusals
}

func (s site) cordon(t *testing.T) {
	must(t, s.admin.CreateTopic(s.ctx, kafka.TopicPlan{Topic: "skewed", Layout: replica.Layout{{0, 3}, {0, 3}, {0, 1}, {0, 1}, {0, 1}, {0, 1}}}, nil))
	setCordon := func(op kadm.IncrementalOp, want bool) *kafka.Cluster {
		resp, err := kadm.NewClient(s.client(t)).AlterBrokerConfigs(s.ctx, []kadm.AlterConfig{{Op: op, Name: "cordoned.log.dirs", Value: new("*")}}, 3)
		must(t, err)
		must(t, resp[0].Err)
		// The controller hears of it with the broker's next heartbeat.
		unchanged := kafka.Reassignment{{Topic: "skewed", To: []int{0, 3}}}
		return s.await(t, func(c *kafka.Cluster) bool {
			return c.Brokers[3].Cordoned == want && errors.Is(errors.Join(s.submit(t, unchanged)...), kerr.InvalidReplicaAssignment) == want
		})
	}
	c := setCordon(kadm.SetConfig, true)
	defer setCordon(kadm.DeleteConfig, false)
	err := s.admin.CreateTopic(s.ctx, kafka.TopicPlan{Topic: "refused", Layout: replica.Layout{{3}}}, nil)
	if !errors.Is(err, kafkago.InvalidReplicaAssignment) || !strings.Contains(err.Error(), "cordoned") {
		t.Errorf("a topic on the cordoned broker gave %v", err)
	}
	plan, err := c.PlanTopic("elsewhere", 8, 2)
	must(t, err)
	must(t, s.admin.CreateTopic(s.ctx, plan, nil))

	for _, plan := range []func(*kafka.Cluster) (kafka.Reassignment, error){
		func(c *kafka.Cluster) (kafka.Reassignment, error) { return c.PlanLeaders("skewed") },
		func(c *kafka.Cluster) (kafka.Reassignment, error) { return c.PlanRebalance("skewed") },
		func(c *kafka.Cluster) (kafka.Reassignment, error) { return c.PlanReplicas(3, "skewed") },
		func(c *kafka.Cluster) (kafka.Reassignment, error) { return c.PlanReplicas(1, "skewed") },
		func(c *kafka.Cluster) (kafka.Reassignment, error) { return c.PlanReplace(0, 1, "skewed") },
	} {
		moves, err := plan(c)
		if err != nil || len(moves) == 0 {
			t.Fatalf("got %v, %v", moves, err)
		}
		must(t, errors.Join(s.submit(t, moves)...))
		for _, m := range moves {
			c.Topics["skewed"][m.Partition] = m.To
		}
		s.awaitLayout(t, "skewed", c.Topics["skewed"])
	}
	wantText(t, s.evenkeel(t, "replicas"), "3 c cordoned", fmt.Sprint(len(c.Topics)+1, " topics"))
}

// controllerLimit changes one partition over and over, which costs the controller a record each time as distinct ones do.
func (s site) controllerLimit(t *testing.T) {
	must(t, s.admin.CreateTopic(s.ctx, kafka.TopicPlan{Topic: "limit", Layout: replica.Layout{{0, 1}}}, nil))
	moves := slices.Repeat(kafka.Reassignment{{Topic: "limit", To: []int{1, 0}}}, kafka.MaxStepPartitions+1)
	if refusals := s.submit(t, moves); len(refusals) != 1 {
		t.Errorf("of one change more than a step holds, %d were refused", len(refusals))
	}
	s.awaitLayout(t, "limit", replica.Layout{{1, 0}})
	back := slices.Repeat(kafka.Reassignment{{Topic: "limit", To: []int{0, 1}}}, len(moves))
	must(t, errors.Join(s.submit(t, back.Steps(kafka.StepLimit{})[0])...))
	s.awaitLayout(t, "limit", replica.Layout{{0, 1}})
}
