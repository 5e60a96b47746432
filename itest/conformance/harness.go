// Package conformance is the test suite that every adapter passes. It drives an adapter's Source and Sink through
// package orderly against a broker, and judges what handlers see with package ordercheck.
package conformance

import (
	"context"
	"io"
	"time"

	"github.com/evenkeel/evenkeel/itest/proxy"
	"github.com/evenkeel/evenkeel/orderly"
)

// Source is an adapter's source, which the suite closes.
type Source interface {
	orderly.Source
	io.Closer
}

// Sink is an adapter's sink, which the suite closes.
type Sink interface {
	orderly.Sink
	io.Closer
}

// Harness connects the suite to an adapter and a running broker. Its functions are called from many goroutines at once.
type Harness struct {
	// CreateTopic makes a topic, and whatever the groups need in order to get all that is sent from then on. It returns
	// once the topic can be used. Names are unique and made of letters, digits and dashes.
	CreateTopic func(ctx context.Context, topic string, queues int, groups []string) error
	// NewSink and NewSource must make every connection through via, which is how the suite cuts, delays and
	// black-holes one client. Give sources the shortest session that is safe, since some cases wait for it to pass.
	// A sink is used only for topics with that many queues.
	NewSink   func(via *proxy.Network, queues int) (Sink, error)
	NewSource func(via *proxy.Network, group, topic string) (Source, error)
	// NewLongSessionSource, if set, is used instead of NewSource wherever no session is meant to pass, so that a slow
	// machine does not cost a member its queues. Its session should be well within Patience.
	NewLongSessionSource func(via *proxy.Network, group, topic string) (Source, error)

	// Spoil, if set, changes a message so that the sink lets it through and the broker refuses it. It adds a case.
	Spoil func(*orderly.Message)
	// GrowTopic, if set, gives a topic more queues. It adds cases. NewGrownSink is for a sink that has to be told of
	// that; without it, a running Producer must follow by itself.
	GrowTopic    func(ctx context.Context, topic string, queues int) error
	NewGrownSink func(via *proxy.Network, topic string, before, queues int) (Sink, error)
	// Restart, if set, restarts the broker with its data, at the same address. It adds a case, which runs last.
	Restart func(ctx context.Context) error

	// LosesLastAcks declares that the broker may forget progress that was saved just before a clean handover, as
	// RabbitMQ's quorum queues do. That must be rare: a case that fails for repeats alone gets one more try.
	LosesLastAcks bool
	// SavesGaps declares that messages which finished past a stuck one do not come again after a clean handover.
	SavesGaps bool
	// SourceOnly declares that the sink merely stands in for another program's sender, which may store copies. The
	// cases that test a sink are left out.
	SourceOnly bool
	// DeclaresTopics declares that a source creates its topic, so that a missing one is no fault.
	DeclaresTopics bool

	// Session is how long a silent member keeps its queues. One case drains for longer, though for 15 s at most.
	// Default 6 s.
	Session time.Duration
	// Outage is how long the broker is out of reach in the outage case. Default 65 s.
	Outage time.Duration
	// Patience bounds each wait for something that must happen. Default 2 minutes.
	Patience time.Duration
}
