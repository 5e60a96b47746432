package rocketmq

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/evenkeel/evenkeel/adapters/rocketmq/internal/admin"
)

// AdminConfig configures an [Admin].
type AdminConfig struct {
	// NameServers lists at least one host:port.
	NameServers []string
	Client      ClientConfig
}

// Admin makes and removes topics. Unlike the stock client's, it reports a broker's refusal. It is safe for
// concurrent use.
type Admin struct{ inner *admin.Admin }

// NewAdmin checks cfg. It does no I/O.
func NewAdmin(cfg AdminConfig) (*Admin, error) {
	cluster, err := cfg.Client.check(cfg.NameServers)
	if err != nil {
		return nil, fmt.Errorf("rocketmq: AdminConfig.%w", err)
	}
	return &Admin{admin.New(cluster)}, nil
}

// Close ends the admin's connections.
func (a *Admin) Close() error {
	a.inner.Close()
	return nil
}

// Brokers returns the names of the brokers whose masters are up, in order.
func (a *Admin) Brokers(ctx context.Context) ([]string, error) {
	masters, err := a.inner.Masters(ctx)
	if err != nil {
		return nil, fmt.Errorf("rocketmq: listing brokers: %w", err)
	}
	return slices.Sorted(maps.Keys(masters)), nil
}

// CreateTopic makes the topic on each broker of the layout that lacks it, and waits until it can be used. It refuses
// to change a number of queues, which would move keys.
func (a *Admin) CreateTopic(ctx context.Context, topic string, layout Layout) error {
	if err := a.inner.CreateTopic(ctx, topic, layout); err != nil {
		return fmt.Errorf("rocketmq: creating topic %.200q: %w", topic, err)
	}
	return nil
}

// DeleteTopic removes the topic, with its messages, from the masters that are up and from every name server.
func (a *Admin) DeleteTopic(ctx context.Context, topic string) error {
	if err := a.inner.DeleteTopic(ctx, topic); err != nil {
		return fmt.Errorf("rocketmq: deleting topic %.200q: %w", topic, err)
	}
	return nil
}
