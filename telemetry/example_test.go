package telemetry_test

import (
	"context"
	"fmt"
	"log"

	"go.opentelemetry.io/otel"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/orderlytest"
	"github.com/evenkeel/evenkeel/telemetry"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func Example() {
	// A program has an exporter and an adapter in place of these.
	ctx, spans, broker := context.Background(), tracetest.NewSpanRecorder(), orderlytest.NewBroker("orders")
	otel.SetTracerProvider(sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans)))
	source := broker.NewSource(orderlytest.SourceConfig{Group: "shop", Topics: []string{"orders"}, StopAtEnd: true})
	producer, err := orderly.NewProducer(broker.NewSink(orderlytest.SinkConfig{}), orderly.ProducerConfig{})
	check(err)
	defer producer.Close(ctx)
	handle := func(context.Context, orderly.Message) error { return nil }

	instruments, err := telemetry.New(telemetry.Config{System: "kafka", Group: "shop"})
	check(err)
	err = instruments.Producer(producer).Send(ctx, orderly.Message{Topic: "orders", Key: []byte("7")})
	check(err)
	var monitor orderly.Monitor
	_, err = instruments.Watch(&monitor)
	check(err)
	err = orderly.Consume(ctx, source, instruments.Handler(handle), orderly.ConsumerConfig{Monitor: &monitor})
	check(err)

	send, process := spans.Ended()[0], spans.Ended()[1]
	fmt.Printf("%q is the parent of %q: %v\n", send.Name(), process.Name(), process.Parent().SpanID() == send.SpanContext().SpanID())
	// Output: "send orders" is the parent of "process orders": true
}
