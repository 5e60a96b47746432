package rabbit

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"strconv"
	"strings"
	"sync"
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
)

// ErrDeliveryLimit says that a work queue stopped because a message had used up three quarters of its quorum queue's
// delivery limit. Each closing of the channel uses up one delivery of every message that is held, and past the limit
// the broker drops a message unless the queue has a dead-letter exchange. The message is still in the queue, unless
// crashes or restarts had used up the rest; the error's text then says so.
var ErrDeliveryLimit = errors.New("a message is close to the queue's delivery limit")

// limitGuard keeps a work queue from using up a delivery limit unnoticed.
type limitGuard struct {
	queue string
	log   *slog.Logger
	limit int64 // negative for none
	// settled says that there is nothing more to ask the broker. assumed says that it would not tell.
	settled, assumed bool

	warn        rate.Sometimes
	warnAssumed sync.Once
}

func newLimitGuard(cfg WorkQueueConfig, log *slog.Logger) *limitGuard {
	g := &limitGuard{queue: cfg.Queue, log: log, limit: int64(cfg.DeliveryLimit), settled: true, warn: rate.Sometimes{Interval: time.Minute}}
	switch {
	case cfg.DeliveryLimit != 0:
	case cfg.Declare != "":
		g.limit = -1
	default:
		g.limit, g.settled = brokerDeliveryLimit, false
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
	n := returns(d)
	if n > 0 && g.assumed {
		g.warnAssumed.Do(func() {
			g.log.Warn("rabbit: the queue's delivery limit cannot be read; set WorkQueueConfig.DeliveryLimit if it is not the default", "assumed", g.limit)
		})
	}
	if n > 0 && g.near(n) {
		g.warn.Do(func() {
			g.log.Error("rabbit: a message keeps coming back, and the broker drops it at the delivery limit", "returns", n, "limit", g.limit)
		})
	}
}

// check looks at what a subscription gave back when it ended, and returns a final error if more would be a risk.
func (g *limitGuard) check(f *feed.Feed, stopped bool) error {
	var most int64
	f.Unsettled(func(d *amqp.Delivery) { most = max(most, returns(d)+1) })
	// Every stop gives back what was prefetched.
	if most == 0 || most == 1 && stopped || !g.near(most) {
		return nil
	}
	fate := "it is still in the queue"
	if most > g.limit {
		fate = "the broker has now dropped or dead-lettered it"
	}
	return link.Final(fmt.Errorf("%w: queue %q has had it back %d times, and its delivery limit is %d; %s. Mend the handler, set ConsumerConfig.MaxAttempts, or raise the limit",
		ErrDeliveryLimit, g.queue, most, g.limit, fate))
}

// learn asks for the queue's x-delivery-limit, unless that is settled. Each refusal to declare the queue again gives
// away one of its arguments.
func (g *limitGuard) learn(ctx context.Context, conn *link.Conn) error {
	args := amqp.Table{amqp.QueueTypeArg: string(Quorum)}
	for !g.settled {
		attempt := maps.Clone(args)
		err := conn.Try(ctx, func(ch *amqp.Channel) error {
			// A queue that is missing must not be made.
			if _, err := ch.QueueDeclarePassive(g.queue, true, false, false, false, nil); err != nil {
				return err
			}
			_, err := ch.QueueDeclare(g.queue, true, false, false, false, attempt)
			return err
		})
		have, ok := link.Mismatch(err)
		number, notNumber := strconv.ParseInt(have.Value, 10, 64)
		switch code := link.Code(err); {
		case err == nil:
			g.settled = true
		case code == amqp.ResourceLocked, ok && (have.Name == amqp.QueueTypeArg || !strings.HasPrefix(have.Name, "x-")):
			g.limit, g.settled = -1, true // exclusive, transient or of another type, so no quorum queue
		case code != amqp.AccessRefused && code != amqp.PreconditionFailed:
			return err
		case !ok || args[have.Name] != nil:
			g.settled, g.assumed = true, true
		case have.Name == argDeliveryLimit && notNumber == nil:
			g.limit, g.settled = number, true
		case have.Type == "bool":
			args[have.Name] = have.Value == "true"
		case have.Type == "longstr":
			args[have.Name] = have.Value
		default:
			args[have.Name] = number
		}
	}
	return nil
}
