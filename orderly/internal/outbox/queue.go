package outbox

import (
	"fmt"
	"hash/maphash"
	"slices"
	"strconv"
	"time"

	"github.com/evenkeel/evenkeel/orderly/driver"
	"github.com/evenkeel/evenkeel/orderly/internal/growth"
)

// Queue holds the messages for one queue of a topic.
type Queue[R any] struct {
	Topic *Topic[R]
	ID    int
	// Writer is for the caller to keep with the queue.
	Writer driver.Writer

	buffer  *Buffer[R]
	waiting []*batch[R] // each is about one write's worth, and none is empty
	writing *batch[R]   // being written, or in doubt since the last attempt; else nil
	held    load
	// hasWriter is set from Ready until Take has nothing, and inFlight from Take until Settle.
	hasWriter, inFlight bool
	batchLimit          int // lowered when the broker refuses whole batches

	lastErr    error     // of the last attempt, while it is being retried
	trying     time.Time // when the attempts that have yet to succeed began, or zero
	failed     time.Time // when the last attempt failed, or zero if it did not
	lastStored load
}

// Add queues a copy of a message for which [Topic.Place] has just found room here.
func (q *Queue[R]) Add(msg *driver.Message, receipt R, async bool) {
	b := q.buffer
	e := entry[R]{receipt: receipt, size: driver.Size(msg), async: async}
	tail := q.tail(e.size)
	own := driver.Message{Topic: msg.Topic, Key: tail.clone(msg.Key), Value: tail.clone(msg.Value), Time: msg.Time}
	if len(msg.Headers) > 0 {
		own.Headers = make([]driver.Header, len(msg.Headers))
		for i, h := range msg.Headers {
			own.Headers[i] = driver.Header{Key: h.Key, Value: tail.clone(h.Value)}
		}
		growth.Strip(&own) // of a message that is being passed on
	}
	if b.cfg.Traits.NeedsID {
		b.sent++
		own.ID = b.cfg.IDPrefix + strconv.FormatInt(b.sent, 36)
	}
	b.held.add(e.size)
	q.push(tail, &own, &e)
}

// tail returns the batch that a further message of this size joins.
func (q *Queue[R]) tail(size int) *batch[R] {
	traits := &q.buffer.cfg.Traits
	if len(q.waiting) > 0 {
		if last := q.waiting[len(q.waiting)-1]; len(last.msgs) < traits.BatchMessages && last.bytes+size <= traits.BatchBytes {
			return last
		}
	}
	q.waiting = append(q.waiting, q.buffer.batches.get())
	return q.waiting[len(q.waiting)-1]
}

func (q *Queue[R]) push(tail *batch[R], msg *driver.Message, e *entry[R]) {
	tail.add(msg, e)
	q.held.add(e.size)
	if !q.buffer.Ordered(msg) {
		q.Topic.turn = q.ID + 1
	}
	q.wake()
}

func (q *Queue[R]) wake() {
	if !q.hasWriter && !q.Topic.frozen && q.held.messages > 0 {
		q.hasWriter = true
		q.buffer.cfg.Ready(q)
	}
}

// Take returns the batch to write next. If there is none, the writer's turn is over.
func (q *Queue[R]) Take(now time.Time) (driver.Batch, bool) {
	q.buffer.now = now
	if q.held.messages == 0 {
		q.waiting, q.lastErr, q.trying = nil, nil, time.Time{}
	}
	if q.held.messages == 0 || q.Topic.frozen {
		q.hasWriter = false
		return driver.Batch{}, false
	}
	again := q.writing != nil
	if !again {
		q.writing = q.nextBatch()
		q.Topic.mark(q.writing.msgs)
	}
	if q.inFlight = true; q.trying.IsZero() {
		q.trying = now
	}
	return driver.Batch{Messages: q.writing.msgs, Again: again}, true
}

func (q *Queue[R]) nextBatch() *batch[R] {
	b, first := q.buffer, q.waiting[0]
	traits := &b.cfg.Traits
	if !traits.OnePerKey && len(first.msgs) <= q.batchLimit && first.bytes <= traits.BatchBytes {
		q.waiting = slices.Delete(q.waiting, 0, 1)
		return first
	}
	// Passing over messages is bounded, or one busy key would make each batch cost as much as the whole buffer.
	for traits.OnePerKey && len(q.waiting) > 1 && len(first.msgs)/3 < traits.BatchMessages {
		next := q.waiting[1]
		first.msgs, first.entries = append(first.msgs, next.msgs...), append(first.entries, next.entries...)
		first.bytes += next.bytes
		b.batches.put(next)
		q.waiting = slices.Delete(q.waiting, 1, 2)
	}
	taken := b.batches.get()
	first.takeFront(q.choose(first), taken)
	q.dropEmpty()
	return taken
}

// choose returns the indexes of the messages that make the next batch. The first is always among them.
func (q *Queue[R]) choose(from *batch[R]) []int {
	b := q.buffer
	clear(b.keys)
	b.chosen = b.chosen[:0]
	size := 0
	for i := range from.msgs {
		if msg := &from.msgs[i]; b.cfg.Traits.OnePerKey && b.Ordered(msg) {
			key := maphash.Bytes(b.seed, msg.Key)
			if _, taken := b.keys[key]; taken {
				continue
			}
			b.keys[key] = struct{}{}
		}
		if size += from.entries[i].size; i > 0 && (len(b.chosen) == q.batchLimit || size > b.cfg.Traits.BatchBytes) {
			break
		}
		b.chosen = append(b.chosen, i)
	}
	return b.chosen
}

func (q *Queue[R]) dropEmpty() {
	q.waiting = slices.DeleteFunc(q.waiting, func(b *batch[R]) bool {
		if len(b.msgs) > 0 {
			return false
		}
		q.buffer.batches.put(b)
		return true
	})
}

// requeue puts what is left of the batch in front of the waiting messages, where it can be withdrawn or moved.
func (q *Queue[R]) requeue() {
	if q.writing != nil {
		for i := range q.writing.msgs {
			growth.Strip(&q.writing.msgs[i])
		}
		q.waiting, q.writing = slices.Insert(q.waiting, 0, q.writing), nil
		q.dropEmpty()
	}
}

// Withdraw fails the waiting messages whose receipts match, and the later ones of their keys. Those that have been
// written stay in their place, and are passed to written.
func (q *Queue[R]) Withdraw(cause error, match func(*R) bool, written func(*driver.Message, *R, error)) {
	cause = q.Explain(cause)
	for i := 0; q.writing != nil && i < len(q.writing.entries); i++ {
		if receipt := &q.writing.entries[i].receipt; match(receipt) {
			written(&q.writing.msgs[i], receipt, cause)
		}
	}
	q.failWaiting(failedKeys{}, func(receipt *R) error {
		if match(receipt) {
			return cause
		}
		return nil
	})
}

// Explain adds to cause what the queue is waiting for.
func (q *Queue[R]) Explain(cause error) error {
	if q.lastErr == nil {
		return cause
	}
	return fmt.Errorf("%w, after: %w", cause, q.lastErr)
}

// InFlight reports whether a write is under way.
func (q *Queue[R]) InFlight() bool { return q.inFlight }
