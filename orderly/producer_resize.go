package orderly

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"time"

	"github.com/evenkeel/evenkeel/orderly/driver"
	"github.com/evenkeel/evenkeel/orderly/internal/growth"
)

const (
	// A topic's queue count is checked this often, until so many checks in a row have found the topic idle.
	checkEvery = 2 * time.Second
	idleAfter  = 30
	// freezeTimeout bounds how long a topic's writes are held back: at the first send, after an idle spell, and for a
	// change of count. A broker that is merely slow must answer within it, since going on without it can cost order.
	freezeTimeout = 5 * time.Second
)

// All in this file needs the lock. What takes a context lets go of it while it waits. A topic's checks never overlap.

// startChecks is called once, before anything is written to the topic.
func (p *Producer) startChecks(t *sendTopic) {
	if sink, ok := p.sink.(driver.GrowingSink); ok && sink.Growth(t.Name).Kind != driver.Fixed {
		t.growing, t.growth = sink, sink.Growth(t.Name)
		t.MarkAll, t.clock = t.growth.Kind == driver.Declared, -1-rand.Int64N(math.MaxInt32)
	}
	p.resumeChecks(t, func(ctx context.Context, t *sendTopic) {
		if err := p.startClock(ctx, t); err != nil && p.life.Err() == nil {
			p.cfg.Logger.Warn("orderly: sending without the queues' ends; if the topic has grown twice while a group lags, "+
				"keys that moved may be handled out of order", "topic", t.Name, "error", err)
		}
	})
}

// use notes a send to the topic.
func (p *Producer) use(t *sendTopic) {
	if t.idleChecks = 0; !t.checking {
		// The count may have changed long ago, and consumers watch for an old one only for so long.
		p.resumeChecks(t, func(ctx context.Context, t *sendTopic) { p.check(ctx, t, true) })
	}
}

// resumeChecks holds back the writes to a topic that is marked until first has run.
func (p *Producer) resumeChecks(t *sendTopic, first func(context.Context, *sendTopic)) {
	if t.checking = true; t.growing == nil {
		p.scheduleCheck(t)
		return
	}
	t.Freeze()
	p.runCheck(t, freezeTimeout, func(ctx context.Context, t *sendTopic) {
		first(ctx, t)
		t.Thaw()
	})
}

func (p *Producer) runCheck(t *sendTopic, timeout time.Duration, check func(context.Context, *sendTopic)) {
	p.goroutines.Go(func() {
		ctx, cancel := context.WithTimeout(p.life, timeout)
		defer cancel()
		p.mu.Lock()
		defer p.mu.Unlock()
		check(ctx, t)
		p.scheduleCheck(t)
	})
}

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
		if t.checking = t.idleChecks <= idleAfter; t.checking && p.life.Err() == nil {
			p.runCheck(t, time.Minute, func(ctx context.Context, t *sendTopic) { p.check(ctx, t, false) })
		}
	})
}

func (t *sendTopic) stopChecks() {
	if t.nextCheck != nil {
		t.nextCheck.Stop()
	}
}

// check follows a change in the topic's queue count. Unless atOnce is set it waits to see a count twice, which gives
// all brokers time to learn of it, and groups time to share out the added queues.
func (p *Producer) check(ctx context.Context, t *sendTopic, atOnce bool) {
	p.mu.Unlock()
	actual, err := p.countQueues(ctx, t.Name)
	p.mu.Lock()
	if err != nil {
		// The writes report an outage. A sink whose count is fixed by its settings gives a change as an error.
		if !mayPass(err) && ctx.Err() == nil {
			p.logFault(t, "orderly: the topic is no longer as it was; keys stay on their queues", err)
		}
		return
	}
	p.buffer.Advance(time.Now())
	confirmed, used, count := atOnce || actual == t.reported, t.Queues(), t.toUse(actual)
	t.reported = actual
	switch {
	case count == used:
		t.lastFault = ""
		ctx, cancel := context.WithTimeout(ctx, freezeTimeout)
		defer cancel()
		_ = p.startClock(ctx, t) // the next check tries again
	case !confirmed:
	case count > used && t.growth.Kind != driver.Live:
		p.logFault(t, "orderly: the topic's queue count has changed; keys stay on their queues",
			errors.New("a new Producer would move them, unless ProducerConfig.Queues is set"))
	default:
		if err := p.resize(ctx, t, count); err != nil {
			p.logFault(t, "orderly: the topic's queue count has changed, and cannot be followed yet", err)
		} else if count > used {
			p.cfg.Logger.Info("orderly: the topic has grown; using all its queues", "topic", t.Name, "queues", count, "before", used)
		} else {
			p.cfg.Logger.Error("orderly: the topic has come back with fewer queues; going on with those",
				"topic", t.Name, "queues", count, "before", used)
		}
	}
}

// logFault logs what a check has found, unless the last one logged the same.
func (p *Producer) logFault(t *sendTopic, text string, err error) {
	if text != t.lastFault && p.life.Err() == nil {
		t.lastFault = text
		p.cfg.Logger.Error(text, "topic", t.Name, "queues", t.reported, "used", t.Queues(), "error", err)
	}
}

// resize lets the writes that are under way end, and routes everything else by the new count. While a broker is down
// it fails, and the old count stays in use.
func (p *Producer) resize(ctx context.Context, t *sendTopic, count int) error {
	ctx, cancel := context.WithTimeout(ctx, freezeTimeout)
	defer cancel()
	// This finds a broker that is down without holding back the writes to the others.
	if _, err := p.readClock(ctx, t); err != nil {
		return err
	}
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
	clock, err := p.readClock(ctx, t)
	if err != nil {
		return err
	}
	t.Resize(count)
	t.clock, t.switchedAt, t.markedAt = clock, time.Now(), 0
	p.announceChange()
	p.startCallbacks()
	return nil
}

// startClock gives the topic's marks a reading of its clock, if they have none yet.
func (p *Producer) startClock(ctx context.Context, t *sendTopic) error {
	if t.clock >= 0 {
		return nil
	}
	clock, err := p.readClock(ctx, t)
	if err == nil {
		t.clock, t.markedAt = clock, 0
	}
	return err
}

func (p *Producer) readClock(ctx context.Context, t *sendTopic) (int64, error) {
	if t.growing == nil {
		return 0, nil
	}
	p.mu.Unlock()
	defer p.mu.Lock()
	written, err := t.growing.Written(ctx, t.Name)
	if err != nil {
		return 0, fmt.Errorf("reading the queues' ends: %w", err)
	}
	return written + 1, nil
}

// updateMark brings the mark for the next batch up to date.
func (t *sendTopic) updateMark(now time.Time) {
	if t.growing == nil || t.markedAt == now.Unix() {
		return
	}
	mark := growth.Mark{Kind: growth.Steady, Count: t.Queues(), Clock: t.clock, At: now.Unix()}
	if t.growth.Kind == driver.Declared {
		mark.Kind, mark.Brokers = growth.Declared, t.growth.Brokers
	} else if now.Sub(t.switchedAt) < growth.Overlap {
		mark.Kind = growth.Switched
	}
	t.Mark, t.markedAt = []Header{{Key: driver.MarkHeader, Value: mark.Text(t.Name)}}, mark.At
}
