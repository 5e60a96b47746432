package rabbit

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/link"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/roster"
	"github.com/evenkeel/evenkeel/core/route"
	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

const (
	// The broker's default and greatest max_message_size, and its default frame_max.
	defaultMessageBytes, maxMessageBytes, defaultFrameSize = 16 << 20, 512 << 20, 128 << 10

	batchMessages, batchBytes = 512, 1 << 20
	// maxPublishers bounds the channels of a sink, and so the batches in flight.
	maxPublishers = 64
)

// ErrNoGroup says that a message would have reached no queue, because no group of its topic is declared.
var ErrNoGroup = errors.New("no group is declared for the topic; call rabbit.Declare or start a Source first")

// ErrClosed is returned by a sink that is used after Close.
var ErrClosed = errors.New("rabbit: the sink is closed")

// SinkConfig configures a [Sink]. Only Brokers is required.
type SinkConfig struct {
	// Brokers and Client are as in [SourceConfig].
	Brokers []string
	Client  amqp.Config

	// Shards gives the shard counts of topics. For other topics the sink asks the broker, which takes the configure
	// permission; with the count given, the write permission is enough. With a wrong count, sends fail.
	Shards map[string]int
	// MessageBytes is the broker's max_message_size. Default 16 MiB.
	MessageBytes int
	// ConfirmTimeout is how long a batch waits for the broker's confirms before it is sent again. Default 30 s.
	ConfirmTimeout time.Duration
}

// Sink is an [orderly.Sink] that sends to the shard queues of every group of a topic. Messages are persistent and
// mandatory, and count as stored once the broker confirms them. Keys are spread with [route.Murmur2] by default.
type Sink struct {
	cfg    SinkConfig
	dialer *link.Dialer

	life context.Context // ends at Close
	end  context.CancelCauseFunc

	dialing chan struct{} // a lock on conn that can be waited for with a context
	conn    *link.Conn
	slots   chan struct{} // one for each publisher in use

	mu     sync.Mutex
	idle   []*publisher
	shards map[string]int
}

// NewSink checks the configuration. The sink connects when it is first used.
func NewSink(cfg SinkConfig) (*Sink, error) {
	dialer, err := link.NewDialer("SinkConfig", cfg.Brokers, cfg.Client)
	err = errors.Join(err,
		inRange("SinkConfig.MessageBytes", cfg.MessageBytes, maxMessageBytes),
		fillDuration("SinkConfig.ConfirmTimeout", &cfg.ConfirmTimeout, 30*time.Second, time.Millisecond),
	)
	given := map[string]int{}
	for topic, shards := range cfg.Shards {
		err = errors.Join(err, inRange(fmt.Sprintf("SinkConfig.Shards[%q]", topic), shards, roster.MaxShards))
		given[topic] = shards
	}
	if err != nil {
		return nil, err
	}
	cfg.Shards = given
	s := &Sink{
		cfg: cfg, dialer: dialer, shards: map[string]int{},
		dialing: make(chan struct{}, 1), slots: make(chan struct{}, maxPublishers),
	}
	s.life, s.end = context.WithCancelCause(context.Background())
	return s, nil
}

// Traits implements [orderly.Sink].
func (s *Sink) Traits() driver.Traits {
	frameSize := defaultFrameSize
	if s.cfg.Client.FrameSize > 0 {
		frameSize = s.cfg.Client.FrameSize
	}
	return driver.Traits{
		Selector:      route.Murmur2,
		MessageBytes:  cmp.Or(s.cfg.MessageBytes, defaultMessageBytes),
		BatchMessages: batchMessages, BatchBytes: batchBytes,
		// The broker may refuse one message and take the next.
		OnePerKey: true,
		NeedsID:   true,
		Check:     func(msg orderly.Message) error { return checkProperties(&msg, frameSize) },
	}
}

// Queues implements [orderly.Sink]: it returns the topic's shard count.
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
	if err := checkName(topic, shardQueue(topic, "g", 0)); err != nil {
		return 0, link.Final(fmt.Errorf("its name %w", err))
	}
	if shards := s.cfg.Shards[topic]; shards > 0 {
		return shards, nil
	}
	conn, err := s.connect(ctx)
	if err != nil {
		return 0, err
	}
	err = conn.Try(ctx, func(ch *amqp.Channel) error {
		return ch.ExchangeDeclarePassive(topicExchange(topic), amqp.ExchangeDirect, true, false, false, false, nil)
	})
	if err != nil {
		return 0, err
	}
	shards, err := declareTopic(ctx, conn, topic, cmp.Or(s.knownShards(topic), defaultShards))
	if link.IsFinal(err) {
		return 0, fmt.Errorf("the shard count is unknown; give it in SinkConfig.Shards: %w", err)
	} else if err != nil {
		return 0, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.shards[topic] = shards
	return shards, nil
}

func (s *Sink) knownShards(topic string) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.shards[topic]
}

// Writer implements [orderly.Sink].
func (s *Sink) Writer(topic string, queue int) driver.Writer {
	exchange, shards := topicExchange(topic), s.knownShards(topic)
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
			err = link.Final(fmt.Errorf("%w: there are %d shards, so none has the number %d", ErrMismatch, shards, queue))
			return []driver.SinkError{*s.failure(topic, err)}
		}
		p, err := s.acquire(ctx)
		if err != nil {
			return []driver.SinkError{*s.failure(topic, err)}
		}
		defer s.release(p)
		ctx, stop := context.WithTimeoutCause(ctx, s.cfg.ConfirmTimeout, errNoConfirm)
		defer stop()
		failures := p.publish(ctx, exchange, routingKey(queue, shards), batch.Messages)
		if errors.Is(context.Cause(ctx), errNoConfirm) && p.spoiled && p.conn.Blocked() == nil {
			p.conn.Abort() // the node may be cut off from its cluster, so the retry goes to another
		}
		return s.remedy(topic, batch.Messages, failures)
	}
}

// remedy completes a publisher's failures.
func (s *Sink) remedy(topic string, messages []orderly.Message, failures []driver.SinkError) []driver.SinkError {
	var completed []driver.SinkError
	for _, f := range failures {
		judged := s.failure(topic, f.Err)
		f.Err, f.Remedy = judged.Err, judged.Remedy
		if errors.Is(f.Err, ErrNoGroup) {
			f.MaybeStored = f.MaybeStored && len(messages) > 1
			if shards := s.cfg.Shards[topic]; shards > 0 {
				f.Err = fmt.Errorf("%w; or else it does not have the %d shards that SinkConfig.Shards gives", f.Err, shards)
			}
		}
		if link.Code(f.Err) == amqp.PreconditionFailed && len(f.Indexes) > 0 {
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
	case link.Code(err) == amqp.NotFound:
		err = link.Final(ErrNoGroup)
	case link.Code(err) == amqp.AccessRefused && !errors.Is(err, errNotConnected):
		err = link.Final(err)
	}
	failure := &driver.SinkError{Err: fmt.Errorf("rabbit: topic %q: %w", topic, err), Remedy: driver.Retry}
	if link.IsFinal(err) {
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

func (s *Sink) connect(ctx context.Context) (*link.Conn, error) {
	select {
	case s.dialing <- struct{}{}:
		defer func() { <-s.dialing }()
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	if s.life.Err() != nil {
		return nil, ErrClosed
	}
	if s.conn == nil || s.conn.IsClosed() {
		s.dialer.Avoid(s.conn)
		conn, err := s.dialer.Dial(ctx, "evenkeel sink")
		if err != nil {
			return nil, fmt.Errorf("%w: %w", errNotConnected, err)
		}
		s.conn = conn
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
	if p.spoiled {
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

// Close ends the writes that are under way and closes the connection. Close the Producer first. It takes at most
// about a second, even while the broker blocks publishers.
func (s *Sink) Close() error {
	s.end(ErrClosed)
	s.dialing <- struct{}{}
	defer func() { <-s.dialing }()
	if s.conn != nil {
		s.conn.Close()
		s.conn = nil
	}
	return nil
}
