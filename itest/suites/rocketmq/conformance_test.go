//go:build containers

package rocketmq_test

import (
	"context"
	"testing"

	"github.com/evenkeel/evenkeel/itest/conformance"
	"github.com/evenkeel/evenkeel/itest/internal/harness"
)

func TestConformance(t *testing.T) {
	t.Parallel()
	c := hasty.get(t)
	h := harness.RocketMQ(c.RocketMQ, shortLock)
	h.Restart = func(ctx context.Context) error {
		if err := c.Brokers()[0].Stop(ctx); err != nil {
			return err
		}
		return c.Brokers()[0].Start(ctx)
	}
	conformance.Run(t, h)
}
