package orderly

import (
	"bytes"
	"cmp"
	"fmt"
	"hash/maphash"
	"slices"

	"github.com/evenkeel/evenkeel/internal/retry"
)

// outbox holds one queue's messages, and has a goroutine that writes them while there are any. One batch at a time is
// what keeps the order.
type outbox struct {
	p     *Producer
	topic *topic
	queue int
	write Writer

	// The Producer's lock guards these.
	first, last *entry   // waiting, and sure not to be stored
	writing     []*entry // being written, or in doubt since the last attempt
	busy        bool
	lastErr     error // of the last attempt, while it is being retried
	lastCall    *call
	chunk       []byte

	// These belong to the goroutine.
	batchLimit int // lowered when the broker refuses whole batches
	messages   []Message
	failures   []*SinkError
	batchKeys  map[uint64]struct{}
	seed       maphash.Seed
	notices    notices
}

func newOutbox(p *Producer, t *topic, queue int) *outbox {
	return &outbox{
		p: p, topic: t, queue: queue, write: p.sink.Writer(t.name, queue),
		batchLimit: max(p.traits.BatchMessages, 1), batchKeys: map[uint64]struct{}{}, seed: maphash.MakeSeed(),
	}
}

// keep copies b. Small copies share a chunk, which is safe for memory because a queue's messages leave in order.
func (o *outbox) keep(b []byte) []byte {
	const chunkBytes = 16 << 10
	if len(b) == 0 || len(b) > chunkBytes/8 {
		return bytes.Clone(b) // keeps nil and empty apart, as Kafka does
	}
	if len(b) > cap(o.chunk)-len(o.chunk) {
		o.chunk = make([]byte, 0, chunkBytes)
	}
	start := len(o.chunk)
	o.chunk = append(o.chunk, b...)
	return slices.Clip(o.chunk[start:])
}

func (o *outbox) push(e *entry) {
	if o.last == nil {
		o.first = e
	} else {
		o.last.next = e
	}
	o.last = e
	if !o.busy {
		o.busy = true
		o.p.goroutines.Go(o.run)
	}
}

// unlink takes e, which follows previous, off the waiting list.
func (o *outbox) unlink(previous, e *entry) {
	if previous == nil {
		o.first = e.next
	} else {
		previous.next = e.next
	}
	if o.last == e {
		o.last = previous
	}
}

func (o *outbox) run() {
	p := o.p
	pause := retry.New(p.cfg.RetryMin, p.cfg.RetryMax)
	for {
		again, ok := o.nextBatch()
		o.notices.deliver()
		if !ok {
			if o.retire() {
				return
			}
			continue
		}
		o.messages = o.messages[:0]
		for _, e := range o.writing {
			o.messages = append(o.messages, e.msg)
		}
		errs := o.write(p.life, Batch{Messages: o.messages, Again: again})
		clear(o.messages)
		retryErr := o.settle(errs)
		o.notices.deliver()
		if retryErr == nil {
			pause.Reset()
			continue
		}
		if p.life.Err() == nil && p.logLimit.Allow() {
			p.cfg.Logger.Warn("orderly: write failed; retrying", "topic", o.topic.name, "queue", o.queue, "error", retryErr)
		}
		pause.Wait(p.life)
	}
}

// retire ends the goroutine's turn, unless more has come.
func (o *outbox) retire() bool {
	o.p.mu.Lock()
	defer o.p.mu.Unlock()
	if o.busy = o.first != nil; !o.busy {
		o.lastErr, o.lastCall = nil, nil
	}
	return !o.busy
}

// nextBatch fills writing, unless a batch in doubt is still there.
func (o *outbox) nextBatch() (again, ok bool) {
	p := o.p
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.life.Err() != nil {
		o.abandon()
		return false, false
	}
	if len(o.writing) > 0 {
		return true, true
	}
	p.recount(o.topic)
	clear(o.batchKeys)
	size, passed := 0, 0
	var previous *entry
	// Passing over messages is bounded, or one busy key would make each batch cost as much as the whole buffer.
	for e := o.first; e != nil && len(o.writing) < o.batchLimit && passed < 4*p.traits.BatchMessages; e = e.next {
		if p.traits.OnePerKey {
			key := maphash.Bytes(o.seed, e.msg.Key)
			if _, taken := o.batchKeys[key]; taken {
				previous = e
				passed++
				continue
			}
			o.batchKeys[key] = struct{}{}
		}
		if size += e.size; size > p.traits.BatchBytes && len(o.writing) > 0 {
			break
		}
		o.unlink(previous, e)
		o.writing = append(o.writing, e)
	}
	return false, len(o.writing) > 0
}

// settle acts on the result of a write. It returns the error, if any, that calls for a back-off.
func (o *outbox) settle(errs []SinkError) (retryErr error) {
	p := o.p
	batch := len(o.writing)
	o.spread(errs)
	p.mu.Lock()
	defer p.mu.Unlock()
	var failedKeys map[string]error
	kept, inDoubt := o.writing[:0], false
	for i, e := range o.writing {
		failure := o.failures[i]
		if failure == nil {
			p.conclude(e, Result{Outcome: Stored}, &o.notices)
			continue
		}
		e.inDoubt = e.inDoubt || failure.MaybeStored
		switch {
		case failure.Remedy == Retry || p.life.Err() != nil:
			retryErr = failure.Err
			kept, inDoubt = append(kept, e), inDoubt || e.inDoubt
		case failure.Remedy == Split && batch > 1 && !e.inDoubt:
			o.batchLimit = batch / 2
			kept = append(kept, e)
		default:
			if failedKeys == nil {
				failedKeys = map[string]error{}
			}
			failedKeys[string(e.msg.Key)] = failure.Err
			p.conclude(e, e.failure(failure.Err), &o.notices)
		}
	}
	o.writing, o.lastErr = kept, retryErr
	if !inDoubt {
		o.requeue()
	}
	if failedKeys != nil {
		o.failQueued(failedKeys, func(*entry) error { return nil }, &o.notices)
	}
	if len(errs) == 0 && batch == o.batchLimit {
		o.batchLimit = min(batch+batch/8+1, max(p.traits.BatchMessages, 1))
	}
	return retryErr
}

// spread sets failures to each written message's error, or nil.
func (o *outbox) spread(errs []SinkError) {
	o.failures = append(o.failures[:0], make([]*SinkError, len(o.writing))...)
	for i := range errs {
		if errs[i].Indexes == nil {
			for index := range o.failures {
				o.failures[index] = &errs[i]
			}
		}
		for _, index := range errs[i].Indexes {
			o.failures[index] = &errs[i]
		}
	}
}

func (e *entry) failure(cause error) Result {
	if e.inDoubt {
		return Result{Unknown, cause}
	}
	return Result{NotStored, cause}
}

// requeue puts the batch back in front of the waiting messages, where a cancelled Send can withdraw its part.
func (o *outbox) requeue() {
	for _, e := range slices.Backward(o.writing) {
		e.next, o.first, o.last = o.first, e, cmp.Or(o.last, e)
	}
	o.writing = o.writing[:0]
}

// failQueued fails the waiting messages for which cause gives an error, and all that are behind a failed one of their
// key. It adds to failedKeys, which starts with the keys that have failed already.
func (o *outbox) failQueued(failedKeys map[string]error, cause func(*entry) error, later *notices) {
	var previous *entry
	for e := o.first; e != nil; {
		next := e.next
		err := cause(e)
		if err != nil {
			failedKeys[string(e.msg.Key)] = err
		} else if earlier, failed := failedKeys[string(e.msg.Key)]; failed {
			// The cause is given as text: this message's own context was not cancelled, nor is it too large.
			err = fmt.Errorf("%w: %s", ErrPredecessor, earlier.Error())
		}
		if err == nil {
			previous = e
		} else {
			o.unlink(previous, e)
			o.p.conclude(e, e.failure(err), later)
		}
		e = next
	}
}

// abandon fails everything, because the Producer is closed.
func (o *outbox) abandon() {
	cause := ErrClosed
	if o.lastErr != nil {
		cause = fmt.Errorf("%w, after: %w", ErrClosed, o.lastErr)
	}
	o.requeue()
	o.failQueued(map[string]error{}, func(*entry) error { return cause }, &o.notices)
}
