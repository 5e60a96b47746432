package driver

import "context"

// GrowingSink is a Sink whose topics can change their queues with every key kept in order. A Producer marks messages
// with the header [MarkHeader], and a consumer whose lease has [Peers] waits at a mark while older messages of the
// same keys may be unfinished in other queues.
type GrowingSink interface {
	Sink
	// Growth says how the topic changes. It does no I/O.
	Growth(topic string) Growth
	// Written returns the sum of the end offsets of all the topic's queues, whether in use or not, as of a moment
	// after it was called: every message that was acknowledged by then counts. It fails at once if some queue
	// cannot be asked, and returns promptly when ctx ends.
	Written(ctx context.Context, topic string) (int64, error)
}

// Growth is how a topic's queues change.
type Growth struct {
	Kind GrowthKind
	// Brokers is how many brokers the queues lie on. Only [Declared] growth has it.
	Brokers int
}

// GrowthKind says when a topic's queues change.
type GrowthKind int

const (
	// Fixed means that they do not. Nothing is marked, and a Producer keeps its first count.
	Fixed GrowthKind = iota
	// Live means that they may at any time, as on Kafka. A Producer follows [Sink.Queues] and marks the first message
	// of each batch. The source must store [Progress.Routing].
	Live
	// Declared means that the user has said that this deploy changes them, as on RocketMQ. Every message is marked.
	// The source must fill in [Peer.Head].
	Declared
)

// MarkHeader names the header that holds a mark. Its value is short ASCII text.
const MarkHeader = "evenkeel-mark"

// MaxRouting is the greatest length of [Progress.Routing].
const MaxRouting = 48

// Peers returns where the group stands in each queue of a lease's topic, the lease's own included, as of a moment after
// it was called. It may leave out Start and End unless bounds is set. It is called only after a mark was read, by one
// lease of a topic at a time, and again after an error.
type Peers func(ctx context.Context, bounds bool) ([]Peer, error)

// Peer is where the group stands in one queue.
type Peer struct {
	Queue Queue
	// Oldest is the saved [Progress.Oldest], or -1 if nothing is saved or the broker cannot be asked.
	Oldest int64
	// Start is the offset of the oldest message that the broker has, and End is one past the newest. Both are -1 if the
	// broker cannot be asked.
	Start, End int64
	// Routing is the saved [Progress.Routing].
	Routing []byte
	// Head is for a source that cannot store Routing: the value of [MarkHeader] in the first message at or after
	// Oldest, whatever the group's filter, or nil.
	Head []byte
}
