package kafka

import (
	"bytes"
	"errors"
	"log/slog"
	"slices"
	"strings"
	"testing"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kfake"

	"github.com/evenkeel/evenkeel/core/route"
)

func TestSelectorUnderAWriter(t *testing.T) {
	cluster := kfake.MustCluster(kfake.NumBrokers(1), kfake.SeedTopics(12, "orders"))
	defer cluster.Close()
	transport := &kafkago.Transport{}
	defer transport.CloseIdleConnections()
	var log bytes.Buffer
	stored := make(chan kafkago.Message, 3)
	writer := &kafkago.Writer{
		Addr: kafkago.TCP(cluster.ListenAddrs()...), Topic: "orders", Transport: transport,
		RequiredAcks: kafkago.RequireAll, BatchTimeout: time.Millisecond,
		Balancer: NewSelector(route.Modulo, SelectorConfig{Logger: slog.New(slog.NewTextHandler(&log, nil))}),
		Completion: func(msgs []kafkago.Message, err error) {
			if err == nil {
				stored <- msgs[0]
			}
		},
	}
	err := writer.WriteMessages(t.Context(), kafkago.Message{Key: []byte("17")}, kafkago.Message{Key: []byte("x")})
	if err := writer.Close(); err != nil {
		t.Fatal(err)
	}

	var each kafkago.WriteErrors
	if !errors.As(err, &each) || each[0] != nil || each[1] == nil {
		t.Fatalf("want only the second message refused, got %v", err)
	}
	if msg := <-stored; msg.Partition != 5 || len(stored) > 0 {
		t.Errorf("key 17 went to partition %d of 12, and %d more were stored", msg.Partition, len(stored))
	}
	if !strings.Contains(log.String(), "decimal number") {
		t.Errorf("the log does not name the cause: %s", &log)
	}
}

func TestSelectorWithoutKeys(t *testing.T) {
	for _, test := range []struct {
		selector route.Selector
		key      []byte
		want     []int
	}{
		{route.Murmur2, nil, []int{10, 11, 12, 13}},
		{route.Single, nil, []int{10}},
		{route.CRC32, []byte{}, []int{10, 11, 12, 13}},
		{route.JavaHash, []byte{}, []int{10}},
		{nil, nil, []int{-1}},
	} {
		s := NewSelector(test.selector, SelectorConfig{Logger: slog.New(slog.DiscardHandler)})
		var used []int
		for range 100 {
			used = append(used, s.Balance(kafkago.Message{Key: test.key}, 10, 11, 12, 13))
		}
		slices.Sort(used)
		if used = slices.Compact(used); !slices.Equal(used, test.want) {
			t.Errorf("used partitions %v, want %v", used, test.want)
		}
	}
}
