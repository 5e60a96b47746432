package orderly

import (
	"context"
	"errors"
	"hash/maphash"
	"log/slog"
	"sync"
	"sync/atomic"

	"golang.org/x/time/rate"

	"github.com/evenkeel/evenkeel/orderly/driver"
)

// ErrDrainTimeout says that a stop had to cancel handlers. Their messages will be handled again.
var ErrDrainTimeout = errors.New("orderly: handlers were still running at the drain timeout")

// Consume handles the source's messages until ctx ends or the source meets a fault that will not pass.
//
// The end of ctx is a stop: running handlers finish, progress is saved, the group is left, and Consume returns nil.
// Handlers get ctx's values, but their context ends only at the drain timeout, at the handler timeout, or when their
// queue is lost. If a stop could not finish or save everything, the error says so. Consume returns only after every
// handler has. It does not close the source.
func Consume(ctx context.Context, source Source, handle Handler, cfg ConsumerConfig) error {
	if source == nil {
		return errors.New("orderly: Consume needs a source")
	}
	if handle == nil {
		return errors.New("orderly: Consume needs a handler")
	}
	cfg, err := cfg.withDefaults()
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	c := &consumer{
		cfg: cfg, handle: handle, stop: ctx, seed: maphash.MakeSeed(), logLimit: newLogLimit(),
		tails: map[uint64]*item{}, feeds: map[*feed]struct{}{},
	}
	c.work.L = &c.mu
	if cfg.Latest != nil {
		if err := c.startLatest(); err != nil {
			return err
		}
	}
	if c.holds != nil {
		defer c.holds.stop()
	}
	if cfg.Monitor != nil {
		defer cfg.Monitor.watch(c)()
	}
	err = source.Run(ctx, driver.Host{
		Order: cfg.Order, Workers: cfg.Workers, Buffer: cfg.Buffer, BufferBytes: cfg.BufferBytes,
		DrainTimeout: cfg.DrainTimeout, Logger: cfg.Logger, Serve: c.serve, Stop: stop,
		BatchSize: 1, Health: func(error) {},
	})
	c.stopWorkers()
	return errors.Join(err, c.unclean)
}

// consumer is the state of one call of Consume.
type consumer struct {
	cfg      ConsumerConfig
	handle   Handler
	stop     context.Context
	seed     maphash.Seed
	logLimit *rate.Limiter
	queues   atomic.Int64 // len(feeds), for use without the lock

	// mu guards all that follows, and the changing fields of every lease, feed and item. A worker takes it once per
	// message, and a feed once per batch.
	mu sync.Mutex
	// tails holds the newest item of each key that has any. It spans leases, so a handler that outlives its lease
	// still keeps its key if the queue comes back.
	tails map[uint64]*item
	ready readyList
	spare []*item
	holds *holds // nil unless cfg.Latest has timing

	feeds            map[*feed]struct{}
	share, byteShare int
	borrowed         int     // items held beyond their feed's share; at most Workers
	wantLoan         []*feed // those that were blocked for want of one, oldest first

	work          sync.Cond
	workers, idle int
	waking        bool // a worker is on its way to the ready list, and will wake the next if there is more
	standing      bool // a worker stands by
	tempo         tempo
	stopped       bool
	running       sync.WaitGroup

	unclean error // the first thing that spoiled the stop
}

// newLogLimit keeps thousands of keys that fail for one cause from flooding the log.
func newLogLimit() *rate.Limiter { return rate.NewLimiter(5, 50) }

// about names a message in the log.
func about(msg *Message) slog.Attr {
	return slog.Group("message", "queue", msg.Queue().String(),
		"offset", msg.Origin.Offset, "key", string(msg.Key))
}
