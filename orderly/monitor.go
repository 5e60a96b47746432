package orderly

import (
	"bytes"
	"cmp"
	"slices"
	"sync"
	"time"
)

// Monitor shows the state of the calls of [Consume] that have it in their config. Its zero value is ready to use.
type Monitor struct {
	mu        sync.Mutex
	consumers []*consumer
}

// QueueState describes one owned queue.
type QueueState struct {
	Queue Queue
	// Buffered counts the messages that wait, and InFlight those that are in a handler.
	Buffered, InFlight int
	// Window is how many messages the queue may hold: its share of the buffer, or its prefetch on RabbitMQ.
	Window int
	// Saved is the offset at which a new owner would resume.
	Saved int64
	// Superseded counts the messages that [ConsumerConfig.Latest] has skipped since the queue was taken.
	Superseded int64
	// Oldest is the message that holds the saved position back, or nil if none does.
	Oldest *Unfinished
}

// Unfinished describes a message that has been read but not yet handled.
type Unfinished struct {
	Key    []byte
	Offset int64
	// Age is the time since it was read.
	Age time.Duration
	// Failures counts its failed attempts, and Err is the last one's error.
	Failures int
	Err      error
}

// Snapshot returns the queues that are owned now, in order.
func (m *Monitor) Snapshot() []QueueState {
	m.mu.Lock()
	defer m.mu.Unlock()
	var states []QueueState
	for _, c := range m.consumers {
		c.mu.Lock()
		for f := range c.feeds {
			states = append(states, f.state())
		}
		c.mu.Unlock()
	}
	slices.SortFunc(states, func(a, b QueueState) int {
		return cmp.Or(cmp.Compare(a.Queue.Topic, b.Queue.Topic), cmp.Compare(a.Queue.Broker, b.Queue.Broker),
			cmp.Compare(a.Queue.ID, b.Queue.ID))
	})
	return states
}

func (m *Monitor) watch(c *consumer) (unwatch func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.consumers = append(m.consumers, c)
	return func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.consumers = slices.DeleteFunc(m.consumers, func(other *consumer) bool { return other == c })
	}
}

func (f *feed) state() QueueState {
	s := QueueState{
		Queue: f.queue, Buffered: f.waiting, InFlight: int(f.ledger.open) - f.waiting, Window: f.c.share, Saved: f.savedNext,
		Superseded: f.superseded,
	}
	if f.lease.Window != nil {
		s.Window = f.lease.Window.Size()
	}
	if it := f.ledger.first; it != nil {
		s.Oldest = &Unfinished{Key: bytes.Clone(it.msg.Key), Offset: it.msg.Origin.Offset, Age: time.Since(it.arrived)}
		if it.trouble != nil {
			s.Oldest.Failures, s.Oldest.Err = it.trouble.failures, it.trouble.cause
		}
	}
	return s
}
