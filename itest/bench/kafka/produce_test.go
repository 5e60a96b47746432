//go:build containers

package kafka_test

import (
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/evenkeel/evenkeel/itest/bench/internal/measure"
	"github.com/evenkeel/evenkeel/itest/bench/internal/peer"
	"github.com/evenkeel/evenkeel/orderly"
)

// sender opens a client with acks=all and no compression. finish returns once all that was sent is stored.
type sender func(b *testing.B, async bool) (send func(orderly.Message) error, finish func())

func evenkeelSender(b *testing.B, async bool) (func(orderly.Message) error, func()) {
	producer, closeIt := newProducer(b)
	ctx := b.Context()
	if async {
		return func(m orderly.Message) error { return producer.SendAsync(ctx, m, nil) }, closeIt
	}
	return func(m orderly.Message) error { return producer.Send(ctx, m) }, closeIt
}

func franzSender(linger time.Duration) sender {
	return func(b *testing.B, async bool) (func(orderly.Message) error, func()) {
		s, err := peer.Kafka{Brokers: cluster.Addrs()}.Sender(b.Context(), kgo.NoCompression(), linger)
		must(b, err)
		finish := func() { must(b, s.Close()) }
		if async {
			return s.Async, finish
		}
		return s.Blocking, finish
	}
}

// load is a way of sending. One goroutine sends asynchronously, and more send and wait.
type load struct {
	goroutines, messages, size int
	// shared, if set, takes every round in place of a new topic each, and is left for the caller to check.
	shared *backlog
}

// rate returns the messages stored per second, and then reads them back to check them.
func (ld load) rate(b *testing.B, open sender) float64 {
	l := ld.shared
	if l == nil {
		l = newBacklog(newTopic(b, partitions), keys)
		defer l.drain(b, evenkeel)
	}
	each := ld.messages / ld.goroutines
	l.messages += each * ld.goroutines
	errs := make([]error, ld.goroutines)
	began := time.Now()
	send, finish := open(b, ld.goroutines == 1)
	var senders sync.WaitGroup
	for g := range ld.goroutines {
		senders.Go(func() {
			own := keyCount / ld.goroutines // a key has one sender, or it would have no order
			for i := 0; i < each && errs[g] == nil; i++ {
				errs[g] = send(l.next(g*own+i%own, ld.size))
			}
		})
	}
	senders.Wait()
	finish()
	took := time.Since(began)
	must(b, errors.Join(errs...))
	return float64(each*ld.goroutines) / took.Seconds()
}

// compare gives franz-go each of the lingers. Its first round warms the broker up.
func (ld load) compare(b *testing.B, lingers ...time.Duration) {
	ld.rate(b, evenkeelSender)
	contender := func(name string, open sender) measure.Contender {
		return measure.Contender{Name: name, Run: func() float64 { return ld.rate(b, open) }}
	}
	var peers []measure.Contender
	for _, linger := range lingers {
		peers = append(peers, contender(fmt.Sprint("franz-", linger), franzSender(linger)))
	}
	measure.Rates(b, "msg/s", rounds, contender("evenkeel", evenkeelSender), peers...)
}

func BenchmarkProduceBlocking(b *testing.B) {
	load{goroutines: 64, messages: 50_000, size: valueSize}.compare(b, 0, time.Millisecond)
}

func BenchmarkProduceAsync(b *testing.B) {
	load{goroutines: 1, messages: 1_000_000, size: valueSize}.compare(b, 0, 10*time.Millisecond)
}

// BenchmarkProduceWide sends to 1,000 partitions, all of which have been written to before.
func BenchmarkProduceWide(b *testing.B) {
	l := newBacklog(newTopic(b, 1000), keys)
	b.Run("async", func(b *testing.B) {
		load{goroutines: 1, messages: 500_000, size: valueSize, shared: l}.compare(b, 0, 10*time.Millisecond)
	})
	b.Run("blocking", func(b *testing.B) { load{goroutines: 64, messages: 20_000, size: valueSize, shared: l}.compare(b, 0) })
	l.drain(b, evenkeel)
}
