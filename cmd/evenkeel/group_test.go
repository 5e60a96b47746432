package main

import (
	"errors"
	"reflect"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/evenkeel/evenkeel/internal/kafka/commitmeta"
)

func TestMeasure(t *testing.T) {
	log := logState{topicID: [16]byte{1}, start: 10, end: 100}
	type spans = []commitmeta.Span
	for name, c := range map[string]struct {
		commit *commitmeta.Commit
		lag    int64
		stuck  []offsetRange
		note   string
	}{
		"none":  {nil, 90, nil, "no commit"},
		"plain": {&commitmeta.Commit{Next: 60}, 40, nil, ""},
		"gaps": {
			&commitmeta.Commit{Next: 20, Done: spans{{From: 21, To: 30}, {From: 33, To: 95}}}, 9, []offsetRange{{20, 20}, {30, 32}}, "",
		},
		"set aside": {&commitmeta.Commit{Next: 100, SetAside: []commitmeta.SetAside{{From: 12, Count: 7}}}, 7, nil, ""},
		"expired":   {&commitmeta.Commit{Next: 2, Done: spans{{From: 4, To: 8}, {From: 11, To: 100}}}, 1, []offsetRange{{10, 10}}, "expired"},
		"recreated": {&commitmeta.Commit{Next: 60, TopicID: [16]byte{2}}, 90, nil, "deleted topic"},
		"truncated": {&commitmeta.Commit{Next: 101}, 90, nil, "past the end"},
	} {
		var p groupPartition
		if p.measure(c.commit, log); *p.Lag != c.lag || !reflect.DeepEqual(p.Stuck, c.stuck) || !strings.Contains(p.Note, c.note) {
			t.Errorf("%s: lag %d, stuck %v, note %q", name, *p.Lag, p.Stuck, p.Note)
		}
	}
}

func fakeCluster(t *testing.T, opts ...kfake.Opt) (brokers string) {
	t.Helper()
	fake, err := kfake.NewCluster(append(opts, kfake.NumBrokers(2), kfake.SeedTopics(2, "orders"))...)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(fake.Close)
	return fake.ListenAddrs()[0]
}

func TestGroup(t *testing.T) {
	brokers := fakeCluster(t)
	member, err := kgo.NewClient(kgo.SeedBrokers(brokers), kgo.ClientID(hostile), kgo.ConsumerGroup("busy"), kgo.ConsumeTopics("orders"),
		kgo.DisableAutoCommit(), kgo.RecordPartitioner(kgo.ManualPartitioner()))
	if err != nil {
		t.Fatal(err)
	}
	defer member.Close()
	records := make([]*kgo.Record, 50)
	for i := range records {
		records[i] = &kgo.Record{Topic: "orders"}
	}
	commit := commitmeta.Commit{Next: 9, Done: []commitmeta.Span{{From: 10, To: 50}}, SetAside: []commitmeta.SetAside{{From: 5, Count: 2}}}
	text, _ := commit.Encode(4096)
	var offsets kadm.Offsets
	offsets.Add(kadm.Offset{Topic: "orders", At: commit.Offset(), Metadata: text})
	if err := errors.Join(
		member.ProduceSync(t.Context(), records...).FirstErr(), member.PollFetches(t.Context()).Err(),
		kadm.NewClient(member).CommitAllOffsets(t.Context(), "idle", offsets),
	); err != nil {
		t.Fatal(err)
	}

	wantText(t, succeed(t, "group idle --brokers "+brokers), "Lag: 3 messages. Kafka's own tool shows 45.",
		"orders 0 - 5 50 3 45 9 5 (2)", "orders 1 - - 0 0 - no commit")
	r := decode[groupReport](t, "group --group busy --bootstrap-server "+brokers)
	if m := r.Members[0]; r.State != "Stable" || m.ClientID != hostile || m.Partitions != 2 || m.Lag != 50 || r.Partitions[1].Owner != m.ID {
		t.Errorf("got %+v", r)
	}
	wantInert(t, succeed(t, "group busy --brokers "+brokers))
	wantInert(t, succeed(t, "group busy --json --brokers "+brokers))
	wantText(t, succeed(t, "group --brokers "+brokers), "busy Stable idle Empty")
	refuse(t, "group Busy --brokers "+brokers, `though "busy" does`)
	refuse(t, "group other --brokers "+brokers, "the groups are: busy, idle")
}

func TestAClusterWithNoTopics(t *testing.T) {
	fake, err := kfake.NewCluster()
	if err != nil {
		t.Fatal(err)
	}
	defer fake.Close()
	for _, action := range []string{"rebalance", "leaders", "bytes", "drain 0", "replace 0 1", "factor 2"} {
		wantText(t, succeed(t, "replicas "+action+" --fail 0 --brokers "+fake.ListenAddrs()[0]), "0 topics", "nothing to change")
	}
}

func TestCredentialsFromTheEnvironmentOrAFile(t *testing.T) {
	env := map[string]string{
		"EVENKEEL_BROKERS": fakeCluster(t, kfake.EnableSASL(), kfake.Superuser("SCRAM-SHA-512", "ops", "open sesame")),
		"EVENKEEL_SASL":    "SCRAM-SHA-512", "EVENKEEL_USER": "ops", "EVENKEEL_PASSWORD": "open sesame",
	}
	p := process{getenv: func(name string) string { return env[name] }}
	stdout, stderr, _ := invoke(t, p, "replicas")
	wantText(t, stdout+stderr, "2 brokers, 1 topic, 2 partitions")

	env["EVENKEEL_USER"], env["EVENKEEL_PASSWORD"] = "other", "stale"
	stdout, stderr, _ = invoke(t, p, "group", "--user", "ops", "--password-file", tempFile(t, "password", "\ufeffopen sesame\r\n"))
	wantText(t, stdout+stderr, "no group")

	env["EVENKEEL_PASSWORD"] = "hush\a"
	if _, stderr, status := invoke(t, p, "group"); status == 0 || !strings.Contains(stderr, "SCRAM forbids") || strings.Contains(stderr, "hush") {
		t.Errorf("status %d: %s", status, stderr)
	}
}
