package rocketmq

import (
	"context"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/evenkeel/evenkeel/orderly"
)

type fakeRun struct {
	*fakeServer
	source  *Source
	result  chan error
	monitor orderly.Monitor
	handled []int64
}

func (s *fakeServer) sourceConfig() SourceConfig {
	return SourceConfig{NameServers: []string{fakeNameServer}, Client: ClientConfig{Dial: s.dial}, Group: "g", Topics: []string{fakeTopic}}
}

func (s *fakeServer) consume(cfg SourceConfig, work orderly.Handler) *fakeRun {
	return s.consumeWith(cfg, orderly.ConsumerConfig{Order: orderly.ByQueue}, work)
}

func (s *fakeServer) consumeWith(cfg SourceConfig, consumer orderly.ConsumerConfig, work orderly.Handler) *fakeRun {
	source, err := NewSource(cfg)
	if err != nil {
		s.t.Fatal(err)
	}
	r := &fakeRun{fakeServer: s, source: source, result: make(chan error, 1)}
	consumer.Logger, consumer.Monitor = s.logger(), &r.monitor
	go func() {
		r.result <- orderly.Consume(context.Background(), source, func(ctx context.Context, msg orderly.Message) error {
			if work != nil {
				if err := work(ctx, msg); err != nil {
					return err
				}
			}
			s.with(func() { r.handled = append(r.handled, msg.Origin.Offset) })
			return nil
		}, consumer)
	}()
	synctest.Wait()
	return r
}

func (r *fakeRun) stop() {
	r.t.Helper()
	_ = r.source.Close()
	if err := <-r.result; err != nil {
		r.t.Errorf("Consume: %v", err)
	}
}

func (r *fakeRun) wantHandled(from, to int64) {
	r.t.Helper()
	var got, want []int64
	for i := from; i < to; i++ {
		want = append(want, i)
	}
	if r.with(func() { got = slices.Clone(r.handled) }); !slices.Equal(got, want) {
		r.t.Errorf("handled %v, want %d up to %d", got, from, to)
	}
}

func wantErrorText(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got the error %v, want one that says %q", err, text)
	}
}
