package orderly

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"
)

// Monitor shows the state of the consumers that have it in their config. Its zero value is ready to use.
type Monitor struct {
	consumers consumers
	totals    totals
}

// QueueState describes one owned queue.
type QueueState struct {
	Queue Queue
	// Lag counts the messages that are still to be handled, read or not. What is finished behind a stuck message does not
	// count. The part that is not yet read is the broker's estimate.
	Lag int64
	// Buffered counts the messages that wait in the buffer, and InFlight those that are in a handler.
	Buffered, InFlight int
	// Window is the most that the buffer takes of this queue, or its prefetch on RabbitMQ.
	Window int
	// SetAside counts the keys that the queue has gone on without. Their messages count in Lag, but not in Buffered.
	SetAside int
	// Paused says that a [Control] has paused the queue.
	Paused bool
	// Hold says what the queue waits for after its topic has grown. It is nil if it does not wait.
	Hold *Hold
	// Saved is the offset below which the broker knows everything to be finished.
	Saved int64
	// Superseded counts the messages that [ConsumerConfig.Latest] has skipped since the queue was taken.
	Superseded int64
	// Oldest is the message that holds the saved position back, or nil if none does.
	Oldest *Unfinished
	// Failing lists the messages whose last call failed, one for each stuck key: the oldest 100.
	Failing []Unfinished
}

// Unfinished describes a message that has been read but not yet handled.
type Unfinished struct {
	Key    []byte
	Offset int64
	// Age is the time since it was read.
	Age time.Duration
	// Failures counts its failed attempts, and Err is the last one's error. If its dead letter is failing, Err wraps
	// that error too.
	Failures int
	Err      error
}

// Snapshot returns the queues that are owned now, in order.
func (m *Monitor) Snapshot() []QueueState {
	m.consumers.mu.Lock()
	defer m.consumers.mu.Unlock()
	var states []QueueState
	m.consumers.each(func(c *consumer) {
		for _, l := range c.leases {
			states = append(states, l.state())
		}
	})
	slices.SortFunc(states, func(a, b QueueState) int {
		return cmp.Or(cmp.Compare(a.Queue.Topic, b.Queue.Topic), cmp.Compare(a.Queue.Broker, b.Queue.Broker),
			cmp.Compare(a.Queue.ID, b.Queue.ID))
	})
	return states
}

// state needs the lock.
func (l *lease) state() QueueState {
	s := l.c.sched.State(l.q)
	state := QueueState{
		Queue: l.Queue, Lag: s.Lag, Buffered: s.Buffered, InFlight: s.InFlight, Window: s.Window, SetAside: s.SetAside,
		Paused: s.Paused, Saved: s.Saved, Superseded: s.Superseded, Oldest: (*Unfinished)(s.Oldest), Hold: l.gate.state(),
	}
	for _, failing := range s.Failing {
		state.Failing = append(state.Failing, Unfinished(failing))
	}
	return state
}

var errNotJoined = errors.New("it has not joined its group yet")

// Health returns nil while a consumer runs, can reach its broker and is in its group, and otherwise the cause. A member
// with no queues is healthy, and so is one that is paused, rebalancing or has failing keys.
func (m *Monitor) Health() error {
	m.consumers.mu.Lock()
	defer m.consumers.mu.Unlock()
	if len(m.consumers.list) == 0 {
		return errors.New("orderly: no consumer is running")
	}
	var causes []error
	for _, c := range m.consumers.list {
		causes = append(causes, *c.health.Load())
	}
	if err := errors.Join(causes...); err != nil {
		return fmt.Errorf("orderly: the consumer is not healthy: %w", err)
	}
	return nil
}

// setHealth is driver.Host.Health. It takes no lock, so that a source may call it under its own.
func (c *consumer) setHealth(cause error) { c.health.Store(&cause) }

// Totals counts what has happened since the Monitor was first used.
type Totals struct {
	// Failures counts the calls of the handler that failed. Each is followed by a retry or a dead letter.
	Failures int64
	// DeadLetters counts the messages that were stored as one, and Skipped those that [Control.Skip] gave up.
	DeadLetters, Skipped int64
	// Assigned counts the queues that were taken, Revoked those that were handed over, and Lost those that were taken
	// away with no handover.
	Assigned, Revoked, Lost int64
}

type totals struct{ failures, deadLetters, skipped, assigned, revoked, lost atomic.Int64 }

// Totals returns the counts so far. They never fall.
func (m *Monitor) Totals() Totals {
	t := &m.totals
	return Totals{
		Failures: t.failures.Load(), DeadLetters: t.deadLetters.Load(), Skipped: t.skipped.Load(),
		Assigned: t.assigned.Load(), Revoked: t.revoked.Load(), Lost: t.lost.Load(),
	}
}
