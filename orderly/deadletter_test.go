package orderly_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
	"github.com/evenkeel/evenkeel/orderly/orderlytest"
)

// redriven describes what a handler inside Redrive gets for the letter.
func redriven(letter orderly.Message) (got string) {
	_ = orderly.Redrive(func(_ context.Context, m orderly.Message) error {
		got = fmt.Sprintf("%s %v %d %s=%s %s", m.Topic, m.Origin, m.Time.UnixNano(), m.Key, m.Value, m.Headers)
		return nil
	})(context.Background(), letter)
	return got
}

func TestDeadLetterRefusesALoopAndAnEmptyTopic(t *testing.T) {
	broker := orderlytest.NewBroker("t")
	p := newProducer(t, broker.NewSink(orderlytest.SinkConfig{}), orderly.ProducerConfig{})
	for topic, want := range map[string]string{"t": "being consumed", " t ": "being consumed", "": "empty topic", " ": "empty topic"} {
		contains(t, fmt.Sprint(p.DeadLetter(topic)(t.Context(), orderly.Message{Topic: "t"}, errBoom)), want)
	}
	equal(t, "stored", len(broker.Messages("t")), 0)
}

func TestDeadLetterKeepsItsFirstOriginAndTime(t *testing.T) {
	for _, first := range []orderly.Queue{{Topic: "t", ID: 2}, {Topic: "t", Broker: "b", ID: 2}, {Topic: "eu/t", ID: 2}} {
		broker := orderlytest.NewBroker("dead", "deader")
		p := newProducer(t, broker.NewSink(orderlytest.SinkConfig{}), orderly.ProducerConfig{})
		msg := orderly.Message{
			Topic: first.Topic, Origin: orderly.Origin{Broker: first.Broker, Queue: first.ID, Offset: 7}, Time: time.Unix(1, 5),
			Key: []byte("k"), Value: []byte("v"), Headers: []orderly.Header{{Key: "own", Value: []byte("h")}},
		}
		want := fmt.Sprintf("%s {%s 2 7} 1000000005 k=v [{own h}]", first.Topic, first.Broker)
		for _, topic := range []string{"dead", "deader"} {
			equal(t, "result", p.DeadLetter(topic)(t.Context(), msg, fmt.Errorf("on the way to %s", topic)), nil)
			msg = broker.Messages(topic)[0]
			equal(t, "redriven from "+topic, redriven(msg), want)
			cause, _ := msg.Header(orderly.HeaderDeadError)
			equal(t, "cause", string(cause), "on the way to "+topic)
		}
	}
}

func TestDeadLetterGathersNoCopiesInAnOutage(t *testing.T) {
	// A letter that the broker may have cannot be withdrawn, so it is stored along with the last one.
	for maybeStored, want := range map[bool]string{false: "a1", true: "a1 a1"} {
		synctest.Test(t, func(t *testing.T) {
			sink, back := newFakeSink(), time.Now().Add(time.Hour)
			sink.fault = func(driver.Batch) []driver.SinkError {
				if time.Now().After(back) {
					return nil
				}
				time.Sleep(10 * time.Second)
				return []driver.SinkError{{Err: errBoom, Remedy: driver.Retry, MaybeStored: maybeStored}}
			}
			store := newProducer(t, sink, orderly.ProducerConfig{}).DeadLetter("dead")
			failures := 0
			for err := errBoom; err != nil; time.Sleep(time.Second) {
				if err = store(t.Context(), messages("a1")[0], errors.New("bad row")); err != nil {
					failures++
					is(t, err, errBoom)
				}
			}
			equal(t, "stored", sink.stored.String(), want)
			if failures < 100 {
				t.Errorf("the worker was freed only %d times", failures)
			}
		})
	}
}

func firstFormatLetter(broker, queue, offset string) orderly.Message {
	return orderly.Message{Topic: "dead", Origin: orderly.Origin{Broker: broker}, Time: time.Unix(0, 9), Headers: []orderly.Header{
		{Key: orderly.HeaderDeadQueue, Value: []byte(queue)}, {Key: orderly.HeaderDeadOffset, Value: []byte(offset)},
	}}
}

func TestRedriveReadsTheFirstFormat(t *testing.T) {
	equal(t, "Kafka", redriven(firstFormatLetter("", "t/2", "7")), "t { 2 7} 9 = []")
	equal(t, "RabbitMQ", redriven(firstFormatLetter("", "eu/t/2", "7")), "eu/t { 2 7} 9 = []")
	equal(t, "RocketMQ", redriven(firstFormatLetter("c", "t/b/2", "7")), "t {b 2 7} 9 = []")
	equal(t, "no letter", redriven(orderly.Message{Topic: "dead", Time: time.Unix(0, 9)}), "dead { 0 0} 9 = []")
}

func FuzzRedrive(f *testing.F) {
	f.Add("c", "t/b/2", "7")
	f.Add("", "/", "x")
	f.Fuzz(func(t *testing.T, broker, queue, offset string) {
		letter := firstFormatLetter(broker, queue, offset)
		if got := redriven(letter); got == "" || len(letter.Headers) != 2 {
			t.Errorf("the handler got %q, and the letter is now %v", got, letter)
		}
	})
}
