// Package subscription turns one AMQP channel's consuming of one queue into a [driver.Lease]. Package flow makes its
// decisions; this one has the locks, timers and calls.
//
// A subscription never outlives its channel, so an ack can never reach another one. It ends by closing the channel,
// the only way of giving deliveries back that keeps their order.
package subscription

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/codec"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/flow"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/topology"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/transport"
	"github.com/evenkeel/evenkeel/core/prefetch"
	"github.com/evenkeel/evenkeel/internal/wake"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// Spec describes a subscription.
type Spec struct {
	Queue topology.Queue
	// As is the queue's name for handlers.
	As driver.Queue
	// Prefetch is a fixed window, with zero for no bound. Controller, if set, decides the window instead.
	Prefetch   int
	Controller *prefetch.Controller
	AckTimeout time.Duration
	// Alone says that no other consumer may run beside this one, though the broker may not see to that. Exclusive asks
	// it to.
	Alone, Exclusive bool
	// Budget, if set, is shared by the subscriptions whose bodies must stay within Host.BufferBytes.
	Budget *Budget
	// Decode fills in all of a message but its topic, origin and envelope.
	Decode func(*amqp.Delivery) (driver.Message, error)
	// Move, if set, copies deliveries that are near the delivery limit to the back of the queue. It gives up by
	// itself, and says of each whether its copy is stored. It is called from many goroutines.
	Move func([]*amqp.Delivery) []bool
	// Arrived, if set, is told how often each redelivered message has come back.
	Arrived func(returns int64)
}

// Budget counts the subscriptions that share Host.BufferBytes.
type Budget struct{ shares atomic.Int64 }

var (
	// ErrAckTimeout says that a subscription ended itself, because the broker would soon have closed the channel.
	ErrAckTimeout = errors.New("a delivery was close to the ack timeout")
	// ErrCompetitor says that a subscription ended itself, because it was to be alone.
	ErrCompetitor = errors.New("another consumer takes messages from the queue, which breaks their order")
	// ErrUnconfirmed says that the end of a subscription's context was not the clean end that it should have been.
	ErrUnconfirmed = errors.New("the last acks may not have arrived, so some messages may be handled again")

	errCancelled = errors.New("the broker cancelled the consumer")
)

// Subscription is one channel on one queue.
type Subscription struct {
	spec Spec
	host driver.Host
	conn *transport.Conn
	// Once Open has returned, only the goroutine of run calls ch: the client mixes up concurrent requests.
	ch     *amqp.Channel
	closed chan *amqp.Error

	fetchable, movable, changed chan struct{} // notes, of capacity 1
	lost                        context.Context
	lose                        context.CancelCauseFunc
	receivers                   sync.WaitGroup
	spool                       spool
	moving                      atomic.Bool // copies are on their way to the broker
	warnSpool                   sync.Once
	exchangeSeen                atomic.Pointer[time.Time] // when the dead-letter exchange was last found

	mu       sync.Mutex
	window   *flow.Window[*Envelope]
	lastSave time.Time

	taken []flow.Arrival[*Envelope] // fetch's own

	// The rest is run's own.
	consumers   map[*flow.Consumer]*consumer
	tags        int
	counted     flow.Count
	settlements []flow.Settlement
	prefetch    int // of the channel, for its next consumer
}

// Open subscribes to the queue. The caller must then call Serve, even with a context that has ended.
func Open(ctx context.Context, conn *transport.Conn, host driver.Host, spec Spec) (*Subscription, error) {
	s := &Subscription{
		spec: spec, host: host, conn: conn, closed: make(chan *amqp.Error, 1),
		fetchable: make(chan struct{}, 1), movable: make(chan struct{}, 1), changed: make(chan struct{}, 1),
		consumers: map[*flow.Consumer]*consumer{},
	}
	s.lost, s.lose = context.WithCancelCause(context.Background())
	shares := int64(1)
	if spec.Budget != nil {
		shares = spec.Budget.shares.Add(1)
	}
	cfg := flow.Config{
		Prefetch: spec.Prefetch, Controller: spec.Controller, MaxWait: spec.AckTimeout / 8,
		CountEvery: max(time.Second, time.Duration(shares)*20*time.Millisecond),
		Classic:    spec.Queue.Type == topology.Classic,
		Priorities: spec.Queue.Priorities || spec.Queue.Unknown != "" && spec.Queue.Type != topology.Quorum,
	}
	if s.givesBack() {
		cfg.Workers = host.Workers
	}
	_, err := conn.Channel(ctx, func(ch *amqp.Channel) error {
		s.ch = ch
		ch.NotifyClose(s.closed)
		began := time.Now()
		if err := s.qos(spec.Prefetch); err != nil {
			return err
		}
		s.window = flow.New[*Envelope](cfg, time.Now(), time.Since(began))
		if err := s.resize(); err != nil {
			return err
		}
		return s.count()
	})
	if err != nil {
		s.free()
		return nil, fmt.Errorf("subscribing to queue %q: %w", spec.Queue.Name, err)
	}
	return s, nil
}

// givesBack is false for batches, where waiting for the next call is how a batch fills.
func (s *Subscription) givesBack() bool { return s.spec.Controller != nil && s.host.BatchSize <= 1 }

func (s *Subscription) free() {
	s.spool.close()
	if s.spec.Budget != nil {
		s.spec.Budget.shares.Add(-1)
	}
}

// budget is the subscription's share of Host.BufferBytes, if it has a Budget.
func (s *Subscription) budget() int {
	if s.spec.Budget == nil {
		return 0
	}
	return s.host.BufferBytes / int(max(s.spec.Budget.shares.Load(), 1))
}

// Serve has the host handle the deliveries, and then closes the channel. It returns nil if the end of ctx was the only
// reason to stop. If it ends for [ErrAckTimeout], it calls reopen, unless that is nil, before it closes the channel;
// and if the queue has a delivery limit, it does not return while the queue is paused.
func (s *Subscription) Serve(ctx context.Context, reopen func()) error {
	revoked, revoke := context.WithCancelCause(ctx)
	defer revoke(nil)
	// As late as a drain allows, because a handler that is merely slow has to start over on the next channel.
	timeout := s.spec.AckTimeout
	maxAge := max(timeout-timeout/20-s.host.DrainTimeout-driver.SaveTimeout, timeout/2)

	served, done := make(chan struct{}), make(chan error, 1)
	go func() {
		defer s.free()
		done <- s.run(served, revoked, revoke, maxAge)
	}()
	lease := driver.Lease{
		Queue: s.spec.As, Saved: driver.Progress{Next: 1}, Fetch: s.fetch, Save: s.save,
		Revoked: revoked.Done(), Lost: s.lost.Done(),
		Extras: driver.Extras{Window: leaseWindow{s, maxAge / 2}, Unread: s.unread},
	}
	if s.spec.Controller != nil {
		lease.Observe = s.observe
	}
	if s.givesBack() {
		lease.Claim = s.claim
	}
	s.host.Serve(lease)
	if reopen != nil && ctx.Err() == nil && errors.Is(context.Cause(revoked), ErrAckTimeout) {
		reopen()
	}
	close(served)
	atRisk := ctx.Err() != nil && s.savedLately() && s.lost.Err() == nil

	err := s.awaitRelease(done)
	if err == nil && ctx.Err() == nil {
		err = context.Cause(revoked)
	} else if err != nil && atRisk {
		err = fmt.Errorf("%w: %w", ErrUnconfirmed, err)
	}
	if q := s.spec.Queue; errors.Is(err, ErrAckTimeout) && q.Type == topology.Quorum && q.DeliveryLimit >= 0 {
		s.awaitResume(ctx)
	}
	if err != nil {
		return fmt.Errorf("queue %q: %w", s.spec.Queue.Name, err)
	}
	return nil
}

// MostReturns is how often the message that the ended subscription gave back most often has now been back.
func (s *Subscription) MostReturns() (most int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for a := range s.window.Unfinished() {
		most = max(most, a.Value.returns+1)
	}
	return most
}

// receive records one consumer's deliveries.
func (s *Subscription) receive(c *flow.Consumer, deliveries <-chan amqp.Delivery) {
	for d := range deliveries {
		e := &Envelope{Delivery: d, from: s, returns: codec.Returns(&d)}
		e.Delivery.Acknowledger = nil
		codec.Restore(&e.Delivery)
		a := flow.Arrival[*Envelope]{Tag: d.DeliveryTag, Value: e, Consumer: c, Size: len(d.Body), Keep: !s.spec.Queue.MayGiveBack(e.returns)}
		a.Move = e.needsMove() && e.returns > 0
		if e.returns > 0 && s.spec.Arrived != nil {
			s.spec.Arrived(e.returns)
		}
		a.Spooled = !e.needsMove() && s.spoolBody(e)
		now := time.Now()
		s.mu.Lock()
		move := s.window.Add(a, now)
		s.mu.Unlock()
		if wake.Up(s.fetchable); move {
			wake.Up(s.movable)
		}
	}
}

// spoolBody takes the body out of memory if the budget is used up, and reports whether it did.
func (s *Subscription) spoolBody(e *Envelope) bool {
	const smallest = 1 << 10 // the rest of a delivery takes about as much
	size := len(e.Delivery.Body)
	if s.spec.Budget == nil || size < smallest {
		return false
	}
	s.mu.Lock()
	should := s.window.ShouldSpool(size, s.budget())
	s.mu.Unlock()
	if !should {
		return false
	}
	if err := s.spool.put(e.Delivery.Body); err != nil {
		s.warnSpool.Do(func() {
			s.host.Logger.Warn("rabbit: holding more than BufferBytes, because no temporary file can be written; set TMPDIR, or lower the prefetch", "error", err)
		})
		return false
	}
	e.Delivery.Body = nil
	return true
}
