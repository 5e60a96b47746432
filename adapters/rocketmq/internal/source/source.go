// Package source is one member of a consumer group. From the outside in:
//
//   - The member divides the queues. Its goroutine does no I/O, so no broker can hold up a rebalance.
//   - A session keeps the member connected to one master, and in the group there. The view is a snapshot of them all.
//   - A claim locks one queue of the member's share, serves it, and unlocks it.
//   - A lease is one stretch of serving: it loads and saves the offset. Its reader pulls the messages with a cursor.
//   - A history remembers some messages that were read, to notice when a queue no longer has them.
package source

import (
	"context"
	"time"

	"github.com/evenkeel/evenkeel/adapters/rocketmq/internal/allocation"
	"github.com/evenkeel/evenkeel/adapters/rocketmq/internal/cluster"
	"github.com/evenkeel/evenkeel/core/allocate"
	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// Config is a checked rocketmq.SourceConfig. Group and the keys of Topics are the names that brokers know.
type Config struct {
	Cluster     cluster.Cluster
	Group       string
	Topics      map[string]Topic
	Key         func(driver.Message) []byte
	Start       orderly.Start
	Strategy    allocate.Strategy
	Allocation  allocation.Config
	LockTimeout time.Duration
}

// Run is [driver.Source.Run].
func Run(ctx context.Context, cfg Config, host driver.Host) error {
	m, err := newMember(cfg, host)
	if err != nil {
		return err
	}
	return m.run(ctx)
}
