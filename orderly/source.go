package orderly

import (
	"context"
	"log/slog"
	"strconv"
	"time"
)

// Source is the consuming side of an adapter.
type Source interface {
	// Run takes part in the group until ctx ends. For each set of queues that it comes to own it calls host.Serve, and
	// it gives them up only once that call has returned. It outlasts faults that may pass, and logs them.
	//
	// When ctx ends, every Serve drains and returns by itself. Run keeps its leases alive until then, leaves the group
	// and returns nil. On a fault that will not pass, it revokes its leases, waits likewise and returns the cause.
	Run(ctx context.Context, host Host) error
}

// Host is what [Consume] offers a Source. Its settings have their defaults filled in.
type Host struct {
	Order        Order
	Workers      int
	Buffer       int
	BufferBytes  int
	DrainTimeout time.Duration
	Logger       *slog.Logger

	// Serve handles the lease's messages until it is revoked or lost, or Consume stops. Unless the lease was lost, it
	// then drains and saves, which takes at most DrainTimeout plus [SaveTimeout]. Once it has returned, no handler
	// starts for the lease and it is neither fetched from nor saved. Several leases may be served at once.
	Serve func(Lease)
	// Stop ends the context that Run was given. A Source calls it when it is closed while it runs.
	Stop func()
}

// SaveTimeout bounds one call of [Lease.Save].
const SaveTimeout = 5 * time.Second

// Lease is the ownership of some queues that are given up together.
type Lease struct {
	// Queues lists the queues, each with the progress that was last saved for it.
	Queues []Checkpoint

	// Fetch blocks until Queues[queue] has messages or has moved on, or ctx ends. It may build the result in spare,
	// which is empty. One goroutine per queue calls it, and only once the previous result is in the buffer. After an
	// error it is called again, with back-off.
	Fetch func(ctx context.Context, queue int, spare []Message) (Fetched, error)

	// Save stores the progress of the queues that have made some. Calls never overlap, and a queue's progress only
	// grows. After an error it is called again, with back-off.
	Save func(ctx context.Context, changed []Checkpoint) error
	// SaveEvery is the least time between saves. With zero, progress is saved as soon as the last save has returned.
	SaveEvery time.Duration
	// Fits reports whether Save would store all of the progress, Done included. While it would not, a drain handles
	// the buffered messages in the gaps. Nil means that only Next is stored. It must be quick and must not block.
	Fits func(Progress) bool

	// Revoked is closed to ask for a clean handover. Lost is closed when another member may own the queues already:
	// handlers are cancelled, and nothing more is saved. Either may be nil.
	Revoked, Lost <-chan struct{}

	// Windowed says that the broker bounds what is unsettled and takes acks in any order, as RabbitMQ does. Consume
	// then takes all that Fetch gives, and does not use Fits.
	Windowed bool
	// Window, if set, returns that bound as it is now, for a [Monitor]. It must not block.
	Window func() int
	// MaxHold, if set, bounds how long Consume may hold a message back by choice, so that the broker does not time out.
	MaxHold time.Duration
	// Observe, if set, is told how long each call of the handler took. It is called from many goroutines at once.
	Observe func(time.Duration)
	// Failed, if set, is told in the same way of each failed attempt, a dead letter's too.
	Failed func(queue int, offset int64)
}

// Queue identifies a partition, queue or shard. Broker is as in [Origin].
type Queue struct {
	Topic, Broker string
	ID            int
}

// String returns "topic/id" or "topic/broker/id".
func (q Queue) String() string {
	if q.Broker == "" {
		return q.Topic + "/" + strconv.Itoa(q.ID)
	}
	return q.Topic + "/" + q.Broker + "/" + strconv.Itoa(q.ID)
}

// Checkpoint is one queue's progress.
type Checkpoint struct {
	Queue    Queue
	Progress Progress
}

// Progress says which offsets of a queue need no more handling. What it holds of a key is a prefix of that key, and
// stays one if offsets are dropped from the highest down. So acks must go out from the lowest up.
// Under [LatestConfig] it may also hold superseded messages beyond that prefix, but not a key's newest.
type Progress struct {
	// Next is where to resume: everything below it is finished.
	Next int64
	// Done lists what is finished beyond Next, in rising order.
	Done []Span
}

// Span is the offsets from From up to, but not including, To.
type Span struct{ From, To int64 }

// Fetched is the next stretch of a queue.
type Fetched struct {
	// Messages have Topic and Origin set, and offsets that rise, across calls too; holes are fine. Handlers may keep
	// their keys, values and headers, so those are never reused. A source may also go back below where it has
	// been: those messages are not handled, but copies of them are recognised from then on.
	Messages []Message
	// Next, if it is past the last message, says that the offsets up to it hold nothing more to handle.
	Next int64
}
