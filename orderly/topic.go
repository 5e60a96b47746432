package orderly

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// topic is what a Producer has fixed about one topic. The Producer's lock guards it.
type topic struct {
	name string
	// outboxes has one place per queue in use, filled at first need. Its length never changes, or keys would move.
	outboxes []*outbox
	counted  time.Time
	reported int // the broker's count as last seen
}

// lookup is one request for a topic's queue count, shared by every send that waits for it.
type lookup struct {
	done chan struct{}
	err  error
}

// topic returns the topic, and asks the sink about it on first sight. It needs the lock, and lets go of it while it
// waits.
func (p *Producer) topic(ctx context.Context, name string) (*topic, error) {
	if t := p.topics[name]; t != nil {
		return t, nil
	}
	if name == "" {
		return nil, errors.New("orderly: Message.Topic is empty")
	}
	pause := retry.New(p.cfg.RetryMin, p.cfg.RetryMax)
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
			l = &lookup{done: make(chan struct{})}
			p.lookups[name] = l
			p.goroutines.Go(func() { p.look(name, l) })
		}
		p.unlockedWait(ctx, l.done)
		if l.err == nil || p.closed {
			continue
		}
		lastErr = l.err
		if !passing(l.err) {
			return nil, l.err
		}
		wait, cancel := context.WithTimeout(ctx, pause.Next())
		p.unlockedWait(wait, p.life.Done())
		cancel()
	}
}

func passing(err error) bool {
	failure, ok := errors.AsType[*driver.SinkError](err)
	return ok && failure.Remedy == driver.Retry
}

func (p *Producer) look(name string, l *lookup) {
	actual, err := p.sink.Queues(p.life, name)
	used, fixed := p.cfg.Queues[name]
	switch {
	case err != nil:
		if p.life.Err() == nil && p.logLimit.Allow() {
			p.cfg.Logger.Warn("orderly: looking up a topic failed", "topic", name, "error", err)
		}
	case actual < 1:
		err = fmt.Errorf("orderly: topic %q has no queues", name)
	case !fixed:
		used = actual
	case used > actual:
		err = fmt.Errorf("orderly: ProducerConfig.Queues[%q] is %d, but the topic has %d", name, used, actual)
	case used < actual:
		p.cfg.Logger.Warn("orderly: the topic has more queues than ProducerConfig.Queues uses",
			"topic", name, "queues", actual, "used", used)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if l.err = err; err == nil {
		p.topics[name] = &topic{name: name, outboxes: make([]*outbox, used), counted: time.Now(), reported: actual}
	}
	delete(p.lookups, name)
	close(l.done)
}

// recountEvery is how often a topic that is being written to is checked for a change in its queue count.
const recountEvery = 10 * time.Second

// recount reports a change in the topic's queue count, if a check is due. It needs the lock.
func (p *Producer) recount(t *topic) {
	if time.Since(t.counted) < recountEvery {
		return
	}
	t.counted = time.Now()
	p.goroutines.Go(func() {
		actual, err := p.sink.Queues(p.life, t.name)
		if err != nil {
			// The writes report an outage. A sink whose count is fixed by its settings gives a change as an error.
			if !passing(err) && p.life.Err() == nil {
				p.cfg.Logger.Error("orderly: the topic is no longer as it was; keys stay on their queues", "topic", t.name, "error", err)
			}
			return
		}
		p.mu.Lock()
		changed := actual != t.reported
		t.reported = actual
		p.mu.Unlock()
		if changed {
			p.cfg.Logger.Error("orderly: the topic's queue count has changed; keys stay on their queues, but a new "+
				"Producer would move them unless ProducerConfig.Queues is set", "topic", t.name, "queues", actual, "used", len(t.outboxes))
		}
	})
}
