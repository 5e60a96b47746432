package orderly

import (
	"context"
	"errors"
	"time"

	"github.com/evenkeel/evenkeel/orderly/driver"
	"github.com/evenkeel/evenkeel/orderly/internal/schedule"
)

// BatchHandler processes messages of many keys. A key's messages are in order, and a key is in one batch at a time. It
// may keep the slice and the messages' slices, but must not change the latter.
//
// A *[BatchError] says how far it got. After any other error or a panic, none of the messages counts as handled.
type BatchHandler func(context.Context, []Message) error

// ErrDrainTimeout says that a stop had to cancel handlers. Their messages will be handled again.
var ErrDrainTimeout = errors.New("orderly: handlers were still running at the drain timeout")

// Consume handles the source's messages until ctx ends or the source meets a fault that will not pass.
//
// The end of ctx is a stop: running handlers finish, progress is saved, the group is left, and Consume returns nil.
// Handlers get ctx's values, but their context ends only at the drain timeout, at the handler timeout, or when their
// queue is lost. If a stop could not finish or save everything, the error says so. Consume returns only after every
// handler has. It does not close the source.
func Consume(ctx context.Context, source Source, handle Handler, cfg ConsumerConfig) error {
	if handle == nil {
		return errors.New("orderly: Consume needs a handler")
	}
	return consume(ctx, source, &consumer{handle: handle}, cfg)
}

// ConsumeBatches is [Consume] for a handler of batches, which are as full as the backlog allows and may mix queues.
//
// A batch that fails as a whole is tried again in halves, until the message at fault is alone. Only then does that one
// use up attempts, back off or go to the dead letter. After [RetryAfter] the batch is tried again whole.
func ConsumeBatches(ctx context.Context, source Source, handle BatchHandler, cfg ConsumerConfig) error {
	if handle == nil {
		return errors.New("orderly: ConsumeBatches needs a handler")
	}
	return consume(ctx, source, &consumer{handleBatch: handle}, cfg)
}

// consume completes c, which has its handler, and runs it.
func consume(ctx context.Context, source Source, c *consumer, cfg ConsumerConfig) error {
	if isNil(source) {
		return errors.New("orderly: the source is nil")
	}
	cfg, err := cfg.withDefaults(c.handleBatch != nil)
	if err != nil {
		return err
	}
	c.epoch = time.Now()
	if c.sched, err = cfg.newScheduler(c.epoch); err != nil {
		return err
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	c.cfg, c.stop, c.logLimit, c.timed = cfg, ctx, newLogLimit(), c.sched.Timed()
	c.leases, c.totals = map[*schedule.Queue]*lease{}, new(totals)
	c.setHealth(errNotJoined)
	if cfg.Monitor != nil {
		c.totals = &cfg.Monitor.totals
	}
	defer c.start()()
	if cfg.Monitor != nil {
		defer cfg.Monitor.consumers.add(c, func() {})()
	}
	if cfg.Control != nil {
		defer cfg.Control.attach(c)()
	}
	err = source.Run(ctx, driver.Host{
		Order: cfg.Order, Workers: cfg.Workers, BatchSize: cfg.BatchSize, Buffer: cfg.Buffer, BufferBytes: cfg.BufferBytes,
		DrainTimeout: cfg.DrainTimeout, Logger: cfg.Logger, Serve: c.serve, Health: c.setHealth, Stop: stop,
	})
	return errors.Join(err, c.unclean)
}
