package telemetry

import (
	"context"
	"errors"
	"slices"
	"time"

	"go.opentelemetry.io/otel/attribute"
	semconv "go.opentelemetry.io/otel/semconv/v1.41.0"
	"go.opentelemetry.io/otel/trace"

	"github.com/evenkeel/evenkeel/orderly"
)

// Producer is an [orderly.Producer] whose messages each get a span, which they carry in their headers. It counts them in
// messaging.client.sent.messages, and times them in messaging.client.operation.duration.
type Producer struct {
	*orderly.Producer
	in *Instruments
}

// Producer wraps p.
func (in *Instruments) Producer(p *orderly.Producer) *Producer { return &Producer{p, in} }

// Send is [orderly.Producer.Send].
func (p *Producer) Send(ctx context.Context, msgs ...orderly.Message) error {
	msgs = slices.Clone(msgs)
	ends := make([]func(error), len(msgs))
	for i := range msgs {
		ends[i] = p.begin(ctx, &msgs[i])
	}
	err := p.Producer.Send(ctx, msgs...)
	for i, end := range ends {
		end(causeFor(err, i))
	}
	return err
}

// SendAsync is [orderly.Producer.SendAsync].
func (p *Producer) SendAsync(ctx context.Context, msg orderly.Message, done func(error)) error {
	end := p.begin(ctx, &msg)
	err := p.Producer.SendAsync(ctx, msg, func(err error) {
		end(causeFor(err, 0))
		if done != nil {
			done(err)
		}
	})
	if err != nil {
		end(causeFor(err, 0))
	}
	return err
}

func causeFor(err error, message int) error {
	if failure, ok := errors.AsType[*orderly.SendError](err); ok {
		return failure.Results[message].Err
	}
	return err
}

// begin starts the message's span, and gives the message headers of its own that name it.
func (p *Producer) begin(ctx context.Context, msg *orderly.Message) (end func(error)) {
	in, start := p.in, time.Now()
	attrs := []attribute.KeyValue{
		in.system, semconv.MessagingDestinationName(msg.Topic), semconv.MessagingOperationName("send"), semconv.MessagingOperationTypeSend,
	}
	ctx, span := in.tracer.Start(ctx, "send "+msg.Topic, trace.WithSpanKind(trace.SpanKindProducer), trace.WithAttributes(attrs...))
	// A message that is sent on still has the headers of its last hop.
	fields := in.propagator.Fields()
	msg.Headers = slices.DeleteFunc(slices.Clone(msg.Headers), func(h orderly.Header) bool { return slices.Contains(fields, h.Key) })
	in.propagator.Inject(ctx, carrier{msg})
	return func(err error) {
		if err != nil {
			attrs = append(attrs, semconv.ErrorType(err))
		}
		measure := attribute.NewSet(attrs...)
		in.sent.AddSet(ctx, 1, measure)
		in.sendTime.RecordSet(ctx, time.Since(start).Seconds(), measure)
		endSpan(span, err)
	}
}
