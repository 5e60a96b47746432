package outbox

import (
	"time"

	"github.com/evenkeel/evenkeel/orderly/driver"
)

// Settle acts on the result of writing the batch that was taken. It returns the error, if any, that calls for a
// back-off before the next Take.
func (q *Queue[R]) Settle(now time.Time, errs []driver.SinkError) (retryErr error) {
	b, written := q.buffer, load{len(q.writing.msgs), q.writing.bytes}
	b.now, q.inFlight = now, false
	if len(errs) > 0 {
		retryErr = q.settleFailures(errs)
	} else {
		for i := range q.writing.msgs {
			q.conclude(&q.writing.msgs[i], &q.writing.entries[i], nil)
		}
		b.batches.put(q.writing)
		q.writing, q.lastStored = nil, written
		if written.messages == q.batchLimit {
			q.batchLimit += min(q.batchLimit/8+1, b.cfg.Traits.BatchMessages-q.batchLimit)
		}
	}
	if q.lastErr = retryErr; retryErr == nil {
		q.trying, q.failed = time.Time{}, time.Time{}
		return nil
	}
	q.failed = now
	q.moveKeyless()
	return retryErr
}

func (q *Queue[R]) settleFailures(errs []driver.SinkError) (retryErr error) {
	failures := byMessage(errs, len(q.writing.msgs))
	failed, inDoubt := failedKeys{}, false
	q.writing.retain(func(i int, msg *driver.Message, e *entry[R]) bool {
		failure := failures[i]
		if failure == nil {
			q.conclude(msg, e, nil)
			q.trying = q.buffer.now
			return false
		}
		e.inDoubt = e.inDoubt || failure.MaybeStored
		switch {
		case failure.Remedy == driver.Retry:
			retryErr, inDoubt = failure.Err, inDoubt || e.inDoubt
			return true
		case failure.Remedy == driver.Split && len(failures) > 1 && !e.inDoubt:
			q.batchLimit = len(failures) / 2
			return true
		}
		q.fail(msg, e, failure.Err, failed)
		return false
	})
	if !inDoubt {
		q.requeue()
	}
	if len(failed) > 0 {
		q.failWaiting(failed, func(*R) error { return nil })
	}
	return retryErr
}

// byMessage returns each written message's error, or nil.
func byMessage(errs []driver.SinkError, messages int) []*driver.SinkError {
	failures := make([]*driver.SinkError, messages)
	for i := range errs {
		if errs[i].Indexes == nil {
			for index := range failures {
				failures[index] = &errs[i]
			}
		}
		for _, index := range errs[i].Indexes {
			failures[index] = &errs[i]
		}
	}
	return failures
}

// failWaiting fails the waiting messages for which cause gives an error, and all that are behind a failed one of their
// key. It adds to failed, which starts with the keys that have failed already.
func (q *Queue[R]) failWaiting(failed failedKeys, cause func(*R) error) {
	q.retainWaiting(func(_ int, msg *driver.Message, e *entry[R]) bool {
		if err := cause(&e.receipt); err != nil {
			q.fail(msg, e, err, failed)
		} else if err := failed.behind(msg); err != nil {
			q.conclude(msg, e, err)
		} else {
			return true
		}
		return false
	})
}

func (q *Queue[R]) retainWaiting(keep func(int, *driver.Message, *entry[R]) bool) {
	for _, b := range q.waiting {
		b.retain(keep)
	}
	q.dropEmpty()
}

// fail concludes a message with an error, and notes its key.
func (q *Queue[R]) fail(msg *driver.Message, e *entry[R], err error, failed failedKeys) {
	if q.buffer.Ordered(msg) {
		failed[string(msg.Key)] = err
	}
	q.conclude(msg, e, err)
}

// conclude gives a message its outcome. The caller drops the message.
func (q *Queue[R]) conclude(msg *driver.Message, e *entry[R], err error) {
	b := q.buffer
	q.held.remove(e.size)
	b.held.remove(e.size)
	if e.async && err != nil {
		b.pause(msg, err)
	}
	b.cfg.Settled(msg, &e.receipt, err, e.inDoubt)
}

// moveKeyless hands the waiting messages that need no order to queues that are up.
func (q *Queue[R]) moveKeyless() {
	if _, up := q.Topic.nextUp(); !up || !q.buffer.cfg.KeylessUnordered {
		return
	}
	q.retainWaiting(func(_ int, msg *driver.Message, e *entry[R]) bool {
		if q.buffer.Ordered(msg) {
			return true
		}
		id, _ := q.Topic.nextUp()
		q.move(msg, e, q.Topic.queue(id))
		return false
	})
}

// move queues a message again. The caller drops it from where it was.
func (q *Queue[R]) move(msg *driver.Message, e *entry[R], to *Queue[R]) {
	q.held.remove(e.size)
	to.push(to.tail(e.size), msg, e)
	q.buffer.cfg.Moved(&e.receipt, to)
}
