package telemetry

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"go.opentelemetry.io/otel/metric"

	"github.com/evenkeel/evenkeel/orderly"
)

var queueGauges = []struct {
	name, unit, description string
	read                    func(orderly.QueueState) float64
}{
	{"lag", "{message}", "Messages that are still to be handled, read or not.", func(q orderly.QueueState) float64 { return float64(q.Lag) }},
	{"failing", "{key}", "Keys whose last call failed, up to 100.", func(q orderly.QueueState) float64 { return float64(len(q.Failing)) }},
	{"set_aside", "{key}", "Keys that the queue has gone on without.", func(q orderly.QueueState) float64 { return float64(q.SetAside) }},
	{"buffered", "{message}", "Messages that wait for a handler.", func(q orderly.QueueState) float64 { return float64(q.Buffered) }},
	{"in_flight", "{message}", "Messages that are in a handler.", func(q orderly.QueueState) float64 { return float64(q.InFlight) }},
	{"window", "{message}", "Messages that the queue may hold.", func(q orderly.QueueState) float64 { return float64(q.Window) }},
	{"oldest_age", "s", "Time since the oldest unfinished message was read.", func(q orderly.QueueState) float64 {
		if q.Oldest == nil {
			return 0
		}
		return q.Oldest.Age.Seconds()
	}},
}

var consumerCounters = []struct {
	name, unit, description string
	read                    func(orderly.Totals) int64
}{
	{"failures", "{call}", "Calls that failed, and led to a retry or a dead letter.", func(t orderly.Totals) int64 { return t.Failures }},
	{"dead_letters", "{message}", "Messages that were stored as dead letters.", func(t orderly.Totals) int64 { return t.DeadLetters }},
	{"skipped", "{message}", "Messages that an operator gave up.", func(t orderly.Totals) int64 { return t.Skipped }},
	{"queues_assigned", "{queue}", "Queues that were taken.", func(t orderly.Totals) int64 { return t.Assigned }},
	{"queues_revoked", "{queue}", "Queues that were handed over.", func(t orderly.Totals) int64 { return t.Revoked }},
	{"queues_lost", "{queue}", "Queues that were taken away with no handover.", func(t orderly.Totals) int64 { return t.Lost }},
}

// Watch reports what the monitor shows, until the registration is ended: each queue's state in the gauges
// evenkeel.queue.*, and the totals in the counters evenkeel.consumer.*. Consumers of one group in one process should
// share a Monitor, since their totals have the same attributes.
func (in *Instruments) Watch(monitor *orderly.Monitor) (metric.Registration, error) {
	if monitor == nil {
		return nil, errors.New("telemetry: Watch needs a monitor")
	}
	var all []metric.Observable
	var gauges []metric.Float64Observable
	var counters []metric.Int64Observable
	for _, g := range queueGauges {
		gauge, err := in.meter.Float64ObservableGauge("evenkeel.queue."+g.name, metric.WithUnit(g.unit), metric.WithDescription(g.description))
		if err != nil {
			return nil, fmt.Errorf("telemetry: %w", err)
		}
		all, gauges = append(all, gauge), append(gauges, gauge)
	}
	for _, c := range consumerCounters {
		counter, err := in.meter.Int64ObservableCounter("evenkeel.consumer."+c.name, metric.WithUnit(c.unit), metric.WithDescription(c.description))
		if err != nil {
			return nil, fmt.Errorf("telemetry: %w", err)
		}
		all, counters = append(all, counter), append(counters, counter)
	}
	return in.meter.RegisterCallback(func(_ context.Context, o metric.Observer) error {
		for _, state := range monitor.Snapshot() {
			attrs := metric.WithAttributes(slices.Concat(in.consumer, queueAttrs(state.Queue))...)
			for i, g := range queueGauges {
				o.ObserveFloat64(gauges[i], g.read(state), attrs)
			}
		}
		totals, attrs := monitor.Totals(), metric.WithAttributes(in.consumer...)
		for i, c := range consumerCounters {
			o.ObserveInt64(counters[i], c.read(totals), attrs)
		}
		return nil
	}, all...)
}
