package rabbit

import (
	"bytes"
	"reflect"
	"strings"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/orderly"
)

func TestGoldenNames(t *testing.T) {
	for _, c := range [][2]string{
		{topicExchange("orders"), "evenkeel:topic:orders"},
		{topicExchange(strings.Repeat("é", 20)), "evenkeel:topic:" + strings.Repeat("é", 20)},
		{topicExchange(strings.Repeat("é", 21)), "evenkeel:topic:ééééééé:5ddeaaa70c40d97ffb9c49f5"},
		{groupExchange("a:b%"), "evenkeel:group:a%3Ab%25"},
		{shardQueue("orders.eu", "billing", 3), "evenkeel:shard:orders.eu:billing:3"},
		{shardQueue("a:b", "c", 0), "evenkeel:shard:a%3Ab:c:0"},
		{inboxQueue("S"), "evenkeel:member:S"},
		{routingKey(3, 16), "3/16"},
	} {
		if c[0] != c[1] {
			t.Errorf("got %q, want %q", c[0], c[1])
		}
	}
}

func TestGoldenMessage(t *testing.T) {
	at := time.Unix(1700000000, 5)
	msg := orderly.Message{
		Key: []byte("k"), Value: []byte("v"), ID: "id-1", Time: at,
		Headers: []orderly.Header{{Key: "b", Value: []byte("1")}, {Key: "CC", Value: []byte("2")}, {Key: "b", Value: []byte("3")}},
	}
	want := amqp.Publishing{
		DeliveryMode: 2, MessageId: "id-1", Timestamp: at, Body: []byte("v"),
		Headers: amqp.Table{
			"evenkeel-key": "k", "evenkeel-time": int64(1700000000000000005),
			"evenkeel-headers": []any{"b", "1", "CC", "2", "b", "3"},
		},
	}
	if got := encode(&msg, amqp.Table{"stale": 1}); !reflect.DeepEqual(got, want) {
		t.Errorf("encoded as %+v", got)
	}
	if got := decodeShard(delivered(want)); !reflect.DeepEqual(got, msg) {
		t.Errorf("decoded as %+v", got)
	}
}

func delivered(p amqp.Publishing) *amqp.Delivery {
	return &amqp.Delivery{Headers: p.Headers, MessageId: p.MessageId, Timestamp: p.Timestamp.Truncate(time.Second), Body: p.Body}
}

func TestMessageOfAnotherPublisher(t *testing.T) {
	at := time.Unix(1700000000, 0)
	got := decodeShard(&amqp.Delivery{MessageId: "reused", Timestamp: at, Headers: amqp.Table{
		"evenkeel-key": int32(42), "n": int64(7), "a": "text", "when": at, "x-death": []any{}, "x-delivery-count": int64(1),
	}})
	want := orderly.Message{Key: []byte("42"), Time: at, Headers: []orderly.Header{
		{Key: "a", Value: []byte("text")}, {Key: "n", Value: []byte("7")}, {Key: "when", Value: []byte("2023-11-14T22:13:20Z")},
	}}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v", got)
	}
}

func FuzzMessageRoundTrip(f *testing.F) {
	f.Add([]byte("k"), "evenkeel-key", []byte{0xff}, int64(1))
	f.Add([]byte{}, "", []byte{}, int64(-1))
	f.Fuzz(func(t *testing.T, key []byte, name string, value []byte, nanos int64) {
		msg := orderly.Message{Key: key, ID: "id", Time: time.Unix(0, nanos), Headers: []orderly.Header{{Key: name, Value: value}}}
		p := encode(&msg, amqp.Table{})
		if err := p.Headers.Validate(); err != nil {
			t.Fatal(err)
		}
		got := decodeShard(delivered(p))
		if !bytes.Equal(got.Key, key) || got.ID != "id" || !got.Time.Equal(msg.Time) ||
			len(got.Headers) != 1 || got.Headers[0].Key != name || !bytes.Equal(got.Headers[0].Value, value) {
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
			names := []string{headerKey, headerTime, headerList, headerReturns, s}
			values := []any{s, []byte(s), nil, int64(len(s)), -1.5, true, amqp.Table{s: s}, list, time.Time{}, amqp.Decimal{Scale: recipe[0]}}
			value := values[int(recipe[1])%len(values)]
			d.Headers[names[int(recipe[0])%len(names)]], list = value, append(list, value)
		}
		if msg := decodeShard(d); !bytes.Equal(msg.Value, d.Body) || returns(d) < 0 {
			t.Fatalf("got %+v, with %d returns", msg, returns(d))
		}
	})
}
