package driver

import (
	"context"
	"log/slog"
	"time"
)

// Source is the consuming side of an adapter.
type Source interface {
	// Run takes part in the group until ctx ends. For each queue that it comes to own it calls host.Serve, and it gives
	// the queue up only once that call has returned. It outlasts faults that may pass, and logs them.
	//
	// When ctx ends, every Serve drains and returns by itself. Run keeps its leases alive until then, leaves the group
	// and returns nil. On a fault that will not pass, it revokes its leases, waits likewise and returns the cause.
	Run(ctx context.Context, host Host) error
}

// Host is what Consume offers a Source. Its settings have their defaults filled in, and are small enough to add up.
type Host struct {
	Order   Order
	Workers int
	// BatchSize is the most messages in one call of the handler: 1, unless it takes batches.
	BatchSize    int
	Buffer       int
	BufferBytes  int
	DrainTimeout time.Duration
	Logger       *slog.Logger

	// Serve handles the lease's messages until it is revoked or lost, or Consume stops. Unless the lease was lost, it
	// then drains and saves, which takes at most DrainTimeout plus [SaveTimeout]. Once it has returned, no handler
	// starts for the lease and none of its functions is called. Leases are served side by side, each by its own call.
	Serve func(Lease)
	// Health is told nil once the member is in its group, with or without queues, and the cause whenever it is out of
	// its group or cannot reach its broker. A rebalance is neither. The last call counts, and calls are cheap.
	Health func(error)
	// Stop ends the context that Run was given. A Source calls it when it is closed while it runs.
	Stop func()
}

// SaveTimeout bounds one call of [Lease.Save].
const SaveTimeout = 5 * time.Second

// Lease is the ownership of one queue.
type Lease struct {
	Queue Queue
	// Saved is the progress that was last saved.
	Saved Progress

	// Fetch blocks until the queue has messages or has moved on, or ctx ends. It starts at Saved.Next. It is called
	// again only once the previous result is in the buffer, which may be never while the queue is paused. After an error
	// it is called again, with back-off.
	Fetch func(ctx context.Context) (Fetched, error)
	// Save stores the progress, and may keep it. Calls never overlap. After an error it is called again, with back-off.
	Save func(ctx context.Context, progress Progress) error
	// SaveEvery is the time between saves. Leases with the same value save at the same moments, so that a source can
	// merge their requests. With zero, progress is saved as soon as the last save has returned.
	SaveEvery time.Duration

	// Revoked is closed to ask for a clean handover. Lost is closed when another member may own the queue already:
	// handlers are cancelled, and nothing more is saved. Either may be nil.
	Revoked, Lost <-chan struct{}

	Extras
}

// Extras is what only some brokers can do, or need. Every field is optional. With neither Fits nor Window, Save is
// taken to store only Progress.Next.
type Extras struct {
	// Fits says that Save stores all of a Progress, up to some size, and reports whether this one is within it. While
	// it is not, a drain handles the buffered messages in the gaps, and no more keys are set aside. It must be quick
	// and must not block.
	Fits func(Progress) bool
	// Reread is a second cursor, which lets a key be set aside. It returns the next stretch of the queue that starts at
	// from, with Next beyond from; the stretch may reach past to. It is asked only for what has been fetched or saved,
	// so to is never past the queue's end. If retention has removed from, it logs an error and starts at the oldest
	// message. Calls never overlap, go on during a drain, and mostly start at the last call's Next. After an error it is
	// called again, with back-off. A lease that has Fits needs it too.
	Reread func(ctx context.Context, from, to int64) (Fetched, error)
	Window Window
	Peers  Peers
	// Unread returns about how many messages wait beyond those that Fetch has returned. It must not block, must be
	// known once Fetch has returned, and should stay current while Fetch is not called.
	Unread func() int64
	// Observe is told of each call of the handler: how many of this queue's messages it had, and their part of its
	// time. It is called from many goroutines at once.
	Observe func(messages int, took time.Duration)
	// Claim is asked before each call of the handler, and only where BatchSize is 1 and Order is Unordered. If it returns
	// false, the source has given the message back to the broker, and it counts as finished. It must be quick.
	Claim func(offset int64) bool
	// HiddenKeys says that a message with no key may have one that we cannot see. It then waits for all earlier
	// messages of the queue, and holds up all later ones, unless the user has said that it needs no order.
	HiddenKeys bool
}

// Window is a queue whose broker bounds what is unsettled and takes acks in any order, as on RabbitMQ. Consume takes all
// that Fetch gives. No method may block.
type Window interface {
	// Size returns that bound as it is now.
	Size() int
	// MaxHold bounds how long latest-only mode may hold a message back, so that the broker does not time out. Zero
	// means no bound.
	MaxHold() time.Duration
	// Failed is told of each failed attempt, a dead letter's too, from many goroutines at once.
	Failed(offset int64)
}

// Fetched is the next stretch of a queue.
type Fetched struct {
	// Messages have Topic and Origin set, and offsets that rise, across calls too; holes are fine. Handlers may keep
	// their keys, values and headers, so those are never reused. A source may also go back below where it has
	// been: those messages are not handled, but copies of them are recognised from then on. The slice itself
	// passes to Consume, which reuses it; see [Spare].
	Messages []Message
	// Next, if it is past the last message, says that the offsets up to it hold nothing more to handle.
	Next int64
	// Unreadable holds, by offset, why a message's value could not be decoded. Such a message has its raw value, and
	// fails for good without reaching the handler, so that a dead letter or an operator can pass it.
	Unreadable map[int64]error
}
