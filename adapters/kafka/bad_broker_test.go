package kafka_test

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/segmentio/kafka-go/sasl/plain"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/core/route"
	"github.com/evenkeel/evenkeel/orderly"
)

// These cases need one broker to give wrong answers on cue, which only the embedded cluster can do.
type rig struct {
	*testing.T
	*kfake.Cluster
	ctx     context.Context
	source  kafka.SourceConfig
	handled chan orderly.Message
}

func newRig(t *testing.T, opts ...kfake.Opt) *rig {
	t.Parallel()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	r := &rig{T: t, Cluster: kfake.MustCluster(opts...), ctx: ctx, handled: make(chan orderly.Message, 10)}
	r.source = kafka.SourceConfig{Brokers: r.ListenAddrs(), Group: "g", Topics: []string{"t"}}
	t.Cleanup(r.Close)
	t.Cleanup(cancel)
	return r
}

func (r *rig) sink() *kafka.Sink {
	sink, err := kafka.NewSink(kafka.SinkConfig{Brokers: r.source.Brokers, SASL: r.source.SASL})
	must(r.T, err)
	r.Cleanup(func() { _ = sink.Close() })
	return sink
}

func (r *rig) producer(sink *kafka.Sink) *orderly.Producer {
	p, err := orderly.NewProducer(sink, orderly.ProducerConfig{Selector: route.Modulo, Logger: slog.New(slog.DiscardHandler)})
	must(r.T, err)
	r.Cleanup(func() { _ = p.Close(r.ctx) })
	return p
}

func (r *rig) peer(opts ...kgo.Opt) *kgo.Client {
	client, err := kgo.NewClient(append(opts, kgo.SeedBrokers(r.ListenAddrs()...))...)
	must(r.T, err)
	r.Cleanup(client.Close)
	return client
}

func toPartition(n int) orderly.Message {
	return orderly.Message{Topic: "t", Key: []byte(strconv.Itoa(n))}
}

// consume runs until the test ends, and must not fail.
func (r *rig) consume() {
	source, err := kafka.NewSource(r.source)
	must(r.T, err)
	result := make(chan error, 1)
	go func() {
		result <- orderly.Consume(context.Background(), source, func(_ context.Context, m orderly.Message) error {
			r.handled <- m
			return nil
		}, orderly.ConsumerConfig{Logger: slog.New(slog.NewTextHandler(r.Output(), nil))})
	}()
	r.Cleanup(func() { must(r.T, errors.Join(source.Close(), <-result)) })
}

func (r *rig) awaitMessage() {
	r.Helper()
	select {
	case <-r.handled:
	case <-r.ctx.Done():
		r.Fatal("the message was not handled")
	}
}

func TestUselessFirstBrokerDoesNotKeepAMemberOut(t *testing.T) {
	r := newRig(t, kfake.SeedTopics(1, "t"), kfake.EnableSASL(), kfake.Superuser("PLAIN", "u", "p"))
	r.source.SASL = plain.Mechanism{Username: "u", Password: "p"}
	must(t, r.producer(r.sink()).Send(r.ctx, toPartition(0)))
	const useless = "127.0.0.1:1"
	r.source.Brokers = append([]string{useless}, r.source.Brokers...)
	var tried atomic.Bool
	r.source.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
		if address != useless {
			return new(net.Dialer).DialContext(ctx, network, address)
		}
		tried.Store(true)
		conn, far := net.Pipe() // it accepts, and then fails as a frozen one does in the end
		return conn, far.Close()
	}
	// Clients try their seeds in a random order.
	for n := 0; !tried.Load(); n++ {
		r.source.Group = "g" + strconv.Itoa(n)
		r.consume()
		r.awaitMessage()
	}
}

func TestAddedPartitionIsRead(t *testing.T) {
	r := newRig(t, kfake.SeedTopics(1, "t"))
	must(t, r.producer(r.sink()).Send(r.ctx, toPartition(0)))
	r.consume()
	r.awaitMessage()
	grow := kmsg.CreatePartitionsRequest{Topics: []kmsg.CreatePartitionsRequestTopic{{Topic: "t", Count: 2}}}
	_, err := grow.RequestWith(r.ctx, r.peer())
	must(t, err)
	must(t, r.producer(r.sink()).Send(r.ctx, toPartition(1)))
	r.awaitMessage()
}

// cutOff has broker 0 answer metadata requests with topic from now on.
func (r *rig) cutOff(topic kmsg.MetadataResponseTopic) (answers *atomic.Int64) {
	answers = new(atomic.Int64)
	var brokers []kmsg.MetadataResponseBroker
	for id, address := range r.ListenAddrs() {
		tcp, err := net.ResolveTCPAddr("tcp", address)
		must(r.T, err)
		brokers = append(brokers, kmsg.MetadataResponseBroker{NodeID: int32(id), Host: tcp.IP.String(), Port: int32(tcp.Port)})
	}
	r.ControlKey(int16(kmsg.Metadata), func(req kmsg.Request) (kmsg.Response, error, bool) {
		if r.KeepControl(); r.CurrentNode() != 0 {
			return nil, nil, false
		}
		answers.Add(1)
		return &kmsg.MetadataResponse{Version: req.GetVersion(), Brokers: brokers, Topics: []kmsg.MetadataResponseTopic{topic}}, nil, true
	})
	return answers
}

func TestLeaderThatIsCutOffIsLeft(t *testing.T) {
	r := newRig(t, kfake.SeedTopics(1, "t"))
	must(t, r.MoveTopicPartition("t", 0, 0))
	r.source.Brokers = r.source.Brokers[:1]
	producer := r.producer(r.sink())
	must(t, producer.Send(r.ctx, toPartition(0)))
	r.consume()
	r.awaitMessage()

	polled := make(chan struct{}, 1)
	r.ControlKey(int16(kmsg.Fetch), func(req kmsg.Request) (kmsg.Response, error, bool) {
		if r.KeepControl(); r.CurrentNode() != 0 {
			return nil, nil, false
		}
		select {
		case polled <- struct{}{}:
		default:
		}
		r.SleepControl(func() { time.Sleep(100 * time.Millisecond) })
		return &kmsg.FetchResponse{Version: req.GetVersion()}, nil, true
	})
	<-polled
	r.cutOff(kmsg.MetadataResponseTopic{Topic: new("t"), Partitions: []kmsg.MetadataResponseTopicPartition{{Leader: 0}}})
	must(t, r.MoveTopicPartition("t", 0, 1))
	must(t, producer.Send(r.ctx, toPartition(0)))
	r.awaitMessage()
}

func TestOneBrokerCannotDeclareATopicMissing(t *testing.T) {
	r := newRig(t, kfake.SeedTopics(1, "t"))
	denials := r.cutOff(kmsg.MetadataResponseTopic{Topic: new("t"), ErrorCode: 3})
	r.source.Brokers = r.source.Brokers[:1]
	must(t, r.producer(r.sink()).Send(r.ctx, toPartition(0)))
	if denials.Load() == 0 {
		t.Error("the broker that is cut off was never asked")
	}
}

func TestClosingTheSourceReportsAnUncleanStop(t *testing.T) {
	r := newRig(t, kfake.SeedTopics(1, "t"))
	must(t, r.producer(r.sink()).Send(r.ctx, toPartition(0)))
	source, err := kafka.NewSource(r.source)
	must(t, err)
	err = orderly.Consume(r.ctx, source, func(ctx context.Context, _ orderly.Message) error {
		go source.Close()
		<-ctx.Done()
		return ctx.Err()
	}, orderly.ConsumerConfig{DrainTimeout: time.Millisecond, Logger: slog.New(slog.DiscardHandler)})
	if !errors.Is(err, orderly.ErrDrainTimeout) {
		t.Errorf("got %v", err)
	}
}

func TestProducerClosesWhileAnotherWaitsForAHungBroker(t *testing.T) {
	r := newRig(t, kfake.NumBrokers(1), kfake.SeedTopics(20, "t"))
	sink := r.sink()
	waiting, closing := r.producer(sink), r.producer(sink)
	must(t, closing.Send(r.ctx, toPartition(0)))
	var asked atomic.Int64
	hung := make(chan struct{})
	r.ControlKey(int16(kmsg.InitProducerID), func(kmsg.Request) (kmsg.Response, error, bool) {
		if r.KeepControl(); asked.Add(1) == 1 {
			close(hung)
		}
		return nil, nil, true
	})
	must(t, waiting.SendAsync(r.ctx, toPartition(0), nil))
	<-hung
	must(t, closing.SendAsync(r.ctx, toPartition(1), nil))
	soon, cancel := context.WithTimeout(r.ctx, 50*time.Millisecond)
	defer cancel()
	if err := closing.Close(soon); !errors.Is(err, context.DeadlineExceeded) || asked.Load() > 1 {
		t.Errorf("Close gave %v, and waited until the broker had been asked %d times", err, asked.Load())
	}
}
