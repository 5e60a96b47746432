package traffic

import (
	"context"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/apache/rocketmq-client-go/v2/primitive"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/itest/bench/internal/measure"
	"github.com/evenkeel/evenkeel/orderly"
)

// Work is what one call of a handler does. It gets the call's first value.
type Work func(value []byte)

// Run is one consumer's way through a backlog. Its methods are handlers for each client.
type Run struct {
	backlog *Backlog
	b       *testing.B
	do      Work
	limit   time.Duration
	stop    context.CancelFunc

	// handled has each key's last number. An ordercheck.Checker would cost more than a no-op consumer does.
	handled []atomic.Uint32
	awaited int64
	done    atomic.Int64
	// joined counts the messages that shared the call of an earlier one. Counting calls would slow a no-op consumer.
	joined atomic.Int64

	first, last sync.Once
	began       time.Time
	result      measure.Result
}

// Drain has consume handle the whole backlog. It is timed from the start of the first call to the end of the last
// awaited one, and consume must return once its context ends.
func (l *Backlog) Drain(b *testing.B, do Work, consume func(context.Context, *Run) error) measure.Result {
	return l.DrainFor(b, 0, do, consume)
}

// DrainFor is Drain that ends after limit at the latest, unless that is zero.
func (l *Backlog) DrainFor(b *testing.B, limit time.Duration, do Work, consume func(context.Context, *Run) error) measure.Result {
	ctx, stop := context.WithTimeout(b.Context(), 2*time.Minute)
	defer stop()
	r := &Run{backlog: l, b: b, do: do, limit: limit, stop: stop, handled: make([]atomic.Uint32, len(l.sent))}
	for key, last := range l.forgotten {
		if r.handled[key].Store(last); key >= int(l.Ignored) {
			r.awaited += int64(l.sent[key] - last)
		}
	}
	var err error
	usage := measure.Using(func() { err = consume(ctx, r) })
	r.last.Do(func() {}) // the result is now settled
	if err != nil || r.result.Seconds == 0 {
		b.Fatalf("handled %d of %d messages: %v", r.done.Load(), r.awaited, err)
	}
	r.result.StartBytes, r.result.PeakBytes = usage.StartBytes, usage.PeakBytes
	return r.result
}

// Begin starts the clock, which the first call of a handler otherwise does.
func (r *Run) Begin() {
	r.first.Do(func() {
		if r.began, r.result.CPU = time.Now(), measure.CPUTime(); r.limit > 0 {
			time.AfterFunc(r.limit, r.end)
		}
	})
}

func (r *Run) end() {
	r.last.Do(func() {
		if r.result.Messages = float64(r.done.Load()); r.joined.Load() > 0 {
			r.result.Calls = r.result.Messages - float64(r.joined.Load())
		}
		r.result.Seconds, r.result.CPU = time.Since(r.began).Seconds(), measure.CPUTime()-r.result.CPU
	})
	r.stop()
}

// handle is one call of a handler. It checks each key's order.
func (r *Run) handle(messages int, valueAt func(int) []byte) {
	if r.Begin(); messages > 1 {
		r.joined.Add(int64(messages - 1))
	}
	first := valueAt(0)
	inTurn := r.handled[Key(first)].Load() >= Seq(first)-1
	r.do(first)
	awaited := int64(0)
	for i := range messages {
		value := valueAt(i)
		switch key, seq := Key(value), Seq(value); {
		case inTurn && r.handled[key].CompareAndSwap(seq-1, seq):
			if key >= r.backlog.Ignored {
				awaited++
			}
		case seq > r.backlog.forgotten[key]:
			r.b.Errorf("message %d of key %d is out of turn", seq, key)
			r.stop()
			return
		}
	}
	if awaited > 0 && r.done.Add(awaited) == r.awaited {
		r.end()
	}
}

// Value handles one value.
func (r *Run) Value(value []byte) {
	r.handle(1, func(int) []byte { return value })
}

// Handle is for orderly.Consume.
func (r *Run) Handle(_ context.Context, msg orderly.Message) error {
	r.Value(msg.Value)
	return nil
}

// HandleBatch is for orderly.ConsumeBatches.
func (r *Run) HandleBatch(_ context.Context, msgs []orderly.Message) error {
	r.handle(len(msgs), func(i int) []byte { return msgs[i].Value })
	return nil
}

// Records is for franz-go.
func (r *Run) Records(records []*kgo.Record) {
	r.handle(len(records), func(i int) []byte { return records[i].Value })
}

// Messages is for rocketmq-client-go.
func (r *Run) Messages(msgs []*primitive.MessageExt) {
	r.handle(len(msgs), func(i int) []byte { return msgs[i].Body })
}

// Deliveries is for amqp091-go.
func (r *Run) Deliveries(deliveries []*amqp.Delivery) {
	r.handle(len(deliveries), func(i int) []byte { return deliveries[i].Body })
}

// OnFetch dials connections to Kafka that call do as they write a fetch request. A clock that starts there also counts
// what a client reads and decodes before its first call of a handler.
func OnFetch(do func()) kafka.DialFunc {
	return func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, address)
		return fetchConn{conn, do}, err
	}
}

type fetchConn struct {
	net.Conn
	do func()
}

func (c fetchConn) Write(request []byte) (int, error) {
	if len(request) > 5 && kmsg.Key(request[5]) == kmsg.Fetch {
		c.do()
	}
	return c.Conn.Write(request)
}
