package kafka_test

import (
	"context"
	"errors"
	"net"
	"reflect"
	"sync/atomic"
	"testing"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/core/replica"
)

// The fake does not keep assignments, so that a layout arrives intact is tested on a real cluster.
func adminOnFake(t *testing.T) (*kafka.Admin, *kfake.Cluster) {
	t.Helper()
	fake, err := kfake.NewCluster(kfake.NumBrokers(3), kfake.SeedTopics(2, "seeded"))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(fake.Close)
	admin, err := kafka.NewAdmin(kafka.AdminConfig{Brokers: fake.ListenAddrs()})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = admin.Close() })
	return admin, fake
}

func readByAdmin(t *testing.T, admin *kafka.Admin) *kafka.Cluster {
	t.Helper()
	c, err := admin.Cluster(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	return c
}

// answerAdmin has the fake give resp to every request of its kind.
func answerAdmin(fake *kfake.Cluster, resp kmsg.Response) {
	fake.ControlKey(resp.Key(), func(req kmsg.Request) (kmsg.Response, error, bool) {
		fake.KeepControl()
		if resp.GetVersion() != req.GetVersion() {
			resp.SetVersion(req.GetVersion())
		}
		return resp, nil, true
	})
}

func TestAdminCreatesAndGrows(t *testing.T) {
	admin, _ := adminOnFake(t)
	plan, err := readByAdmin(t, admin).PlanTopic("orders", 5, 2)
	if err != nil {
		t.Fatal(err)
	}
	if err := admin.CreateTopic(t.Context(), plan, nil); err != nil {
		t.Fatal(err)
	}
	wantAdminError(t, admin.CreateTopic(t.Context(), plan, nil), kafkago.TopicAlreadyExists, `"orders"`)
	wantAdminError(t, admin.AddPartitions(t.Context(), plan), nil, "has 5 partitions, but the plan is for one with 0")

	if plan, err = readByAdmin(t, admin).PlanPartitions("orders", 8); err != nil {
		t.Fatal(err)
	}
	wantAdminError(t, admin.CreateTopic(t.Context(), plan, nil), nil, "for AddPartitions")
	if err := admin.AddPartitions(t.Context(), plan); err != nil {
		t.Fatal(err)
	}
	if c := readByAdmin(t, admin); len(c.Topics["orders"]) != 8 || len(c.Brokers) != 3 || len(c.Down) != 0 {
		t.Errorf("got %+v", c)
	}
}

// Before Kafka 4.0, a replica list is the only trace of a broker that is down.
func TestAdminFindsABrokerOnlyInReplicaLists(t *testing.T) {
	admin, fake := adminOnFake(t)
	conn, err := kafkago.DialContext(t.Context(), "tcp", fake.ListenAddrs()[0])
	if err != nil {
		t.Fatal(err)
	}
	self := conn.Broker()
	_ = conn.Close()
	versions := &kmsg.ApiVersionsResponse{}
	kversion.V2_4_0().EachMaxKeyVersion(func(key, version int16) {
		versions.ApiKeys = append(versions.ApiKeys, kmsg.ApiVersionsResponseApiKey{ApiKey: key, MaxVersion: version})
	})
	answerAdmin(fake, versions)
	answerAdmin(fake, &kmsg.DescribeClusterResponse{ErrorCode: int16(kafkago.UnsupportedVersion)})
	answerAdmin(fake, &kmsg.MetadataResponse{
		Brokers: []kmsg.MetadataResponseBroker{{NodeID: 0, Host: self.Host, Port: int32(self.Port)}},
		Topics: []kmsg.MetadataResponseTopic{
			{Topic: new("deleted"), ErrorCode: int16(kafkago.UnknownTopicOrPartition)},
			{Topic: new("orders"), Partitions: []kmsg.MetadataResponseTopicPartition{
				{Partition: 1, Leader: -1, Replicas: []int32{7}, ErrorCode: int16(kafkago.LeaderNotAvailable)},
				{Partition: 0, Replicas: []int32{7, 0}},
			}},
		},
	})
	want := &kafka.Cluster{
		Brokers: []replica.Broker{{ID: 0}}, Down: []replica.Broker{{ID: 7}},
		Topics: map[string]replica.Layout{"orders": {{7, 0}, {7}}},
	}
	if got := readByAdmin(t, admin); !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestAdminThatMayNotListMoves(t *testing.T) {
	admin, fake := adminOnFake(t)
	answerAdmin(fake, &kmsg.ListPartitionReassignmentsResponse{ErrorCode: int16(kafkago.ClusterAuthorizationFailed)})
	c := readByAdmin(t, admin)
	if _, err := c.PlanTopic("new", 1, 1); err != nil {
		t.Error(err)
	}
	_, err := c.PlanRebalance("seeded")
	wantAdminError(t, err, kafkago.ClusterAuthorizationFailed, "needs Describe on the cluster")
}

func TestAdminReadsLogDirectories(t *testing.T) {
	admin, fake := adminOnFake(t)
	dir := func(size int64, cordoned bool) kmsg.DescribeLogDirsResponseDir {
		return kmsg.DescribeLogDirsResponseDir{IsCordoned: cordoned, Topics: []kmsg.DescribeLogDirsResponseDirTopic{
			{Topic: "seeded", Partitions: []kmsg.DescribeLogDirsResponseDirTopicPartition{{Partition: 1, Size: size}, {Partition: 9, Size: 1}}},
		}}
	}
	var forbidden atomic.Bool
	fake.ControlKey(int16(kmsg.DescribeLogDirs), func(req kmsg.Request) (kmsg.Response, error, bool) {
		fake.KeepControl()
		resp := req.ResponseKind().(*kmsg.DescribeLogDirsResponse)
		if forbidden.Load() {
			resp.ErrorCode = int16(kafkago.ClusterAuthorizationFailed)
			return resp, nil, true
		}
		resp.Dirs = [][]kmsg.DescribeLogDirsResponseDir{
			{dir(5, false)},
			{dir(7, true), dir(0, false)},
			{dir(6, true), {ErrorCode: int16(kafkago.KafkaStorageError)}},
		}[fake.CurrentNode()]
		return resp, nil, true
	})
	if b := readByAdmin(t, admin).Brokers; b[0].Cordoned || b[1].Cordoned || !b[2].Cordoned {
		t.Errorf("got %v; only broker 2 has no open directory", b)
	}
	if sizes, err := admin.Sizes(t.Context()); err != nil || !reflect.DeepEqual(sizes, map[string][]int64{"seeded": {0, 7}}) {
		t.Errorf("got %v, %v", sizes, err)
	}
	forbidden.Store(true)
	readByAdmin(t, admin)
	_, err := admin.Sizes(t.Context())
	wantAdminError(t, err, kafkago.ClusterAuthorizationFailed, "log directories of broker")
}

func TestAdminTurnsToABrokerThatItCanReach(t *testing.T) {
	_, fake := adminOnFake(t)
	peer, err := kgo.NewClient(kgo.SeedBrokers(fake.ListenAddrs()...))
	must(t, err)
	defer peer.Close()
	view, err := new(kmsg.MetadataRequest).RequestWith(t.Context(), peer)
	must(t, err)
	controller := fake.ListenAddrs()[view.ControllerID]

	// As under KRaft, any broker answers for the controller.
	var forwarded atomic.Int64
	for _, key := range []kmsg.Key{kmsg.ListPartitionReassignments, kmsg.CreateTopics} {
		fake.ControlKey(int16(key), func(req kmsg.Request) (kmsg.Response, error, bool) {
			if fake.KeepControl(); fake.CurrentNode() != view.ControllerID {
				forwarded.Add(1)
			}
			return req.ResponseKind(), nil, true
		})
	}
	for _, unreachable := range fake.ListenAddrs() {
		var refused atomic.Int64
		admin, err := kafka.NewAdmin(kafka.AdminConfig{
			Brokers: fake.ListenAddrs(),
			Dial: func(ctx context.Context, network, address string) (net.Conn, error) {
				if address == unreachable {
					refused.Add(1)
					return nil, errors.New("no route")
				}
				return new(net.Dialer).DialContext(ctx, network, address)
			},
		})
		must(t, err)
		_, err = admin.Cluster(t.Context())
		plan := kafka.TopicPlan{Topic: "seeded", Layout: replica.Layout{{0}}}
		if err := errors.Join(err, admin.CreateTopic(t.Context(), plan, nil), admin.Close()); err != nil || refused.Load() == 0 {
			t.Errorf("without %s: %d dials refused, and error %v", unreachable, refused.Load(), err)
		}
		// Cluster lists the reassignments twice.
		if n := forwarded.Swap(0); unreachable == controller && n != 3 || unreachable != controller && n != 0 {
			t.Errorf("without %s, %d requests for the controller at %s went to another broker", unreachable, n, controller)
		}
	}
}

func TestAdminWaitsUntilTheTopicShows(t *testing.T) {
	admin, fake := adminOnFake(t)
	answerAdmin(fake, &kmsg.CreateTopicsResponse{Topics: []kmsg.CreateTopicsResponseTopic{{Topic: "late"}}})
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	asked := 0
	fake.ControlKey(int16(kmsg.Metadata), func(kmsg.Request) (kmsg.Response, error, bool) {
		if asked++; asked == 6 {
			cancel()
		}
		return nil, nil, false
	})
	err := admin.CreateTopic(ctx, kafka.TopicPlan{Topic: "late", Layout: replica.Layout{{0}}}, nil)
	wantAdminError(t, err, context.Canceled, "accepted, but is not seen everywhere")
}

func TestAdminRefusesBadInput(t *testing.T) {
	_, err := kafka.NewAdmin(kafka.AdminConfig{})
	wantAdminError(t, err, nil, "AdminConfig.Brokers")

	admin, _ := adminOnFake(t)
	for text, plan := range map[string]kafka.TopicPlan{
		"not a topic name":    {Topic: "a b", Layout: replica.Layout{{0}}},
		"no partitions":       {Topic: "t"},
		"1 replicas in row 1": {Topic: "t", Layout: replica.Layout{{0, 1}, {2}}},
		"broker 1 twice":      {Topic: "t", Layout: replica.Layout{{1, 1}}},
	} {
		wantAdminError(t, admin.CreateTopic(t.Context(), plan, nil), nil, text)
		wantAdminError(t, admin.AddPartitions(t.Context(), plan), nil, text)
	}
	_ = admin.Close()
	_, err = admin.Cluster(t.Context())
	wantAdminError(t, err, nil, "closed")
}
