package client

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/sasl/scram"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestAddressesAsPeopleTypeThem(t *testing.T) {
	for typed, want := range map[string]string{
		" a:1 , b:2,a:1 ":         "[a:1 b:2] false",
		"localhost":               "[localhost:9092] false",
		"PLAINTEXT://ssl-0:1":     "[ssl-0:1] false",
		"SASL_SSL://kafka-0:993/": "[kafka-0:993] true",
		"a ssl://b":               "[a:9092 b:9092] true",
		"::1 [::1] [::1]:7":       "[[::1]:9092 [::1]:7]",
		"[fe80::1%eth0]:7":        "[[fe80::1%eth0]:7]",
		" , ":                     "Brokers: no broker address",
		"a:port":                  `the port of "a:port"`,
		"a:70000":                 `the port of "a:70000"`,
		":9092":                   "not a host:port",
		"a:1;b:2":                 "not a host:port",
		"user:hunter2@a:1":        "holds credentials",
	} {
		cfg, err := Config{Brokers: []string{typed}}.Clean()
		got := fmt.Sprint(cfg.Brokers, cfg.TLS != nil)
		if err != nil {
			got = err.Error()
		}
		if !strings.Contains(got, want) || strings.Contains(got, "hunter2") {
			t.Errorf("%q gave %s, want %s", typed, got, want)
		}
	}
}

func FuzzAddresses(f *testing.F) {
	f.Add("PLAINTEXT://a:1, [::1] b")
	f.Fuzz(func(t *testing.T, typed string) {
		clean, _, err := addresses([]string{typed})
		if err != nil {
			return
		}
		if again, _, err := addresses(clean); err != nil || !slices.Equal(again, clean) {
			t.Errorf("%q became %q and %v", clean, again, err)
		}
	})
}

func TestCodeMatchesBothClientsErrors(t *testing.T) {
	if err := Code(3); !errors.Is(err, kafkago.UnknownTopicOrPartition) || !errors.Is(err, kerr.UnknownTopicOrPartition) {
		t.Errorf("got %v", err)
	}
}

func TestSASLOnAPlainListenerIsNamed(t *testing.T) {
	cluster := kfake.MustCluster(kfake.NumBrokers(1))
	defer cluster.Close()
	c, err := New(Config{Brokers: cluster.ListenAddrs()})
	if err != nil {
		t.Fatal(err)
	}
	defer c.Close()
	if err := c.Translate(kerr.IllegalSaslState); !strings.Contains(err.Error(), "listener may take none") || !Is(err, kafkago.IllegalSASLState) {
		t.Errorf("got %v", err)
	}
}

func TestKafkaGoMechanismAuthenticates(t *testing.T) {
	cluster := kfake.MustCluster(kfake.NumBrokers(1), kfake.SeedTopics(2, "t"), kfake.EnableSASL(), kfake.Superuser("SCRAM-SHA-256", "u", "p"))
	defer cluster.Close()
	mechanism, err := scram.Mechanism(scram.SHA256, "u", "p")
	if err != nil {
		t.Fatal(err)
	}
	client, err := New(Config{Brokers: cluster.ListenAddrs(), SASL: mechanism})
	if err != nil {
		t.Fatal(err)
	}
	defer client.Close()
	metadata := NewMetadata(client)
	if err := metadata.Require(t.Context(), "t"); err != nil || len(metadata.Topic("t").Partitions) != 2 {
		t.Errorf("got %v, %v", metadata.Topic("t"), err)
	}
}

func TestMetadataPassesOverABrokerThatHangsUp(t *testing.T) {
	cluster := kfake.MustCluster(kfake.NumBrokers(3), kfake.SeedTopics(2, "t"))
	defer cluster.Close()
	var hangUps atomic.Int64
	client, err := New(Config{Brokers: cluster.ListenAddrs(), Dial: func(ctx context.Context, network, address string) (net.Conn, error) {
		if address != cluster.ListenAddrs()[0] {
			return new(net.Dialer).DialContext(ctx, network, address)
		}
		hangUps.Add(1)
		near, far := net.Pipe()
		go func() {
			_, _ = far.Read(make([]byte, 1024))
			_ = far.Close()
		}()
		return near, nil
	}})
	if err != nil {
		t.Fatal(err)
	}
	defer client.Close()
	for metadata := NewMetadata(client); hangUps.Load() < 5; {
		if err := metadata.Refresh(t.Context(), "t"); err != nil {
			t.Fatal(err)
		}
	}
}

func TestOneStaleAnswerChangesNothing(t *testing.T) {
	m := NewMetadata(nil)
	see := func(id byte, epochs ...int32) string {
		answer := kmsg.MetadataResponseTopic{TopicID: TopicID{id}}
		for i, epoch := range epochs {
			answer.Partitions = append(answer.Partitions,
				kmsg.MetadataResponseTopicPartition{Partition: int32(i), Leader: epoch, LeaderEpoch: epoch, Replicas: []int32{0}})
		}
		m.merge("t", &answer)
		return fmt.Sprint(m.Topic("t").Partitions)
	}
	see(1, 5, 5, 5)
	if got := see(1, 4, 6); got != "[{5 5 0} {6 6 0} {5 5 0}]" {
		t.Errorf("after a stale answer: %s", got)
	}
	// The topic is made again; a stale broker answers twice; then it turns out that the first was right after all.
	for i, step := range []struct{ seen, believed byte }{{2, 2}, {1, 2}, {1, 2}, {2, 2}, {1, 2}, {1, 2}, {1, 1}} {
		if see(step.seen, 0); m.Topic("t").ID[0] != step.believed || len(m.Topic("t").Partitions) != 1 {
			t.Errorf("after answer %d: %+v", i, m.Topic("t"))
		}
	}
}
