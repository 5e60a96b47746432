package rocketmq

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/evenkeel/evenkeel/internal/remoting"
	"github.com/evenkeel/evenkeel/internal/retry"
)

// AdminConfig configures an [Admin].
type AdminConfig struct {
	// NameServers lists at least one host:port.
	NameServers []string
	Client      ClientConfig
}

// Admin makes and removes topics. Unlike the stock client's, it reports a broker's refusal. It is safe for
// concurrent use.
type Admin struct {
	cluster     cluster
	nameServers *remoting.NameServers
}

// NewAdmin checks cfg. It does no I/O.
func NewAdmin(cfg AdminConfig) (*Admin, error) {
	cluster, err := newCluster(cfg.NameServers, cfg.Client)
	if err != nil {
		return nil, fmt.Errorf("rocketmq: AdminConfig.%w", err)
	}
	return &Admin{cluster, cluster.connect()}, nil
}

// Close ends the admin's connections.
func (a *Admin) Close() error {
	a.nameServers.Pool.Close()
	return nil
}

// Brokers returns the names of the brokers whose masters are up, in order.
func (a *Admin) Brokers(ctx context.Context) ([]string, error) {
	masters, err := a.nameServers.Masters(ctx)
	if err != nil {
		return nil, fmt.Errorf("rocketmq: listing brokers: %w", err)
	}
	return slices.Sorted(maps.Keys(masters)), nil
}

// CreateTopic makes the topic on each broker of the layout that lacks it, and waits until it can be used. It refuses
// to change a number of queues, which would move keys.
func (a *Admin) CreateTopic(ctx context.Context, topic string, layout Layout) error {
	if err := a.create(ctx, topic, layout); err != nil {
		return fmt.Errorf("rocketmq: creating topic %.200q: %w", topic, err)
	}
	return nil
}

func (a *Admin) create(ctx context.Context, topic string, typed Layout) error {
	topic, nameErr := a.cluster.qualify(strings.TrimSpace(topic), maxTopicName)
	layout, layoutErr := newQueueLayout(typed)
	if err := errors.Join(nameErr, layoutErr); err != nil {
		return err
	}
	masters, err := a.nameServers.Masters(ctx)
	if err != nil {
		return err
	}
	existing, err := a.layout(ctx, topic)
	if err != nil {
		return err
	}
	result := maps.Clone(layout.counts)
	maps.Copy(result, existing)
	if err := layout.check(result); err != nil {
		return err
	}
	for broker, queues := range layout.counts {
		if masters[broker] == "" {
			return fmt.Errorf("broker %q is not up; these are: %q", broker, slices.Sorted(maps.Keys(masters)))
		}
		if queues > remoting.MaxQueues {
			return fmt.Errorf("broker %q has %d queues in the layout; the limit is %d", broker, queues, remoting.MaxQueues)
		}
	}
	for broker, queues := range layout.counts {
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
func (a *Admin) awaitRoute(ctx context.Context, topic string, layout *queueLayout) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute+a.cluster.dialer.Timeout)
	defer cancel()
	for pause := retry.New(10*time.Millisecond, time.Second); ; {
		found, err := a.layout(ctx, topic)
		if err == nil {
			err = layout.check(found)
		}
		if err == nil {
			return nil
		}
		if !pause.Wait(ctx) {
			return errors.Join(ctx.Err(), err)
		}
	}
}

func (a *Admin) layout(ctx context.Context, topic string) (Layout, error) {
	route, err := a.nameServers.Route(ctx, topic)
	if err != nil && !remoting.Refused(err, remoting.TopicNotExist) {
		return nil, err
	}
	layout := Layout{}
	for broker, placement := range route {
		layout[broker] = placement.WriteQueues
	}
	return layout, nil
}

// DeleteTopic removes the topic, with its messages, from the masters that are up and from every name server.
func (a *Admin) DeleteTopic(ctx context.Context, topic string) error {
	if err := a.delete(ctx, topic); err != nil {
		return fmt.Errorf("rocketmq: deleting topic %.200q: %w", topic, err)
	}
	return nil
}

func (a *Admin) delete(ctx context.Context, topic string) error {
	topic, err := a.cluster.qualify(strings.TrimSpace(topic), len(retryPrefix)+maxGroupName)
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
	for _, addr := range a.cluster.nameServers {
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
