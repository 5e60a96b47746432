//go:build containers

package rabbit_test

import (
	"context"
	"encoding/binary"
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
	"github.com/evenkeel/evenkeel/itest/bench/internal/peer"
)

const (
	ms = time.Millisecond
	// A lone worker is timed for runFor. A fleet that is not done after fleetLimit is counted as if it were, which
	// flatters it.
	runFor, fleetLimit = 5 * time.Second, 8 * time.Second
)

// worker does the job with the given number.
type worker func(job uint64)

// workload is some jobs for some workers, each with a connection of its own. A lone worker finds a backlog; a fleet is
// subscribed before a burst arrives.
type workload struct {
	name    string
	jobs    int
	workers []worker
	fixed   []int // the windows to compare with
}

func takes(d time.Duration) worker { return func(uint64) { time.Sleep(d) } }

// mostly takes usual, and long for every nth job.
func mostly(usual time.Duration, nth uint64, long time.Duration) worker {
	return func(job uint64) {
		if job%nth == nth/2 {
			time.Sleep(long)
		} else {
			time.Sleep(usual)
		}
	}
}

// changing is slow, then 50 times as fast, and so on in turn.
func changing(job uint64) {
	const slow = 2500 * time.Microsecond
	if job%2500 < 500 {
		time.Sleep(slow)
		return
	}
	for began := time.Now(); time.Since(began) < slow/50; { // too short for Sleep
	}
}

// These leave the processors mostly idle, so their contenders run at the same time.
var workloads = []workload{
	{"1ms", 5000, []worker{takes(ms)}, []int{10, 100, 1000}},
	{"mixed", 4000, []worker{mostly(ms, 600, 700*ms)}, []int{10, 100, 1000}},
	{"changing", 12_000, []worker{changing}, []int{100, 1000}},
	{"fleet", 7500, []worker{takes(50 * ms), takes(2 * ms), takes(2 * ms), takes(2 * ms)}, []int{3, 10, 30}},
	{"mixed-fleet", 1000, slices.Repeat([]worker{mostly(10*ms, 100, time.Second)}, 4), []int{1, 3, 10}},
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

func fixed(prefetch int) consumeFunc {
	return func(ctx context.Context, url, queue string, handle func(amqp.Delivery)) error {
		return peer.RabbitLoop(ctx, url, queue, prefetch, handle)
	}
}

func numbered(job int) amqp.Publishing {
	return amqp.Publishing{Body: binary.BigEndian.AppendUint64(make([]byte, 0, valueBytes), uint64(job))[:valueBytes]}
}

// BenchmarkPrefetch compares the one-line drop-in with stock amqp091 at fixed windows. Target: x-best is at least 0.9.
func BenchmarkPrefetch(b *testing.B) {
	inEachSetting(b, func(b *testing.B, in setting) {
		for _, w := range workloads {
			b.Run(w.name, func(b *testing.B) {
				names, consumers := []string{"adaptive"}, []consumeFunc{adaptive}
				for _, prefetch := range w.fixed {
					names, consumers = append(names, "fixed"+strconv.Itoa(prefetch)), append(consumers, fixed(prefetch))
				}
				figures := make([][]float64, len(names))
				for range *rounds {
					for i, rate := range w.rates(b, in, consumers...) {
						figures[i] = append(figures[i], rate)
					}
				}
				medians := make([]float64, len(names))
				for i, name := range names {
					medians[i] = slices.Sorted(slices.Values(figures[i]))[*rounds/2]
					b.ReportMetric(medians[i], name+"-msg/s")
				}
				b.ReportMetric(medians[0]/slices.Max(medians[1:]), "x-best")
				b.ReportMetric(0, "ns/op")
			})
		}
		b.Run("no-op", func(b *testing.B) {
			w := workload{jobs: 350_000, workers: []worker{func(uint64) {}}}
			measure.Rates(b, "msg/s", *rounds,
				measure.Contender{Name: "adaptive", Run: func() float64 { return w.rates(b, in, adaptive)[0] }},
				measure.Contender{Name: "fixed2000", Run: func() float64 { return w.rates(b, in, fixed(2000))[0] }},
			)
		})
	})
}

// rates runs the contenders at once, each on a queue of its own. It times from the first call of a handler, so ramping
// up counts and connecting does not.
func (w workload) rates(b *testing.B, in setting, consumers ...consumeFunc) []float64 {
	fleet, limit := len(w.workers) > 1, runFor
	queues, rates := make([]*queue, len(consumers)), make([]float64, len(consumers))
	for i := range queues {
		queues[i] = newQueue(b, in)
		defer queues[i].remove()
		if !fleet {
			queues[i].fill(w.jobs, numbered)
		}
	}
	if fleet {
		limit = fleetLimit
	}
	group, ctx := errgroup.WithContext(b.Context())
	for i, consume := range consumers {
		ctx, stop := context.WithCancel(ctx)
		defer stop()
		var began time.Time
		var handled atomic.Int64
		finish := sync.OnceFunc(func() {
			if rates[i] = float64(handled.Load()); fleet {
				rates[i] = float64(w.jobs)
			}
			rates[i] /= time.Since(began).Seconds()
			stop()
		})
		begin := sync.OnceFunc(func() { began = time.Now(); time.AfterFunc(limit, finish) })
		for _, work := range w.workers {
			group.Go(func() error {
				return consume(ctx, in.url, queues[i].name, func(d amqp.Delivery) {
					begin()
					if work(binary.BigEndian.Uint64(d.Body)); handled.Add(1) == int64(w.jobs) {
						finish()
					}
				})
			})
		}
		if fleet {
			group.Go(func() error {
				queues[i].awaitConsumers(ctx, len(w.workers))
				queues[i].fill(w.jobs, numbered)
				return nil
			})
		}
	}
	check(b, group.Wait())
	return rates
}

// BenchmarkWaitBehindLongJobs sends bursts of 10 ms jobs, and a 5 s one every few seconds, to four consumers of which
// some are always free. Target: no job waits more than about a second.
func BenchmarkWaitBehindLongJobs(b *testing.B) {
	const bursts, burst = 25, 20
	work := mostly(10*ms, 250, 5*time.Second)
	longestWait := func(b *testing.B, in setting, consume consumeFunc) time.Duration {
		q := newQueue(b, in)
		defer q.remove()
		ctx, stop := context.WithCancel(b.Context())
		defer stop()
		group, ctx := errgroup.WithContext(ctx)
		sent, waits := make([]atomic.Int64, bursts), make([]time.Duration, bursts*burst)
		var begun atomic.Int64
		for range 4 {
			group.Go(func() error {
				return consume(ctx, in.url, q.name, func(d amqp.Delivery) {
					job := binary.BigEndian.Uint64(d.Body)
					if waits[job] = time.Since(time.Unix(0, sent[job/burst].Load())); begun.Add(1) == bursts*burst {
						stop()
					}
					work(job)
				})
			})
		}
		q.awaitConsumers(ctx, 4)
		for i := range bursts {
			sent[i].Store(time.Now().UnixNano())
			q.fill(burst, func(j int) amqp.Publishing { return numbered(i*burst + j) })
			time.Sleep(200 * ms)
		}
		check(b, group.Wait())
		return slices.Max(waits)
	}
	inEachSetting(b, func(b *testing.B, in setting) {
		contenders := []consumeFunc{adaptive, fixed(1), fixed(10)}
		waits := make([]time.Duration, len(contenders))
		var all sync.WaitGroup
		for i, consume := range contenders {
			all.Go(func() { waits[i] = longestWait(b, in, consume) })
		}
		all.Wait()
		for i, name := range []string{"adaptive", "fixed1", "fixed10"} {
			b.ReportMetric(waits[i].Seconds(), name+"-longest-s")
		}
		b.ReportMetric(0, "ns/op")
	})
}
