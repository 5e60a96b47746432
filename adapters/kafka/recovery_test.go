package kafka_test

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/orderly"
)

// retirable is a network in which an address can go out of use.
type retirable struct {
	mu      sync.Mutex
	conns   map[string][]net.Conn
	retired string
}

func (n *retirable) dial(ctx context.Context, network, address string) (net.Conn, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if address == n.retired {
		return nil, errors.New("no route to host")
	}
	conn, err := new(net.Dialer).DialContext(ctx, network, address)
	if err == nil {
		n.conns[address] = append(n.conns[address], conn)
	}
	return conn, err
}

func (n *retirable) retire(address string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.retired = address
	for _, conn := range n.conns[address] {
		_ = conn.Close()
	}
}

func TestBrokerIsFollowedToANewAddress(t *testing.T) {
	const moved = 2 // the last, so that the cluster picks coordinators as before
	for name, coordinator := range map[string]int32{"leader": 0, "leader and coordinator": moved} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, kfake.NumBrokers(3), kfake.SeedTopics(1, "t"))
			for n := 0; r.CoordinatorFor(r.source.Group) != coordinator; n++ {
				r.source.Group = "g" + strconv.Itoa(n)
			}
			must(t, r.MoveTopicPartition("t", 0, moved))
			network := &retirable{conns: map[string][]net.Conn{}}
			r.source.Brokers, r.source.Dial = r.source.Brokers[:1], network.dial
			producer := r.producer(r.sink())
			must(t, producer.Send(r.ctx, toPartition(0)))
			r.consume()
			r.awaitMessage()

			network.retire(r.ListenAddrs()[moved])
			must(t, r.RemoveNode(moved))
			_, _, err := r.AddNode(moved, 0)
			must(t, errors.Join(err, r.MoveTopicPartition("t", 0, moved)))
			var joins atomic.Int64
			r.ControlKey(int16(kmsg.JoinGroup), func(kmsg.Request) (kmsg.Response, error, bool) {
				joins.Add(1)
				return nil, nil, false
			})
			for offset := int64(1); offset <= 50; offset++ {
				must(t, producer.Send(r.ctx, toPartition(0)))
				if got := receive(r, "a message", r.handled).Origin.Offset; got != offset {
					t.Fatalf("got offset %d, want %d", got, offset)
				}
			}
			r.awaitCommit(51)
			if joins.Load() > 0 {
				t.Error("the member fell out of its group")
			}
		})
	}
}

func (r *rig) awaitCommit(offset int64) {
	r.Helper()
	peer := r.peer()
	for ; ; time.Sleep(20 * time.Millisecond) {
		req := kmsg.OffsetFetchRequest{Group: r.source.Group}
		resp, err := req.RequestWith(r.ctx, peer)
		must(r.T, err)
		if len(resp.Topics) > 0 && resp.Topics[0].Partitions[0].Offset == offset {
			return
		}
	}
}

func TestMemberThatIsDroppedDuringADrainTakesNothingBack(t *testing.T) {
	r := newRig(t, kfake.SeedTopics(2, "t"))
	must(t, r.producer(r.sink()).Send(r.ctx, toPartition(0), toPartition(1)))
	r.source.InstanceID = "a" // tells franz-go's requests from the member's own
	source, err := kafka.NewSource(r.source)
	must(t, err)
	draining, result := make(chan struct{}, 10), make(chan error, 1)
	go func() {
		result <- orderly.Consume(context.Background(), source, func(ctx context.Context, m orderly.Message) error {
			r.handled <- m
			<-orderly.Draining(ctx)
			draining <- struct{}{}
			<-ctx.Done()
			return ctx.Err()
		}, orderly.ConsumerConfig{Logger: slog.New(slog.NewTextHandler(r.Output(), nil))})
	}()
	defer func() { _, _ = source.Close(), <-result }()
	r.awaitMessage()
	r.awaitMessage()
	r.peer(kgo.ConsumerGroup("g"), kgo.ConsumeTopics("t"), kgo.DisableAutoCommit())
	receive(r, "a drain", draining)

	joins := make(chan *kmsg.JoinGroupRequest, 10)
	r.Control(func(req kmsg.Request) (kmsg.Response, error, bool) {
		r.KeepControl()
		if beat, ok := req.(*kmsg.HeartbeatRequest); ok && beat.InstanceID == nil && strings.HasPrefix(beat.MemberID, "a-") {
			return &kmsg.HeartbeatResponse{Version: beat.Version, ErrorCode: kerr.UnknownMemberID.Code}, nil, true
		}
		if join, ok := req.(*kmsg.JoinGroupRequest); ok && join.InstanceID != nil {
			joins <- join
			return nil, nil, true // it is never answered
		}
		return nil, nil, false
	})
	// A claim could pass for as new as the true owner's, and the partition would then not be held back for that one's drain.
	for _, protocol := range receive(r, "a join", joins).Protocols {
		var meta kmsg.ConsumerMemberMetadata
		if must(t, meta.ReadFrom(protocol.Metadata)); len(meta.OwnedPartitions) > 0 {
			t.Errorf("under %s the member claims to own %v", protocol.Name, meta.OwnedPartitions)
		}
	}
	select {
	case m := <-r.handled:
		t.Errorf("a handler started for %v while the member was out of its group", m.Queue())
	case <-time.After(time.Second):
	}
}

func TestSendThatIsCutShortByClosingTheSinkIsUnknown(t *testing.T) {
	r := newRig(t, kfake.NumBrokers(1), kfake.SeedTopics(1, "t"))
	arrived := make(chan struct{}, 1)
	r.ControlKey(int16(kmsg.Produce), func(kmsg.Request) (kmsg.Response, error, bool) {
		r.KeepControl()
		arrived <- struct{}{}
		return nil, nil, true
	})
	for range 20 { // the request ends either with its context or with its client
		sink, sent := r.sink(), make(chan error, 1)
		producer := r.producer(sink)
		go func() { sent <- producer.Send(r.ctx, toPartition(0)) }()
		receive(r, "the request", arrived)
		must(t, sink.Close())
		err := receive(r, "the outcome", sent)
		if failure, ok := errors.AsType[*orderly.SendError](err); !ok || failure.Results[0].Outcome != orderly.Unknown {
			t.Fatalf("got %v", err)
		}
	}
}

func TestFetchesThatKeepFailingShowInHealth(t *testing.T) {
	r := newRig(t, kfake.SeedTopics(1, "t"))
	must(t, r.producer(r.sink()).Send(r.ctx, toPartition(0)))
	r.ControlKey(int16(kmsg.Fetch), func(req kmsg.Request) (kmsg.Response, error, bool) {
		r.KeepControl()
		return &kmsg.FetchResponse{Version: req.GetVersion(), ErrorCode: kerr.KafkaStorageError.Code}, nil, true
	})
	source, err := kafka.NewSource(r.source)
	must(t, err)
	monitor, result := new(orderly.Monitor), make(chan error, 1)
	go func() {
		result <- orderly.Consume(r.ctx, source, func(context.Context, orderly.Message) error { return nil },
			orderly.ConsumerConfig{Monitor: monitor, Logger: slog.New(slog.DiscardHandler)})
	}()
	defer func() { _, _ = source.Close(), <-result }()
	for !errors.Is(monitor.Health(), kerr.KafkaStorageError) {
		if time.Sleep(20 * time.Millisecond); r.ctx.Err() != nil {
			t.Fatalf("Health gives %v", monitor.Health())
		}
	}
}
