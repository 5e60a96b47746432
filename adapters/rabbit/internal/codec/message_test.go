package codec

import (
	"bytes"
	"reflect"
	"strings"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/orderly"
)

func TestGoldenMessage(t *testing.T) {
	at := time.Unix(1700000000, 5)
	msg := orderly.Message{Key: []byte("k"), Value: []byte("v"), ID: "id-1", Time: at, Headers: []orderly.Header{
		{Key: "b", Value: []byte("1")}, {Key: "CC", Value: []byte("2")}, {Key: "b", Value: []byte("3")}, {Key: "a", Value: []byte{0xff}},
	}}
	want := amqp.Publishing{DeliveryMode: 2, MessageId: "id-1", Timestamp: at, Body: []byte("v"), Headers: amqp.Table{
		"evenkeel-key": "k", "evenkeel-time": int64(1700000000000000005), "b": "1", "a": []byte{0xff},
		"evenkeel-headers": []any{"CC", "2", "b", "3"}, "evenkeel-order": []any{"b", "CC", "b", "a"},
	}}
	if got := Encode(&msg, amqp.Table{"stale": 1}); !reflect.DeepEqual(got, want) {
		t.Errorf("encoded as %+v", got)
	}
	if got := DecodeWithID(delivered(want)); !reflect.DeepEqual(got, msg) {
		t.Errorf("decoded as %+v", got)
	}
	want.Headers = amqp.Table{
		"evenkeel-key": "k", "evenkeel-time": int64(1700000000000000005),
		"evenkeel-headers": []any{"b", "1", "CC", "2", "b", "3", "a", "\xff"},
	}
	if got := DecodeWithID(delivered(want)); !reflect.DeepEqual(got, msg) {
		t.Errorf("version 1 was decoded as %+v", got)
	}
	want.Headers["x-death"] = []any{}
	if id := DecodeWithID(delivered(want)).ID; id != "" {
		t.Errorf("a dead letter that was sent back would pass for a copy of %q", id)
	}
}

func TestGoldenCopy(t *testing.T) {
	original := amqp.Delivery{
		Exchange: "orders", RoutingKey: "eu.7", Redelivered: true, UserId: "other", Priority: 3, DeliveryMode: 2, Body: []byte("v"),
		Headers: amqp.Table{"n": 1, "CC": []any{"audit"}, "x-delivery-count": int64(10)},
	}
	p := Copy(&original)
	want := amqp.Publishing{Priority: 3, DeliveryMode: 2, Body: []byte("v"), Headers: amqp.Table{
		"n": 1, "evenkeel-moved": amqp.Table{"v": int32(1), "exchange": "orders", "routing-key": "eu.7", "cc": []any{"audit"}},
	}}
	if !reflect.DeepEqual(p, want) || Returns(&original) != 10 {
		t.Fatalf("the copy is %+v", p)
	}
	got := amqp.Delivery{RoutingKey: "the queue", Headers: p.Headers, Priority: 3, DeliveryMode: 2, Body: p.Body}
	Restore(&got)
	original.UserId = ""
	if delete(original.Headers, "x-delivery-count"); !reflect.DeepEqual(got, original) {
		t.Errorf("restored as %+v", got)
	}
}

func TestNumbersAreDecimalText(t *testing.T) {
	for value, want := range map[any]string{
		int8(-4): "-4", uint8(200): "200", int64(12345678901): "12345678901", 1e21: "1000000000000000000000",
		float64(123456789): "123456789", float32(1.5): "1.5", amqp.Decimal{Scale: 2, Value: -1205}: "-12.05", amqp.Decimal{Value: 42}: "42",
	} {
		if got, _ := Text(value); string(got) != want {
			t.Errorf("%#v: got %q, want %q", value, got, want)
		}
	}
}

func delivered(p amqp.Publishing) *amqp.Delivery {
	return &amqp.Delivery{Headers: p.Headers, MessageId: p.MessageId, Timestamp: p.Timestamp.Truncate(time.Second), Body: p.Body}
}

func TestMessageOfAnotherPublisher(t *testing.T) {
	at := time.Unix(1700000000, 0)
	got := DecodeWithID(&amqp.Delivery{MessageId: "reused", Timestamp: at, Headers: amqp.Table{
		"evenkeel-key": int32(42), "n": int64(7), "a": "text", "when": at, "x-death": []any{}, "x-delivery-count": int64(1),
	}})
	want := orderly.Message{Key: []byte("42"), Time: at, Headers: []orderly.Header{
		{Key: "a", Value: []byte("text")}, {Key: "n", Value: []byte("7")}, {Key: "when", Value: []byte("2023-11-14T22:13:20Z")},
	}}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v", got)
	}
}

// names holds the headers' names, with commas between them.
func FuzzMessageRoundTrip(f *testing.F) {
	f.Add([]byte("k"), "evenkeel-key,z,a,z,traceparent", []byte{0xff}, int64(1))
	f.Add([]byte{}, ",b,x-death,evenkeel-order", []byte{}, int64(-1))
	f.Add([]byte{}, "a,b,a", []byte("v"), int64(0))
	f.Fuzz(func(t *testing.T, key []byte, names string, value []byte, nanos int64) {
		msg := orderly.Message{Key: key, ID: "id", Time: time.Unix(0, nanos)}
		for i, name := range strings.Split(names, ",") {
			msg.Headers = append(msg.Headers, orderly.Header{Key: name, Value: append(bytes.Clone(value), byte(i))})
		}
		p := Encode(&msg, amqp.Table{})
		if err := p.Headers.Validate(); err != nil {
			t.Fatal(err)
		}
		got := DecodeWithID(delivered(p))
		if !bytes.Equal(got.Key, key) || got.ID != "id" || !got.Time.Equal(msg.Time) || !reflect.DeepEqual(got.Headers, msg.Headers) {
			t.Fatalf("%+v came back as %+v", msg, got)
		}
	})
}

// Each pair of bytes puts a value of some type under one of the names that are read.
func FuzzDecodeHeaders(f *testing.F) {
	f.Add([]byte{0, 0, 1, 3, 2, 7, 3, 4, 4, 9}, "-7")
	f.Fuzz(func(t *testing.T, recipe []byte, s string) {
		d := &amqp.Delivery{Headers: amqp.Table{}, Body: recipe, Redelivered: true}
		var list []any
		for ; len(recipe) >= 2; recipe = recipe[2:] {
			names := []string{headerKey, headerTime, headerList, headerReturns, s, headerOrder, headerMoved}
			values := []any{s, []byte(s), nil, int64(len(s)), -1.5, true, amqp.Table{s: s, "v": int32(1)}, list, time.Time{}, amqp.Decimal{Scale: recipe[0]}}
			value := values[int(recipe[1])%len(values)]
			d.Headers[names[int(recipe[0])%len(names)]], list = value, append(list, value)
		}
		Restore(d)
		if msg := DecodeWithID(d); !bytes.Equal(msg.Value, d.Body) || Returns(d) < 0 {
			t.Fatalf("got %+v, with %d returns", msg, Returns(d))
		}
	})
}
