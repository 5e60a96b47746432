//go:build containers

package rabbit_test

import (
	"context"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"golang.org/x/sync/errgroup"

	"github.com/evenkeel/evenkeel/adapters/rabbit"
	"github.com/evenkeel/evenkeel/itest/bench/internal/measure"
)

// workload is some messages for some workers, each with a connection of its own. A lone worker finds a backlog; a
// fleet is subscribed before a burst arrives.
type workload struct {
	name     string
	messages int
	// workers are told how many messages were handled so far.
	workers []func(handled int64)
	// limit cuts a run short. A lone worker's rate is then what it has reached. A fleet is counted as if it had
	// finished, which flatters it.
	limit time.Duration
}

func takes(d time.Duration) func(int64) { return func(int64) { time.Sleep(d) } }

// changing is slow, then 50 times as fast, then slow again.
func changing(handled int64) {
	const slow = 2500 * time.Microsecond
	if handled < 60 || handled >= 4060 {
		time.Sleep(slow)
		return
	}
	for began := time.Now(); time.Since(began) < slow/50; { // too short for Sleep
	}
}

var workloads = []workload{
	{"no-op", 20_000, []func(int64){func(int64) {}}, time.Second},
	{"1ms", 400, []func(int64){takes(time.Millisecond)}, 700 * time.Millisecond},
	{"fleet", 1500, []func(int64){takes(50 * time.Millisecond), takes(time.Millisecond), takes(time.Millisecond), takes(time.Millisecond)}, 2300 * time.Millisecond},
	{"changing", 4120, []func(int64){changing}, time.Second},
}

type consumeFunc func(ctx context.Context, url, queue string, handle func(amqp.Delivery)) error

func adaptive(ctx context.Context, url, queue string, handle func(amqp.Delivery)) error {
	conn, err := amqp.Dial(url)
	if err != nil {
		return err
	}
	defer conn.Close()
	return rabbit.Consume(ctx, conn, queue, func(_ context.Context, d amqp.Delivery) error {
		handle(d)
		return nil
	})
}

// BenchmarkPrefetch compares the one-line drop-in with stock amqp091 at five fixed windows. Targets: x-best is at
// least 0.85 everywhere, and each x-fixedN is at least 2 somewhere.
func BenchmarkPrefetch(b *testing.B) {
	onBothLinks(b, func(b *testing.B, url string) {
		for _, w := range workloads {
			b.Run(w.name, func(b *testing.B) {
				contender := func(name string, consume consumeFunc) measure.Contender {
					return measure.Contender{Name: name, Run: func() float64 { return w.rate(b, url, consume) }}
				}
				var fixed []measure.Contender
				for _, prefetch := range []int{1, 10, 100, 250, 1000} {
					fixed = append(fixed, contender("fixed"+strconv.Itoa(prefetch), func(ctx context.Context, url, queue string, handle func(amqp.Delivery)) error {
						return stockLoop(ctx, url, queue, prefetch, handle)
					}))
				}
				rates := measure.Rates(b, "msg/s", rounds, contender("adaptive", adaptive), fixed...)
				b.ReportMetric(rates[0]/slices.Max(rates[1:]), "x-best")
			})
		}
	})
}

// rate times from the first call of a handler to the return of the last, so ramping up counts and connecting does not.
func (w workload) rate(b *testing.B, url string, consume consumeFunc) float64 {
	conn, ch := open(b, broker.URL())
	defer conn.Close()
	name := unique()
	queue, err := ch.QueueDeclare(name, true, false, false, false, amqp.Table{amqp.QueueTypeArg: *queueType})
	check(b, err)
	defer func() {
		_, err := ch.QueueDelete(name, false, false, false)
		check(b, err)
	}()
	fleet := len(w.workers) > 1
	if !fleet {
		fill(b, ch, name, w.messages)
	}

	ctx, stop := context.WithCancel(b.Context())
	defer stop()
	group, ctx := errgroup.WithContext(ctx)
	var began time.Time
	var handled atomic.Int64
	var rate float64
	finish := sync.OnceFunc(func() {
		if rate = float64(handled.Load()); fleet {
			rate = float64(w.messages)
		}
		rate /= time.Since(began).Seconds()
		stop()
	})
	var limit *time.Timer
	begin := sync.OnceFunc(func() { began = time.Now(); limit = time.AfterFunc(w.limit, finish) })
	for _, work := range w.workers {
		group.Go(func() error {
			return consume(ctx, url, name, func(amqp.Delivery) {
				begin()
				work(handled.Load())
				if handled.Add(1) == int64(w.messages) {
					finish()
				}
			})
		})
	}
	if fleet {
		for queue.Consumers < len(w.workers) && ctx.Err() == nil {
			time.Sleep(5 * time.Millisecond)
			queue, err = ch.QueueDeclarePassive(name, true, false, false, false, nil)
			check(b, err)
		}
		fill(b, ch, name, w.messages)
	}
	check(b, group.Wait())
	limit.Stop()
	return rate
}

func fill(b *testing.B, ch *amqp.Channel, queue string, messages int) {
	check(b, ch.Confirm(false))
	msg := amqp.Publishing{DeliveryMode: amqp.Persistent, Body: make([]byte, valueBytes)}
	confirms := make([]*amqp.DeferredConfirmation, messages)
	for i := range confirms {
		var err error
		confirms[i], err = ch.PublishWithDeferredConfirm("", queue, false, false, msg)
		check(b, err)
	}
	for _, c := range confirms {
		if !c.Wait() {
			b.Fatal("a message was not confirmed")
		}
	}
}
