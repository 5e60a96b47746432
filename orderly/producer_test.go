package orderly_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/evenkeel/evenkeel/core/route"
	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// fakeSink takes a second per write, and stores what its fault function does not fail.
type fakeSink struct {
	traits driver.Traits
	queues atomic.Int64
	fault  func(driver.Batch) []driver.SinkError

	batches, stored trace
}

func newFakeSink() *fakeSink {
	s := &fakeSink{traits: driver.Traits{Selector: route.Murmur2, MessageBytes: 1000, BatchMessages: 100, BatchBytes: 1000}}
	s.queues.Store(1)
	return s
}

func (s *fakeSink) Traits() driver.Traits { return s.traits }

func (s *fakeSink) Queues(_ context.Context, topic string) (int, error) {
	switch topic {
	case "missing":
		return 0, errors.New("no such topic")
	case "unreachable":
		return 0, &driver.SinkError{Err: errBoom, Remedy: driver.Retry}
	}
	if s.queues.Load() < 0 {
		return 0, errors.New("the route contradicts the layout")
	}
	return int(s.queues.Load()), nil
}

func (s *fakeSink) Writer(_ string, queue int) driver.Writer {
	return func(ctx context.Context, batch driver.Batch) []driver.SinkError {
		var names []string
		for _, m := range batch.Messages {
			names = append(names, string(m.Key)+string(m.Value))
		}
		s.batches.add(fmt.Sprint(queue, names))
		select {
		case <-time.After(time.Second):
		case <-ctx.Done():
			return []driver.SinkError{{Err: ctx.Err(), MaybeStored: true, Remedy: driver.Retry}}
		}
		var errs []driver.SinkError
		if s.fault != nil {
			errs = s.fault(batch)
		}
		for _, e := range errs {
			if e.Indexes == nil {
				return errs
			}
			for _, i := range e.Indexes {
				names[i] = ""
			}
		}
		for _, name := range names {
			if name != "" {
				s.stored.add(name)
			}
		}
		return errs
	}
}

// failWrites gives the nth write the nth error.
func (s *fakeSink) failWrites(errs ...driver.SinkError) {
	s.fault = func(driver.Batch) []driver.SinkError {
		next := errs[:min(1, len(errs))]
		errs = errs[len(next):]
		return next
	}
}

func newProducer(t *testing.T, sink orderly.Sink, cfg orderly.ProducerConfig) *orderly.Producer {
	if cfg.Logger == nil {
		cfg.Logger = slog.New(slog.DiscardHandler)
	}
	p, err := orderly.NewProducer(sink, cfg)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = p.Close(t.Context()) })
	return p
}

// messages makes a message of each name: its first letter is the key, and the rest the value.
func messages(names ...string) []orderly.Message {
	var msgs []orderly.Message
	for _, name := range names {
		msgs = append(msgs, orderly.Message{Topic: "t", Key: []byte(name[:1]), Value: []byte(name[1:])})
	}
	return msgs
}

// send starts a Send and lets it get as far as it can.
func send(ctx context.Context, p *orderly.Producer, names ...string) <-chan error {
	result := make(chan error, 1)
	go func() { result <- p.Send(ctx, messages(names...)...) }()
	synctest.Wait()
	return result
}

func outcomes(err error) string {
	failure, ok := errors.AsType[*orderly.SendError](err)
	if !ok {
		return fmt.Sprint(err)
	}
	var all []string
	for _, r := range failure.Results {
		all = append(all, r.Outcome.String())
	}
	return strings.Join(all, ", ")
}

func is(t *testing.T, err, target error) {
	t.Helper()
	if !errors.Is(err, target) {
		t.Errorf("got %v, want %v", err, target)
	}
}

func TestIdleProducerWritesAtOnceAndBusyOneBatches(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sink := newFakeSink()
		p := newProducer(t, sink, orderly.ProducerConfig{})
		began := time.Now()
		for _, name := range []string{"a1", "b1", "a2"} {
			send(t.Context(), p, name)
		}
		equal(t, "flush", p.Flush(t.Context()), nil)
		equal(t, "batches", sink.batches.String(), "0 [a1] 0 [b1 a2]")
		equal(t, "time taken", time.Since(began), 2*time.Second)
		equal(t, "empty send", p.Send(t.Context()), nil)
	})
}

func TestBatchInDoubtIsRetriedUnchanged(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sink := newFakeSink()
		sink.failWrites(driver.SinkError{Err: errBoom, Remedy: driver.Retry, MaybeStored: true},
			driver.SinkError{Err: errBoom, Remedy: driver.Retry}, driver.SinkError{Err: errBoom})
		p := newProducer(t, sink, orderly.ProducerConfig{})
		first, second := send(t.Context(), p, "a1"), send(t.Context(), p, "a2", "b1")
		equal(t, "first", outcomes(<-first), "unknown")
		err := <-second
		equal(t, "second", outcomes(err), "not stored, stored")
		is(t, err, orderly.ErrPredecessor)
		equal(t, "nothing is paused", p.Send(t.Context(), messages("a3")...), nil)
		equal(t, "batches", sink.batches.String(), "0 [a1] 0 [a1] 0 [a1] 0 [b1] 0 [a3]")
	})
}

func TestFailedAsyncSendPausesItsKey(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sink := newFakeSink()
		sink.failWrites(driver.SinkError{Err: errBoom})
		p := newProducer(t, sink, orderly.ProducerConfig{})
		var results trace
		for _, m := range messages("a1", "a2", "b1") {
			equal(t, "accepted", p.SendAsync(t.Context(), m, func(err error) { results.add(outcomes(err)) }), nil)
			synctest.Wait()
		}
		is(t, p.Flush(t.Context()), errBoom)
		equal(t, "results", results.String(), "not stored not stored <nil>")
		is(t, p.SendAsync(t.Context(), messages("a3")[0], nil), orderly.ErrPaused)
		is(t, p.Send(t.Context(), messages("a3")...), orderly.ErrPaused)
		p.Resume("t", []byte("a"))
		equal(t, "after Resume", p.Send(t.Context(), messages("a1")...), nil)
		equal(t, "close", p.Close(t.Context()), nil)
		equal(t, "stored", sink.stored.String(), "b1 a1")
	})
}

func TestPausedKeysCountAgainstTheBuffer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newProducer(t, newFakeSink(), orderly.ProducerConfig{Buffer: 2})
		huge := strings.Repeat("x", 1000)
		for _, m := range messages("a"+huge, "b"+huge) {
			is(t, p.SendAsync(t.Context(), m, nil), orderly.ErrTooLarge)
		}
		contains(t, fmt.Sprint(p.Send(t.Context(), messages("c1")...)), "paused keys fill the buffer")
		p.Resume("t", []byte("a"))
		equal(t, "after Resume", p.Send(t.Context(), messages("c1")...), nil)
	})
}

func TestBadMessageFailsItsKeyAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sink := newFakeSink()
		p := newProducer(t, sink, orderly.ProducerConfig{Selector: route.Modulo, Buffer: 1})
		msgs := messages("1a", "1"+strings.Repeat("x", 1000), "1c", "xa", "2a", "3a", "4a")
		msgs[5].Topic, msgs[6].Topic = "missing", ""
		err := p.Send(t.Context(), msgs...)
		equal(t, "outcomes", outcomes(err), "stored, not stored, not stored, not stored, stored, not stored, not stored")
		is(t, err, orderly.ErrTooLarge)
		is(t, err, route.ErrKey)
		contains(t, err.Error(), "5 of 7", "1001 bytes", "limit is 1000")
		equal(t, "stored", sink.stored.String(), "1a 2a")
	})
}

func TestRefusedBatchIsSplitDownToTheCulprit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sink := newFakeSink()
		sink.fault = func(b driver.Batch) []driver.SinkError {
			for _, m := range b.Messages {
				if string(m.Value) == "!" {
					return []driver.SinkError{{Err: errBoom, Remedy: driver.Split}}
				}
			}
			return nil
		}
		err := newProducer(t, sink, orderly.ProducerConfig{}).Send(t.Context(), messages("a1", "b1", "c!", "a2", "c2", "b2")...)
		equal(t, "outcomes", outcomes(err), "stored, stored, not stored, stored, not stored, stored")
		equal(t, "stored", sink.stored.String(), "a1 b1 a2 b2")
	})
}

func TestCancelledSendWithdrawsWhatWasNotWritten(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sink := newFakeSink()
		sink.traits.BatchMessages = 1
		p := newProducer(t, sink, orderly.ProducerConfig{Buffer: 4})
		ctx, cancel := context.WithCancel(t.Context())
		cancelled, behind := send(ctx, p, "a1", "b1"), send(t.Context(), p, "b2", "a2")
		waiting := send(ctx, p, "c1")
		cancel()
		err := <-cancelled
		is(t, err, context.Canceled)
		equal(t, "cancelled", outcomes(err), "unknown, not stored")
		equal(t, "behind it", outcomes(<-behind), "not stored, stored")
		equal(t, "waiting for room", outcomes(<-waiting), "not stored")
		equal(t, "stored", sink.stored.String(), "a1 a2")
	})
}

func TestRetriesLastUntilCloseAndErrorsNameTheCause(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sink := newFakeSink()
		sink.fault = func(driver.Batch) []driver.SinkError {
			return []driver.SinkError{{Err: errBoom, Remedy: driver.Retry, MaybeStored: true}}
		}
		p := newProducer(t, sink, orderly.ProducerConfig{})
		first, second := send(t.Context(), p, "a1"), send(t.Context(), p, "b1")
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		is(t, p.Send(ctx, orderly.Message{Topic: "unreachable"}), errBoom)
		is(t, p.Close(ctx), context.DeadlineExceeded)
		err := <-first
		is(t, err, orderly.ErrClosed)
		equal(t, "written", outcomes(err), "unknown")
		equal(t, "queued", outcomes(<-second), "not stored")
		is(t, p.Send(t.Context(), messages("c1")...), orderly.ErrClosed)
	})
}

func TestChangedQueueCountIsReportedAndNotFollowed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sink := newFakeSink()
		sink.queues.Store(2)
		var log logBook
		p := newProducer(t, sink, orderly.ProducerConfig{Selector: route.Modulo, Logger: log.logger()})
		for _, queues := range []int64{2, -1, 4, 4} {
			sink.queues.Store(queues)
			equal(t, "send", p.Send(t.Context(), messages("3")...), nil)
			pass(time.Minute)
		}
		pinned := newProducer(t, sink, orderly.ProducerConfig{Selector: route.Modulo, Queues: map[string]int{"t": 2, "u": 5}})
		equal(t, "pinned send", pinned.Send(t.Context(), messages("3")...), nil)
		equal(t, "batches", sink.batches.String(), "1 [3] 1 [3] 1 [3] 1 [3] 1 [3]")
		contains(t, log.String(), "contradicts the layout")
		equal(t, "reports", strings.Count(log.String(), "queue count has changed"), 1)
		contains(t, fmt.Sprint(pinned.Send(t.Context(), orderly.Message{Topic: "u"})), `Queues["u"] is 5, but the topic has 4`)
	})
}

func TestProducerCopiesWhatItIsGiven(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sink := newFakeSink()
		p := newProducer(t, sink, orderly.ProducerConfig{})
		msg := messages("a0")[0]
		for range 3 {
			msg.Value[0]++
			equal(t, "accepted", p.SendAsync(t.Context(), msg, nil), nil)
		}
		equal(t, "close", p.Close(t.Context()), nil)
		equal(t, "stored", sink.stored.String(), "a1 a2 a3")
	})
}

func TestDeadLetterHeaders(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sink := newFakeSink()
		var got string
		sink.fault = func(b driver.Batch) []driver.SinkError {
			got = fmt.Sprintf("%s %s", b.Messages[0].Topic, b.Messages[0].Headers)
			equal(t, "age", time.Since(b.Messages[0].Time), time.Second)
			return nil
		}
		msg := orderly.Message{
			Topic: "t", Origin: orderly.Origin{Broker: "b", Queue: 2, Offset: 7}, Attempt: 3, Time: time.Unix(1, 0),
			Headers: []orderly.Header{{Key: "own", Value: []byte("v")}, {Key: orderly.HeaderDeadOffset, Value: []byte("1")}},
		}
		deadLetter := newProducer(t, sink, orderly.ProducerConfig{}).DeadLetter("dead")
		equal(t, "result", deadLetter(t.Context(), msg, errors.New("库存\x01gone")), nil)
		equal(t, "sent", got, "dead [{own v} {evenkeel-dead-queue t/b/2} {evenkeel-dead-offset 7} "+
			"{evenkeel-dead-broker b} {evenkeel-dead-time 1970-01-01T00:00:01Z} "+
			"{evenkeel-dead-attempts 3} {evenkeel-dead-error 库存 gone}]")

		msg.Value = make([]byte, 950)
		equal(t, "result near the size limit", deadLetter(t.Context(), msg, errBoom), nil)
		equal(t, "sent near the size limit", got, "dead [{own v}]")
	})
}

// TestRandomPartialFailures checks that what is stored of each key is exactly the messages reported as stored, in
// order, and that they are a prefix of what was sent.
func TestRandomPartialFailures(t *testing.T) {
	for seed := range uint64(60) {
		synctest.Test(t, func(t *testing.T) {
			var mu sync.Mutex
			random := rand.New(rand.NewPCG(seed, 3))
			sink := newFakeSink()
			sink.queues.Store(3)
			sink.traits.OnePerKey, sink.traits.NeedsID, sink.traits.BatchMessages = true, true, 1+int(seed%7)
			ids := map[string]string{}
			sink.fault = func(b driver.Batch) (errs []driver.SinkError) {
				mu.Lock()
				defer mu.Unlock()
				for i, m := range b.Messages {
					name := string(m.Key) + string(m.Value)
					if earlier, ok := ids[m.ID]; ok && earlier != name {
						t.Errorf("%s and %s have the id %q", earlier, name, m.ID)
					}
					ids[m.ID] = name
					if n := random.IntN(100); n < 20 {
						errs = append(errs, driver.SinkError{Err: errBoom, Indexes: []int{i}, MaybeStored: n%2 == 0, Remedy: driver.Remedy(min(n, 1))})
					}
				}
				return errs
			}
			p := newProducer(t, sink, orderly.ProducerConfig{Buffer: 12 + int(seed)})
			var confirmed trace
			for i := range 300 {
				name := string(rune('a'+i%10)) + strconv.Itoa(i/10)
				confirm := func(err error) {
					if err == nil {
						confirmed.add(name)
					}
				}
				_ = p.SendAsync(t.Context(), messages(name)[0], confirm)
			}
			_ = p.Close(t.Context())
			equal(t, "confirmed", confirmed.sorted(), sink.stored.sorted())
			next := map[string]int{}
			for _, name := range sink.stored.all() {
				equal(t, "stored", name, name[:1]+strconv.Itoa(next[name[:1]]))
				next[name[:1]]++
			}
		})
	}
}

func TestBadProducerConfigNamesTheField(t *testing.T) {
	for field, cfg := range map[string]orderly.ProducerConfig{
		"Buffer": {Buffer: -1}, "BufferBytes": {BufferBytes: -1}, "RetryMin": {RetryMin: -1}, "Queues": {Queues: map[string]int{"t": 0}},
	} {
		_, err := orderly.NewProducer(newFakeSink(), cfg)
		contains(t, fmt.Sprint(err), "ProducerConfig."+field)
	}
}
