package telemetry

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"strings"
	"time"

	"go.opentelemetry.io/otel/attribute"
	semconv "go.opentelemetry.io/otel/semconv/v1.41.0"
	"go.opentelemetry.io/otel/trace"

	"github.com/evenkeel/evenkeel/orderly"
)

// maxLinks is the SDK's default limit on a span's links. It drops what is over, so reading more headers would be wasted.
const maxLinks = 128

type panicError struct{}

func (panicError) Error() string     { return "the handler panicked" }
func (panicError) ErrorType() string { return "panic" }

// Handler runs each call of handle in a span that continues the producer's trace. It times each call in
// messaging.process.duration, and counts a message in messaging.client.consumed.messages once it is handled.
func (in *Instruments) Handler(handle orderly.Handler) orderly.Handler {
	if handle == nil {
		return nil // Consume names the mistake.
	}
	return func(ctx context.Context, msg orderly.Message) (err error) {
		op := in.queues.get(msg.Queue(), in.queueOperation)
		ctx, span := in.tracer.Start(in.propagator.Extract(ctx, carrier{&msg}), op.name, op.span...)
		if span.IsRecording() {
			span.SetAttributes(in.offset.Int64(msg.Origin.Offset))
		}
		defer func(start time.Time) {
			if err == nil {
				in.consumed.AddSet(ctx, 1, op.measure)
			}
			in.endCall(ctx, op, span, start, err)
		}(time.Now())
		err = panicError{} // stays if handle does not return
		return handle(ctx, msg)
	}
}

// BatchHandler is [Instruments.Handler] for batches. A batch has many senders, so its span has no parent among them.
// It has a link to each of the first 128 messages' spans instead, with the message's queue and offset.
func (in *Instruments) BatchHandler(handle orderly.BatchHandler) orderly.BatchHandler {
	if handle == nil {
		return nil
	}
	return func(ctx context.Context, msgs []orderly.Message) (err error) {
		op := in.batches.get(soleTopic(msgs), in.batchOperation)
		ctx, span := in.tracer.Start(ctx, op.name, op.span...)
		if span.IsRecording() {
			span.SetAttributes(semconv.MessagingBatchMessageCount(len(msgs)))
			for i := range min(len(msgs), maxLinks) {
				span.AddLink(in.link(&msgs[i]))
			}
		}
		defer func(start time.Time) {
			in.countConsumed(ctx, msgs[:handled(err, len(msgs))])
			in.endCall(ctx, op, span, start, err)
		}(time.Now())
		err = panicError{}
		return handle(ctx, msgs)
	}
}

func (in *Instruments) endCall(ctx context.Context, op *operation, span trace.Span, start time.Time, err error) {
	in.processTime.RecordSet(ctx, time.Since(start).Seconds(), op.measureAfter(err))
	endSpan(span, err)
}

// soleTopic returns the topic of all the messages, or "" if they have several.
func soleTopic(msgs []orderly.Message) string {
	if len(msgs) == 0 || slices.ContainsFunc(msgs, func(msg orderly.Message) bool { return msg.Topic != msgs[0].Topic }) {
		return ""
	}
	return msgs[0].Topic
}

// handled returns how many messages of a batch its handler's result says are done.
func handled(err error, size int) int {
	if err == nil {
		return size
	}
	if partial, _ := errors.AsType[*orderly.BatchError](err); partial != nil && partial.Index >= 0 && partial.Index < size {
		return partial.Index
	}
	return 0
}

func (in *Instruments) countConsumed(ctx context.Context, msgs []orderly.Message) {
	counts := map[orderly.Queue]int64{}
	for i := range msgs {
		counts[msgs[i].Queue()]++
	}
	for queue, count := range counts {
		in.consumed.AddSet(ctx, count, in.queues.get(queue, in.queueOperation).measure)
	}
}

func (in *Instruments) link(msg *orderly.Message) trace.Link {
	sender := in.propagator.Extract(context.Background(), carrier{msg})
	return trace.LinkFromContext(sender, append(queueAttrs(msg.Queue()), in.offset.Int64(msg.Origin.Offset))...)
}

func (in *Instruments) queueOperation(queue orderly.Queue) *operation {
	return in.processOperation(queue.Topic, queueAttrs(queue))
}

func (in *Instruments) batchOperation(topic string) *operation {
	if topic == "" {
		return in.processOperation("", nil)
	}
	return in.processOperation(topic, []attribute.KeyValue{semconv.MessagingDestinationName(topic)})
}

func (in *Instruments) processOperation(topic string, destination []attribute.KeyValue) *operation {
	return newOperation(strings.TrimSpace("process "+topic), trace.SpanKindConsumer,
		append(slices.Concat(in.consumer, destination), semconv.MessagingOperationName("process"), semconv.MessagingOperationTypeProcess)...)
}

func queueAttrs(queue orderly.Queue) []attribute.KeyValue {
	partition := strconv.Itoa(queue.ID)
	if queue.Broker != "" {
		partition = queue.Broker + "/" + partition
	}
	return []attribute.KeyValue{semconv.MessagingDestinationName(queue.Topic), semconv.MessagingDestinationPartitionID(partition)}
}
