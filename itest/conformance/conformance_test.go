package conformance_test

import (
	"context"
	"regexp"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/itest/conformance"
	"github.com/evenkeel/evenkeel/itest/internal/harness"
	"github.com/evenkeel/evenkeel/itest/proxy"
	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// embedded returns the Kafka adapter on a broker in this process.
func embedded(t *testing.T) conformance.Harness {
	cluster, err := kfake.NewCluster(kfake.NumBrokers(3))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(cluster.Close)
	cluster.ControlKey(kmsg.Produce.Int16(), func(req kmsg.Request) (kmsg.Response, error, bool) {
		cluster.KeepControl()
		resp, refused := refuseFutureTimes(req.(*kmsg.ProduceRequest))
		return resp, nil, refused
	})
	h := harness.KafkaAt(cluster.ListenAddrs(), harness.Session)
	h.CreateTopic = func(_ context.Context, topic string, queues int, _ []string) error {
		return cluster.CreateTopic(topic, int32(queues), nil)
	}
	h.Outage = harness.Session + 2*time.Second
	return h
}

// refuseFutureTimes does what a real broker does, and the embedded one does not. It suits requests for one partition.
func refuseFutureTimes(req *kmsg.ProduceRequest) (resp *kmsg.ProduceResponse, refused bool) {
	topic := req.Topics[0]
	var batch kmsg.RecordBatch
	if batch.ReadFrom(topic.Partitions[0].Records) != nil || time.Until(time.UnixMilli(batch.MaxTimestamp)) < time.Hour {
		return nil, false
	}
	return &kmsg.ProduceResponse{Version: req.Version, Topics: []kmsg.ProduceResponseTopic{{
		Topic: topic.Topic, TopicID: topic.TopicID,
		Partitions: []kmsg.ProduceResponseTopicPartition{{Partition: topic.Partitions[0].Partition, ErrorCode: kerr.InvalidTimestamp.Code}},
	}}}, true
}

func TestKafkaAdapterOnEmbeddedBroker(t *testing.T) {
	t.Parallel()
	conformance.Run(t, embedded(t))
}

// defect spoils a sound adapter in one way.
type defect struct {
	name, failingCase, wantError string

	writer func(newWriter func() driver.Writer) driver.Writer
	serve  func(ctx context.Context, lease driver.Lease, serve func(driver.Lease))
}

func withBatch(spoil func([]orderly.Message) []orderly.Message) func(func() driver.Writer) driver.Writer {
	return func(newWriter func() driver.Writer) driver.Writer {
		write := newWriter()
		return func(ctx context.Context, batch driver.Batch) []driver.SinkError {
			batch.Messages = spoil(slices.Clone(batch.Messages))
			return write(ctx, batch)
		}
	}
}

func afterFetch(lease *driver.Lease, then func(ctx context.Context, queue int, msgs []orderly.Message)) {
	fetch := lease.Fetch
	lease.Fetch = func(ctx context.Context) (driver.Fetched, error) {
		fetched, err := fetch(ctx)
		then(ctx, lease.Queue.ID, fetched.Messages)
		return fetched, err
	}
}

func defects(end <-chan struct{}) []defect {
	return []defect{{
		name: "sink loses a message", failingCase: "EachGroupStartsAtTheOldest", wantError: "skipped",
		writer: withBatch(func(msgs []orderly.Message) []orderly.Message { return msgs[min(1, len(msgs)-1):] }),
	}, {
		name: "sink reorders a batch", failingCase: "KeylessMessagesKeepOrder", wantError: "skipped",
		writer: withBatch(func(msgs []orderly.Message) []orderly.Message { slices.Reverse(msgs); return msgs }),
	}, {
		name: "sink stores a retry twice", failingCase: "SendsKeepOrderThroughFaults", wantError: "repeated|stale",
		writer: func(newWriter func() driver.Writer) driver.Writer {
			write := newWriter()
			return func(ctx context.Context, batch driver.Batch) []driver.SinkError {
				failed := write(ctx, driver.Batch{Messages: batch.Messages})
				if failed != nil {
					write = newWriter()
				}
				return failed
			}
		},
	}, {
		name: "sink goes on after a refusal", failingCase: "NothingFollowsARefusedRequest", wantError: "of its key is stored",
		writer: func(newWriter func() driver.Writer) driver.Writer {
			write := newWriter()
			return func(ctx context.Context, batch driver.Batch) (failed []driver.SinkError) {
				const perRequest = 1000
				for first := 0; first < len(batch.Messages); first += perRequest {
					request := batch.Messages[first:min(first+perRequest, len(batch.Messages))]
					for _, failure := range write(ctx, driver.Batch{Messages: request}) {
						for i := range request {
							failure.Indexes = append(failure.Indexes, first+i)
						}
						failed = append(failed, failure)
					}
				}
				return failed
			}
		},
	}, {
		name: "sink ignores its context", failingCase: "CallsHonourTheirContext", wantError: "outlasted its context",
		writer: func(newWriter func() driver.Writer) driver.Writer {
			write := newWriter()
			return func(ctx context.Context, batch driver.Batch) []driver.SinkError {
				return write(context.WithoutCancel(ctx), batch)
			}
		},
	}, {
		name: "source drops headers", failingCase: "MessagesArriveAsSent", wantError: "has the headers",
		serve: func(_ context.Context, lease driver.Lease, serve func(driver.Lease)) {
			afterFetch(&lease, func(_ context.Context, _ int, msgs []orderly.Message) {
				for i := range msgs {
					msgs[i].Headers = nil
				}
			})
			serve(lease)
		},
	}, {
		name: "source saves nothing", failingCase: "EachGroupStartsAtTheOldest", wantError: "saved position was 400 messages behind",
		serve: func(_ context.Context, lease driver.Lease, serve func(driver.Lease)) {
			lease.Save = func(context.Context, driver.Progress) error { return nil }
			serve(lease)
		},
	}, {
		name: "source saves past unfinished messages", failingCase: "CrashNeverSkips", wantError: "skipped",
		serve: func(_ context.Context, lease driver.Lease, serve func(driver.Lease)) {
			save := lease.Save
			lease.SaveEvery = 0
			lease.Save = func(ctx context.Context, p driver.Progress) error {
				if len(p.Done) > 0 {
					p = driver.Progress{Next: p.Done[len(p.Done)-1].To}
				}
				return save(ctx, p)
			}
			serve(lease)
		},
	}, {
		name: "source lets go before the drain", failingCase: "StopWaitsForSlowHandler", wantError: "overlapped|not saved|did not wait",
		serve: func(ctx context.Context, lease driver.Lease, serve func(driver.Lease)) {
			served := make(chan struct{})
			go func() { serve(lease); close(served) }()
			select {
			case <-served:
			case <-ctx.Done():
			}
		},
	}, {
		name: "source takes a loss for a handover", failingCase: "QueueLostAndRegained", wantError: "cut-off handler",
		serve: func(_ context.Context, lease driver.Lease, serve func(driver.Lease)) {
			lease.Revoked, lease.Lost = lease.Lost, nil
			serve(lease)
		},
	}, {
		name: "source leaks a goroutine", failingCase: "KeysRunInParallel", wantError: "left behind",
		serve: func(_ context.Context, lease driver.Lease, serve func(driver.Lease)) {
			go func() { <-end }()
			serve(lease)
		},
	}}
}

type brokenSink struct {
	conformance.Sink
	defect
}

func (s brokenSink) Writer(topic string, queue int) driver.Writer {
	return s.writer(func() driver.Writer { return s.Sink.Writer(topic, queue) })
}

type brokenSource struct {
	conformance.Source
	defect
}

func (s brokenSource) Run(ctx context.Context, host driver.Host) error {
	serve := host.Serve
	host.Serve = func(lease driver.Lease) { s.serve(ctx, lease, serve) }
	return s.Source.Run(ctx, host)
}

func (d defect) spoil(sound conformance.Harness) conformance.Harness {
	h := sound
	if d.writer != nil {
		h.NewSink = func(via *proxy.Network, queues int) (conformance.Sink, error) {
			sink, err := sound.NewSink(via, queues)
			return brokenSink{sink, d}, err
		}
	} else {
		h.NewSource, h.NewLongSessionSource = d.spoilSources(sound.NewSource), d.spoilSources(sound.NewLongSessionSource)
	}
	return h
}

func (d defect) spoilSources(sound harness.SourceFunc) harness.SourceFunc {
	return func(via *proxy.Network, group, topic string) (conformance.Source, error) {
		source, err := sound(via, group, topic)
		return brokenSource{source, d}, err
	}
}

func TestBrokenAdaptersFail(t *testing.T) {
	t.Parallel()
	h := embedded(t)
	var running sync.WaitGroup
	for _, d := range defects(t.Context().Done()) {
		running.Go(func() {
			t.Run(d.name, func(t *testing.T) {
				err := conformance.RunCase(t.Context(), d.spoil(h), d.failingCase)
				if err == nil || !regexp.MustCompile(d.wantError).MatchString(err.Error()) {
					t.Errorf("%s ended with %v; want an error like %q", d.failingCase, err, d.wantError)
				}
			})
		})
	}
	running.Wait()
}
