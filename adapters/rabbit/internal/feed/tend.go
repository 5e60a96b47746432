package feed

import (
	"context"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/link"
)

const (
	// With a window of at least batchingWindow, acks are gathered for up to ackPause.
	batchingWindow = 16
	ackPause       = time.Millisecond

	// A quorum queue loses acks that come just before the channel closes. Those older than ackRisk are taken to be safe.
	ackRisk, closePause = 5 * time.Second, 20 * time.Millisecond
	releaseTimeout      = 10 * time.Second
)

// tend makes every call on the channel, and closes it after served is closed. It calls expire once a delivery is
// older than maxAge.
func (f *Feed) tend(served <-chan struct{}, revoked context.Context, maxAge time.Duration, expire func()) error {
	aging := time.NewTimer(maxAge)
	defer aging.Stop()
	var again <-chan time.Time
	for {
		var err error
		select {
		case <-served:
			return f.release()
		case <-aging.C:
			if left := maxAge - f.oldestAge(); left > 0 {
				aging.Reset(left)
			} else {
				expire()
			}
			continue
		case <-f.saved:
		case <-again:
		}
		again = nil
		before := f.lastAck
		if err = f.settle(); err == nil && f.spec.Controller != nil && revoked.Err() == nil {
			var pending bool
			if pending, err = f.tune(revoked); pending {
				again = time.After(retryResize)
			}
		}
		if err != nil {
			f.lose()
			<-served
			return f.release()
		}
		if f.lastAck != before && f.worthPausing() {
			time.Sleep(ackPause)
		}
	}
}

func (f *Feed) oldestAge() time.Duration {
	f.mu.Lock()
	defer f.mu.Unlock()
	if len(f.ledger.entries) == 0 {
		return 0
	}
	return time.Since(f.ledger.entries[0].arrived)
}

// worthPausing reports whether the window is large enough to keep workers busy while acks gather.
func (f *Feed) worthPausing() bool {
	window := f.window.Load()
	return window == 0 || window >= batchingWindow
}

// settle sends the acks for the progress that was saved last.
func (f *Feed) settle() error {
	f.mu.Lock()
	f.settlements = f.ledger.settle(f.progress, f.settlements[:0], func(d *amqp.Delivery) {
		f.tuning.sample.Finished++
		f.tuning.sample.Bytes += len(d.Body)
		if d.ConsumerTag == f.consumer.tag {
			f.consumer.unsettled--
		}
	})
	f.mu.Unlock()
	for _, s := range f.settlements {
		var err error
		if s.verdict == Ack {
			err = f.ch.Ack(s.tag, s.multiple)
		} else {
			err = f.ch.Nack(s.tag, false, s.verdict == Requeue)
		}
		if err != nil {
			return err
		}
	}
	if len(f.settlements) > 0 {
		f.lastAck = time.Now()
	}
	return nil
}

// release sends the last acks and closes the channel. It returns why the subscription was lost, if it was.
func (f *Feed) release() error {
	defer f.pumps.Wait()
	var lost bool
	select {
	case <-f.lost:
		lost = true
	default:
	}
	err := f.settle()
	if err == nil && !lost && time.Since(f.lastAck) < ackRisk {
		err = f.flushAcks()
	}
	switch {
	case f.ch.IsClosed():
		return link.Reason(f.closed)
	case lost:
		err = errCancelled
	}
	if closeErr := f.ch.Close(); err == nil {
		err = closeErr
	}
	return err
}

// flushAcks waits for requests that a quorum queue answers only after it has applied the acks before them. A pause
// alone is too short for a busy broker.
func (f *Feed) flushAcks() error {
	tag := f.consumer.tag
	if f.spec.Exclusive {
		// Cancelling the active consumer would let a standby start ahead of the deliveries that are still held here.
		tag = f.nextTag()
		if _, err := f.ch.Consume(f.spec.Name, tag, false, false, false, false, amqp.Table{"x-priority": int32(-1)}); err != nil {
			return err
		}
	}
	if err := f.ch.Cancel(tag, false); err != nil {
		return err
	}
	time.Sleep(closePause)
	return nil
}
