package telemetry_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kfake"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/telemetry"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// TestTraceAndMetricsFromProducerToHandler sends one message each way and one that is too large. The first one's
// handler panics once.
func TestTraceAndMetricsFromProducerToHandler(t *testing.T) {
	cluster := kfake.MustCluster(kfake.NumBrokers(1), kfake.SeedTopics(1, "t"))
	defer cluster.Close()
	spans, metrics := tracetest.NewSpanRecorder(), sdkmetric.NewManualReader()
	tracers := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans))
	instruments, err := telemetry.New(telemetry.Config{
		System: " Kafka", Group: "g", TracerProvider: tracers, MeterProvider: sdkmetric.NewMeterProvider(sdkmetric.WithReader(metrics)),
	})
	must(t, err)

	sink, err := kafka.NewSink(kafka.SinkConfig{Brokers: cluster.ListenAddrs()})
	must(t, err)
	defer sink.Close()
	plain, err := orderly.NewProducer(sink, orderly.ProducerConfig{})
	must(t, err)
	producer := instruments.Producer(plain)
	ctx, stop := context.WithTimeout(t.Context(), 2*time.Minute)
	defer stop()
	request, root := tracers.Tracer("test").Start(ctx, "request")
	stale := []orderly.Header{{Key: "traceparent", Value: []byte("of an earlier hop")}}
	msg := orderly.Message{Topic: "t", Key: []byte("k"), Headers: stale}
	if err := producer.Send(request, msg, orderly.Message{Topic: "t", Value: make([]byte, 2<<20)}); !errors.Is(err, orderly.ErrTooLarge) {
		t.Fatal(err)
	}
	must(t, producer.SendAsync(request, msg, nil))
	must(t, producer.Close(ctx))
	if string(stale[0].Value) != "of an earlier hop" {
		t.Error("the caller's headers were changed")
	}

	source, err := kafka.NewSource(kafka.SourceConfig{Brokers: cluster.ListenAddrs(), Group: "g", Topics: []string{"t"}})
	must(t, err)
	defer source.Close()
	monitor := new(orderly.Monitor)
	_, err = instruments.Watch(monitor)
	must(t, err)
	var during map[string]float64
	must(t, orderly.Consume(ctx, source, instruments.Handler(func(_ context.Context, m orderly.Message) error {
		if m.Origin.Offset == 0 && m.Attempt == 1 {
			panic("once")
		}
		if len(m.Headers) != 1 {
			t.Errorf("headers: %s", m.Headers)
		}
		if m.Origin.Offset == 1 {
			during = collect(t, metrics)
			stop()
		}
		return nil
	}), orderly.ConsumerConfig{Monitor: monitor, Logger: slog.New(slog.DiscardHandler)}))

	names, got := map[string]string{root.SpanContext().SpanID().String(): "request"}, map[string]float64{}
	for _, span := range spans.Ended() {
		names[span.SpanContext().SpanID().String()] = span.Name()
		got[fmt.Sprintf("%s < %s %v", span.Name(), names[span.Parent().SpanID().String()], span.Status().Code == codes.Error)]++
	}
	same(t, got, map[string]float64{
		"send t < request false": 2, "send t < request true": 1, "process t < send t false": 2, "process t < send t true": 1,
	})
	same(t, collect(t, metrics), map[string]float64{
		"messaging.client.sent.messages kafka t ok": 2, "messaging.client.sent.messages kafka t failed": 1,
		"messaging.client.operation.duration kafka t ok": 2, "messaging.client.operation.duration kafka t failed": 1,
		"messaging.client.consumed.messages kafka t ok": 2,
		"messaging.process.duration kafka t ok":         2, "messaging.process.duration kafka t failed": 1,
	})
	if during["evenkeel.queue.in_flight kafka t ok"] != 1 || during["evenkeel.queue.window kafka t ok"] != 4096 || during["evenkeel.queue.oldest_age kafka t ok"] < 0.1 {
		t.Errorf("gauges: %v", during)
	}
}

func same(t *testing.T, got, want map[string]float64) {
	t.Helper()
	if !maps.Equal(got, want) {
		t.Errorf("got  %v\nwant %v", got, want)
	}
}

// collect gives each series' value, or its count if it is a histogram.
func collect(t *testing.T, reader sdkmetric.Reader) map[string]float64 {
	var data metricdata.ResourceMetrics
	if err := reader.Collect(t.Context(), &data); err != nil {
		t.Error(err)
	}
	values := map[string]float64{}
	for _, m := range data.ScopeMetrics[0].Metrics {
		record := func(attrs attribute.Set, value float64) {
			system, _ := attrs.Value("messaging.system")
			topic, _ := attrs.Value("messaging.destination.name")
			result := map[bool]string{false: "ok", true: "failed"}[attrs.HasValue("error.type")]
			values[fmt.Sprint(m.Name, " ", system.AsString(), " ", topic.AsString(), " ", result)] = value
		}
		switch series := m.Data.(type) {
		case metricdata.Sum[int64]:
			for _, p := range series.DataPoints {
				record(p.Attributes, float64(p.Value))
			}
		case metricdata.Gauge[float64]:
			for _, p := range series.DataPoints {
				record(p.Attributes, p.Value)
			}
		case metricdata.Histogram[float64]:
			for _, p := range series.DataPoints {
				record(p.Attributes, float64(p.Count))
			}
		}
	}
	return values
}
