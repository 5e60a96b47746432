package telemetry_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"

	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/orderlytest"
	"github.com/evenkeel/evenkeel/telemetry"
)

var errOnPurpose = errors.New("failing on purpose")

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// rig has instruments that record into memory, and a broker with the topics t and u.
type rig struct {
	*testing.T
	*telemetry.Instruments
	system   string
	spans    *tracetest.SpanRecorder
	metrics  sdkmetric.Reader
	tracer   trace.Tracer
	broker   *orderlytest.Broker
	producer *telemetry.Producer
	cfg      orderly.ConsumerConfig
}

func newRig(t *testing.T, system string) *rig {
	r := &rig{
		T: t, system: system, spans: tracetest.NewSpanRecorder(), metrics: sdkmetric.NewManualReader(),
		broker: orderlytest.NewBroker("t", "u"), cfg: orderly.ConsumerConfig{Logger: slog.New(slog.DiscardHandler)},
	}
	tracers := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(r.spans))
	var err error
	r.Instruments, err = telemetry.New(telemetry.Config{
		System: " " + strings.ToUpper(system), Group: "g",
		TracerProvider: tracers, MeterProvider: sdkmetric.NewMeterProvider(sdkmetric.WithReader(r.metrics)),
	})
	must(t, err)
	plain, err := orderly.NewProducer(r.broker.NewSink(orderlytest.SinkConfig{}), orderly.ProducerConfig{})
	must(t, err)
	t.Cleanup(func() { must(t, plain.Close(context.Background())) })
	r.tracer, r.producer = tracers.Tracer("test"), r.Producer(plain)
	return r
}

func (r *rig) source() *orderlytest.Source {
	return r.broker.NewSource(orderlytest.SourceConfig{Group: "g", Topics: []string{"t", "u"}, StopAtEnd: true})
}

func (r *rig) send(topic string, keys ...string) {
	for _, key := range keys {
		must(r.T, r.producer.Send(r.Context(), orderly.Message{Topic: topic, Key: []byte(key)}))
	}
}

// pick returns the values of those keys that are among the attributes.
func pick(attrs []attribute.KeyValue, keys ...attribute.Key) (text string) {
	set := attribute.NewSet(attrs...)
	for _, key := range keys {
		if value, found := set.Value(key); found {
			text += fmt.Sprint(" ", value.AsInterface())
		}
	}
	return text
}

const topicKey, queueKey = "messaging.destination.name", "messaging.destination.partition.id"

// TestTraceAndMetricsFromProducerToHandler sends one message each way and one that is too large. The first one's
// handler panics once, and then asks for a retry.
func TestTraceAndMetricsFromProducerToHandler(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, "kafka")
		request, root := r.tracer.Start(t.Context(), "request")
		stale := []orderly.Header{{Key: "traceparent", Value: []byte("of an earlier hop")}}
		msg := orderly.Message{Topic: "t", Key: []byte("k"), Headers: stale}
		if err := r.producer.Send(request, msg, orderly.Message{Topic: "t", Value: make([]byte, 2<<20)}); !errors.Is(err, orderly.ErrTooLarge) {
			t.Fatal(err)
		}
		must(t, r.producer.SendAsync(request, msg, nil))
		must(t, r.producer.Flush(t.Context()))
		if string(stale[0].Value) != "of an earlier hop" {
			t.Error("the caller's headers were changed")
		}

		calls := 0
		must(t, orderly.Consume(t.Context(), r.source(), r.Handler(func(_ context.Context, m orderly.Message) error {
			if len(m.Headers) != 1 {
				t.Errorf("headers: %s", m.Headers)
			}
			switch calls++; calls {
			case 1:
				return orderly.RetryAfter(errOnPurpose, time.Second)
			case 2:
				panic("once")
			}
			return nil
		}), r.cfg))

		names, got := map[trace.SpanID]string{root.SpanContext().SpanID(): "request"}, map[string]float64{}
		for _, span := range r.spans.Ended() {
			names[span.SpanContext().SpanID()] = span.Name()
			place := pick(span.Attributes(), queueKey, "messaging.kafka.offset")
			got[fmt.Sprintf("%s%s < %s %v", span.Name(), place, names[span.Parent().SpanID()], span.Status().Code == codes.Error)]++
		}
		same(t, got, map[string]float64{
			"send t < request false": 2, "send t < request true": 1,
			"process t 0 0 < send t true": 2, "process t 0 0 < send t false": 1, "process t 0 1 < send t false": 1,
		})
		same(t, r.collect(), map[string]float64{
			"messaging.client.sent.messages t": 2, "messaging.client.sent.messages t failed": 1,
			"messaging.client.operation.duration t": 2, "messaging.client.operation.duration t failed": 1,
			"messaging.process.duration t": 2, "messaging.process.duration t failed": 2,
			"messaging.client.consumed.messages t": 2,
		})
	})
}

func TestBatchLinksToItsSendersAndCountsWhatIsDone(t *testing.T) {
	r := newRig(t, "rocketmq")
	r.send("t", "a", "b")
	r.send("u", "c")
	msgs := append(r.broker.Messages("t"), r.broker.Messages("u")...)
	for _, result := range []error{&orderly.BatchError{Index: 1, Err: errOnPurpose}, &orderly.BatchError{Index: 9}, errOnPurpose, nil} {
		if err := r.BatchHandler(func(context.Context, []orderly.Message) error { return result })(t.Context(), msgs); !errors.Is(err, result) {
			t.Errorf("got %v, want %v", err, result)
		}
	}
	sends, batch := r.spans.Ended()[:3], r.spans.Ended()[3]
	described := batch.Name() + pick(batch.Attributes(), topicKey, "messaging.batch.message_count")
	for i, link := range batch.Links() {
		described += fmt.Sprint(",", pick(link.Attributes, topicKey, queueKey, "evenkeel.offset"), " ", link.SpanContext.SpanID() == sends[i].SpanContext().SpanID())
	}
	if want := "process 3, t 0 0 true, t 0 1 true, u 0 0 true"; described != want {
		t.Errorf("the span is %q, want %q", described, want)
	}
	r.expect(map[string]float64{
		"messaging.client.consumed.messages t": 3, "messaging.client.consumed.messages u": 1,
		"messaging.process.duration": 1, "messaging.process.duration failed": 3,
	})
}

func TestBatchThatIsHalvedCountsEachMessageOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, "kafka")
		r.send("t", "a", "b", "c", "d")
		r.cfg.BatchWait, r.cfg.Workers = time.Second, 1
		must(t, orderly.ConsumeBatches(t.Context(), r.source(), r.BatchHandler(func(_ context.Context, msgs []orderly.Message) error {
			if len(msgs) == 4 {
				panic("too many")
			}
			return nil
		}), r.cfg))
		r.expect(map[string]float64{"messaging.client.consumed.messages t": 4, "messaging.process.duration t failed": 1})
	})
}

func TestWatchShowsLagFailuresAndRebalances(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, "kafka")
		r.send("t", "stuck", "stuck", "slow", "bad", "fine")
		var control orderly.Control
		r.cfg.Monitor, r.cfg.Control, r.cfg.RetryMin = new(orderly.Monitor), &control, time.Hour
		r.cfg.DeadLetter = func(context.Context, orderly.Message, error) error { return nil }
		_, err := r.Watch(r.cfg.Monitor)
		must(t, err)
		result := make(chan error)
		go func() {
			result <- orderly.Consume(t.Context(), r.source(), func(_ context.Context, msg orderly.Message) error {
				if string(msg.Key) == "slow" {
					time.Sleep(20 * time.Second)
				}
				return map[int64]error{0: errOnPurpose, 3: orderly.Permanent(errOnPurpose)}[msg.Origin.Offset]
			}, r.cfg)
		}()
		time.Sleep(10 * time.Second)
		r.expect(map[string]float64{
			"evenkeel.queue.lag t": 3, "evenkeel.queue.lag u": 0, "evenkeel.queue.failing t": 1, "evenkeel.queue.set_aside t": 0,
			"evenkeel.queue.buffered t": 2, "evenkeel.queue.in_flight t": 1, "evenkeel.queue.oldest_age t": 10,
			"evenkeel.queue.window t":    float64(r.cfg.Monitor.Snapshot()[0].Window),
			"evenkeel.consumer.failures": 2, "evenkeel.consumer.dead_letters": 1, "evenkeel.consumer.queues_assigned": 2,
		})
		must(t, control.Skip(orderly.Queue{Topic: "t"}, 0))
		must(t, <-result)
		r.expect(map[string]float64{
			"evenkeel.consumer.skipped": 1, "evenkeel.consumer.dead_letters": 2,
			"evenkeel.consumer.queues_revoked": 2, "evenkeel.consumer.queues_lost": 0,
		})
	})
}

// expect compares the series that it is given, and ignores the others.
func (r *rig) expect(want map[string]float64) {
	r.Helper()
	got := r.collect()
	maps.DeleteFunc(got, func(series string, _ float64) bool { _, wanted := want[series]; return !wanted })
	same(r.T, got, want)
}

func same(t *testing.T, got, want map[string]float64) {
	t.Helper()
	if !maps.Equal(got, want) {
		t.Errorf("got  %v\nwant %v", got, want)
	}
}

// collect gives each series' value, or its count if it is a histogram.
func (r *rig) collect() map[string]float64 {
	t, reader := r.T, r.metrics
	var data metricdata.ResourceMetrics
	if err := reader.Collect(t.Context(), &data); err != nil {
		t.Error(err)
	}
	values := map[string]float64{}
	for _, m := range data.ScopeMetrics[0].Metrics {
		record := func(attrs attribute.Set, value float64) {
			topic, _ := attrs.Value("messaging.destination.name")
			result := map[bool]string{true: "failed"}[attrs.HasValue("error.type")]
			if system, _ := attrs.Value("messaging.system"); system.AsString() != r.system {
				t.Errorf("%s has the system %q", m.Name, system.AsString())
			}
			values[strings.Join(strings.Fields(m.Name+" "+topic.AsString()+" "+result), " ")] += value
		}
		switch series := m.Data.(type) {
		case metricdata.Sum[int64]:
			for _, p := range series.DataPoints {
				record(p.Attributes, float64(p.Value))
			}
		case metricdata.Gauge[float64]:
			for _, p := range series.DataPoints {
				record(p.Attributes, p.Value)
			}
		case metricdata.Histogram[float64]:
			for _, p := range series.DataPoints {
				record(p.Attributes, float64(p.Count))
			}
		}
	}
	return values
}
