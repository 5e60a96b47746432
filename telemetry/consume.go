package telemetry

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	semconv "go.opentelemetry.io/otel/semconv/v1.41.0"
	"go.opentelemetry.io/otel/trace"

	"github.com/evenkeel/evenkeel/orderly"
)

type panicError struct{}

func (panicError) Error() string     { return "the handler panicked" }
func (panicError) ErrorType() string { return "panic" }

// Handler runs each call of handle in a span that continues the producer's trace. It counts each message once in
// messaging.client.consumed.messages, and times each call in messaging.process.duration.
func (in *Instruments) Handler(handle orderly.Handler) orderly.Handler {
	return func(ctx context.Context, msg orderly.Message) (err error) {
		p := in.queues.get(orderly.Queue{Topic: msg.Topic, Broker: msg.Origin.Broker, ID: msg.Origin.Queue}, in.processOperation)
		ctx, span := in.tracer.Start(in.propagator.Extract(ctx, carrier{&msg}), p.name, p.span...)
		if msg.Attempt <= 1 {
			in.consumed.AddSet(ctx, 1, p.measure)
		}
		defer func(start time.Time) {
			in.processTime.RecordSet(ctx, time.Since(start).Seconds(), p.measureAfter(err))
			endSpan(span, err)
		}(time.Now())
		err = panicError{} // stays if handle does not return
		return handle(ctx, msg)
	}
}

func (in *Instruments) processOperation(queue orderly.Queue) *operation {
	return newOperation("process "+queue.Topic, trace.SpanKindConsumer,
		append(in.queueAttrs(queue), semconv.MessagingOperationName("process"), semconv.MessagingOperationTypeProcess)...)
}

func (in *Instruments) queueAttrs(queue orderly.Queue) []attribute.KeyValue {
	partition := strconv.Itoa(queue.ID)
	if queue.Broker != "" {
		partition = queue.Broker + "/" + partition
	}
	return append(in.consumer, semconv.MessagingDestinationName(queue.Topic), semconv.MessagingDestinationPartitionID(partition))
}

// Watch reports the monitor's state per queue until the registration is ended, in the gauges evenkeel.queue.buffered,
// evenkeel.queue.in_flight, evenkeel.queue.window and evenkeel.queue.oldest_age.
func (in *Instruments) Watch(monitor *orderly.Monitor) (metric.Registration, error) {
	if monitor == nil {
		return nil, errors.New("telemetry: Watch needs a monitor")
	}
	var errs []error
	gauge := func(name, unit, description string) metric.Float64ObservableGauge {
		g, err := in.meter.Float64ObservableGauge("evenkeel.queue."+name, metric.WithUnit(unit), metric.WithDescription(description))
		errs = append(errs, err)
		return g
	}
	buffered := gauge("buffered", "{message}", "Messages that wait for a handler.")
	inFlight := gauge("in_flight", "{message}", "Messages that are in a handler.")
	window := gauge("window", "{message}", "Messages that the queue may hold.")
	oldest := gauge("oldest_age", "s", "Time since the oldest unfinished message was read.")
	if err := errors.Join(errs...); err != nil {
		return nil, fmt.Errorf("telemetry: %w", err)
	}
	return in.meter.RegisterCallback(func(_ context.Context, o metric.Observer) error {
		for _, state := range monitor.Snapshot() {
			attrs := metric.WithAttributes(in.queueAttrs(state.Queue)...)
			var age time.Duration
			if state.Oldest != nil {
				age = state.Oldest.Age
			}
			o.ObserveFloat64(buffered, float64(state.Buffered), attrs)
			o.ObserveFloat64(inFlight, float64(state.InFlight), attrs)
			o.ObserveFloat64(window, float64(state.Window), attrs)
			o.ObserveFloat64(oldest, age.Seconds(), attrs)
		}
		return nil
	}, buffered, inFlight, window, oldest)
}
