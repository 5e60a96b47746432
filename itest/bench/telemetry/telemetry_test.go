// Package telemetry_test measures what package telemetry adds to each message, with the OpenTelemetry SDK and no exporter.
package telemetry_test

import (
	"context"
	"slices"
	"testing"
	"time"

	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"

	"github.com/evenkeel/evenkeel/itest/bench/internal/measure"
	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
	"github.com/evenkeel/evenkeel/orderly/orderlytest"
	"github.com/evenkeel/evenkeel/telemetry"
)

// discarding keeps only samples. Storing every message would cost more than what is measured.
type discarding struct{ *orderlytest.Sink }

func (s discarding) Writer(topic string, queue int) driver.Writer {
	if topic == "sample" {
		return s.Sink.Writer(topic, queue)
	}
	return func(context.Context, driver.Batch) []driver.SinkError { return nil }
}

func must(b *testing.B, err error) {
	if err != nil {
		b.Fatal(err)
	}
}

// timed gives the time for each message, of which a step has perStep.
func timed(b *testing.B, name string, perStep int, step, finish func(context.Context) error) measure.Contender {
	return measure.Contender{Name: name, Run: func() float64 {
		const messages = 200_000
		began := time.Now()
		for range messages / perStep {
			must(b, step(b.Context()))
		}
		must(b, finish(b.Context()))
		return float64(time.Since(began)) / messages
	}}
}

func BenchmarkOverhead(b *testing.B) {
	for _, sampler := range []sdktrace.Sampler{sdktrace.NeverSample(), sdktrace.AlwaysSample()} {
		instruments, err := telemetry.New(telemetry.Config{
			System:         "kafka",
			TracerProvider: sdktrace.NewTracerProvider(sdktrace.WithSampler(sampler)),
			MeterProvider:  sdkmetric.NewMeterProvider(sdkmetric.WithReader(sdkmetric.NewManualReader())),
		})
		must(b, err)
		broker := orderlytest.NewBroker("t", "sample")
		plain, err := orderly.NewProducer(discarding{broker.NewSink(orderlytest.SinkConfig{})}, orderly.ProducerConfig{})
		must(b, err)
		traced, msg := instruments.Producer(plain), orderly.Message{Topic: "t", Key: []byte("k"), Value: make([]byte, 100)}
		b.Run(sampler.Description()+"/send", func(b *testing.B) {
			measure.Costs(b, "ns", 5,
				timed(b, "traced", 1, func(ctx context.Context) error { return traced.SendAsync(ctx, msg, nil) }, plain.Flush),
				timed(b, "plain", 1, func(ctx context.Context) error { return plain.SendAsync(ctx, msg, nil) }, plain.Flush))
		})
		msg.Topic = "sample"
		must(b, traced.Send(b.Context(), msg))
		batch := slices.Repeat(broker.Messages("sample"), 500)
		must(b, plain.Close(b.Context()))
		b.Run(sampler.Description()+"/handle", func(b *testing.B) {
			handle := instruments.Handler(func(context.Context, orderly.Message) error { return nil })
			measure.Costs(b, "ns", 5,
				timed(b, "traced", 1, func(ctx context.Context) error { return handle(ctx, batch[0]) }, context.Context.Err))
		})
		b.Run(sampler.Description()+"/batch-of-500", func(b *testing.B) {
			handle := instruments.BatchHandler(func(context.Context, []orderly.Message) error { return nil })
			measure.Costs(b, "ns", 5, timed(b, "traced", len(batch), func(ctx context.Context) error { return handle(ctx, batch) }, context.Context.Err))
		})
	}
}
