package orderly

import (
	"runtime"
	"time"

	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// startWriter needs the lock.
func (p *Producer) startWriter(q *sendQueue) {
	if q.Writer == nil {
		q.Writer = p.sink.Writer(q.Topic.Name, q.ID)
	}
	t := p.topics[q.Topic.Name]
	p.goroutines.Go(func() { p.write(t, q) })
}

// write stores a queue's messages, one batch at a time, for as long as it has any.
func (p *Producer) write(t *sendTopic, q *sendQueue) {
	var backoff *retry.Backoff
	for p.life.Err() == nil {
		// Senders that are ready to run, such as those that the last batch has just released, get to join this one.
		runtime.Gosched()
		batch, ok := p.take(t, q)
		if !ok {
			return
		}
		called, retryErr := p.settle(q, q.Writer(p.life, batch))
		// Waiting for the done functions keeps a key's in order, and keeps slow ones from piling up.
		if called != nil {
			select {
			case <-called:
			case <-p.life.Done():
			}
		}
		if retryErr == nil {
			backoff = nil
			continue
		}
		if p.life.Err() == nil && p.logLimit.Allow() {
			p.cfg.Logger.Warn("orderly: write failed; retrying", "topic", q.Topic.Name, "queue", q.ID, "error", retryErr)
		}
		if backoff == nil {
			backoff = retry.New(p.cfg.RetryMin, p.cfg.RetryMax)
		}
		backoff.Wait(p.life)
	}
}

func (p *Producer) take(t *sendTopic, q *sendQueue) (driver.Batch, bool) {
	now := time.Now()
	p.mu.Lock()
	t.updateMark(now)
	batch, ok := q.Take(now)
	p.mu.Unlock()
	for i := range batch.Messages {
		if msg := &batch.Messages[i]; msg.Time.IsZero() {
			msg.Time = now
		}
	}
	return batch, ok
}

func (p *Producer) settle(q *sendQueue, errs []driver.SinkError) (called <-chan struct{}, retryErr error) {
	if p.life.Err() != nil {
		// Close has cut the write short, and fails these messages itself.
		for i := range errs {
			errs[i].Remedy = driver.Retry
		}
	}
	now := time.Now()
	p.mu.Lock()
	defer p.mu.Unlock()
	retryErr = q.Settle(now, errs)
	p.announceChange()
	return p.startCallbacks(), retryErr
}
