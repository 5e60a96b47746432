package traffic

import (
	"context"
	"errors"
	"io"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/evenkeel/evenkeel/itest/bench/internal/measure"
	"github.com/evenkeel/evenkeel/itest/bench/internal/peer"
	"github.com/evenkeel/evenkeel/orderly"
)

// Sink is an adapter's sink.
type Sink interface {
	orderly.Sink
	io.Closer
}

// Producer returns a Producer with default settings, which takes the sink over, in the shape of its peers.
func Producer(ctx context.Context, sink Sink) (peer.Sender, error) {
	p, err := orderly.NewProducer(sink, orderly.ProducerConfig{})
	var failure peer.FirstError
	note := failure.Note
	return peer.Sender{
		Async:    func(m orderly.Message) error { return p.SendAsync(ctx, m, note) },
		Blocking: func(m orderly.Message) error { return p.Send(ctx, m) },
		Close:    func() error { return errors.Join(p.Close(ctx), sink.Close(), failure.Err()) },
	}, err
}

// Load is a way of sending.
type Load struct {
	// Blocking is how many goroutines each wait for every send. With none, one sends asynchronously.
	Blocking int
	// Messages and For bound the sending, unless For is zero.
	Messages int
	For      time.Duration
}

// Send sends to the keys in turn. It is timed from after a first message, which connects, until all is stored and the
// sender is closed.
func (l *Backlog) Send(b *testing.B, load Load, open func() (peer.Sender, error)) (result measure.Result) {
	usage := measure.Using(func() {
		s, err := open()
		if err == nil {
			err = s.Blocking(l.Next(0))
		}
		if err != nil {
			b.Fatal(err)
		}
		// A key has one sender, or it would have no order.
		send, senders := s.Async, max(min(load.Blocking, len(l.sent)), 1)
		if load.Blocking > 0 {
			send = s.Blocking
		}
		var over atomic.Bool
		if load.For > 0 {
			time.AfterFunc(load.For, func() { over.Store(true) })
		}
		var sent atomic.Int64
		var group errgroup.Group
		began, cpu := time.Now(), measure.CPUTime()
		for g := range senders {
			group.Go(func() (err error) {
				own, i := len(l.sent)/senders, 0
				for ; i < max(load.Messages/senders, 1) && !over.Load() && err == nil; i++ {
					err = send(l.Next(g*own + i%own))
				}
				sent.Add(int64(i))
				return err
			})
		}
		if err := errors.Join(group.Wait(), s.Close()); err != nil {
			b.Fatal(err)
		}
		result.Messages, result.Seconds, result.CPU = float64(sent.Load()), time.Since(began).Seconds(), measure.CPUTime()-cpu
	})
	result.StartBytes, result.PeakBytes = usage.StartBytes, usage.PeakBytes
	return result
}
