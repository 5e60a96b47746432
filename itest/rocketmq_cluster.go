package itest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/evenkeel/evenkeel/internal/remoting"
)

// RocketMQReplication is how a broker's replicas are set up.
type RocketMQReplication int

const (
	// RocketMQSlave is a SYNC_MASTER that waits for its one slave, which never replaces it.
	RocketMQSlave RocketMQReplication = iota + 1
	// RocketMQDLedger is three nodes that elect their master.
	RocketMQDLedger
	// RocketMQController is two nodes, whose master a controller in the name server elects. It needs 5.x.
	RocketMQController
)

func (r RocketMQReplication) nodes() int { return [...]int{1, 2, 3, 2}[r] }

func (r *RocketMQ) nameOf(node int) string { return r.names[node/r.cfg.Replication.nodes()] }

func (r *RocketMQ) replicaSettings(node int) map[string]string {
	replica := node % r.cfg.Replication.nodes()
	switch r.cfg.Replication {
	case RocketMQSlave:
		return map[string]string{
			"brokerId": fmt.Sprint(replica), "brokerRole": []string{"SYNC_MASTER", "SLAVE"}[replica],
			"totalReplicas": "2", "inSyncReplicas": "2",
		}
	case RocketMQDLedger:
		var peers []string
		for i := range RocketMQDLedger.nodes() {
			peers = append(peers, fmt.Sprintf("n%d-%s:%d", i, loopback, 9190+node-replica+i)) // not published
		}
		return map[string]string{
			"enableDLegerCommitLog": "true", "dLegerGroup": r.nameOf(node),
			"dLegerPeers": strings.Join(peers, ";"), "dLegerSelfId": fmt.Sprint("n", replica),
		}
	case RocketMQController:
		return map[string]string{
			"enableControllerMode": "true", "controllerAddr": r.controller.addr(), "allAckInSyncStateSet": "true",
			"brokerId": "-1", "brokerRole": "SLAVE",
		}
	default:
		return nil
	}
}

func (r *RocketMQ) controllerSettings() map[string]string {
	if r.cfg.Replication != RocketMQController {
		return nil
	}
	return map[string]string{
		"enableControllerInNamesrv": "true", "controllerDLegerGroup": "controller",
		"controllerDLegerPeers": "n0-" + r.controller.addr(), "controllerDLegerSelfId": "n0", "mappedFileSize": "16777216",
	}
}

// Master waits until the broker has a master, and returns that node.
func (r *RocketMQ) Master(ctx context.Context, broker string) (*Node, error) {
	var node int
	if err := poll(ctx, func(ctx context.Context) (err error) {
		node, err = r.master(ctx, broker)
		return err
	}); err != nil {
		return nil, wrap("find the master of "+broker, err)
	}
	return r.Brokers()[node], nil
}

// SwitchMaster has the controller elect the broker's other replica, as mqadmin electMaster does, once that is in sync.
// It returns when the name server has the new master.
func (r *RocketMQ) SwitchMaster(ctx context.Context, broker string) error {
	action := "switch the master of " + broker
	if r.cfg.Replication != RocketMQController || !slices.Contains(r.names, broker) {
		return wrap(action, errors.New("there is no such broker with a controller"))
	}
	old, err := r.Master(ctx, broker)
	if err == nil {
		err = poll(ctx, func(ctx context.Context) error { return r.electSlave(ctx, broker) })
	}
	if err == nil {
		err = poll(ctx, func(ctx context.Context) error {
			node, err := r.master(ctx, broker)
			if err == nil && r.Brokers()[node] == old {
				return errors.New("the name server still has the old master")
			}
			return err
		})
	}
	return wrap(action, err)
}

// electSlave names both replicas, of which the controller refuses the master.
func (r *RocketMQ) electSlave(ctx context.Context, broker string) error {
	conn, err := r.dialer().Dial(ctx, r.controller.addr())
	if err != nil {
		return err
	}
	defer conn.Close()
	const codeElectMaster = 1002
	var refusals error
	for _, id := range []string{"1", "2"} {
		_, err := conn.Do(ctx, remoting.Command{Code: codeElectMaster, Fields: remoting.Fields{
			"clusterName": rocketMQCluster, "brokerName": broker, "brokerId": id, "designateElect": "true",
		}})
		if err == nil {
			return nil
		}
		refusals = errors.Join(refusals, err)
	}
	return refusals
}

// RemotingProxyAddrs returns the address of the RemotingProxy, which clients take in place of NameServers, or nil without one.
func (r *RocketMQ) RemotingProxyAddrs() []string {
	if !r.cfg.RemotingProxy {
		return nil
	}
	return []string{r.proxy.addr()}
}

// startProxy comes last, since the proxy exits unless it can create a topic of its own.
func (r *RocketMQ) startProxy(ctx context.Context) (err error) {
	n := &Node{name: "the RocketMQ proxy", ready: func(ctx context.Context) error {
		servers := r.openNameServer()
		defer servers.Pool.Close()
		servers.Addrs = r.RemotingProxyAddrs()
		_, err := servers.Route(ctx, r.names[0])
		return err
	}}
	n.Container, err = r.pod.create(ctx, process{
		command: rocketMQJava("", append(r.javaFlags(r.cfg.FullSpeed), "org.apache.rocketmq.proxy.ProxyStartup", "-pc", configDir+"/proxy.json")),
		files: map[string]string{"proxy.json": fmt.Sprintf(
			`{"rocketMQClusterName":%q,"namesrvAddr":%q,"remotingAccessAddr":%q,"remotingListenPort":%d,"channelExpiredTimeout":%s}`,
			rocketMQCluster, r.nameServer.addr(), loopback, r.proxy, cmp.Or(r.cfg.Settings["channelExpiredTimeout"], "120000"))},
	})
	if err != nil {
		return wrap("start "+n.name, err)
	}
	// It gives that three seconds, which a busy machine can take.
	for tries := 5; ; tries-- {
		if err = n.Start(ctx); err == nil || tries == 1 || ctx.Err() != nil {
			return err
		}
	}
}
