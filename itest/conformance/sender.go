package conformance

import (
	"context"
	"math"
	"strconv"
	"sync"
	"time"

	"github.com/evenkeel/evenkeel/core/route"
	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/itest/proxy"
	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// sender is a Producer with a network of its own.
type sender struct {
	*orderly.Producer
	via    *proxy.Network
	sink   Sink
	traits driver.Traits
}

// newSender uses the sink's own selector if it is given none.
func (t *trial) newSender(selector route.Selector) *sender {
	return t.newSenderWith(orderly.ProducerConfig{Selector: selector})
}

func (t *trial) newSenderWith(cfg orderly.ProducerConfig) *sender {
	return t.newSenderOn(func(sink Sink) orderly.Sink { return sink }, cfg)
}

func (t *trial) newSenderOn(wrap func(Sink) orderly.Sink, cfg orderly.ProducerConfig) *sender {
	via := t.network()
	sink, err := t.NewSink(via, t.queues)
	t.must("making a sink", err)
	t.cleanup(func() { t.must("closing a sink", sink.Close()) })
	cfg.RetryMin, cfg.RetryMax, cfg.Logger = 10*time.Millisecond, time.Second, t.log.logger("sender")
	producer, err := orderly.NewProducer(wrap(sink), cfg)
	t.must("making a producer", err)
	t.cleanup(func() {
		ctx, cancel := context.WithTimeout(t.ctx, time.Second)
		defer cancel()
		_ = producer.Close(ctx) // A case that cares has closed it already.
	})
	return &sender{producer, via, sink, sink.Traits()}
}

// producer returns the trial's sender. Unless the case has set another, it puts key k on queue k modulo their number.
func (t *trial) producer() *sender {
	if t.sender == nil {
		t.sender = t.newSender(route.Modulo)
	}
	return t.sender
}

// keyRange returns n decimal keys: first, first+step and so on.
func keyRange(first, step, n int) [][]byte {
	keys := make([][]byte, n)
	for i := range keys {
		keys[i] = []byte(strconv.Itoa(first + i*step))
	}
	return keys
}

func someKeys(n int) [][]byte { return keyRange(0, 1, n) }

func (t *trial) message(key []byte, seq uint64) orderly.Message {
	return orderly.Message{Topic: t.topic, Key: key, Value: ordercheck.Stamp(seq, 32)}
}

// next returns each key's next few messages, with the keys taking turns.
func (t *trial) next(keys [][]byte, each int) (msgs []orderly.Message) {
	for range each {
		for _, key := range keys {
			msgs = append(msgs, t.message(key, t.check.Next(key)))
		}
	}
	return msgs
}

func (t *trial) send(keys [][]byte, each int) { t.sendMessages(t.next(keys, each)...) }

func (t *trial) sendMessages(msgs ...orderly.Message) {
	ctx, cancel := t.patient()
	defer cancel()
	t.must("sending", t.producer().Send(ctx, msgs...))
}

const unbounded = math.MaxUint64

// keepSending sends steadily, while fewer than backlog messages are unhandled. Its stop waits for the last send.
func (t *trial) keepSending(keys [][]byte, backlog uint64) (stop func()) {
	producer := t.producer()
	stopping, stopSoon := t.gate()
	ctx, abort := context.WithCancel(t.ctx)
	var running sync.WaitGroup
	running.Go(func() {
		for {
			select {
			case <-stopping:
				return
			case <-time.After(50 * time.Millisecond):
			}
			if handled, sent := t.check.Progress(); sent-handled >= backlog {
				continue
			}
			if err := producer.Send(ctx, t.next(keys, 2)...); err != nil {
				t.errorf("sending: %w", err)
				return
			}
		}
	})
	t.cleanup(func() { abort(); running.Wait() })
	return func() {
		stopSoon()
		defer time.AfterFunc(t.Patience, abort).Stop()
		running.Wait()
	}
}

// afterFaults lists what a consumer may see after both it and the sender have lost their connections. A copy that a
// retry stored is out of place, and a new lease cannot know it for one.
func (t *trial) afterFaults() []ordercheck.Kind {
	if t.producer().traits.NeedsID || t.SourceOnly {
		return []ordercheck.Kind{ordercheck.Repeated, ordercheck.Stale}
	}
	return []ordercheck.Kind{ordercheck.Repeated}
}
