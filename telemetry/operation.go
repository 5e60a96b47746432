package telemetry

import (
	"sync"

	"go.opentelemetry.io/otel/attribute"
	semconv "go.opentelemetry.io/otel/semconv/v1.41.0"
	"go.opentelemetry.io/otel/trace"
)

// operation is what all messages of one topic or queue share. Building it for each would cost more than the rest.
type operation struct {
	name    string
	span    []trace.SpanStartOption
	measure attribute.Set
}

func newOperation(name string, kind trace.SpanKind, attrs ...attribute.KeyValue) *operation {
	return &operation{name, []trace.SpanStartOption{trace.WithSpanKind(kind), trace.WithAttributes(attrs...)}, attribute.NewSet(attrs...)}
}

// measureAfter returns the attributes for the measurements of an operation that ended with err.
func (o *operation) measureAfter(err error) attribute.Set {
	if err == nil {
		return o.measure
	}
	return attribute.NewSet(append(o.measure.ToSlice(), semconv.ErrorType(err))...)
}

// operations builds each key's operation once.
type operations[K comparable] struct{ built sync.Map }

func (o *operations[K]) get(key K, build func(K) *operation) *operation {
	cached, ok := o.built.Load(key)
	if !ok {
		cached, _ = o.built.LoadOrStore(key, build(key))
	}
	found, _ := cached.(*operation)
	return found
}
