// Package telemetry_test measures what package telemetry adds to each message, with the OpenTelemetry SDK and no exporter.
package telemetry_test

import (
	"context"
	"testing"
	"time"

	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"

	"github.com/evenkeel/evenkeel/core/route"
	"github.com/evenkeel/evenkeel/itest/bench/internal/measure"
	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
	"github.com/evenkeel/evenkeel/telemetry"
)

// lastOnly is a sink that keeps the last message.
type lastOnly struct{ last orderly.Message }

func (*lastOnly) Traits() driver.Traits {
	return driver.Traits{Selector: route.Murmur2, MessageBytes: 1 << 20, BatchMessages: 1024, BatchBytes: 1 << 20}
}

func (*lastOnly) Queues(context.Context, string) (int, error) { return 1, nil }

func (s *lastOnly) Writer(string, int) driver.Writer {
	return func(_ context.Context, batch driver.Batch) []driver.SinkError {
		s.last = batch.Messages[len(batch.Messages)-1]
		return nil
	}
}

func must(b *testing.B, err error) {
	if err != nil {
		b.Fatal(err)
	}
}

func timed(b *testing.B, name string, step, finish func(context.Context) error) measure.Contender {
	return measure.Contender{Name: name, Run: func() float64 {
		const messages = 200_000
		began := time.Now()
		for range messages {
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
		sink := new(lastOnly)
		plain, err := orderly.NewProducer(sink, orderly.ProducerConfig{})
		must(b, err)
		traced, msg := instruments.Producer(plain), orderly.Message{Topic: "t", Key: []byte("k"), Value: make([]byte, 100)}
		b.Run(sampler.Description()+"/send", func(b *testing.B) {
			measure.Costs(b, "ns", 5,
				timed(b, "traced", func(ctx context.Context) error { return traced.SendAsync(ctx, msg, nil) }, plain.Flush),
				timed(b, "plain", func(ctx context.Context) error { return plain.SendAsync(ctx, msg, nil) }, plain.Flush))
		})
		must(b, traced.Send(b.Context(), msg))
		must(b, plain.Close(b.Context()))
		b.Run(sampler.Description()+"/handle", func(b *testing.B) {
			handle := instruments.Handler(func(context.Context, orderly.Message) error { return nil })
			measure.Costs(b, "ns", 5,
				timed(b, "traced", func(ctx context.Context) error { return handle(ctx, sink.last) }, context.Context.Err))
		})
	}
}
