// Package sink sends batches to a topic's shard queues, and waits for the broker's confirms.
package sink

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/codec"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/topology"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/transport"
	"github.com/evenkeel/evenkeel/core/route"
	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

const (
	// The broker's default max_message_size and frame_max.
	defaultMessageBytes, defaultFrameSize = 16 << 20, 128 << 10

	batchMessages, batchBytes = 512, 1 << 20
	// maxPublishers bounds the channels of a sink, and so the batches in flight.
	maxPublishers = 64
)

// ErrNoGroup says that a message would have reached no queue, because no group of its topic is declared.
var ErrNoGroup = errors.New("no group is declared for the topic; call rabbit.Declare or start a Source first")

// ErrClosed is returned by a sink that is used after Close.
var ErrClosed = errors.New("rabbit: the sink is closed")

// Config holds the checked settings of rabbit.SinkConfig.
type Config struct {
	Shards                  map[string]int
	MessageBytes, FrameSize int
	ConfirmTimeout          time.Duration
}

// Sink sends to shard queues.
type Sink struct {
	cfg    Config
	dialer *transport.Dialer

	life context.Context // ends at Close
	end  context.CancelCauseFunc

	dialing chan struct{} // a lock on conn that can be waited for with a context
	conn    *transport.Conn
	slots   chan struct{} // one for each publisher in use

	mu   sync.Mutex
	idle []*publisher
	// shards never changes for a topic: a Writer cannot know which count its batch was routed by.
	shards map[string]int
}

// New returns a sink that connects when it is first used.
func New(dialer *transport.Dialer, cfg Config) *Sink {
	s := &Sink{
		cfg: cfg, dialer: dialer, shards: map[string]int{},
		dialing: make(chan struct{}, 1), slots: make(chan struct{}, maxPublishers),
	}
	s.life, s.end = context.WithCancelCause(context.Background())
	return s
}

// Traits implements [driver.Sink].
func (s *Sink) Traits() driver.Traits {
	frameSize := cmp.Or(s.cfg.FrameSize, defaultFrameSize)
	return driver.Traits{
		Selector:      route.Murmur2,
		MessageBytes:  cmp.Or(s.cfg.MessageBytes, defaultMessageBytes),
		BatchMessages: batchMessages, BatchBytes: batchBytes,
		// The broker may refuse one message and take the next.
		OnePerKey: true,
		NeedsID:   true,
		Check:     func(msg driver.Message) error { return codec.CheckSize(&msg, frameSize) },
	}
}

// Queues implements [driver.Sink]: it returns the topic's shard count.
func (s *Sink) Queues(ctx context.Context, topic string) (int, error) {
	ctx, cancel := s.bound(ctx)
	defer cancel()
	shards, err := s.askShards(ctx, topic)
	if err != nil {
		return 0, s.failure(topic, err)
	}
	return shards, nil
}

func (s *Sink) askShards(ctx context.Context, topic string) (int, error) {
	if err := topology.CheckName(topic, topology.ShardQueue(topic, "g", 0)); err != nil {
		return 0, retry.Final(fmt.Errorf("its name %w", err))
	}
	conn, err := s.connect(ctx)
	if err != nil {
		return 0, err
	}
	if shards := s.cfg.Shards[topic]; shards > 0 {
		return shards, nil
	}
	shards, err := topology.ShardCount(ctx, conn, topic, s.knownShards(topic))
	if retry.IsFinal(err) {
		return 0, fmt.Errorf("the shard count is unknown; give it in SinkConfig.Shards: %w", err)
	} else if err != nil {
		return 0, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if used := s.shards[topic]; used != 0 && used != shards {
		return 0, staleCount(shards, used)
	}
	s.shards[topic] = shards
	return shards, nil
}

func staleCount(shards, used int) error {
	return retry.Final(fmt.Errorf("%w: it has %d shards, not the %d shards that this sink sends to; check SinkConfig.Shards, or make a new Sink",
		topology.ErrMismatch, shards, used))
}

func (s *Sink) knownShards(topic string) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.shards[topic]
}

// Writer implements [driver.Sink].
func (s *Sink) Writer(topic string, queue int) driver.Writer {
	exchange, shards := topology.TopicExchange(topic), s.knownShards(topic)
	return func(ctx context.Context, batch driver.Batch) []driver.SinkError {
		ctx, cancel := s.bound(ctx)
		defer cancel()
		var err error
		if shards == 0 {
			if shards, err = s.askShards(ctx, topic); err != nil {
				return []driver.SinkError{*s.failure(topic, err)}
			}
		}
		if queue < 0 || queue >= shards {
			err = retry.Final(fmt.Errorf("%w: there are %d shards, so none has the number %d", topology.ErrMismatch, shards, queue))
			return []driver.SinkError{*s.failure(topic, err)}
		}
		p, err := s.acquire(ctx)
		if err != nil {
			return []driver.SinkError{*s.failure(topic, err)}
		}
		defer s.release(p)
		ctx, stop := context.WithTimeoutCause(ctx, s.cfg.ConfirmTimeout, errNoConfirm)
		defer stop()
		failures := p.publish(ctx, exchange, topology.RoutingKey(queue, shards), batch.Messages)
		if errors.Is(context.Cause(ctx), errNoConfirm) && p.unusable && p.conn.Blocked() == nil {
			p.conn.Abort() // the node may be cut off from its cluster, so the retry goes to another
		}
		for i, f := range failures {
			if errors.Is(f.Err, ErrNoGroup) {
				failures[i].Err = s.whyUnrouted(ctx, p.conn, topic, shards)
			}
		}
		return s.remedy(topic, batch.Messages, failures)
	}
}

// whyUnrouted tells a stale shard count from a missing group. The broker returns the message for both.
func (s *Sink) whyUnrouted(ctx context.Context, conn *transport.Conn, topic string, used int) error {
	switch shards, err := topology.ShardCount(ctx, conn, topic, used); {
	case err == nil && shards != used:
		return staleCount(shards, used)
	case err != nil && transport.Code(err) != amqp.NotFound:
		return retry.Final(fmt.Errorf("%w; or else it does not have the %d shards that this sink sends to", ErrNoGroup, used))
	}
	return retry.Final(ErrNoGroup)
}

// remedy completes a publisher's failures.
func (s *Sink) remedy(topic string, messages []driver.Message, failures []driver.SinkError) []driver.SinkError {
	var completed []driver.SinkError
	for _, f := range failures {
		judged := s.failure(topic, f.Err)
		f.Err, f.Remedy = judged.Err, judged.Remedy
		if errors.Is(f.Err, ErrNoGroup) {
			f.MaybeStored = f.MaybeStored && len(messages) > 1
		}
		if transport.Code(f.Err) == amqp.PreconditionFailed && len(f.Indexes) > 0 {
			// The broker closed the channel over a message's size. It does not say which, but the largest is too large.
			largest := slices.MaxFunc(f.Indexes, func(a, b int) int { return len(messages[a].Value) - len(messages[b].Value) })
			completed = append(completed, driver.SinkError{Err: f.Err, Indexes: []int{largest}})
			if f.Indexes = slices.DeleteFunc(f.Indexes, func(i int) bool { return i == largest }); len(f.Indexes) == 0 {
				continue
			}
		}
		completed = append(completed, f)
	}
	return completed
}

// failure names the topic and chooses the remedy.
func (s *Sink) failure(topic string, err error) *driver.SinkError {
	switch {
	case s.life.Err() != nil:
		return &driver.SinkError{Err: ErrClosed}
	case transport.Code(err) == amqp.NotFound:
		err = retry.Final(ErrNoGroup)
	case transport.Code(err) == amqp.AccessRefused && !errors.Is(err, errNotConnected):
		err = retry.Final(err)
	}
	failure := &driver.SinkError{Err: fmt.Errorf("rabbit: topic %q: %w", topic, err), Remedy: driver.Retry}
	if retry.IsFinal(err) {
		failure.Remedy = driver.GiveUp
	}
	return failure
}

// bound returns a context that also ends at Close.
func (s *Sink) bound(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	stop := context.AfterFunc(s.life, cancel)
	return ctx, func() { stop(); cancel() }
}

var errNotConnected = errors.New("not connected")

func (s *Sink) connect(ctx context.Context) (*transport.Conn, error) {
	select {
	case s.dialing <- struct{}{}:
		defer func() { <-s.dialing }()
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	if s.life.Err() != nil {
		return nil, ErrClosed
	}
	var err error
	if s.conn, err = s.dialer.Redial(ctx, s.conn, "evenkeel sink"); err != nil {
		return nil, fmt.Errorf("%w: %w", errNotConnected, err)
	}
	return s.conn, s.conn.Blocked()
}

// acquire returns a channel that nobody else uses, so that a refusal which closes it harms only one batch.
func (s *Sink) acquire(ctx context.Context) (*publisher, error) {
	select {
	case s.slots <- struct{}{}:
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	conn, err := s.connect(ctx)
	var p *publisher
	if err == nil {
		if p = s.takeIdle(); p == nil {
			p, err = newPublisher(ctx, conn)
		}
	}
	if err != nil {
		<-s.slots
	}
	return p, err
}

func (s *Sink) takeIdle() *publisher {
	s.mu.Lock()
	defer s.mu.Unlock()
	for len(s.idle) > 0 {
		p := s.idle[len(s.idle)-1]
		s.idle = s.idle[:len(s.idle)-1]
		if !p.conn.IsClosed() && !p.ch.IsClosed() {
			return p
		}
	}
	return nil
}

func (s *Sink) release(p *publisher) {
	if p.unusable {
		// The broker may be slow to answer, or blocked. The slot is taken until it has, which bounds the channels.
		go func() {
			_ = p.ch.Close()
			<-s.slots
		}()
		return
	}
	s.mu.Lock()
	s.idle = append(s.idle, p)
	s.mu.Unlock()
	<-s.slots
}

// Close ends the writes that are under way and closes the connection.
func (s *Sink) Close() error {
	s.end(ErrClosed)
	s.dialing <- struct{}{}
	defer func() { <-s.dialing }()
	s.conn.Close()
	s.conn = nil
	return nil
}
