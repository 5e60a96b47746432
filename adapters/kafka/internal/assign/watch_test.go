package assign

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/core/allocate"
	"github.com/evenkeel/evenkeel/internal/retry"
)

func balancerCluster(t *testing.T) *kfake.Cluster {
	t.Helper()
	cluster, err := kfake.NewCluster(kfake.NumBrokers(1), kfake.SeedTopics(12, "orders"))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(cluster.Close)
	return cluster
}

func balancerAwait(t *testing.T, what string, done func() bool) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	for !done() {
		if !retry.Sleep(ctx, 10*time.Millisecond) {
			t.Fatalf("timed out waiting for %s", what)
		}
	}
}

// startBalancerReader runs a Reader that prefers the given balancers until the test ends.
func startBalancerReader(t *testing.T, cluster *kfake.Cluster, balancers ...kafkago.GroupBalancer) {
	reader := kafkago.NewReader(kafkago.ReaderConfig{
		Brokers: cluster.ListenAddrs(), GroupID: "billing", Topic: "orders", GroupBalancers: balancers,
		HeartbeatInterval: 50 * time.Millisecond, MaxWait: 100 * time.Millisecond,
	})
	t.Cleanup(func() { _ = reader.Close() })
}

func newWatchingBalancer(t *testing.T, cluster *kfake.Cluster, cfg Config) *Balancer {
	cfg.Cluster.Brokers = cluster.ListenAddrs()
	b := New(allocate.Sticky(), cfg)
	t.Cleanup(func() { _ = b.Close() })
	return b
}

func TestBalancerLearnsItsShareUnderAReader(t *testing.T) {
	t.Parallel()
	cluster := balancerCluster(t)
	told, searching := newWatchingBalancer(t, cluster, Config{Group: "billing"}), newWatchingBalancer(t, cluster, Config{Weight: 2})
	startBalancerReader(t, cluster, told)
	startBalancerReader(t, cluster, searching)

	balancerAwait(t, "claims of 4 and 8 partitions that cover the topic", func() bool {
		claimed, sizes := map[int]bool{}, [2]int{}
		for i, b := range []*Balancer{told, searching} {
			b.mu.Lock()
			_, partitions, _ := decodeClaim(b.self.claims, nil)
			for _, partition := range partitions {
				claimed[partition], sizes[i] = true, sizes[i]+1
			}
			b.mu.Unlock()
		}
		return len(claimed) == 12 && sizes == [2]int{4, 8}
	})
}

func TestBalancerLearnsThePlanOfAnotherProtocol(t *testing.T) {
	t.Parallel()
	cluster := balancerCluster(t)
	b := newWatchingBalancer(t, cluster, Config{Group: "billing"})
	startBalancerReader(t, cluster, kafkago.RangeGroupBalancer{})
	startBalancerReader(t, cluster, b, kafkago.RangeGroupBalancer{})

	balancerAwait(t, "Range's plan", func() bool {
		b.mu.Lock()
		defer b.mu.Unlock()
		var sizes []int
		for _, share := range b.plan.All() {
			sizes = append(sizes, len(share))
		}
		return fmt.Sprint(sizes) == "[6 6]"
	})
}

type balancerLogLines chan string

func (l balancerLogLines) Write(line []byte) (int, error) {
	l <- string(line)
	return len(line), nil
}

func TestBalancerReportsARefusedDescription(t *testing.T) {
	t.Parallel()
	cluster := balancerCluster(t)
	cluster.ControlKey(int16(kmsg.DescribeGroups), func(request kmsg.Request) (kmsg.Response, error, bool) {
		cluster.KeepControl()
		return &kmsg.DescribeGroupsResponse{Version: request.GetVersion(), Groups: []kmsg.DescribeGroupsResponseGroup{
			{Group: "billing", ErrorCode: int16(kafkago.GroupAuthorizationFailed)},
		}}, nil, true
	})
	lines := make(balancerLogLines, 8)
	b := newWatchingBalancer(t, cluster, Config{Group: "billing", Logger: slog.New(slog.NewTextHandler(lines, nil))})
	if _, err := b.UserData(); err != nil {
		t.Fatal(err)
	}
	balancerAwait(t, "a log line", func() bool { return len(lines) > 0 })
	if line := <-lines; !strings.Contains(line, "Group Authorization Failed") {
		t.Errorf("the log does not name the cause: %s", line)
	}
}
