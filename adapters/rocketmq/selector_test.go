package rocketmq

import (
	"bytes"
	"fmt"
	"log/slog"
	"math"
	"math/rand/v2"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"

	"github.com/evenkeel/evenkeel/core/route"
)

var selectorLayout = Layout{"b": 2, "a": 4, "c": 3}

func newLoggedSelector(t *testing.T, selector route.Selector) (*Selector, *bytes.Buffer) {
	t.Helper()
	log := &bytes.Buffer{}
	s, err := NewSelector(selector, SelectorConfig{Layout: selectorLayout, Logger: slog.New(slog.NewTextHandler(log, nil))})
	if err != nil {
		t.Fatal(err)
	}
	return s, log
}

// selectorInput is what the client hands a selector for a send of these keys.
func selectorInput(keys ...string) *primitive.Message {
	var msgs []*primitive.Message
	for _, key := range keys {
		msgs = append(msgs, primitive.NewMessage("orders", []byte("body\x01\x02")).WithShardingKey(key).WithTag("tag"))
	}
	if len(msgs) == 1 {
		return msgs[0]
	}
	return &primitive.Message{Topic: "orders", Batch: true, Body: producer.MarshalMessageBatch(msgs...)}
}

func TestSelectorAgreesWithTheStockOneWhileAllBrokersAreUp(t *testing.T) {
	s, log := newLoggedSelector(t, route.RocketMQGoFNV)
	stock, queues := producer.NewHashQueueSelector(), layoutQueues("orders", selectorLayout)
	for i := range 200 {
		msg := selectorInput(fmt.Sprint("order-", i))
		if got, want := s.Select(msg, queues, ""), stock.Select(msg, queues, ""); got != want {
			t.Fatalf("order-%d went to %v, want %v", i, got, want)
		}
	}
	if log.Len() > 0 {
		t.Errorf("unexpected log: %s", log)
	}
}

func TestSelectorKeepsKeysInPlace(t *testing.T) {
	full := layoutQueues("orders", selectorLayout)
	for report, live := range map[string]Layout{
		"":                     selectorLayout,
		`\"a\" is down`:        {"b": 2, "c": 3},
		"has 8 queues, not 2":  {"a": 4, "b": 8, "c": 3},
		"has 1 queues, not 3":  {"a": 4, "b": 2, "c": 1},
		"is not in the layout": {"0": 4, "a": 4, "b": 2, "c": 3},
	} {
		s, log := newLoggedSelector(t, route.Modulo)
		queues := layoutQueues("orders", live)
		for key := range 50 {
			rand.New(rand.NewPCG(uint64(key), 0)).Shuffle(len(queues), reflect.Swapper(queues))
			want := full[key%len(full)]
			if want.QueueId >= live[want.BrokerName] {
				want = nil
			}
			if got := s.Select(selectorInput(strconv.Itoa(key)), queues, "b"); !reflect.DeepEqual(got, want) {
				t.Fatalf("with %v, key %d went to %v, want %v", live, key, got, want)
			}
		}
		if !strings.Contains(log.String(), report) {
			t.Errorf("with %v, the log does not say %q: %s", live, report, log)
		}
	}
}

func TestSelectorRoutesBatches(t *testing.T) {
	queues := layoutQueues("orders", selectorLayout)
	truncated := selectorInput("5", "5")
	truncated.Body = truncated.Body[:len(truncated.Body)-1]
	forwarded := primitive.NewMessage("orders", nil)
	forwarded.WithProperty("__SHARDINGKEY", "5")
	pinned := selectorInput("1", "1")
	pinned.Queue = queues[5]

	for _, test := range []struct {
		msg     *primitive.Message
		refusal string
	}{
		{selectorInput("5"), ""},
		{selectorInput("5", "5", "5"), ""},
		{selectorInput("", "5", "14"), ""},
		{forwarded, ""},
		{&primitive.Message{Topic: "orders", Batch: true, Body: producer.MarshalMessageBatch(forwarded, forwarded)}, ""},
		{pinned, ""},
		{selectorInput("5", "14", "6"), "different ones"},
		{selectorInput("5", "five"), "decimal number"},
		{truncated, "is not one"},
		{&primitive.Message{Topic: "orders", Batch: true, Body: make([]byte, 30)}, "is not one"},
	} {
		s, log := newLoggedSelector(t, route.Modulo)
		want := queues[5]
		if test.refusal != "" {
			want = nil
		}
		if got := s.Select(test.msg, queues, ""); got != want || !strings.Contains(log.String(), test.refusal) {
			t.Errorf("%v went to %v, want %v and %q in the log: %s", test.msg, got, want, test.refusal, log)
		}
	}
}

func TestSelectorWithoutKeys(t *testing.T) {
	queues := layoutQueues("orders", Layout{"a": 4, "c": 3})
	for want, selector := range map[int]route.Selector{1: route.Single, 7: route.Modulo} {
		s, _ := newLoggedSelector(t, selector)
		used := map[*primitive.MessageQueue]bool{}
		for range 50 {
			used[s.Select(selectorInput(""), queues, "")] = true
		}
		if len(used) != want || used[nil] || !used[queues[0]] {
			t.Errorf("used %v, want %d live queues", used, want)
		}
		if s.Select(selectorInput(""), nil, "") != nil || s.Select(nil, queues, "") != nil {
			t.Error("chose a queue with no queues or no message")
		}
	}
}

func TestSelectorFindsTheOneLiveQueueWithoutAKey(t *testing.T) {
	s, err := NewSelector(route.Murmur2, SelectorConfig{Layout: Layout{"a": 1, "b": 1}, Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		t.Fatal(err)
	}
	queues := layoutQueues("orders", Layout{"b": 1})
	for i := range 1000 {
		if s.Select(selectorInput(""), queues, "") == nil {
			t.Fatalf("message %d was refused", i)
		}
	}
}

func TestSelectorLayoutsByTopic(t *testing.T) {
	s, err := NewSelector(route.Modulo, SelectorConfig{Topics: map[string]Layout{"orders": {" a ": 3}}, Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		t.Fatal(err)
	}
	queues, msg := layoutQueues("orders", Layout{"a": 3}), selectorInput("7")
	if got := slices.Index(queues, s.Select(msg, queues, "")); got != 1 {
		t.Errorf("key 7 went to queue %d of 3", got)
	}
	if msg.Topic = "other"; s.Select(msg, queues, "") != nil {
		t.Error("a topic without a layout was routed")
	}
}

func TestSelectorRefusesBadConfiguration(t *testing.T) {
	for cause, cfg := range map[string]SelectorConfig{
		"SelectorConfig.Layout: no brokers": {},
		"name is empty":                     {Layout: Layout{" ": 1}},
		"listed twice":                      {Layout: Layout{"a": 1, "a ": 1}},
		"at least 1":                        {Layout: Layout{"a": 0}},
		"more than":                         {Layout: Layout{"a": math.MaxInt, "b": math.MaxInt}},
		`SelectorConfig.Topics["t"]`:        {Topics: map[string]Layout{"t": nil}},
	} {
		if _, err := NewSelector(route.Modulo, cfg); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("want an error that mentions %q, got %v", cause, err)
		}
	}
	if _, err := NewSelector(nil, SelectorConfig{Layout: selectorLayout}); err == nil {
		t.Error("a nil selector was accepted")
	}
}
