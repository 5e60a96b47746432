//go:build containers

package brokers

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/sasl"
	"github.com/segmentio/kafka-go/sasl/plain"
	"github.com/segmentio/kafka-go/sasl/scram"

	"github.com/evenkeel/evenkeel/itest"
)

func TestKafkaNode(t *testing.T) {
	t.Parallel()
	ctx := testContext(t)
	tap := &tap{t: t, word: "via-proxy"}
	k, err := itest.StartKafka(ctx, itest.KafkaConfig{
		TLS: true, Credentials: account, Proxy: tap.proxy,
		Settings: map[string]string{"log.retention.hours": "77"},
	})
	must(t, err)
	closeLater(t, k)
	must(t, itest.RequireLoopback(slices.Concat(k.Addrs(), k.SecureAddrs(), k.ProxyAddrs())...))

	roundTrip := func(t *testing.T, topic, value string, addrs []string, dialer *kafka.Dialer) {
		must(t, k.CreateTopic(ctx, itest.KafkaTopic{Name: topic}))
		must(t, kafkaSend(ctx, addrs, dialer, topic, value))
		kafkaExpect(ctx, t, addrs, dialer, topic, value)
	}
	t.Run("proxy", func(t *testing.T) {
		roundTrip(t, "direct", tap.word, k.Addrs(), &kafka.Dialer{})
		if tap.seen.Load() {
			t.Fatal("a direct client went through the proxy")
		}
		roundTrip(t, "proxied", tap.word, k.ProxyAddrs(), &kafka.Dialer{})
		if !tap.seen.Load() {
			t.Fatal("the message went round the proxy")
		}
	})
	for i, mechanism := range mechanisms(t, account.Password) {
		t.Run(mechanism.Name(), func(t *testing.T) {
			roundTrip(t, mechanism.Name(), "secret", k.SecureAddrs(), &kafka.Dialer{TLS: k.TLS(), SASLMechanism: mechanism})
			wrong := &kafka.Dialer{TLS: k.TLS(), SASLMechanism: mechanisms(t, "wrong")[i]}
			if _, err := wrong.DialContext(ctx, "tcp", k.SecureAddrs()[0]); !errors.Is(err, kafka.SASLAuthenticationFailed) {
				t.Fatalf("a wrong password gave %v", err)
			}
		})
	}
	t.Run("settings and tools", func(t *testing.T) {
		topic := itest.KafkaTopic{Name: "described", Partitions: 3, Configs: map[string]string{"cleanup.policy": "compact"}}
		must(t, k.CreateTopic(ctx, topic))
		wantError(t, k.CreateTopic(ctx, topic), "TOPIC_ALREADY_EXISTS")
		out, err := k.Java(ctx, "org.apache.kafka.tools.TopicCommand", "--bootstrap-server", k.Addrs()[0], "--describe", "--topic", topic.Name)
		must(t, err)
		for _, want := range []string{"PartitionCount: 3", "cleanup.policy=compact"} {
			if !strings.Contains(out, want) {
				t.Errorf("no %q in:\n%s", want, out)
			}
		}
		configs, err := kafkaClient(t, k.Addrs()).DescribeConfigs(ctx, &kafka.DescribeConfigsRequest{Resources: []kafka.DescribeConfigRequestResource{
			{ResourceType: kafka.ResourceTypeBroker, ResourceName: "0", ConfigNames: []string{"log.retention.hours"}},
		}})
		must(t, err)
		if got := configs.Resources[0].ConfigEntries[0].ConfigValue; got != "77" {
			t.Errorf("log.retention.hours is %s", got)
		}
	})
	t.Run("files and commands", func(t *testing.T) {
		must(t, k.Tools().WriteFile(ctx, "/tmp/new dir/plan.json", []byte("{}")))
		out, err := k.Tools().Exec(ctx, "sh", "-c", "cat '/tmp/new dir/plan.json'; echo noise >&2")
		if err != nil || out != "{}" {
			t.Fatalf("got %q, %v", out, err)
		}
		_, err = k.Tools().Exec(ctx, "sh", "-c", "echo the cause >&2; exit 3")
		wantError(t, err, "exit status 3:\nthe cause")
	})
	t.Run("pause", func(t *testing.T) {
		conn, err := kafka.DialContext(ctx, "tcp", k.Addrs()[0])
		must(t, err)
		defer conn.Close()
		must(t, k.Nodes()[0].Pause(ctx))
		must(t, conn.SetDeadline(time.Now().Add(500*time.Millisecond)))
		_, err = conn.ApiVersions()
		must(t, k.Nodes()[0].Unpause(ctx))
		wantError(t, err, "timeout")
		roundTrip(t, "unpaused", "awake", k.Addrs(), &kafka.Dialer{})
	})
}

func TestKafkaCluster(t *testing.T) {
	t.Parallel()
	ctx := testContext(t)
	racks := []string{"east", "east", "west", "north"}
	k, err := itest.StartKafka(ctx, itest.KafkaConfig{Racks: racks})
	must(t, err)
	closeLater(t, k)
	wantMembers := func() {
		t.Helper()
		eventually(ctx, t, func() error {
			cluster, err := kafkaClient(t, k.Addrs()[1:]).Metadata(ctx, &kafka.MetadataRequest{})
			if err != nil || len(cluster.Brokers) != len(racks) {
				return errors.Join(err, fmt.Errorf("the cluster is %+v", cluster))
			}
			for _, b := range cluster.Brokers {
				if addr := fmt.Sprintf("%s:%d", b.Host, b.Port); b.Rack != racks[b.ID] || addr != k.Addrs()[b.ID] {
					t.Errorf("node %d is at %s in rack %q", b.ID, addr, b.Rack)
				}
			}
			return nil
		})
	}
	wantMembers()
	must(t, k.CreateTopic(ctx, itest.KafkaTopic{Name: "before", Replicas: 4}))
	must(t, kafkaSend(ctx, k.Addrs(), &kafka.Dialer{}, "before", "kept"))

	// Node 0 is a controller. Creating a topic takes a quorum of those.
	must(t, k.Nodes()[0].Stop(ctx))
	must(t, k.CreateTopic(ctx, itest.KafkaTopic{Name: "during", Partitions: 6, Replicas: 3}))
	kafkaExpect(ctx, t, k.Addrs()[1:], &kafka.Dialer{}, "before", "kept")
	must(t, k.Nodes()[0].Start(ctx))
	wantMembers()
}

func TestKafkaFailedStartShowsTheLog(t *testing.T) {
	t.Parallel()
	_, err := itest.StartKafka(testContext(t), itest.KafkaConfig{Settings: map[string]string{"num.io.threads": "several"}})
	wantError(t, err, "Invalid value several")
}

func mechanisms(t *testing.T, password string) []sasl.Mechanism {
	all := []sasl.Mechanism{plain.Mechanism{Username: account.User, Password: password}}
	for _, hash := range []scram.Algorithm{scram.SHA256, scram.SHA512} {
		mechanism, err := scram.Mechanism(hash, account.User, password)
		must(t, err)
		all = append(all, mechanism)
	}
	return all
}

func kafkaClient(t *testing.T, addrs []string) *kafka.Client {
	transport := &kafka.Transport{DialTimeout: time.Minute}
	t.Cleanup(transport.CloseIdleConnections)
	return &kafka.Client{Addr: kafka.TCP(addrs...), Transport: transport}
}

// kafkaSend makes a single attempt, so it fails if a topic is not yet usable.
func kafkaSend(ctx context.Context, addrs []string, dialer *kafka.Dialer, topic, value string) error {
	transport := &kafka.Transport{TLS: dialer.TLS, SASL: dialer.SASLMechanism, DialTimeout: time.Minute}
	defer transport.CloseIdleConnections()
	writer := &kafka.Writer{
		Addr: kafka.TCP(addrs...), Topic: topic, Transport: transport, RequiredAcks: kafka.RequireAll,
		BatchSize: 1, MaxAttempts: 1, ReadTimeout: time.Minute, WriteTimeout: time.Minute,
	}
	return errors.Join(writer.WriteMessages(ctx, kafka.Message{Value: []byte(value)}), writer.Close())
}

// kafkaExpect reads a topic's first message as a member of a group.
func kafkaExpect(ctx context.Context, t *testing.T, addrs []string, dialer *kafka.Dialer, topic, want string) {
	t.Helper()
	reader := kafka.NewReader(kafka.ReaderConfig{
		Brokers: addrs, Dialer: dialer, GroupID: topic, Topic: topic,
		MaxWait: 200 * time.Millisecond, JoinGroupBackoff: 200 * time.Millisecond,
	})
	defer reader.Close()
	var message kafka.Message
	eventually(ctx, t, func() (err error) { // the coordinator may be moving
		message, err = reader.FetchMessage(ctx)
		return err
	})
	if string(message.Value) != want {
		t.Fatalf("read %q, want %q", message.Value, want)
	}
}
