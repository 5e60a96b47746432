package itest

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/cenkalti/backoff/v5"

	"github.com/evenkeel/evenkeel/internal/remoting"
)

// RocketMQTopic describes a topic to create.
type RocketMQTopic struct {
	Name string
	// Queues is the number on each broker, and defaults to 1.
	Queues int
	// Brokers names the brokers that hold the topic, and defaults to all.
	Brokers []string
}

// CreateTopic creates a topic, or changes its number of queues, and waits until
// the name server's route shows that, and replicas that may take over have the topic.
func (r *RocketMQ) CreateTopic(ctx context.Context, topic RocketMQTopic) error {
	action := fmt.Sprintf("create RocketMQ topic %q", topic.Name)
	topic.Queues = cmp.Or(topic.Queues, 1)
	if topic.Queues < 0 || topic.Queues > maxQueues {
		return wrap(action, fmt.Errorf("field Queues is %d, want 1 to %d", topic.Queues, maxQueues))
	}
	if len(topic.Brokers) == 0 {
		topic.Brokers = r.names
	}
	for _, name := range topic.Brokers {
		if !slices.Contains(r.names, name) {
			return wrap(action, fmt.Errorf("field Brokers has %q, want one of %q", name, r.names))
		}
	}
	for _, name := range topic.Brokers {
		create := remoting.CreateTopicCommand(topic.Name, topic.Queues)
		err := poll(ctx, func(ctx context.Context) error { return r.tellMaster(ctx, name, create) })
		if err == nil {
			err = poll(ctx, func(ctx context.Context) error { return r.routes(ctx, topic, name) })
		}
		if err != nil {
			return wrap(action+" on "+name, err)
		}
	}
	return nil
}

// tellMaster sends the commands in turn. A refusal ends a poll.
func (r *RocketMQ) tellMaster(ctx context.Context, broker string, commands ...remoting.Command) error {
	master, err := r.master(ctx, broker)
	if err != nil {
		return err
	}
	err = r.askBroker(ctx, master, func(conn *remoting.Conn) error { return conn.DoAll(ctx, commands...) })
	if _, refused := errors.AsType[*remoting.RefusalError](err); refused {
		return backoff.Permanent(err)
	}
	return err
}

// routes returns nil once the name server and the replicas have the topic as described.
func (r *RocketMQ) routes(ctx context.Context, topic RocketMQTopic, broker string) error {
	placement, err := r.placement(ctx, topic.Name, broker)
	if err != nil {
		return err
	}
	if placement.WriteQueues != topic.Queues {
		err = r.tellMaster(ctx, broker, remoting.ReportTopicCommands(topic.Name, topic.Queues)...)
		return errors.Join(fmt.Errorf("the route is still %v", placement), err)
	}
	if r.cfg.Replication == RocketMQSlave && r.cfg.Settings["enableSlaveActingMaster"] != "true" {
		return nil // such a slave serves no client, and copies topics only once a minute
	}
	for _, addr := range placement.Replicas {
		err = errors.Join(err, r.askBroker(ctx, slices.Index(r.BrokerAddrs(), addr), func(conn *remoting.Conn) error {
			const codeAllTopics = 21
			reply, err := conn.Do(ctx, remoting.Command{Code: codeAllTopics})
			if err == nil && !bytes.Contains(reply.Body, []byte(`"`+topic.Name+`"`)) {
				return fmt.Errorf("the replica at %s lacks the topic", addr)
			}
			return err
		}))
	}
	if err != nil { // the master may have changed before a replica copied the topic
		return errors.Join(err, r.tellMaster(ctx, broker, remoting.CreateTopicCommand(topic.Name, topic.Queues)))
	}
	return nil
}

func (r *RocketMQ) placement(ctx context.Context, topic, broker string) (remoting.Placement, error) {
	servers := r.openNameServer()
	defer servers.Pool.Close()
	route, err := servers.Route(ctx, topic)
	return route[broker], err
}

func (r *RocketMQ) masters(ctx context.Context) (map[string]string, error) {
	servers := r.openNameServer()
	defer servers.Pool.Close()
	return servers.Masters(ctx)
}

// master returns the index of the node that the name server has as the broker's master.
func (r *RocketMQ) master(ctx context.Context, broker string) (int, error) {
	masters, err := r.masters(ctx)
	i := slices.Index(r.BrokerAddrs(), masters[broker])
	if err == nil && i < 0 {
		err = fmt.Errorf("the name server lists no master of %s", broker)
	}
	return i, err
}

func (r *RocketMQ) nameServerReady(ctx context.Context) error {
	_, err := r.masters(ctx)
	return err
}

func (r *RocketMQ) brokerReady(ctx context.Context, i int) error {
	const codeBrokerConfig = 26
	if err := r.askBroker(ctx, i, func(conn *remoting.Conn) error {
		_, err := conn.Do(ctx, remoting.Command{Code: codeBrokerConfig})
		return err
	}); err != nil {
		return err
	}
	master, err := r.master(ctx, r.nameOf(i))
	if err != nil || master == i {
		return err
	}
	// Every broker has a topic of its own name.
	placement, err := r.placement(ctx, r.nameOf(i), r.nameOf(i))
	if err == nil && !slices.Contains(placement.Replicas, r.advertised[i].addr()) {
		return errors.New("the name server does not list the broker")
	}
	return err
}

// askBroker goes past any proxy.
func (r *RocketMQ) askBroker(ctx context.Context, i int, ask func(*remoting.Conn) error) error {
	conn, err := r.dialer().Dial(ctx, r.direct[i].addr())
	if err != nil {
		return err
	}
	defer conn.Close()
	return ask(conn)
}

func (r *RocketMQ) openNameServer() *remoting.NameServers {
	return &remoting.NameServers{Pool: remoting.NewPool(r.dialer()), Addrs: r.NameServers()}
}

func (r *RocketMQ) dialer() *remoting.Dialer {
	return &remoting.Dialer{
		TLS: r.TLS(), Credentials: remoting.Credentials{AccessKey: r.cfg.Credentials.User, SecretKey: r.cfg.Credentials.Password},
		Timeout: attemptLimit, Connect: new(net.Dialer).DialContext,
	}
}
