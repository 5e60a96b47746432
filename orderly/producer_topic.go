package orderly

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/orderly/driver"
	"github.com/evenkeel/evenkeel/orderly/internal/outbox"
)

// sendTopic is a topic that a Producer has sent to. The Producer's lock guards it.
type sendTopic struct {
	*outbox.Topic[receipt]
	pinned int // by ProducerConfig.Queues, or 0

	// These belong to the checks of the queue count; see producer_resize.go.
	checking   bool // false while the topic is idle
	nextCheck  *time.Timer
	idleChecks int
	reported   int    // the broker's count at the last check
	lastFault  string // what the last check logged

	// growing is the sink, if the topic's messages are marked. markedAt is the time in Topic.Mark.
	growing    driver.GrowingSink
	growth     driver.Growth
	clock      int64 // as in [growth.Mark]
	switchedAt time.Time
	markedAt   int64
}

// topicLookup is one request for a topic's queue count, shared by every send that waits for it.
type topicLookup struct {
	done chan struct{}
	err  error
}

// topic returns the topic, and asks the sink about it on first sight. It needs the lock, and lets go of it while it
// waits.
func (p *Producer) topic(ctx context.Context, name string) (*sendTopic, error) {
	if t := p.topics[name]; t != nil {
		return t, nil
	}
	if name == "" {
		return nil, errors.New("orderly: Message.Topic is empty")
	}
	backoff := retry.New(p.cfg.RetryMin, p.cfg.RetryMax)
	var lastErr error
	for {
		if t := p.topics[name]; t != nil {
			return t, nil
		}
		if err := p.usable(ctx); err != nil {
			if lastErr != nil {
				err = fmt.Errorf("%w, after: %w", err, lastErr)
			}
			return nil, err
		}
		l := p.lookups[name]
		if l == nil {
			l = &topicLookup{done: make(chan struct{})}
			p.lookups[name] = l
			p.goroutines.Go(func() { p.lookUp(name, l) })
		}
		p.unlockedWait(ctx, l.done, nil)
		if l.err == nil || p.closed {
			continue
		}
		lastErr = l.err
		if !mayPass(l.err) {
			return nil, l.err
		}
		p.unlockedWait(ctx, p.life.Done(), time.After(backoff.Next()))
	}
}

func mayPass(err error) bool {
	failure, ok := errors.AsType[*driver.SinkError](err)
	return ok && failure.Remedy == driver.Retry
}

func (p *Producer) countQueues(ctx context.Context, name string) (int, error) {
	count, err := p.sink.Queues(ctx, name)
	if err == nil && count < 1 {
		err = fmt.Errorf("orderly: topic %q has no queues", name)
	}
	return count, err
}

func (p *Producer) lookUp(name string, l *topicLookup) {
	actual, err := p.countQueues(p.life, name)
	pinned := p.pinned(name)
	switch {
	case err != nil:
		if p.life.Err() == nil && p.logLimit.Allow() {
			p.cfg.Logger.Warn("orderly: looking up a topic failed", "topic", name, "error", err)
		}
	case pinned > actual:
		err = fmt.Errorf("orderly: ProducerConfig.Queues[%q] is %d, but the topic has %d", name, pinned, actual)
	case pinned > 0 && pinned < actual && p.checkPin != nil:
		err = p.checkPin(name, pinned)
	case pinned > 0 && pinned < actual:
		p.cfg.Logger.Warn("orderly: the topic has more queues than ProducerConfig.Queues uses",
			"topic", name, "queues", actual, "used", pinned)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if l.err = err; err == nil {
		t := &sendTopic{pinned: pinned, reported: actual}
		t.Topic = p.buffer.AddTopic(name, t.toUse(actual))
		p.topics[name] = t
		p.startChecks(t)
	}
	delete(p.lookups, name)
	close(l.done)
}

// pinned returns the topic's entry in ProducerConfig.Queues, or 0.
func (p *Producer) pinned(topic string) int {
	topic = strings.TrimSpace(topic)
	if count, ok := p.cfg.Queues[topic]; ok {
		return count
	}
	for name := range p.cfg.Queues {
		if strings.EqualFold(name, topic) {
			p.cfg.Logger.Warn("orderly: an entry of ProducerConfig.Queues differs from the topic in letter case, and does not apply",
				"topic", topic, "entry", name)
		}
	}
	return 0
}

// toUse returns how many of the topic's queues the Producer should use.
func (t *sendTopic) toUse(actual int) int {
	if t.pinned > 0 {
		return min(t.pinned, actual)
	}
	return actual
}
