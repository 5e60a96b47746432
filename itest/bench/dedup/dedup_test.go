// Package dedup_test compares core/dedup with client-go's workqueue, which runs without metrics or a rate limiter.
// Keys are strings. The workqueue carries no values; the dedup queue carries an int with every key.
package dedup_test

import (
	"context"
	"fmt"
	"runtime"
	"sync"
	"testing"
	"time"

	"k8s.io/client-go/util/workqueue"

	"github.com/evenkeel/evenkeel/core/dedup"
	"github.com/evenkeel/evenkeel/itest/bench/internal/measure"
)

const rounds = 7

// queue is one side of a comparison.
type queue struct {
	add func(key string)
	// run handles keys until the queue is closed and empty.
	run   func(handle func(key string))
	close func()
	// settle returns once every add so far has been taken in.
	settle func()
}

type maker func(workers int, delay time.Duration) queue

func ours(workers int, delay time.Duration) queue {
	ctx := context.Background()
	q, err := dedup.New[string, int](dedup.Config{Workers: workers, Quiet: delay})
	must(err)
	return queue{
		add: func(key string) { must(q.Add(ctx, key, 1)) },
		run: func(handle func(string)) {
			must(q.Run(ctx, func(_ context.Context, key string, _ int) error { handle(key); return nil }))
		},
		close:  q.Close,
		settle: func() {},
	}
}

func theirs(workers int, delay time.Duration) queue {
	plain := workqueue.NewTyped[string]()
	q := queue{add: plain.Add, close: plain.ShutDown, settle: func() {}}
	q.run = func(handle func(string)) {
		together(workers, func(int) {
			for key, closed := plain.Get(); !closed; key, closed = plain.Get() {
				handle(key)
				plain.Done(key)
			}
		})
	}
	if delay > 0 {
		delaying := workqueue.NewTypedDelayingQueueWithConfig(workqueue.TypedDelayingQueueConfig[string]{Queue: plain})
		q.add = func(key string) { delaying.AddAfter(key, delay) }
		q.close = delaying.ShutDown
		// AddAfter returns with up to 1,000 adds in a channel. Timings leave those out, in the workqueue's favour.
		q.settle = func() { time.Sleep(50 * time.Millisecond) }
	}
	return q
}

func must(err error) {
	if err != nil {
		panic(err)
	}
}

func together(n int, f func(i int)) {
	var wg sync.WaitGroup
	for i := range n {
		wg.Go(func() { f(i) })
	}
	wg.Wait()
}

// start runs q's workers. The result closes q and waits for them.
func (q queue) start(handle func(string)) (finish func()) {
	var wg sync.WaitGroup
	wg.Go(func() { q.run(handle) })
	return func() { q.close(); wg.Wait() }
}

func ignore(string) {}

func makeKeys(n int) []string {
	keys := make([]string, n)
	for i := range keys {
		keys[i] = fmt.Sprintf("namespace/app-%07d", i)
	}
	return keys
}

func nanosEach(ops int, f func()) float64 {
	start := time.Now()
	f()
	return float64(time.Since(start)) / float64(ops)
}

func compare(b *testing.B, unit string, rounds int, figure func(maker) float64) {
	measure.Costs(b, unit, rounds,
		measure.Contender{Name: "evenkeel", Run: func() float64 { return figure(ours) }},
		measure.Contender{Name: "workqueue", Run: func() float64 { return figure(theirs) }})
}

// cycle keeps `pending` keys in q and has it handle ops of them, each handler call adding one more. No add is merged and
// no goroutine waits, so this is the whole cost of taking one key through the queue. warm is called a fifth of the way in.
func cycle(q queue, keys []string, pending, ops int, warm func()) {
	for _, key := range keys[:pending] {
		q.add(key)
	}
	added := pending
	q.run(func(string) {
		switch added {
		case ops:
			q.close()
			return
		case ops / 5:
			warm()
		}
		q.add(keys[added%len(keys)])
		added++
	})
}

// BenchmarkAddAndHandle has a target of 1.5x.
func BenchmarkAddAndHandle(b *testing.B) {
	const ops = 500_000
	keys := makeKeys(1 << 17)
	for _, pending := range []int{1, 1000, 65536} {
		b.Run(fmt.Sprintf("pending=%d", pending), func(b *testing.B) {
			compare(b, "ns/key", rounds, func(newQueue maker) float64 {
				return nanosEach(ops, func() { cycle(newQueue(1, 0), keys, pending, ops, func() {}) })
			})
		})
	}
}

// BenchmarkContended has 4 producers and 2 workers, and a target of 2x. The time includes handling the last key.
func BenchmarkContended(b *testing.B) {
	const producers, each = 4, 1 << 17
	for _, distinct := range []int{1024, 65536, producers * each} {
		keys := makeKeys(distinct)
		b.Run(fmt.Sprintf("keys=%d", distinct), func(b *testing.B) {
			compare(b, "ns/add", rounds, func(newQueue maker) float64 {
				q := newQueue(2, 0)
				finish := q.start(ignore)
				return nanosEach(producers*each, func() {
					together(producers, func(p int) {
						for i := range each {
							q.add(keys[(p*distinct/producers+i)%distinct])
						}
					})
					finish()
				})
			})
		})
	}
}

// addAll times ops adds, going round keys, with a worker waiting if there is a delay.
func addAll(newQueue maker, delay time.Duration, keys []string, ops int) float64 {
	q := newQueue(1, delay)
	if delay > 0 {
		defer q.start(ignore)()
	}
	return nanosEach(ops, func() {
		for i := range ops {
			q.add(keys[i%len(keys)])
		}
	})
}

// BenchmarkRepeatedAdd adds keys that are pending. The target is 1x.
func BenchmarkRepeatedAdd(b *testing.B) {
	for _, distinct := range []int{1, 1000, 65536} {
		keys := makeKeys(distinct)
		b.Run(fmt.Sprintf("keys=%d", distinct), func(b *testing.B) {
			compare(b, "ns/add", rounds, func(newQueue maker) float64 { return addAll(newQueue, 0, keys, 2_000_000) })
		})
	}
}

// BenchmarkDelayedAdd compares Add under Quiet with AddAfter. The target is 3x. "map" is the limit for any queue on Go's
// map: a lock, the time, and one store.
func BenchmarkDelayedAdd(b *testing.B) {
	const ops = 1_000_000
	for _, c := range []struct {
		name string
		keys []string
	}{{"waiting", makeKeys(1000)}, {"new", makeKeys(ops)}} {
		b.Run(c.name, func(b *testing.B) {
			side := func(name string, newQueue maker) measure.Contender {
				return measure.Contender{Name: name, Run: func() float64 { return addAll(newQueue, time.Hour, c.keys, ops) }}
			}
			measure.Costs(b, "ns/add", 3, side("evenkeel", ours), side("workqueue", theirs), side("map", bareMap))
		})
	}
}

func bareMap(int, time.Duration) queue {
	var mu sync.Mutex
	epoch, changed := time.Now(), map[string]time.Duration{}
	add := func(key string) {
		mu.Lock()
		changed[key] = time.Since(epoch)
		mu.Unlock()
	}
	return queue{add: add, run: func(func(string)) {}, close: func() {}}
}

func memory() (stats runtime.MemStats) {
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return stats
}

// BenchmarkAllocations counts allocations in steady state. The target is none.
func BenchmarkAllocations(b *testing.B) {
	const ops = 1_000_000
	keys := makeKeys(1 << 17)
	for name, newQueue := range map[string]maker{"evenkeel": ours, "workqueue": theirs} {
		var before uint64
		cycle(newQueue(1, 0), keys, 1000, ops, func() { before = memory().Mallocs })
		b.ReportMetric(float64(memory().Mallocs-before)/(ops*4/5), name+"-allocs/key")
	}
	b.ReportMetric(0, "ns/op")
}

// BenchmarkMemory measures the heap at a million delayed keys, without the keys' text. The target is 1x.
func BenchmarkMemory(b *testing.B) {
	keys := makeKeys(1_000_000)
	compare(b, "B/key", 3, func(newQueue maker) float64 {
		before := memory().HeapAlloc
		q := newQueue(1, time.Hour)
		for _, key := range keys {
			q.add(key)
		}
		q.settle()
		grown := float64(memory().HeapAlloc) - float64(before)
		q.close()
		q.settle() // lets the delaying queue's goroutine drop its heap before the next round
		return grown / float64(len(keys))
	})
}
