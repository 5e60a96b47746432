package orderly

import (
	"context"
	"errors"
	"time"
)

const (
	// A topic's queue count is checked this often, until so many checks in a row have found the topic idle.
	checkEvery = 2 * time.Second
	idleAfter  = 30
	// resizeTimeout bounds how long a change of count holds back a topic's writes.
	resizeTimeout = 5 * time.Second
)

// use notes a send to the topic. It needs the lock.
func (p *Producer) use(t *sendTopic) {
	if t.idleChecks = 0; t.nextCheck == nil {
		p.scheduleCheck(t)
	}
}

// scheduleCheck needs the lock.
func (p *Producer) scheduleCheck(t *sendTopic) {
	if p.life.Err() != nil {
		return
	}
	t.nextCheck = time.AfterFunc(checkEvery, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		if t.idleChecks++; t.Busy() {
			t.idleChecks = 0
		}
		if t.idleChecks > idleAfter || p.life.Err() != nil {
			t.nextCheck = nil
			return
		}
		p.goroutines.Go(func() { p.check(t) })
	})
}

func (t *sendTopic) stopChecks() {
	if t.nextCheck != nil {
		t.nextCheck.Stop()
	}
}

// check follows a change in the topic's queue count. A topic's checks never overlap.
func (p *Producer) check(t *sendTopic) {
	actual, err := p.countQueues(p.life, t.Name)
	p.mu.Lock()
	defer p.mu.Unlock()
	defer p.scheduleCheck(t)
	if err != nil {
		// The writes report an outage. A sink whose count is fixed by its settings gives a change as an error.
		if !mayPass(err) {
			p.logFault(t, "orderly: the topic is no longer as it was; keys stay on their queues", err)
		}
		return
	}
	p.buffer.Answered(time.Now())
	// A count must be seen twice, since brokers learn of a change one by one.
	confirmed, used, count := actual == t.reported, t.Queues(), t.toUse(actual)
	t.reported = actual
	switch {
	case count == used:
		t.lastFault = ""
	case !confirmed:
	case count > used:
		p.logFault(t, "orderly: the topic's queue count has changed; keys stay on their queues",
			errors.New("a new Producer would move them, unless ProducerConfig.Queues is set"))
	default:
		if err := p.resize(t, count); err != nil {
			p.logFault(t, "orderly: the topic's queue count has changed, and cannot be followed yet", err)
			return
		}
		p.cfg.Logger.Error("orderly: the topic has come back with fewer queues; going on with those",
			"topic", t.Name, "queues", count, "before", used)
	}
}

// logFault logs what a check has found, unless the last one found the same.
func (p *Producer) logFault(t *sendTopic, text string, err error) {
	if fault := err.Error(); fault != t.lastFault && p.life.Err() == nil {
		t.lastFault = fault
		p.cfg.Logger.Error(text, "topic", t.Name, "queues", t.reported, "used", t.Queues(), "error", err)
	}
}

// resize lets the writes that are under way end, and routes everything else by the new count. It needs the lock, and
// lets go of it while it waits.
func (p *Producer) resize(t *sendTopic, count int) error {
	ctx, cancel := context.WithTimeout(p.life, resizeTimeout)
	defer cancel()
	t.Freeze()
	defer t.Thaw()
	for {
		inFlight, inDoubt := t.Obstacles(count)
		if inDoubt || ctx.Err() != nil {
			return errors.New("a write has yet to be acknowledged")
		}
		if !inFlight {
			break
		}
		p.unlockedWait(ctx, p.nextChange(), nil)
	}
	t.Resize(count)
	p.announceChange()
	p.startCallbacks()
	return nil
}
