package orderly

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/evenkeel/evenkeel/orderly/internal/outbox"
)

// Producer sends messages so that each key's are stored in the order they were sent. It batches whatever has gathered
// while a queue's last write was under way, and never waits for more. Errors that may pass are retried until Close.
//
// It is safe for concurrent use. It copies what it is given, so a caller may reuse its slices once a call has returned.
type Producer struct {
	sink     Sink
	checkPin func(topic string, queues int) error // Traits.CheckPin
	cfg      ProducerConfig
	logLimit *rate.Limiter

	life       context.Context // ends when Close has stopped waiting
	end        context.CancelFunc
	goroutines sync.WaitGroup // all but those that call done functions

	mu      sync.Mutex
	closed  bool
	buffer  *outbox.Buffer[receipt]
	topics  map[string]*sendTopic
	lookups map[string]*topicLookup
	changed chan struct{} // closed when a write ends or room is freed; nil while nobody waits
	flush   *flushGroup
	// unreported is a failure that only the next Flush can tell of.
	unreported error
	// callbacks gathers the calls of done functions that are due. It is emptied before the lock is released.
	callbacks []callback
	// lastCallbacks is how many it had last, as a guess at the room that it needs.
	lastCallbacks int
}

type sendQueue = outbox.Queue[receipt]

// NewProducer returns a Producer that writes to sink. Closing it does not close the sink.
func NewProducer(sink Sink, cfg ProducerConfig) (*Producer, error) {
	if isNil(sink) {
		return nil, errors.New("orderly: NewProducer needs a sink")
	}
	traits := sink.Traits()
	cfg, err := cfg.withDefaults(traits)
	if err != nil {
		return nil, err
	}
	p := &Producer{
		sink: sink, checkPin: traits.CheckPin, cfg: cfg, logLimit: newLogLimit(),
		topics: map[string]*sendTopic{}, lookups: map[string]*topicLookup{}, flush: newFlushGroup(1),
	}
	p.buffer = outbox.New(outbox.Config[receipt]{
		Traits: traits, Selector: cfg.Selector, Messages: cfg.Buffer, Bytes: cfg.BufferBytes,
		KeylessUnordered: cfg.KeylessUnordered, IDPrefix: rand.Text() + "-",
		Ready: p.startWriter, Settled: p.settled, Moved: (*receipt).queuedIn, Paused: p.logPause,
	})
	p.life, p.end = context.WithCancel(context.Background())
	return p, nil
}

// Send returns nil once the broker has all the messages. Otherwise it returns a *[SendError] with each one's outcome.
//
// When a message fails, so do those of its key that are queued behind it; other keys go on, and nothing is paused. When
// ctx ends, what has not been written is withdrawn, and the rest is reported as [Unknown] and stays in its place.
func (p *Producer) Send(ctx context.Context, msgs ...Message) error {
	c := newSendCall(len(msgs))
	p.submit(ctx, c, msgs)
	select {
	case <-c.done:
	case <-ctx.Done():
		p.withdraw(c, contextError(ctx))
	}
	return c.err()
}

func (p *Producer) submit(ctx context.Context, c *sendCall, msgs []Message) {
	var badTopics map[string]error
	p.mu.Lock()
	defer p.mu.Unlock()
	for i := range msgs {
		msg := &msgs[i]
		var t *sendTopic
		err := badTopics[msg.Topic]
		if err == nil {
			if t, err = p.topic(ctx, msg.Topic); err != nil {
				if badTopics == nil {
					badTopics = map[string]error{}
				}
				badTopics[msg.Topic] = err
			}
		}
		var q *sendQueue
		if err == nil {
			q, err = p.awaitRoom(ctx, t, msg, false)
		}
		if err == nil && c.hasFailed(msg) && p.buffer.Ordered(msg) {
			err = ErrPredecessor
		}
		if err != nil {
			c.record(i, msg, Result{NotStored, err})
			continue
		}
		r := receipt{flush: p.flush.join(), call: c, index: i}
		r.queuedIn(q)
		q.Add(msg, r, false)
	}
}

// SendAsync queues the message and returns. It waits only for room in the buffer, and for a topic's first look-up. A queue
// that is down runs out of room before the others do.
//
// If it returns nil, done is later called with nil or a *[SendError]; done may be nil. Calls of done may overlap,
// and they hold up their queue, so done must not wait for this Producer. A panic in done is logged. If the message
// fails, its key is paused: the key's queued and later messages fail until [Producer.Resume].
//
// If it returns an error, which is a *[SendError], the message was not queued and done is not called. The key is paused
// all the same if the fault is the message's own, such as its size.
func (p *Producer) SendAsync(ctx context.Context, msg Message, done func(error)) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	t, err := p.topic(ctx, msg.Topic)
	var q *sendQueue
	if err == nil {
		q, err = p.awaitRoom(ctx, t, &msg, true)
	}
	if err != nil {
		return Result{NotStored, err}.sendError()
	}
	q.Add(&msg, receipt{flush: p.flush.join(), done: done}, true)
	return nil
}

// awaitRoom returns the message's queue once it may be added there. It needs the lock, and lets go of it while it waits.
func (p *Producer) awaitRoom(ctx context.Context, t *sendTopic, msg *Message, async bool) (*sendQueue, error) {
	const lookAgain = 250 * time.Millisecond // whether a queue is up again
	for {
		if err := p.usable(ctx); err != nil {
			return nil, err
		}
		p.use(t)
		q, room, err := t.Place(msg, async)
		if room || err != nil {
			return q, err
		}
		// The senders of a failing queue may be many, and the other queues' writes free nothing for them.
		event := p.life.Done()
		if q == nil || !q.Failing() {
			event = p.nextChange()
		}
		p.unlockedWait(ctx, event, time.After(lookAgain))
		if err := contextError(ctx); err != nil && q != nil {
			return nil, q.Explain(err)
		}
	}
}

func (p *Producer) usable(ctx context.Context) error {
	if p.closed {
		return ErrClosed
	}
	return contextError(ctx)
}

// contextError matches both ctx.Err and the context's cause.
func contextError(ctx context.Context) error {
	err := ctx.Err()
	if err == nil {
		return nil
	}
	if cause := context.Cause(ctx); !errors.Is(cause, err) {
		return fmt.Errorf("%w: %w", err, cause)
	}
	return err
}

func (p *Producer) unlockedWait(ctx context.Context, event <-chan struct{}, timeout <-chan time.Time) {
	p.mu.Unlock()
	defer p.mu.Lock()
	select {
	case <-event:
	case <-timeout:
	case <-ctx.Done():
	}
}

func (p *Producer) nextChange() <-chan struct{} {
	if p.changed == nil {
		p.changed = make(chan struct{})
	}
	return p.changed
}

func (p *Producer) announceChange() {
	if p.changed != nil {
		close(p.changed)
		p.changed = nil
	}
}

// Resume lets a paused key be sent again. All that was queued behind its failed message has failed too, so resend from
// that message on.
func (p *Producer) Resume(topic string, key []byte) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.buffer.Resume(outbox.Key{Topic: topic, Key: string(key)})
	p.announceChange()
}

func (p *Producer) logPause(key outbox.Key, cause error) {
	if p.life.Err() == nil && p.logLimit.Allow() {
		p.cfg.Logger.Error("orderly: a send failed, and its key is paused until Resume",
			"topic", key.Topic, "key", key.Key, "error", cause)
	}
}

// Flush waits until every message that was queued before the call has its outcome, and its done function has returned.
// It returns an [ErrPaused] if any key is paused then, or else the failure of an unordered message that had no done
// function. So nil means that no failure has gone unnoticed.
func (p *Producer) Flush(ctx context.Context) error {
	if flushed := p.seal(); !isClosed(flushed) {
		select {
		case <-flushed:
		case <-ctx.Done():
			return contextError(ctx)
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	err := cmp.Or(p.buffer.AnyPaused(), p.unreported)
	p.unreported = nil
	return err
}

// seal returns a channel that is closed once all messages so far are finished.
func (p *Producer) seal() <-chan struct{} {
	p.mu.Lock()
	defer p.mu.Unlock()
	sealed := p.flush
	p.flush = sealed.seal()
	return sealed.done
}

// Close takes no more messages and flushes. If ctx ends first, the messages that remain fail with [ErrClosed], and
// Close gives their done functions a quarter of a second to return.
func (p *Producer) Close(ctx context.Context) error {
	p.mu.Lock()
	p.closed = true
	p.announceChange()
	p.mu.Unlock()
	err := p.Flush(ctx)

	p.mu.Lock()
	p.end()
	for _, t := range p.topics {
		t.stopChecks()
	}
	p.mu.Unlock()
	p.goroutines.Wait()

	p.mu.Lock()
	p.buffer.Abandon(ErrClosed)
	p.startCallbacks()
	p.mu.Unlock()
	select {
	case <-p.seal():
	case <-time.After(250 * time.Millisecond):
	}
	if err != nil {
		return fmt.Errorf("orderly: closed with messages that may not be stored: %w", err)
	}
	return nil
}
