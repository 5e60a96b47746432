//go:build containers && unix

package faults_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/itest"
	"github.com/evenkeel/evenkeel/itest/internal/faults"
)

// TestRabbitMQCluster takes away the node that leads a shard, and has the group work on without it.
func TestRabbitMQCluster(t *testing.T) {
	if *useStock {
		t.Skip("the stock recipe knows one node")
	}
	cluster, err := itest.StartRabbitMQ(t.Context(), itest.RabbitMQConfig{Nodes: 3})
	must(t, err)
	t.Cleanup(func() { must(t, cluster.Close()) })
	outage := func(name string, begin, end func(*itest.Node, context.Context) error) faults.BrokerFault {
		return faults.BrokerFault{Name: name, Inject: func(ctx context.Context, _ string, _ int, carryOn func()) error {
			node, err := leaderOnceWhole(ctx, cluster)
			if err != nil {
				return err
			}
			if err := begin(node, ctx); err != nil {
				return err
			}
			carryOn()
			if err := end(node, ctx); err != nil {
				return err
			}
			_, err = leaderOnceWhole(ctx, cluster)
			return err
		}}
	}
	cfg := configFor(t, "rabbitmq", cluster.URLs()...)
	cfg.BrokerFaults = []faults.BrokerFault{
		outage("kill a leader", (*itest.Node).Kill, (*itest.Node).Start),
		outage("stop a leader", (*itest.Node).Stop, (*itest.Node).Start),
	}
	// The other nodes take a minute to give up on a frozen one, and TestFaults has the faults of clients.
	if cfg.OnlyBrokerFaults = !*long; *long {
		cfg.KeyBacklog = shortBacklog
		cfg.BrokerFaults = append(cfg.BrokerFaults, outage("freeze a leader", (*itest.Node).Pause, func(node *itest.Node, ctx context.Context) error {
			// A channel that the freeze has blocked stores its message 65 s after it was published, though its connection
			// is long gone. That copy belongs to this fault.
			defer retry.Sleep(ctx, 70*time.Second)
			return node.Unpause(ctx)
		}))
	}
	run(t, cfg, fullSize)
}

// leaderOnceWhole waits until every shard has a replica running on each node, and returns the first shard's leader.
func leaderOnceWhole(ctx context.Context, cluster *itest.RabbitMQ) (*itest.Node, error) {
	return backoff.Retry(ctx, func() (*itest.Node, error) {
		out, err := cluster.Exec(ctx, "rabbitmqctl", "list_queues", "--formatter=json", "name", "leader", "online")
		if err != nil {
			return nil, err
		}
		var queues []struct {
			Name, Leader string
			Online       json.RawMessage // a list, but text for other types of queue
		}
		if err := json.Unmarshal([]byte(out), &queues); err != nil {
			return nil, err
		}
		leader := ""
		for _, q := range queues {
			var online []string
			if strings.HasPrefix(q.Name, "evenkeel:shard:") && (json.Unmarshal(q.Online, &online) != nil || len(online) < 3) {
				return nil, fmt.Errorf("%s runs on %s", q.Name, q.Online)
			}
			if strings.HasSuffix(q.Name, ":0") {
				leader = q.Leader
			}
		}
		if id := slices.Index([]string{"rabbit@localhost", "rabbit1@localhost", "rabbit2@localhost"}, leader); id >= 0 {
			return cluster.Nodes()[id], nil
		}
		return nil, errors.New("the first shard has no leader")
	}, backoff.WithBackOff(backoff.NewConstantBackOff(time.Second)), backoff.WithMaxElapsedTime(3*time.Minute))
}
