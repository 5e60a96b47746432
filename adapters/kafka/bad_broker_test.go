package kafka_test

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/segmentio/kafka-go/sasl/plain"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/orderly"
)

// These cases need one broker to give wrong answers on cue, which only the embedded cluster can do.
func TestUselessFirstBrokerDoesNotKeepAMemberOut(t *testing.T) {
	r := newRig(t, kfake.SeedTopics(1, "t"), kfake.EnableSASL(), kfake.Superuser("PLAIN", "u", "p"))
	r.source.SASL = plain.Mechanism{Username: "u", Password: "p"}
	must(t, r.producer(r.sink()).Send(r.ctx, toPartition(0)))
	const useless = "127.0.0.1:1"
	r.source.Brokers = []string{useless, r.source.Brokers[0]}
	// Clients try their seeds in a random order.
	for n, first := 0, ""; first != useless; n++ {
		dialled := make(chan string, 1)
		var noteFirst sync.Once
		r.source.Group = "g" + strconv.Itoa(n)
		r.source.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
			if noteFirst.Do(func() { dialled <- address }); address != useless {
				return new(net.Dialer).DialContext(ctx, network, address)
			}
			conn, far := net.Pipe() // it accepts, and then fails as a frozen one does in the end
			return conn, far.Close()
		}
		r.consume()
		r.awaitMessage()
		first = <-dialled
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

// The group's leader looks its topics up just before it assigns, and hears that one is missing.
func TestAssignmentOutlastsALaggingBroker(t *testing.T) {
	r := newRig(t, kfake.NumBrokers(1), kfake.SeedTopics(1, "t"))
	sink := r.sink()
	must(t, errors.Join(r.producer(sink).Send(r.ctx, toPartition(0)), sink.Close()))
	brokers := r.brokers()
	var assigning bool // control functions run one at a time
	var denials atomic.Int64
	r.Control(func(req kmsg.Request) (kmsg.Response, error, bool) {
		r.KeepControl()
		switch req := req.(type) {
		case *kmsg.JoinGroupRequest:
			assigning = denials.Load() == 0
		case *kmsg.SyncGroupRequest:
			assigning = false
		case *kmsg.MetadataRequest:
			if assigning && len(req.Topics) > 0 {
				denials.Add(1)
				return &kmsg.MetadataResponse{Version: req.Version, Brokers: brokers, Topics: []kmsg.MetadataResponseTopic{missingTopic()}}, nil, true
			}
		}
		return nil, nil, false
	})
	r.consume()
	r.awaitMessage()
	if denials.Load() == 0 {
		t.Error("the leader looked nothing up")
	}
}

func missingTopic() kmsg.MetadataResponseTopic {
	return kmsg.MetadataResponseTopic{Topic: new("t"), ErrorCode: kerr.UnknownTopicOrPartition.Code}
}

func (r *rig) brokers() (brokers []kmsg.MetadataResponseBroker) {
	for id, address := range r.ListenAddrs() {
		tcp, err := net.ResolveTCPAddr("tcp", address)
		must(r.T, err)
		brokers = append(brokers, kmsg.MetadataResponseBroker{NodeID: int32(id), Host: tcp.IP.String(), Port: int32(tcp.Port)})
	}
	return brokers
}

// cutOff has broker 0 answer metadata requests with topic from now on.
func (r *rig) cutOff(topic kmsg.MetadataResponseTopic) (answers *atomic.Int64) {
	answers = new(atomic.Int64)
	brokers := r.brokers()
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
	receive(r, "a poll that gets nothing", polled)
	r.cutOff(kmsg.MetadataResponseTopic{Topic: new("t"), Partitions: []kmsg.MetadataResponseTopicPartition{{Leader: 0}}})
	must(t, r.MoveTopicPartition("t", 0, 1))
	must(t, producer.Send(r.ctx, toPartition(0)))
	r.awaitMessage()
}

func TestOneBrokerCannotDeclareATopicMissing(t *testing.T) {
	r := newRig(t, kfake.SeedTopics(1, "t"))
	denials := r.cutOff(missingTopic())
	r.source.Brokers = r.source.Brokers[:1]
	must(t, r.producer(r.sink()).Send(r.ctx, toPartition(0)))
	toSink := denials.Load()
	r.consume()
	r.awaitMessage()
	if toSource := denials.Load() - toSink; toSink == 0 || toSource == 0 {
		t.Errorf("the broker that is cut off answered the sink %d times and the source %d", toSink, toSource)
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
	receive(r, "a request that hangs", hung)
	must(t, closing.SendAsync(r.ctx, toPartition(1), nil))
	soon, cancel := context.WithTimeout(r.ctx, 50*time.Millisecond)
	defer cancel()
	if err := closing.Close(soon); !errors.Is(err, context.DeadlineExceeded) || asked.Load() > 1 {
		t.Errorf("Close gave %v, and waited until the broker had been asked %d times", err, asked.Load())
	}
}
