//go:build containers

package rocketmq_test

import (
	"context"
	"testing"

	"github.com/evenkeel/evenkeel/adapters/rocketmq"
	"github.com/evenkeel/evenkeel/itest/conformance"
	"github.com/evenkeel/evenkeel/itest/internal/harness"
	"github.com/evenkeel/evenkeel/itest/proxy"
)

func TestConformance(t *testing.T) {
	t.Parallel()
	c := hasty.get(t)
	h := harness.RocketMQ(c.RocketMQ)
	h.Session = shortLock
	h.NewSource = func(via *proxy.Network, group, topic string) (conformance.Source, error) {
		return rocketmq.NewSource(rocketmq.SourceConfig{
			NameServers: c.NameServers(), Client: rocketmq.ClientConfig{Dial: via.Dial},
			Group: group, Topics: []string{topic}, LockTimeout: shortLock,
		})
	}
	h.Restart = func(ctx context.Context) error {
		if err := c.Brokers()[0].Stop(ctx); err != nil {
			return err
		}
		return c.Brokers()[0].Start(ctx)
	}
	conformance.Run(t, h)
}
