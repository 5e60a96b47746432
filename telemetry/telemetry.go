// Package telemetry adds OpenTelemetry metrics and traces to package orderly, under the messaging conventions of
// semconv v1.41.0. It uses only the OpenTelemetry API, and no other package of evenkeel imports it.
package telemetry

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/propagation"
	semconv "go.opentelemetry.io/otel/semconv/v1.41.0"
	"go.opentelemetry.io/otel/semconv/v1.41.0/messagingconv"
	"go.opentelemetry.io/otel/trace"

	"github.com/evenkeel/evenkeel/orderly"
)

const scope = "github.com/evenkeel/evenkeel/telemetry"

// Config describes what is instrumented. Only System is required.
type Config struct {
	// System is the value of messaging.system: "kafka", "rocketmq" or "rabbitmq".
	System string
	// Group is the consumer group, if there is one.
	Group string

	// TracerProvider and MeterProvider default to the global ones.
	TracerProvider trace.TracerProvider
	MeterProvider  metric.MeterProvider
	// Propagator writes and reads the headers. Default: W3C trace context and baggage.
	Propagator propagation.TextMapPropagator
}

// Instruments wraps handlers and producers. It is safe for concurrent use.
type Instruments struct {
	system     attribute.KeyValue
	consumer   []attribute.KeyValue // system, and the group if there is one
	offset     attribute.Key
	tracer     trace.Tracer
	meter      metric.Meter
	propagator propagation.TextMapPropagator
	fields     []string // the headers that it writes

	topics  operations[string]
	queues  operations[orderly.Queue]
	batches operations[string] // by topic, or "" for several

	sent        messagingconv.ClientSentMessages
	sendTime    messagingconv.ClientOperationDuration
	consumed    messagingconv.ClientConsumedMessages
	processTime messagingconv.ProcessDuration
}

// New creates the instruments.
func New(cfg Config) (*Instruments, error) {
	system := strings.ToLower(strings.TrimSpace(cfg.System))
	if system == "" {
		return nil, errors.New(`telemetry: Config.System is empty; use "kafka", "rocketmq" or "rabbitmq"`)
	}
	if cfg.TracerProvider == nil {
		cfg.TracerProvider = otel.GetTracerProvider()
	}
	if cfg.MeterProvider == nil {
		cfg.MeterProvider = otel.GetMeterProvider()
	}
	if cfg.Propagator == nil {
		cfg.Propagator = propagation.NewCompositeTextMapPropagator(propagation.TraceContext{}, propagation.Baggage{})
	}
	in := &Instruments{
		system: semconv.MessagingSystemKey.String(system), propagator: cfg.Propagator, fields: cfg.Propagator.Fields(),
		tracer: cfg.TracerProvider.Tracer(scope, trace.WithSchemaURL(semconv.SchemaURL)),
		meter:  cfg.MeterProvider.Meter(scope, metric.WithSchemaURL(semconv.SchemaURL)),
	}
	if in.offset = "evenkeel.offset"; system == "kafka" {
		in.offset = semconv.MessagingKafkaOffsetKey // The conventions have none for the other brokers.
	}
	in.consumer = []attribute.KeyValue{in.system}
	if cfg.Group != "" {
		in.consumer = slices.Clip(append(in.consumer, semconv.MessagingConsumerGroupName(cfg.Group)))
	}
	// The conventions' buckets. The SDK's own suit milliseconds.
	seconds := metric.WithExplicitBucketBoundaries(0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
	var errs [4]error
	in.sent, errs[0] = messagingconv.NewClientSentMessages(in.meter)
	in.sendTime, errs[1] = messagingconv.NewClientOperationDuration(in.meter, seconds)
	in.consumed, errs[2] = messagingconv.NewClientConsumedMessages(in.meter)
	in.processTime, errs[3] = messagingconv.NewProcessDuration(in.meter, seconds)
	if err := errors.Join(errs[:]...); err != nil {
		return nil, fmt.Errorf("telemetry: %w", err)
	}
	return in, nil
}

// endSpan records the result on the span.
func endSpan(span trace.Span, err error) {
	if err != nil {
		span.SetAttributes(semconv.ErrorType(err))
		span.SetStatus(codes.Error, err.Error())
	}
	span.End()
}

// carrier lets a propagator read and write a message's headers.
type carrier struct{ msg *orderly.Message }

func (c carrier) Get(key string) string {
	value, _ := c.msg.Header(key)
	return string(value)
}

func (c carrier) Set(key, value string) {
	c.msg.Headers = append(c.msg.Headers, orderly.Header{Key: key, Value: []byte(value)})
}

func (c carrier) Keys() []string {
	keys := make([]string, len(c.msg.Headers))
	for i, h := range c.msg.Headers {
		keys[i] = h.Key
	}
	return keys
}
