package orderly

import (
	"bytes"
	"fmt"
	"hash/maphash"
	"runtime"
	"slices"
	"time"

	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// outbox holds one queue's messages, and has a goroutine that writes them while there are any. One batch at a time is
// what keeps the order.
type outbox struct {
	p     *Producer
	topic *topic
	queue int
	write driver.Writer

	// The Producer's lock guards these.
	waiting  []*backlog // sure not to be stored; each is about one batch, and none is empty
	writing  *backlog   // being written, or in doubt since the last attempt; else nil
	busy     bool
	lastErr  error // of the last attempt, while it is being retried
	lastCall *call
	chunk    []byte

	// These belong to the goroutine.
	batchLimit int // lowered when the broker refuses whole batches
	chosen     []int
	failures   []*driver.SinkError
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

func (o *outbox) oneBatch(messages, bytes, limit int) bool {
	return messages <= limit && bytes <= o.p.traits.BatchBytes
}

func (o *outbox) push(msg *Message, t *ticket) {
	if last := len(o.waiting) - 1; last < 0 || !o.oneBatch(len(o.waiting[last].msgs)+1, o.waiting[last].bytes+t.size, o.p.traits.BatchMessages) {
		o.waiting = append(o.waiting, newBacklog())
	}
	o.waiting[len(o.waiting)-1].add(msg, t)
	if !o.busy {
		o.busy = true
		o.p.goroutines.Go(o.run)
	}
}

func (o *outbox) run() {
	p := o.p
	pause := retry.New(p.cfg.RetryMin, p.cfg.RetryMax)
	for {
		// Senders that are ready to run, such as those that the last batch has just released, get to join this one.
		runtime.Gosched()
		again, ok := o.nextBatch()
		o.notices.deliver()
		if !ok {
			if o.retire() {
				return
			}
			continue
		}
		now := time.Now()
		for i := range o.writing.msgs {
			if msg := &o.writing.msgs[i]; msg.Time.IsZero() {
				msg.Time = now
			}
		}
		errs := o.write(p.life, driver.Batch{Messages: o.writing.msgs, Again: again})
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
	if o.busy = len(o.waiting) > 0; !o.busy {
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
	if o.writing != nil {
		return true, true
	}
	if len(o.waiting) == 0 {
		return false, false
	}
	p.recount(o.topic)
	first := o.waiting[0]
	if !p.traits.OnePerKey && o.oneBatch(len(first.msgs), first.bytes, o.batchLimit) {
		o.writing, o.waiting = first, slices.Delete(o.waiting, 0, 1)
		return false, true
	}
	// Passing over messages is bounded, or one busy key would make each batch cost as much as the whole buffer.
	for p.traits.OnePerKey && len(o.waiting) > 1 && len(first.msgs) < 3*p.traits.BatchMessages {
		first.absorb(o.waiting[1])
		o.waiting = slices.Delete(o.waiting, 1, 2)
	}
	o.writing = newBacklog()
	first.takeFront(o.choose(first), o.writing)
	o.dropEmpty()
	return false, true
}

func (o *outbox) dropEmpty() {
	o.waiting = slices.DeleteFunc(o.waiting, func(b *backlog) bool {
		if len(b.msgs) > 0 {
			return false
		}
		b.free()
		return true
	})
}

// requeue puts what is left of the batch in front of the waiting messages, where a cancelled Send can withdraw its part.
func (o *outbox) requeue() {
	if o.writing != nil {
		o.waiting, o.writing = slices.Insert(o.waiting, 0, o.writing), nil
		o.dropEmpty()
	}
}

// choose returns the indexes of the messages that make the next batch. The first is always among them.
func (o *outbox) choose(from *backlog) []int {
	traits := &o.p.traits
	clear(o.batchKeys)
	o.chosen = o.chosen[:0]
	size := 0
	for i := range from.msgs {
		if traits.OnePerKey {
			key := maphash.Bytes(o.seed, from.msgs[i].Key)
			if _, taken := o.batchKeys[key]; taken {
				continue
			}
			o.batchKeys[key] = struct{}{}
		}
		if size += from.tickets[i].size; i > 0 && !o.oneBatch(len(o.chosen)+1, size, o.batchLimit) {
			break
		}
		o.chosen = append(o.chosen, i)
	}
	return o.chosen
}

// settle acts on the result of a write. It returns the error, if any, that calls for a back-off.
func (o *outbox) settle(errs []driver.SinkError) (retryErr error) {
	p := o.p
	batch := len(o.writing.msgs)
	o.spread(errs)
	p.mu.Lock()
	defer p.mu.Unlock()
	var failedKeys map[string]error
	inDoubt := false
	o.writing.retain(func(i int, msg *Message, t *ticket) bool {
		failure := o.failures[i]
		if failure == nil {
			p.conclude(msg, t, Result{Outcome: Stored}, &o.notices)
			return false
		}
		t.inDoubt = t.inDoubt || failure.MaybeStored
		switch {
		case failure.Remedy == driver.Retry || p.life.Err() != nil:
			retryErr, inDoubt = failure.Err, inDoubt || t.inDoubt
			return true
		case failure.Remedy == driver.Split && batch > 1 && !t.inDoubt:
			o.batchLimit = batch / 2
			return true
		}
		if failedKeys == nil {
			failedKeys = map[string]error{}
		}
		failedKeys[string(msg.Key)] = failure.Err
		p.conclude(msg, t, t.failure(failure.Err), &o.notices)
		return false
	})
	o.lastErr = retryErr
	if !inDoubt {
		o.requeue()
	}
	if failedKeys != nil {
		o.failQueued(failedKeys, func(*ticket) error { return nil }, &o.notices)
	}
	if len(errs) == 0 && batch == o.batchLimit {
		o.batchLimit = min(batch+batch/8+1, max(p.traits.BatchMessages, 1))
	}
	return retryErr
}

// spread sets failures to each written message's error, or nil.
func (o *outbox) spread(errs []driver.SinkError) {
	o.failures = append(o.failures[:0], make([]*driver.SinkError, len(o.writing.msgs))...)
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

// failQueued fails the waiting messages for which cause gives an error, and all that are behind a failed one of their
// key. It adds to failedKeys, which starts with the keys that have failed already.
func (o *outbox) failQueued(failedKeys map[string]error, cause func(*ticket) error, later *notices) {
	survives := func(_ int, msg *Message, t *ticket) bool {
		err := cause(t)
		if err != nil {
			failedKeys[string(msg.Key)] = err
		} else if earlier, failed := failedKeys[string(msg.Key)]; failed {
			// The cause is given as text: this message's own context was not cancelled, nor is it too large.
			err = fmt.Errorf("%w: %s", ErrPredecessor, earlier.Error())
		} else {
			return true
		}
		o.p.conclude(msg, t, t.failure(err), later)
		return false
	}
	for _, b := range o.waiting {
		b.retain(survives)
	}
	o.dropEmpty()
}

// abandon fails everything, because the Producer is closed.
func (o *outbox) abandon() {
	cause := ErrClosed
	if o.lastErr != nil {
		cause = fmt.Errorf("%w, after: %w", ErrClosed, o.lastErr)
	}
	o.requeue()
	o.failQueued(map[string]error{}, func(*ticket) error { return cause }, &o.notices)
}
