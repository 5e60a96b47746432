package telemetry

import (
	"context"
	"errors"
	"slices"
	"time"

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
	sends := make([]sending, len(msgs))
	for i := range msgs {
		sends[i] = p.begin(ctx, &msgs[i])
	}
	err := p.Producer.Send(ctx, msgs...)
	for i, s := range sends {
		s.end(causeFor(err, i))
	}
	return err
}

// SendAsync is [orderly.Producer.SendAsync].
func (p *Producer) SendAsync(ctx context.Context, msg orderly.Message, done func(error)) error {
	s := p.begin(ctx, &msg)
	err := p.Producer.SendAsync(ctx, msg, func(err error) {
		s.end(causeFor(err, 0))
		if done != nil {
			done(err)
		}
	})
	if err != nil {
		s.end(causeFor(err, 0))
	}
	return err
}

func causeFor(err error, message int) error {
	if failure, ok := errors.AsType[*orderly.SendError](err); ok {
		return failure.Results[message].Err
	}
	return err
}

// sending is one message's send, under way.
type sending struct {
	in        *Instruments
	operation *operation
	ctx       context.Context
	span      trace.Span
	start     time.Time
}

// begin starts the message's span, and gives the message headers of its own that name it.
func (p *Producer) begin(ctx context.Context, msg *orderly.Message) sending {
	in := p.in
	s := sending{in: in, operation: in.topics.get(msg.Topic, in.sendOperation), start: time.Now()}
	s.ctx, s.span = in.tracer.Start(ctx, s.operation.name, s.operation.span...)
	// A message that is sent on still has the headers of its last hop.
	msg.Headers = slices.DeleteFunc(slices.Clone(msg.Headers), func(h orderly.Header) bool { return slices.Contains(in.fields, h.Key) })
	in.propagator.Inject(s.ctx, carrier{msg})
	return s
}

func (in *Instruments) sendOperation(topic string) *operation {
	return newOperation("send "+topic, trace.SpanKindProducer,
		in.system, semconv.MessagingDestinationName(topic), semconv.MessagingOperationName("send"), semconv.MessagingOperationTypeSend)
}

func (s sending) end(err error) {
	measure := s.operation.measureAfter(err)
	s.in.sent.AddSet(s.ctx, 1, measure)
	s.in.sendTime.RecordSet(s.ctx, time.Since(s.start).Seconds(), measure)
	endSpan(s.span, err)
}
