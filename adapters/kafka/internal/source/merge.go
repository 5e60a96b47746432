package source

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/evenkeel/evenkeel/internal/kafka/client"
	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// mergeWait lets the goroutines of partitions that were woken together get into one request.
const mergeWait = 2 * time.Millisecond

// call is one partition's part of a request.
type call[Q, A any] struct {
	queue    driver.Queue
	question Q
	answer   A
	err      error // client.ErrNoAnswer until the answer is filled in

	ctx  context.Context
	done chan struct{}
}

// calls is what goes in one request.
type calls[Q, A any] map[driver.Queue]*call[Q, A]

// byTopic groups the calls as requests list them.
func (all calls[Q, A]) byTopic() map[string][]*call[Q, A] {
	topics := map[string][]*call[Q, A]{}
	for queue, c := range all {
		topics[queue.Topic] = append(topics[queue.Topic], c)
	}
	return topics
}

// settle ignores a partition that was not asked for.
func (all calls[Q, A]) settle(topic string, partition int32, answer A, err error) {
	if c := all[driver.Queue{Topic: topic, ID: int(partition)}]; c != nil {
		c.answer, c.err = answer, err
	}
}

// merger turns the calls of many partitions into few requests, one at a time and in order.
type merger[Q, A any] struct {
	member *member
	// send settles the calls, or returns an error for all of them.
	send func(context.Context, calls[Q, A]) error

	mu      sync.Mutex
	waiting []*call[Q, A]
	running bool
}

func (m *merger[Q, A]) do(ctx context.Context, queue driver.Queue, question Q) (answer A, err error) {
	c := &call[Q, A]{queue: queue, question: question, err: client.ErrNoAnswer, ctx: ctx, done: make(chan struct{})}
	m.mu.Lock()
	if m.waiting = append(m.waiting, c); !m.running {
		m.running = true
		m.member.background.Go(m.run)
	}
	m.mu.Unlock()
	select {
	case <-c.done:
		return c.answer, c.err
	case <-ctx.Done():
		return answer, ctx.Err()
	}
}

func (m *merger[Q, A]) run() {
	for {
		retry.Sleep(m.member.alive, mergeWait)
		batch := m.take()
		if len(batch) == 0 {
			return
		}
		ctx, cancel := context.WithTimeout(m.member.alive, client.Timeout)
		err := m.send(ctx, batch)
		cancel()
		for _, c := range batch {
			if err != nil {
				c.err = err
			}
			close(c.done)
		}
	}
}

// take drops the calls that were given up, and leaves a partition's second call for the next request.
func (m *merger[Q, A]) take() calls[Q, A] {
	m.mu.Lock()
	defer m.mu.Unlock()
	batch := calls[Q, A]{}
	m.waiting = slices.DeleteFunc(m.waiting, func(c *call[Q, A]) bool {
		if c.ctx.Err() == nil && batch[c.queue] == nil {
			batch[c.queue] = c
		}
		return c.ctx.Err() != nil || batch[c.queue] == c
	})
	m.running = len(batch) > 0
	return batch
}
