// Package feed turns one AMQP channel's subscription to one queue into an driver.Lease.
//
// A feed never outlives its channel, so an ack can never reach another one. It ends by closing the channel, the only
// way of giving deliveries back that keeps their order.
package feed

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/link"
	"github.com/evenkeel/evenkeel/core/prefetch"
	"github.com/evenkeel/evenkeel/internal/wake"
	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// Spec describes a subscription.
type Spec struct {
	// Name is the queue's name on the broker, and Queue its name for handlers.
	Name  string
	Queue orderly.Queue
	// Exclusive says that the queue has a single active consumer.
	Exclusive bool
	// Window is the prefetch, with zero for no bound. Controller, if set, decides it instead.
	Window     int
	Controller *prefetch.Controller
	AckTimeout time.Duration
	// Decode fills in all of a message but its topic and origin.
	Decode func(*amqp.Delivery) orderly.Message
}

// ErrAckTimeout says that a feed ended itself, because the broker would soon have closed the channel.
var ErrAckTimeout = errors.New("a delivery was close to the ack timeout")

// ErrUnconfirmed says that the end of a feed's context was not the clean end that it should have been.
var ErrUnconfirmed = errors.New("the last acks may not have arrived, so some messages may be handled again")

var errCancelled = errors.New("the broker cancelled the consumer")

// Feed is one subscription.
type Feed struct {
	spec   Spec
	conn   *link.Conn
	ch     *amqp.Channel // once Open has returned, only tend calls it: the client mixes up concurrent requests
	closed chan *amqp.Error

	arrived, filled, saved chan struct{} // notes, of capacity 1
	lost                   chan struct{}
	lose                   func()
	pumps                  sync.WaitGroup
	window                 atomic.Int64
	busy                   atomic.Int64 // handler time since the last sample

	mu                    sync.Mutex
	ledger                ledger
	progress              driver.Progress
	consumer              *consumer // the current one
	lastArrival, lastSave time.Time
	gathering             bool // tend will settle soon anyway, and wants a note only for a whole batch

	batch []*amqp.Delivery // fetch's own

	// The rest is tend's own.
	consumers   int
	settlements []settlement
	tuning      tuning
	prefetch    int  // of the channel, for its next consumer
	blind       bool // the user may not ask how many messages wait
}

// Open subscribes to the queue. The caller must then call Serve.
func Open(ctx context.Context, conn *link.Conn, spec Spec) (*Feed, error) {
	f := &Feed{
		spec: spec, conn: conn, closed: make(chan *amqp.Error, 1),
		arrived: make(chan struct{}, 1), filled: make(chan struct{}, 1), saved: make(chan struct{}, 1),
		lost: make(chan struct{}),
	}
	f.lose = sync.OnceFunc(func() { close(f.lost) })
	window := spec.Window
	if spec.Controller != nil {
		window = spec.Controller.Window()
		// Some releases ask for the configure permission. On the feed's own channel, a refusal would end the feed.
		f.blind = link.Code(conn.Try(ctx, func(ch *amqp.Channel) error {
			_, err := ch.QueueDeclarePassive(spec.Name, false, false, false, false, nil)
			return err
		})) == amqp.AccessRefused
	}
	_, err := conn.Channel(ctx, func(ch *amqp.Channel) error {
		f.ch = ch
		ch.NotifyClose(f.closed)
		began := time.Now()
		if err := f.qos(window); err != nil {
			return err
		}
		f.tuning.begin(time.Since(began))
		return f.consume(window)
	})
	if err != nil {
		return nil, fmt.Errorf("subscribing to queue %q: %w", spec.Name, err)
	}
	return f, nil
}

// nextTag never repeats: a classic queue adds the old window to a consumer that takes the same tag again.
func (f *Feed) nextTag() string {
	f.consumers++
	return "evenkeel-" + strconv.Itoa(f.consumers)
}

// consume starts a consumer that becomes the current one. The channel's prefetch must be window already.
func (f *Feed) consume(window int) error {
	c := &consumer{tag: f.nextTag(), window: window}
	deliveries, err := f.ch.Consume(f.spec.Name, c.tag, false, false, false, false, nil)
	if err != nil {
		return err
	}
	f.mu.Lock()
	if f.consumer != nil {
		f.consumer.retired = true
	}
	f.consumer = c
	f.mu.Unlock()
	f.window.Store(int64(window))
	f.pumps.Go(func() { f.pump(c, deliveries) })
	return nil
}

func (f *Feed) pump(c *consumer, deliveries <-chan amqp.Delivery) {
	for d := range deliveries {
		now := time.Now()
		f.mu.Lock()
		f.ledger.add(&d, now)
		f.lastArrival = now
		if c.receive(now) {
			wake.Up(f.filled)
		}
		f.mu.Unlock()
		wake.Up(f.arrived)
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if !c.retired {
		f.lose()
	}
}

// Serve has the host handle the deliveries, and then closes the channel. It returns nil if the end of ctx was the
// only reason to stop.
func (f *Feed) Serve(ctx context.Context, host driver.Host) error {
	revoked, revoke := context.WithCancelCause(ctx)
	defer revoke(nil)
	// As late as a drain allows, because a handler that is merely slow has to start over on the next channel.
	timeout := f.spec.AckTimeout
	maxAge := max(timeout-timeout/20-host.DrainTimeout-driver.SaveTimeout, timeout/2)

	served, tended := make(chan struct{}), make(chan error, 1)
	go func() { tended <- f.tend(served, revoked, maxAge, func() { revoke(ErrAckTimeout) }) }()
	lease := driver.Lease{
		Queue:   f.spec.Queue,
		Saved:   driver.Progress{Next: 1},
		Fetch:   f.fetch,
		Save:    f.save,
		Revoked: revoked.Done(), Lost: f.lost,
		Extras: driver.Extras{Window: window{f, maxAge / 2}},
	}
	if f.spec.Controller != nil {
		lease.Observe = func(_ int, took time.Duration) { f.busy.Add(int64(took)) }
	}
	host.Serve(lease)
	close(served)
	atRisk := ctx.Err() != nil && f.savedLately() && !f.isLost()

	var err error
	select {
	case err = <-tended:
	case <-time.After(releaseTimeout):
		f.conn.Abort()
		err = errors.New("the broker did not answer the closing of the channel")
	}
	if err == nil && ctx.Err() == nil {
		err = context.Cause(revoked)
	} else if err != nil && atRisk {
		err = fmt.Errorf("%w: %w", ErrUnconfirmed, err)
	}
	if err != nil {
		return fmt.Errorf("queue %q: %w", f.spec.Name, err)
	}
	return nil
}

func (f *Feed) fetch(ctx context.Context, messages []orderly.Message) (driver.Fetched, error) {
	for {
		f.mu.Lock()
		f.batch = f.ledger.take(f.batch[:0])
		f.mu.Unlock()
		if len(f.batch) > 0 {
			break
		}
		select {
		case <-f.arrived:
		case <-ctx.Done():
			return driver.Fetched{}, ctx.Err()
		}
	}
	for _, d := range f.batch {
		msg := f.spec.Decode(d)
		msg.Topic = f.spec.Queue.Topic
		msg.Origin = orderly.Origin{Queue: f.spec.Queue.ID, Offset: int64(d.DeliveryTag)}
		messages = append(messages, msg)
	}
	clear(f.batch)
	return driver.Fetched{Messages: messages}, nil
}

// save leaves the acks to tend, which has to hold them back during a resize.
func (f *Feed) save(_ context.Context, p driver.Progress) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.lastSave = time.Now()
	f.progress = p
	if leading, scattered := f.ledger.finished(f.progress); !f.gathering || leading+scattered >= f.ackBatch() {
		wake.Up(f.saved)
	}
	return nil
}

// Delivery returns the unsettled delivery with the given tag.
func (f *Feed) Delivery(tag uint64) (amqp.Delivery, bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if i, ok := f.ledger.index(tag); ok {
		return *f.ledger.entries[i].delivery, true
	}
	return amqp.Delivery{}, false
}

// Decide sets how a delivery is settled once it is finished.
func (f *Feed) Decide(tag uint64, verdict Verdict) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if i, ok := f.ledger.index(tag); ok {
		f.ledger.entries[i].verdict = verdict
	}
}

// failed notes that a delivery waits for a retry, and so takes up a place in the window but no worker.
func (f *Feed) failed(offset int64) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.ledger.fail(uint64(offset)) {
		wake.Up(f.saved)
	}
}

type window struct {
	feed    *Feed
	maxHold time.Duration
}

func (w window) Size() int              { return int(w.feed.window.Load()) }
func (w window) MaxHold() time.Duration { return w.maxHold }

func (w window) Failed(offset int64) {
	if w.feed.spec.Controller != nil {
		w.feed.failed(offset)
	}
}

// Unsettled calls visit for each delivery that went back to the queue. It is for use after Serve.
func (f *Feed) Unsettled(visit func(*amqp.Delivery)) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, e := range f.ledger.entries {
		visit(e.delivery)
	}
}
