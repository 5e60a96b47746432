// Package peer has what a skilled user would build on each broker's stock client, for the benchmarks to compare with.
// All of it keeps each key's order. None of it handles rebalances, retries or reconnects, which only favours it.
package peer

import (
	"crypto/rand"
	"sync/atomic"

	"github.com/evenkeel/evenkeel/orderly"
)

// Size describes a consumer.
type Size struct {
	// Workers is how many handlers run at once, though each queue has at least one.
	Workers int
	// Batch is the most messages in a call.
	Batch int
	// Buffer is the most unfinished messages: in all on Kafka, and of each queue on RabbitMQ.
	Buffer int
}

// Sender is a client that sends. It keeps the messages that it is given, and takes Async from one goroutine only.
type Sender struct {
	Async, Blocking func(orderly.Message) error
	// Close waits until all is stored, and reports a failure of Async.
	Close func() error
}

// FirstError keeps the first failure of many goroutines.
type FirstError struct{ first atomic.Pointer[error] }

// Note ignores nil.
func (e *FirstError) Note(err error) {
	if err != nil {
		e.first.CompareAndSwap(nil, new(err))
	}
}

// Err returns nil if nothing has failed.
func (e *FirstError) Err() error {
	if first := e.first.Load(); first != nil {
		return *first
	}
	return nil
}

// NewName returns a name for a topic or a group that is not in use.
func NewName() string { return "bench-" + rand.Text()[:10] }
