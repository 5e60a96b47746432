//go:build containers && unix

package faults_test

import (
	"context"
	"testing"

	"github.com/evenkeel/evenkeel/itest"
	"github.com/evenkeel/evenkeel/itest/internal/faults"
	"github.com/evenkeel/evenkeel/itest/internal/harness"
)

// TestRocketMQFailover takes a replicated broker's master away. A planned switch is not among the faults, since the
// broker itself loses acknowledged messages in one; itest/suites/rocketmq tests consumers through it.
func TestRocketMQFailover(t *testing.T) {
	if *useStock {
		t.Skip("the stock recipe knows no replicas")
	}
	setups := map[string]itest.RocketMQConfig{"DLedger-4.9": {Version: "4.9.7", Replication: itest.RocketMQDLedger}}
	if *long {
		setups["DLedger-5.5"] = itest.RocketMQConfig{Version: "5.5.1", Replication: itest.RocketMQDLedger}
		setups["Controller"] = itest.RocketMQConfig{Version: "5.5.1", Replication: itest.RocketMQController}
		setups["Slave"] = itest.RocketMQConfig{Version: "5.5.1", Replication: itest.RocketMQSlave}
	}
	for name, setup := range setups {
		// Each fault waits for a broker to start, which takes most of a minute on a busy machine.
		t.Run(name, func(t *testing.T) {
			cfg, ifLong := startReplicatedRocketMQ(t, setup), size{faults: 6}
			if setup.Replication == itest.RocketMQController {
				cfg.OnlyBrokerFaults, cfg.KeyBacklog, ifLong = false, longBacklog, fullSize
			}
			run(t, cfg, ifLong)
		})
	}
}

func startReplicatedRocketMQ(t *testing.T, setup itest.RocketMQConfig) faults.Config {
	config, broker := harness.RocketMQConfig(rocketMQLock), rocketMQBrokers[0]
	config.Version, config.Replication = setup.Version, setup.Replication
	// Otherwise a master goes on alone while its slave is down, and there is none to elect if it dies next.
	config.Settings["minInSyncReplicas"] = "2"
	cluster, err := itest.StartRocketMQ(t.Context(), config)
	must(t, err)
	t.Cleanup(func() { must(t, cluster.Close()) })
	cfg := configFor(t, "rocketmq-replicated", append(cluster.NameServers(), cluster.BrokerAddrs()...)...)
	cfg.Session, cfg.OnlyBrokerFaults = rocketMQLock, true
	cfg.Client.CreateTopic = harness.RocketMQ(cluster, rocketMQLock).CreateTopic
	cfg.BrokerFaults = []faults.BrokerFault{{
		Name: "kill the master",
		Inject: func(ctx context.Context, _ string, _ int, carryOn func()) error {
			node, err := cluster.Master(ctx, broker)
			if err != nil {
				return err
			}
			if err := node.Kill(ctx); err != nil {
				return err
			}
			if setup.Replication == itest.RocketMQDLedger { // the others have too few replicas left to take sends
				carryOn()
			}
			return node.Start(ctx)
		},
	}, {
		Name: "restart a replica",
		Inject: func(ctx context.Context, _ string, number int, _ func()) error {
			master, err := cluster.Master(ctx, broker)
			if err != nil {
				return err
			}
			replica := cluster.Brokers()[0]
			if replica == master {
				replica = cluster.Brokers()[1]
			}
			return restart(ctx, replica, number)
		},
	}}
	return cfg
}
