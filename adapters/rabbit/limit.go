package rabbit

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"strconv"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"golang.org/x/time/rate"

	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/feed"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/link"
)

const (
	argDeliveryLimit = "x-delivery-limit"
	// headerReturns is how often a quorum queue has had a message back. Later brokers also set headerAcquired.
	headerReturns, headerAcquired = "x-delivery-count", "x-acquired-count"

	brokerDeliveryLimit = 20
	askLimitTimeout     = 5 * time.Second
)

// ErrDeliveryLimit says that a work queue stopped because a message had used up three quarters of its quorum queue's
// delivery limit. Each closing of the channel uses up one delivery of every message that is held, and past the limit
// the broker drops a message unless the queue has a dead-letter exchange. The message is still in the queue.
var ErrDeliveryLimit = errors.New("a message is close to the queue's delivery limit")

// limitGuard keeps a work queue from using up a delivery limit unnoticed.
type limitGuard struct {
	queue string
	log   *slog.Logger
	limit int64 // negative for none
	known bool  // limit is more than the broker's default, taken on trust
	warn  rate.Sometimes
	most  int64 // the most returns of any message that the last subscription gave back
}

func newLimitGuard(cfg WorkQueueConfig, log *slog.Logger) *limitGuard {
	g := &limitGuard{queue: cfg.Queue, log: log, limit: int64(cfg.DeliveryLimit), known: true, warn: rate.Sometimes{Interval: time.Minute}}
	switch {
	case cfg.DeliveryLimit != 0:
	case cfg.Declare != "":
		g.limit = -1
	default:
		g.limit, g.known = brokerDeliveryLimit, false
	}
	return g
}

// returns is how often the message went back to its queue before this delivery. It is zero on a classic queue.
func returns(d *amqp.Delivery) int64 {
	if !d.Redelivered {
		return 0
	}
	digits, _ := text(d.Headers[headerReturns])
	n, _ := strconv.ParseInt(string(digits), 10, 64)
	return max(n, 0)
}

// near leaves a quarter of the limit for restarts, each of which costs a delivery before anything can be known.
func (g *limitGuard) near(returns int64) bool {
	return g.limit >= 0 && returns >= g.limit-max(g.limit/4, 1)
}

// watch reports what crashes have done to a message. It is handled all the same, since giving it back costs more.
func (g *limitGuard) watch(d *amqp.Delivery) {
	if n := returns(d); n > 0 && g.near(n) {
		g.warn.Do(func() {
			g.log.Error("rabbit: a message keeps coming back, and the broker drops it at the delivery limit", "returns", n, "limit", g.limit)
		})
	}
}

// note looks at what a subscription gave back when it ended, for the given reason.
func (g *limitGuard) note(f *feed.Feed, reason error) {
	g.most = 0
	f.Unsettled(func(d *amqp.Delivery) { g.most = max(g.most, returns(d)+1) })
	// A first return at a stop or a lost connection is routine, and may be on a classic queue.
	if g.most == 1 && !errors.Is(reason, feed.ErrAckTimeout) {
		g.most = 0
	}
}

// check returns a final error if another subscription would be a risk.
func (g *limitGuard) check(ctx context.Context, conn *link.Conn) error {
	if g.most == 0 {
		return nil
	}
	if !g.known && !conn.IsClosed() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), askLimitTimeout)
		defer cancel()
		g.ask(ctx, conn)
	}
	if !g.near(g.most) {
		return nil
	}
	return link.Final(fmt.Errorf("%w: queue %q has had it back %d times, and its delivery limit is %d; mend the handler, set ConsumerConfig.MaxAttempts, or raise the limit",
		ErrDeliveryLimit, g.queue, g.most, g.limit))
}

// ask learns the queue's x-delivery-limit. Each refusal to declare the queue again gives away one of its arguments.
// Without the configure permission nothing is learnt, and the broker's default stands.
func (g *limitGuard) ask(ctx context.Context, conn *link.Conn) {
	args := Quorum.arguments()
	delete(args, argDeliveryLimit)
	for {
		attempt := maps.Clone(args)
		err := conn.Try(ctx, func(ch *amqp.Channel) error {
			// A queue that was deleted must not come back.
			if _, err := ch.QueueDeclarePassive(g.queue, true, false, false, false, nil); err != nil {
				return err
			}
			_, err := ch.QueueDeclare(g.queue, true, false, false, false, attempt)
			return err
		})
		have, ok := link.Mismatch(err)
		number, notNumber := strconv.ParseInt(have.Value, 10, 64)
		switch {
		case !ok:
			code := link.Code(err)
			g.known = err == nil || code == amqp.AccessRefused || code == amqp.PreconditionFailed
			return
		case have.Name == argDeliveryLimit && notNumber == nil:
			g.limit, g.known = number, true
			return
		case args[have.Name] != nil:
			g.known = true // not a quorum queue
			return
		case have.Type == "bool":
			args[have.Name] = have.Value == "true"
		case have.Type == "longstr":
			args[have.Name] = have.Value
		default:
			args[have.Name] = number
		}
	}
}
