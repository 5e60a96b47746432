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
		err = fmt.Errorf("a proxy does not manage topics, so give the name servers' own addresses: %w", err)
	}
	return masters, err
}

// CreateTopic makes the topic on each broker of the layout that lacks it, and waits for its route.
func (a *Admin) CreateTopic(ctx context.Context, topic string, typed map[string]int) error {
	topic, nameErr := a.cluster.Qualify(strings.TrimSpace(topic), cluster.MaxTopicName)
	layout, layoutErr := cluster.NewLayout(typed)
	if err := errors.Join(nameErr, layoutErr); err != nil {
		return err
	}
	masters, err := a.Masters(ctx)
	if err != nil {
		return err
	}
	existing, err := a.layout(ctx, topic)
	if err != nil {
		return err
	}
	result := maps.Clone(layout.Counts)
	maps.Copy(result, existing)
	if err := layout.Check(result); err != nil {
		return err
	}
	for broker, queues := range layout.Counts {
		if masters[broker] == "" {
			return fmt.Errorf("broker %q is not up; these are: %q", broker, slices.Sorted(maps.Keys(masters)))
		}
		if queues > remoting.MaxQueues {
			return fmt.Errorf("broker %q has %d queues in the layout; the limit is %d", broker, queues, remoting.MaxQueues)
		}
	}
	for broker, queues := range layout.Counts {
		if existing[broker] > 0 {
			continue
		}
		if err := a.on(ctx, masters[broker], func(c *remoting.Conn) error { return c.CreateTopic(ctx, topic, queues) }); err != nil {
			return err
		}
	}
	return a.awaitRoute(ctx, topic, layout)
}

// awaitRoute allows for a broker that tells the name servers only at its next report, which is at most a minute away.
func (a *Admin) awaitRoute(ctx context.Context, topic string, layout *cluster.Layout) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute+a.cluster.Dialer.Timeout)
	defer cancel()
	for pause := retry.New(10*time.Millisecond, time.Second); ; {
		found, err := a.layout(ctx, topic)
		if err == nil {
			err = layout.Check(found)
		}
		if err == nil {
			return nil
		}
		if !pause.Wait(ctx) {
			return errors.Join(ctx.Err(), err)
		}
	}
}

func (a *Admin) layout(ctx context.Context, topic string) (map[string]int, error) {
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
		if err := a.on(ctx, placement.Master, func(c *remoting.Conn) error { return c.DeleteTopic(ctx, topic) }); err != nil {
			return err
		}
	}
	var failures []error
	for _, addr := range a.cluster.NameServers {
		failures = append(failures, a.on(ctx, addr, func(c *remoting.Conn) error { return c.ForgetTopic(ctx, topic) }))
	}
	return errors.Join(failures...)
}

func (a *Admin) on(ctx context.Context, addr string, request func(*remoting.Conn) error) error {
	conn, err := a.nameServers.Pool.Get(ctx, addr)
	if err != nil {
		return err
	}
	return request(conn)
}
