package outbox

import (
	"fmt"

	"github.com/evenkeel/evenkeel/orderly/driver"
)

// Topic routes messages to the queues that are in use.
type Topic[R any] struct {
	Name string
	// Mark, if set, is added as the last header of each batch's first message, or of all with MarkAll. It has one element.
	Mark    []driver.Header
	MarkAll bool

	buffer *Buffer[R]
	queues []*Queue[R] // filled at first need
	turn   int         // where the next message that needs no order goes
	frozen bool
}

// AddTopic returns a topic with that many queues.
func (b *Buffer[R]) AddTopic(name string, queues int) *Topic[R] {
	t := &Topic[R]{Name: name, buffer: b, queues: make([]*Queue[R], queues)}
	b.topics = append(b.topics, t)
	b.divide()
	return t
}

// Queues returns how many queues are in use.
func (t *Topic[R]) Queues() int { return len(t.queues) }

// Busy reports whether some message is unfinished.
func (t *Topic[R]) Busy() bool {
	for q := range t.used {
		if q.held.messages > 0 {
			return true
		}
	}
	return false
}

func (t *Topic[R]) used(yield func(*Queue[R]) bool) {
	for _, q := range t.queues {
		if q != nil && !yield(q) {
			return
		}
	}
}

func (t *Topic[R]) queue(id int) *Queue[R] {
	if t.queues[id] == nil {
		t.queues[id] = &Queue[R]{Topic: t, ID: id, buffer: t.buffer, batchLimit: t.buffer.cfg.Traits.BatchMessages}
	}
	return t.queues[id]
}

// Place finds the message's queue, and says whether there is room for it. If there is none, the queue may be nil. An
// error is final; one that is the message's own fault pauses the key of an asynchronous send.
func (t *Topic[R]) Place(msg *driver.Message, async bool) (q *Queue[R], room bool, err error) {
	b := t.buffer
	if len(b.paused) > 0 {
		if cause, paused := b.paused[KeyOf(msg)]; paused {
			return nil, false, pausedError(KeyOf(msg), cause)
		}
		if !b.held.below(b.limit) && b.held.messages == len(b.paused) {
			return nil, false, fmt.Errorf("orderly: paused keys fill the buffer: %w", b.AnyPaused())
		}
	}
	if err = b.check(msg); err == nil {
		q, err = t.route(msg)
	}
	switch {
	case err == nil:
		return q, q.hasRoom(), nil
	case async && !b.held.below(b.limit):
		return nil, false, nil // the pause needs room too
	case async:
		b.pause(msg, err)
	}
	return nil, false, err
}

func (b *Buffer[R]) check(msg *driver.Message) error {
	traits := &b.cfg.Traits
	if size := driver.Size(msg); size > traits.MessageBytes {
		return fmt.Errorf("%w: its key, value and headers have %d bytes, and the sink's limit is %d",
			ErrTooLarge, size, traits.MessageBytes)
	}
	if traits.Check != nil {
		return traits.Check(*msg)
	}
	return nil
}

func (t *Topic[R]) route(msg *driver.Message) (q *Queue[R], err error) {
	if !t.buffer.Ordered(msg) {
		id, _ := t.nextUp()
		return t.queue(id), nil
	}
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("orderly: the selector panicked: %v", cause)
		}
	}()
	id, err := t.buffer.cfg.Selector.Select(msg.Key, len(t.queues))
	if err != nil {
		return nil, err
	}
	return t.queue(id), nil
}

// nextUp returns the next queue in turn that is up, or the next at all if none is.
func (t *Topic[R]) nextUp() (id int, up bool) {
	for i := range t.queues {
		if id := (t.turn + i) % len(t.queues); t.queues[id].up() {
			return id, true
		}
	}
	return t.turn % len(t.queues), false
}

func (t *Topic[R]) mark(batch []driver.Message) {
	for i := 0; t.Mark != nil && i < len(batch) && (i == 0 || t.MarkAll); i++ {
		if msg := &batch[i]; len(msg.Headers) == 0 {
			msg.Headers = t.Mark
		} else {
			msg.Headers = append(msg.Headers, t.Mark...)
		}
	}
}

// Freeze keeps writes from starting. Messages are still accepted.
func (t *Topic[R]) Freeze() { t.frozen = true }

// Thaw undoes Freeze.
func (t *Topic[R]) Thaw() {
	t.frozen = false
	for q := range t.used {
		q.wake()
	}
}

// Obstacles says what stands in the way of Resize: a write that is under way, or a batch that may be stored and must be
// tried again where it is. A queue that no longer exists has stored nothing.
func (t *Topic[R]) Obstacles(queues int) (inFlight, inDoubt bool) {
	for q := range t.used {
		inFlight = inFlight || q.inFlight
		inDoubt = inDoubt || q.ID < queues && q.writing != nil && q.lastErr != nil
	}
	return inFlight, inDoubt
}

// Resize changes the number of queues in use, and routes every message again. The topic must be frozen, with no
// obstacles.
func (t *Topic[R]) Resize(queues int) {
	old, moving := t.queues, make([][]*batch[R], len(t.queues))
	for q := range t.used {
		q.requeue()
		moving[q.ID], q.waiting = q.waiting, nil
	}
	t.queues = make([]*Queue[R], queues)
	copy(t.queues, old)
	t.buffer.divide()
	failed := failedKeys{}
	for id, from := range old {
		for _, b := range moving[id] {
			for i := range b.msgs {
				msg, e := &b.msgs[i], &b.entries[i]
				if err := failed.behind(msg); err != nil {
					from.conclude(msg, e, err)
				} else if to, err := t.route(msg); err != nil {
					from.fail(msg, e, err, failed)
				} else {
					from.move(msg, e, to)
				}
			}
			t.buffer.batches.put(b)
		}
	}
}
