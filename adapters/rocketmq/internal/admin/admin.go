// Package admin creates and deletes topics.
package admin

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/evenkeel/evenkeel/adapters/rocketmq/internal/cluster"
	"github.com/evenkeel/evenkeel/internal/remoting"
	"github.com/evenkeel/evenkeel/internal/retry"
)

// Admin is safe for concurrent use.
type Admin struct {
	cluster     cluster.Cluster
	nameServers *remoting.NameServers
}

// New does no I/O.
func New(c cluster.Cluster) *Admin { return &Admin{c, c.Connect()} }

// Close ends the connections.
func (a *Admin) Close() { a.nameServers.Pool.Close() }

// Masters returns the address of each live master, by broker name.
func (a *Admin) Masters(ctx context.Context) (map[string]string, error) {
	masters, err := a.nameServers.Masters(ctx)
	if remoting.Refused(err, remoting.NotSupported) {
		err = fmt.Errorf("NameServers must have the name servers' own addresses, not a proxy's or a broker's: %w", err)
	}
	return masters, err
}

// CreateTopic makes the topic on each broker of the layout that lacks it, and waits for its route.
func (a *Admin) CreateTopic(ctx context.Context, topic string, counts map[string]int) error {
	topic, nameErr := a.cluster.Qualify(strings.TrimSpace(topic), cluster.MaxTopicName)
	layout, layoutErr := cluster.NewLayout(counts)
	if err := errors.Join(nameErr, layoutErr); err != nil {
		return err
	}
	missing, err := a.brokersWithout(ctx, topic, layout)
	if err != nil {
		return err
	}
	for broker, addr := range missing {
		if err := a.do(ctx, addr, remoting.CreateTopicCommand(topic, layout.Counts[broker])); err != nil {
			return err
		}
	}
	return a.awaitRoute(ctx, topic, layout, missing)
}

// brokersWithout returns the address of each broker of the layout that lacks the topic, or an error if the topic exists
// in another shape. It asks the brokers themselves, since a route can outlast its topic or miss a change.
func (a *Admin) brokersWithout(ctx context.Context, topic string, layout *cluster.Layout) (map[string]string, error) {
	masters, err := a.Masters(ctx)
	if err != nil {
		return nil, err
	}
	result, err := a.routedQueues(ctx, topic)
	if err != nil {
		return nil, err
	}
	missing := map[string]string{}
	for broker, queues := range layout.Counts {
		if masters[broker] == "" {
			return nil, fmt.Errorf("broker %q is not up; these are: %q", broker, slices.Sorted(maps.Keys(masters)))
		}
		if queues > remoting.MaxQueues {
			return nil, fmt.Errorf("broker %q has %d queues in the layout; the limit is %d", broker, queues, remoting.MaxQueues)
		}
		conn, err := a.nameServers.Pool.Get(ctx, masters[broker])
		if err == nil {
			result[broker], err = conn.WriteQueues(ctx, topic)
		}
		if err != nil {
			return nil, err
		}
		if result[broker] == 0 {
			result[broker], missing[broker] = queues, masters[broker]
		}
	}
	return missing, layout.Check(result)
}

// awaitRoute allows for a broker that tells the name servers only at its next report, which is at most a minute away.
// created has the addresses of the brokers on which the topic is new.
func (a *Admin) awaitRoute(ctx context.Context, topic string, layout *cluster.Layout, created map[string]string) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute+a.cluster.Dialer.Timeout)
	defer cancel()
	for pause := retry.New(10*time.Millisecond, time.Second); ; {
		routed, err := a.routedQueues(ctx, topic)
		if err == nil {
			err = layout.Check(routed)
		}
		if err == nil {
			return nil
		}
		for broker, addr := range created {
			if queues := layout.Counts[broker]; routed[broker] != 0 && routed[broker] != queues { // left by a deleted topic
				err = errors.Join(err, a.do(ctx, addr, remoting.ReportTopicCommands(topic, queues)...))
			}
		}
		if !pause.Wait(ctx) {
			return errors.Join(ctx.Err(), err)
		}
	}
}

// routedQueues returns how many queues the name servers list on each broker.
func (a *Admin) routedQueues(ctx context.Context, topic string) (map[string]int, error) {
	route, err := a.nameServers.Route(ctx, topic)
	if err != nil && !remoting.Refused(err, remoting.TopicNotExist) {
		return nil, err
	}
	layout := map[string]int{}
	for broker, placement := range route {
		layout[broker] = placement.WriteQueues
	}
	return layout, nil
}

// DeleteTopic removes the topic from the masters that are up and from every name server.
func (a *Admin) DeleteTopic(ctx context.Context, topic string) error {
	topic, err := a.cluster.Qualify(strings.TrimSpace(topic), len(cluster.RetryPrefix)+cluster.MaxGroupName)
	if err != nil {
		return err
	}
	route, err := a.nameServers.Route(ctx, topic)
	if err != nil && !remoting.Refused(err, remoting.TopicNotExist) {
		return err
	}
	for broker, placement := range route {
		if placement.Master == "" {
			return fmt.Errorf("broker %q has no live master", broker)
		}
		if err := a.deleteOnBroker(ctx, placement.Master, topic); err != nil {
			return err
		}
	}
	var failures []error
	for _, addr := range a.cluster.NameServers {
		failures = append(failures, a.do(ctx, addr, remoting.DeleteRouteCommand(topic)))
	}
	return errors.Join(failures...)
}

func (a *Admin) deleteOnBroker(ctx context.Context, addr, topic string) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute+a.cluster.Dialer.Timeout)
	defer cancel()
	conn, err := a.nameServers.Pool.Get(ctx, addr)
	if err != nil {
		return err
	}
	// A 4.9 broker can crash if a topic is deleted while its messages are being indexed.
	if err := conn.AwaitIndex(ctx); err != nil {
		return err
	}
	return conn.DoAll(ctx, remoting.DeleteTopicCommand(topic))
}

// do sends the commands to a server in turn.
func (a *Admin) do(ctx context.Context, addr string, commands ...remoting.Command) error {
	conn, err := a.nameServers.Pool.Get(ctx, addr)
	if err != nil {
		return err
	}
	return conn.DoAll(ctx, commands...)
}
