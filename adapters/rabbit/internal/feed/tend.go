package feed

import (
	"context"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/link"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

const (
	// Acks are gathered until they make up this part of the window, or for at most gatherFor.
	// A small window is refilled in fewer, fuller batches, because each one interrupts the process.
	batchesPerWindow, batchesPerSmallWindow, smallBatch = 6, 3, 16
	gatherFor                                           = 10 * time.Millisecond
	// unboundedBatch is the batch for a window with no bound.
	unboundedBatch = 256

	// A quorum queue loses acks that come just before the channel closes. Those older than ackRisk are taken to be safe.
	ackRisk, closePause = 5 * time.Second, 20 * time.Millisecond
	releaseTimeout      = 10 * time.Second
)

// tend makes every call on the channel, and closes it after served is closed. It calls expire once a delivery is
// older than maxAge.
func (f *Feed) tend(served <-chan struct{}, revoked context.Context, maxAge time.Duration, expire func()) error {
	aging := time.NewTimer(maxAge)
	defer aging.Stop()
	gathered, again := time.NewTimer(0), time.NewTimer(0)
	defer gathered.Stop()
	defer again.Stop()
	for {
		due := false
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
		case <-again.C:
		case <-gathered.C:
			due = true
		}
		began, err := f.settle(due)
		if began {
			gathered.Reset(gatherFor)
		}
		if err == nil && f.spec.Controller != nil && revoked.Err() == nil {
			var pending bool
			if pending, err = f.tune(revoked); pending {
				again.Reset(retryResize)
			}
		}
		if err != nil {
			f.lose()
			<-served
			return f.release()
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

func (f *Feed) ackBatch() int {
	if window := int(f.window.Load()); window > 0 {
		return max(window/batchesPerWindow, min(window/batchesPerSmallWindow, smallBatch), 1)
	}
	return unboundedBatch
}

// settle sends acks for the progress that was saved last: all of them if they are due or the feed was idle, and
// otherwise only whole batches. It reports whether a period of gathering begins.
func (f *Feed) settle(due bool) (began bool, err error) {
	now := time.Now()
	f.mu.Lock()
	progress, batch := f.progress, f.ackBatch()
	leading, scattered := f.ledger.finished(progress)
	if due || !f.gathering {
		f.gathering = leading+scattered > 0 && batch > 1
		began = f.gathering
	} else if leading+scattered < batch {
		progress = driver.Progress{}
	} else if scattered < leading {
		progress.Done = nil // each would need an ack of its own, and the next batch is likely to cover them
	}
	f.settlements = f.ledger.settle(progress, f.settlements[:0], func(d *amqp.Delivery) {
		f.tuning.sample.Finished++
		f.tuning.sample.Bytes += len(d.Body)
		if d.ConsumerTag == f.consumer.tag {
			f.consumer.settle(now)
		}
	})
	f.mu.Unlock()
	for _, s := range f.settlements {
		if s.verdict == Ack {
			err = f.ch.Ack(s.tag, s.multiple)
		} else {
			err = f.ch.Nack(s.tag, false, s.verdict == Requeue)
		}
		if err != nil {
			return false, err
		}
	}
	return began, nil
}

// release sends the last acks and closes the channel. It returns why the subscription was lost, if it was.
func (f *Feed) release() error {
	defer f.pumps.Wait()
	lost := f.isLost()
	_, err := f.settle(true)
	if err == nil && !lost && f.savedLately() {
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

func (f *Feed) isLost() bool {
	select {
	case <-f.lost:
		return true
	default:
		return false
	}
}

func (f *Feed) savedLately() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return time.Since(f.lastSave) < ackRisk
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
