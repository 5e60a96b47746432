package orderly

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strconv"
	"sync"

	"golang.org/x/time/rate"

	"github.com/evenkeel/evenkeel/orderly/driver"
)

// Producer sends messages so that each key's are stored in the order they were sent. It batches whatever has gathered
// while a queue's last write was under way, and never waits for more. Errors that may pass are retried until Close.
//
// It is safe for concurrent use. It copies what it is given, so a caller may reuse its slices once a call has returned.
type Producer struct {
	sink     Sink
	traits   driver.Traits
	cfg      ProducerConfig
	idPrefix string
	logLimit *rate.Limiter

	life       context.Context // ends when Close has stopped waiting
	end        context.CancelFunc
	goroutines sync.WaitGroup

	mu      sync.Mutex
	closed  bool
	topics  map[string]*topic
	lookups map[string]*lookup
	paused  map[topicKey]error
	// held and heldBytes count unfinished messages and paused keys.
	held, heldBytes int
	room            chan struct{} // closed when they fall; nil while nobody waits
	cohort          *cohort
	sent            int64
}

type topicKey struct{ topic, key string }

func keyOf(msg *Message) topicKey { return topicKey{msg.Topic, string(msg.Key)} }

// NewProducer returns a Producer that writes to sink. Closing it does not close the sink.
func NewProducer(sink Sink, cfg ProducerConfig) (*Producer, error) {
	if sink == nil {
		return nil, errors.New("orderly: NewProducer needs a sink")
	}
	traits := sink.Traits()
	cfg, err := cfg.withDefaults(traits)
	if err != nil {
		return nil, err
	}
	p := &Producer{
		sink: sink, traits: traits, cfg: cfg, idPrefix: rand.Text() + "-", logLimit: newLogLimit(),
		topics: map[string]*topic{}, lookups: map[string]*lookup{}, paused: map[topicKey]error{}, cohort: newCohort(1),
	}
	p.life, p.end = context.WithCancel(context.Background())
	return p, nil
}

// Send returns nil once the broker has all the messages. Otherwise it returns a *[SendError] with each one's outcome.
//
// When a message fails, so do those of its key that are queued behind it; other keys go on, and nothing is paused. When
// ctx ends, what has not been written is withdrawn, and the rest is reported as [Unknown] and stays in its place.
func (p *Producer) Send(ctx context.Context, msgs ...Message) error {
	c := newCall(len(msgs))
	p.submit(ctx, c, msgs)
	select {
	case <-c.done:
	case <-ctx.Done():
		p.withdraw(c, contextError(ctx))
	}
	return c.err()
}

func (p *Producer) submit(ctx context.Context, c *call, msgs []Message) {
	var badTopics map[string]error
	p.mu.Lock()
	defer p.mu.Unlock()
	for i := range msgs {
		msg := &msgs[i]
		var t *topic
		err := badTopics[msg.Topic]
		if err == nil {
			if t, err = p.topic(ctx, msg.Topic); err != nil {
				if badTopics == nil {
					badTopics = map[string]error{}
				}
				badTopics[msg.Topic] = err
			}
		}
		if err == nil {
			err = p.awaitRoom(ctx, msg)
		}
		if err == nil && c.hasFailed(msg) {
			err = ErrPredecessor
		}
		var o *outbox
		if err == nil {
			o, err = p.route(t, msg)
		}
		if err != nil {
			c.record(i, msg, Result{NotStored, err})
			continue
		}
		p.accept(o, msg, ticket{call: c, index: i})
		c.uses(o)
	}
}

// SendAsync queues the message and returns. It waits only for room in the buffer, and for a topic's first look-up.
//
// If it returns nil, done is later called with nil or a *[SendError]; done may be nil. Calls of done may overlap,
// and they hold up writing, so done must not wait for this Producer. If the message fails, its key is paused: the key's
// queued and later messages fail until [Producer.Resume].
//
// If it returns an error, which is a *[SendError], the message was not queued and done is not called. The key is paused
// all the same if the fault is the message's own, such as its size.
func (p *Producer) SendAsync(ctx context.Context, msg Message, done func(error)) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	t, err := p.topic(ctx, msg.Topic)
	if err == nil {
		err = p.awaitRoom(ctx, &msg)
	}
	if err != nil {
		return Result{NotStored, err}.sendError()
	}
	o, err := p.route(t, &msg)
	if err != nil {
		p.pause(&msg, err)
		return Result{NotStored, err}.sendError()
	}
	p.accept(o, &msg, ticket{async: true, done: done})
	return nil
}

// awaitRoom returns nil when the message may be queued. It needs the lock, and lets go of it while it waits.
func (p *Producer) awaitRoom(ctx context.Context, msg *Message) error {
	for {
		if err := p.usable(ctx); err != nil {
			return err
		}
		if len(p.paused) > 0 {
			if cause, paused := p.paused[keyOf(msg)]; paused {
				return pausedError(keyOf(msg), cause)
			}
		}
		if p.held < p.cfg.Buffer && p.heldBytes < p.cfg.BufferBytes {
			return nil
		}
		if p.held == len(p.paused) {
			return fmt.Errorf("orderly: paused keys fill the buffer: %w", p.anyPaused())
		}
		if p.room == nil {
			p.room = make(chan struct{})
		}
		p.unlockedWait(ctx, p.room)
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

func (p *Producer) unlockedWait(ctx context.Context, event <-chan struct{}) {
	p.mu.Unlock()
	defer p.mu.Lock()
	select {
	case <-event:
	case <-ctx.Done():
	}
}

func (p *Producer) offerRoom() {
	if p.room != nil {
		close(p.room)
		p.room = nil
	}
}

// route checks the message and finds its queue. It needs the lock.
func (p *Producer) route(t *topic, msg *Message) (*outbox, error) {
	if size := driver.Size(msg); size > p.traits.MessageBytes {
		return nil, fmt.Errorf("%w: its key, value and headers have %d bytes, and the sink's limit is %d",
			ErrTooLarge, size, p.traits.MessageBytes)
	}
	if p.traits.Check != nil {
		if err := p.traits.Check(*msg); err != nil {
			return nil, err
		}
	}
	queue, err := p.cfg.Selector.Select(msg.Key, len(t.outboxes))
	if err != nil {
		return nil, err
	}
	if t.outboxes[queue] == nil {
		t.outboxes[queue] = newOutbox(p, t, queue)
	}
	return t.outboxes[queue], nil
}

// accept queues a copy of the message. It needs the lock.
func (p *Producer) accept(o *outbox, msg *Message, t ticket) {
	own := Message{Topic: msg.Topic, Key: o.keep(msg.Key), Value: o.keep(msg.Value), Time: msg.Time}
	if len(msg.Headers) > 0 {
		own.Headers = make([]Header, len(msg.Headers))
		for i, h := range msg.Headers {
			own.Headers[i] = Header{Key: h.Key, Value: o.keep(h.Value)}
		}
	}
	if p.traits.NeedsID {
		p.sent++
		own.ID = p.idPrefix + strconv.FormatInt(p.sent, 36)
	}
	t.size, t.cohort = driver.Size(msg), p.cohort
	p.held++
	p.heldBytes += t.size
	p.cohort.open.Add(1)
	o.push(&own, &t)
}

// Flush waits until every message that was queued before the call has its outcome, and its done function has returned.
// It returns an [ErrPaused] if any key is paused then, so nil means that no failure has gone unnoticed.
func (p *Producer) Flush(ctx context.Context) error {
	p.mu.Lock()
	sealed := p.cohort
	p.cohort = sealed.seal()
	p.mu.Unlock()
	if !isClosed(sealed.done) {
		select {
		case <-sealed.done:
		case <-ctx.Done():
			return contextError(ctx)
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.anyPaused()
}

// Close takes no more messages and flushes. If ctx ends first, the messages that remain fail with [ErrClosed].
func (p *Producer) Close(ctx context.Context) error {
	p.mu.Lock()
	p.closed = true
	p.offerRoom()
	p.mu.Unlock()
	err := p.Flush(ctx)
	p.end()
	p.goroutines.Wait()
	if err != nil {
		return fmt.Errorf("orderly: closed with messages that may not be stored: %w", err)
	}
	return nil
}
