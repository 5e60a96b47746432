//go:build containers

// Package wide_test times each way of sending and consuming on each broker, beside the best peer, on inputs far from
// those that it was tuned on. A row is BROKER/INPUT/CALL, so -bench Kafka/1-MB/async runs one. Target, as x-peer: 0.8.
package wide_test

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"io"
	"log/slog"
	"testing"
	"time"

	"github.com/evenkeel/evenkeel/itest/bench/internal/measure"
	"github.com/evenkeel/evenkeel/itest/bench/internal/peer"
	"github.com/evenkeel/evenkeel/itest/bench/internal/traffic"
	"github.com/evenkeel/evenkeel/orderly"
)

var (
	rounds   = flag.Int("rounds", 3, "rounds of each comparison")
	window   = flag.Duration("window", 400*time.Millisecond, "the longest that a round sends; it consumes for three times as long")
	onlyOurs = flag.Bool("ours", false, "leave the peers out, as for a profile")
)

const (
	blockingSenders = 64
	// These are the defaults of ConsumeBatches.
	batchWorkers, batchSize = 8, 500
)

// shape is an input. Its zero fields are standard: 10,000 keys, 100 bytes, 4 queues, 256 workers, a no-op handler.
type shape struct {
	name                        string
	keys, size, queues, workers int
	work                        time.Duration
	compressed, quorum          bool
}

var (
	standard   = shape{name: "standard"}
	compressed = shape{name: "compressed", size: 5000, compressed: true}
	// Thousands of queues slow a broker down for good, so they come last.
	common = []shape{
		standard, {name: "1-key", keys: 1}, {name: "2M-keys", keys: 2_000_000},
		{name: "10-B", size: 10}, {name: "1-MB", size: 1_000_000},
		{name: "4096-workers", workers: 4096, work: 20 * time.Millisecond},
		{name: "1-queue", queues: 1},
	}
	queues1000 = shape{name: "1000-queues", queues: 1000, keys: 100_000}
	queues5000 = shape{name: "5000-queues", queues: 5000, keys: 100_000}
)

func (s shape) withDefaults() shape {
	s.keys, s.size, s.queues, s.workers = cmp.Or(s.keys, 10_000), cmp.Or(s.size, 100), cmp.Or(s.queues, 4), cmp.Or(s.workers, 256)
	return s
}

// messages is how many a round has, on a broker that takes most of the standard size in a round's time.
func (s shape) messages(most int) int { return min(most, 300_000_000/s.size) }

type (
	openSender func() (peer.Sender, error)
	consumer   func(context.Context, *traffic.Run) error
)

type source interface {
	orderly.Source
	io.Closer
}

// topic is one shape on one broker, with both sides' clients.
type topic struct {
	shape
	*traffic.Backlog

	// fill is called before each round of consuming.
	fill            func(*testing.B)
	source          func(*traffic.Run) (source, error)
	single, batches consumer // the peers of Consume and ConsumeBatches
	// consumeRounds, if set, is fewer than the flag's.
	consumeRounds int

	// sink is nil if the shape cannot be sent.
	sink func() (traffic.Sink, error)
	// sender is the peer of SendAsync or of Send.
	sender func(blocking bool) (peer.Sender, error)
	// mostSent bounds a round of sending, and empty, if set, is called before each.
	mostSent int
	empty    func(*testing.B)
}

func newTopic(s shape) *topic {
	s = s.withDefaults()
	return &topic{shape: s, Backlog: traffic.New(peer.NewName(), s.keys, s.size)}
}

func TestMain(m *testing.M) {
	slog.SetLogLoggerLevel(slog.LevelWarn)
	m.Run()
}

func must(b *testing.B, err error) {
	if b.Helper(); err != nil {
		b.Fatal(err)
	}
}

func compare(b *testing.B, rounds int, ours, theirs func() measure.Result) {
	// Stock clients leave goroutines behind, which would otherwise count against the next round.
	growth := func(run func() measure.Result) func() measure.Result {
		return func() measure.Result {
			r := run()
			r.PeakBytes, r.Calls = r.PeakBytes-r.StartBytes, 0
			return r
		}
	}
	sides := []measure.Side{{Name: "evenkeel", Run: growth(ours)}, {Name: "peer", Run: growth(theirs)}}
	if *onlyOurs {
		sides = sides[:1]
	}
	measure.Compare(b, rounds, sides...)
}

// rows consumes first, so that what a reader finds does not depend on who has sent how much.
func (t *topic) rows(b *testing.B) {
	t.consumeRow(b, "Consume", t.consume(t.source), t.single)
	if t.work > 0 {
		return
	}
	t.consumeRow(b, "batches", func(ctx context.Context, r *traffic.Run) error {
		source, err := t.source(r)
		if err != nil {
			return err
		}
		return errors.Join(orderly.ConsumeBatches(ctx, source, r.HandleBatch, orderly.ConsumerConfig{}), source.Close())
	}, t.batches)
	if t.sink != nil {
		t.sendRow(b, "async", 0)
		t.sendRow(b, "blocking", blockingSenders)
	}
}

func (t *topic) consume(open func(*traffic.Run) (source, error)) consumer {
	return func(ctx context.Context, r *traffic.Run) error {
		source, err := open(r)
		if err != nil {
			return err
		}
		return errors.Join(orderly.Consume(ctx, source, r.Handle, orderly.ConsumerConfig{Workers: t.workers}), source.Close())
	}
}

func (t *topic) drain(b *testing.B, consume consumer) measure.Result {
	t.fill(b)
	return t.DrainFor(b, 3**window, func([]byte) { time.Sleep(t.work) }, consume)
}

func (t *topic) consumeRow(b *testing.B, name string, ours, theirs consumer) {
	b.Run(name, func(b *testing.B) {
		compare(b, cmp.Or(t.consumeRounds, *rounds),
			func() measure.Result { return t.drain(b, ours) }, func() measure.Result { return t.drain(b, theirs) })
	})
}

func (t *topic) producer(b *testing.B) openSender {
	return func() (peer.Sender, error) {
		sink, err := t.sink()
		if err != nil {
			return peer.Sender{}, err
		}
		return traffic.Producer(b.Context(), sink)
	}
}

func (t *topic) send(b *testing.B, blocking int, open openSender) measure.Result {
	if t.empty != nil {
		t.empty(b)
	}
	return t.Send(b, traffic.Load{Blocking: blocking, Messages: t.mostSent, For: *window}, open)
}

func (t *topic) sendRow(b *testing.B, name string, blocking int) {
	b.Run(name, func(b *testing.B) {
		t.fill(b) // a queue's first writes are the broker's slowest
		compare(b, *rounds,
			func() measure.Result { return t.send(b, blocking, t.producer(b)) },
			func() measure.Result {
				return t.send(b, blocking, func() (peer.Sender, error) { return t.sender(blocking > 0) })
			})
	})
}

// fillOnce is the fill of a broker that keeps what has been read.
func (t *topic) fillOnce(messages int, open func(*testing.B) openSender) func(*testing.B) {
	filled := false
	return func(b *testing.B) {
		if !filled {
			t.Send(b, traffic.Load{Messages: messages}, open(b))
		}
		filled = true
	}
}

// runShapes first gives the broker's compiler something to work on.
func runShapes(b *testing.B, create func(*testing.B, shape) *topic, shapes ...shape) {
	t := create(b, standard)
	t.drain(b, t.consume(t.source))
	for range 3 {
		t.send(b, blockingSenders, t.producer(b))
	}
	for _, s := range shapes {
		b.Run(s.name, func(b *testing.B) { create(b, s).rows(b) })
	}
}
