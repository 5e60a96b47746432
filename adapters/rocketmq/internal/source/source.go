// Package source is one member of a consumer group.
//
// The member's own goroutine does no I/O, so no broker can hold up a rebalance. A watcher of routes and a link to each
// master tell it what they learn, and it starts and stops a claim for each queue of its share. A claim locks its queue
// and serves it as one lease after another, each with a reader.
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
